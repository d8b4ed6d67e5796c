//! The metrics of one pool, as `measure` produces them and `decide` uses them.

use serde::{Deserialize, Serialize};

use super::{STATS_INTERVAL, Seconds, ServiceModel, StartupTime};

/// Estimated message counts need not be whole. Less than this is a rounding error, not a message.
pub const NEGLIGIBLE_COUNT: f64 = 1e-6;

/// What is known of a pool after a reading. Workers are counted in capacity units.
#[derive(Clone, Debug, Default)]
pub struct Metrics {
    /// Messages in the queue that have not been delivered.
    pub ready: u64,
    /// Messages that are delivered and not finished. Unknown without the broker's statistics.
    pub in_flight: Option<f64>,
    /// Messages that no worker has started, oldest first: the prefetched ones, then the ready ones.
    pub waiting: Vec<Cohort>,
    /// The age of the oldest message. Unknown if that message was already waiting at the first
    /// reading and has no usable timestamp.
    pub oldest_age: Option<Seconds>,
    /// How long no message has been seen, ready or in a worker.
    pub quiet_for: Seconds,
    /// How long workers have certainly held messages without finishing one.
    pub stalled_for: Seconds,
    /// How long readings have come without a gap.
    pub observed_for: Seconds,
    /// An HTTP API of the broker responds, but leaves out the unacked count.
    pub unacked_withheld: bool,
    /// Messages a second.
    pub arrival_rate: Option<f64>,
    pub traffic: Traffic,
    pub completion_rate: Option<f64>,
    pub redelivery_rate: Option<f64>,
    pub service: Option<ServiceModel>,

    /// The pool's own workers that are consuming.
    pub consuming: u32,
    /// Consumers that are not ours, as a number of workers like ours.
    pub external_workers: f64,
    /// How many of `consuming` and `external_workers` have a message.
    pub busy: Option<f64>,
    /// How long ago each worker that is not yet consuming was requested, oldest first.
    pub booting_for: Vec<Seconds>,
    /// Whether any of our workers has ever been seen to consume.
    pub ever_consumed: bool,
    /// How long workers have been running without any of them consuming.
    pub none_consuming_for: Option<Seconds>,
    pub startup: Option<StartupTime>,
    /// If workers exit after some number of messages, the start-up time that falls to each message.
    pub restart_overhead: Seconds,
    /// The queue is deleted with its last consumer.
    pub auto_delete: bool,
    /// Only one consumer at a time is given messages.
    pub single_active: bool,
    /// The most messages that a consumer may hold; `u32::MAX` for no limit.
    pub prefetch: Option<u32>,
    /// Messages that are not yet due, wherever they wait.
    pub scheduled: u64,
    /// The broker blocks publishers, because it is short of memory or disk.
    pub alarm: bool,
    /// How many workers' whole prefetch the scheduled messages would take up.
    pub workers_filled_by_scheduled: u32,

    /// The intervals whose arrivals became known with this reading, in order.
    pub arrivals: Vec<ArrivalInterval>,
    /// How many messages were counted as finished with this reading.
    pub completed: f64,
    /// The critical times that became known with this reading.
    pub new_critical_times: Vec<Cohort>,
}

impl Metrics {
    /// The ready messages, plus those in flight if their number is known.
    pub fn backlog(&self) -> u64 {
        self.ready + self.in_flight.unwrap_or(0.0).round() as u64
    }

    /// Whether the statistics have had time to show all that the workers hold.
    pub fn stats_are_complete(&self) -> bool {
        self.observed_for >= 2.0 * STATS_INTERVAL
    }

    /// Whether the queue and its workers are known to hold no message.
    pub fn is_idle(&self) -> bool {
        self.stats_are_complete() && self.in_flight.is_some() && self.backlog() == 0
    }

    /// If the messages in flight are unknown, workers are kept until no message has been seen for
    /// this long.
    pub fn idle_timeout(&self) -> Seconds {
        const WITHOUT_API: Seconds = 60.0;
        /// An API that leaves out the unacked count probably has a temporary fault, so it is worth
        /// waiting longer for the count.
        const UNACKED_WITHHELD: Seconds = 1800.0;
        if self.unacked_withheld { UNACKED_WITHHELD } else { WITHOUT_API }
    }

    /// How many messages no worker has started.
    pub fn waiting_count(&self) -> f64 {
        self.waiting.iter().map(|cohort| cohort.count).sum()
    }

    /// Whether a worker has taken far longer to start consuming than starts usually take.
    /// `requested` is the number of workers that the pool has asked for.
    pub fn start_is_overdue(&self, requested: u32) -> bool {
        /// A start is overdue after this many typical start-up times, and this much more.
        const OVERDUE_FACTOR: f64 = 3.0;
        const OVERDUE_MARGIN: Seconds = 5.0;
        let (Some(startup), Some(&longest)) = (self.startup, self.booting_for.first()) else {
            return false;
        };
        let batch = self.booting_for.len().max(requested as usize);
        let expected = startup.first + startup.per_additional_worker * batch as f64;
        longest > OVERDUE_MARGIN + OVERDUE_FACTOR * expected
    }

    /// All workers that consume from the queue, external ones included.
    pub fn total_workers(&self) -> f64 {
        f64::from(self.consuming) + self.external_workers
    }
}

/// The arrival rate over other periods than that of [`Metrics::arrival_rate`].
#[derive(Clone, Copy, Debug)]
pub struct Traffic {
    /// Messages a second that have kept arriving over the last few seconds. One batch of messages
    /// does not raise it.
    pub sustained_rate: f64,
    /// Messages a second over the last few minutes.
    pub average_rate: f64,
    /// Near 0 for an even flow, and about 1 when messages come in bursts or one by one.
    pub burstiness: f64,
}

impl Default for Traffic {
    fn default() -> Self {
        Self { sustained_rate: 0.0, average_rate: 0.0, burstiness: 1.0 }
    }
}

/// Messages of about the same age. Estimated counts need not be whole.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cohort {
    pub age: Seconds,
    pub count: f64,
}

/// The messages that arrived in an interval.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ArrivalInterval {
    pub span: Seconds,
    pub count: f64,
}

/// Where critical times come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CriticalTimeSource {
    #[default]
    Estimate,
    Reported,
}
