//! Why a pool cannot meet its SLA.

use std::fmt;

use super::{Count, Rounded, Seconds, Sla, Span};

/// A reason why more workers would not help. It lasts as long as its cause.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bottleneck {
    /// Messages wait too long in prefetch buffers. `advised_prefetch` is the recommended prefetch.
    ExcessivePrefetch { unacked: u64, prefetch: Option<u32>, advised_prefetch: u32 },
    /// Messages are requeued in a loop, at this rate a second.
    Poison { redeliveries: f64 },
    /// Something that the workers share limits them to `rate` messages a second.
    Saturated { rate: f64, workers: u32 },
    /// The service time alone is above the SLA's limit.
    SlowService { service_time: Seconds, sla: Sla },
    /// Workers hold messages and finish none.
    Stuck { unacked: u64, stalled_for: Seconds },
    /// The queue has `x-single-active-consumer`.
    SingleActive,
    /// Workers hold messages that are not yet due.
    Scheduled { count: u64 },
}

/// The forecast for a pool that cannot have the workers that its SLA needs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Overload {
    pub sla: Sla,
    pub workers: u32,
    /// The critical time of a message that is sent now.
    pub critical_time: Seconds,
    /// The workers that would meet the SLA.
    pub needed: u32,
    /// When the backlog will be gone. `None` while messages arrive as fast as they are finished.
    pub clear_in: Option<Seconds>,
}

/// Whether a message that is sent now can be finished in time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Admission {
    Open,
    /// A message could be in time again after this long, if no more were sent meanwhile.
    RetryAfter(Seconds),
}

impl fmt::Display for Bottleneck {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::ExcessivePrefetch { unacked, prefetch, advised_prefetch } => {
                let setting = match prefetch {
                    Some(u32::MAX) => "an unlimited prefetch".into(),
                    Some(prefetch) => format!("a prefetch of {prefetch}"),
                    None => "their prefetch".into(),
                };
                write!(
                    f,
                    "workers hold {unacked} messages by {setting}, out of a new worker's reach: \
                     lower the prefetch to {advised_prefetch}"
                )
            }
            Self::Poison { redeliveries } => write!(
                f,
                "messages are in a redelivery loop, {} times a second: reject a poison message \
                 without requeueing it, or give the queue a delivery limit",
                Rounded(redeliveries),
            ),
            Self::Saturated { rate, workers } => write!(
                f,
                "more workers add nothing to {} messages a second, so the pool is held at {workers}: \
                 something that they share is saturated, such as a database or the host",
                Rounded(rate),
            ),
            Self::SlowService { service_time, sla } => write!(
                f,
                "a message takes {} in a worker, so no number of workers can keep {sla}: \
                 raise the limit or make the work faster",
                Span(service_time),
            ),
            Self::Stuck { unacked, stalled_for } => write!(
                f,
                "workers hold {} and have finished none for {}: see in their logs what they wait for",
                Count(unacked as u32, "message"),
                Span(stalled_for),
            ),
            Self::SingleActive => f.write_str(
                "the queue has a single active consumer, so a second worker would only stand by: \
                 split the queue, or declare it without x-single-active-consumer",
            ),
            Self::Scheduled { count } => write!(
                f,
                "{} not yet due must wait unacked in workers, which stay for that: \
                 they are not late, and a scheduler outside the workers would free them",
                Count(count as u32, "task"),
            ),
        }
    }
}

impl fmt::Display for Overload {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { sla, workers, critical_time, needed, clear_in } = *self;
        write!(
            f,
            "at its maximum of {}, the pool will miss {sla} by {}: it would take {needed}, so raise \
             the maximum or send less; ",
            Count(workers, "worker"),
            Span(critical_time - sla.limit()),
        )?;
        match clear_in {
            Some(time) => write!(f, "the backlog will be gone in {}", Span(time)),
            None => f.write_str("at this rate of arrivals the backlog will not go"),
        }
    }
}
