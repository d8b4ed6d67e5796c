//! Checks whether a pool's workers could be started, without starting one.

use anyhow::{Result, bail, ensure};

use super::{compose, connection::Docker, names::ContainerSelector};
use crate::{
    config::{ImageSettings, PoolSettings, Target},
    model::{Span, WorkerWarning},
};

/// The arguments with which `celery` runs its scheduler.
const CELERY_BEAT_ARGUMENTS: [&str; 5] = ["-B", "-EB", "-BE", "--beat", "beat"];

/// Fails if the workers could not start. Otherwise returns notes on settings that may cause harm.
pub async fn check_pool(
    docker: &Docker,
    project: &str,
    pool: &PoolSettings,
) -> Result<Vec<String>> {
    match &pool.target {
        Target::Image(settings) => check_image(docker, settings).await,
        Target::Compose { service } => check_service(docker, project, pool, service).await,
        _ => bail!("its workers are on a cluster"),
    }
}

async fn check_service(
    docker: &Docker,
    project: &str,
    pool: &PoolSettings,
    service: &str,
) -> Result<Vec<String>> {
    let containers = docker.observer.observe(&ContainerSelector::service(project, service)).await?;
    let Some(template) = compose::template(&containers) else {
        bail!("{}", WorkerWarning::NoService { project: project.into(), service: service.into() });
    };
    let details = docker.client.inspect(&template.id).await?;
    let config = details.and_then(|details| details.config).unwrap_or_default();

    let mut notes = Vec::new();
    notes.extend(celery_beat_note(config.entrypoint.iter().chain(&config.cmd).flatten()));
    notes.extend(grace_period_note(pool, service, config.stop_timeout));
    if template.behind_shell {
        notes.push(format!(
            "`{service}` runs under a shell, which may keep the stop signal from the worker: \
             use `exec`, or write the command as a list"
        ));
    }
    Ok(notes)
}

/// `stop_timeout` is the service's `stop_grace_period` in seconds. A negative value is unlimited.
fn grace_period_note(
    pool: &PoolSettings,
    service: &str,
    stop_timeout: Option<i64>,
) -> Option<String> {
    let Some(stop_timeout) = stop_timeout else {
        return Some(format!(
            "in a redeploy Compose kills a worker of `{service}` 10 s after its stop signal: \
             if a job can take longer, set stop_grace_period on the service"
        ));
    };
    let grace = stop_timeout as f64;
    // No job has been measured yet, but the SLA limits how long one may take.
    let longest_job = pool.policy.sla_limits().reduce(f64::max)?;
    if stop_timeout < 0 || grace >= longest_job {
        return None;
    }
    Some(format!(
        "in a redeploy Compose kills a worker of `{service}` {} after its stop signal, and \
         the SLA allows a job {}: raise stop_grace_period above the longest job",
        Span(grace),
        Span(longest_job),
    ))
}

async fn check_image(docker: &Docker, settings: &ImageSettings) -> Result<Vec<String>> {
    for network in settings.networks.iter().filter(|name| !name.starts_with("container:")) {
        ensure!(
            network == "default" || docker.client.has_network(network).await?,
            "there is no network `{network}`: create it, or choose one from `docker network ls`"
        );
    }
    let image = &settings.image;
    let details = docker.client.image(image).await?;
    let mut notes = Vec::new();
    if details.is_none() {
        docker.client.check_pull(image).await?;
        notes.push(format!("the image `{image}` is not on this host yet, and will be pulled"));
    }
    let config = details.and_then(|details| details.config).unwrap_or_default();
    let command =
        if settings.command.is_empty() { config.cmd.as_ref() } else { Some(&settings.command) };
    notes.extend(celery_beat_note(config.entrypoint.iter().chain(command).flatten()));
    Ok(notes)
}

fn celery_beat_note<'a>(command: impl Iterator<Item = &'a String>) -> Option<String> {
    // A shell script is a single argument, so the arguments are split further.
    let words = command.flat_map(|argument| argument.split([' ', '\n', ';', '&']));
    let mut celery_arguments = words.skip_while(|word| !word.ends_with("celery"));
    if !celery_arguments.any(|word| CELERY_BEAT_ARGUMENTS.contains(&word)) {
        return None;
    }
    Some(
        "the worker runs Celery's scheduler (beat), so each copy would send every periodic task, \
         and at zero workers none would: run `celery beat` as a service of its own"
            .into(),
    )
}
