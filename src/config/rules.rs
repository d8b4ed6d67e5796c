//! Target tracking and step rules.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    custom::Names,
    problem::{Problem, Within},
    steps::{self, StepKeys},
    values::{Parse, Period, Text, one_of},
};
use crate::model::{Builtin, Change, Metric, Sla, Statistic, Step, Unit};

/// Bounds the memory of a rule.
const MOST_GRAINS: u64 = 86_400;

#[derive(Clone, Debug, PartialEq)]
pub enum Rule {
    Track(Track),
    /// Tracks a percentile of the pool's critical time, which takes an SLA controller.
    TrackSla {
        sla: Sla,
        scale_in: bool,
    },
    Steps(Steps),
}

/// How a metric becomes the one number that a rule compares.
#[derive(Clone, Debug, PartialEq)]
pub struct Signal {
    pub metric: Metric,
    /// The number is divided by the count of workers.
    pub per_worker: bool,
    /// Whole seconds, as is `window`, which is a whole number of grains too.
    pub grain: Duration,
    pub statistic: Statistic,
    pub window: Duration,
    pub aggregate: Statistic,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Track {
    pub signal: Signal,
    pub target: f64,
    pub scale_in: bool,
    pub scale_in_after: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Steps {
    pub signal: Signal,
    /// The most extreme first.
    pub steps: Vec<Step>,
    pub min_change: u32,
    pub cooldown: Duration,
}

impl Rule {
    pub fn signal(&self) -> Option<&Signal> {
        match self {
            Self::Track(Track { signal, .. }) | Self::Steps(Steps { signal, .. }) => Some(signal),
            Self::TrackSla { .. } => None,
        }
    }

    pub fn scales_out(&self) -> bool {
        match self {
            Self::Steps(rule) => rule.steps.iter().any(Step::adds),
            Self::Track(_) | Self::TrackSla { .. } => true,
        }
    }

    pub fn scales_in(&self) -> bool {
        match self {
            Self::Steps(rule) => rule.steps.iter().any(Step::removes),
            Self::Track(Track { scale_in, .. }) | Self::TrackSla { scale_in, .. } => *scale_in,
        }
    }
}

impl Signal {
    /// Whether the number doubles when the workers are halved.
    pub fn is_shared(&self) -> bool {
        let of_each = matches!(self.metric, Metric::Own(Builtin::Usage(_) | Builtin::Utilization));
        let summed = self.statistic == Statistic::Total && self.metric.is_own_usage();
        self.per_worker || of_each && !summed && !self.counts()
    }

    /// Whether the number is one of samples or grains, and so has no unit.
    fn counts(&self) -> bool {
        [self.statistic, self.aggregate].contains(&Statistic::Count)
    }

    pub fn unit(&self) -> Unit {
        if self.counts() { Unit::Number } else { self.metric.unit() }
    }

    /// An average of one-second grains, as tracking uses it.
    fn new(name: &str, per_worker: Option<Text<bool>>, names: Names) -> Result<Self, Problem> {
        let metric = names.metric(name).map_err(|message| Problem::at("metric", message))?;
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
        let (second, average) = (Duration::from_secs(1), Statistic::Average);
        let (grain, window) = (second, second);
        Ok(Self { metric, per_worker, grain, statistic: average, window, aggregate: average })
    }

    fn over(self, grain: Duration, window: Duration) -> Result<Self, Problem> {
        let (each, whole) = (grain.as_secs(), window.as_secs());
        if whole % each != 0 || whole / each > MOST_GRAINS {
            let remedy = format!("make it from 1 to {MOST_GRAINS} whole grains of {each}s");
            return Err(Problem::at("window", remedy));
        }
        Ok(Self { grain, window, ..self })
    }

    /// Reads a target or a threshold.
    pub(super) fn value(&self, text: &str) -> Result<f64, String> {
        let misfit = |form| format!("`{}` does not fit {}: write {form}", text.trim(), self.metric);
        self.unit().parse(text).map_err(misfit)
    }
}

/// Target tracking: as many workers as keep a metric at a value.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct TrackKeys {
    /// Such as backlog_per_worker, cpu, pools.NAME.backlog, queues.NAME.ready, or one of [metrics].
    metric: String,
    /// In the metric's unit, such as 100, "70%" or "2s".
    target: Text<String>,
    /// The metric is a total: divide it by the number of workers. Default: false.
    per_worker: Option<Text<bool>>,
    /// The metric is averaged over this long. Default: 10s.
    window: Option<Text<Period>>,
    /// Whether the rule removes workers too. Default: true.
    scale_in: Option<Text<bool>>,
    /// Workers go only when fewer have been enough for this long. Default: 1m.
    scale_in_after: Option<Text<Period>>,
}

/// A step rule. One step and a cooldown make a threshold rule.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct StepsKeys {
    /// Such as backlog_per_worker, cpu, pools.NAME.backlog, queues.NAME.ready, or one of [metrics].
    metric: String,
    /// Divide the aggregate by the number of workers. Default: false.
    per_worker: Option<Text<bool>>,
    /// The rule acts at most once in a grain. Default: 10s, or the most below that fits the window.
    grain: Option<Text<Period>>,
    /// Of the samples in each grain: average, min, max, total, last or count. Default: average.
    statistic: Option<Text<Statistic>>,
    /// Default: one grain.
    window: Option<Text<Period>>,
    /// Of the grains in the window: average, min, max, total, last or count. Default: average.
    aggregate: Option<Text<Statistic>>,
    /// The most extreme step that matches wins.
    steps: Vec<StepKeys>,
    /// A percentage changes the count by at least this many. Default: 1.
    min_change: Option<Text<u32>>,
    /// The rule waits this long after any change of the pool's count. Default: none.
    cooldown: Option<Text<Duration>>,
}

