//! A container together with what earlier observations showed of its current run.

use std::{ops::Deref, time::Duration};

use tokio::time::Instant;

use super::container::{Container, ContainerPhase, ContainerRole, StoppedBy};
use crate::workers::{
    docker::signal_route::SignalRoute,
    lifecycle::{Lifecycle, TrackedWorker},
};

/// Docker restarts a container after 100 ms, and doubles that delay after each short run. A worker
/// that waits longer than this is replaced.
const MAX_RESTART_DELAY: Duration = Duration::from_secs(1);
/// How often the processes of a worker are listed while it has no handler for its stop signal.
const PROBE_INTERVAL: Duration = Duration::from_secs(3);

#[derive(Clone, Debug)]
pub struct TrackedContainer {
    container: Container,
    observed_at: Instant,
    /// When the container was first seen in its state: its phase, who stopped it, and whether its
    /// stop signal is confirmed.
    pub state_since: Instant,
    /// New workers would be created from another version.
    pub outdated: bool,
    /// The container was started again after the operator had stopped it.
    pub restarted_by_operator: bool,
    /// The process of the current or last run. `None` until that has been seen running.
    pub worker: Option<TrackedWorker>,
    /// The worker was consuming when its probation had passed, so it did not crash at start-up.
    pub passed_probation: bool,
    probe: Option<Probe>,
}

/// The result of listing a container's processes.
#[derive(Clone, Debug)]
struct Probe {
    route: SignalRoute,
    at: Instant,
}

impl Deref for TrackedContainer {
    type Target = Container;

    fn deref(&self) -> &Container {
        &self.container
    }
}

impl TrackedContainer {
    /// `previous` is the same container in the last observation. What is known of it carries over
    /// unless a new run has begun. `is_adopted` if it may have been running for a long time.
    pub fn new(
        now: Instant,
        container: Container,
        outdated: bool,
        previous: Option<&Self>,
        is_adopted: bool,
    ) -> Self {
        let mut tracked = match previous {
            Some(previous) if previous.run_continues_in(&container) => Self {
                state_since: if previous.has_same_state(&container) {
                    previous.state_since
                } else {
                    now
                },
                container,
                observed_at: now,
                outdated,
                ..previous.clone()
            },
            _ => Self {
                container,
                observed_at: now,
                state_since: now,
                outdated,
                restarted_by_operator: previous.is_some_and(Self::is_stopped_by_operator),
                worker: None,
                passed_probation: false,
                probe: None,
            },
        };
        if tracked.phase == ContainerPhase::Running {
            // A worker whose stop mark was removed again has been running all along.
            let was_running = previous.is_some_and(|it| it.phase == ContainerPhase::Running);
            let new_worker =
                if is_adopted || was_running { TrackedWorker::adopted } else { TrackedWorker::new };
            let worker = tracked.worker.get_or_insert_with(|| new_worker(now));
            worker.addresses.clone_from(&tracked.container.addresses);
            if tracked.container.stopped_by.is_some() {
                worker.record_signal(now);
            }
        }
        tracked
    }

    fn has_same_state(&self, later: &Container) -> bool {
        self.phase == later.phase
            && self.stopped_by == later.stopped_by
            && self.signal_unconfirmed == later.signal_unconfirmed
    }

    pub fn has_restarted_in(&self, later: &Container) -> bool {
        self.started_at.zip(later.started_at).is_some_and(|(before, after)| before != after)
    }

    fn run_continues_in(&self, later: &Container) -> bool {
        // A stop cannot be undone, so a container that is no longer stopped was started again.
        let started_again = self.stopped_by.is_some() && later.stopped_by.is_none();
        !self.has_restarted_in(later)
            && (self.has_same_state(later)
                || (self.phase == ContainerPhase::Running && !started_again))
    }

    pub fn time_in_state(&self, now: Instant) -> Duration {
        now.saturating_duration_since(self.state_since)
    }

