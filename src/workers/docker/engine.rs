//! Docker as an [`Engine`], for pools that run an image or copy a Compose service.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use async_trait::async_trait;
use tokio::sync::OnceCell;

use super::Docker;
use crate::{
    config::{PoolSettings, ServiceRef, Settings},
    model::ResourceUsage,
    workers::{
        ConsumerLookup, Discovery, Engine, LabelledService, LeaderFence, ProgressFn, Reconciler,
        labelled::{DOCKER_SEARCH_TIMED_OUT, ServiceSearch},
    },
};

pub struct DockerEngine {
    project: String,
    docker: OnceCell<Docker>,
    search: ServiceSearch,
}

impl DockerEngine {
    pub fn new(project: &str) -> Self {
        Self { project: project.into(), docker: OnceCell::new(), search: ServiceSearch::default() }
    }

    async fn docker(&self) -> Result<&Docker> {
        self.docker.get_or_try_init(Docker::connect).await
    }

    async fn labelled_services(&self, settings: &Settings) -> Result<Vec<LabelledService>> {
        if !settings.uses_docker() {
            return Ok(Vec::new());
        }
        let services = self.docker().await?.labelled(&self.project).await?;
        let labelled = services.into_iter().filter_map(|(name, labels)| {
            LabelledService::new(&name, ServiceRef::Compose(name.clone()), labels)
        });
        Ok(labelled.collect())
    }
}

#[async_trait]
impl Engine for DockerEngine {
    async fn discover(&self, settings: &Settings) -> Discovery {
        self.search.run(self.labelled_services(settings), DOCKER_SEARCH_TIMED_OUT).await
    }

    fn discovery_is_opt_in(&self) -> bool {
        false
    }

    async fn reconciler(
        &self,
        pool: &PoolSettings,
        fence: Arc<dyn LeaderFence>,
        consumers: Arc<dyn ConsumerLookup>,
    ) -> Result<Box<dyn Reconciler>> {
        Ok(Box::new(self.docker().await?.pool(&self.project, pool, fence, consumers)))
    }

    async fn check(&self, pool: &PoolSettings) -> Result<Vec<String>> {
        self.docker().await?.check(&self.project, pool).await
    }

    async fn usage(&self, pool: &PoolSettings) -> Result<Vec<ResourceUsage>> {
        self.docker().await?.usage(&self.project, &pool.name).await
    }

    async fn release(
        &self,
        pool: &str,
        service: Option<&ServiceRef>,
        drain_timeout: Duration,
    ) -> Result<u32> {
        let service = service.map(ServiceRef::name);
        self.docker().await?.release(&self.project, pool, service, drain_timeout).await
    }

    async fn remaining(&self, pool: &str, _: Option<&ServiceRef>) -> Result<u32> {
        self.docker().await?.remaining(&self.project, pool).await
    }

    async fn down(
        &self,
        settings: &Settings,
        pools: &[PoolSettings],
        progress: ProgressFn,
    ) -> Vec<Result<u32>> {
        if !settings.uses_docker() {
            return Vec::new();
        }
        let drained = async { self.docker().await?.down(&self.project, pools, progress).await };
        vec![drained.await]
    }
}
