//! The planner's state, and how an observation updates it.

use std::{
    collections::{HashMap, HashSet},
    mem,
    time::Duration,
};

use itertools::Itertools;
use tokio::time::Instant;

use super::{
    backoff::CrashBackoff,
    container::{Container, ContainerPhase, ContainerRole},
    exits::ExitLog,
    on_demand::OnDemandDetector,
    service_stop::ServiceStopDetector,
    stop_behavior::StopBehavior,
    tracked::TrackedContainer,
};
use crate::{
    model::{
        Consumer, ExitCause, ObservedWorkers, QueueActivity, SignalResponse, Worker, WorkerState,
        WorkerWarning,
    },
    workers::{
        docker::signal_route::SignalRoute,
        lifecycle::{
            CONSUMER_LIST_LAG, ConsumerMatcher, Lifecycle, TrackedWorker, WAITING_LIST_INTERVAL,
            any_start_is_stuck,
        },
    },
};

/// A worker that is consuming, and has run for this long, did not crash at start-up.
const PROBATION: Duration = Duration::from_secs(3);
/// Nothing shows when a worker that polls has finished loading, so it must run for longer.
const POLLING_PROBATION: Duration = Duration::from_secs(30);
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
    /// List the processes of a running container, and report with `set_signal_route`.
    Probe(String),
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

/// What the engine and the broker show at one time.
#[derive(Default)]
pub struct Observation {
    /// See [`Planner::version`].
    pub version: Option<String>,
    /// All of the pool's containers and queued starts, oldest first.
    pub containers: Vec<Container>,
    /// The time from its stop signal to its exit, by the id of each container that has had both.
    pub stop_times: HashMap<String, Duration>,
    pub activity: Option<QueueActivity>,
    /// Set if a new list of consumers has arrived.
    pub consumers: Option<Vec<Consumer>>,
}

/// Plans for one pool. Call `observe`, and then `grow`, `shrink` and `clean_up` in that order.
pub struct Planner {
    pub(super) settings: PlannerSettings,
    /// The time of the last observation.
    pub(super) now: Instant,
    /// The hash of the image and the settings of new workers, or the version of a Compose
    /// service's template.
    /// `None` while the image or the service is missing.
    pub(super) version: Option<String>,
    /// Oldest first.
    pub(super) containers: Vec<TrackedContainer>,
    pub(super) backoff: CrashBackoff,
    pub(super) stop_behavior: StopBehavior,
    pub(super) stop_detector: ServiceStopDetector,
    pub(super) matcher: ConsumerMatcher,
    pub(super) on_demand: OnDemandDetector,
    pub(super) exits: ExitLog,
    /// The ids of the containers whose kill was planned, until their exit is seen.
    pub(super) kills: HashSet<String>,
    /// See [`ObservedWorkers::retired`].
    pub(super) retired: u64,
    has_observed: bool,
    /// Why the last call of `shrink` stopped fewer workers than it should have.
    pub(super) blocked_stop: Option<WorkerWarning>,
    /// `observe` moves `blocked_stop` here, so that the warning ends when the pool is only watched.
    pub(super) last_blocked_stop: Option<WorkerWarning>,
    /// The last observation had a new list of consumers.
    pub(super) has_new_list: bool,
    /// As of the last call of `shrink`.
    pub(super) is_at_max: bool,
    /// As of the last observation, workers of another version take messages.
    pub(super) outdated_workers_consume: bool,
    /// Why the last call of `grow` started fewer workers than were needed.
    pub(super) scale_out_warning: Option<WorkerWarning>,
}

impl Planner {
    pub fn new(settings: PlannerSettings, now: Instant) -> Self {
        Self {
            backoff: CrashBackoff::new(settings.start_timeout),
            stop_behavior: StopBehavior::new(settings.drain_timeout),
            settings,
            now,
            version: None,
            containers: Vec::new(),
            stop_detector: ServiceStopDetector::default(),
            matcher: ConsumerMatcher::default(),
            on_demand: OnDemandDetector::default(),
            exits: ExitLog::default(),
            kills: HashSet::new(),
            retired: 0,
            has_observed: false,
            blocked_stop: None,
            last_blocked_stop: None,
            has_new_list: false,
            is_at_max: false,
            outdated_workers_consume: false,
            scale_out_warning: None,
        }
    }

