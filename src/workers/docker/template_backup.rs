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
    given_files::GivenFiles,
    image::repair_stale_image_id,
    names::{self, ContainerSelector, StopMark},
    plan::Container,
    spec::ContainerSpec,
    template::{is_held_back, is_original, is_released},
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
        files: Option<GivenFiles>,
    ) -> Result<()> {
        let original = containers.iter().rfind(|it| is_original(it) && is_released(it));
        let any_detached = containers.iter().any(|container| container.detached_at.is_some());
        match original {
            Some(_) if service_is_stopped => self.saved = None,
            Some(original) => self.save(&docker.client, original).await?,
            // Compose has ended the saved version, unless that still runs in detached copies.
            None if containers.iter().any(is_held_back) => {
                self.saved.take_if(|_| !any_detached);
            }
            None => {
                if docker.events.was_just_force_removed(selector)
                    && let Some(saved) = self.saved.take()
                {
                    saved.restore(&docker.client, files).await?;
                }
            }
        }
        Ok(())
    }

    async fn save(&mut self, client: &DockerClient, original: &Container) -> Result<()> {
        let is_saved = self.saved.as_ref().is_some_and(|saved| saved.container.id == original.id);
        if !is_saved && let Some(details) = client.inspect(&original.id).await? {
            self.saved = Some(SavedTemplate { container: original.clone(), details });
        }
        Ok(())
    }
}

impl SavedTemplate {
    async fn restore(mut self, client: &DockerClient, files: Option<GivenFiles>) -> Result<()> {
        repair_stale_image_id(client, &mut self.details).await?;
        let spec = ContainerSpec { files, ..compose::replacement_spec(self.details)? };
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
