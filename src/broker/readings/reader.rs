//! Chooses which queues to poll, and combines their depth with the statistics of the HTTP APIs.
//!
//! Polling a queue costs a round trip and resets the queue's expiry timer. So not every queue is
//! polled every time: the others keep their last depth, or use that of the management API.

use std::{collections::HashMap, time::Duration};

use anyhow::Result;
use itertools::Itertools;
use tokio::time::Instant;

use super::{
    depth_probe::{DepthProbe, ReadingResult, unavailable_fault},
    queue_state::PolledQueue,
};
use crate::{
    broker::{
        names::{DEAD_LETTER_QUEUE_SUFFIX, DELAY_QUEUE_SUFFIX, OWN_PREFIX, delay_queue_name},
        stats::{PatternListing, QueueInfo, StatsCache},
        watch_set::WatchSet,
    },
    model::{QueueFault, QueueReading, matches_pattern},
};

/// Short enough that a pool at zero workers has a container running within a second of a message.
pub const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// Limits the load on the broker to 1,000 declares per second.
const MAX_QUEUES_PER_POLL: usize = 250;
/// How often an idle queue is polled follows from its SLA (`WatchSet::idle_poll_interval`). A poll
/// of this many queues costs almost nothing, so with few queues that interval is shortened.
const MIN_QUEUES_PER_POLL: usize = 8;
/// A busy queue is polled this many times as often as an idle queue.
const BUSY_POLL_FACTOR: u32 = 8;

/// Produces a reading for every watched queue.
#[derive(Default)]
pub struct QueueReader {
    polled_queues: HashMap<String, PolledQueue>,
}

impl QueueReader {
    /// Returns the readings by queue name. A pattern that matches no queue, or that cannot be
    /// resolved, gets an entry of its own with the fault.
    pub async fn read(
        &mut self,
        probe: &mut DepthProbe,
        watch_set: &WatchSet,
        stats: &StatsCache,
    ) -> Result<HashMap<String, ReadingResult>> {
        let pattern_matches = stats
            .last_known_queues()
            .filter(|info| is_pattern_match(info, watch_set))
            .collect_vec();
        let to_poll = self.queues_to_poll(&pattern_matches, watch_set, stats);
        let polled_depths = probe.read_depths(&to_poll).await?;

        let now = Instant::now();
        let named_queues = &watch_set.queues.names;
        // Only queues that are still watched are put back.
        let mut previous_states = std::mem::take(&mut self.polled_queues);
        let mut readings = HashMap::new();
        for name in named_queues.iter().chain(pattern_matches.iter().map(|info| &info.name)) {
            let queue_stats = stats.queue_stats(name);
            let mut state =
                previous_states.remove(name).filter(|_| !poll_would_prevent_expiry(name, stats));
            if let Some(depth) = polled_depths.get(name) {
                let counters = queue_stats.and_then(|stats| stats.counters);
                state = Some(PolledQueue::after_poll(state, now, depth.clone(), counters));
            }

            let mut in_delay_queue = 0;
            // So far the reading has only the ready messages and the consumers.
            let partial_reading = if let Some(mut state) = state {
                in_delay_queue = state.delay_queue.update(name, &polled_depths, stats);
                let depth = state.depth.clone();
                self.polled_queues.insert(name.clone(), state);
                depth
            } else if let Some(depth) = stats.management_depth(name) {
                Ok(depth)
            } else {
                continue;
            };
            // A deleted queue that only matched a pattern is not an error.
            if matches!(partial_reading, Err(QueueFault::Missing { .. }))
                && !named_queues.contains(name)
            {
                continue;
            }

            let reading = partial_reading.and_then(|partial| validate_depth(name, partial, stats));
            let reading = reading.map(|partial| QueueReading {
                stats: queue_stats,
                alarm: stats.resource_alarm.is_some(),
                in_delay_queue,
                ..partial
            });
            readings.insert(name.clone(), reading);
        }
        add_pattern_faults(&mut readings, probe.vhost(), watch_set, stats);
        Ok(readings)
    }

    /// The queues that are due for a poll, followed by their Dramatiq delay queues.
    fn queues_to_poll(
        &self,
        pattern_matches: &[&QueueInfo],
        watch_set: &WatchSet,
        stats: &StatsCache,
    ) -> Vec<String> {
        let named_queues = &watch_set.queues.names;
        // The broker rejects a declare of another connection's exclusive queue.
        let non_exclusive_matches =
            pattern_matches.iter().filter(|info| !info.exclusive).map(|info| &info.name);
        let candidates = named_queues
            .iter()
            .chain(non_exclusive_matches)
            .filter(|name| !poll_would_prevent_expiry(name, stats))
            .collect_vec();
        let due = self.due_queues(&candidates, watch_set, stats);

        let mut to_poll = due.iter().copied().cloned().collect_vec();
        for name in due {
            if named_queues.contains(name)
                && let Some(state) = self.polled_queues.get(name)
                && state.depth.is_ok()
                && state.delay_queue.should_poll(name, stats)
            {
                to_poll.push(delay_queue_name(name));
            }
        }
        to_poll
    }

