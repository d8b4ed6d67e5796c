//! Which workers to stop, and when to kill one.

use std::time::Duration;

use itertools::Itertools;

use super::{
    consumers::ConsumerView,
    container::{ContainerPhase, ContainerRole},
    planner::{ContainerAction, Planner},
    tracked::TrackedContainer,
};
use crate::{
    model::{Consumer, DesiredState, SignalResponse, WorkerWarning},
    workers::{docker::signal_route::SignalRoute, lifecycle::Lifecycle},
};

/// A worker that has lost its consumer is replaced at once. It is stopped only after this time, in
/// case it reconnects, unless its replacement needs its place below `max`.
const RECONNECT_GRACE: Duration = Duration::from_secs(10);
/// A worker behind a shell gets its signal up to this long after the engine has reported the stop.
const EXEC_DELAY: Duration = Duration::from_secs(1);

/// Sorts workers so that the best one to stop is first. The fields are compared from top to
/// bottom, and `false` comes before `true`.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct StopCost {
    has_left_start_queue: bool,
    needs_signal: bool,
    has_fixed_address: bool,
    is_running: bool,
    has_consumed: bool,
    may_be_busy: bool,
    is_original: bool,
}

impl StopCost {
    fn of(container: &TrackedContainer, view: &ConsumerView) -> Self {
        let with_fixed_address = ContainerRole::Original { has_fixed_address: true };
        Self {
            has_left_start_queue: container.phase != ContainerPhase::Queued,
            needs_signal: !container.is_draining(),
            has_fixed_address: container.role == with_fixed_address,
            is_running: container.phase == ContainerPhase::Running,
            has_consumed: container.has_consumed(),
            may_be_busy: !view.is_idle(container),
            is_original: container.is_original(),
        }
    }
}

/// What stopping one worker takes.
enum Stop {
    Now(ContainerAction),
    /// The worker cannot act on its signal yet.
    Later,
    /// The worker would lose a job, or does not act on its signal.
    Blocked,
}

impl Planner {
    /// Whether `shrink` has a use for the broker's list of consumers, which costs a request.
    pub fn needs_consumers(&self, desired: DesiredState) -> bool {
        let running =
            self.weight_of(|it| it.running_worker().is_some() && it.counts_towards_desired());
        let any_can_be_stopped = |outdated| {
            self.containers
                .iter()
                .any(|it| it.outdated == outdated && it.is_in(Lifecycle::Consuming))
        };
        // A stop can be blocked for hours, and the list is fetched in the background meanwhile.
        let is_worth_asking = self.last_blocked_stop.is_none() || self.has_new_list;
        !desired.scale_in_blocked
            && is_worth_asking
            && ((running > desired.count && any_can_be_stopped(false)) || any_can_be_stopped(true))
    }

    /// Plans the stops, the kills and the cancellations of queued starts. If it returns a `Probe`,
    /// call it again with the probe's result.
    pub fn shrink(
        &mut self,
        mut desired: DesiredState,
        consumers: Option<&[Consumer]>,
    ) -> Vec<ContainerAction> {
        self.stop_behavior.restore(desired.signal_response);
        if self.service_is_stopped() {
            desired.count = 0;
        }
        self.blocked_stop = None;
        let view =
            ConsumerView { consumers: consumers.unwrap_or_default(), pool_is_idle: desired.idle };
        if desired.scale_in_blocked {
            let mut stops = self.plan_stops(self.surplus(desired, &view), &view);
            stops.actions.retain(|stop| matches!(stop, ContainerAction::CancelStart(_)));
            return stops.actions;
        }

        self.time_out_starts();
        self.is_at_max = self.weight_of(TrackedContainer::counts_towards_max) >= desired.max;
        let mut to_stop = self.failed_workers();
        to_stop.extend(self.overdue_drains());
        to_stop.extend(self.surplus(desired, &view));
        if to_stop.iter().all(|container| container.is_draining()) {
            to_stop.extend(self.outdated_at_max(desired, &view));
        }
        let to_stop = to_stop.into_iter().unique_by(|container| &container.id).collect();
        let PlannedStops { actions, blocked_by } = self.plan_stops(to_stop, &view);

        self.blocked_stop = blocked_by.map(|worker| WorkerWarning::BlocksStop { worker });
        for action in &actions {
            if let ContainerAction::Kill(id) = action {
                self.kills.insert(id.clone());
            }
        }
        actions
    }

