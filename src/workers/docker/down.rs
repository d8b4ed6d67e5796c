//! The way out: leaves the engine as it would be had queuepace never run.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::future::join_all;
use itertools::Itertools;
use tokio::time::sleep;
use tracing::{info, warn};

use super::{
    Docker,
    names::{self, POOL, PROJECT},
    plan::{Container, Phase, Role, Stopper},
};
use crate::config::Pool;

const POLL: Duration = Duration::from_millis(250);

impl Docker {
    /// Drains and removes the project's workers, and starts those of a service's own containers
    /// that queuepace stopped. Returns how many workers were drained.
    pub async fn down(&self, project: &str, pools: &[Pool]) -> Result<u32> {
        let copies = self.survey(&[format!("{PROJECT}={project}"), POOL.into()]).await?;
        let mut originals = self.survey(&names::services_of(project)).await?;
        originals.retain(|it| it.role != Role::Copy && names::unmarked(&it.name) != it.name);
        let (restored, drained) = tokio::join!(
            join_all(originals.iter().map(|original| self.restore(original, pools))),
            join_all(copies.iter().map(|copy| self.retire(copy, pools))),
        );
        restored.into_iter().collect::<Result<()>>()?;
        drained.into_iter().map_ok(u32::from).sum()
    }

    async fn restore(&self, original: &Container, pools: &[Pool]) -> Result<()> {
        if original.stopper == Some(Stopper::Us) {
            self.await_end(original, pools).await?;
            self.api.start(&original.id).await?;
        }
        self.unmark(original).await
    }

    /// Returns whether the worker was running.
    async fn retire(&self, copy: &Container, pools: &[Pool]) -> Result<bool> {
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
    async fn await_end(&self, container: &Container, pools: &[Pool]) -> Result<()> {
        let start = Instant::now();
        while let Some(details) = self.api.inspect(&container.id).await?
            && details.state.is_some_and(|state| state.running == Some(true))
        {
            let config = details.config.unwrap_or_default();
            let labels = config.labels.unwrap_or_default();
            let pool = pools.iter().find(|pool| labels.get(POOL) == Some(&pool.name));
            let own = config.stop_timeout.filter(|_| container.role == Role::Copy);
            let limit = (pool.map(|pool| pool.drain_timeout))
                .or(own.map(|seconds| Duration::from_secs(seconds.unsigned_abs())))
                .or(pools.iter().map(|pool| pool.drain_timeout).max());
            if limit.is_some_and(|limit| start.elapsed() >= limit) {
                warn!("killing {}, which has not finished within drain_timeout", container.name);
                self.api.kill(&container.id).await?;
            }
            sleep(POLL).await;
        }
        Ok(())
    }
}
