//! Brings one pool's containers to the desired state: observes, plans, and carries out the plan.

use std::{collections::HashSet, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use async_trait::async_trait;
use futures_util::future::join_all;
use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};
use tracing::debug;

use super::{
    background::BackgroundTask,
    compose,
    connection::Docker,
    drain::{self, StopSignals},
    image::{SharedImage, repair_stale_image_id},
    memory::MemorySampler,
    names::{self, ContainerSelector, StopMark},
    observe::CachedObservation,
    plan::{Container, ContainerAction, ContainerRole, Planner, PlannerSettings},
    spec::ContainerSpec,
    start_queue::StartQueue,
    template_backup::TemplateBackup,
    version::container_version,
};
use crate::{
    config::{PoolSettings, Target},
    model::{DesiredState, ObservedWorkers, Worker, WorkerState, WorkerWarning},
    workers::{ConsumerLookup, LeaderFence, Reconciler},
};

/// The longest time between two observations while workers start or stop.
const CHANGING_RESYNC_INTERVAL: Duration = Duration::from_secs(1);
/// The longest time between two observations of a steady pool.
const STEADY_RESYNC_INTERVAL: Duration = Duration::from_secs(5);
const FIRST_WORKER_NUMBER: u32 = 1;
/// Compose keeps the containers with the lowest numbers, and must not mistake a copy for its first.
const FIRST_COPY_NUMBER: u32 = 2;

pub struct DockerReconciler {
    docker: Docker,
    fence: Arc<dyn LeaderFence>,
    consumers: Arc<dyn ConsumerLookup>,
    project: String,
    settings: PoolSettings,
    selector: ContainerSelector,
    /// Notified by events and by background tasks.
    wake: Arc<Notify>,
    planner: Planner,
    starts: StartQueue,
    stop_signals: StopSignals,
    memory: MemorySampler,
    /// The template's settings, kept in memory in case `docker container prune` deletes it.
    template_backup: TemplateBackup,
    cached_observation: Option<CachedObservation>,
    /// `None` for a Compose service.
    image: Option<Arc<SharedImage>>,
    pull: Option<BackgroundTask<Result<()>>>,
    /// The weight that will be started when the image has been pulled.
    waiting_for_image: u32,
    /// The containers and the pending starts in the last observation.
    containers: Vec<Container>,
    /// The hash of the image and the settings of new workers, or Compose's hash of the service.
    /// `None` while the image or the service is missing.
    version: Option<String>,
    /// Whether a Compose pool may still have workers from an image or from another service.
    may_have_previous_workers: bool,
    last_observation_failed: bool,
}

impl DockerReconciler {
    pub fn new(
        docker: &Docker,
        project: &str,
        pool: &PoolSettings,
        fence: Arc<dyn LeaderFence>,
        consumers: Arc<dyn ConsumerLookup>,
    ) -> Self {
        let selector = ContainerSelector::workers_of(project, pool);
        let wake = docker.events.subscribe(&selector);
        docker.usage_sampler.register(project, &pool.name, selector.clone());
        let planner_settings = PlannerSettings {
            weights: pool.target.weights(),
            drain_timeout: pool.drain_timeout,
            start_timeout: pool.start_timeout,
            is_compose_service: selector.is_service(),
        };
        let slots = docker.start_slots.clone();
        let starts = StartQueue::new(docker.client.clone(), slots, wake.clone(), fence.clone());
        let image = match &pool.target {
            Target::Image(settings) => Some(docker.images.get(&settings.image)),
            _ => None,
        };
        Self {
            docker: docker.clone(),
            fence,
            consumers,
            project: project.into(),
            settings: pool.clone(),
            may_have_previous_workers: selector.is_service(),
            selector,
            planner: Planner::new(planner_settings, Instant::now()),
            starts,
            stop_signals: StopSignals::default(),
            memory: MemorySampler::new(docker.client.clone(), docker.host_memory, wake.clone()),
            wake,
            template_backup: TemplateBackup::default(),
            cached_observation: None,
            image,
            pull: None,
            waiting_for_image: 0,
            containers: Vec::new(),
            version: None,
            last_observation_failed: false,
        }
    }
}

#[async_trait]
impl Reconciler for DockerReconciler {
    async fn observe(&mut self) -> Result<ObservedWorkers> {
        let start_error = self.starts.collect_finished();
        let pull_error = BackgroundTask::take_finished(&mut self.pull).and_then(Result::err);
        self.stop_signals.forget_finished();

        let engine_was_unreachable = self.last_observation_failed;
        let observed = self.observe_containers().await;
        self.last_observation_failed = observed.is_err();
        self.containers = observed?;
        self.planner.observe(Instant::now(), self.version.clone(), self.containers.clone());
        // A start that failed while the engine was unreachable is no reason to delay the next one.
        if let Some(error) = start_error.or(pull_error)
            && !engine_was_unreachable
        {
            self.planner.record_rejection(error.to_string());
        }
        Ok(self.observed_workers())
    }

