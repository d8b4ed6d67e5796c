//! The way out: leaves the engine as it would be had queuepace never run.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::future::join_all;
use itertools::Itertools;
use tokio::time::sleep;
use tracing::{info, warn};

use super::{
    Docker,
    names::{self, POOL, PROJECT, Selector},
    plan::{Container, Phase, Role, Stopper},
};
use crate::config::Pool;

const POLL: Duration = Duration::from_millis(250);

/// Each pool's name and `drain_timeout`.
type Timeouts<'a> = [(&'a str, Duration)];

impl Docker {
    /// Drains and removes the project's workers, and starts those of a service's own containers
    /// that queuepace stopped. Returns how many workers were drained.
    pub async fn down(&self, project: &str, pools: &[Pool]) -> Result<u32> {
        let copies = self.survey(&[format!("{PROJECT}={project}"), POOL.into()]).await?;
        let originals = self.survey(&names::services_of(project)).await?;
        self.let_go(
            &copies,
            originals,
            &Vec::from_iter(pools.iter().map(|pool| (&*pool.name, pool.drain_timeout))),
        )
        .await
    }

    /// The same for one pool, whose settings are gone.
    pub async fn release(
        &self,
        project: &str,
        pool: &str,
        service: Option<&str>,
        drain_timeout: Duration,
    ) -> Result<u32> {
        let of_pool = Selector::Pool { project: project.into(), pool: pool.into() };
        let copies = self.survey(&of_pool.labels()).await?;
        let originals = match service.map(String::from) {
            Some(service) => {
                self.survey(&Selector::Service { project: project.into(), service }.labels())
                    .await?
            }
            None => Vec::new(),
        };
        self.let_go(&copies, originals, &[(pool, drain_timeout)]).await
    }

    async fn let_go(
        &self,
        copies: &[Container],
        mut originals: Vec<Container>,
        pools: &Timeouts<'_>,
    ) -> Result<u32> {
        originals.retain(|it| it.role != Role::Copy && names::unmarked(&it.name) != it.name);
        let (restored, drained) = tokio::join!(
            join_all(originals.iter().map(|original| self.restore(original, pools))),
            join_all(copies.iter().map(|copy| self.retire(copy, pools))),
        );
        restored.into_iter().collect::<Result<()>>()?;
        drained.into_iter().map_ok(u32::from).sum()
    }

    async fn restore(&self, original: &Container, pools: &Timeouts<'_>) -> Result<()> {
        if original.stopper == Some(Stopper::Us) {
            self.await_end(original, pools).await?;
            self.api.start(&original.id).await?;
        }
        self.unmark(original).await
    }

    /// Returns whether the worker was running.
    async fn retire(&self, copy: &Container, pools: &Timeouts<'_>) -> Result<bool> {
        let running = matches!(copy.phase, Phase::Running | Phase::Restarting(_));
        if running {
            info!("waiting for {} to finish", names::unmarked(&copy.name));
        }
        let signal = async {
            if !running || copy.stopper == Some(Stopper::Us) {
                return Ok(());
            }
            self.mark(copy).await?;
            self.api.signal(&copy.id).await
        };
        tokio::try_join!(signal, self.await_end(copy, pools))?;
        self.api.remove(&copy.id).await?;
        Ok(running)
    }

    /// Kills it after its pool's `drain_timeout`, or after the one that it was started with.
    async fn await_end(&self, container: &Container, pools: &Timeouts<'_>) -> Result<()> {
        let start = Instant::now();
        while let Some(details) = self.api.inspect(&container.id).await?
            && details.state.is_some_and(|state| state.running == Some(true))
        {
            let config = details.config.unwrap_or_default();
            let labels = config.labels.unwrap_or_default();
            let pool = pools.iter().find(|(name, _)| labels.get(POOL).is_some_and(|it| it == name));
            let own = config.stop_timeout.filter(|_| container.role == Role::Copy);
            let limit = (pool.map(|(_, timeout)| *timeout))
                .or(own.map(|seconds| Duration::from_secs(seconds.unsigned_abs())))
                .or(pools.iter().map(|(_, timeout)| *timeout).max());
            if limit.is_some_and(|limit| start.elapsed() >= limit) {
                warn!("killing {}, which has not finished within drain_timeout", container.name);
                self.api.kill(&container.id).await?;
            }
            sleep(POLL).await;
        }
        Ok(())
    }
}
