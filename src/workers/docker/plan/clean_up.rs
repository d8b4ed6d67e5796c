//! What to do with containers that are not running.

use std::time::Duration;

use super::{
    container::{ContainerPhase, ContainerRole, StoppedBy},
    planner::{ContainerAction, Planner},
    tracked::TrackedContainer,
};

/// Compose removes the containers that it has stopped, and fails if they are already gone. It gets
/// this long to do so.
const COMPOSE_REMOVAL_TIME: Duration = Duration::from_secs(3);

impl Planner {
    /// Removes or marks the containers that are not up. The last one that failed is kept for its
    /// logs, and so are those that `starts`, the result of `grow`, starts again.
    pub fn clean_up(&self, starts: &[ContainerAction]) -> Vec<ContainerAction> {
        if self.stop_detector.compose_command_may_be_running(self.now) {
            return Vec::new();
        }
        let delay =
            if self.settings.is_compose_service { COMPOSE_REMOVAL_TIME } else { Duration::ZERO };
        self.containers
            .iter()
            .filter(|container| {
                !container.counts_towards_max() && container.time_in_state(self.now) >= delay
            })
            .filter(|container| !self.backoff.is_kept_for_logs(container))
            .filter(|container| {
                !starts.contains(&ContainerAction::StartExisting(container.id.clone()))
            })
            .filter_map(|container| self.clean_up_action(container))
            .collect()
    }

    fn clean_up_action(&self, container: &TrackedContainer) -> Option<ContainerAction> {
        let stopped_by_queuepace = container.stopped_by == Some(StoppedBy::Queuepace);
        let id = container.id.clone();
        if self.service_is_stopped() {
            // The containers that the operator stopped are kept for `docker compose start`.
            if stopped_by_queuepace && !container.is_original() {
                return Some(ContainerAction::Remove(id));
            }
            None
        } else if container.role == ContainerRole::Disposable {
            Some(ContainerAction::Remove(id))
        } else if stopped_by_queuepace || container.phase == ContainerPhase::Created {
            None
        } else {
            Some(ContainerAction::MarkStopped(id))
        }
    }
}