    /// The candidates whose poll interval has elapsed. If there are more than
    /// [`MAX_QUEUES_PER_POLL`], the most overdue ones are chosen.
    fn due_queues<'a>(
        &self,
        candidates: &[&'a String],
        watch_set: &WatchSet,
        stats: &StatsCache,
    ) -> Vec<&'a String> {
        let now = Instant::now();
        // The time in which the minimum number of queues per poll covers all candidates.
        let max_interval = POLL_INTERVAL * candidates.len().div_ceil(MIN_QUEUES_PER_POLL) as u32;
        // The time since a queue's last poll, in units of its interval. It is due from 1.
        let elapsed_intervals = |name: &str| {
            let Some(state) = self.polled_queues.get(name) else { return f64::INFINITY };
            let mut interval = watch_set.idle_poll_interval(name).min(max_interval);
            if state.is_busy(now, stats.queue_stats(name).and_then(|stats| stats.counters)) {
                interval /= BUSY_POLL_FACTOR;
            }
            // Polls are not evenly spaced, so a queue is already due half a poll early.
            let elapsed = now - state.polled_at + POLL_INTERVAL / 2;
            if interval <= POLL_INTERVAL {
                elapsed.div_duration_f64(POLL_INTERVAL).max(1.0)
            } else {
                elapsed.div_duration_f64(interval)
            }
        };
        candidates
            .iter()
            .map(|&name| (name, elapsed_intervals(name)))
            .filter(|(_, elapsed)| *elapsed >= 1.0)
            .k_largest_by(MAX_QUEUES_PER_POLL, |(_, a), (_, b)| a.total_cmp(b))
            .map(|(name, _)| name)
            .collect()
    }
}

/// A declare counts as a use of the queue, so polling would keep an unused queue from expiring.
fn poll_would_prevent_expiry(name: &str, stats: &StatsCache) -> bool {
    stats.current_info(name).is_some_and(QueueInfo::is_expiring)
}

/// Whether the queue is watched because it matches a pattern, rather than by its name.
fn is_pattern_match(info: &QueueInfo, watch_set: &WatchSet) -> bool {
    let name = info.name.as_str();
    let is_work_queue = !info.exclusive
        && !name.ends_with(DELAY_QUEUE_SUFFIX)
        && !name.ends_with(DEAD_LETTER_QUEUE_SUFFIX);
    watch_set.queues.matches(name)
        && !watch_set.queues.names.contains(name)
        && !name.starts_with(OWN_PREFIX)
        && !info.is_stream()
        && (is_work_queue || watch_set.display_only)
}

/// Rejects a depth that the management API shows to be meaningless.
fn validate_depth(name: &str, depth: QueueReading, stats: &StatsCache) -> ReadingResult {
    // A stream keeps its messages after they are consumed, so its depth is not a backlog.
    if stats.is_stream(name) {
        return Err(QueueFault::Stream(name.into()));
    }
    let looks_unused = depth.ready == 0 && depth.consumers == 0;
    if looks_unused && stats.current_info(name).is_some_and(QueueInfo::is_down) {
        return Err(unavailable_fault(name, "it has no leader"));
    }
    Ok(depth)
}

fn add_pattern_faults(
    readings: &mut HashMap<String, ReadingResult>,
    vhost: &str,
    watch_set: &WatchSet,
    stats: &StatsCache,
) {
    for pattern in &watch_set.queues.patterns {
        let fault = match stats.pattern_listing(&watch_set.queues) {
            PatternListing::Pending => continue,
            PatternListing::Failed { cause } => {
                QueueFault::Unlisted { pattern: pattern.clone(), cause }
            }
            PatternListing::Available => {
                if readings.keys().any(|name| matches_pattern(pattern, name)) {
                    continue;
                }
                QueueFault::Missing { queue: pattern.clone(), vhost: vhost.into() }
            }
        };
        readings.insert(pattern.clone(), Err(fault));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{File, Flags};

    /// Polls one queue for each pool for 30 s. Returns the mean time between two polls of the
    /// first queue, and the total number of declares per second.
    async fn poll_rates(pools: usize, sla: &str, first_is_busy: bool) -> (f64, f64) {
        let pool = |n| format!("[pools.q{n}]\nsla = {sla:?}\ndocker.image = 'w'\n");
        let text = format!("broker.url = 'amqp://h'\n{}", (0..pools).map(pool).join(""));
        let file = File::new("queuepace.toml".as_ref(), text);
        let settings = Flags::default().load_with(Some(&file), |_| None).unwrap();
        let watch_set = WatchSet::for_pools(&settings.pools);
        let names = watch_set.queues.names.iter().collect_vec();
        let mut reader = QueueReader::default();
        let mut first_queue_declares = 0.0;
        let mut all_declares = 0.0;
        for _ in 0..120 {
            for name in reader.due_queues(&names, &watch_set, &StatsCache::default()) {
                let ready = u64::from(first_is_busy && name == "q0");
                let depth = QueueReading { ready, ..QueueReading::default() };
                let previous = reader.polled_queues.remove(name);
                let state = PolledQueue::after_poll(previous, Instant::now(), Ok(depth), None);
                reader.polled_queues.insert(name.clone(), state);
                first_queue_declares += f64::from(name == "q0");
                all_declares += 1.0;
            }
            tokio::time::advance(POLL_INTERVAL).await;
        }
        (30.0 / first_queue_declares, all_declares / 30.0)
    }

    #[tokio::test(start_paused = true)]
    async fn a_queue_is_polled_as_often_as_its_sla_needs_within_the_rate_limit() {
        assert_eq!(poll_rates(1, "10m", false).await, (0.25, 4.0));
        assert_eq!(poll_rates(100, "5s", false).await, (0.25, 400.0));
        assert_eq!(poll_rates(100, "30s", false).await.0, 0.75);
        assert_eq!(poll_rates(100, "10m", false).await, (2.0, 50.0));
        assert_eq!(poll_rates(100, "30s", true).await.0, 0.25);
        let (interval, declares) = poll_rates(1000, "5s", false).await;
        assert!(interval <= 1.04 && declares == 1000.0, "{interval} {declares}");
    }
}
