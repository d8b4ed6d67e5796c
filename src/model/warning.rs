//! Problems that a person should look at.

use std::{fmt, mem::discriminant};

use super::{Bottleneck, Count, Overload, Seconds, Span, WorkerWarning};

/// Something that a person should look at. It lasts as long as its cause.
#[derive(Clone, Debug, PartialEq)]
pub enum Warning {
    /// A queue cannot be read; the text has the cause and the remedy.
    Broker(String),
    /// The broker is lost. It is one warning, though its cause may change with each attempt.
    Outage(String),
    /// No HTTP API answers, for this reason.
    DepthOnly(String),
    /// The broker has an alarm for this resource.
    Alarm(String),
    /// The oldest message claims an age that cannot be right.
    TimestampIgnored {
        claimed_age: Seconds,
    },
    CoarseEstimate,
    /// This many reports were of no use; the cause is that of the last.
    ReportsDropped {
        count: u32,
        cause: &'static str,
    },
    ClocksDisagree {
        ahead: String,
        behind: String,
        by: Seconds,
    },
    /// Even the quickest reported message took this much longer than any that we saw.
    ReportsRunLong {
        by: Seconds,
    },
    AutoAck,
    /// A metric that a rule needs is missing; the text has its name, the cause and the remedy.
    Metric(String),
    UnackedWithheld,
    /// A service's labels are wrong; the text has the cause and the remedy.
    Labels(String),
    /// The settings file, the state folder, a webhook or the election has a problem;
    /// the text has the cause and the remedy.
    Instance(String),
    Bottleneck(Bottleneck),
    Overload(Overload),
    Workers(WorkerWarning),
}

impl Warning {
    /// Whether both describe the same problem, though their measurements may differ.
    pub fn same_as(&self, other: &Self) -> bool {
        match self {
            // These name one worker as an example, which may be another one each time.
            Self::Workers(
                ours @ (WorkerWarning::Crashed { .. }
                | WorkerWarning::NeverConsumed { .. }
                | WorkerWarning::IgnoresSignal { .. }
                | WorkerWarning::BlocksStop { .. }),
            ) => {
                matches!(other, Self::Workers(theirs) if discriminant(ours) == discriminant(theirs))
            }
            Self::Broker(_)
            | Self::Labels(_)
            | Self::Instance(_)
            | Self::Metric(_)
            | Self::Workers(_) => self == other,
            Self::Bottleneck(ours) => {
                matches!(other, Self::Bottleneck(theirs) if discriminant(ours) == discriminant(theirs))
            }
            _ => discriminant(self) == discriminant(other),
        }
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Broker(problem) | Self::Outage(problem) | Self::Labels(problem) | Self::Instance(problem) | Self::Metric(problem) => f.write_str(problem),
            Self::DepthOnly(cause) => write!(
                f,
                "going on from queue depth alone, which hides unacked messages and rates: {cause}"
            ),
            Self::Alarm(resource) => write!(
                f,
                "the broker has an alarm ({resource}) and blocks all publishers, workers that \
                 publish included: free its memory or disk, or raise its limit"
            ),
            Self::TimestampIgnored { claimed_age } => write!(
                f,
                "the timestamp of the oldest message is set aside, as it lies {} in the {}: \
                 check the publisher's clock",
                Span(claimed_age.abs()),
                if *claimed_age < 0.0 { "future" } else { "past" },
            ),
            Self::UnackedWithheld => f.write_str(
                "the broker's API leaves out the queue's unacked count, so busy workers cannot be \
                 told from idle ones: enable its metrics collector or the rabbitmq_prometheus plugin",
            ),
            Self::ReportsDropped { count, cause } => write!(
                f,
                "{} of critical time had to be dropped, and the last one {cause}: \
                 see docs/frameworks.md for the format",
                Count(*count, "report"),
            ),
            Self::ClocksDisagree { ahead, behind, by } => write!(
                f,
                "the clock of {ahead} is at least {} ahead of that of {behind}, which can falsify \
                 the reported critical time: synchronise the clocks",
                Span(*by),
            ),
            Self::ReportsRunLong { by } => write!(
                f,
                "every reported critical time is {} or more above what the queue shows: the \
                 publisher's clock is behind the workers', or messages are held up before the queue",
                Span(*by),
            ),
            Self::AutoAck => f.write_str(
                "a consumer takes messages with automatic acks, so the broker cannot show what it \
                 has yet to do, and workers go only after a long quiet: ack each message after its \
                 work, and set a prefetch",
            ),
            Self::CoarseEstimate => f.write_str(
                "an SLA under a second is finer than the estimate of critical time can see: \
                 have the workers report their times",
            ),
            Self::Bottleneck(bottleneck) => bottleneck.fmt(f),
            Self::Overload(overload) => overload.fmt(f),
            Self::Workers(warning) => warning.fmt(f),
        }
    }
}