    async fn reconcile(&mut self, desired: DesiredState) -> Result<()> {
        self.pull_missing_image(desired);
        self.memory.update(&self.containers, self.planner.is_steady(), desired.idle);

        // Starts come first, so that they never wait for the broker's list of consumers.
        let memory = if desired.count > 0 { self.memory.headroom(&self.containers) } else { None };
        let starts = self.planner.grow(desired, memory);
        let since = self.planner.consuming_since();
        self.docker.usage_sampler.set_consuming_since(&self.project, &self.settings.name, since);
        let started = self.execute(&starts).await;

        let needs_consumers = self.planner.needs_consumers(desired);
        let consumers = if needs_consumers { self.consumers.consumers().await } else { None };
        let mut stops = self.planner.shrink(desired, consumers.as_deref());
        stops.extend(self.planner.clean_up(&starts));
        let stopped = self.execute(&stops).await;

        let repaired =
            self.stop_signals.repair_stop_marks(&self.docker, &self.containers, &*self.fence).await;
        let service_is_stopped = self.planner.service_is_stopped();
        let backed_up = self
            .template_backup
            .update(&self.docker, &self.selector, &self.containers, service_is_stopped)
            .await;
        // Every step runs even if an earlier one fails. The first error is reported.
        started.and(stopped).and(repaired).and(backed_up)
    }

    async fn changed(&mut self) {
        let steady = self.planner.is_steady();
        let interval = if steady { STEADY_RESYNC_INTERVAL } else { CHANGING_RESYNC_INTERVAL };
        timeout(interval, self.wake.notified()).await.ok();
    }
}

impl DockerReconciler {
    /// Returns the pool's containers and pending starts, oldest first, and updates `version`.
    async fn observe_containers(&mut self) -> Result<Vec<Container>> {
        let steady = self.planner.is_steady();
        let observer = &self.docker.observer;
        let mut current =
            observer.observe_cached(&self.selector, &mut self.cached_observation, steady).await?;
        self.version = match (&self.settings.target, &self.image) {
            (Target::Image(settings), Some(image)) => {
                let image_id = image.id(&self.docker.client).await?;
                image_id.map(|image_id| container_version(settings, &image_id))
            }
            _ => choose_template(&mut current).map(|template| template.version.clone()),
        };
        let mut containers = self.previous_workers(&current).await?;
        containers.extend(current);
        self.starts.add_pending_to(&mut containers);
        Ok(containers)
    }

    /// The workers from when a Compose pool had an image or another service. They are replaced like
    /// any outdated worker. No more of them are created, so the search ends with the last one.
    async fn previous_workers(&mut self, current: &[Container]) -> Result<Vec<Container>> {
        if !self.may_have_previous_workers {
            return Ok(Vec::new());
        }
        let selector = ContainerSelector::pool(&self.project, &self.settings.name);
        let mut previous = self.docker.observer.observe(&selector).await?;
        previous.retain(|container| current.iter().all(|known| known.id != container.id));
        for container in &mut previous {
            container.from_previous_target = true;
        }
        self.may_have_previous_workers = !previous.is_empty();
        Ok(previous)
    }

    fn observed_workers(&self) -> ObservedWorkers {
        let mut observed = self.planner.observed_workers();
        if self.waiting_for_image > 0 && !self.planner.starts_are_failing() {
            observed.workers.push(Worker {
                name: "waiting for the image".into(),
                state: WorkerState::Starting,
                weight: self.waiting_for_image,
            });
        }
        if let Target::Compose { service } = &self.settings.target
            && self.version.is_none()
        {
            let project = self.project.clone();
            observed.warnings.push(WorkerWarning::NoService { project, service: service.clone() });
        }
        observed
    }

    /// Pulls a missing image even at zero workers, so that the first worker need not wait for it.
    fn pull_missing_image(&mut self, desired: DesiredState) {
        self.waiting_for_image = 0;
        let Some(image) = &self.image else { return };
        if self.version.is_some() {
            return;
        }
        if self.pull.is_none() && !self.planner.is_backing_off() {
            let client = self.docker.client.clone();
            let image = image.clone();
            let is_retry = self.planner.starts_are_failing();
            let pull = async move { image.pull(&client, is_retry).await };
            self.pull = Some(BackgroundTask::spawn(&self.wake, pull));
        }
        let existing = self.planner.observed_workers().fleet().size();
        self.waiting_for_image = desired.count.min(desired.max).saturating_sub(existing);
    }

