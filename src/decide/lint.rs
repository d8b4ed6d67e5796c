//! What is allowed in a policy, and probably not what its writer wants.

use std::iter::successors;

use chrono::{DateTime, Utc};
use itertools::Itertools;

use super::calendar::ScheduleInterval;
use crate::{
    config::{Policy, Profile, Rule, Schedule, Signal, Steps},
    model::{Amount, Builtin, Metric, Step},
};

/// How many starts and ends of schedules are looked through for a profile's turn.
const SEARCHED: usize = 3000;

pub fn lint(policy: &Policy, now: DateTime<Utc>) -> Vec<String> {
    let named = |profile: &Profile, text: String| match profile == &policy.default_profile {
        true => text,
        false => format!("profile `{}`: {text}", profile.name),
    };
    let of_rules = policy.profiles().flat_map(|profile| {
        of_profile(policy, profile).into_iter().map(move |text| (profile, text))
    });
    let unused = (policy.scheduled.iter())
        .filter_map(|(when, profile)| Some((profile, never(policy, when, profile, now)?.into())));
    // What a profile inherits has been said of the pool already.
    let all = of_rules.unique_by(|(_, text)| text.clone()).chain(unused);
    all.map(|(profile, text)| named(profile, text)).collect()
}

fn of_profile(policy: &Policy, profile: &Profile) -> Vec<String> {
    let rules = policy.rules_of(profile);
    let mut lint = Vec::new();
    if rules.is_empty() || profile.min == profile.max {
        return lint;
    }
    let has_sla = profile.sla.is_some();
    if !has_sla && !rules.iter().any(Rule::scales_in) {
        lint.push("no rule has an opposite that scales in, so the pool only grows: add one".into());
    }
    if !has_sla && !rules.iter().any(Rule::scales_out) {
        lint.push(
            "no rule has an opposite that scales out, so the pool only shrinks: add one".into(),
        );
    } else if profile.min.max(profile.default) == 0 && !policy.wakes(profile) {
        lint.push(
            "its rules measure workers, so with none nothing starts one: \
             set min = 1, or add an sla or a rule on the backlog"
                .into(),
        );
    }
    if profile.min == 0 && !has_sla && strands(rules) {
        lint.push(
            "with no worker, a few messages match no step and wait for ever: \
             set min = 1, or add a step on oldest_age"
                .into(),
        );
    }
    let step_rules = rules.iter().filter_map(|rule| match rule {
        Rule::Steps(rule) => Some(rule),
        _ => None,
    });
    let steps = step_rules.flat_map(|rule| rule.steps.iter().map(move |step| (rule, step)));
    let tracks = rules.iter().any(|rule| !matches!(rule, Rule::Steps(_)));
    for removing @ (rule, _) in steps.clone().filter(|(_, step)| step.removes()) {
        let metric = &rule.signal.metric;
        if tracks {
            lint.push(format!(
                "tracking is mixed with a step rule on {metric} that scales in, and each holds \
                 the other back: keep only the steps that scale out, or drop the tracking"
            ));
        }
        let adding = steps.clone().filter(|(_, step)| step.adds());
        lint.extend(adding.filter_map(|adding| flapping(removing, adding, profile)).take(1));
    }
    for rule in rules {
        if let Rule::Track(rule) = rule
            && is_total(&rule.signal)
        {
            lint.push(format!(
                "{} is tracked as a total, which does not halve when the workers double, \
                 so the count runs to max or min: set per_worker = true",
                rule.signal.metric
            ));
        }
    }
    lint
}

/// Whether all that scales out is steps on the backlog, which one message does not set off.
fn strands(rules: &[Rule]) -> bool {
    let deaf = |rule: &Rule| {
        let Rule::Steps(Steps { signal, steps, .. }) = rule else { return false };
        matches!(signal.metric, Metric::Own(Builtin::Backlog | Builtin::Ready))
            && !steps.iter().any(|step| step.adds() && step.when.holds(1.0))
    };
    let mut out = rules.iter().filter(|rule| rule.scales_out());
    out.clone().next().is_some() && out.all(deaf)
}

fn is_total(signal: &Signal) -> bool {
    use Builtin::{ArrivalRate, Backlog, CompletionRate, InFlight, Ready};
    let own_total = matches!(
        signal.metric,
        Metric::Own(Backlog | Ready | InFlight | ArrivalRate | CompletionRate)
    );
    !signal.per_worker
        && (own_total || matches!(signal.metric, Metric::Pool(..) | Metric::Queue(..)))
}

/// Whether a step in, taken right at its threshold, leads to a value that calls for a step out.
fn flapping(
    (rule, removing): (&Steps, &Step),
    (other, adding): (&Steps, &Step),
    profile: &Profile,
) -> Option<String> {
    let (signal, threshold) = (&rule.signal, removing.when.threshold);
    if (&signal.metric, signal.per_worker) != (&other.signal.metric, other.signal.per_worker) {
        return None;
    }
    let edges = [1.0, 1.0 - 1e-6, 1.0 + 1e-6].map(|side| threshold * side);
    let value = edges.into_iter().find(|value| removing.when.holds(*value))?;
    let (from, to) = (profile.min.max(1) + 1..=profile.max).rev().find_map(|from| {
        let to = removing.change.applied_to(from, rule.min_change).max(profile.min).max(1);
        let share = if signal.is_shared() { f64::from(from) / f64::from(to) } else { 1.0 };
        (to < from && adding.when.holds(value * share)).then_some((from, to))
    })?;
    let [low, high] = [removing, adding].map(|Step { when, .. }| {
        format!("{} {}", when.operator.sign(), Amount(when.threshold, signal.unit()))
    });
    Some(format!(
        "the thresholds {low} and {high} of {} are close enough to flap: going from {from} to \
         {to} workers would call for more again, so that step is held back; move them apart",
        signal.metric
    ))
}

fn never(
    policy: &Policy,
    schedule: &Schedule,
    profile: &Profile,
    now: DateTime<Utc>,
) -> Option<&'static str> {
    let (from, until) = match *schedule {
        Schedule::Dates { end, .. } if end <= now => {
            return Some("it can never be active, as its end has passed: remove it or move it");
        }
        Schedule::Dates { start, end } => (start.max(now), end),
        Schedule::Recurring(_) => (now, DateTime::<Utc>::MAX_UTC),
    };
    let next = |last: &ScheduleInterval| {
        (last.until < until).then(|| ScheduleInterval::at(policy, last.until))
    };
    let mut stretches = successors(Some(ScheduleInterval::at(policy, from)), next).take(SEARCHED);
    (!stretches.any(|stretch| stretch.profile(policy).name == profile.name)).then_some(
        "it can never be active, as other profiles come first at all its times: move it up",
    )
}
