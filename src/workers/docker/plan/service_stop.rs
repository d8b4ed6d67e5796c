//! Detects that the operator has stopped a Compose service, so that the stop is not undone.

use std::time::Duration;

use tokio::time::Instant;

use super::{container::ContainerPhase, tracked::TrackedContainer};

/// One Compose command stops or starts all of a service's containers within this time. A copy that
/// is younger than this may have been started too late for the command to see it.
const COMPOSE_COMMAND_TIME: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct ServiceStopDetector {
    stopped: bool,
    command_runs_until: Option<Instant>,
    /// Since when the service has had detached copies, but no container of Compose.
    only_detached_since: Option<Instant>,
}

impl ServiceStopDetector {
    pub fn observe(&mut self, now: Instant, containers: &[TrackedContainer]) {
        let service_started = containers.iter().any(shows_service_started);
        let any_stopped = containers.iter().any(TrackedContainer::is_stopped_by_operator);
        let any_just_stopped = containers
            .iter()
            .any(|container| container.is_stopped_by_operator() && container.state_since == now);
        if (self.stopped && service_started) || any_just_stopped {
            self.command_runs_until = Some(now + COMPOSE_COMMAND_TIME);
        }

        // `docker compose down` removes the service's containers, and may overlook detached copies.
        let only_detached = containers.iter().any(|container| container.detached_at.is_some())
            && !containers.iter().any(TrackedContainer::is_original);
        self.only_detached_since = only_detached.then(|| self.only_detached_since.unwrap_or(now));
        let taken_down =
            self.only_detached_since.is_some_and(|since| now - since >= COMPOSE_COMMAND_TIME);

        self.stopped = if taken_down {
            true
        } else if service_started {
            false
        } else if self.stopped {
            any_stopped || !containers.iter().any(TrackedContainer::is_original)
        } else {
            // A stop of the whole service would have included every container of this age.
            let any_left_running = containers.iter().any(|container| {
                container.is_starting_or_running()
                    && !container.from_previous_target
                    && container.time_in_state(now) >= COMPOSE_COMMAND_TIME
            });
            containers.is_empty() || (any_stopped && !any_left_running)
        };
    }

    /// Whether the service is stopped or taken down.
    pub fn is_stopped(&self) -> bool {
        self.stopped
    }

    /// Whether the operator has just stopped or started a container, and the same command may be
    /// about to stop or start the others.
    pub fn compose_command_may_be_running(&self, now: Instant) -> bool {
        self.command_runs_until.is_some_and(|until| now < until)
    }
}

fn shows_service_started(container: &TrackedContainer) -> bool {
    if container.phase == ContainerPhase::Created {
        return container.is_original();
    }
    container.is_starting_or_running()
        && (container.is_original() || container.restarted_by_operator)
}
