//! The way out: leaves the engine as it would be had queuepace never run.

use std::time::Duration;

use anyhow::Result;
use bollard::models::ContainerConfig;
use futures_util::future::join_all;
use itertools::Itertools;
use tokio::time::{Instant, sleep};
use tracing::info;

use super::{
    Docker,
    events::Time,
    names::{self, Mark, Selector},
    plan::{Container, HANDLER_IS_SET, Phase, Role, Stopper},
    survey::stop_signal,
};
use crate::{config::PoolSettings, model::Span};

const POLL: Duration = Duration::from_millis(250);

impl Docker {
    /// Drains and removes the project's workers, and starts those of a service's own containers
    /// that queuepace stopped. Returns how many workers were drained.
    pub async fn down(
        &self,
        project: &str,
        pools: &[PoolSettings],
        say: fn(String),
    ) -> Result<u32> {
        self.catch_up().await?;
        let (mut copies, mut originals) = (Vec::new(), Vec::new());
        for (selector, entries) in self.inventory().await?.in_project(project) {
            let of_pool = matches!(selector, Selector::Pool { .. });
            if of_pool { &mut copies } else { &mut originals }.extend(self.look_at(entries).await?);
        }
        let timeouts = pools.iter().map(|pool| (Selector::of(project, pool), pool.drain_timeout));
        Down { docker: self, timeouts: timeouts.collect(), say }.let_go(&copies, originals).await
    }

    /// The same for one pool, whose settings are gone.
    pub async fn release(
        &self,
        project: &str,
        pool: &str,
        service: Option<&str>,
        drain_timeout: Duration,
    ) -> Result<u32> {
        self.catch_up().await?;
        let of_pool = Selector::Pool { project: project.into(), pool: pool.into() };
        let copies = self.survey(&of_pool).await?;
        let (mut originals, mut timeouts) = (Vec::new(), vec![(of_pool, drain_timeout)]);
        if let Some(service) = service {
            let of_service = Selector::Service { project: project.into(), service: service.into() };
            originals = self.survey(&of_service).await?;
            timeouts.push((of_service, drain_timeout));
        }
        let say = |line| info!("{line}");
        Down { docker: self, timeouts, say }.let_go(&copies, originals).await
    }

    /// The weight of the containers that queuepace started for a pool, and that have not ended.
    pub async fn remaining(&self, project: &str, pool: &str) -> Result<u32> {
        let of_pool = Selector::Pool { project: project.into(), pool: pool.into() };
        let copies = self.survey(&of_pool).await?.into_iter();
        Ok(copies.filter(|it| !matches!(it.phase, Phase::Exited(_))).map(|it| it.weight).sum())
    }
}

struct Down<'a> {
    docker: &'a Docker,
    /// Each pool's containers and its `drain_timeout`.
    timeouts: Vec<(Selector, Duration)>,
    /// Tells the user what is awaited and what is killed.
    say: fn(String),
}

