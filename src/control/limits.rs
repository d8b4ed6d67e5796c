//! Turns recommendations into decisions. Every bound that the settings or an operator put on a
//! worker count is applied here. Bottlenecks are for `decide::guard`, and the host's memory for the
//! Docker planner.

use super::shared_limit::{Allocation, Claim, SharedLimit};
use crate::{
    decide::{DecisionInput, Recommendation},
    model::{Bottleneck, Decision, Fleet, Limit, Metrics, Mode, Override, Reason},
};

/// The most workers that are started before any has been seen to consume.
const SLOW_START_WORKERS: u32 = 4;

/// One pool's recommendation, and everything that may limit it.
pub(super) struct ScaleRequest {
    pub recommendation: Recommendation,
    pub constraints: Constraints,
}

#[derive(Default)]
pub(super) struct Constraints {
    pub fleet: Fleet,
    /// Another instance is the leader.
    pub standby: bool,
    pub operator_override: Option<Override>,
    /// An operator has stopped the service.
    pub stopped: bool,
    pub metrics_stale: bool,
    pub broker_lost: bool,
    /// The most workers allowed while it is in doubt whether new ones will consume.
    pub slow_start_limit: Option<u32>,
    pub queue_missing: bool,
    /// The queue is deleted with its last consumer, as of the last reading.
    pub auto_delete: bool,
    pub delayed_messages: Option<DelayedMessages>,
    /// These three are for the shared limit: see [`Claim`].
    pub pool_index: usize,
    pub priority: i32,
    pub last_count_for_engine: u32,
}

/// Messages that are not yet due, and the workers that must stay for them.
#[derive(Clone, Copy)]
pub(super) struct DelayedMessages {
    count: u64,
    workers: u32,
}

impl Constraints {
    /// The constraints that follow from a pool's metrics. `current` is its count so far.
    pub fn of(input: &DecisionInput, max: u32, current: u32) -> Self {
        let metrics = input.metrics;
        Self {
            fleet: input.fleet,
            stopped: input.stopped,
            metrics_stale: metrics.is_none(),
            slow_start_limit: metrics.and_then(|metrics| slow_start_limit(metrics, max, current)),
            queue_missing: input.queue_missing,
            auto_delete: metrics.is_some_and(|metrics| metrics.auto_delete),
            delayed_messages: metrics.and_then(delayed_messages),
            ..Self::default()
        }
    }
}

/// Workers that crash or never connect leave the backlog growing, which must not drive the pool to
/// its maximum.
fn slow_start_limit(metrics: &Metrics, max: u32, current: u32) -> Option<u32> {
    if !metrics.ever_consumed {
        let first_batch = (max / 2).clamp(1, SLOW_START_WORKERS);
        return Some(current.max(first_batch));
    }
    metrics.start_is_overdue(current).then_some(current)
}

/// A worker that stops returns its delayed messages to the queue, where they would wake the pool
/// again. Other messages need one more worker than the delayed ones fill with their prefetch.
fn delayed_messages(metrics: &Metrics) -> Option<DelayedMessages> {
    if metrics.scheduled == 0 {
        return None;
    }
    let has_traffic =
        metrics.backlog() > 0 || metrics.completion_rate.is_some_and(|rate| rate > 0.0);
    let full_workers = if has_traffic { metrics.workers_filled_by_scheduled } else { 0 };
    Some(DelayedMessages { count: metrics.scheduled, workers: full_workers + 1 })
}

/// Returns one decision for each request. A later step overrules an earlier one.
pub(super) fn apply_limits(
    requests: impl IntoIterator<Item = ScaleRequest>,
    shared_limit: Option<SharedLimit>,
) -> Vec<Decision> {
    let mut decisions = Vec::new();
    let mut claims = Vec::new();
    for ScaleRequest { mut recommendation, constraints } in requests {
        let mut decision = unlimited(&mut recommendation);
        if constraints.stopped {
            decision.mode = Mode::Stopped;
        } else {
            apply_slow_start(&mut decision, &constraints);
            apply_lower_bounds(&mut decision, &recommendation, &constraints);
            apply_max(&mut decision);
        }
        apply_mode(&mut decision, &recommendation, &constraints);
        apply_outage_limit(&mut decision, &recommendation, &constraints);
        decision.before_shared_limit = decision.desired;
        if shared_limit.is_some() {
            claims.push(claim(&decision, &constraints));
        }
        decisions.push(decision);
    }
    if let Some(shared_limit) = shared_limit {
        let max_workers = shared_limit.max_workers;
        for (decision, allocation) in decisions.iter_mut().zip(shared_limit.allocate(claims)) {
            apply_allocation(decision, allocation, max_workers);
        }
    }
    decisions
}

/// The decision for a pool that shares no limit with others.
pub(super) fn apply_limits_to_one(request: ScaleRequest) -> Decision {
    apply_limits([request], None).pop().expect("each request gets a decision")
}

fn unlimited(recommendation: &mut Recommendation) -> Decision {
    let profile = &recommendation.profile;
    Decision {
        desired: recommendation.count,
        before_shared_limit: recommendation.count,
        min: 0,
        max: profile.max,
        outage_limit: None,
        mode: Mode::Automatic,
        limited_by: Vec::new(),
        profile: profile.name.clone(),
        sla: profile.sla,
        reasons: std::mem::take(&mut recommendation.reasons),
    }
}

fn apply_slow_start(decision: &mut Decision, constraints: &Constraints) {
    if let Some(limit) = constraints.slow_start_limit
        && decision.desired > limit
    {
        set_count(
            decision,
            limit,
            Limit::SlowStart,
            Reason::SlowStart { wanted: decision.desired },
        );
    }
}