    pub fn observe(&mut self, now: Instant, observation: Observation) {
        let Observation { version, containers, stop_times, activity, consumers } = observation;
        self.now = now;
        self.last_blocked_stop = self.blocked_stop.take();
        self.has_new_list = consumers.is_some();
        if version.is_some() && version != self.version {
            // A new version may fix the failures of the old one, so it is tried at once.
            self.backoff = CrashBackoff::new(self.settings.start_timeout);
            self.on_demand.reset();
        }
        self.version = version;
        if self.matcher.activity().is_none() && activity.is_some() && self.has_observed {
            // Workers that crashed for lack of their broker must not delay new starts.
            self.backoff.retry_now(now);
        }

        let last_observation = mem::take(&mut self.containers);
        let by_id: HashMap<_, _> = last_observation.iter().map(|old| (&old.id, old)).collect();
        let is_first = !mem::replace(&mut self.has_observed, true);
        let track = |container: Container| {
            let previous = by_id.get(&container.id).copied();
            let outdated = self.version.as_ref().is_some_and(|it| *it != container.version);
            TrackedContainer::new(now, container, outdated, previous, is_first)
        };
        let mut containers = containers.into_iter().map(track).collect_vec();
        let mut workers =
            containers.iter_mut().filter_map(TrackedContainer::running_worker_mut).collect_vec();
        self.matcher.update(now, &mut workers, activity, consumers.as_deref());
        self.on_demand.observe(now, activity);
        self.outdated_workers_consume = containers.iter().any(|container| {
            container.outdated
                && container.running_worker().is_some_and(TrackedWorker::takes_messages)
        });
        for container in &mut containers {
            let stop_time = stop_times.get(&container.id).copied();
            self.record_if_exited(container, by_id.get(&container.id).copied(), stop_time);
            self.record_progress(container);
        }
        self.containers = containers;

        self.on_demand.observe_workers(now, &self.containers);
        if let Some(worker) = self.stop_behavior.update(now, &self.containers, activity) {
            self.exits.record(now, worker, ExitCause::DiedOnSignal);
        }
        self.exits.expire(now);
        self.kills.retain(|id| self.containers.iter().any(|container| container.id == *id));
        if self.settings.is_compose_service {
            self.stop_detector.observe(now, &self.containers);
        }
    }

    /// Notes that a worker has passed its probation, or that its signal has had no effect.
    fn record_progress(&mut self, container: &mut TrackedContainer) {
        let now = self.now;
        let polls = self.matcher.activity().is_some_and(|activity| activity.polling);
        let probation = if polls { POLLING_PROBATION } else { PROBATION };
        // The matcher can take back a guess that the worker was consuming.
        container.passed_probation &= container.has_consumed();
        if container.is_in(Lifecycle::Consuming)
            && !container.passed_probation
            && container.time_in_state(now) >= probation
        {
            container.passed_probation = true;
            if !container.outdated {
                self.backoff.record_success();
            }
        }
        if container.has_drained_for(Duration::ZERO)
            && container.signal_route() == Some(&SignalRoute::Discarded)
            && let Some(worker) = container.running_worker_mut()
        {
            worker.record_lost_signal(now);
        }
    }

    /// Records how the stop signal reaches a worker, or that it has failed to.
    pub fn set_signal_route(&mut self, id: &str, route: SignalRoute) {
        if let Some(container) = self.containers.iter_mut().find(|container| container.id == id) {
            container.set_signal_route(route);
        }
    }