impl Down<'_> {
    async fn let_go(&self, copies: &[Container], mut originals: Vec<Container>) -> Result<u32> {
        originals.retain(|it| it.role != Role::Copy && names::unmarked(&it.name) != it.name);
        let (restored, drained) = tokio::join!(
            join_all(originals.iter().map(|original| self.restore(original))),
            join_all(copies.iter().map(|copy| self.retire(copy))),
        );
        restored.into_iter().collect::<Result<()>>()?;
        drained.into_iter().map_ok(u32::from).sum()
    }

    async fn restore(&self, original: &Container) -> Result<()> {
        if original.stopper == Some(Stopper::Us) && !original.unsignalled {
            self.await_end(original).await?;
            self.docker.api.start(&original.id).await?;
        }
        self.docker.unmark(original).await
    }

    /// Returns whether the worker was running.
    async fn retire(&self, copy: &Container) -> Result<bool> {
        // Unlike the listing, this waits for a start that is under way.
        let running = self.running(copy).await?.is_some();
        if running && !self.has_its_signal(copy).await? {
            self.await_handler(copy).await?;
            let marked = match copy.unsignalled {
                true => copy.clone(),
                false => self.docker.mark(copy, Mark::Stop).await?,
            };
            self.docker.signal(&marked).await?;
        }
        self.await_end(copy).await?;
        self.docker.api.remove(&copy.id).await?;
        Ok(running)
    }

    /// A program that is still starting would miss its only signal.
    async fn await_handler(&self, copy: &Container) -> Result<()> {
        let (api, began, mut told) = (&self.docker.api, Instant::now(), false);
        while let Some(details) = api.inspect(&copy.id).await? {
            let state = details.state.unwrap_or_default();
            let started = state.started_at.and_then(|at| at.parse::<Time>().ok());
            let age = (self.docker.now().await? - started.unwrap_or_default()).to_std();
            if age.unwrap_or_default().max(began.elapsed()) >= HANDLER_IS_SET
                || state.running != Some(true)
            {
                break;
            }
            // An engine without `ps` cannot tell, and then only the age counts.
            let catchers = api.catchers(&copy.id, stop_signal(details.config.as_ref())).await;
            let passed_on = details.host_config.and_then(|host| host.init) == Some(true);
            if catchers.into_iter().flatten().any(|pid| passed_on || Some(pid) == state.pid) {
                break;
            }
            if !std::mem::replace(&mut told, true) {
                (self.say)(format!(
                    "{} is starting: it gets its stop signal when it has a handler, or is {} old",
                    copy.name,
                    Span(HANDLER_IS_SET.as_secs_f64()),
                ));
            }
            sleep(4 * POLL).await;
        }
        Ok(())
    }

    /// Many workers take a second signal for an order to drop their job. The operator has sent one
    /// to each that they stopped, unless they only paused it.
    async fn has_its_signal(&self, copy: &Container) -> Result<bool> {
        if copy.stopper != Some(Stopper::Operator) {
            return Ok(copy.stopper.is_some() && !copy.unsignalled);
        }
        let details = self.docker.api.inspect(&copy.id).await?;
        Ok(details.and_then(|details| details.state?.paused) != Some(true))
    }

    async fn await_end(&self, container: &Container) -> Result<()> {
        let Some(config) = self.running(container).await? else { return Ok(()) };
        let (name, limit) = (names::unmarked(&container.name), self.limit(container, config));
        let threat = limit.map(|limit| {
            let limit = Span(limit.as_secs_f64());
            format!("; in {limit} (drain_timeout) it is killed, even in mid-job")
        });
        (self.say)(format!("waiting for {name}{}", threat.unwrap_or_default()));
        let mut deadline = limit.and_then(|limit| Instant::now().checked_add(limit));
        while self.running(container).await?.is_some() {
            if deadline.take_if(|deadline| Instant::now() >= *deadline).is_some() {
                (self.say)(format!("killing {name}, which has not exited within drain_timeout"));
                self.docker.api.kill(&container.id).await?;
            }
            sleep(POLL).await;
        }
        Ok(())
    }

    /// Its settings, for as long as it runs.
    async fn running(&self, container: &Container) -> Result<Option<ContainerConfig>> {
        let details = self.docker.api.inspect(&container.id).await?;
        Ok(details
            .and_then(|it| it.config.filter(|_| it.state.and_then(|s| s.running) == Some(true))))
    }

    /// Its pool's `drain_timeout`, or else the one that it was started with.
    fn limit(&self, container: &Container, config: ContainerConfig) -> Option<Duration> {
        let labels = config.labels.unwrap_or_default();
        let pool = self.timeouts.iter().find(|(of, _)| Selector::matching(&labels).contains(of));
        let own = config.stop_timeout.filter(|_| container.role == Role::Copy);
        pool.map(|(_, timeout)| *timeout)
            .or(own.map(|seconds| Duration::from_secs(seconds.unsigned_abs())))
    }
}
