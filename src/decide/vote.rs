//! The vote of an SLA or a rule, given the value of its metric. Nothing here keeps state.

use crate::{
    config::{Signal, Steps, Track},
    model::{Change, Proposal, Reason, RuleDelay, RuleOutcome, RuleReason, Step, TOLERANCE},
};

/// The state of the pool that rules need besides their metric.
#[derive(Clone, Copy)]
pub(super) struct PoolContext {
    /// The count of the last decision, including workers that have not started yet.
    pub current: u32,
    /// The workers that have finished their warm-up.
    pub warm: u32,
    /// The queue or a worker may hold a message.
    pub may_have_messages: bool,
    /// The queue is known to be empty, and a new message would start a worker again.
    pub can_scale_to_zero: bool,
}

impl PoolContext {
    /// Whether a rule on this signal lets the last worker go although the signal is above zero.
    /// An idle worker still uses some CPU and memory, which is no reason to keep it.
    fn ignores_idle_usage(self, signal: &Signal) -> bool {
        self.can_scale_to_zero && signal.metric.is_own_usage()
    }
}

pub(super) struct Vote<'a> {
    pub kind: VoteKind,
    pub reason: Reason,
    flap_check: FlapCheck<'a>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum VoteKind {
    /// Asks for this many workers. A count below the current one agrees to scale in.
    Count(u32),
    /// Leaves the count to the other votes.
    Abstain,
    /// Forbids scaling in.
    Veto,
    /// The metric has no data. That forbids scaling in, and raises the count to the profile's
    /// `min_without_metrics`.
    Missing,
}

/// Tells at which lower counts the SLA or rule that cast a vote would scale out again.
#[derive(Clone, Copy)]
enum FlapCheck<'a> {
    /// At any count below this one.
    Below(u32),
    /// At any count at which `value`, shared among the remaining workers, matches a step that adds.
    Steps { rule: &'a Steps, value: f64 },
}

impl<'a> Vote<'a> {
    pub fn without_count(kind: VoteKind, reason: Reason) -> Self {
        Self { kind, reason, flap_check: FlapCheck::Below(0) }
    }

    /// The vote of a rule whose metric has no value. `outcome` says why it has none.
    pub fn without_value(signal: &Signal, outcome: RuleOutcome) -> Self {
        let kind = match outcome {
            RuleOutcome::NoWorker => VoteKind::Abstain,
            RuleOutcome::Measuring => VoteKind::Veto,
            _ => VoteKind::Missing,
        };
        Self::without_count(kind, rule_reason(signal, None, outcome))
    }

    /// A vote for the proposed count. Without `may_scale_in`, it abstains unless it scales out.
    pub fn of_proposal(proposal: Proposal, may_scale_in: bool, current: u32) -> Self {
        let Proposal { count, reason } = proposal;
        let kind = if may_scale_in || count > current {
            VoteKind::Count(count)
        } else {
            VoteKind::Abstain
        };
        Self { kind, reason, flap_check: FlapCheck::Below(count) }
    }

    /// The vote of a `track` rule. `load` is the value that its metric would have with one worker.
    pub fn of_track(rule: &Track, load: f64, context: PoolContext) -> Self {
        let Track { ref signal, target, scale_in, .. } = *rule;
        let mut workers = (load / target * (1.0 - TOLERANCE)).ceil() as u32;
        if workers == 1 && context.ignores_idle_usage(signal) {
            workers = 0;
        }
        let value = load / f64::from(context.warm.max(1));
        let reason = rule_reason(signal, Some(value), RuleOutcome::Target { target, workers });
        let proposal = Proposal { count: workers, reason };
        let mut vote = Self::of_proposal(proposal, scale_in, context.current);
        if context.may_have_messages {
            vote.flap_check = FlapCheck::Below(workers.max(1));
        }
        if !scale_in && workers < context.current {
            vote.defer(VoteKind::Abstain, RuleDelay::ScaleInDisabled);
        }
        vote
    }

