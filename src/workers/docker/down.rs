//! Removes queuepace's workers, and restores the Compose containers that it stopped.

use std::{
    collections::{BTreeMap, HashSet},
    time::Duration,
};

use anyhow::Result;
use bollard::models::{ContainerConfig, ContainerInspectResponse};
use futures_util::future::join_all;
use itertools::Itertools;
use tokio::time::{Instant, sleep};

use super::{
    api::EngineTime,
    connection::Docker,
    drain,
    names::{self, ContainerSelector, StopMark},
    plan::{Container, ContainerPhase, ContainerRole, StoppedBy},
    signal_route::SignalRoute,
};
use crate::{
    config::PoolSettings,
    model::{Count, Span},
    workers::ProgressFn,
};

/// `down` does not know which workers consume. A worker without a signal handler is assumed to be
/// starting until it is this old.
const SIGNAL_HANDLER_DELAY: Duration = Duration::from_secs(30);
const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(250);
const HANDLER_POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Drains and removes a project's workers, and starts the Compose containers that queuepace
/// stopped. Returns how many workers were drained.
pub async fn release_project(
    docker: &Docker,
    pools: &[PoolSettings],
    progress: ProgressFn,
) -> Result<u32> {
    docker.events.catch_up().await?;
    let ownership = &docker.ownership;
    let drain_timeouts: BTreeMap<_, _> =
        pools.iter().map(|pool| (ownership.selector(pool), pool.drain_timeout)).collect();
    let inventory = docker.observer.inventory().await?;
    let mut own_workers = Vec::new();
    let mut other_workers = HashSet::new();
    for (selector, listed) in ownership.projects().flat_map(|it| inventory.in_project(it)) {
        if !selector.is_service() {
            let own = ownership.select(&inventory, selector);
            other_workers
                .extend(listed.iter().filter(|it| !own.contains(it)).map(|it| &it.container.id));
            own_workers.extend(own);
        }
    }
    let mut service_containers = Vec::new();
    for (selector, listed) in inventory.in_project(ownership.owner.stack()) {
        let is_scaled_by_other = listed.iter().any(|it| other_workers.contains(&it.container.id));
        if ownership.is_foreign_service(&inventory, selector) {
            continue;
        }
        if selector.is_service() && (drain_timeouts.contains_key(selector) || !is_scaled_by_other) {
            service_containers.extend(docker.observer.with_states(listed).await?);
        }
    }
    if !other_workers.is_empty() {
        progress(format!(
            "leaving {} of another setup that is also named `{}`",
            Count(other_workers.len() as u32, "container"),
            ownership.owner.project(),
        ));
    }
    let workers = docker.observer.with_states(&own_workers).await?;
    Teardown { docker, drain_timeouts, may_kill: true, progress }
        .run(&workers, &service_containers)
        .await
}

/// Does the same as [`release_project`] for one pool, whose settings have been removed.
pub async fn release_pool(
    docker: &Docker,
    pool: &str,
    service: Option<&str>,
    drain_timeout: Duration,
    progress: ProgressFn,
) -> Result<u32> {
    docker.events.catch_up().await?;
    let owner = &docker.ownership.owner;
    let pool_selector = ContainerSelector::pool(owner.project(), pool);
    let workers = docker.observer.observe(&pool_selector).await?;
    let mut drain_timeouts = BTreeMap::from([(pool_selector, drain_timeout)]);
    let mut service_containers = Vec::new();
    if let Some(service) = service {
        let service_selector = ContainerSelector::service(owner.stack(), service);
        service_containers = docker.observer.observe(&service_selector).await?;
        drain_timeouts.insert(service_selector, drain_timeout);
    }
    Teardown { docker, drain_timeouts, may_kill: false, progress }
        .run(&workers, &service_containers)
        .await
}

/// The weight of the containers that queuepace created for a pool, and that have not exited.
pub async fn remaining_weight(docker: &Docker, project: &str, pool: &str) -> Result<u32> {
    let workers = docker.observer.observe(&ContainerSelector::pool(project, pool)).await?;
    let remaining = workers.iter().filter(|it| !matches!(it.phase, ContainerPhase::Exited(_)));
    Ok(remaining.map(|worker| worker.weight).sum())
}

struct Teardown<'a> {
    docker: &'a Docker,
    drain_timeouts: BTreeMap<ContainerSelector, Duration>,
    /// Only `queuepace down` kills a worker that may be in a job.
    may_kill: bool,
    /// Tells the user which containers are awaited or killed.
    progress: ProgressFn,
}

