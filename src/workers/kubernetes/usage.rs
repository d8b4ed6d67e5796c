//! What pods use of CPU and memory, from the metrics API.

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::{Result, anyhow};
use chrono::Utc;
use kube::{Error, ResourceExt, api::ListParams};

use super::{
    Kubernetes, Namespace,
    api::{POD_METRICS, call, items},
    objects::{Pod, quantity},
};
use crate::{
    config::Workload,
    model::ResourceUsage,
    workers::{replicas::State, single_flight::SingleFlightCache},
};

/// metrics-server has new values only every 15 s or more.
const FRESH: Duration = Duration::from_secs(5);

/// By pod: cores and bytes.
type Samples = HashMap<String, [Option<f64>; 2]>;

/// One listing serves all of a namespace's pools.
pub type Latest = SingleFlightCache<Arc<Samples>>;

impl Kubernetes {
    /// Returns the usage of each running pod that has metrics.
    pub async fn usage(&self, workload: &Workload) -> Result<Vec<ResourceUsage>> {
        let place = self.namespace(workload.namespace.as_deref());
        let mut pods = place.pods_of(workload).await?;
        pods.retain(|(_, pod)| pod.state == State::Running);
        let age = |pod: &Pod| (Utc::now() - pod.started?).to_std().ok();
        let samples = place.usage.get(None, FRESH, || place.samples()).await?;
        let percent = |used: Option<f64>, whole: Option<f64>| Some(100.0 * used? / whole?);
        let usage = pods.iter().filter_map(|(name, pod)| {
            let [cpu, memory] = *samples.get(name)?;
            let cpu = percent(cpu, pod.cpu.or(Some(1.0)));
            Some(ResourceUsage {
                consuming_for: age(pod),
                cpu,
                memory: percent(memory, pod.memory),
                ..ResourceUsage::default()
            })
        });
        Ok(usage.collect())
    }
}

impl Namespace {
    async fn samples(&self) -> Result<Arc<Samples>> {
        let listed = call(async {
            match self.api(POD_METRICS).list(&ListParams::default()).await {
                Err(Error::Api(status)) if matches!(status.code, 404 | 503) => Ok(None),
                outcome => outcome.map(Some),
            }
        });
        let listed = listed.await?.ok_or(anyhow!(
            "the cluster's metrics API does not answer: install metrics-server, and try it with \
             `kubectl top pods`"
        ))?;
        let samples = listed.into_iter().map(|pod| {
            let containers = items(&pod.data["containers"]);
            let total = |name| containers.clone().map(|it| quantity(&it["usage"][name])).sum();
            (pod.name_any(), ["cpu", "memory"].map(total))
        });
        Ok(Arc::new(samples.collect()))
    }
}