    fn time_out_starts(&mut self) {
        let timeout = self.backoff.start_timeout();
        let is_overdue = |container: &TrackedContainer| {
            container.running_worker().is_some_and(|worker| {
                worker.state() == Lifecycle::Booting
                    && self.matcher.time_without_consumer(self.now, worker, self.workers())
                        >= timeout
            })
        };
        let overdue = self.containers.iter().positions(is_overdue).collect_vec();
        if let Some(&index) = overdue.iter().rfind(|&&index| !self.containers[index].outdated) {
            self.backoff.record_start_timeout(self.now, &self.containers[index]);
        }
        for index in overdue {
            if let Some(worker) = self.containers[index].running_worker_mut() {
                worker.record_start_timeout(self.now);
            }
        }
    }

    /// The workers that take no messages and are not expected to.
    fn failed_workers(&self) -> Vec<&TrackedContainer> {
        // While starts fail, one worker is left to Docker's restart policy as the retry.
        let retry = self.containers.iter().find(|it| it.is_on_probation());
        let retry = retry.filter(|_| self.starts_are_failing()).map(|container| &container.id);
        let has_failed = |container: &&TrackedContainer| match container.running_worker() {
            Some(worker) if worker.state() == Lifecycle::Disconnected => {
                self.is_at_max || worker.time_in_state(self.now) >= RECONNECT_GRACE
            }
            Some(worker) => worker.state() == Lifecycle::StartTimedOut,
            None if container.stopped_by.is_some() || retry == Some(&container.id) => false,
            None => {
                let has_crashed =
                    matches!(container.phase, ContainerPhase::Restarting(exit) if exit.code != 0);
                container.waits_for_restart() || (has_crashed && self.starts_are_failing())
            }
        };
        self.containers.iter().filter(has_failed).collect()
    }

    /// The workers that have had their time to drain, and do not count as capacity.
    fn overdue_drains(&self) -> impl Iterator<Item = &TrackedContainer> {
        self.containers.iter().filter(|container| {
            self.drain_is_overdue(container) && !container.counts_towards_desired()
        })
    }

    /// A worker that never consumed, and whose signal had no effect, has nothing to be waited for.
    fn drain_is_overdue(&self, container: &TrackedContainer) -> bool {
        container.has_drained_for(match container.signal_route() {
            Some(SignalRoute::Discarded) if !container.has_consumed() => Duration::ZERO,
            Some(SignalRoute::BehindShell(_)) => self.settings.drain_timeout + EXEC_DELAY,
            _ => self.settings.drain_timeout,
        })
    }

    /// The workers beyond the desired count. An up-to-date worker is surplus only if enough
    /// up-to-date ones remain, and an outdated worker only if enough remain that are not on
    /// probation.
    fn surplus(&self, desired: DesiredState, view: &ConsumerView) -> Vec<&TrackedContainer> {
        let mut up_to_date = self.weight_of(|it| it.counts_towards_desired() && !it.outdated);
        let mut reliable =
            self.weight_of(|it| it.counts_towards_desired() && !it.is_on_probation());
        let mut surplus = Vec::new();
        for container in self.stop_candidates(view) {
            let available = if container.outdated { reliable } else { up_to_date };
            if available - container.weight < desired.count {
                continue;
            }
            if !container.outdated {
                up_to_date -= container.weight;
            }
            if !container.is_on_probation() {
                reliable -= container.weight;
            }
            surplus.push(container);
        }
        surplus
    }

    /// At `max` no replacement can start first, so outdated workers are stopped one at a time.
    fn outdated_at_max(
        &self,
        desired: DesiredState,
        view: &ConsumerView,
    ) -> Option<&TrackedContainer> {
        let up = self.weight_of(TrackedContainer::counts_towards_max);
        let none_is_stopping = up == self.weight_of(TrackedContainer::counts_towards_desired);
        let rollout_is_blocked =
            up >= desired.max && none_is_stopping && self.rollout_surge(desired) > 0;
        if !rollout_is_blocked || self.starts_are_failing() {
            return None;
        }
        let outdated = self.stop_candidates(view).filter(|container| container.outdated);
        outdated.find_or_first(|container| matches!(self.stop(container, view), Stop::Now(_)))
    }

    /// The workers that count as capacity, by [`StopCost`] and then newest first. Those that would
    /// lose a job come last.
    fn stop_candidates(&self, view: &ConsumerView) -> impl Iterator<Item = &TrackedContainer> {
        let capacity = self.containers.iter().rev().filter(|it| it.counts_towards_desired());
        capacity.sorted_by_cached_key(|it| (self.would_lose_job(it, view), StopCost::of(it, view)))
    }

