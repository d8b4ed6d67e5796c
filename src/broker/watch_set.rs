//! Which queues and timing sources to watch on a broker.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::names::DELAY_QUEUE_SUFFIX;
use crate::{
    config::PoolSettings,
    model::{TimingSource, is_pattern, matches_pattern},
};

/// A message that arrives in an idle queue is not noticed until the next poll. The interval
/// between polls is therefore this fraction of the SLA's time limit: 0.75 s for an SLA of 30 s.
const IDLE_INTERVAL_SLA_FRACTION: f64 = 1.0 / 40.0;
const IDLE_INTERVAL_WITHOUT_SLA: Duration = Duration::from_secs(1);
const MAX_IDLE_INTERVAL: Duration = Duration::from_secs(2);

/// The queues and timing sources that a broker's snapshots must cover.
#[derive(Clone, Default, PartialEq)]
pub struct WatchSet {
    pub(super) queues: QueueSelector,
    /// Each timing source to subscribe to, with the queues whose reports are accepted from it.
    pub(super) timing_sources: BTreeMap<TimingSource, QueueSelector>,
    /// Whether patterns also match queues that no pool can work on: exclusive queues, and
    /// Dramatiq's delay and dead-letter queues.
    pub(super) display_only: bool,
    /// The longest time between two polls of an idle queue, by queue name or pattern.
    idle_poll_intervals: BTreeMap<String, Duration>,
}

impl WatchSet {
    /// Watches the queues that these pools consume, and the queues that their rules refer to.
    pub fn for_pools<'a>(pools: impl IntoIterator<Item = &'a PoolSettings>) -> Self {
        let mut set = Self::default();
        for pool in pools {
            let pool_interval = idle_poll_interval_of_pool(pool);
            for queue in pool.queues.iter().cloned().chain(pool.rule_queues()) {
                let interval =
                    set.idle_poll_intervals.entry(queue.clone()).or_insert(MAX_IDLE_INTERVAL);
                *interval = pool_interval.min(*interval);
                set.queues.insert(queue);
            }
            if let Some(source) = &pool.timing_source {
                let queues = set.timing_sources.entry(source.clone()).or_default();
                queues.extend(pool.queues.iter().cloned());
            }
        }
        // Workers may publish their own reports for any queue, without configuration.
        set.timing_sources.insert(TimingSource::Reports, set.queues.clone());
        set
    }

    /// Watches queues that are only displayed, and not scaled.
    pub fn for_display(queues: QueueSelector) -> Self {
        Self {
            timing_sources: [(TimingSource::Reports, queues.clone())].into(),
            queues,
            display_only: true,
            ..Self::default()
        }
    }

    /// The longest time between two polls of `queue` while it is idle. If several names and
    /// patterns select the queue, the shortest of their intervals applies.
    pub(super) fn idle_poll_interval(&self, queue: &str) -> Duration {
        let patterns = self.queues.patterns.iter().map(String::as_str);
        let keys = patterns.filter(|pattern| matches_pattern(pattern, queue)).chain([queue]);
        let intervals = keys.filter_map(|key| self.idle_poll_intervals.get(key).copied());
        intervals.min().unwrap_or(MAX_IDLE_INTERVAL)
    }
}

/// Derives the interval from the strictest SLA among the pool's profiles.
fn idle_poll_interval_of_pool(pool: &PoolSettings) -> Duration {
    match pool.policy.sla_limits().reduce(f64::min) {
        Some(limit) => Duration::from_secs_f64(limit * IDLE_INTERVAL_SLA_FRACTION),
        None => IDLE_INTERVAL_WITHOUT_SLA,
    }
}

/// Selects queues by exact name, and by patterns in which `*` stands for any text.
#[derive(Clone, Default, PartialEq)]
pub struct QueueSelector {
    pub(super) names: BTreeSet<String>,
    pub(super) patterns: BTreeSet<String>,
}

impl QueueSelector {
    pub fn matches(&self, queue: &str) -> bool {
        self.names.contains(queue)
            || self.patterns.iter().any(|pattern| matches_pattern(pattern, queue))
    }

    /// Whether `queue` is selected, or is the Dramatiq delay queue of a selected queue.
    pub(super) fn matches_with_delay_queues(&self, queue: &str) -> bool {
        let main_queue = queue.strip_suffix(DELAY_QUEUE_SUFFIX);
        self.matches(queue) || main_queue.is_some_and(|main_queue| self.matches(main_queue))
    }

    fn insert(&mut self, name_or_pattern: String) {
        if is_pattern(&name_or_pattern) {
            self.patterns.insert(name_or_pattern);
        } else {
            self.names.insert(name_or_pattern);
        }
    }
}

impl Extend<String> for QueueSelector {
    fn extend<T: IntoIterator<Item = String>>(&mut self, names_and_patterns: T) {
        for name_or_pattern in names_and_patterns {
            self.insert(name_or_pattern);
        }
    }
}

impl FromIterator<String> for QueueSelector {
    fn from_iter<T: IntoIterator<Item = String>>(names_and_patterns: T) -> Self {
        let mut selector = Self::default();
        selector.extend(names_and_patterns);
        selector
    }
}