    pub fn signal_route(&self, id: &str) -> SignalRoute {
        let container = self.containers.iter().find(|container| container.id == id);
        container.and_then(TrackedContainer::signal_route).cloned().unwrap_or_default()
    }

    /// How often the next observations should have a new list of consumers, if at all.
    pub fn consumer_list_interval(&self) -> Option<Duration> {
        // Only its own counters show that a worker which cannot drain has had no job for a while.
        let waits_for_quiet = self.last_blocked_stop.is_some().then_some(WAITING_LIST_INTERVAL);
        self.matcher.list_interval(self.now, self.workers()).or(waits_for_quiet)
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
        !self.starts_are_failing()
            && !self.containers.iter().any(changed_recently)
            && self.matcher.is_steady(self.now)
            && self.consumer_list_interval().is_none()
    }

    /// Whether the operator has stopped the pool's Compose service, or taken it down.
    pub fn service_is_stopped(&self) -> bool {
        self.stop_detector.is_stopped()
    }

    /// When each worker started consuming, by container id.
    pub fn consuming_since(&self) -> HashMap<String, Instant> {
        self.containers
            .iter()
            .filter_map(|container| {
                Some((container.id.clone(), container.worker.as_ref()?.consuming_since?))
            })
            .collect()
    }

    pub fn observed_workers(&self) -> ObservedWorkers {
        let workers = self.containers.iter().filter_map(|container| {
            let state = self.worker_state(container)?;
            Some(Worker { name: container.name.clone(), state, weight: container.weight })
        });
        let mut warnings = Vec::from_iter(self.backoff.warning(&self.containers));
        warnings.extend(self.stop_warnings());
        warnings.extend(self.scale_out_warning.clone());
        ObservedWorkers {
            workers: workers.collect(),
            stopped: self.service_is_stopped(),
            warnings,
            consumers_per_worker: self.matcher.consumers_per_worker(),
            start_is_stuck: any_start_is_stuck(self.workers()),
            retired: self.retired,
            unclean_exits: self.exits.recent(),
            signal_response: self.stop_behavior.response(),
            ..ObservedWorkers::default()
        }
    }

    fn stop_warnings(&self) -> impl Iterator<Item = WorkerWarning> {
        let ignoring = self.containers.iter().find(|it| it.is_in(Lifecycle::IgnoringSignal));
        let ignores = ignoring.map(|it| WorkerWarning::IgnoresSignal { worker: it.name.clone() });
        let has_no_handler = |it: &TrackedContainer| {
            it.has_consumed() && it.signal_route() == Some(&SignalRoute::Fatal)
        };
        let dies = match self.stop_behavior.response() {
            SignalResponse::Dies { code } => Some(WorkerWarning::DiesOnSignal { code }),
            _ => {
                self.containers.iter().any(has_no_handler).then_some(WorkerWarning::NoSignalHandler)
            }
        };
        [ignores, dies, self.exits.warning(), self.last_blocked_stop.clone()].into_iter().flatten()
    }

    /// `None` for a container that is not up, or whose start is expected to fail.
    fn worker_state(&self, container: &TrackedContainer) -> Option<WorkerState> {
        match container.phase {
            ContainerPhase::Running if container.is_stopped_by_operator() => {
                Some(WorkerState::Draining)
            }
            ContainerPhase::Running => {
                container.running_worker().map(TrackedWorker::reported_state)
            }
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
            ContainerPhase::Restarting(_)
                if !self.starts_are_failing() && container.counts_towards_desired() =>
            {
                Some(WorkerState::Starting)
            }
            _ => None,
        }
    }

    /// The total weight of the containers that `filter` accepts.
    pub(super) fn weight_of(&self, filter: impl Fn(&TrackedContainer) -> bool) -> u32 {
        self.containers.iter().filter(|it| filter(it)).map(|container| container.weight).sum()
    }

    pub(super) fn workers(&self) -> impl Iterator<Item = &TrackedWorker> + Clone {
        self.containers.iter().filter_map(TrackedContainer::running_worker)
    }
}
