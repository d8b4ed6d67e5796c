//! Brings one pool's containers to the desired state: observes, plans, and carries out the plan.

use std::{collections::HashMap, sync::Arc, time::Duration};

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
    connection::Docker,
    drain::{self, StopSignals},
    members::PoolMembers,
    memory::MemorySampler,
    names::StopMark,
    plan::{Container, ContainerAction, ContainerPhase, Observation, Planner, PlannerSettings},
    signal_route::SignalRoute,
    start_queue::StartQueue,
};
use crate::{
    config::PoolSettings,
    model::{DesiredState, ObservedWorkers, Worker, WorkerState, WorkerWarning},
    workers::{ConsumerLookup, LeaderFence, Reconciler, lifecycle::ConsumerFeed},
};

/// The longest time between two observations while workers start or stop.
const CHANGING_RESYNC_INTERVAL: Duration = Duration::from_secs(1);
/// The longest time between two observations of a steady pool.
const STEADY_RESYNC_INTERVAL: Duration = Duration::from_secs(5);

pub struct DockerReconciler {
    docker: Docker,
    fence: Arc<dyn LeaderFence>,
    consumers: Arc<dyn ConsumerLookup>,
    consumer_feed: ConsumerFeed,
    project: String,
    settings: PoolSettings,
    members: PoolMembers,
    engine_id: Option<Arc<str>>,
    /// Notified by events and by background tasks.
    wake: Arc<Notify>,
    planner: Planner,
    starts: StartQueue,
    stop_signals: StopSignals,
    memory: MemorySampler,
    pull: Option<BackgroundTask<Result<()>>>,
    /// The weight that will be started when the image has been pulled.
    waiting_for_image: u32,
    /// The containers and the pending starts in the last observation.
    containers: Vec<Container>,
    last_observation_failed: bool,
    /// Why the child of a shell could not be signalled, while that worker is still there.
    exec_error: Option<String>,
}

impl DockerReconciler {
    pub fn new(
        docker: &Docker,
        project: &str,
        pool: &PoolSettings,
        fence: Arc<dyn LeaderFence>,
        consumers: Arc<dyn ConsumerLookup>,
    ) -> Self {
        let members = PoolMembers::new(docker, project, pool, consumers.clone());
        let selector = &members.selector;
        let wake = docker.events.subscribe(selector);
        docker.usage_sampler.register(project, &pool.name, selector.clone(), &wake);
        let planner_settings = PlannerSettings {
            weights: pool.target.weights(),
            drain_timeout: pool.drain_timeout,
            start_timeout: pool.start_timeout,
            is_compose_service: selector.is_service(),
        };
        let slots = docker.start_slots.clone();
        let starts = StartQueue::new(docker.client.clone(), slots, wake.clone(), fence.clone());
        Self {
            docker: docker.clone(),
            fence,
            consumer_feed: ConsumerFeed::new(consumers.clone()),
            consumers,
            project: project.into(),
            settings: pool.clone(),
            members,
            engine_id: None,
            planner: Planner::new(planner_settings, Instant::now()),
            starts,
            stop_signals: StopSignals::default(),
            memory: MemorySampler::new(docker.client.clone(), wake.clone()),
            wake,
            pull: None,
            waiting_for_image: 0,
            containers: Vec::new(),
            last_observation_failed: false,
            exec_error: None,
        }
    }
}

#[async_trait]
impl Reconciler for DockerReconciler {
    async fn observe(&mut self) -> Result<ObservedWorkers> {
        let start_error = self.starts.collect_finished();
        let pull_error = BackgroundTask::take_finished(&mut self.pull).and_then(Result::err);
        for (id, error) in self.stop_signals.take_failures() {
            if let SignalRoute::BehindShell(_) = self.planner.signal_route(&id) {
                self.planner.set_signal_route(&id, SignalRoute::Discarded);
                self.exec_error = Some(format!("{error:#}"));
            }
        }

        let engine_was_unreachable = self.last_observation_failed;
        let observed = self.members.observe(self.planner.is_steady()).await;
        self.last_observation_failed = observed.is_err();
        self.containers = observed?;
        self.stop_signals.show_cancelled_restarts(&mut self.containers);
        self.starts.add_pending_to(&mut self.containers);
        let host = self.docker.client.host().await?;
        self.memory.set_host_memory(host.memory);
        self.engine_id = host.engine_id.or(self.engine_id.take());
        let observation = Observation {
            version: self.members.version.clone(),
            containers: self.containers.clone(),
            stop_times: self.stop_times(),
            activity: self.consumers.activity(),
            consumers: self.consumer_feed.take_list(),
        };
        self.planner.observe(Instant::now(), observation);
        if let Some(interval) = self.planner.consumer_list_interval() {
            self.consumer_feed.request_every(interval);
        }
        if !self.containers.iter().any(|container| container.stopped_by.is_some()) {
            self.exec_error = None;
        }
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
        if self.probe(&stops).await {
            stops = self.planner.shrink(desired, consumers.as_deref());
        }
        stops.extend(self.planner.clean_up(&starts));
        let stopped = self.execute(&stops).await;

        let repaired =
            self.stop_signals.repair_stop_marks(&self.docker, &self.containers, &*self.fence).await;
        let service_is_stopped = self.planner.service_is_stopped();
        let backed_up = self.members.back_up_template(&self.containers, service_is_stopped).await;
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
    /// See [`Observation::stop_times`].
    fn stop_times(&self) -> HashMap<String, Duration> {
        let stop_time = |container: &Container| {
            let events = self.docker.events.run_events(&container.id);
            let time = events.died_at? - *events.signals.values().min()?;
            Some((container.id.clone(), time.to_std().unwrap_or_default()))
        };
        self.containers.iter().filter(|it| it.stopped_by.is_some()).filter_map(stop_time).collect()
    }

    /// Carries out the probes among `actions`, and returns whether there were any.
    async fn probe(&mut self, actions: &[ContainerAction]) -> bool {
        let client = &self.docker.client;
        let probes = actions.iter().filter_map(|action| match action {
            ContainerAction::Probe(id) => {
                Some(async move { (id, SignalRoute::probe(client, id).await) })
            }
            _ => None,
        });
        let routes = join_all(probes).await;
        for (id, route) in &routes {
            self.planner.set_signal_route(id, route.clone());
        }
        !routes.is_empty()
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
        observed.warnings.extend(self.members.warnings());
        observed.warnings.extend(self.exec_error.clone().map(WorkerWarning::CannotExec));
        observed.engine_id.clone_from(&self.engine_id);
        observed
    }

    /// Pulls a missing image even at zero workers, so that the first worker need not wait for it.
    fn pull_missing_image(&mut self, desired: DesiredState) {
        self.waiting_for_image = 0;
        let Some(image) = &self.members.image else { return };
        if self.members.version.is_some() {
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
        let mut outcome =
            self.members.queue_new_workers(&new_weights, &self.containers, &mut self.starts).await;
        for result in join_all(actions.iter().map(|action| self.send_request(action))).await {
            match result {
                Ok(Some(marked)) => {
                    let route = self.planner.signal_route(&marked.id);
                    self.stop_signals.send(&self.docker, marked, route, self.fence.clone());
                }
                Ok(None) => {}
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
        outcome
    }

    /// Carries out an action that does not use the start queue, if this instance may still act.
    /// Returns the container if it now needs its stop signal.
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
            ContainerAction::Drain(id) => {
                let container = self.container(id)?;
                if matches!(container.phase, ContainerPhase::Restarting(_)) {
                    return Ok(Some(container.clone()));
                }
                return self.mark(id, StopMark::Pending).await;
            }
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
