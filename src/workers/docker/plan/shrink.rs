//! Which workers to stop, and when to kill one.

use std::time::Duration;

use itertools::Itertools;

use super::{
    consumers::{ConsumerView, consumers_per_worker},
    container::{ContainerPhase, ContainerRole},
    planner::{CONSUMER_LIST_LAG, ContainerAction, Planner},
    tracked::TrackedContainer,
};
use crate::model::{Consumer, DesiredState};

/// A program that is still starting has no signal handler yet, and would miss its only stop
/// signal. A worker that is not known to consume is therefore signalled only at this age.
pub const SIGNAL_HANDLER_DELAY: Duration = Duration::from_secs(30);
/// When a pool has been idle for this long, a message is unlikely to have arrived since the last
/// reading.
const MIN_IDLE_BEFORE_KILL: Duration = Duration::from_secs(5);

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
            has_consumed: container.has_consumed() || view.has_consumer(container),
            may_be_busy: !view.is_idle(container),
            is_original: container.is_original(),
        }
    }
}

impl Planner {
    /// Whether `shrink` has a use for the broker's list of consumers, which costs a request.
    pub fn needs_consumers(&self, desired: DesiredState) -> bool {
        if desired.scale_in_blocked {
            return false;
        }
        let has_surplus = self.weight_of(TrackedContainer::is_running_capacity) > desired.count;
        let has_outdated =
            self.containers.iter().any(|it| it.outdated && it.is_up_and_not_stopped());
        let long_drain = CONSUMER_LIST_LAG.min(self.settings.drain_timeout);
        let has_long_drain = self.containers.iter().any(|container| {
            container.is_draining() && container.time_in_state(self.now) >= long_drain
        });
        has_surplus || has_outdated || has_long_drain || self.start_timeout_expired()
    }

    /// Plans the stops, the kills and the cancellations of queued starts.
    pub fn shrink(
        &mut self,
        mut desired: DesiredState,
        consumers: Option<&[Consumer]>,
    ) -> Vec<ContainerAction> {
        if self.service_is_stopped() {
            desired.count = 0;
        }
        if desired.idle && !desired.scale_in_blocked {
            self.idle_since.get_or_insert(self.now);
        } else {
            self.idle_since = None;
        }
        if desired.scale_in_blocked {
            let mut stops = self.stop_surplus(desired, &ConsumerView::UNKNOWN);
            stops.retain(|stop| matches!(stop, ContainerAction::CancelStart(_)));
            return stops;
        }

        if let Some(measured) = consumers.and_then(|it| consumers_per_worker(it, &self.containers))
        {
            self.consumers_per_worker = measured;
        }
        let view =
            ConsumerView::new(consumers, desired.idle, &self.containers, self.consumers_per_worker);
        self.detect_ignored_signals(&view);
        let mut actions = self.kill_overdue(&view);

        // Workers are stopped for one reason at a time, as each stop changes what the next reason
        // would see.
        let mut stops = self.stop_crash_looping();
        stops.extend(self.stop_not_consuming(desired, &view));
        if stops.is_empty() {
            stops = self.stop_surplus(desired, &view);
        }
        if stops.is_empty() {
            stops.extend(self.stop_outdated_at_max(desired, &view));
        }
        actions.extend(stops);
        actions
    }

    /// A subscription alone does not prove that a signal was ignored, because many workers finish
    /// their job before they unsubscribe. The worker must also be idle, or run behind a shell.
    fn detect_ignored_signals(&mut self, view: &ConsumerView) {
        for container in &mut self.containers {
            if !container.has_drained_for(CONSUMER_LIST_LAG, self.now) {
                continue;
            }
            let suspected = container.ignores_stop_signal || container.behind_shell;
            let subscribed = view.is_subscribed(container);
            container.ignores_stop_signal = match subscribed {
                Some(true) => suspected || view.is_idle(container),
                Some(false) => false,
                None => suspected,
            };
            if let Some(subscribed) = subscribed {
                container.subscribed_after_signal = subscribed;
            }
            if container.ignores_stop_signal {
                self.stop_behavior.record_ignored_signal(container);
            }
        }
    }

    /// Kills the workers that have exceeded `drain_timeout` and no longer count as capacity.
    fn kill_overdue(&mut self, view: &ConsumerView) -> Vec<ContainerAction> {
        let mut kills = Vec::new();
        for container in
            self.containers.iter().filter(|container| !container.counts_towards_desired())
        {
            let reaction_is_known = container.time_in_state(self.now) >= CONSUMER_LIST_LAG
                || view.is_subscribed(container) == Some(false);
            if reaction_is_known && self.may_kill(container, view) {
                kills.push(ContainerAction::Kill(container.id.clone()));
                if container.has_consumed() && !container.ignores_stop_signal {
                    self.stop_behavior.record_kill(container, self.settings.drain_timeout);
                }
            }
        }
        kills
    }

    /// A worker that ignores its stop signal keeps taking jobs, and what the broker says of one
    /// worker is seconds old. Such a worker is therefore killed only when the whole pool has been
    /// idle for a while, unless it blocks the rollout of a new version.
    fn may_kill(&self, container: &TrackedContainer, view: &ConsumerView) -> bool {
        if !container.has_drained_for(self.settings.drain_timeout, self.now) {
            return false;
        }
        if !container.ignores_stop_signal {
            return true;
        }
        let pool_is_quiet =
            self.idle_since.is_some_and(|since| self.now - since >= MIN_IDLE_BEFORE_KILL);
        pool_is_quiet || (container.outdated && view.is_idle(container))
    }

