//! What is remembered about a queue from one poll to the next.

use std::{collections::HashMap, time::Duration};

use tokio::time::Instant;

use super::depth_probe::ReadingResult;
use crate::{
    broker::{names::delay_queue_name, stats::StatsCache},
    model::Counters,
};

/// A queue counts as busy for this long after it last changed or had ready messages.
const BUSY_PERIOD: Duration = Duration::from_secs(10);
/// Dramatiq declares a delay queue within this time after the main queue.
const DELAY_QUEUE_DECLARE_TIME: Duration = Duration::from_secs(2);
/// A Dramatiq worker takes delayed messages at once and holds them unacked until they are due. The
/// HTTP APIs show unacked messages within this time, so the last count is kept until then.
const DELAYED_COUNT_TTL: Duration = Duration::from_secs(15);
/// Without an HTTP API, unacked messages are invisible. The last count then keeps a worker running
/// for this long. If messages return to the delay queue when it stops, it is started again.
const DELAYED_COUNT_TTL_WITHOUT_STATS: Duration = Duration::from_mins(5);

pub struct PolledQueue {
    /// The result of the last poll.
    pub depth: ReadingResult,
    pub polled_at: Instant,
    /// The delivery counters at the time of the last poll.
    counters: Option<Counters>,
    busy_until: Instant,
    pub delay_queue: DelayQueueState,
}

impl PolledQueue {
    /// The state after a poll at `now` has returned `depth`.
    pub fn after_poll(
        previous: Option<Self>,
        now: Instant,
        depth: ReadingResult,
        counters: Option<Counters>,
    ) -> Self {
        let mut is_busy = depth.as_ref().is_ok_and(|depth| depth.ready > 0);
        let mut busy_until = now;
        let mut delay_queue = DelayQueueState::new(now);
        if let Some(previous) = previous {
            is_busy |= previous.depth != depth || previous.counters != counters;
            busy_until = previous.busy_until;
            if previous.depth.is_ok() {
                delay_queue = previous.delay_queue;
            }
        }
        if is_busy {
            busy_until = now + BUSY_PERIOD;
        }
        Self { depth, polled_at: now, counters, busy_until, delay_queue }
    }

    /// Whether the queue was recently active, or its counters have changed since the last poll.
    pub fn is_busy(&self, now: Instant, current_counters: Option<Counters>) -> bool {
        now < self.busy_until || self.counters != current_counters
    }
}

/// Tracks the Dramatiq delay queue that a watched queue may have. Its messages reach the main
/// queue only through a worker, so they keep a pool from scaling to zero.
pub struct DelayQueueState {
    main_queue_found_at: Instant,
    /// Whether the delay queue exists, according to the last declare of it.
    exists: Option<bool>,
    last_count: Option<DelayedCount>,
}

struct DelayedCount {
    messages: u64,
    expires_at: Instant,
}

impl DelayQueueState {
    fn new(main_queue_found_at: Instant) -> Self {
        Self { main_queue_found_at, exists: None, last_count: None }
    }

    /// Whether to poll the delay queue of `main_queue`. The broker logs an error for each declare
    /// of a missing queue, so its existence is tested only once, and only if the management API
    /// cannot tell.
    pub fn should_poll(&self, main_queue: &str, stats: &StatsCache) -> bool {
        if stats.last_known_info(main_queue).is_some() {
            return stats.last_known_info(&delay_queue_name(main_queue)).is_some();
        }
        match self.exists {
            Some(exists) => exists,
            None => {
                !stats.management_has_ever_responded()
                    && self.main_queue_found_at.elapsed() >= DELAY_QUEUE_DECLARE_TIME
            }
        }
    }

    /// Takes in the results of a poll, and returns the number of delayed messages.
    pub fn update(
        &mut self,
        main_queue: &str,
        polled_depths: &HashMap<String, ReadingResult>,
        stats: &StatsCache,
    ) -> u64 {
        let name = delay_queue_name(main_queue);
        let now = Instant::now();
        let polled = polled_depths.get(&name);
        if let Some(result) = polled {
            self.exists = Some(result.is_ok());
        }
        let ready = match polled {
            Some(Ok(depth)) => depth.ready,
            _ => stats.management_depth(&name).map_or(0, |depth| depth.ready),
        };
        let unacked = stats.queue_stats(&name).and_then(|stats| stats.unacked);
        let messages = ready.max(unacked.unwrap_or(0));
        if messages > 0 {
            let ttl = match unacked {
                Some(_) => DELAYED_COUNT_TTL,
                None => DELAYED_COUNT_TTL_WITHOUT_STATS,
            };
            self.last_count = Some(DelayedCount { messages, expires_at: now + ttl });
        }
        match &self.last_count {
            Some(count) if now < count.expires_at => count.messages,
            _ => 0,
        }
    }
}