    /// The worker, while its process is up.
    pub fn running_worker(&self) -> Option<&TrackedWorker> {
        self.worker.as_ref().filter(|_| self.phase == ContainerPhase::Running)
    }

    pub fn running_worker_mut(&mut self) -> Option<&mut TrackedWorker> {
        self.worker.as_mut().filter(|_| self.container.phase == ContainerPhase::Running)
    }

    pub fn is_in(&self, state: Lifecycle) -> bool {
        self.running_worker().is_some_and(|worker| worker.state() == state)
    }

    pub fn has_consumed(&self) -> bool {
        self.worker.as_ref().is_some_and(TrackedWorker::has_consumed)
    }

    /// See [`TrackedWorker::may_have_begun_job_within`].
    pub fn may_have_begun_job_within(&self, period: Duration) -> bool {
        let now = self.observed_at;
        self.worker.as_ref().is_some_and(|worker| worker.may_have_begun_job_within(period, now))
    }

    /// Whether the container is running or about to run.
    pub fn counts_towards_max(&self) -> bool {
        !matches!(self.phase, ContainerPhase::Created | ContainerPhase::Exited(_))
    }

    /// Whether the container is queued, starting, running or restarting, and nobody has stopped it.
    pub fn is_starting_or_running(&self) -> bool {
        self.counts_towards_max() && self.stopped_by.is_none()
    }

    /// Whether the worker takes messages, or is expected to soon.
    pub fn counts_towards_desired(&self) -> bool {
        match self.running_worker() {
            // A worker that the operator has stopped is about to be killed if it does not exit.
            Some(worker) => worker.is_capacity() && !self.is_stopped_by_operator(),
            None => self.is_starting_or_running() && !self.waits_for_restart(),
        }
    }

    /// Whether Docker's restart policy keeps the container down for longer than a start takes.
    pub fn waits_for_restart(&self) -> bool {
        matches!(self.phase, ContainerPhase::Restarting(_))
            && self.time_in_state(self.observed_at) >= MAX_RESTART_DELAY
    }

    /// Whether queuepace has stopped the worker, and it is still running.
    pub fn is_draining(&self) -> bool {
        self.phase == ContainerPhase::Running && self.stopped_by == Some(StoppedBy::Queuepace)
    }

    /// Whether the worker is still running at least `duration` after its confirmed stop signal.
    pub fn has_drained_for(&self, duration: Duration) -> bool {
        self.is_draining()
            && !self.signal_unconfirmed
            && self.time_in_state(self.observed_at) >= duration
    }

    /// Whether the worker has the current version, and may still turn out to fail at start-up.
    pub fn is_on_probation(&self) -> bool {
        self.is_starting_or_running()
            && !self.outdated
            && !self.passed_probation
            && !self.is_in(Lifecycle::StartTimedOut)
    }

    pub fn is_original(&self) -> bool {
        matches!(self.role, ContainerRole::Original { .. })
    }

    pub fn is_stopped_by_operator(&self) -> bool {
        self.stopped_by == Some(StoppedBy::Operator)
    }

    pub fn set_signal_route(&mut self, route: SignalRoute) {
        self.probe = Some(Probe { route, at: self.observed_at });
    }

    /// The route that the last probe found.
    pub fn signal_route(&self) -> Option<&SignalRoute> {
        self.probe.as_ref().map(|probe| &probe.route)
    }

    pub fn was_just_probed(&self) -> bool {
        self.probe.as_ref().is_some_and(|probe| probe.at == self.observed_at)
    }

    /// A program installs its signal handlers before it consumes, so a probe after that is final.
    pub fn needs_probe(&self) -> bool {
        let Some(probe) = &self.probe else { return true };
        match self.worker.as_ref().and_then(|worker| worker.consuming_since) {
            Some(since) if probe.at < since => true,
            Some(_) if probe.route.reaches_handler() => false,
            _ => self.observed_at - probe.at >= PROBE_INTERVAL,
        }
    }
}