    /// While starts fail, stops the workers that Docker's restart policy keeps restarting. One
    /// worker on probation is left as the retry.
    fn stop_crash_looping(&self) -> Vec<ContainerAction> {
        if !self.starts_are_failing() {
            return Vec::new();
        }
        self.containers
            .iter()
            .filter(|container| container.is_on_probation())
            .skip(1)
            .filter(|it| matches!(it.phase, ContainerPhase::Restarting(exit) if exit.code != 0))
            .map(|container| ContainerAction::Drain(container.id.clone()))
            .collect()
    }

    fn start_timeout_expired(&self) -> bool {
        let timeout = self.backoff.start_timeout();
        self.consumers_missing_since.is_some_and(|since| self.now - since >= timeout)
    }

    /// Stops the workers that are not consuming after the start timeout, newest first, but no more
    /// than the number of missing consumers explains.
    fn stop_not_consuming(
        &mut self,
        desired: DesiredState,
        view: &ConsumerView,
    ) -> Vec<ContainerAction> {
        if !self.start_timeout_expired() {
            return Vec::new();
        }
        let timeout = self.backoff.start_timeout();
        let is_past_timeout = |container: &TrackedContainer| {
            container.is_running_capacity() && container.time_in_state(self.now) >= timeout
        };
        let should_consume = self.weight_of(|container| {
            is_past_timeout(container)
                || (container.is_running_capacity() && container.has_consumed())
        });
        let mut missing = should_consume.saturating_sub(desired.consuming);
        let mut suspects = Vec::new();
        for container in self.containers.iter().rev() {
            if missing == 0 {
                break;
            }
            if is_past_timeout(container)
                && container.is_up_and_not_stopped()
                && !view.has_consumer(container)
            {
                missing = missing.saturating_sub(container.weight);
                suspects.push(container);
            }
        }

        if let Some(container) = suspects.iter().find(|container| !container.outdated) {
            self.backoff.record_start_timeout(self.now, container);
        }
        if !suspects.is_empty() {
            self.consumers_missing_since = None;
        }
        suspects.iter().map(|container| ContainerAction::Drain(container.id.clone())).collect()
    }

    /// Stops the workers beyond the desired count. An up-to-date worker is stopped only if enough
    /// up-to-date ones remain, and an outdated worker only if enough remain that are not on
    /// probation.
    fn stop_surplus(&self, desired: DesiredState, view: &ConsumerView) -> Vec<ContainerAction> {
        let mut up_to_date = self.weight_of(|it| it.counts_towards_desired() && !it.outdated);
        let mut reliable =
            self.weight_of(|it| it.counts_towards_desired() && !it.is_on_probation());
        let mut actions = Vec::new();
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
            actions.extend(self.stop_action(container, view));
        }
        actions
    }

    /// At `max` no replacement can start first, so outdated workers are stopped one at a time.
    fn stop_outdated_at_max(
        &self,
        desired: DesiredState,
        view: &ConsumerView,
    ) -> Option<ContainerAction> {
        let up = self.weight_of(TrackedContainer::counts_towards_max);
        let none_is_stopping = up == self.weight_of(TrackedContainer::counts_towards_desired);
        let rollout_is_blocked =
            up >= desired.max && none_is_stopping && self.rollout_surge(desired) > 0;
        if !rollout_is_blocked || self.starts_are_failing() {
            return None;
        }
        let mut outdated = self.stop_candidates(view).filter(|container| container.outdated);
        outdated.find_map(|container| self.stop_action(container, view))
    }

    /// The workers that can be stopped without losing a job, by [`StopCost`] and then newest first.
    fn stop_candidates(&self, view: &ConsumerView) -> impl Iterator<Item = &TrackedContainer> {
        let would_lose_job = |container: &TrackedContainer| {
            let may_hold_job = container.is_running_capacity()
                && container.has_consumed()
                && !view.is_idle(container);
            may_hold_job && self.stop_behavior.dies_on_signal(container)
        };
        self.containers
            .iter()
            .rev()
            .filter(|container| container.counts_towards_desired() && !would_lose_job(container))
            .sorted_by_key(|container| StopCost::of(container, view))
    }

    /// The action that stops a worker, or `None` if the stop has to wait.
    fn stop_action(
        &self,
        container: &TrackedContainer,
        view: &ConsumerView,
    ) -> Option<ContainerAction> {
        let id = container.id.clone();
        let may_signal = container.has_consumed()
            || view.has_consumer(container)
            || container.time_in_state(self.now) >= SIGNAL_HANDLER_DELAY
            || self.service_is_stopped();
        match container.phase {
            _ if self.may_kill(container, view) => Some(ContainerAction::Kill(id)),
            _ if container.is_draining() => None,
            ContainerPhase::Queued => Some(ContainerAction::CancelStart(id)),
            ContainerPhase::Restarting(_) => Some(ContainerAction::Drain(id)),
            ContainerPhase::Running if may_signal => Some(ContainerAction::Drain(id)),
            _ => None,
        }
    }
}
