//! Kubernetes as an [`Engine`].

use std::{sync::Arc, time::Duration};

use anyhow::{Result, bail, ensure};
use async_trait::async_trait;
use futures_util::future::join_all;
use tokio::sync::OnceCell;

use super::{
    check::check_workload, cluster::KubernetesCluster, namespace::NamespaceCache,
    scale::WorkloadScaleClient,
};
use crate::{
    config::{PoolSettings, ServiceRef, Settings, Workload, WorkloadKind},
    model::{Resource, ResourceUsage},
    workers::{
        ConsumerLookup, Discovery, Engine, LabelledService, LeaderFence, ProgressFn, Reconciler,
        labelled::ServiceSearch,
        replicas::{self, CadvisorQuery, ReplicaReconciler},
    },
};

const SEARCH_TIMED_OUT: &str =
    "Kubernetes does not answer in time: check it with `kubectl get pods`";
/// A pool that was removed has no `start_timeout`, so none of its pods counts as late.
const NO_START_TIMEOUT: Duration = Duration::MAX;

#[derive(Default)]
pub struct KubernetesEngine {
    cluster: OnceCell<KubernetesCluster>,
    // Each kind has a search of its own, because a Role may grant access to only one of them.
    deployment_search: ServiceSearch,
    stateful_set_search: ServiceSearch,
}

impl KubernetesEngine {
    /// Connects on first use. `None` selects the namespace of the kubeconfig's context.
    async fn namespace(&self, name: Option<&str>) -> Result<Arc<NamespaceCache>> {
        let cluster = self.cluster.get_or_try_init(|| Box::pin(KubernetesCluster::connect()));
        Ok(cluster.await?.namespace(name))
    }

    async fn scale_client(
        &self,
        workload: &Workload,
        start_timeout: Duration,
    ) -> Result<WorkloadScaleClient> {
        let namespace = self.namespace(workload.namespace.as_deref()).await?;
        Ok(WorkloadScaleClient::new(namespace, workload.clone(), start_timeout))
    }

    async fn annotated_workloads(
        &self,
        settings: &Settings,
        kind: WorkloadKind,
    ) -> Result<Vec<LabelledService>> {
        let Some(namespace) = &settings.namespace else { return Ok(Vec::new()) };
        self.namespace(Some(namespace)).await?.annotated_workloads(kind).await
    }

    async fn release_workload(
        &self,
        workload: Workload,
        drain_timeout: Duration,
        progress: ProgressFn,
    ) -> Result<u32> {
        let mut client = self.scale_client(&workload, NO_START_TIMEOUT).await?;
        let service = ServiceRef::Kubernetes(workload);
        replicas::release(&mut client, &service, drain_timeout, progress).await
    }
}

#[async_trait]
impl Engine for KubernetesEngine {
    async fn discover(&self, settings: &Settings) -> Discovery {
        let deployments = self.annotated_workloads(settings, WorkloadKind::Deployment);
        let stateful_sets = self.annotated_workloads(settings, WorkloadKind::StatefulSet);
        let (mut discovery, stateful_sets) = tokio::join!(
            self.deployment_search.run(deployments, SEARCH_TIMED_OUT),
            self.stateful_set_search.run(stateful_sets, SEARCH_TIMED_OUT),
        );
        discovery.found.extend(stateful_sets.found);
        discovery.failures.extend(stateful_sets.failures);
        discovery
    }

    fn discovery_is_opt_in(&self) -> bool {
        true
    }

    async fn reconciler(
        &self,
        pool: &PoolSettings,
        fence: Arc<dyn LeaderFence>,
        consumers: Arc<dyn ConsumerLookup>,
    ) -> Result<Box<dyn Reconciler>> {
        let client = self.scale_client(&pool_workload(pool)?, pool.start_timeout).await?;
        Ok(Box::new(ReplicaReconciler::new(Box::new(client), pool, fence, consumers)))
    }

    async fn check(&self, pool: &PoolSettings) -> Result<Vec<String>> {
        let workload = pool_workload(pool)?;
        let mut client = self.scale_client(&workload, pool.start_timeout).await?;
        let mut warnings = replicas::check(&mut client, pool).await?;
        let namespace = self.namespace(workload.namespace.as_deref()).await?;
        warnings.extend(check_workload(&namespace, &workload).await?);
        Ok(warnings)
    }

    fn unsupported_resource(&self, pool: &PoolSettings, resource: Resource) -> Option<String> {
        if matches!(resource, Resource::Cpu | Resource::Memory) {
            return None;
        }
        let workload = pool_workload(pool).ok()?;
        let mut selector = format!("pod=~\"{}-.*\"", workload.name);
        if let Some(namespace) = &workload.namespace {
            selector = format!("namespace=\"{namespace}\",{selector}");
        }
        Some(CadvisorQuery { resource, selector, worker_label: "pod" }.advice("Kubernetes"))
    }

    async fn check_usage(&self, pool: &PoolSettings, resource: Resource) -> Result<()> {
        let workload = pool_workload(pool)?;
        let usage = self.usage(pool).await?;
        ensure!(
            resource != Resource::Memory || usage.iter().all(|pod| pod.memory.is_some()),
            "it is a percentage of the memory limit, or else of the request: \
             give each container of {workload} one"
        );
        Ok(())
    }

    async fn usage(&self, pool: &PoolSettings) -> Result<Vec<ResourceUsage>> {
        let workload = pool_workload(pool)?;
        let namespace = self.namespace(workload.namespace.as_deref()).await?;
        let pods = namespace.pods_of(&workload).await?;
        namespace.metrics.usage_of(&pods).await
    }

    async fn release(
        &self,
        _: &str,
        service: Option<&ServiceRef>,
        drain_timeout: Duration,
    ) -> Result<u32> {
        let workload = service_workload(service)?;
        self.release_workload(workload, drain_timeout, |line| tracing::info!("{line}")).await
    }

    async fn remaining(&self, _: &str, service: Option<&ServiceRef>) -> Result<u32> {
        let workload = service_workload(service)?;
        let mut client = self.scale_client(&workload, NO_START_TIMEOUT).await?;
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
            let Ok(workload) = pool_workload(pool) else { continue };
            releases.push(self.release_workload(workload, pool.drain_timeout, progress));
        }
        join_all(releases).await
    }
}

/// Fails for a pool of another engine.
fn pool_workload(pool: &PoolSettings) -> Result<Workload> {
    service_workload(pool.target.service_ref().as_ref())
}

fn service_workload(service: Option<&ServiceRef>) -> Result<Workload> {
    match service {
        Some(ServiceRef::Kubernetes(workload)) => Ok(workload.clone()),
        _ => bail!("the pool's workers are not on Kubernetes"),
    }
}
