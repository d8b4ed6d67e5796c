//! All engines of one project. Routes each call to the engine of its pool.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, bail};
use futures_util::future::join_all;
use itertools::Itertools;

use super::{
    ConsumerList, ConsumerLookup, Discovery, DockerEngine, Engine, LeaderFence, Owner, ProgressFn,
    Reconciler, swarm::SwarmEngine,
};
use crate::{
    config::{PoolSettings, ServiceRef, Settings},
    model::{Resource, ResourceUsage},
};

/// The methods that share a name with a method of [`Engine`] are documented there.
pub struct Engines {
    docker: Box<dyn Engine>,
    swarm: Box<dyn Engine>,
    kubernetes: Box<dyn Engine>,
    needs_all_compose_pools: bool,
}

impl Engines {
    /// Creates the real engines, without connecting to any of them.
    pub fn new(owner: &Owner) -> Self {
        #[cfg(feature = "kubernetes")]
        let kubernetes = super::kubernetes::KubernetesEngine::default();
        #[cfg(not(feature = "kubernetes"))]
        let kubernetes = super::missing::MissingEngine;
        Self::from_parts(DockerEngine::new(owner), SwarmEngine::new(owner.stack()), kubernetes)
    }

    pub fn from_parts(
        docker: impl Engine + 'static,
        swarm: impl Engine + 'static,
        kubernetes: impl Engine + 'static,
    ) -> Self {
        Self {
            docker: Box::new(docker),
            swarm: Box::new(swarm),
            kubernetes: Box::new(kubernetes),
            needs_all_compose_pools: false,
        }
    }

    /// Makes [`discover`](Self::discover) report every failed search for Compose services.
    pub fn needing_all_compose_pools(self) -> Self {
        Self { needs_all_compose_pools: true, ..self }
    }

    /// For a simulation, which must not connect to a real Swarm or Kubernetes.
    #[cfg(test)]
    pub fn docker_only(docker: impl Engine + 'static) -> Self {
        Self::from_parts(docker, super::missing::MissingEngine, super::missing::MissingEngine)
    }

    pub async fn reconciler(
        &self,
        pool: &PoolSettings,
        fence: Arc<dyn LeaderFence>,
        consumers: Arc<dyn ConsumerLookup>,
    ) -> Result<Box<dyn Reconciler>> {
        self.for_pool(pool).reconciler(pool, fence, consumers).await
    }

    /// Searches all engines for services that describe a pool in their labels.
    pub async fn discover(&self, settings: &Settings) -> Discovery {
        let engines = self.all();
        let discoveries = join_all(engines.map(|engine| engine.discover(settings))).await;
        let has_pools = !settings.pools.is_empty()
            || discoveries.iter().any(|discovery| !discovery.found.is_empty());
        let mut found = Vec::new();
        let mut failures = Vec::new();
        for (engine, discovery) in engines.into_iter().zip(discoveries) {
            found.extend(discovery.found);
            // A search that the user did not ask for is worth an error only if it may explain why
            // there is no pool. A pool reports the failure of its own engine anyway.
            let is_needed =
                self.needs_all_compose_pools && std::ptr::addr_eq(engine, &*self.docker);
            if is_needed || engine.discovery_is_opt_in() || !has_pools {
                failures.extend(discovery.failures);
            }
        }
        Discovery { found, failures: failures.into_iter().unique().collect() }
    }

    pub fn unsupported_resource(&self, pool: &PoolSettings, resource: Resource) -> Option<String> {
        self.for_pool(pool).unsupported_resource(pool, resource)
    }

    pub async fn usage(&self, pool: &PoolSettings) -> Result<Vec<ResourceUsage>> {
        self.for_pool(pool).usage(pool).await
    }

    pub async fn release(
        &self,
        pool: &str,
        service: Option<&ServiceRef>,
        drain_timeout: Duration,
    ) -> Result<u32> {
        self.for_service(service).release(pool, service, drain_timeout).await
    }

    pub async fn remaining(&self, pool: &str, service: Option<&ServiceRef>) -> Result<u32> {
        self.for_service(service).remaining(pool, service).await
    }

    pub async fn check(&self, pool: &PoolSettings) -> Result<Vec<String>> {
        self.for_pool(pool).check(pool).await
    }

    pub async fn prepare_deploy(&self, pool: &PoolSettings, progress: ProgressFn) -> Result<bool> {
        self.for_pool(pool).prepare_deploy(pool, progress).await
    }

    /// Fails if the pool's engine cannot measure the pool's use of `resource`.
    pub async fn check_usage(&self, pool: &PoolSettings, resource: Resource) -> Result<()> {
        let engine = self.for_pool(pool);
        if let Some(reason) = engine.unsupported_resource(pool, resource) {
            bail!(reason);
        }
        engine.check_usage(pool, resource).await
    }

    pub async fn adopt(&self, pool: &PoolSettings, consumers: ConsumerList<'_>) -> Result<()> {
        self.for_pool(pool).adopt(pool, consumers).await
    }

    /// Releases the whole project, and returns how many workers were drained.
    pub async fn down(
        &self,
        settings: &Settings,
        pools: &[PoolSettings],
        progress: ProgressFn,
    ) -> Result<u32> {
        let outcomes = join_all(self.all().map(|engine| engine.down(settings, pools, progress)));
        let mut drained = 0;
        let mut errors = Vec::new();
        for outcome in outcomes.await.into_iter().flatten() {
            match outcome {
                Ok(workers) => drained += workers,
                Err(error) => errors.push(format!("{error:#}")),
            }
        }
        if !errors.is_empty() {
            bail!(errors.iter().unique().join("\nerror: "));
        }
        Ok(drained)
    }

    fn all(&self) -> [&dyn Engine; 3] {
        [&*self.docker, &*self.swarm, &*self.kubernetes]
    }

    fn for_pool(&self, pool: &PoolSettings) -> &dyn Engine {
        self.for_service(pool.target.service_ref().as_ref())
    }

    /// A pool without a service runs an image on Docker.
    fn for_service(&self, service: Option<&ServiceRef>) -> &dyn Engine {
        match service {
            None | Some(ServiceRef::Compose(_)) => &*self.docker,
            Some(ServiceRef::Swarm(_)) => &*self.swarm,
            Some(ServiceRef::Kubernetes(_)) => &*self.kubernetes,
        }
    }
}
