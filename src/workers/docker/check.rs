//! Whether a pool's workers could be started, without starting one.

use anyhow::{Result, bail, ensure};

use super::{Docker, compose, names::Selector};
use crate::{
    config::{ImageSettings, PoolSettings, Target},
    model::{Span, WorkerWarning},
};

impl Docker {
    /// Fails with what would keep the workers from starting, or returns what is worth knowing.
    pub async fn check(&self, project: &str, pool: &PoolSettings) -> Result<Vec<String>> {
        match &pool.target {
            Target::Image(settings) => self.check_image(settings).await,
            Target::Compose { service } => self.check_service(project, pool, service).await,
            _ => bail!("its workers are on a cluster"),
        }
    }

    async fn check_service(
        &self,
        project: &str,
        pool: &PoolSettings,
        service: &str,
    ) -> Result<Vec<String>> {
        let containers = self.survey(&Selector::of(project, pool)).await?;
        let Some(template) = compose::template(&containers).map(|index| &containers[index]) else {
            let (project, service) = (project.into(), service.into());
            bail!("{}", WorkerWarning::NoService { project, service });
        };
        let details = self.api.inspect(&template.id).await?;
        let config = details.and_then(|details| details.config).unwrap_or_default();
        let mut notes =
            Vec::from_iter(scheduler(config.entrypoint.iter().chain(&config.cmd).flatten()));
        // No job is known yet, but the SLA says how long one may take.
        let limits = pool.policy.profiles().filter_map(|profile| Some(profile.sla?.limit()));
        match (config.stop_timeout, limits.reduce(f64::max)) {
            (None, _) => notes.push(format!(
                "in a redeploy Compose kills a worker of `{service}` 10 s after its stop signal: \
                 if a job can take longer, set stop_grace_period on the service"
            )),
            (Some(grace @ 0..), Some(limit)) if (grace as f64) < limit => notes.push(format!(
                "in a redeploy Compose kills a worker of `{service}` {} after its stop signal, and \
                 the SLA allows a job {}: raise stop_grace_period above the longest job",
                Span(grace as f64),
                Span(limit),
            )),
            _ => {}
        }
        if template.behind_shell {
            notes.push(format!(
                "`{service}` runs under a shell, which may keep the stop signal from the worker: \
                 use `exec`, or write the command as a list"
            ));
        }
        Ok(notes)
    }

    async fn check_image(&self, settings: &ImageSettings) -> Result<Vec<String>> {
        for network in settings.networks.iter().filter(|name| !name.starts_with("container:")) {
            ensure!(
                network == "default" || self.api.has_network(network).await?,
                "there is no network `{network}`: create it, or choose one from `docker network ls`"
            );
        }
        let image = &settings.image;
        let details = self.api.image(image).await?;
        let mut notes = Vec::new();
        if details.is_none() {
            self.api.can_pull(image).await?;
            notes.push(format!("the image `{image}` is not on this host yet, and will be pulled"));
        }
        let config = details.and_then(|details| details.config).unwrap_or_default();
        let given = Some(&settings.command).filter(|command| !command.is_empty());
        let command = config.entrypoint.iter().chain(given.or(config.cmd.as_ref()));
        notes.extend(scheduler(command.flatten()));
        Ok(notes)
    }
}

fn scheduler<'a>(command: impl Iterator<Item = &'a String>) -> Option<String> {
    // A shell's script is one argument.
    let words = command.flat_map(|argument| argument.split([' ', '\n', ';', '&']));
    let mut options = words.skip_while(|word| !word.ends_with("celery"));
    options.any(|word| matches!(word, "-B" | "-EB" | "-BE" | "--beat" | "beat")).then(|| {
        "the worker runs Celery's scheduler (beat), so each copy would send every periodic task, \
         and at zero workers none would: run `celery beat` as a service of its own"
            .into()
    })
}
