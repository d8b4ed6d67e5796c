//! A pool's scaling policy: its default profile, its scheduled profiles and their rules.

use std::{ops::Range, sync::Arc, time::Duration};

use chrono::NaiveTime;
use chrono_tz::Tz;
use croner::Cron;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    custom::MetricScope,
    problem::{Problem, Within},
    rules::{self, Rule, StepsKeys, TrackKeys},
    schedule::{Date, Schedule, ScheduleKeys},
    values::{Parse, Strings, Text, one_of},
};
use crate::model::{Metric, Sla};

const MAX_WORKERS: u32 = 100_000;
const DEFAULT_MAX_WORKERS: u32 = 10;
const MAX_HEADROOM_PERCENT: f64 = 90.0;
const DEFAULT_WARMUP: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    /// Applies while no scheduled profile does.
    pub default_profile: Profile,
    pub scheduled: Vec<(Schedule, Profile)>,
    /// The rules of all profiles.
    pub rules: Vec<Rule>,
    /// How long rules treat a worker as warming up after it has started consuming.
    pub warmup: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    pub name: Arc<str>,
    pub sla: Option<Sla>,
    /// The safety margin, as a fraction of the SLA's limit from 0 to 0.9.
    pub headroom: f64,
    pub min: u32,
    pub max: u32,
    /// The minimum number of workers while metrics are missing.
    pub min_without_metrics: u32,
    /// The indexes of this profile's rules in [`Policy::rules`].
    pub rules: Range<usize>,
    pub scale_in_when: ScaleInWhen,
}

/// How many of the rules that can scale in must ask for it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ScaleInWhen {
    All,
    Any,
}

impl Policy {
    /// An SLA, and no rule or schedule.
    pub fn of_sla(sla: Sla, headroom: f64, min: u32, max: u32) -> Self {
        Self::without_schedules(Profile {
            sla: Some(sla),
            headroom,
            max,
            ..Profile::with_defaults(min)
        })
    }

    fn without_schedules(default_profile: Profile) -> Self {
        Self { default_profile, scheduled: Vec::new(), rules: Vec::new(), warmup: DEFAULT_WARMUP }
    }

    pub fn profiles(&self) -> impl Iterator<Item = &Profile> {
        [&self.default_profile].into_iter().chain(self.scheduled.iter().map(|(_, profile)| profile))
    }

    /// The limit of each profile's SLA.
    pub fn sla_limits(&self) -> impl Iterator<Item = f64> {
        self.profiles().filter_map(|profile| Some(profile.sla?.limit()))
    }

    pub fn rules_of(&self, profile: &Profile) -> &[Rule] {
        &self.rules[profile.rules.clone()]
    }

    /// The metric of each rule. A metric may appear more than once.
    pub fn metrics(&self) -> impl Iterator<Item = &Metric> {
        self.rules.iter().filter_map(Rule::signal).map(|signal| &signal.metric)
    }

    /// Whether the profile can scale out from zero workers.
    pub fn scales_from_zero(&self, profile: &Profile) -> bool {
        // The resource usage of the pool's own workers is unknown while it has none.
        let works_at_zero =
            |rule: &Rule| rule.signal().is_none_or(|signal| !signal.metric.is_own_usage());
        profile.sla.is_some()
            || self.rules_of(profile).iter().any(|rule| rule.scales_out() && works_at_zero(rule))
    }

    pub(super) fn check(
        common_keys: CommonProfileKeys,
        profiles: Vec<ProfileKeys>,
        warmup: Option<Duration>,
        default_min: u32,
        scope: MetricScope,
    ) -> Result<Self, Problem> {
        let mut policy = Self::without_schedules(Profile::with_defaults(default_min));
        policy.warmup = warmup.unwrap_or(DEFAULT_WARMUP);
        policy.default_profile = policy.derive(common_keys, scope)?;
        for (index, keys) in profiles.into_iter().enumerate() {
            let scheduled = keys.check(&mut policy, scope).within(index).within("profile")?;
            policy.scheduled.push(scheduled);
        }
        let Profile { sla, min, max, .. } = policy.default_profile;
        if sla.is_none() && policy.rules.is_empty() && policy.scheduled.is_empty() && min < max {
            return Err(Problem::new(
                "the pool has no policy: give it an sla, such as \"p95 < 5s\", \
                 or a track rule, a step rule or a profile",
            ));
        }
        Ok(policy)
    }