fn apply_lower_bounds(
    decision: &mut Decision,
    recommendation: &Recommendation,
    constraints: &Constraints,
) {
    let profile = &recommendation.profile;
    let upcoming = recommendation.upcoming.as_ref().filter(|next| next.min > profile.min);
    if let Some(next) = upcoming {
        decision.max = decision.max.max(next.min);
    }

    require(decision, profile.min, Limit::Min, Reason::Min(profile.min));
    if constraints.queue_missing {
        // The worker may be what declares the queue.
        require(decision, 1, Limit::MissingQueue, Reason::MissingQueue);
    }
    if constraints.auto_delete && !constraints.metrics_stale {
        require(decision, 1, Limit::AutoDelete, Reason::AutoDelete);
    }
    if let Some(DelayedMessages { count, workers }) = constraints.delayed_messages {
        let reason = Reason::Bottleneck(Bottleneck::Scheduled { count });
        require(decision, workers, Limit::DelayedMessages, reason);
    }
    if let Some(next) = upcoming {
        let reason = Reason::UpcomingMin { profile: next.name.clone(), min: next.min };
        require(decision, next.min, Limit::UpcomingMin, reason);
    }
    if recommendation.data_missing {
        // Unlike the bounds above, this one gives way to the shared limit.
        raise_to(
            decision,
            profile.min_without_metrics,
            Limit::MinWithoutMetrics,
            Reason::MinWithoutMetrics(profile.min_without_metrics),
        );
    }
    if decision.reasons.is_empty() {
        // The policy is only a schedule, and its minimum is zero.
        decision.reasons.push(Reason::Min(profile.min));
    }
}

/// Applies a lower bound that holds under the shared limit too.
fn require(decision: &mut Decision, bound: u32, limit: Limit, reason: Reason) {
    decision.min = decision.min.max(bound.min(decision.max));
    raise_to(decision, bound, limit, reason);
}

fn raise_to(decision: &mut Decision, bound: u32, limit: Limit, reason: Reason) {
    if decision.desired < bound {
        decision.reasons.retain(|given| *given != reason);
        set_count(decision, bound, limit, reason);
    }
}

fn apply_max(decision: &mut Decision) {
    if decision.desired > decision.max {
        let reason = Reason::Max { max: decision.max, wanted: decision.desired };
        set_count(decision, decision.max, Limit::Max, reason);
    }
}

/// Lets a standby's role, a pause or an operator's count take the place of the policy.
fn apply_mode(decision: &mut Decision, recommendation: &Recommendation, constraints: &Constraints) {
    let wanted = decision.desired;
    let (mode, count, reason) = match constraints.operator_override {
        _ if constraints.standby => {
            (Mode::Standby, constraints.fleet.size(), Reason::Standby { wanted })
        }
        Some(Override { workers: None, .. }) => {
            (Mode::Paused, constraints.fleet.size(), Reason::Paused { wanted })
        }
        Some(Override { workers: Some(count), .. }) if !constraints.stopped => {
            (Mode::Override, count, Reason::Override { count, wanted })
        }
        _ => return,
    };
    decision.mode = mode;
    decision.desired = count;
    decision.limited_by.clear();
    decision.reasons = vec![reason];
    if mode.is_passive() {
        decision.min = recommendation.profile.min;
    } else {
        bound_override(decision, constraints);
    }
}

/// An operator's count may be below `min`. It may be above `max` only if the operator says so, and
/// it never deletes a queue.
fn bound_override(decision: &mut Decision, constraints: &Constraints) {
    if constraints.operator_override.is_some_and(|value| value.above_max) {
        decision.min = decision.desired;
        decision.max = decision.max.max(decision.desired);
    }
    apply_max(decision);
    decision.min = decision.min.min(decision.desired);
    if constraints.auto_delete {
        raise_to(decision, 1, Limit::AutoDelete, Reason::AutoDelete);
        decision.min = decision.min.max(1);
    }
}

/// Workers that exit because the broker is lost are replaced only up to `min` or
/// `min_without_metrics`.
fn apply_outage_limit(
    decision: &mut Decision,
    recommendation: &Recommendation,
    constraints: &Constraints,
) {
    if constraints.broker_lost && decision.mode == Mode::Automatic {
        decision.outage_limit = Some(decision.min.max(recommendation.profile.min_without_metrics));
    }
}

/// What a pool asks of the shared limit.
pub(super) fn claim(decision: &Decision, constraints: &Constraints) -> Claim {
    Claim {
        pool_index: constraints.pool_index,
        priority: constraints.priority,
        // None of the workers of a paused pool can be taken away.
        guaranteed: if decision.mode.is_passive() {
            decision.before_shared_limit
        } else {
            decision.min
        },
        requested: decision.before_shared_limit,
        fleet: constraints.fleet,
        last_count_for_engine: constraints.last_count_for_engine,
        metrics_stale: constraints.metrics_stale,
    }
}

fn apply_allocation(decision: &mut Decision, allocation: Allocation, limit: u32) {
    let Allocation { share, available_now } = allocation;
    if share < decision.desired {
        set_count(
            decision,
            share,
            Limit::Shared,
            Reason::Shared { limit, wanted: decision.desired },
        );
    }
    if available_now < share {
        set_count(decision, available_now, Limit::Draining, Reason::Draining { limit, share });
    }
}

fn set_count(decision: &mut Decision, count: u32, limit: Limit, reason: Reason) {
    decision.desired = count;
    decision.limited_by.push(limit);
    decision.reasons.push(reason);
}
