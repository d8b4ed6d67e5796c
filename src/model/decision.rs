//! How many workers a pool should have, and the reasons that users see.

use std::{fmt, sync::Arc};

use super::{Bottleneck, Count, Rounded, RuleReason, Seconds, Sla, Span};

/// How many workers a pool should have, in capacity units, and why.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Decision {
    pub desired: u32,
    /// The count before the limit that all pools share was applied.
    pub before_shared_limit: u32,
    /// The lower bound in force. The shared limit does not go below it.
    pub min: u32,
    /// The upper bound in force.
    pub max: u32,
    /// Set while the broker is lost: no worker is started or replaced above this count.
    pub outage_limit: Option<u32>,
    pub mode: Mode,
    /// The limits that changed the count, in the order in which they were applied.
    pub limited_by: Vec<Limit>,
    /// The name of the profile in force, and its SLA.
    pub profile: Arc<str>,
    pub sla: Option<Sla>,
    /// Explanations for people. Code looks at `mode` and `limited_by` instead.
    pub reasons: Vec<Reason>,
}

impl Decision {
    /// The count that the engine is asked for.
    pub fn count_for_engine(&self) -> u32 {
        self.outage_limit.map_or(self.desired, |limit| self.desired.min(limit))
    }

    pub fn is_limited_by(&self, limit: Limit) -> bool {
        self.limited_by.contains(&limit)
    }
}

/// Who sets a pool's worker count.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Mode {
    /// The pool's SLA, rules and schedules.
    #[default]
    Automatic,
    /// An operator has set a count.
    Override,
    /// An operator has stopped the service, so the count is zero until it is started again.
    Stopped,
    /// An operator has paused scaling.
    Paused,
    /// Another instance is the leader.
    Standby,
}

impl Mode {
    /// Whether the workers are only observed, and none is started or stopped.
    pub fn is_passive(self) -> bool {
        matches!(self, Self::Paused | Self::Standby)
    }
}

/// A bound that changed a pool's worker count.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Limit {
    /// Scale-out waits until the workers that were started consume.
    SlowStart,
    /// The profile's `min`.
    Min,
    /// The higher `min` of a profile that is about to begin.
    UpcomingMin,
    /// One worker runs, because it may declare the queue.
    MissingQueue,
    /// One worker stays, because the queue would be deleted with its last consumer.
    AutoDelete,
    /// Workers stay to hold messages that are not yet due.
    DelayedMessages,
    /// The profile's `min_without_metrics`, while metrics are missing.
    MinWithoutMetrics,
    /// The profile's `max`.
    Max,
    /// `limits.max_workers`, which all pools share.
    Shared,
    /// Draining workers still take up the pool's part of the shared limit.
    Draining,
}

/// The worker count that an SLA or a rule asks for.
#[derive(Clone, Debug, PartialEq)]
pub struct Proposal {
    pub count: u32,
    pub reason: Reason,
}

/// Why a count is what it is. In each variant, `wanted` is the count that it overrules.
#[derive(Clone, Debug, PartialEq)]
pub enum Reason {
    Sla(SlaReason),
    Rule(RuleReason),
    Bottleneck(Bottleneck),
    LastWorker,
    /// The broker has not shown yet what the workers hold.
    InFlightUnknown,
    /// A profile with this minimum is about to begin.
    UpcomingMin {
        profile: Arc<str>,
        min: u32,
    },
    Shared {
        limit: u32,
        wanted: u32,
    },
    /// The pool's share of the limit is still taken by draining workers.
    Draining {
        limit: u32,
        share: u32,
    },
    /// This and the next five are given only by `what-if`.
    ToClear {
        waiting: f64,
        time_per_message: Seconds,
        workers: u32,
        limit: Seconds,
    },
    ToKeepUp {
        rate: f64,
        time_per_message: Seconds,
        workers: u32,
    },
    NoWork,
    SlaUnknown,
    SlaMissed(u32),
    FurtherSteps(u32),
    Min(u32),
    Max {
        max: u32,
        wanted: u32,
    },
    NoReadings,
    MinWithoutMetrics(u32),
    MissingQueue,
    AutoDelete,
    Stopped,
    /// Another instance acts.
    Standby {
        wanted: u32,
    },
    Paused {
        wanted: u32,
    },
    Override {
        count: u32,
        wanted: u32,
    },
    /// No worker has begun to consume yet, or a start is overdue.
    SlowStart {
        wanted: u32,
    },
}

