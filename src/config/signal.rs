//! How a rule reduces the samples of a metric to one number.

use std::time::Duration;

use super::{custom::MetricScope, problem::Problem, values::Text};
use crate::model::{Builtin, Metric, Statistic, Unit};

/// Bounds the memory of a rule.
const MAX_GRAINS: u64 = 86_400;

/// The samples in each `grain` of time are reduced with `statistic`, and the grains in the `window`
/// with `aggregate`. The result is the number that a rule compares.
#[derive(Clone, Debug, PartialEq)]
pub struct Signal {
    pub metric: Metric,
    /// The number is divided by the count of workers.
    pub per_worker: bool,
    /// A whole number of seconds. `window` is a whole number of grains.
    pub grain: Duration,
    pub statistic: Statistic,
    pub window: Duration,
    pub aggregate: Statistic,
}

impl Signal {
    /// Whether the number doubles when the workers are halved.
    pub fn is_shared(&self) -> bool {
        let measured_per_worker =
            matches!(self.metric, Metric::Own(Builtin::Usage(_) | Builtin::Utilization));
        let summed_over_workers = self.statistic == Statistic::Total && self.metric.is_own_usage();
        self.per_worker || (measured_per_worker && !summed_over_workers && !self.is_count())
    }

    /// Whether the number is a count of samples or grains, and so has no unit.
    fn is_count(&self) -> bool {
        [self.statistic, self.aggregate].contains(&Statistic::Count)
    }

    pub fn unit(&self) -> Unit {
        if self.is_count() { Unit::Number } else { self.metric.unit() }
    }

    /// A signal that averages the metric over one second.
    pub(super) fn new(
        name: &str,
        per_worker: Option<Text<bool>>,
        scope: MetricScope,
    ) -> Result<Self, Problem> {
        let metric = scope.metric(name).map_err(|message| Problem::at("metric", message))?;
        let (metric, per_worker) = match (metric, per_worker.is_some_and(|Text(on)| on)) {
            (Metric::Own(Builtin::BacklogPerWorker), _) => (Metric::Own(Builtin::Backlog), true),
            (Metric::Own(builtin), true)
                if !matches!(Metric::Own(builtin).unit(), Unit::Number | Unit::PerSecond) =>
            {
                let remedy =
                    format!("{builtin} is no total to share among workers: leave this out");
                return Err(Problem::at("per_worker", remedy));
            }
            other => other,
        };
        Ok(Self {
            metric,
            per_worker,
            grain: Duration::from_secs(1),
            statistic: Statistic::Average,
            window: Duration::from_secs(1),
            aggregate: Statistic::Average,
        })
    }

    pub(super) fn with_window(self, grain: Duration, window: Duration) -> Result<Self, Problem> {
        let grain_seconds = grain.as_secs();
        let window_seconds = window.as_secs();
        if !window_seconds.is_multiple_of(grain_seconds)
            || window_seconds / grain_seconds > MAX_GRAINS
        {
            let remedy = format!("make it from 1 to {MAX_GRAINS} whole grains of {grain_seconds}s");
            return Err(Problem::at("window", remedy));
        }
        Ok(Self { grain, window, ..self })
    }

    /// Parses a target or a threshold in the signal's unit.
    pub(super) fn parse_value(&self, text: &str) -> Result<f64, String> {
        let wrong_unit =
            |form| format!("`{}` does not fit {}: write {form}", text.trim(), self.metric);
        self.unit().parse(text).map_err(wrong_unit)
    }
}
