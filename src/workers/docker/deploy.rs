//! Keeps a Compose service's workers consuming through `docker compose up`.
//!
//! Compose stops all of a service's containers before it starts a new one. It leaves one-off
//! containers alone, so a deploy is prepared with *detached* copies, which are labelled as those.
//! This module creates the first of them. The pool's reconciler takes it for a new version, and
//! replaces the workers with copies of it. When Compose has started its new container, the
//! reconciler replaces them again.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use chrono::SecondsFormat;
use itertools::Itertools;
use tokio::time::{Instant, sleep};

use super::{
    compose,
    connection::Docker,
    drain,
    given_files::TemplateFiles,
    image::repair_stale_image_id,
    names::{self, COMPOSE_ONE_OFF, ContainerSelector, DETACHED_AT, StopMark},
    plan::{Container, ContainerPhase, ContainerRole, StoppedBy},
    spec::ContainerSpec,
    template::{TemplateChooser, is_held_back, is_original},
};
use crate::{
    config::PoolSettings,
    model::{Count, Span},
    workers::ProgressFn,
};

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// How long Compose must see no running worker before the preparation is complete. It gives the
/// reconciler time to notice the detached copy, and to finish any start that it had queued.
const SETTLE_TIME: Duration = Duration::from_millis(1500);
/// A start of the service's own container counts as the end of a deploy. If the reconciler starts
/// it during the preparation, the preparation must begin again.
const MAX_ATTEMPTS: u32 = 5;
/// The time that the reconciler gets for its next step, beyond that of a start or a drain.
const STEP_MARGIN: Duration = Duration::from_secs(30);

/// Tells the operator why a service's workers are not those that the Compose file describes.
pub fn deploy_notice(
    service: &str,
    containers: &[Container],
    template: Option<&Container>,
) -> Option<String> {
    let is_prepared = template.is_some_and(|template| template.detached_at.is_some());
    if !containers.iter().any(is_held_back) {
        return is_prepared.then(|| {
            format!(
                "a deploy of `{service}` is prepared, so Compose does not see its workers: \
                 run `docker compose up -d`"
            )
        });
    }
    let consequence = match template {
        Some(_) => "the workers stay on the previous version",
        None => "no worker is started",
    };
    Some(format!(
        "Compose is holding back the new container of `{service}`, so {consequence}: if this \
         lasts, look for a failed dependency in `docker compose ps --all`, and run \
         `docker compose up -d` again"
    ))
}

/// Tells the operator why a pool does nothing with its service.
pub fn foreign_service_notice(service: &ContainerSelector) -> String {
    format!(
        "leaving the pool's service alone, as it belongs to another setup whose Compose project is \
         also named `{}`: deploy this setup's service under a project name of its own, and give \
         that as `project`. If this setup has moved to another vhost, run `queuepace down` with \
         the earlier settings, and restart queuepace",
        service.project(),
    )
}

/// Fails if the service is another setup's.
pub async fn ensure_own_service(docker: &Docker, service: &ContainerSelector) -> Result<()> {
    let inventory = docker.observer.inventory().await?;
    ensure!(
        !docker.ownership.is_foreign_service(&inventory, service),
        foreign_service_notice(service)
    );
    Ok(())
}

pub struct DeployPreparation<'a> {
    pub docker: &'a Docker,
    pub pool: &'a PoolSettings,
    pub selector: ContainerSelector,
    pub progress: ProgressFn,
}

