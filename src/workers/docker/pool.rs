//! One pool's containers: looks at them, asks the planner, and does what it says.

use std::{collections::HashSet, future::ready, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use async_trait::async_trait;
use futures_util::future::join_all;
use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};
use tracing::debug;

use super::{
    Docker, compose,
    drain::Drains,
    image::Image,
    launch::{Job, Launches},
    memory::Gauge,
    names::{self, Mark, Selector},
    plan::{Action, Container, Planner, Role, Rules},
    recipe::Recipe,
    spare::Spare,
    survey::Survey,
};
use crate::{
    config::{PoolSettings, Target},
    model::{DesiredState, ObservedWorkers, Worker, WorkerState, WorkerWarning},
    workers::{ConsumerLookup, LeaderFence, Reconciler},
};

/// The longest time between two listings, while workers come or go and while they do not.
const BUSY_TICK: Duration = Duration::from_secs(1);
const QUIET_TICK: Duration = Duration::from_secs(5);

pub struct DockerPool {
    docker: Docker,
    fence: Arc<dyn LeaderFence>,
    consumers: Arc<dyn ConsumerLookup>,
    project: String,
    settings: PoolSettings,
    selector: Selector,
    wake: Arc<Notify>,
    planner: Planner,
    launches: Launches,
    drains: Drains,
    gauge: Gauge,
    spare: Spare,
    survey: Option<Survey>,
    /// `None` for a service.
    image: Option<Arc<Image>>,
    pull: Option<Job<Result<()>>>,
    /// The capacity that is to be started when the pull is done.
    awaiting_image: u32,
    /// The last listing, and what new workers would be made from.
    containers: Vec<Container>,
    version: Option<String>,
    /// Whether the pool may still have workers that are not of its service.
    strays: bool,
    /// Whether the last listing failed.
    away: bool,
}

impl Docker {
    pub fn pool(
        &self,
        project: &str,
        pool: &PoolSettings,
        fence: Arc<dyn LeaderFence>,
        consumers: Arc<dyn ConsumerLookup>,
    ) -> DockerPool {
        let selector = Selector::of(project, pool);
        let wake = self.events.watch(&selector);
        self.meters.register(project, &pool.name, selector.clone());
        let rules = Rules {
            weights: pool.target.weights(),
            drain_timeout: pool.drain_timeout,
            start_timeout: pool.start_timeout,
            service: matches!(selector, Selector::Service { .. }),
        };
        DockerPool {
            docker: self.clone(),
            project: project.into(),
            settings: pool.clone(),
            strays: rules.service,
            selector,
            planner: Planner::new(rules, Instant::now()),
            launches: Launches::new(self.starts.clone(), wake.clone(), fence.clone()),
            fence,
            consumers,
            wake,
            drains: Drains::default(),
            gauge: Gauge::default(),
            spare: Spare::default(),
            survey: None,
            image: match &pool.target {
                Target::Image(settings) => Some(self.images.named(&settings.image)),
                _ => None,
            },
            pull: None,
            awaiting_image: 0,
            containers: Vec::new(),
            version: None,
            away: false,
        }
    }
}

#[async_trait]
impl Reconciler for DockerPool {
    async fn observe(&mut self) -> Result<ObservedWorkers> {
        let refusal = self.launches.reap().or(Job::reap(&mut self.pull).and_then(Result::err));
        // A start that failed while the engine was away says nothing of the next.
        let was_away = std::mem::replace(&mut self.away, true);
        self.drains.reap();
        let at_rest = self.planner.at_rest();
        let mut containers =
            self.docker.survey_again(&self.selector, &mut self.survey, at_rest).await?;
        self.version = match (&self.settings.target, &self.image) {
            (Target::Image(settings), Some(image)) => (image.id(&self.docker.api).await?)
                .map(|image_id| Recipe::version(settings, &image_id)),
            _ => compose::template(&containers).map(|index| {
                let template = &mut containers[index];
                if template.role == Role::Copy {
                    template.role = Role::Template;
                }
                template.version.clone()
            }),
        };
        containers.splice(..0, self.strays(&containers).await?);
        self.launches.add_to(&mut containers);
        self.planner.observe(Instant::now(), self.version.clone(), containers.clone());
        self.containers = containers;
        self.away = false;
        if let Some(error) = refusal.filter(|_| !was_away) {
            self.planner.refused(error.to_string());
        }

        let mut listing = self.planner.listing();
        if self.awaiting_image > 0 && !self.planner.failing() {
            let (name, weight) = ("waiting for the image".into(), self.awaiting_image);
            listing.workers.push(Worker { name, state: WorkerState::Starting, weight });
        }
        if let Target::Compose { service } = &self.settings.target
            && self.version.is_none()
        {
            let (project, service) = (self.project.clone(), service.clone());
            listing.warnings.push(WorkerWarning::NoService { project, service });
        }
        Ok(listing)
    }

    async fn reconcile(&mut self, order: DesiredState) -> Result<()> {
        self.fetch_image(order);
        let at_rest = self.planner.at_rest();
        self.gauge.sample(&self.docker, &self.wake, &self.containers, at_rest, order.idle);
        // Starts come first, so that they never wait for the broker.
        let room = (order.count > 0).then(|| self.gauge.room(&self.docker, &self.containers));
        let starts = self.planner.grow(order, room.flatten());
        let warm_at = self.planner.warm_at(self.settings.policy.warmup);
        self.docker.meters.count_from(&self.project, &self.settings.name, warm_at);
        let started = self.carry_out(&starts).await;

        let chooses = self.planner.needs_consumers(order);
        let consumers = if chooses { self.consumers.consumers().await } else { None };
        let mut actions = self.planner.shrink(order, consumers.as_deref());
        actions.extend(self.planner.tidy(&starts));
        let done = (started.and(self.carry_out(&actions).await))
            .and(self.drains.tend(&self.docker, &self.containers, &*self.fence).await);
        let stopped = self.planner.listing().stopped;
        done.and(self.spare.tend(&self.docker, &self.selector, &self.containers, stopped).await)
    }

