//! Docker as an [`Engine`], for pools that run an image or copy a Compose service.

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::Result;
use async_trait::async_trait;
use futures_util::{FutureExt, future::BoxFuture};
use tokio::sync::OnceCell;
use tracing::info;

use super::{
    check::check_pool,
    connection::Docker,
    deploy::DeployPreparation,
    down,
    inventory::ListedContainer,
    names::ContainerSelector,
    reconciler::DockerReconciler,
    template::{is_original, is_released},
};
use crate::{
    config::{PoolSettings, ServiceRef, Settings},
    model::ResourceUsage,
    workers::{
        ConsumerList, ConsumerLookup, Discovery, Engine, LabelledService, LeaderFence, Owner,
        ProgressFn, Reconciler,
        labelled::{DOCKER_TIMED_OUT, ServiceSearch},
    },
};

type ConnectFn = Box<dyn Fn() -> BoxFuture<'static, Result<Docker>> + Send + Sync>;

pub struct DockerEngine {
    project: String,
    connect: ConnectFn,
    docker: OnceCell<Docker>,
    search: ServiceSearch,
}

impl DockerEngine {
    pub fn new(owner: &Owner) -> Self {
        let connecting_owner = owner.clone();
        let connect = move || Docker::connect(connecting_owner.clone()).boxed();
        Self::with_connect(owner.project(), Box::new(connect))
    }

    /// `connect` is called on first use, and again until it succeeds.
    pub(super) fn with_connect(project: &str, connect: ConnectFn) -> Self {
        let search = ServiceSearch::default();
        Self { project: project.into(), connect, docker: OnceCell::new(), search }
    }

    async fn docker(&self) -> Result<&Docker> {
        self.docker.get_or_try_init(&self.connect).await
    }

    /// The Compose services whose template container has `queuepace.*` labels, sorted by name.
    async fn labelled_services(&self, settings: &Settings) -> Result<Vec<LabelledService>> {
        if !settings.uses_docker() {
            return Ok(Vec::new());
        }
        let Docker { observer, ownership, .. } = self.docker().await?;
        let inventory = observer.inventory().await?;
        let services =
            inventory.in_project(ownership.owner.stack()).filter_map(|(selector, listed)| {
                let ContainerSelector::Service { service, .. } = selector else { return None };
                let labels = pool_labels(listed)?.clone();
                if ownership.is_foreign_service(&inventory, selector) {
                    return None;
                }
                LabelledService::new(service, ServiceRef::Compose(service.clone()), labels)
            });
        Ok(services.collect())
    }
}

/// The labels that describe a service's pool: those of the version that runs, or else those of the
/// version that Compose is holding back.
fn pool_labels(containers: &[ListedContainer]) -> Option<&HashMap<String, String>> {
    // Of several equal keys, `max_by_key` returns the last, which is the newest.
    let newest = containers
        .iter()
        .max_by_key(|it| (is_released(&it.container), is_original(&it.container)))?;
    // Compose does not remove detached copies, so their pool must last until they are replaced.
    let detached = || containers.iter().rfind(|listed| listed.container.detached_at.is_some());
    newest.labels.as_ref().or_else(|| detached()?.labels.as_ref())
}

#[async_trait]
impl Engine for DockerEngine {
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
        let docker = self.docker().await?;
        Ok(Box::new(DockerReconciler::new(docker, &self.project, pool, fence, consumers)))
    }

    async fn check(&self, pool: &PoolSettings) -> Result<Vec<String>> {
        check_pool(self.docker().await?, pool).await
    }

    async fn prepare_deploy(&self, pool: &PoolSettings, progress: ProgressFn) -> Result<bool> {
        let docker = self.docker().await?;
        let selector = docker.ownership.selector(pool);
        DeployPreparation { docker, pool, selector, progress }.run().await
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
        let docker = self.docker().await?;
        let progress = |line| info!("{line}");
        down::release_pool(docker, pool, service, drain_timeout, progress).await
    }

    async fn remaining(&self, pool: &str, _: Option<&ServiceRef>) -> Result<u32> {
        down::remaining_weight(self.docker().await?, &self.project, pool).await
    }

    async fn adopt(&self, pool: &PoolSettings, consumers: ConsumerList<'_>) -> Result<()> {
        let Docker { observer, ownership, .. } = self.docker().await?;
        ownership.examine(&*observer.inventory().await?, pool, consumers).await;
        Ok(())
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
        let drained = async { down::release_project(self.docker().await?, pools, progress).await };
        vec![drained.await]
    }
}
