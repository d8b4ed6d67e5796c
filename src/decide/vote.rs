//! What each policy says, given the value that it sees. Nothing here remembers anything.

use crate::{
    config::{Signal, Steps, Track},
    model::{Change, Delay, Finding, Proposal, Reason, RuleReason, Step, TOLERANCE},
};

/// The pool as its rules see it.
#[derive(Clone, Copy)]
pub(super) struct PoolContext {
    /// The count so far, with the workers that are only ordered.
    pub current: u32,
    /// Those past their warm-up.
    pub warm: u32,
    /// The queue may hold a message.
    pub occupied: bool,
    /// The queue is known to be empty, and a message would bring a worker back.
    pub dispensable: bool,
}

impl PoolContext {
    /// An idle worker still uses some CPU and memory, which is no reason to keep it.
    fn can_do_without(self, signal: &Signal) -> bool {
        self.dispensable && signal.metric.is_own_usage()
    }
}

pub(super) struct Vote<'a> {
    pub kind: VoteKind,
    pub reason: Reason,
    pub guard: Guard<'a>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum VoteKind {
    /// Below the current count, this is an agreement to scale in.
    Count(u32),
    Abstain,
    /// Nothing may be stopped.
    Veto,
    /// The same for want of data, which also calls for the default count.
    Missing,
}

/// The counts at which a policy would ask for more workers again.
#[derive(Clone, Copy)]
pub(super) enum Guard<'a> {
    Below(u32),
    Steps(&'a Steps, f64),
}

impl<'a> Vote<'a> {
    pub fn without_count(kind: VoteKind, reason: Reason) -> Self {
        Self { kind, reason, guard: Guard::Below(0) }
    }

    pub fn without_value(signal: &Signal, finding: Finding) -> Self {
        let kind = match finding {
            Finding::NoWorker => VoteKind::Abstain,
            Finding::Measuring => VoteKind::Veto,
            _ => VoteKind::Missing,
        };
        Self::without_count(kind, reason(signal, None, finding))
    }

    pub fn of_sla(Proposal { count, reason }: Proposal, scale_in: bool, current: u32) -> Self {
        let kind =
            if scale_in || count > current { VoteKind::Count(count) } else { VoteKind::Abstain };
        Self { kind, reason, guard: Guard::Below(count) }
    }

    /// `load` is what one worker alone would show.
    pub fn of_track(rule: &Track, load: f64, context: PoolContext) -> Self {
        let Track { ref signal, target, scale_in, .. } = *rule;
        let workers = match (load / target * (1.0 - TOLERANCE)).ceil() as u32 {
            1 if context.can_do_without(signal) => 0,
            workers => workers,
        };
        let value = load / f64::from(context.warm.max(1));
        let reason = reason(signal, Some(value), Finding::Target { target, workers });
        let least = workers.max(context.occupied.into());
        let mut vote = Self::of_sla(Proposal { count: workers, reason }, scale_in, context.current);
        vote.guard = Guard::Below(least);
        if !scale_in && workers < context.current {
            vote.hold(VoteKind::Abstain, Delay::NeverIn);
        }
        vote
    }

    /// `level` is the aggregate, before any division by workers.
    pub fn of_steps(rule: &'a Steps, level: f64, context: PoolContext) -> Self {
        let PoolContext { current, warm, .. } = context;
        let value = if rule.signal.per_worker { level / f64::from(warm.max(1)) } else { level };
        let idle = resting(rule, current);
        let (kind, finding) = match matching(rule, value) {
            None => (idle, Finding::NoStep),
            // Workers that are warming count towards a step, so that it is not taken twice.
            Some(step) if step.change.direction().is_gt() => {
                let workers = step.change.applied_to(warm, rule.min_change);
                (VoteKind::Count(workers.max(current)), Finding::Step { step, workers })
            }
            Some(step) => {
                let workers = step.change.applied_to(current, rule.min_change);
                let acts = step.change.direction().is_lt() || matches!(step.change, Change::To(_));
                (
                    if acts { VoteKind::Count(workers) } else { idle },
                    Finding::Step { step, workers },
                )
            }
        };
        let reason = reason(&rule.signal, Some(value), finding);
        Self { kind, reason, guard: Guard::Steps(rule, value) }
    }

    /// Takes back what a rule said, for now.
    pub fn hold(&mut self, kind: VoteKind, delay: Delay) {
        self.kind = kind;
        if let Reason::Rule(reason) = &mut self.reason {
            reason.delay = Some(delay);
        }
    }

    /// Why the pool should not shrink to `workers`, if so.
    pub fn objection(&self, workers: u32, context: PoolContext) -> Option<Reason> {
        let (rule, value) = match self.guard {
            Guard::Below(least) if workers >= least => return None,
            Guard::Below(_) if workers == 0 && context.occupied => {
                return Some(Reason::LastWorker);
            }
            Guard::Below(_) => return Some(self.reason.clone()),
            Guard::Steps(rule, value) => (rule, value),
        };
        let signal = &rule.signal;
        if workers == 0 && context.can_do_without(signal) {
            return None;
        }
        if workers == 0 && (context.occupied || signal.is_shared() && value > 0.0) {
            return Some(Reason::LastWorker);
        }
        let share = f64::from(context.warm.max(1)) / f64::from(workers.max(1));
        let value = if signal.is_shared() { value * share } else { value };
        let again = matching(rule, value)?.change.applied_to(workers, rule.min_change);
        (again > workers).then(|| reason(signal, Some(value), Finding::WouldFlap { workers }))
    }
}

/// What a step rule says while it does not act: only one that can scale in must agree to that.
pub(super) fn resting(rule: &Steps, current: u32) -> VoteKind {
    if rule.steps.iter().any(Step::removes) { VoteKind::Count(current) } else { VoteKind::Abstain }
}

fn matching(rule: &Steps, value: f64) -> Option<Step> {
    rule.steps.iter().copied().find(|step| step.when.holds(value))
}

fn reason(signal: &Signal, value: Option<f64>, finding: Finding) -> Reason {
    let (metric, per_worker) = (signal.metric.clone(), signal.per_worker);
    Reason::Rule(RuleReason {
        metric,
        per_worker,
        unit: signal.unit(),
        value,
        finding,
        delay: None,
    })
}