    async fn changed(&mut self) {
        timeout(self.tick(), self.wake.notified()).await.ok();
    }
}

impl DockerPool {
    fn tick(&self) -> Duration {
        if self.planner.at_rest() { QUIET_TICK } else { BUSY_TICK }
    }

    /// The workers from when the pool had an image or another service. They are outdated like any
    /// others, and as no more are made, the search ends with the last.
    async fn strays(&mut self, of_service: &[Container]) -> Result<Vec<Container>> {
        if !self.strays {
            return Ok(Vec::new());
        }
        let (project, pool) = (self.project.clone(), self.settings.name.clone());
        let mut strays = self.docker.survey(&Selector::Pool { project, pool }).await?;
        strays.retain(|stray| of_service.iter().all(|known| known.id != stray.id));
        strays.iter_mut().for_each(|container| container.stray = true);
        self.strays = !strays.is_empty();
        Ok(strays)
    }

    /// Pulls a missing image even while no worker is wanted, so that the first need not wait.
    fn fetch_image(&mut self, order: DesiredState) {
        self.awaiting_image = 0;
        let (Some(image), None) = (&self.image, &self.version) else { return };
        if self.pull.is_none() && !self.planner.pausing() {
            let (api, image, first) =
                (self.docker.api.clone(), image.clone(), !self.planner.failing());
            self.pull = Some(Job::spawn(&self.wake, async move { image.pull(&api, first).await }));
        }
        let size = self.planner.listing().fleet().size();
        self.awaiting_image = order.count.min(order.max).saturating_sub(size);
    }

    /// One action that fails does not hold up the others.
    async fn carry_out(&mut self, actions: &[Action]) -> Result<()> {
        let mut weights = Vec::new();
        for action in actions {
            debug!(pool = self.settings.name, ?action);
            match action {
                Action::Create(weight) => weights.push(*weight),
                Action::Cancel(id) => self.launches.cancel(&self.container(id)?.name.clone()),
                Action::Revive(id) => {
                    let (api, container) = (self.docker.api.clone(), self.container(id)?.clone());
                    self.launches.queue(api, container, ready(Ok(id.clone())));
                }
                _ => {}
            }
        }
        let mut outcome = self.create(&weights).await;
        for changed in join_all(actions.iter().map(|action| self.change(action))).await {
            let begin = |marked| self.drains.begin(&self.docker, marked);
            outcome = outcome.and(changed.map(|marked| marked.into_iter().for_each(begin)));
        }
        outcome
    }

    async fn create(&mut self, weights: &[u32]) -> Result<()> {
        let Some(version) = self.version.clone().filter(|_| !weights.is_empty()) else {
            return Ok(());
        };
        let recipes = match &self.settings.target {
            Target::Image(settings) => {
                weights.iter().map(|&w| Recipe::from_image(settings, w)).collect()
            }
            _ => {
                let index = compose::template(&self.containers).context("nothing to copy")?;
                let Some(mut template) =
                    self.docker.api.inspect(&self.containers[index].id).await?
                else {
                    return Ok(());
                };
                self.docker.api.find_image_of(&mut template).await?;
                vec![compose::copy(template)?; weights.len()]
            }
        };
        let taken: HashSet<_> = self.containers.iter().map(|container| container.number).collect();
        // Compose keeps the lowest numbers, and must not take a copy for its first container.
        let first = if matches!(self.selector, Selector::Service { .. }) { 2 } else { 1 };
        let numbers = (first..).filter(|number| !taken.contains(number));
        for ((recipe, &weight), number) in recipes.into_iter().zip(weights).zip(numbers) {
            let name = names::worker(&self.project, &self.settings.name, number);
            let recipe = recipe.for_worker(&self.project, &self.settings, number, &version);
            let (api, id, version) = (self.docker.api.clone(), name.clone(), version.clone());
            let container =
                Container { id, name: name.clone(), number, weight, version, ..Default::default() };
            let create = async move { recipe.create(&api, &name).await };
            self.launches.queue(self.docker.api.clone(), container, create);
        }
        Ok(())
    }

    /// Does an action that concerns an existing container. Returns one that is to be signalled.
    async fn change(&self, action: &Action) -> Result<Option<Container>> {
        let docker = &self.docker;
        match action {
            Action::Create(_) | Action::Revive(_) | Action::Cancel(_) => {}
            // What has ended is cleared away even while the leader lock is out of reach.
            Action::Remove(id) if self.fence.may_start().await => docker.api.remove(id).await?,
            Action::Remove(_) => {}
            _ if !self.fence.may_stop().await => {}
            Action::Park(id) => drop(docker.mark(self.container(id)?, Mark::Drain).await?),
            Action::Kill(id) => docker.api.kill(id).await?,
            Action::Drain(id) => {
                return docker.mark(self.container(id)?, Mark::Stop).await.map(Some);
            }
        }
        Ok(None)
    }

    fn container(&self, id: &str) -> Result<&Container> {
        self.containers.iter().find(|container| container.id == id).context("no such container")
    }
}
