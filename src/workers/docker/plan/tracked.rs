//! A container together with what earlier observations showed of its current run.

use std::{ops::Deref, time::Duration};

use tokio::time::Instant;

use super::container::{Container, ContainerPhase, ContainerRole, StoppedBy};

#[derive(Clone, Debug)]
pub struct TrackedContainer {
    container: Container,
    /// When the container was first seen in its state: its phase, who stopped it, and whether its
    /// stop signal is confirmed.
    pub state_since: Instant,
    /// New workers would be created from another version.
    pub outdated: bool,
    /// When the worker was first counted as consuming.
    pub consuming_since: Option<Instant>,
    /// The worker was consuming when its probation had passed, so it did not crash at start-up.
    pub passed_probation: bool,
    /// The container was started again after the operator had stopped it.
    pub restarted_by_operator: bool,
    /// The worker did not act on its stop signal.
    pub ignores_stop_signal: bool,
    /// The broker still listed the worker as a consumer long after its stop signal.
    pub subscribed_after_signal: bool,
}

impl Deref for TrackedContainer {
    type Target = Container;

    fn deref(&self) -> &Container {
        &self.container
    }
}

impl TrackedContainer {
    /// `previous` is the same container in the last observation. What is known of it carries over
    /// unless a new run has begun.
    pub fn new(
        now: Instant,
        container: Container,
        outdated: bool,
        previous: Option<&Self>,
    ) -> Self {
        match previous {
            Some(previous) if previous.has_same_state(&container) => {
                Self { container, outdated, ..*previous }
            }
            Some(previous) if previous.run_continues_in(&container) => {
                Self { container, outdated, state_since: now, ..*previous }
            }
            _ => Self {
                container,
                state_since: now,
                outdated,
                consuming_since: None,
                passed_probation: false,
                restarted_by_operator: previous.is_some_and(Self::is_stopped_by_operator),
                ignores_stop_signal: false,
                subscribed_after_signal: false,
            },
        }
    }

    fn has_same_state(&self, later: &Container) -> bool {
        self.phase == later.phase
            && self.stopped_by == later.stopped_by
            && self.signal_unconfirmed == later.signal_unconfirmed
    }

    fn run_continues_in(&self, later: &Container) -> bool {
        // A stop cannot be undone, so a container that is no longer stopped was started again.
        let started_again = self.stopped_by.is_some() && later.stopped_by.is_none();
        self.phase == ContainerPhase::Running && !started_again
    }

    pub fn time_in_state(&self, now: Instant) -> Duration {
        now.saturating_duration_since(self.state_since)
    }

    pub fn has_consumed(&self) -> bool {
        self.consuming_since.is_some()
    }

    /// Whether the container is running or about to run, and so counts towards `max`.
    pub fn counts_towards_max(&self) -> bool {
        !matches!(self.phase, ContainerPhase::Created | ContainerPhase::Exited(_))
    }

    /// Whether the container is up, and nobody has stopped it.
    pub fn is_up_and_not_stopped(&self) -> bool {
        self.counts_towards_max() && self.stopped_by.is_none()
    }

    /// Whether the worker counts towards the desired count: it is active, or it keeps consuming
    /// despite its stop signal.
    pub fn counts_towards_desired(&self) -> bool {
        let keeps_consuming = self.ignores_stop_signal && self.subscribed_after_signal;
        self.is_up_and_not_stopped() || (self.is_draining() && keeps_consuming)
    }

    /// Whether the worker counts towards the desired count, and its process has started.
    pub fn is_running_capacity(&self) -> bool {
        self.counts_towards_desired() && self.phase == ContainerPhase::Running
    }

    /// Whether queuepace has stopped the worker, and it is still running.
    pub fn is_draining(&self) -> bool {
        self.phase == ContainerPhase::Running && self.stopped_by == Some(StoppedBy::Queuepace)
    }

    /// Whether the worker is still running at least `duration` after its confirmed stop signal.
    pub fn has_drained_for(&self, duration: Duration, now: Instant) -> bool {
        self.is_draining() && !self.signal_unconfirmed && self.time_in_state(now) >= duration
    }

    /// Whether the worker has the current version, and may still turn out to fail at start-up.
    pub fn is_on_probation(&self) -> bool {
        self.is_up_and_not_stopped() && !self.outdated && !self.passed_probation
    }

    pub fn is_original(&self) -> bool {
        matches!(self.role, ContainerRole::Original { .. })
    }

    pub fn is_stopped_by_operator(&self) -> bool {
        self.stopped_by == Some(StoppedBy::Operator)
    }
}
