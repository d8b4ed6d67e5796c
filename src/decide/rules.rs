//! Evaluates a pool's `track` and step rules over time: it feeds their windows, and applies the
//! warm-up, the cooldown and the scale-in delay to their votes.

use super::{
    cooldown::Cooldown,
    input::DecisionInput,
    series::{SignalSeries, SignalValue},
    sliding_window::SlidingWindow,
    vote::{PoolContext, Vote, VoteKind, no_change},
    warmup::WarmupTracker,
};
use crate::{
    config::{Policy, Profile, Rule, ScaleInWhen, Signal, Steps, Track},
    model::{Metrics, Reason, RuleDelay, RuleOutcome, Statistic, Time},
};

#[derive(Default)]
pub(super) struct RuleEvaluator {
    /// One for each of the policy's rules, in the same order.
    states: Vec<RuleState>,
    pub cooldown: Cooldown,
    warmup: WarmupTracker,
}

#[derive(Default)]
struct RuleState {
    series: SignalSeries,
    /// Only a `track` rule uses this.
    stabilizer: ScaleInStabilizer,
}

impl RuleEvaluator {
    /// Switches from the `old` rules to the `new` ones. A rule that is in both keeps its state.
    pub fn replace_rules(&mut self, old: &[Rule], new: &[Rule]) {
        let mut old_states: Vec<_> = old.iter().zip(self.states.drain(..)).collect();
        for rule in new {
            let state = match old_states.iter().position(|(old_rule, _)| *old_rule == rule) {
                Some(index) => old_states.swap_remove(index).1,
                None => RuleState::default(),
            };
            self.states.push(state);
        }
    }

    /// Adds the votes of `profile`'s rules to `votes`. The rules of the other profiles get their
    /// samples too, so that their windows are full when their profile begins.
    pub fn add_votes<'a>(
        &mut self,
        policy: &'a Policy,
        profile: &Profile,
        input: &DecisionInput,
        current: u32,
        votes: &mut Vec<Vote<'a>>,
    ) -> PoolContext {
        let now = input.now.time;
        // An SLA controller makes this check itself, which suffices if scaling in needs its vote.
        let sla_must_agree = profile.sla.is_some() && profile.scale_in_when == ScaleInWhen::All;
        if !sla_must_agree && current > profile.min && input.metrics.is_some_and(may_hide_work) {
            votes.push(Vote::without_count(VoteKind::Veto, Reason::InFlightUnknown));
        }
        if policy.rules.is_empty() {
            // Without rules, only `current` affects the count.
            return PoolContext {
                current,
                warm: current,
                may_have_messages: false,
                can_scale_to_zero: false,
            };
        }

        let consuming = input.metrics.map_or(input.fleet.running, |metrics| metrics.consuming);
        self.cooldown.update(now, consuming, current);
        // Warm workers beyond the current count are about to be stopped, so rules leave them out.
        let warm = self.warmup.update(now, consuming, policy.warmup).min(current);
        let is_warming = self.cooldown.awaits_workers() || self.warmup.is_warming();
        let may_have_messages = input.metrics.is_none_or(may_have_messages);
        let scales_from_zero = policy.scales_from_zero(profile);
        let can_scale_to_zero = scales_from_zero && !may_have_messages;
        let context = PoolContext { current, warm, may_have_messages, can_scale_to_zero };
        // The resource usage of workers that are starting says nothing about the load. It is
        // expected to be absent until a worker is warm, unless nothing would ever start one.
        let awaits_warm_worker = warm == 0 && (scales_from_zero || current > 0);
        let is_scaled_to_zero = scales_from_zero && consuming == 0;

        for (index, (rule, state)) in policy.rules.iter().zip(&mut self.states).enumerate() {
            let mut read = |signal: &Signal, factor: f64| {
                let value = if awaits_warm_worker && signal.metric.is_own_usage() {
                    state.series.skip(now, signal, factor);
                    if is_scaled_to_zero {
                        return Err(RuleOutcome::NoWorker);
                    }
                    SignalValue::Measuring
                } else {
                    state.series.read(now, signal, input.sample(&signal.metric), factor)
                };
                match value {
                    SignalValue::Known(value) => Ok(value),
                    SignalValue::Measuring => Err(RuleOutcome::Measuring),
                    SignalValue::Missing => Err(RuleOutcome::Missing),
                }
            };
            let mut vote = match rule {
                // Each value is multiplied by `load_factor` before it is stored, so that it stays
                // valid when the count changes.
                Rule::Track(rule) => match read(&rule.signal, load_factor(rule, warm)) {
                    Ok(load) => state.track_vote(now, rule, load, context),
                    Err(outcome) => Vote::without_value(&rule.signal, outcome),
                },
                Rule::Steps(rule) => match read(&rule.signal, 1.0) {
                    Ok(aggregate) => state.step_vote(now, rule, aggregate, context, &self.cooldown),
                    Err(outcome) => Vote::without_value(&rule.signal, outcome),
                },
                // An SLA controller votes for this rule.
                Rule::TrackSla { .. } => continue,
            };
            if is_warming {
                veto_scale_in(&mut vote, current);
            }
            if profile.rules.contains(&index) {
                votes.push(vote);
            }
        }
        context
    }
}

