//! What a broker shows of a queue. Whatever it leaves out is `None`, never zero.

use super::Seconds;

/// How often RabbitMQ refreshes its statistics.
pub const STATS_INTERVAL: Seconds = 5.0;

/// The state of one queue, or the sum of several, at one time.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct QueueReading {
    /// Messages that have not been delivered. From the last passive declare of the queue or, if
    /// the queue is not polled, from the management API.
    pub ready: u64,
    /// All consumers, external ones included. From the same source as `ready`.
    pub consumers: u32,
    /// The latest statistics from an HTTP API, if one responds.
    pub stats: Option<QueueStats>,
    /// Unacked messages that the workers report as not yet due.
    pub not_due_in_workers: u64,
    /// Due messages that the workers report as unfinished, acked or not.
    pub reported_in_flight: u64,
    /// Messages in the queue that are not yet due. `ready` leaves them out.
    pub not_due_in_queue: u64,
    /// Messages in a separate delay queue. It takes a worker to move them here when they are due.
    pub in_delay_queue: u64,
    /// The broker blocks publishers, as it is short of memory or disk.
    pub alarm: bool,
}

/// What the broker's HTTP APIs show of a queue.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct QueueStats {
    pub counters: Option<Counters>,
    /// Unacked messages. The value is up to two statistics intervals old.
    pub unacked: Option<u64>,
    /// The `timestamp` property of the oldest message, in whatever unit its publisher chose.
    pub head_timestamp: Option<u64>,
    pub auto_delete: bool,
    /// Only one consumer at a time is given messages.
    pub single_active: bool,
    /// The most messages that a consumer may hold; `u32::MAX` for no limit.
    pub prefetch: Option<u32>,
    /// A consumer takes messages without acknowledging them.
    pub auto_ack: bool,
    /// How often a client has asked for one message, as workers that never subscribe do.
    pub basic_gets: Option<u64>,
    /// Changes when a node joins or leaves the cluster. The counters then jump by its share.
    pub epoch: u32,
}

/// Totals that only grow, until the broker restarts or the queue is declared again.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counters {
    /// Messages delivered for the first time.
    pub delivered: u64,
    pub finished: u64,
    /// Messages delivered again.
    pub redelivered: u64,
    /// The values are current, and not from some time in the last statistics interval.
    pub live: bool,
}

/// The times that a worker reports for one message.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TimingReport {
    pub critical_time: Seconds,
    pub service_time: Option<Seconds>,
}

/// Where timing reports come from.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TimingSource {
    /// The workers publish them.
    Reports,
    /// The copies of processed messages that NServiceBus and Rebus send to this exchange, with this
    /// routing key.
    Audit { exchange: String, key: String },
    /// The task events of Celery.
    Celery,
}

impl QueueReading {
    /// The sum of two queues. A value that is unknown for either is unknown for the sum.
    pub fn plus(self, other: Self) -> Self {
        Self {
            ready: self.ready + other.ready,
            consumers: self.consumers + other.consumers,
            stats: self.stats.zip(other.stats).map(|(ours, theirs)| ours.plus(theirs)),
            not_due_in_workers: self.not_due_in_workers + other.not_due_in_workers,
            reported_in_flight: self.reported_in_flight + other.reported_in_flight,
            not_due_in_queue: self.not_due_in_queue + other.not_due_in_queue,
            in_delay_queue: self.in_delay_queue + other.in_delay_queue,
            alarm: self.alarm || other.alarm,
        }
    }
}

impl Counters {
    pub fn plus(self, other: Self) -> Self {
        Self {
            delivered: self.delivered.saturating_add(other.delivered),
            finished: self.finished.saturating_add(other.finished),
            redelivered: self.redelivered.saturating_add(other.redelivered),
            live: self.live && other.live,
        }
    }
}

impl QueueStats {
    fn plus(self, other: Self) -> Self {
        // A queue that has never delivered a message has no counters, and adds nothing.
        let counters = [self.counters, other.counters].into_iter().flatten().reduce(Counters::plus);
        Self {
            counters,
            unacked: self.unacked.zip(other.unacked).map(|(a, b)| a.saturating_add(b)),
            head_timestamp: [self.head_timestamp, other.head_timestamp].into_iter().flatten().min(),
            auto_delete: self.auto_delete || other.auto_delete,
            single_active: self.single_active && other.single_active,
            prefetch: self.prefetch.max(other.prefetch),
            auto_ack: self.auto_ack || other.auto_ack,
            basic_gets: [self.basic_gets, other.basic_gets]
                .into_iter()
                .flatten()
                .reduce(u64::saturating_add),
            epoch: self.epoch.wrapping_add(other.epoch),
        }
    }
}
