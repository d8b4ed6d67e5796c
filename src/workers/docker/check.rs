//! Whether a pool's workers could be started, without starting one.

use anyhow::{Result, bail, ensure};

use super::{Docker, api::find, compose, names::Selector};
use crate::{
    config::{Container, Pool, Target},
    model::WorkerWarning,
};

impl Docker {
    /// Fails with what would keep the workers from starting, or returns what is worth knowing.
    pub async fn check(&self, project: &str, pool: &Pool) -> Result<Vec<String>> {
        match &pool.target {
            Target::Image(settings) => self.check_image(settings).await,
            Target::Compose { service } => {
                let containers = self.survey(&Selector::of(project, pool).labels()).await?;
                let Some(template) = compose::template(&containers) else {
                    let (project, service) = (project.into(), service.clone());
                    bail!("{}", WorkerWarning::NoService { project, service });
                };
                let note = "the service's command runs under a shell, which may keep the stop \
                            signal from the worker: write the command as a list, or use `exec`";
                Ok(containers[template].behind_shell.then(|| note.into()).into_iter().collect())
            }
        }
    }

    async fn check_image(&self, settings: &Container) -> Result<Vec<String>> {
        for network in settings.networks.iter().filter(|name| !name.starts_with("container:")) {
            ensure!(
                network == "default"
                    || find(self.api.client.inspect_network(network, None)).await?.is_some(),
                "there is no network `{network}`: create it, or choose one from `docker network ls`"
            );
        }
        let image = &settings.image;
        if self.api.image_id(image).await?.is_some() {
            return Ok(Vec::new());
        }
        self.api.can_pull(image).await?;
        Ok(vec![format!("the image `{image}` is not on this host yet, and will be pulled")])
    }
}
