//! A service's container in memory. At zero it is a stopped container, which a prune deletes.

use anyhow::Result;
use bollard::models::ContainerInspectResponse;
use tracing::info;

use super::{
    Docker, compose,
    names::{self, Mark, Selector},
    plan::{Container, Phase, Role},
};

#[derive(Default)]
pub struct Spare(Option<(Container, ContainerInspectResponse)>);

impl Spare {
    /// Remembers Compose's own container, or makes it again if it was swept away.
    pub async fn tend(
        &mut self,
        docker: &Docker,
        selector: &Selector,
        containers: &[Container],
        stopped: bool,
    ) -> Result<()> {
        let template = compose::template(containers).map(|index| &containers[index]);
        match template.filter(|template| matches!(template.role, Role::Original { .. })) {
            Some(_) if stopped => self.0 = None,
            Some(original) => {
                // Compose may still be connecting a new container to its networks.
                let known = |(known, _): &(Container, _)| {
                    known.id == original.id && known.phase != Phase::Created
                };
                if !self.0.as_ref().is_some_and(known) {
                    let details = docker.api.inspect(&original.id).await?;
                    self.0 = details.map(|details| (original.clone(), details)).or(self.0.take());
                }
            }
            None => {
                if let Some((lost, details)) = self.0.take_if(|_| docker.events.swept(selector)) {
                    restore(docker, lost, details).await?;
                }
            }
        }
        Ok(())
    }
}

async fn restore(
    docker: &Docker,
    lost: Container,
    mut was: ContainerInspectResponse,
) -> Result<()> {
    docker.api.find_image_of(&mut was).await?;
    let (recipe, name) = (compose::replica(was)?, names::unmarked(&lost.name));
    for (network, _) in &recipe.networks {
        // `docker compose down` came before the prune.
        if !docker.api.has_network(network).await? {
            return Ok(());
        }
    }
    info!("making {name} again, which was removed but not by Compose");
    let id = recipe.create(&docker.api, name).await?;
    docker.mark(&Container { id, ..lost }, Mark::Drain).await.map(drop)
}