/// Whether workers may hold messages that the broker's statistics do not show.
fn may_hide_work(metrics: &Metrics) -> bool {
    let recently_active = metrics.quiet_for < metrics.idle_timeout();
    !metrics.stats_are_complete() || (metrics.unacked_withheld && recently_active)
}

fn may_have_messages(metrics: &Metrics) -> bool {
    let recently_active = metrics.quiet_for < metrics.idle_timeout();
    metrics.backlog() > 0 || (metrics.in_flight.is_none() && recently_active)
}

/// The factor that turns the value of a tracked metric into the load of the whole pool.
pub(super) fn load_factor(rule: &Track, warm: u32) -> f64 {
    // With `per_worker`, the metric is a total already.
    if rule.signal.per_worker { 1.0 } else { warm.max(1).into() }
}

/// While workers warm up, a rule may only scale out. Any other vote becomes a veto.
fn veto_scale_in(vote: &mut Vote, current: u32) {
    match vote.kind {
        VoteKind::Count(count) if count < current => vote.defer(VoteKind::Veto, RuleDelay::Warming),
        VoteKind::Count(count) if count > current => {}
        VoteKind::Missing => {}
        _ => vote.kind = VoteKind::Veto,
    }
}

impl RuleState {
    fn track_vote(
        &mut self,
        now: Time,
        rule: &Track,
        load: f64,
        context: PoolContext,
    ) -> Vote<'static> {
        let mut vote = Vote::of_track(rule, load, context);
        let VoteKind::Count(wanted) = vote.kind else { return vote };
        let delay = rule.scale_in_after.as_secs();
        let stabilized = match self.stabilizer.record(now, wanted, delay) {
            Some(highest) => highest.min(context.current),
            None => context.current,
        };
        if stabilized > wanted {
            let delay = RuleDelay::ScaleInAfter { after: delay as f64 };
            vote.defer(VoteKind::Count(stabilized), delay);
        }
        vote
    }

    fn step_vote<'a>(
        &self,
        now: Time,
        rule: &'a Steps,
        aggregate: f64,
        context: PoolContext,
        cooldown: &Cooldown,
    ) -> Vote<'a> {
        let mut vote = Vote::of_steps(rule, aggregate, context);
        let current = context.current;
        let wanted = match vote.kind {
            VoteKind::Count(wanted) if wanted != current => wanted,
            _ => return vote,
        };
        let left = cooldown.remaining(now, rule.cooldown.as_secs_f64());
        let delay = if left > 0.0 {
            RuleDelay::Cooldown { left }
        } else if !self.series.has_grain_after(cooldown.changed_at) {
            RuleDelay::NextGrain
        } else if wanted < current && !self.series.covers_window(&rule.signal) {
            RuleDelay::WholeWindow
        } else {
            return vote;
        };
        // A rule that is waiting to scale out does not agree to scale in meanwhile.
        let kind =
            if wanted > current { VoteKind::Count(current) } else { no_change(rule, current) };
        vote.defer(kind, delay);
        vote
    }
}

/// Implements `scale_in_after`: a `track` rule scales in only to the highest count that it has
/// wanted in that time.
#[derive(Default)]
struct ScaleInStabilizer {
    /// The wanted count of each recent second.
    wanted: SlidingWindow,
    /// The first and last second of the records since the last gap.
    first_second: u64,
    last_second: Option<u64>,
}

impl ScaleInStabilizer {
    /// Returns the highest count of the last `delay` seconds, or `None` until the records cover
    /// that long.
    fn record(&mut self, now: Time, wanted: u32, delay: u64) -> Option<u32> {
        let second = (now - Time::START) as u64;
        // The count that was needed during a gap is unknown, so the delay restarts after one.
        let max_gap = delay / 2 + 1;
        if self.last_second.is_none_or(|last| second - last > max_gap) {
            self.first_second = second;
        }
        if self.last_second != Some(second) {
            self.last_second = Some(second);
            self.wanted.push(second, wanted.into());
            self.wanted.drop_before(second.saturating_sub(delay));
        }
        if second - self.first_second < delay {
            return None;
        }
        Some(self.wanted.summary()?.get(Statistic::Max) as u32)
    }
}
