//! The explanation of a rule's vote.

use std::fmt;

use super::{Amount, Count, Metric, Seconds, Span, Step, Unit};

/// Why a `track` or `step` rule proposes what it does.
#[derive(Clone, Debug, PartialEq)]
pub struct RuleReason {
    pub metric: Metric,
    pub per_worker: bool,
    pub unit: Unit,
    /// The metric's value after aggregation and any division by workers.
    pub value: Option<f64>,
    pub outcome: RuleOutcome,
    /// What keeps the rule from acting on its outcome.
    pub delay: Option<RuleDelay>,
}

/// The result of evaluating a rule.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RuleOutcome {
    /// The metric has no data.
    Missing,
    /// The metric has no value yet, but one is expected soon.
    Measuring,
    /// The metric is the resource usage of workers, and the pool has none.
    NoWorker,
    /// It takes this many workers to bring the metric to the target of a `track` rule.
    Target {
        target: f64,
        workers: u32,
    },
    /// This step matches, and leads to this many workers.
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

/// Why a rule does not act on its outcome.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RuleDelay {
    Cooldown {
        left: Seconds,
    },
    /// No grain has been completed since the count last changed.
    NextGrain,
    /// Scaling in needs samples for the whole window.
    WholeWindow,
    /// Scaling in waits while workers warm up.
    Warming,
    /// Fewer workers must have been enough for this long.
    ScaleInAfter {
        after: Seconds,
    },
    ScaleInDisabled,
}

impl fmt::Display for RuleReason {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let amount = |value| Amount(value, self.unit);
        let workers = |count| Count(count, "worker");
        write!(f, "{}{}", self.metric, if self.per_worker { " per worker" } else { "" })?;
        if let Some(value) = self.value {
            let verb =
                if let RuleOutcome::WouldFlap { .. } = self.outcome { "would be" } else { "is" };
            write!(f, " {verb} {}", amount(value))?;
        }
        match self.outcome {
            RuleOutcome::Missing => write!(f, " has no data, so nothing is stopped"),
            RuleOutcome::Measuring => write!(f, " is not measured yet"),
            RuleOutcome::NoWorker => write!(f, " cannot be measured without a worker"),
            RuleOutcome::Target { target, workers: count } => {
                write!(f, ": {} for a target of {}", workers(count), amount(target))
            }
            RuleOutcome::Step { step: Step { when, change }, workers: count } => {
                let sign = when.operator.sign();
                let threshold = amount(when.threshold);
                write!(f, " ({sign} {threshold}): {change} makes {}", workers(count))
            }
            RuleOutcome::NoStep => write!(f, ", which matches no step"),
            RuleOutcome::WouldFlap { workers: count } => {
                write!(f, " with {}, which would be too few", workers(count))
            }
        }?;
        match self.delay {
            None => Ok(()),
            Some(RuleDelay::Cooldown { left }) => {
                write!(f, ", after {} of cooldown", Span(left.ceil()))
            }
            Some(RuleDelay::NextGrain) => write!(f, ", if the next grain agrees"),
            Some(RuleDelay::WholeWindow) => write!(f, ", once a whole window is measured"),
            Some(RuleDelay::Warming) => write!(f, ", but none is stopped while others warm up"),
            Some(RuleDelay::ScaleInAfter { after }) => {
                write!(f, ", once that has held for {}", Span(after))
            }
            Some(RuleDelay::ScaleInDisabled) => write!(f, ", but this rule does not scale in"),
        }
    }
}