    /// Carries out the actions, and returns the first error. A failed request does not hold up the
    /// others.
    async fn execute(&mut self, actions: &[ContainerAction]) -> Result<()> {
        let mut new_weights = Vec::new();
        for action in actions {
            debug!(pool = self.settings.name, ?action);
            match action {
                ContainerAction::Create(weight) => new_weights.push(*weight),
                ContainerAction::StartExisting(id) => {
                    self.starts.start(self.container(id)?.clone())
                }
                ContainerAction::CancelStart(id) => {
                    let name = self.container(id)?.name.clone();
                    self.starts.cancel(&name);
                }
                _ => {}
            }
        }
        let mut outcome = self.queue_new_workers(&new_weights).await;
        for result in join_all(actions.iter().map(|action| self.send_request(action))).await {
            match result {
                Ok(Some(marked)) => {
                    self.stop_signals.send(&self.docker, marked, self.fence.clone())
                }
                Ok(None) => {}
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
        outcome
    }

    async fn queue_new_workers(&mut self, weights: &[u32]) -> Result<()> {
        if weights.is_empty() {
            return Ok(());
        }
        let Some(version) = self.version.clone() else { return Ok(()) };
        let specs = self.specs(weights).await?;
        let taken: HashSet<_> = self.containers.iter().map(|container| container.number).collect();
        let first =
            if self.selector.is_service() { FIRST_COPY_NUMBER } else { FIRST_WORKER_NUMBER };
        let free_numbers = (first..).filter(|number| !taken.contains(number));
        for ((spec, &weight), number) in specs.into_iter().zip(weights).zip(free_numbers) {
            let name = names::worker_name(&self.project, &self.settings.name, number);
            let placeholder = Container {
                // The container has no id before it is created.
                id: name.clone(),
                name,
                number,
                weight,
                version: version.clone(),
                ..Container::default()
            };
            let spec = spec.for_worker(&self.project, &self.settings, number, &version);
            self.starts.create_and_start(placeholder, spec);
        }
        Ok(())
    }

    /// A spec for each weight, or none if the Compose template has just been removed.
    async fn specs(&self, weights: &[u32]) -> Result<Vec<ContainerSpec>> {
        if let Target::Image(settings) = &self.settings.target {
            let specs = weights.iter().map(|&weight| ContainerSpec::from_image(settings, weight));
            return Ok(specs.collect());
        }
        let template = compose::template(&self.containers).context("nothing to copy")?;
        let Some(mut details) = self.docker.client.inspect(&template.id).await? else {
            return Ok(Vec::new());
        };
        repair_stale_image_id(&self.docker.client, &mut details).await?;
        Ok(vec![compose::copy_spec(details)?; weights.len()])
    }

    /// Carries out an action that does not use the start queue, if this instance may still act.
    /// Returns the container if it was marked and needs its stop signal.
    async fn send_request(&self, action: &ContainerAction) -> Result<Option<Container>> {
        let client = &self.docker.client;
        match action {
            // Exited containers are removed even while the leader lock is out of reach.
            ContainerAction::Remove(id) if self.fence.may_start_or_remove().await => {
                client.remove(id).await?
            }
            ContainerAction::Kill(id) if self.fence.may_stop_or_rename().await => {
                client.kill(id).await?
            }
            ContainerAction::MarkStopped(id) => {
                self.mark(id, StopMark::Confirmed).await?;
            }
            ContainerAction::Drain(id) => return self.mark(id, StopMark::Pending).await,
            _ => {}
        }
        Ok(None)
    }

    /// Renames the container with a suffix that shows that it is being stopped. Returns it with its
    /// new name, unless it is gone or this instance may not act.
    async fn mark(&self, id: &str, mark: StopMark) -> Result<Option<Container>> {
        let client = &self.docker.client;
        let Some(marked) = drain::with_mark(client, self.container(id)?, mark).await? else {
            return Ok(None);
        };
        // The fence comes after the inspection, during which the engine may have hung.
        if !self.fence.may_stop_or_rename().await {
            return Ok(None);
        }
        client.rename(id, &marked.name).await?;
        Ok(Some(marked))
    }

    fn container(&self, id: &str) -> Result<&Container> {
        self.containers.iter().find(|container| container.id == id).context("no such container")
    }
}

/// Finds the container that a service's new workers are copied from. If that is itself a copy, it
/// gets the role that protects it from removal.
fn choose_template(containers: &mut [Container]) -> Option<&Container> {
    let template = &mut containers[compose::template_index(&*containers)?];
    if template.role == ContainerRole::Disposable {
        template.role = ContainerRole::Template;
    }
    Some(template)
}
