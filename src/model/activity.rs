//! What the broker shows of a pool's consumers, from which the state of each worker follows.

use std::net::IpAddr;

use super::{Counters, Seconds};

/// The activity on a pool's queues, as of the last reading.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct QueueActivity {
    /// All consumers, external ones included.
    pub consumers: u32,
    /// How many workers are subscribed, draining ones included, if the consumers that are believed
    /// to be external really are.
    pub subscribed_workers: u32,
    /// How many workers are subscribed if no consumer is external.
    pub max_subscribed_workers: u32,
    /// The workers poll for messages, so they do not show as consumers.
    pub polling: bool,
    pub ready: u64,
    /// The queues and their workers are known to hold no unacked message.
    pub idle: bool,
    /// How long no message has been delivered or acked. It is zero if that cannot be seen.
    pub no_delivery_for: Seconds,
    /// How long ago the counters last showed a delivery or an ack, and a redelivery.
    pub delivered_ago: Option<Seconds>,
    pub redelivered_ago: Option<Seconds>,
    /// `None` until a job has been measured, and if workers ack before they do the work.
    pub job_times: Option<JobTimes>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct JobTimes {
    pub mean: Seconds,
    /// How long a worker may need for all messages that it holds.
    pub longest: Seconds,
    /// Workers hold messages that they have not begun, which even a clean drain can return.
    pub are_buffered: bool,
}

/// A consumer of the pool's queues, as the broker saw it some seconds ago.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Consumer {
    pub address: IpAddr,
    /// These two cover the consumer's whole channel.
    pub unacked: Option<u64>,
    pub counters: Option<Counters>,
}
