//! Target tracking and step rules.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    custom::MetricScope,
    problem::{Problem, Within},
    signal::Signal,
    steps::{self, StepKeys},
    values::{Parse, Period, Text, one_of},
};
use crate::model::{Builtin, Change, Metric, Sla, Statistic, Step};

const TRACKING_GRAIN: Duration = Duration::from_secs(1);
const DEFAULT_TRACKING_WINDOW: Duration = Duration::from_secs(10);
const DEFAULT_SCALE_IN_AFTER: Duration = Duration::from_mins(1);
const DEFAULT_STEP_GRAIN: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq)]
pub enum Rule {
    Track(Track),
    /// Tracks a percentile of the pool's critical time, which needs an SLA controller.
    TrackSla {
        sla: Sla,
        scale_in: bool,
    },
    Steps(Steps),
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
        let scope = [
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
            _ => one_of(text, &scope),
        }
    }
}

pub(super) fn check(
    track: Vec<TrackKeys>,
    step: Vec<StepsKeys>,
    scope: MetricScope,
) -> Result<Vec<Rule>, Problem> {
    let track = track.into_iter().enumerate();
    let step = step.into_iter().enumerate();
    (track.map(|(index, keys)| keys.check(scope).within(index).within("track")))
        .chain(step.map(|(index, keys)| keys.check(scope).within(index).within("step")))
        .collect()
}

impl TrackKeys {
    fn check(self, scope: MetricScope) -> Result<Rule, Problem> {
        let signal = Signal::new(&self.metric, self.per_worker, scope)?;
        let at_target = |message| Problem::at("target", message);
        let target = signal.parse_value(&self.target.0).map_err(at_target)?;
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
            signal: signal.with_window(
                TRACKING_GRAIN,
                Period::given_or(self.window, DEFAULT_TRACKING_WINDOW),
            )?,
            target,
            scale_in,
            scale_in_after: Period::given_or(self.scale_in_after, DEFAULT_SCALE_IN_AFTER),
        }))
    }
}

impl StepsKeys {
    fn check(self, scope: MetricScope) -> Result<Rule, Problem> {
        // Unless it is given, the grain is the longest that divides the window, up to the default.
        let window_seconds = Period::given_or(self.window, DEFAULT_STEP_GRAIN).as_secs();
        let longest_divisor = (1..=DEFAULT_STEP_GRAIN.as_secs())
            .rfind(|seconds| window_seconds.is_multiple_of(*seconds))
            .unwrap_or(1);
        let grain = Period::given_or(self.grain, Duration::from_secs(longest_divisor));
        let signal = Signal {
            statistic: self.statistic.map(|it| it.0).unwrap_or_default(),
            aggregate: self.aggregate.map(|it| it.0).unwrap_or_default(),
            ..Signal::new(&self.metric, self.per_worker, scope)?
        };
        let signal = signal.with_window(grain, Period::given_or(self.window, grain))?;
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