    /// Builds a profile by applying the keys to the default profile, and adds its rules to the
    /// policy.
    fn derive(
        &mut self,
        common_keys: CommonProfileKeys,
        scope: MetricScope,
    ) -> Result<Profile, Problem> {
        let base = &self.default_profile;
        let max = common_keys.max.map_or(base.max, |max| max.0);
        if max > MAX_WORKERS {
            return Err(Problem::at("max", format!("{max} is too many: at most {MAX_WORKERS}")));
        }
        let count = |key, given: Option<Text<u32>>, inherited: u32| match given {
            Some(Text(count)) if count > max => Err(Problem::at(
                key,
                format!("{key} ({count}) is above max ({max}): lower it or raise max"),
            )),
            _ => Ok(given.map_or(inherited.min(max), |count| count.0)),
        };
        let own_rules = rules::check(common_keys.track, common_keys.step, scope)?;
        let first_rule = self.rules.len();
        let profile = Profile {
            name: base.name.clone(),
            sla: common_keys.sla.map_or(base.sla, |sla| sla.0),
            headroom: common_keys.headroom.map_or(base.headroom, |Text(share)| share.0),
            min: count("min", common_keys.min, base.min)?,
            max,
            min_without_metrics: count("default", common_keys.default, base.min_without_metrics)?,
            rules: if own_rules.is_empty() {
                base.rules.clone()
            } else {
                first_rule..first_rule + own_rules.len()
            },
            scale_in_when: common_keys.scale_in_when.map_or(base.scale_in_when, |it| it.0),
        };
        self.rules.extend(own_rules);
        Ok(profile)
    }
}

impl Profile {
    fn with_defaults(min: u32) -> Self {
        Self {
            name: "default".into(),
            sla: None,
            headroom: 0.0,
            min,
            max: DEFAULT_MAX_WORKERS,
            min_without_metrics: 0,
            rules: 0..0,
            scale_in_when: ScaleInWhen::All,
        }
    }
}

/// The keys that a pool and a profile have in common. Each declares them itself, because serde's
/// `flatten` would lose the line numbers in errors.
pub(super) struct CommonProfileKeys {
    pub sla: Option<Text<Option<Sla>>>,
    pub headroom: Option<Text<Headroom>>,
    pub min: Option<Text<u32>>,
    pub max: Option<Text<u32>>,
    pub default: Option<Text<u32>>,
    pub scale_in_when: Option<Text<ScaleInWhen>>,
    pub track: Vec<TrackKeys>,
    pub step: Vec<StepsKeys>,
}

/// Other terms for certain times. What it does not set is the pool's.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ProfileKeys {
    name: String,
    /// Such as "mon-fri" or "sat,sun". Default: every day.
    days: Option<Strings>,
    /// Such as "08:00". Without `to`, the profile lasts until another one starts.
    from: Option<Text<NaiveTime>>,
    /// Such as "18:00". If it is not after `from`, it is on the day after.
    to: Option<Text<NaiveTime>>,
    /// When it starts, such as "0 8 1 * *". Without `until`, it lasts until another one starts.
    cron: Option<Text<Cron>>,
    /// When it ends, as a cron expression.
    until: Option<Text<Cron>>,
    /// Such as "2027-11-26 00:00". Profiles with dates come before those that recur.
    start: Option<Text<Date>>,
    /// The first moment that is no longer part of it.
    end: Option<Text<Date>>,
    /// Such as "Europe/Prague". Default: UTC.
    timezone: Option<Text<Tz>>,
    /// Another SLA, or "off".
    sla: Option<Text<Option<Sla>>>,
    headroom: Option<Text<Headroom>>,
    /// These workers are started early enough to be up when the profile begins.
    min: Option<Text<u32>>,
    max: Option<Text<u32>>,
    default: Option<Text<u32>>,
    scale_in_when: Option<Text<ScaleInWhen>>,
    /// With any rule of its own, a profile has none of the pool's.
    #[serde(default)]
    track: Vec<TrackKeys>,
    #[serde(default)]
    step: Vec<StepsKeys>,
}

impl ProfileKeys {
    fn check(
        self,
        policy: &mut Policy,
        scope: MetricScope,
    ) -> Result<(Schedule, Profile), Problem> {
        let name = self.name.trim();
        if name.is_empty() || policy.profiles().any(|profile| *profile.name == *name) {
            let remedy = "give each profile a name of its own, other than `default`";
            return Err(Problem::at("name", remedy));
        }
        let schedule = ScheduleKeys {
            days: self.days,
            from: self.from.map(|it| it.0),
            to: self.to.map(|it| it.0),
            cron: self.cron.map(|it| it.0),
            until: self.until.map(|it| it.0),
            start: self.start.map(|it| it.0),
            end: self.end.map(|it| it.0),
            zone: self.timezone.map_or(Tz::UTC, |zone| zone.0),
        };
        let Self { sla, headroom, min, max, default, scale_in_when, track, step, .. } = self;
        let common_keys =
            CommonProfileKeys { sla, headroom, min, max, default, scale_in_when, track, step };
        Ok((schedule.check()?, Profile { name: name.into(), ..policy.derive(common_keys, scope)? }))
    }
}

#[derive(Clone, Copy)]
pub struct Headroom(pub f64);

impl std::str::FromStr for Headroom {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::parse(text)
    }
}

impl Parse for Headroom {
    fn parse(text: &str) -> Result<Self, String> {
        let percent = text.trim().strip_suffix('%').and_then(|number| f64::parse(number).ok());
        (percent
            .filter(|percent| *percent <= MAX_HEADROOM_PERCENT)
            .map(|percent| Self(percent / 100.0)))
        .ok_or_else(|| format!("`{text}` is not a share from \"0%\" to \"90%\""))
    }
}

impl Parse for ScaleInWhen {
    fn parse(text: &str) -> Result<Self, String> {
        one_of(text, &[("all", Self::All), ("any", Self::Any)])
    }
}
