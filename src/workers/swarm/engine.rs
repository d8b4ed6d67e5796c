//! Swarm as an [`Engine`].

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use futures_util::future::join_all;
use tokio::sync::OnceCell;

use super::{cluster::SwarmCluster, scale::ServiceScaleClient};
use crate::{
    config::{PoolSettings, ServiceRef, Settings},
    model::{Resource, ResourceUsage},
    workers::{
        ConsumerLookup, Discovery, Engine, LabelledService, LeaderFence, ProgressFn, Reconciler,
        labelled::{DOCKER_TIMED_OUT, ServiceSearch},
        replicas::{self, CadvisorQuery, ReplicaReconciler},
    },
};

const NOT_ON_SWARM: &str = "the pool's workers are not on Swarm";

pub struct SwarmEngine {
    /// The name of the project, which is also the name of its stack.
    stack: String,
    cluster: OnceCell<Arc<SwarmCluster>>,
    search: ServiceSearch,
}

impl SwarmEngine {
    pub fn new(project: &str) -> Self {
        Self { stack: project.into(), cluster: OnceCell::new(), search: ServiceSearch::default() }
    }

    async fn cluster(&self) -> Result<&Arc<SwarmCluster>> {
        self.cluster.get_or_try_init(SwarmCluster::connect).await
    }

    async fn scale_client(&self, service: &ServiceRef) -> Result<ServiceScaleClient> {
        let cluster = self.cluster().await?.clone();
        Ok(ServiceScaleClient::new(cluster, service.name()))
    }

    async fn labelled_services(&self, settings: &Settings) -> Result<Vec<LabelledService>> {
        if !settings.uses_docker() {
            return Ok(Vec::new());
        }
        self.cluster().await?.labelled_services(&self.stack).await
    }

    async fn release_service(
        &self,
        service: &ServiceRef,
        drain_timeout: Duration,
        progress: ProgressFn,
    ) -> Result<u32> {
        let mut client = self.scale_client(service).await?;
        replicas::release(&mut client, service, drain_timeout, progress).await
    }
}

#[async_trait]
impl Engine for SwarmEngine {
    async fn discover(&self, settings: &Settings) -> Discovery {
        self.search.run(self.labelled_services(settings), DOCKER_TIMED_OUT).await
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
        let client = self.scale_client(&service_of(pool)?).await?;
        Ok(Box::new(ReplicaReconciler::new(Box::new(client), pool, fence, consumers)))
    }

    async fn check(&self, pool: &PoolSettings) -> Result<Vec<String>> {
        let mut client = self.scale_client(&service_of(pool)?).await?;
        replicas::check(&mut client, pool).await
    }

    fn unsupported_resource(&self, pool: &PoolSettings, resource: Resource) -> Option<String> {
        let service = service_of(pool).ok()?;
        let selector =
            format!("container_label_com_docker_swarm_service_name=\"{}\"", service.name());
        Some(CadvisorQuery { resource, selector, worker_label: "name" }.advice("Swarm"))
    }

    async fn usage(&self, _: &PoolSettings) -> Result<Vec<ResourceUsage>> {
        bail!("Swarm does not measure what its tasks use")
    }

    async fn release(
        &self,
        _: &str,
        service: Option<&ServiceRef>,
        drain_timeout: Duration,
    ) -> Result<u32> {
        let service = service.context(NOT_ON_SWARM)?;
        self.release_service(service, drain_timeout, |line| tracing::info!("{line}")).await
    }

    async fn remaining(&self, _: &str, service: Option<&ServiceRef>) -> Result<u32> {
        let mut client = self.scale_client(service.context(NOT_ON_SWARM)?).await?;
        replicas::remaining(&mut client).await
    }

    async fn down(
        &self,
        _: &Settings,
        pools: &[PoolSettings],
        progress: ProgressFn,
    ) -> Vec<Result<u32>> {
        let mut releases = Vec::new();
        for pool in pools {
            let Ok(service) = service_of(pool) else { continue };
            releases.push(async move {
                self.release_service(&service, pool.drain_timeout, progress).await
            });
        }
        join_all(releases).await
    }
}

/// Fails for a pool of another engine.
fn service_of(pool: &PoolSettings) -> Result<ServiceRef> {
    match pool.target.service_ref() {
        Some(service @ ServiceRef::Swarm(_)) => Ok(service),
        _ => bail!(NOT_ON_SWARM),
    }
}
