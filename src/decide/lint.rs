//! Finds settings in a policy that are valid, but are probably mistakes.

use chrono::{DateTime, Utc};

use super::calendar::ScheduleInterval;
use crate::{
    config::{Policy, Profile, Rule, Schedule, Signal, Steps},
    model::{Amount, Builtin, Metric, Step},
};

/// How many schedule intervals are searched for one in which a profile is active.
const MAX_INTERVALS_SEARCHED: usize = 3000;
/// The relative distance from a threshold at which a strict comparison with it holds.
const THRESHOLD_OFFSET: f64 = 1e-6;

/// One step, with the rule that it belongs to.
#[derive(Clone, Copy)]
struct StepOfRule<'a> {
    rule: &'a Steps,
    step: &'a Step,
}

/// Returns one message for each probable mistake.
pub fn lint(policy: &Policy, now: DateTime<Utc>) -> Vec<String> {
    let with_name = |profile: &Profile, message: &str| {
        if *profile == policy.default_profile {
            message.to_owned()
        } else {
            format!("profile `{}`: {message}", profile.name)
        }
    };
    let mut messages = Vec::new();
    // Profiles inherit rules, so each message is given only for the first profile that it fits.
    let mut reported = Vec::new();
    for profile in policy.profiles() {
        for message in lint_rules(policy, profile) {
            if !reported.contains(&message) {
                messages.push(with_name(profile, &message));
                reported.push(message);
            }
        }
    }
    for (schedule, profile) in &policy.scheduled {
        if let Some(message) = lint_schedule(policy, schedule, profile, now) {
            messages.push(with_name(profile, message));
        }
    }
    messages
}

fn lint_rules(policy: &Policy, profile: &Profile) -> Vec<String> {
    let rules = policy.rules_of(profile);
    let mut messages = Vec::new();
    if rules.is_empty() || profile.min == profile.max {
        return messages;
    }
    let has_sla = profile.sla.is_some();
    if !has_sla && !rules.iter().any(Rule::scales_in) {
        messages
            .push("no rule has an opposite that scales in, so the pool only grows: add one".into());
    }
    if !has_sla && !rules.iter().any(Rule::scales_out) {
        messages.push(
            "no rule has an opposite that scales out, so the pool only shrinks: add one".into(),
        );
    } else if profile.min == 0
        && profile.min_without_metrics == 0
        && !policy.scales_from_zero(profile)
    {
        messages.push(
            "its rules measure workers, so with none nothing starts one: \
             set min = 1, or add an sla or a rule on the backlog"
                .into(),
        );
    }
    if profile.min == 0 && !has_sla && ignores_small_backlog(rules) {
        messages.push(
            "with no worker, a few messages match no step and wait for ever: \
             set min = 1, or add a step on oldest_age"
                .into(),
        );
    }
    messages.extend(lint_scale_in_steps(rules, profile));
    for rule in rules {
        if let Rule::Track(rule) = rule
            && is_undivided_total(&rule.signal)
        {
            messages.push(format!(
                "{} is tracked as a total, which does not halve when the workers double, \
                 so the count runs to max or min: set per_worker = true",
                rule.signal.metric
            ));
        }
    }
    messages
}

/// Finds steps that scale in and conflict with a `track` rule or with a step that scales out.
fn lint_scale_in_steps(rules: &[Rule], profile: &Profile) -> Vec<String> {
    let mut steps = Vec::new();
    let mut has_track_rule = false;
    for rule in rules {
        match rule {
            Rule::Steps(rule) => {
                steps.extend(rule.steps.iter().map(|step| StepOfRule { rule, step }))
            }
            Rule::Track(_) | Rule::TrackSla { .. } => has_track_rule = true,
        }
    }
    let mut messages = Vec::new();
    for &scale_in in steps.iter().filter(|each| each.step.removes()) {
        let metric = &scale_in.rule.signal.metric;
        if has_track_rule {
            messages.push(format!(
                "tracking is mixed with a step rule on {metric} that scales in, and each holds \
                 the other back: keep only the steps that scale out, or drop the tracking"
            ));
        }
        let mut scale_outs = steps.iter().filter(|each| each.step.adds());
        messages
            .extend(scale_outs.find_map(|&scale_out| lint_flapping(scale_in, scale_out, profile)));
    }
    messages
}