/// Why the SLA controller proposes what it does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SlaReason {
    Wake { waiting: u64 },
    FirstBurst { waiting: u64, workers: u32 },
    Deadline { waiting: u64, time_per_message: Seconds, workers: u32, limit: Seconds },
    Reserve { workers: u32, rate: f64, startup: Seconds },
    Busy { backlog: u64, workers: u32 },
    Spare { workers: u32 },
    Surplus { busy: f64, workers: u32 },
    Idle { quiet_for: Seconds },
    Probe { backlog: u64, workers: u32 },
    Measuring,
    Quiet { drain_after: Seconds },
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Sla(reason) => reason.fmt(f),
            Self::Rule(ref reason) => reason.fmt(f),
            Self::Bottleneck(bottleneck) => bottleneck.fmt(f),
            Self::InFlightUnknown => {
                write!(f, "nothing is stopped until the broker shows what workers hold")
            }
            Self::LastWorker => write!(f, "the last worker stays while there is any load"),
            Self::UpcomingMin { ref profile, min } => {
                write!(f, "profile `{profile}` is about to begin, with a minimum of {min}")
            }
            Self::Shared { limit, wanted } => {
                write!(f, "{wanted} wanted, but all pools share a limit of {limit}")
            }
            Self::Draining { limit, share } => {
                write!(f, "{share} once draining workers have left room under the limit of {limit}")
            }
            Self::ToClear { waiting, time_per_message, workers, limit } => write!(
                f,
                "a backlog of {} at {} each: {} to finish it within {}",
                Rounded(waiting),
                Span(time_per_message),
                Count(workers, "worker"),
                Span(limit),
            ),
            Self::ToKeepUp { rate, time_per_message, workers } => write!(
                f,
                "{} messages a second at {} each: {} to keep up, before any reserve for bursts",
                Rounded(rate),
                Span(time_per_message),
                Count(workers, "worker"),
            ),
            Self::NoWork => write!(f, "there is no message"),
            Self::SlaUnknown => write!(
                f,
                "the SLA has no data, so nothing is stopped: set service_time, \
                 and backlog or arrival_rate"
            ),
            Self::SlaMissed(workers) => write!(
                f,
                "the SLA is missed, so at least {}: to learn how many, set service_time, \
                 and backlog or arrival_rate",
                Count(workers, "worker"),
            ),
            Self::FurtherSteps(workers) => write!(
                f,
                "if the load stays as it is, further steps lead to {}",
                Count(workers, "worker"),
            ),
            Self::Min(min) => write!(f, "the minimum is {min}"),
            Self::Max { max, wanted } => write!(f, "{wanted} wanted, but the maximum is {max}"),
            Self::NoReadings => write!(f, "no fresh readings, so nothing is stopped"),
            Self::MinWithoutMetrics(count) => {
                write!(f, "at least {count} while metrics are missing")
            }
            Self::MissingQueue => write!(f, "a queue does not exist: one worker may declare it"),
            Self::AutoDelete => write!(f, "the queue is auto-delete, so it keeps one worker"),
            Self::Stopped => write!(f, "the service was stopped, and stays so until it is started"),
            Self::Standby { wanted } => write!(f, "left to the leader; {wanted} wanted here"),
            Self::Paused { wanted } => write!(f, "paused by an operator; {wanted} wanted"),
            Self::Override { count, wanted } => {
                write!(f, "an operator set {count}, in place of {wanted}")
            }
            Self::SlowStart { wanted } => {
                write!(f, "{wanted} wanted, once those that were started get to work")
            }
        }
    }
}

impl fmt::Display for SlaReason {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let workers = |count| Count(count, "worker");
        match *self {
            Self::Wake { waiting } => write!(f, "{waiting} waiting and no worker"),
            Self::FirstBurst { waiting, workers: n } => write!(
                f,
                "{waiting} waiting and none finished yet: {} until the service time is known",
                workers(n),
            ),
            Self::Deadline { waiting, time_per_message, workers: n, limit } => write!(
                f,
                "{waiting} waiting at {} each: {} to finish them within {}",
                Span(time_per_message),
                workers(n),
                Span(limit),
            ),
            Self::Reserve { workers: n, rate, startup } => write!(
                f,
                "a start takes {}, too long to wait for: {} in reserve for {} messages a second \
                 and their bursts",
                Span(startup),
                workers(n),
                Rounded(rate),
            ),
            Self::Busy { backlog, workers: n } => {
                write!(f, "a backlog of {backlog} keeps {} busy, in time", workers(n))
            }
            Self::Spare { workers: n } => {
                write!(f, "{} kept a little longer, to save starting anew", workers(n))
            }
            Self::Surplus { busy, workers: n } => {
                write!(f, "nothing waits and {} are busy: {} will do", Rounded(busy), workers(n))
            }
            Self::Idle { quiet_for: ..1.0 } => write!(f, "no message is left"),
            Self::Idle { quiet_for } => write!(f, "no message for {}", Span(quiet_for)),
            Self::Probe { backlog, workers: n } => {
                write!(f, "workers hold all {backlog} with time to spare: trying {}", workers(n))
            }
            Self::Measuring => write!(f, "the load has not been measured yet"),
            Self::Quiet { drain_after } => write!(
                f,
                "work in progress cannot be seen, so workers stay until nothing has waited for {}",
                Span(drain_after),
            ),
        }
    }
}
