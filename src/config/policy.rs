//! What decides a pool's count, at all times and on a schedule.

use std::{ops::Range, sync::Arc, time::Duration};

use chrono::NaiveTime;
use chrono_tz::Tz;
use croner::Cron;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    custom::Names,
    problem::{Problem, Within},
    rules::{self, Rule, StepsKeys, TrackKeys},
    schedule::{Date, Schedule, When},
    values::{Parse, Strings, Text, one_of},
};
use crate::model::{Metric, Sla};

const MOST_WORKERS: u32 = 100_000;
const WARMUP: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    /// In force while no schedule is.
    pub default_profile: Profile,
    pub scheduled: Vec<(Schedule, Profile)>,
    /// Those of all profiles.
    pub rules: Vec<Rule>,
    /// How long rules take a worker for warming after it has got to work.
    pub warmup: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    pub name: Arc<str>,
    pub sla: Option<Sla>,
    /// The share of the SLA's limit that is kept in hand, from 0 up to 0.9.
    pub headroom: f64,
    pub min: u32,
    pub max: u32,
    /// At least this many while metrics are missing.
    pub default: u32,
    /// Its part of [`Policy::rules`].
    pub rules: Range<usize>,
    pub scale_in_when: Agreement,
}

/// How many of the rules that can scale in must ask for it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Agreement {
    All,
    Any,
}

impl Policy {
    /// An SLA, and no rule or schedule.
    pub fn of_sla(sla: Sla, headroom: f64, min: u32, max: u32) -> Self {
        Self::of(Profile { sla: Some(sla), headroom, max, ..Profile::plain(min) })
    }

    fn of(default_profile: Profile) -> Self {
        Self { default_profile, scheduled: Vec::new(), rules: Vec::new(), warmup: WARMUP }
    }

    pub fn profiles(&self) -> impl Iterator<Item = &Profile> {
        [&self.default_profile].into_iter().chain(self.scheduled.iter().map(|(_, profile)| profile))
    }

    pub fn rules_of(&self, profile: &Profile) -> &[Rule] {
        &self.rules[profile.rules.clone()]
    }

    /// What any rule looks at, with repeats.
    pub fn metrics(&self) -> impl Iterator<Item = &Metric> {
        self.rules.iter().filter_map(Rule::signal).map(|signal| &signal.metric)
    }

    /// Whether anything in a profile can ask for a worker when there is none.
    pub fn wakes(&self, profile: &Profile) -> bool {
        let sees = |rule: &Rule| rule.signal().is_none_or(|signal| !signal.metric.is_own_usage());
        profile.sla.is_some() || self.rules_of(profile).iter().any(|r| r.scales_out() && sees(r))
    }

    /// `min` is the minimum if none is given.
    pub(super) fn check(
        terms: ProfileTerms,
        profiles: Vec<ProfileKeys>,
        warmup: Option<Duration>,
        min: u32,
        names: Names,
    ) -> Result<Self, Problem> {
        let mut policy = Self::of(Profile::plain(min));
        policy.warmup = warmup.unwrap_or(WARMUP);
        policy.default_profile = policy.derive(terms, names)?;
        for (index, keys) in profiles.into_iter().enumerate() {
            let scheduled = keys.check(&mut policy, names).within(index).within("profile")?;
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

    /// The usual profile with these terms on top. Their rules join the policy's.
    fn derive(&mut self, terms: ProfileTerms, names: Names) -> Result<Profile, Problem> {
        let base = &self.default_profile;
        let max = terms.max.map_or(base.max, |max| max.0);
        if max > MOST_WORKERS {
            return Err(Problem::at("max", format!("{max} is too many: at most {MOST_WORKERS}")));
        }
        let count = |key, given: Option<Text<u32>>, inherited: u32| match given {
            Some(Text(count)) if count > max => Err(Problem::at(
                key,
                format!("{key} ({count}) is above max ({max}): lower it or raise max"),
            )),
            _ => Ok(given.map_or(inherited.min(max), |count| count.0)),
        };
        let own = rules::check(terms.track, terms.step, names)?;
        let first = self.rules.len();
        let profile = Profile {
            name: base.name.clone(),
            sla: terms.sla.map_or(base.sla, |sla| sla.0),
            headroom: terms.headroom.map_or(base.headroom, |Text(share)| share.0),
            min: count("min", terms.min, base.min)?,
            max,
            default: count("default", terms.default, base.default)?,
            rules: if own.is_empty() { base.rules.clone() } else { first..first + own.len() },
            scale_in_when: terms.scale_in_when.map_or(base.scale_in_when, |it| it.0),
        };
        self.rules.extend(own);
        Ok(profile)
    }
}

impl Profile {
    fn plain(min: u32) -> Self {
        Self {
            name: "default".into(),
            sla: None,
            headroom: 0.0,
            min,
            max: 10,
            default: 0,
            rules: 0..0,
            scale_in_when: Agreement::All,
        }
    }
}

/// The keys that a pool and a profile both have. Each lists them itself, because errors in a
/// flattened table have no line.
pub(super) struct ProfileTerms {
    pub sla: Option<Text<Option<Sla>>>,
    pub headroom: Option<Text<Headroom>>,
    pub min: Option<Text<u32>>,
    pub max: Option<Text<u32>>,
    pub default: Option<Text<u32>>,
    pub scale_in_when: Option<Text<Agreement>>,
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
    scale_in_when: Option<Text<Agreement>>,
    /// With any rule of its own, a profile has none of the pool's.
    #[serde(default)]
    track: Vec<TrackKeys>,
    #[serde(default)]
    step: Vec<StepsKeys>,
}

impl ProfileKeys {
    fn check(self, policy: &mut Policy, names: Names) -> Result<(Schedule, Profile), Problem> {
        let name = self.name.trim();
        if name.is_empty() || policy.profiles().any(|profile| *profile.name == *name) {
            let remedy = "give each profile a name of its own, other than `default`";
            return Err(Problem::at("name", remedy));
        }
        let when = When {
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
        let terms = ProfileTerms { sla, headroom, min, max, default, scale_in_when, track, step };
        Ok((when.check()?, Profile { name: name.into(), ..policy.derive(terms, names)? }))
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
        (percent.filter(|percent| *percent <= 90.0).map(|percent| Self(percent / 100.0)))
            .ok_or_else(|| format!("`{text}` is not a share from \"0%\" to \"90%\""))
    }
}

impl Parse for Agreement {
    fn parse(text: &str) -> Result<Self, String> {
        one_of(text, &[("all", Self::All), ("any", Self::Any)])
    }
}
