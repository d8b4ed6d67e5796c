//! The CPU and memory usage of pods, from the metrics API.

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use chrono::Utc;
use kube::{
    Client, Error,
    api::{ListParams, ObjectList, ObjectMeta},
    core::Request,
};
use reqwest::StatusCode;
use serde::Deserialize;

use super::{
    api::call_tolerating,
    pod::PodSummary,
    quantity::{ResourceList, ResourceTotals},
};
use crate::{
    model::ResourceUsage,
    workers::{replicas::ReplicaState, single_flight::SingleFlightCache},
};

/// metrics-server has new values only every 15 s or more.
const METRICS_MAX_AGE: Duration = Duration::from_secs(5);
/// Without a CPU limit, usage is a percentage of this many cores.
const CORES_WITHOUT_LIMIT: f64 = 1.0;

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct PodMetrics {
    metadata: ObjectMeta,
    containers: Option<Vec<ContainerMetrics>>,
}

#[derive(Clone, Deserialize)]
struct ContainerMetrics {
    usage: Option<ResourceList>,
}

type UsageByPod = HashMap<String, ResourceTotals>;

/// One listing of a namespace's pod metrics serves all of its pools.
pub struct PodMetricsCache {
    client: Client,
    url_path: String,
    latest: SingleFlightCache<Arc<UsageByPod>>,
}

impl PodMetricsCache {
    pub fn new(client: Client, namespace: &str) -> Self {
        let url_path = format!("/apis/metrics.k8s.io/v1beta1/namespaces/{namespace}/pods");
        Self { client, url_path, latest: SingleFlightCache::default() }
    }

    /// Returns the usage of each of `pods` that is running and has metrics.
    pub async fn usage_of(&self, pods: &[PodSummary]) -> Result<Vec<ResourceUsage>> {
        let usage_by_pod = self.latest.get(None, METRICS_MAX_AGE, || self.fetch()).await?;
        let running = pods.iter().filter(|pod| pod.state == ReplicaState::Running);
        let usage = running.filter_map(|pod| Some(to_usage(pod, usage_by_pod.get(&pod.name)?)));
        Ok(usage.collect())
    }

    async fn fetch(&self) -> Result<Arc<UsageByPod>> {
        let listing = async {
            let request = Request::new(&self.url_path).list(&ListParams::default());
            self.client
                .request::<ObjectList<PodMetrics>>(request.map_err(Error::BuildRequest)?)
                .await
        };
        let api_is_missing = [StatusCode::NOT_FOUND, StatusCode::SERVICE_UNAVAILABLE];
        let listing = call_tolerating(&api_is_missing, listing).await?.context(
            "the cluster's metrics API does not answer: install metrics-server, and try it with \
             `kubectl top pods`",
        )?;
        let mut usage_by_pod = UsageByPod::new();
        for pod in listing.items {
            let containers = pod.containers.into_iter().flatten();
            let usage =
                Vec::from_iter(containers.map(|container| container.usage.unwrap_or_default()));
            let name = pod.metadata.name.unwrap_or_default();
            usage_by_pod.insert(name, ResourceTotals::sum(usage.iter()));
        }
        Ok(Arc::new(usage_by_pod))
    }
}

fn to_usage(pod: &PodSummary, used: &ResourceTotals) -> ResourceUsage {
    let available_cores = pod.limits.cpu_cores.unwrap_or(CORES_WITHOUT_LIMIT);
    let available_bytes = pod.limits.memory_bytes.or(pod.requests.memory_bytes);
    ResourceUsage {
        // Kubernetes cannot tell when a pod began to consume, so its running time stands in.
        consuming_for: pod.started_at.and_then(|started| (Utc::now() - started).to_std().ok()),
        cpu: percentage(used.cpu_cores, Some(available_cores)),
        memory: percentage(used.memory_bytes, available_bytes),
        ..ResourceUsage::default()
    }
}

fn percentage(part: Option<f64>, whole: Option<f64>) -> Option<f64> {
    Some(100.0 * part? / whole?)
}