    /// The vote of a step rule. `aggregate` is its metric's value before any division by workers.
    pub fn of_steps(rule: &'a Steps, aggregate: f64, context: PoolContext) -> Self {
        let PoolContext { current, warm, .. } = context;
        let value =
            if rule.signal.per_worker { aggregate / f64::from(warm.max(1)) } else { aggregate };
        let vote = |kind, outcome| Self {
            kind,
            reason: rule_reason(&rule.signal, Some(value), outcome),
            flap_check: FlapCheck::Steps { rule, value },
        };
        let Some(step) = matching_step(rule, value) else {
            return vote(no_change(rule, current), RuleOutcome::NoStep);
        };
        let direction = step.change.direction();
        if direction.is_gt() {
            // Workers that are warming up count towards the step, so that it is not taken twice.
            let workers = step.change.applied_to(warm, rule.min_change);
            return vote(
                VoteKind::Count(workers.max(current)),
                RuleOutcome::Step { step, workers },
            );
        }
        let workers = step.change.applied_to(current, rule.min_change);
        let sets_count = direction.is_lt() || matches!(step.change, Change::To(_));
        let kind = if sets_count { VoteKind::Count(workers) } else { no_change(rule, current) };
        vote(kind, RuleOutcome::Step { step, workers })
    }

    /// Votes `kind` instead, and adds to the reason what keeps the rule from acting.
    pub fn defer(&mut self, kind: VoteKind, delay: RuleDelay) {
        self.kind = kind;
        if let Reason::Rule(reason) = &mut self.reason {
            reason.delay = Some(delay);
        }
    }

    /// Why the pool should not scale in to `workers`, or `None` if it may.
    pub fn objection(&self, workers: u32, context: PoolContext) -> Option<Reason> {
        match self.flap_check {
            FlapCheck::Below(needed) if workers >= needed => None,
            FlapCheck::Below(_) if workers == 0 && context.may_have_messages => {
                Some(Reason::LastWorker)
            }
            FlapCheck::Below(_) => Some(self.reason.clone()),
            FlapCheck::Steps { rule, value } => step_objection(rule, value, workers, context),
        }
    }
}

/// Why a step rule whose metric is at `value` would scale out again from `workers`, if it would.
fn step_objection(rule: &Steps, value: f64, workers: u32, context: PoolContext) -> Option<Reason> {
    let signal = &rule.signal;
    if workers == 0 {
        if context.ignores_idle_usage(signal) {
            return None;
        }
        if context.may_have_messages || (signal.is_shared() && value > 0.0) {
            return Some(Reason::LastWorker);
        }
    }
    let load_increase = f64::from(context.warm.max(1)) / f64::from(workers.max(1));
    let projected = if signal.is_shared() { value * load_increase } else { value };
    let step = matching_step(rule, projected)?;
    if step.change.applied_to(workers, rule.min_change) <= workers {
        return None;
    }
    Some(rule_reason(signal, Some(projected), RuleOutcome::WouldFlap { workers }))
}

/// The vote of a step rule that takes no step. A rule that has a step to scale in votes for the
/// current count, because scaling in needs its agreement. Any other rule abstains.
pub(super) fn no_change(rule: &Steps, current: u32) -> VoteKind {
    if rule.steps.iter().any(Step::removes) { VoteKind::Count(current) } else { VoteKind::Abstain }
}

/// The most extreme step whose condition holds.
fn matching_step(rule: &Steps, value: f64) -> Option<Step> {
    rule.steps.iter().copied().find(|step| step.when.holds(value))
}

fn rule_reason(signal: &Signal, value: Option<f64>, outcome: RuleOutcome) -> Reason {
    Reason::Rule(RuleReason {
        metric: signal.metric.clone(),
        per_worker: signal.per_worker,
        unit: signal.unit(),
        value,
        outcome,
        delay: None,
    })
}
