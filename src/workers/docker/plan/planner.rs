//! The planner's state, and how an observation updates it.

use std::{collections::HashMap, mem, time::Duration};

use tokio::time::Instant;

use super::{
    backoff::CrashBackoff,
    container::{Container, ContainerPhase, ContainerRole, StoppedBy},
    service_stop::ServiceStopDetector,
    stop_behavior::StopBehavior,
    tracked::TrackedContainer,
};
use crate::model::{DesiredState, ObservedWorkers, Worker, WorkerState, WorkerWarning};

/// A worker that is consuming, and has run for this long, did not crash at start-up.
const PROBATION: Duration = Duration::from_secs(3);
/// The broker's list of consumers is some seconds old. This long after a stop signal, the list
/// shows whether the worker has unsubscribed.
pub const CONSUMER_LIST_LAG: Duration = Duration::from_secs(12);

/// How long a container in Docker's `created` state counts as starting. A previous leader's request
/// to start it may still be waiting in the engine, which starts about four containers a second.
const FOREIGN_START_TIME: Duration = Duration::from_secs(5);

/// One step towards the desired state. The strings are container ids.
#[derive(Clone, Debug, PartialEq)]
pub enum ContainerAction {
    /// Create and start a container of this weight.
    Create(u32),
    /// Start a Compose service's stopped container again.
    StartExisting(String),
    /// Cancel a start that is still queued.
    CancelStart(String),
    /// Mark the container as stopping, and send its stop signal.
    Drain(String),
    Kill(String),
    /// Mark a Compose service's exited container as stopped by queuepace, so that it may be
    /// started again.
    MarkStopped(String),
    Remove(String),
}

/// The settings of a pool that the planner needs.
#[derive(Clone, Debug)]
pub struct PlannerSettings {
    /// The weights of the worker sizes that can be started. There is at least one.
    pub weights: Vec<u32>,
    pub drain_timeout: Duration,
    pub start_timeout: Duration,
    /// The workers belong to a Compose service, which the operator can also stop and start.
    pub is_compose_service: bool,
}

/// Plans for one pool. Call `observe`, and then `grow`, `shrink` and `clean_up` in that order.
pub struct Planner {
    pub(super) settings: PlannerSettings,
    /// The time of the last observation.
    pub(super) now: Instant,
    /// The hash of the image and the settings of new workers, or Compose's hash of the service.
    /// `None` while the image or the service is missing.
    pub(super) version: Option<String>,
    /// Oldest first.
    pub(super) containers: Vec<TrackedContainer>,
    pub(super) backoff: CrashBackoff,
    pub(super) stop_behavior: StopBehavior,
    pub(super) stop_detector: ServiceStopDetector,
    /// Since when fewer workers have been consuming than are running.
    pub(super) consumers_missing_since: Option<Instant>,
    /// Since when the pool has held no message.
    pub(super) idle_since: Option<Instant>,
    pub(super) consumers_per_worker: f64,
    /// Whether the previous desired state blocked scale-in, as it does without a broker.
    pub(super) scale_in_was_blocked: bool,
    /// Why the last call of `grow` started fewer workers than were needed.
    pub(super) scale_out_warning: Option<WorkerWarning>,
}

impl Planner {
    pub fn new(settings: PlannerSettings, now: Instant) -> Self {
        Self {
            backoff: CrashBackoff::new(settings.start_timeout),
            settings,
            now,
            version: None,
            containers: Vec::new(),
            stop_behavior: StopBehavior::default(),
            stop_detector: ServiceStopDetector::default(),
            consumers_missing_since: None,
            idle_since: None,
            consumers_per_worker: 1.0,
            scale_in_was_blocked: false,
            scale_out_warning: None,
        }
    }

    /// Takes the version of new workers, and all of the pool's containers and queued starts,
    /// oldest first.
    pub fn observe(&mut self, now: Instant, version: Option<String>, containers: Vec<Container>) {
        self.now = now;
        if version.is_some() && version != self.version {
            // A new version may fix the failures of the old one, so it is tried at once.
            self.backoff = CrashBackoff::new(self.settings.start_timeout);
        }
        self.version = version;

        let last_observation = mem::take(&mut self.containers);
        let by_id: HashMap<_, _> = last_observation.iter().map(|old| (&old.id, old)).collect();
        for container in containers {
            let previous = by_id.get(&container.id).copied();
            let outdated = self.is_outdated(&container.version);
            let tracked = TrackedContainer::new(now, container, outdated, previous);
            if previous.is_none_or(|previous| previous.phase != tracked.phase) {
                self.record_if_exited(&tracked, previous.is_some());
            }
            self.containers.push(tracked);
        }

        self.stop_behavior.retain_versions(|version| {
            let is_current = self.version.as_ref().is_none_or(|current| current == version);
            is_current
                || self.containers.iter().any(|it| it.version == version && it.counts_towards_max())
        });
        if self.settings.is_compose_service {
            self.stop_detector.observe(now, &self.containers);
        }
    }

