//! Checks whether a pool's workers could be started, without starting one.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use bollard::models::ContainerInspectResponse;

use super::{
    compose_file::ComposeFiles,
    connection::Docker,
    deploy::{deploy_notice, ensure_own_service},
    given_files::{cannot_copy, may_lack_file, read_archive},
    names::ContainerSelector,
    template::{TemplateChooser, is_held_back},
};
use crate::{
    config::{ImageSettings, PoolSettings, Target},
    model::{Span, WorkerWarning},
};

/// The arguments with which `celery` runs its scheduler.
const CELERY_BEAT_ARGUMENTS: [&str; 5] = ["-B", "-EB", "-BE", "--beat", "beat"];
/// The last three are Podman's.
const NETWORK_MODES: [&str; 7] =
    ["default", "bridge", "host", "none", "private", "pasta", "slirp4netns"];

/// Fails if the workers could not start. Otherwise returns notes on settings that may cause harm.
pub async fn check_pool(docker: &Docker, pool: &PoolSettings) -> Result<Vec<String>> {
    match &pool.target {
        Target::Image(settings) => check_image(docker, settings).await,
        Target::Compose { service } => check_service(docker, pool, service).await,
        _ => bail!("its workers are on a cluster"),
    }
}

async fn check_service(docker: &Docker, pool: &PoolSettings, service: &str) -> Result<Vec<String>> {
    let project = docker.ownership.owner.stack();
    let selector = ContainerSelector::service(project, service);
    ensure_own_service(docker, &selector).await?;
    let containers = docker.observer.observe(&selector).await?;
    let template = TemplateChooser::default().choose(&docker.client, &containers).await?;
    let held_back = containers.iter().rposition(is_held_back);
    let Some(index) = template.or(held_back) else {
        bail!("{}", WorkerWarning::NoService { project: project.into(), service: service.into() });
    };
    let details = docker.client.inspect(&containers[index].id).await?.unwrap_or_default();
    let config = details.config.clone().unwrap_or_default();
    let compose_files = ComposeFiles::of_container(&config.labels.unwrap_or_default());

    let mut notes = Vec::new();
    notes.extend(deploy_notice(service, &containers, template.map(|index| &containers[index])));
    notes.extend(celery_beat_note(config.entrypoint.iter().chain(&config.cmd).flatten()));
    notes.extend(grace_period_note(pool, service, config.stop_timeout));
    notes.extend(compose_files.hooks(service).into_iter().map(|hook| {
        format!(
            "Compose runs the `{hook}` hook of `{service}`, and queuepace does not when it starts \
             or stops a worker: move the hook's command into the entrypoint"
        )
    }));
    if template.is_some() {
        notes.extend(given_file_notes(docker, &details, compose_files.given_paths(service)).await);
    }
    Ok(notes)
}

/// Names the secrets and configs that copies would lack. `declared` are those of the Compose file.
async fn given_file_notes(
    docker: &Docker,
    template: &ContainerInspectResponse,
    declared: BTreeSet<String>,
) -> Vec<String> {
    let archive = match read_archive(&docker.client, template).await {
        Ok(archive) => archive,
        Err(error) => return vec![cannot_copy(&format!("{error:#}"))],
    };
    let missing = declared.into_iter().filter(|path| !archive.paths.contains(path));
    let note = |path| {
        format!(
            "copies lack {path}, because it is empty or on a volume, or the worker has changed it: \
             give it as a `file` in the Compose file"
        )
    };
    archive.problem.as_deref().map(may_lack_file).into_iter().chain(missing.map(note)).collect()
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
    for network in settings.networks.iter().filter(|name| !is_network_mode(name)) {
        ensure!(
            docker.client.has_network(network).await?,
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

/// Whether a name selects a mode of networking, such as `host` or `container:NAME`. Docker lists
/// some of these as networks, and Podman lists none.
fn is_network_mode(name: &str) -> bool {
    NETWORK_MODES.contains(&name) || name.contains(':')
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

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use axum::{Json, Router, routing::get};
    use serde_json::json;

    use super::*;
    use crate::workers::{
        Owner,
        docker::{http::HttpApi, tests::parse_settings},
    };

    /// The mock answers as Podman does, which has no network named `host` or `none`.
    #[tokio::test]
    async fn a_network_mode_needs_no_network_of_its_name() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = format!("http://{}", listener.local_addr().unwrap());
        let image = get(async || Json(json!({ "Id": "sha256:1" })));
        let engine = Router::new().route("/{version}/images/worker/json", image);
        tokio::spawn(axum::serve(listener, engine).into_future());
        let client = bollard::Docker::connect_with_http(&address, 5, bollard::API_DEFAULT_VERSION);
        let docker =
            Docker::with_api(Arc::new(HttpApi::new(client.unwrap())), Owner::named("shop"));

        for (network, passes) in [("host", true), ("none", true), ("shop_default", false)] {
            let settings = parse_settings(format!(
                "broker.url = 'amqp://broker'
                pools.orders = {{ sla = '5s', docker = {{ image = 'worker', network = '{network}' }} }}"
            ));
            let outcome = check_pool(&docker, &settings.pools[0]).await;
            assert_eq!(outcome.is_ok(), passes, "{network}: {outcome:?}");
        }
    }
}