    fn would_lose_job(&self, container: &TrackedContainer, view: &ConsumerView) -> bool {
        !container.is_draining()
            && self.stop_behavior.dies_on_signal(container)
            && self.may_hold_job(container, view)
    }

    fn may_hold_job(&self, container: &TrackedContainer, view: &ConsumerView) -> bool {
        let longest_job = self.stop_behavior.longest_job(self.matcher.activity());
        let may_hold_unacked = container.is_in(Lifecycle::Consuming)
            && !view.is_idle(container)
            && container.may_have_begun_job_within(self.settings.drain_timeout);
        container.running_worker().is_some()
            && (container.has_consumed() || self.matcher.has_unknown_consumers())
            && (may_hold_unacked || container.may_have_begun_job_within(longest_job))
    }

    fn plan_stops(&self, containers: Vec<&TrackedContainer>, view: &ConsumerView) -> PlannedStops {
        // Until it is known how the workers take their signal, at most one job is put at risk.
        let is_untested = self.stop_behavior.response() == SignalResponse::Unknown;
        let mut test_is_running =
            self.containers.iter().any(|it| it.is_draining() && it.has_consumed());
        let mut planned = PlannedStops::default();
        for container in containers {
            match self.stop(container, view) {
                Stop::Now(ContainerAction::Drain(_))
                    if is_untested
                        && self.may_hold_job(container, view)
                        && std::mem::replace(&mut test_is_running, true) => {}
                Stop::Now(action) => planned.actions.push(action),
                Stop::Later => {}
                Stop::Blocked => planned.blocked_by = Some(container.name.clone()),
            }
        }
        planned
    }

    fn stop(&self, container: &TrackedContainer, view: &ConsumerView) -> Stop {
        let id = container.id.clone();
        match container.phase {
            ContainerPhase::Queued => Stop::Now(ContainerAction::CancelStart(id)),
            ContainerPhase::Restarting(_) => Stop::Now(ContainerAction::Drain(id)),
            ContainerPhase::Running if container.is_draining() => self.end_drain(container),
            ContainerPhase::Running if container.needs_probe() => {
                Stop::Now(ContainerAction::Probe(id))
            }
            ContainerPhase::Running if self.would_lose_job(container, view) => Stop::Blocked,
            ContainerPhase::Running if self.is_ready_for_signal(container) => {
                Stop::Now(ContainerAction::Drain(id))
            }
            _ => Stop::Later,
        }
    }

    /// A worker is killed only if no job can have begun in it within `drain_timeout`.
    fn end_drain(&self, container: &TrackedContainer) -> Stop {
        let timeout = self.settings.drain_timeout;
        let is_overdue = self.drain_is_overdue(container);
        if is_overdue && !container.may_have_begun_job_within(timeout) {
            Stop::Now(ContainerAction::Kill(container.id.clone()))
        } else if container.is_in(Lifecycle::IgnoringSignal)
            || (is_overdue && container.is_in(Lifecycle::Draining))
        {
            Stop::Blocked
        } else {
            Stop::Later
        }
    }

    /// A worker gets only one signal, which it would miss if it has not installed its handler yet.
    fn is_ready_for_signal(&self, container: &TrackedContainer) -> bool {
        let Some(worker) = container.running_worker() else { return false };
        match (worker.state(), container.signal_route()) {
            (_, Some(SignalRoute::Discarded)) if !container.was_just_probed() => false,
            // Behind a shell, the process with a handler may be a step before the worker.
            (Lifecycle::Booting, route) => route == Some(&SignalRoute::Direct),
            // It may be only slow, so it stays unless it is in the way. If it begins to consume,
            // it counts again.
            (Lifecycle::StartTimedOut, Some(SignalRoute::Discarded)) => {
                container.outdated
                    || self.is_at_max
                    || worker.time_in_state(self.now) >= self.settings.drain_timeout
            }
            // If only the number of consumers suggests that it has consumed, it may be loading.
            (_, Some(SignalRoute::Discarded)) => {
                worker.identified || self.now - worker.first_seen_at >= self.settings.start_timeout
            }
            _ => true,
        }
    }
}

#[derive(Default)]
struct PlannedStops {
    actions: Vec<ContainerAction>,
    /// The name of a worker that should go and cannot be stopped.
    blocked_by: Option<String>,
}
