use std::fmt;

use super::{Amount, Count, Metric, Seconds, Span, Step, Unit};

/// Why a `track` or `step` rule proposes what it does.
#[derive(Clone, Debug, PartialEq)]
pub struct RuleReason {
    pub metric: Metric,
    pub per_worker: bool,
    pub unit: Unit,
    /// As the rule compares it.
    pub value: Option<f64>,
    pub finding: Finding,
    /// What keeps the rule from acting on that.
    pub delay: Option<Delay>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Finding {
    Missing,
    Measuring,
    NoWorker,
    Target {
        target: f64,
        workers: u32,
    },
    Step {
        step: Step,
        workers: u32,
    },
    NoStep,
    /// With this many workers, the rule would ask for more again.
    WouldFlap {
        workers: u32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Delay {
    Cooldown { left: Seconds },
    NextGrain,
    WholeWindow,
    Warming,
    SlowIn { after: Seconds },
    NeverIn,
}

impl fmt::Display for RuleReason {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let amount = |value| Amount(value, self.unit);
        let workers = |count| Count(count, "worker");
        write!(f, "{}{}", self.metric, if self.per_worker { " per worker" } else { "" })?;
        if let Some(value) = self.value {
            let verb = if let Finding::WouldFlap { .. } = self.finding { "would be" } else { "is" };
            write!(f, " {verb} {}", amount(value))?;
        }
        match self.finding {
            Finding::Missing => write!(f, " has no data, so nothing is stopped"),
            Finding::Measuring => write!(f, " is not measured yet"),
            Finding::NoWorker => write!(f, " cannot be measured without a worker"),
            Finding::Target { target, workers: n } => {
                write!(f, ": {} for a target of {}", workers(n), amount(target))
            }
            Finding::Step { step: Step { when, change }, workers: n } => {
                let (sign, threshold) = (when.operator.sign(), amount(when.threshold));
                write!(f, " ({sign} {threshold}): {change} makes {}", workers(n))
            }
            Finding::NoStep => write!(f, ", which matches no step"),
            Finding::WouldFlap { workers: n } => {
                write!(f, " with {}, which would be too few", workers(n))
            }
        }?;
        match self.delay {
            None => Ok(()),
            Some(Delay::Cooldown { left }) => {
                write!(f, ", after {} of cooldown", Span(left.ceil()))
            }
            Some(Delay::NextGrain) => write!(f, ", if the next grain agrees"),
            Some(Delay::WholeWindow) => write!(f, ", once a whole window is measured"),
            Some(Delay::Warming) => write!(f, ", but none is stopped while others warm up"),
            Some(Delay::SlowIn { after }) => write!(f, ", once that has held for {}", Span(after)),
            Some(Delay::NeverIn) => write!(f, ", but this rule does not scale in"),
        }
    }
}
