//! Keeps a copy of a Compose service's container in memory.
//!
//! At zero workers the service has only a stopped container, which `docker container prune`
//! deletes. Without it there would be nothing to copy new workers from.

use anyhow::Result;
use bollard::models::ContainerInspectResponse;
use tracing::info;

use super::{
    client::DockerClient,
    compose,
    connection::Docker,
    drain,
    image::repair_stale_image_id,
    names::{self, ContainerSelector, StopMark},
    plan::{Container, ContainerPhase, ContainerRole},
};

#[derive(Default)]
pub struct TemplateBackup {
    saved: Option<SavedTemplate>,
}

struct SavedTemplate {
    container: Container,
    details: ContainerInspectResponse,
}

impl TemplateBackup {
    /// Saves the container that Compose created, or restores it if it was removed by force.
    pub async fn update(
        &mut self,
        docker: &Docker,
        selector: &ContainerSelector,
        containers: &[Container],
        service_is_stopped: bool,
    ) -> Result<()> {
        let original = compose::template(containers)
            .filter(|template| matches!(template.role, ContainerRole::Original { .. }));
        match original {
            Some(_) if service_is_stopped => self.saved = None,
            Some(original) => self.save(&docker.client, original).await?,
            None => {
                if docker.events.was_just_force_removed(selector)
                    && let Some(saved) = self.saved.take()
                {
                    saved.restore(&docker.client).await?;
                }
            }
        }
        Ok(())
    }

    async fn save(&mut self, client: &DockerClient, original: &Container) -> Result<()> {
        // Compose may still be connecting a container that has not started to its networks, so
        // such a container is saved again.
        let is_saved = self.saved.as_ref().is_some_and(|saved| {
            saved.container.id == original.id && saved.container.phase != ContainerPhase::Created
        });
        if !is_saved && let Some(details) = client.inspect(&original.id).await? {
            self.saved = Some(SavedTemplate { container: original.clone(), details });
        }
        Ok(())
    }
}

impl SavedTemplate {
    async fn restore(mut self, client: &DockerClient) -> Result<()> {
        repair_stale_image_id(client, &mut self.details).await?;
        let spec = compose::replacement_spec(self.details)?;
        for attachment in &spec.networks {
            // A missing network means that `docker compose down` ran before the prune.
            if !client.has_network(&attachment.network).await? {
                return Ok(());
            }
        }
        let name = names::without_stop_mark(&self.container.name);
        info!("making {name} again, which was removed but not by Compose");
        let id = spec.create(client, name).await?;
        drain::mark(client, &Container { id, ..self.container }, StopMark::Confirmed).await?;
        Ok(())
    }
}