impl DeployPreparation<'_> {
    /// Waits until Compose can see no running worker of the service, and so would signal none.
    /// Returns false if the service does not run, and so needs no preparation.
    pub async fn run(&self) -> Result<bool> {
        self.docker.events.catch_up().await?;
        ensure_own_service(self.docker, &self.selector).await?;
        for _ in 0..MAX_ATTEMPTS {
            let containers = self.docker.observer.observe(&self.selector).await?;
            let template =
                TemplateChooser::default().choose(&self.docker.client, &containers).await?;
            let Some(template) = template.filter(|_| !is_stopped(&containers)) else {
                return Ok(false);
            };
            ensure!(
                containers.iter().any(is_original),
                "the container that Compose created is gone: run `docker compose up -d` without \
                 preparing it"
            );
            self.create_detached_copy(&containers[template]).await?;
            if self.wait_for_replacement().await? {
                return Ok(true);
            }
        }
        bail!(
            "the service's own container keeps being started: try again when no deploy is running"
        )
    }

    async fn create_detached_copy(&self, template: &Container) -> Result<()> {
        let client = &self.docker.client;
        let details = client.inspect(&template.id).await?;
        let mut details = details.context("the service's container was just removed: try again")?;
        repair_stale_image_id(client, &mut details).await?;
        let mut files = TemplateFiles::default();
        files.follow(client, Some(template));
        let version = match template.detached_at {
            Some(_) => template.version.clone(),
            None => names::digest([DETACHED_AT, &template.version]),
        };
        let owner = &self.docker.ownership.owner.identity;
        let spec = ContainerSpec { files: files.files(), ..compose::copy_spec(details)? };
        let mut spec = spec.for_worker(owner, self.pool, 0, &version);

        let now = client.engine_time().await?.to_rfc3339_opts(SecondsFormat::Nanos, true);
        let name = names::detached_name(&owner.project, &self.pool.name, &now);
        let labels = spec.body.labels.get_or_insert_default();
        labels.insert(COMPOSE_ONE_OFF.into(), "True".into());
        labels.insert(DETACHED_AT.into(), now);
        let id = spec.create(client, &name).await?;
        // The mark tells the reconciler that the container is complete.
        let copy = Container { id, name, ..Container::default() };
        drain::mark(client, &copy, StopMark::Confirmed).await?;
        if let Some(warning) = files.files().and_then(|files| files.warning()) {
            self.report(&warning);
        }
        Ok(())
    }

    /// Returns false if the service's own container was started, which ends the preparation.
    async fn wait_for_replacement(&self) -> Result<bool> {
        let mut chooser = TemplateChooser::default();
        let mut last_states = Vec::new();
        let mut last_change = Instant::now();
        loop {
            // The reconciler is another process, whose changes this one has not recorded.
            self.docker.client.containers_changed.record();
            let containers = self.docker.observer.observe(&self.selector).await?;
            let template = chooser.choose(&self.docker.client, &containers).await?;
            if template.is_none_or(|template| containers[template].detached_at.is_none()) {
                return Ok(false);
            }

            let remaining = containers.iter().filter(|it| is_in_the_way(it)).collect_vec();
            let states = remaining.iter().map(|it| (it.id.clone(), it.stopped_by)).collect_vec();
            if states.len() != last_states.len() && !states.is_empty() {
                let workers = Count(states.len() as u32, "worker");
                self.report(&format!("replacing {workers} that Compose would stop"));
            }
            if states != last_states {
                last_states = states;
                last_change = Instant::now();
            }
            if remaining.is_empty() && last_change.elapsed() >= SETTLE_TIME {
                return Ok(true);
            }
            self.ensure_progress(&remaining, last_change.elapsed())?;
            sleep(POLL_INTERVAL).await;
        }
    }

    fn ensure_progress(&self, remaining: &[&Container], unchanged_for: Duration) -> Result<()> {
        let waited = Span(unchanged_for.as_secs_f64());
        match remaining.iter().find(|container| container.stopped_by.is_some()) {
            Some(draining) => ensure!(
                unchanged_for < self.pool.drain_timeout.saturating_add(STEP_MARGIN),
                "{} still runs {waited} after its stop signal: see `queuepace status`. \
                 `docker compose up -d` would signal it again",
                draining.name,
            ),
            None => ensure!(
                unchanged_for < self.pool.start_timeout.saturating_add(STEP_MARGIN),
                "no worker was replaced in {waited}: see in `queuepace status` whether the pool is \
                 paused or its workers cannot start, and check that the leader uses this engine"
            ),
        }
        Ok(())
    }

    fn report(&self, text: &str) {
        (self.progress)(format!("pool `{}`: {text}", self.pool.name));
    }
}

/// Whether the operator has stopped the service.
fn is_stopped(containers: &[Container]) -> bool {
    let is_up = |container: &Container| {
        container.stopped_by.is_none()
            && !matches!(container.phase, ContainerPhase::Created | ContainerPhase::Exited(_))
    };
    containers.iter().any(|container| container.stopped_by == Some(StoppedBy::Operator))
        && !containers.iter().any(is_up)
}

/// Whether Compose would signal a container, or find it in the middle of its start or its removal.
fn is_in_the_way(container: &Container) -> bool {
    let is_copy = container.role == ContainerRole::Disposable;
    container.detached_at.is_none()
        && match container.phase {
            ContainerPhase::Created => is_copy,
            ContainerPhase::Exited(_) => {
                is_copy && container.stopped_by == Some(StoppedBy::Queuepace)
            }
            _ => true,
        }
}
