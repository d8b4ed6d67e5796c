//! Chooses the container of a Compose service that new workers are copied from.

use anyhow::Result;

use super::{
    api::EngineTime,
    client::DockerClient,
    names,
    plan::{Container, ContainerPhase, ContainerRole, StoppedBy},
};

pub fn is_original(container: &Container) -> bool {
    matches!(container.role, ContainerRole::Original { .. })
}

/// Whether a container has run, or queuepace has finished creating it and marked it as stopped.
/// Any other container may still lack networks and files, and may never be meant to run.
pub fn is_released(container: &Container) -> bool {
    container.phase != ContainerPhase::Created || names::stop_mark(&container.name).is_some()
}

/// Whether Compose has created a container but not started it, as it does while a migration that
/// the service depends on is running, and for good if that fails.
pub fn is_held_back(container: &Container) -> bool {
    is_original(container) && !is_released(container)
}

#[derive(Default)]
pub struct TemplateChooser {
    /// When the last deploy that is known to be over was prepared. Its detached copies may drain
    /// for long, and must not become the template again.
    finished_deploy: Option<EngineTime>,
}

impl TemplateChooser {
    /// The index of the template among a service's containers, which are in order of creation.
    pub async fn choose(
        &mut self,
        client: &DockerClient,
        containers: &[Container],
    ) -> Result<Option<usize>> {
        let released = containers.iter().filter(|container| is_released(container));
        let prepared_at = released.filter_map(|container| container.detached_at).max();
        if let Some(at) = prepared_at
            && prepared_at != self.finished_deploy
        {
            if !deploy_is_over(client, containers, at).await? {
                let is_of_deploy =
                    |it: &Container| it.detached_at == prepared_at && is_released(it);
                return Ok(containers.iter().rposition(is_of_deploy));
            }
            self.finished_deploy = prepared_at;
        }
        Ok(attached_template(containers))
    }
}

/// The newest container that Compose has released, or else the newest copy.
fn attached_template(containers: &[Container]) -> Option<usize> {
    let is_released_original = |it: &Container| is_original(it) && is_released(it);
    if containers.iter().any(is_held_back) {
        // Compose has stopped the previous version on purpose, so none of it is started again.
        return containers.iter().rposition(|container| {
            is_released_original(container) && container.stopped_by != Some(StoppedBy::Operator)
        });
    }
    let is_attached_copy = |it: &Container| is_released(it) && it.detached_at.is_none();
    let original = containers.iter().rposition(is_released_original);
    original.or_else(|| containers.iter().rposition(is_attached_copy))
}

/// Whether Compose has started one of its containers since `prepared_at`, or has removed them all.
async fn deploy_is_over(
    client: &DockerClient,
    containers: &[Container],
    prepared_at: EngineTime,
) -> Result<bool> {
    let is_later = |time: Option<String>| {
        time.and_then(|time| time.parse::<EngineTime>().ok()).is_some_and(|time| time > prepared_at)
    };
    for original in containers.iter().filter(|it| is_original(it) && is_released(it)) {
        let Some(details) = client.inspect(&original.id).await? else { continue };
        // A start by request resets the count, so the restart policy began this run.
        let was_restarted = details.restart_count.is_some_and(|count| count > 0);
        let started_later = is_later(details.state.and_then(|state| state.started_at));
        if started_later && (!was_restarted || is_later(details.created)) {
            return Ok(true);
        }
    }
    Ok(!containers.iter().any(is_original))
}
