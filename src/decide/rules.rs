//! The rules over time: their windows, and what makes them wait.

use super::{
    DecisionInput,
    cooldown::Cooldown,
    series::{Level, Series},
    vote::{PoolContext, Vote, VoteKind, resting},
    warmup::WarmupTracker,
    window::Window,
};
use crate::{
    config::{Agreement, Policy, Profile, Rule, Signal, Steps, Track},
    model::{Delay, Finding, Metrics, Reason, Sample, Statistic, Time},
};

#[derive(Default)]
pub(super) struct RuleEvaluator {
    /// One for each of the policy's rules.
    memories: Vec<Memory>,
    pub cooldown: Cooldown,
    warmup: WarmupTracker,
}

#[derive(Default)]
struct Memory {
    series: Series,
    /// What a tracking rule asked for in each of the last seconds, and since when it has.
    asked: Window,
    asking: Option<(u64, u64)>,
}

impl RuleEvaluator {
    /// Keeps what is known of the rules that both lists have.
    pub fn revise(&mut self, before: &[Rule], rules: &[Rule]) {
        let mut known = Vec::from_iter(before.iter().zip(self.memories.drain(..)));
        let kept = rules.iter().map(|rule| {
            let index = known.iter().position(|(old, _)| *old == rule);
            index.map(|index| known.swap_remove(index).1).unwrap_or_default()
        });
        self.memories = kept.collect();
    }

    /// Adds the votes of a profile's rules. All other rules are fed too, so that their windows are
    /// full when their time comes.
    pub fn vote<'a>(
        &mut self,
        policy: &'a Policy,
        profile: &Profile,
        input: &DecisionInput,
        current: u32,
        votes: &mut Vec<Vote<'a>>,
    ) -> PoolContext {
        let (now, metrics) = (input.now.time, input.metrics);
        // An SLA that must agree looks after this itself.
        if profile.sla.is_none() || profile.scale_in_when == Agreement::Any {
            votes.extend(metrics.filter(|_| current > profile.min).and_then(caution));
        }
        if policy.rules.is_empty() {
            return PoolContext { current, warm: current, occupied: false, dispensable: false };
        }
        let consuming = metrics.map_or(input.fleet.running, |metrics| metrics.consuming);
        self.cooldown.update(now, consuming, current);
        // Workers that are about to be stopped are no base for a step.
        let warm = self.warmup.update(now, consuming, policy.warmup).min(current);
        let is_warming = self.cooldown.awaits_workers() || self.warmup.is_warming();
        let occupied = metrics.is_none_or(|m| {
            m.backlog() > 0 || m.in_flight.is_none() && m.quiet_for < m.quiet_time()
        });
        let wakes = policy.wakes(profile);
        let context = PoolContext { current, warm, occupied, dispensable: wakes && !occupied };

        for (index, (rule, memory)) in policy.rules.iter().zip(&mut self.memories).enumerate() {
            let active = profile.rules.contains(&index);
            let mut read = |signal: &Signal, scale| {
                // A start is no load, and the want of a warm worker is no fault of the metric.
                let early = signal.metric.is_own_usage() && warm == 0 && (wakes || current > 0);
                let sample = if early { Sample::Missing } else { input.sample(&signal.metric) };
                if early {
                    memory.series.excuse();
                }
                match memory.series.read(now, signal, sample, scale) {
                    _ if early && wakes && consuming == 0 => Err(Finding::NoWorker),
                    Level::Known(level) => Ok(level),
                    Level::Measuring => Err(Finding::Measuring),
                    Level::Missing => Err(Finding::Missing),
                }
            };
            let vote = match rule {
                // Each grain is kept as a load, which stays true when the count changes.
                Rule::Track(rule) => match read(&rule.signal, load_factor(rule, warm)) {
                    Ok(load) => memory.track(now, rule, load, context),
                    Err(lack) => Vote::without_value(&rule.signal, lack),
                },
                Rule::Steps(rule) => match read(&rule.signal, 1.0) {
                    Ok(level) => memory.steps(now, rule, level, context, &self.cooldown),
                    Err(lack) => Vote::without_value(&rule.signal, lack),
                },
                // An SLA controller votes for this rule.
                Rule::TrackSla { .. } => continue,
            };
            if active {
                votes.push(if is_warming { while_warming(vote, current) } else { vote });
            }
        }
        context
    }
}

/// Holds the pool while the broker may be hiding work in progress.
fn caution<'a>(metrics: &Metrics) -> Option<Vote<'a>> {
    let withheld = metrics.unacked_withheld && metrics.quiet_for < metrics.quiet_time();
    (withheld || !metrics.is_settled()).then(|| Vote::without_count(VoteKind::Veto, Reason::Unseen))
}

/// What turns a tracked value into the load of the whole pool.
pub(super) fn load_factor(rule: &Track, warm: u32) -> f64 {
    if rule.signal.per_worker { 1.0 } else { warm.max(1).into() }
}

fn while_warming(mut vote: Vote, current: u32) -> Vote {
    match vote.kind {
        VoteKind::Count(count) if count < current => vote.hold(VoteKind::Veto, Delay::Warming),
        VoteKind::Count(count) if count > current => {}
        VoteKind::Missing => {}
        _ => vote.kind = VoteKind::Veto,
    }
    vote
}

impl Memory {
    fn track<'a>(&mut self, now: Time, rule: &Track, load: f64, context: PoolContext) -> Vote<'a> {
        let mut vote = Vote::of_track(rule, load, context);
        let VoteKind::Count(wanted) = vote.kind else { return vote };
        let (second, after) = ((now - Time::START) as u64, rule.scale_in_after.as_secs());
        // What was needed while nothing was measured is unknown, so the wait begins anew.
        let unbroken = self.asking.filter(|(_, last)| second - last <= after / 2 + 1);
        let since = unbroken.map_or(second, |(since, _)| since);
        if self.asking.replace((since, second)) != Some((since, second)) {
            self.asked.push(second, wanted.into());
            self.asked.forget_before(second.saturating_sub(after));
        }
        let most = self.asked.summary().filter(|_| second - since >= after);
        let kept = most.map_or(u32::MAX, |all| all.get(Statistic::Max) as u32).min(context.current);
        if kept > wanted {
            vote.hold(VoteKind::Count(kept), Delay::SlowIn { after: after as f64 });
        }
        vote
    }

    fn steps<'a>(
        &self,
        now: Time,
        rule: &'a Steps,
        level: f64,
        context: PoolContext,
        cooldown: &Cooldown,
    ) -> Vote<'a> {
        let mut vote = Vote::of_steps(rule, level, context);
        let current = context.current;
        let left = cooldown.remaining(now, rule.cooldown.as_secs_f64());
        let delay = match vote.kind {
            VoteKind::Count(count) if count == current => return vote,
            VoteKind::Count(_) if left > 0.0 => Delay::Cooldown { left },
            VoteKind::Count(_) if self.series.closed_at() <= cooldown.changed_at => {
                Delay::NextGrain
            }
            VoteKind::Count(count) if count < current && !self.series.is_whole(&rule.signal) => {
                Delay::WholeWindow
            }
            _ => return vote,
        };
        // A rule that waits to add workers does not agree to fewer either.
        let adds = matches!(vote.kind, VoteKind::Count(count) if count > current);
        vote.hold(if adds { VoteKind::Count(current) } else { resting(rule, current) }, delay);
        vote
    }
}