    fn is_outdated(&self, version: &str) -> bool {
        self.version.as_ref().is_some_and(|current| current != version)
    }

    fn record_if_exited(&mut self, container: &TrackedContainer, was_observed: bool) {
        let (ContainerPhase::Exited(exit) | ContainerPhase::Restarting(exit)) = container.phase
        else {
            return;
        };
        match container.stopped_by {
            Some(StoppedBy::Queuepace) => self.stop_behavior.record_exit(container, exit),
            Some(StoppedBy::Operator) => {}
            None => self.backoff.record_exit(self.now, container, exit, was_observed),
        }
    }

    /// Records that the engine would not pull, create or start a worker.
    pub fn record_rejection(&mut self, cause: String) {
        self.backoff.record_rejection(self.now, cause);
    }

    /// Whether the delay after a failed start is still running.
    pub fn is_backing_off(&self) -> bool {
        self.backoff.is_waiting(self.now)
    }

    /// Whether a start has failed, and no worker has started properly since.
    pub fn starts_are_failing(&self) -> bool {
        self.backoff.is_failing()
    }

    /// Whether starts succeed and no container has changed recently, so that no short timer is
    /// running and the pool can be observed less often.
    pub fn is_steady(&self) -> bool {
        let changed_recently = |container: &TrackedContainer| {
            container.time_in_state(self.now) < CONSUMER_LIST_LAG + PROBATION
        };
        !self.starts_are_failing() && !self.containers.iter().any(changed_recently)
    }

    /// Whether the operator has stopped the pool's Compose service, or taken it down.
    pub fn service_is_stopped(&self) -> bool {
        self.stop_detector.is_stopped()
    }

    /// When each worker started consuming, by container id.
    pub fn consuming_since(&self) -> HashMap<String, Instant> {
        self.containers
            .iter()
            .filter_map(|container| Some((container.id.clone(), container.consuming_since?)))
            .collect()
    }

    pub fn observed_workers(&self) -> ObservedWorkers {
        let workers = self.containers.iter().filter_map(|container| {
            let state = self.worker_state(container)?;
            Some(Worker { name: container.name.clone(), state, weight: container.weight })
        });
        let mut warnings = Vec::from_iter(self.backoff.warning(&self.containers));
        warnings.extend(self.stop_behavior.warnings());
        warnings.extend(self.scale_out_warning.clone());
        ObservedWorkers {
            workers: workers.collect(),
            stopped: self.service_is_stopped(),
            warnings,
            ..ObservedWorkers::default()
        }
    }

    /// `None` for a container that is not up, or whose start is expected to fail.
    fn worker_state(&self, container: &TrackedContainer) -> Option<WorkerState> {
        match container.phase {
            ContainerPhase::Running if container.counts_towards_desired() => {
                Some(WorkerState::Running)
            }
            ContainerPhase::Running => Some(WorkerState::Draining),
            ContainerPhase::Queued | ContainerPhase::Starting
                if !self.backoff.engine_rejects_starts() =>
            {
                Some(WorkerState::Starting)
            }
            // Another process may be starting it, and it would then count towards a shared limit.
            ContainerPhase::Created
                if container.role == ContainerRole::Disposable
                    && container.time_in_state(self.now) < FOREIGN_START_TIME
                    && !self.backoff.engine_rejects_starts() =>
            {
                Some(WorkerState::Starting)
            }
            ContainerPhase::Restarting(_) if !self.starts_are_failing() => {
                Some(WorkerState::Starting)
            }
            _ => None,
        }
    }

    /// The total weight of the containers that `filter` accepts.
    pub(super) fn weight_of(&self, filter: impl Fn(&TrackedContainer) -> bool) -> u32 {
        self.containers.iter().filter(|it| filter(it)).map(|container| container.weight).sum()
    }

    /// Updates which workers are consuming. The desired state says only how many are, so the
    /// oldest ones are assumed to be. While scale-in is blocked, that number is out of date.
    pub(super) fn track_consuming(&mut self, desired: DesiredState) {
        let running = self.weight_of(TrackedContainer::is_running_capacity);
        if desired.consuming < running && !desired.scale_in_blocked {
            self.consumers_missing_since.get_or_insert(self.now);
        } else {
            self.consumers_missing_since = None;
        }

        let mut unassigned = if desired.scale_in_blocked { 0 } else { desired.consuming };
        for container in self.containers.iter_mut().filter(|it| it.is_running_capacity()) {
            if unassigned < container.weight {
                break;
            }
            unassigned -= container.weight;
            let starts_consuming = !container.has_consumed();
            let passes_probation =
                !container.passed_probation && container.time_in_state(self.now) >= PROBATION;
            container.consuming_since.get_or_insert(self.now);
            container.passed_probation |= passes_probation;
            if !container.outdated && (starts_consuming || passes_probation) {
                self.backoff.record_progress(container);
            }
        }
    }
}
