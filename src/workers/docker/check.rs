//! Whether a pool's workers could be started, without starting one.

use anyhow::{Result, bail, ensure};

use super::{Docker, compose, names::Selector};
use crate::{
    config::{Container, Pool, Target},
    model::WorkerWarning,
};

impl Docker {
    /// Fails with what would keep the workers from starting, or returns what is worth knowing.
    pub async fn check(&self, project: &str, pool: &Pool) -> Result<Vec<String>> {
        match &pool.target {
            Target::Image(settings) => self.check_image(settings).await,
            Target::Compose { service } => self.check_service(project, pool, service).await,
        }
    }

    async fn check_service(
        &self,
        project: &str,
        pool: &Pool,
        service: &str,
    ) -> Result<Vec<String>> {
        let containers = self.survey(&Selector::of(project, pool).labels()).await?;
        let Some(template) = compose::template(&containers).map(|index| &containers[index]) else {
            let (project, service) = (project.into(), service.into());
            bail!("{}", WorkerWarning::NoService { project, service });
        };
        let details = self.api.inspect(&template.id).await?;
        let mut notes = Vec::new();
        if details.and_then(|details| details.config?.stop_timeout).is_none() {
            notes.push(format!(
                "in a redeploy Compose kills a worker of `{service}` 10 s after its stop signal: \
                 if a job can take longer, set stop_grace_period on the service"
            ));
        }
        if template.behind_shell {
            notes.push(format!(
                "`{service}` runs under a shell, which may keep the stop signal from the worker: \
                 use `exec`, or write the command as a list"
            ));
        }
        Ok(notes)
    }

    async fn check_image(&self, settings: &Container) -> Result<Vec<String>> {
        for network in settings.networks.iter().filter(|name| !name.starts_with("container:")) {
            ensure!(
                network == "default" || self.api.has_network(network).await?,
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