impl Parse for Statistic {
    fn parse(text: &str) -> Result<Self, String> {
        let names = [
            ("average", Self::Average),
            ("min", Self::Min),
            ("max", Self::Max),
            ("total", Self::Total),
            ("last", Self::Last),
            ("count", Self::Count),
        ];
        // The names that AWS and Azure use.
        match text.trim().to_lowercase().as_str() {
            "minimum" => Ok(Self::Min),
            "maximum" => Ok(Self::Max),
            "sum" => Ok(Self::Total),
            _ => one_of(text, &names),
        }
    }
}

pub(super) fn check(
    track: Vec<TrackKeys>,
    step: Vec<StepsKeys>,
    names: Names,
) -> Result<Vec<Rule>, Problem> {
    let track = track.into_iter().enumerate();
    let step = step.into_iter().enumerate();
    (track.map(|(index, keys)| keys.check(names).within(index).within("track")))
        .chain(step.map(|(index, keys)| keys.check(names).within(index).within("step")))
        .collect()
}

impl TrackKeys {
    fn check(self, names: Names) -> Result<Rule, Problem> {
        let signal = Signal::new(&self.metric, self.per_worker, names)?;
        let at_target = |message| Problem::at("target", message);
        let target = signal.value(&self.target.0).map_err(at_target)?;
        if target <= 0.0 {
            return Err(at_target("the target must be above zero".into()));
        }
        let scale_in = self.scale_in.is_none_or(|Text(on)| on);
        if let Metric::Own(Builtin::CriticalTime(percentile)) = signal.metric {
            let timings = [("window", self.window), ("scale_in_after", self.scale_in_after)];
            if let Some((key, _)) = timings.iter().find(|(_, given)| given.is_some()) {
                let remedy = "the SLA controller tracks critical time, at its own pace: \
                              leave this out, or use a step rule";
                return Err(Problem::at(key, remedy));
            }
            let limit = Duration::try_from_secs_f64(target).unwrap_or(Duration::MAX);
            let sla = Sla::new(percentile, limit).map_err(at_target)?;
            return Ok(Rule::TrackSla { sla, scale_in });
        }
        Ok(Rule::Track(Track {
            signal: signal.over(Duration::from_secs(1), Period::or(self.window, 10))?,
            target,
            scale_in,
            scale_in_after: Period::or(self.scale_in_after, 60),
        }))
    }
}

impl StepsKeys {
    fn check(self, names: Names) -> Result<Rule, Problem> {
        let window = Period::or(self.window, 10).as_secs();
        let fitting = (1..=10).rfind(|grain| window.is_multiple_of(*grain)).unwrap_or(1);
        let grain = Period::or(self.grain, fitting);
        let signal = Signal {
            statistic: self.statistic.map(|it| it.0).unwrap_or_default(),
            aggregate: self.aggregate.map(|it| it.0).unwrap_or_default(),
            ..Signal::new(&self.metric, self.per_worker, names)?
        };
        let signal = signal.over(grain, Period::or(self.window, grain.as_secs()))?;
        let steps = steps::check(self.steps, &signal).within("steps")?;
        let in_percent = steps.iter().any(|step| matches!(step.change, Change::Percent(_)));
        if self.min_change.is_some() && !in_percent {
            let remedy = "this applies to changes in percent, and no step has one: leave it out";
            return Err(Problem::at("min_change", remedy));
        }
        Ok(Rule::Steps(Steps {
            signal,
            steps,
            min_change: self.min_change.map_or(1, |Text(count)| count.max(1)),
            cooldown: self.cooldown.map_or(Duration::ZERO, |cooldown| cooldown.0),
        }))
    }
}