impl Teardown<'_> {
    /// Returns how many of `workers` were running.
    async fn run(&self, workers: &[Container], service_containers: &[Container]) -> Result<u32> {
        let marked_originals = service_containers.iter().filter(|container| {
            container.role != ContainerRole::Disposable
                && names::stop_mark(&container.name).is_some()
        });
        let (restored, drained) = tokio::join!(
            join_all(marked_originals.map(|original| self.restore(original))),
            join_all(workers.iter().map(|worker| self.drain_and_remove(worker))),
        );
        restored.into_iter().collect::<Result<()>>()?;
        drained.into_iter().map_ok(u32::from).sum()
    }

    /// Gives a Compose container its name back, and starts it again if queuepace stopped it.
    async fn restore(&self, original: &Container) -> Result<()> {
        if original.stopped_by == Some(StoppedBy::Queuepace) && !original.signal_unconfirmed {
            self.wait_for_exit(original).await?;
            self.docker.client.start(&original.id).await?;
        }
        drain::unmark(&self.docker.client, original).await
    }

    /// Returns whether the worker was running.
    async fn drain_and_remove(&self, worker: &Container) -> Result<bool> {
        // Unlike the list of containers, this waits for a start that is in progress.
        let was_running = self.config_if_running(worker).await?.is_some();
        if was_running && !self.was_signalled(worker).await? {
            self.wait_for_signal_handler(worker).await?;
            let is_restarting = matches!(worker.phase, ContainerPhase::Restarting(_));
            let marked = if worker.signal_unconfirmed || is_restarting {
                worker.clone()
            } else {
                drain::mark(&self.docker.client, worker, StopMark::Pending).await?
            };
            let route = SignalRoute::probe(&self.docker.client, &worker.id).await;
            if let Err(error) = drain::signal(self.docker, &marked, &route).await {
                (self.progress)(format!("cannot signal {}: {error:#}", worker.name));
            }
        }
        self.wait_for_exit(worker).await?;
        self.docker.client.remove(&worker.id).await?;
        Ok(was_running)
    }

    /// Many workers abort their job on a second stop signal, so the operator's signal counts too.
    async fn was_signalled(&self, worker: &Container) -> Result<bool> {
        match worker.stopped_by {
            None => Ok(false),
            Some(StoppedBy::Queuepace) => Ok(!worker.signal_unconfirmed),
            // A paused container also counts as stopped by the operator, but has had no signal.
            Some(StoppedBy::Operator) => {
                let details = self.docker.client.inspect(&worker.id).await?;
                Ok(details.and_then(|details| details.state?.paused) != Some(true))
            }
        }
    }

    /// A program that is still starting would miss its only stop signal.
    async fn wait_for_signal_handler(&self, worker: &Container) -> Result<()> {
        let waiting_since = Instant::now();
        let mut reported = false;
        while let Some(details) = self.docker.client.inspect(&worker.id).await? {
            // The time waited also counts, in case the engine's clock is set back.
            let age = self.age(&details).await?.max(waiting_since.elapsed());
            if age >= SIGNAL_HANDLER_DELAY
                || !is_running(&details)
                || SignalRoute::probe(&self.docker.client, &worker.id).await == SignalRoute::Direct
            {
                break;
            }
            if !reported {
                reported = true;
                (self.progress)(format!(
                    "{} is starting: it gets its stop signal when it has a handler, or is {} old",
                    worker.name,
                    Span(SIGNAL_HANDLER_DELAY.as_secs_f64()),
                ));
            }
            sleep(HANDLER_POLL_INTERVAL).await;
        }
        Ok(())
    }

    async fn age(&self, details: &ContainerInspectResponse) -> Result<Duration> {
        let started_at = details.state.as_ref().and_then(|state| state.started_at.as_ref());
        let started_at: EngineTime = started_at.and_then(|at| at.parse().ok()).unwrap_or_default();
        let now = self.docker.client.engine_time().await?;
        Ok((now - started_at).to_std().unwrap_or_default())
    }

    /// Waits for a container to exit, and kills it when its drain timeout has passed.
    async fn wait_for_exit(&self, container: &Container) -> Result<()> {
        let Some(config) = self.config_if_running(container).await? else { return Ok(()) };
        let name = names::without_stop_mark(&container.name);
        let drain_timeout = self.drain_timeout(container, config).filter(|_| self.may_kill);
        (self.progress)(match drain_timeout {
            Some(timeout) => format!(
                "waiting for {name}; in {} (drain_timeout) it is killed, even in mid-job",
                Span(timeout.as_secs_f64()),
            ),
            None => format!("waiting for {name}"),
        });
        let mut kill_at = drain_timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        while self.config_if_running(container).await?.is_some() {
            if kill_at.is_some_and(|kill_at| Instant::now() >= kill_at) {
                kill_at = None;
                (self.progress)(format!(
                    "killing {name}, which has not exited within drain_timeout"
                ));
                self.docker.client.kill(&container.id).await?;
            }
            sleep(EXIT_POLL_INTERVAL).await;
        }
        Ok(())
    }

    async fn config_if_running(&self, container: &Container) -> Result<Option<ContainerConfig>> {
        let details = self.docker.client.inspect(&container.id).await?;
        Ok(details.filter(is_running).and_then(|details| details.config))
    }

    /// The `drain_timeout` of the container's pool, or else the one that it was created with.
    fn drain_timeout(&self, container: &Container, config: ContainerConfig) -> Option<Duration> {
        let labels = config.labels.unwrap_or_default();
        let selectors = ContainerSelector::matching(&labels);
        if let Some(timeout) = selectors.iter().find_map(|it| self.drain_timeouts.get(it)) {
            return Some(*timeout);
        }
        if container.role != ContainerRole::Disposable {
            return None;
        }
        // The containers of 0.1 have no such label, and have it as their stop timeout.
        let labelled = labels.get(names::DRAIN_TIMEOUT).and_then(|seconds| seconds.parse().ok());
        labelled.or(config.stop_timeout.map(i64::unsigned_abs)).map(Duration::from_secs)
    }
}

fn is_running(details: &ContainerInspectResponse) -> bool {
    details.state.as_ref().and_then(|state| state.running) == Some(true)
}