/// Whether only steps on the backlog scale out, and none of them does for a single message.
fn ignores_small_backlog(rules: &[Rule]) -> bool {
    let ignores_one_message = |rule: &Rule| {
        let Rule::Steps(Steps { signal, steps, .. }) = rule else { return false };
        matches!(signal.metric, Metric::Own(Builtin::Backlog | Builtin::Ready))
            && !steps.iter().any(|step| step.adds() && step.when.holds(1.0))
    };
    rules.iter().any(Rule::scales_out)
        && rules.iter().filter(|rule| rule.scales_out()).all(ignores_one_message)
}

/// Whether the signal is a total that is not divided by the pool's workers.
fn is_undivided_total(signal: &Signal) -> bool {
    use Builtin::{ArrivalRate, Backlog, CompletionRate, InFlight, Ready};
    let is_total = matches!(
        signal.metric,
        Metric::Own(Backlog | Ready | InFlight | ArrivalRate | CompletionRate)
            | Metric::Pool(..)
            | Metric::Queue(..)
    );
    is_total && !signal.per_worker
}

/// Warns if taking `scale_in` right at its threshold leads to a value that triggers `scale_out`.
fn lint_flapping(scale_in: StepOfRule, scale_out: StepOfRule, profile: &Profile) -> Option<String> {
    let signal = &scale_in.rule.signal;
    let other = &scale_out.rule.signal;
    if signal.metric != other.metric || signal.per_worker != other.per_worker {
        return None;
    }
    let condition = scale_in.step.when;
    let near_threshold = [1.0, 1.0 - THRESHOLD_OFFSET, 1.0 + THRESHOLD_OFFSET]
        .map(|factor| condition.threshold * factor);
    let value = near_threshold.into_iter().find(|value| condition.holds(*value))?;
    let describe = |step: &Step| {
        format!("{} {}", step.when.operator.sign(), Amount(step.when.threshold, signal.unit()))
    };

    let fewest = profile.min.max(1);
    for from in (fewest + 1..=profile.max).rev() {
        let to = scale_in.step.change.applied_to(from, scale_in.rule.min_change).max(fewest);
        let load_increase = if signal.is_shared() { f64::from(from) / f64::from(to) } else { 1.0 };
        if to < from && scale_out.step.when.holds(value * load_increase) {
            let low = describe(scale_in.step);
            let high = describe(scale_out.step);
            return Some(format!(
                "the thresholds {low} and {high} of {} are close enough to flap: going from {from} \
                 to {to} workers would call for more again, so that step is held back; \
                 move them apart",
                signal.metric
            ));
        }
    }
    None
}

/// Warns if a scheduled profile can never be active.
fn lint_schedule(
    policy: &Policy,
    schedule: &Schedule,
    profile: &Profile,
    now: DateTime<Utc>,
) -> Option<&'static str> {
    let searched = match *schedule {
        Schedule::Dates { end, .. } if end <= now => {
            return Some("it can never be active, as its end has passed: remove it or move it");
        }
        Schedule::Dates { start, end } => start.max(now)..end,
        Schedule::Recurring(_) => now..DateTime::<Utc>::MAX_UTC,
    };
    let mut time = searched.start;
    for _ in 0..MAX_INTERVALS_SEARCHED {
        let interval = ScheduleInterval::at(policy, time);
        if interval.profile(policy).name == profile.name {
            return None;
        }
        time = interval.until;
        if time >= searched.end {
            break;
        }
    }
    Some("it can never be active, as other profiles come first at all its times: move it up")
}
