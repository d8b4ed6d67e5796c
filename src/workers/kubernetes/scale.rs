//! Reads and writes the replica count of one workload.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use async_trait::async_trait;
use chrono::Utc;
use futures_util::future::try_join_all;
use kube::api::Patch;
use serde_json::json;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::{
    api::{call_unless_stale, patch_params},
    event::record_scaling_event,
    namespace::NamespaceCache,
    observe::observe_workload,
    pod::{DELETION_COST_ANNOTATION, PodSummary},
    reflector::ByName,
    workload::WorkloadSummary,
};
use crate::{
    config::Workload,
    workers::replicas::{
        FenceCheck, NotScalable, ObservedReplicas, RemovalOrder, ScaleClient, ScaleRecord,
        ScaleUpdate,
    },
};

/// The longest time between two observations.
const RESYNC_INTERVAL: Duration = Duration::from_secs(2);
/// Watch events come in bursts, and each wakes every pool of the namespace. This delay lets one
/// observation cover a whole burst.
const DEBOUNCE_DELAY: Duration = Duration::from_millis(50);
/// Conflicts are common, because every change of a workload's status also changes its version.
const MAX_SCALE_ATTEMPTS: usize = 5;

pub struct WorkloadScaleClient {
    namespace: Arc<NamespaceCache>,
    workload: Workload,
    start_timeout: Duration,
    changes: watch::Receiver<()>,
    /// The workload's uid at the last observation.
    uid: String,
}

#[async_trait]
impl ScaleClient for WorkloadScaleClient {
    async fn observe(&mut self) -> Result<ObservedReplicas> {
        self.changes.mark_unchanged();
        let Self { namespace, workload, .. } = &*self;
        let summary = namespace.find_workload(workload).await?.ok_or_else(|| {
            NotScalable(format!(
                "namespace `{0}` has no {workload}: apply it, or take its name from \
                 `kubectl -n {0} get {1}`",
                namespace.name,
                workload.kind.key(),
            ))
        })?;
        let pods = namespace.pods_of(workload).await?;
        let observed = ObservedReplicas {
            record: namespace.records.get(workload, &summary.uid).await?,
            blocked_by: namespace.competing_autoscaler(workload).await?,
            ..observe_workload(workload.kind, &summary, &pods, self.start_timeout, Utc::now())
        };
        self.uid = summary.uid;
        Ok(observed)
    }

    /// The count and the record cannot be written atomically. The count is raised before the record
    /// is written, and lowered after it. So wherever the sequence is interrupted, a zero that
    /// queuepace set is never mistaken for a stop by the operator.
    async fn apply(
        &mut self,
        observed: &ObservedReplicas,
        update: &ScaleUpdate,
        fence: FenceCheck<'_>,
    ) -> Result<()> {
        if update.count > observed.count {
            let scaled = self.set_count(observed.count, update.count, fence).await?;
            if !scaled {
                return Ok(());
            }
        }
        if update.record != observed.record {
            if !fence.passes().await {
                return Ok(());
            }
            self.set_record(update.record).await?;
        }
        if update.count < observed.count {
            if observed.removal_order == RemovalOrder::Selectable && update.count > 0 {
                self.lower_deletion_cost(&update.victims, fence).await?;
            }
            self.set_count(observed.count, update.count, fence).await?;
        }
        Ok(())
    }

    async fn changed(&mut self) {
        timeout(RESYNC_INTERVAL, self.changes.changed()).await.ok();
        sleep(DEBOUNCE_DELAY).await;
    }
}

impl WorkloadScaleClient {
    /// A pod that is still pending after `start_timeout` is reported as stuck.
    pub fn new(
        namespace: Arc<NamespaceCache>,
        workload: Workload,
        start_timeout: Duration,
    ) -> Self {
        let changes = namespace.subscribe();
        Self { namespace, workload, start_timeout, changes, uid: String::new() }
    }

    /// Changes the replica count only if it is still `from`. Returns whether it was changed.
    async fn set_count(&self, from: u32, to: u32, fence: FenceCheck<'_>) -> Result<bool> {
        let name = &self.workload.name;
        let api = self.namespace.workload_api(self.workload.kind);
        for _ in 0..MAX_SCALE_ATTEMPTS {
            let Some(scale) = call_unless_stale(api.get_scale(name)).await? else {
                return Ok(false);
            };
            // At zero, the scale has no `replicas` field.
            let current_count = scale.spec.and_then(|spec| spec.replicas).unwrap_or(0);
            if u32::try_from(current_count) != Ok(from) || !fence.passes().await {
                return Ok(false);
            }
            let patch = Patch::Merge(json!({
                "metadata": { "resourceVersion": scale.metadata.resource_version },
                "spec": { "replicas": to },
            }));
            if call_unless_stale(api.patch_scale(name, &patch_params(), &patch)).await?.is_some() {
                self.after_scaling(from, to).await;
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn after_scaling(&self, from: u32, to: u32) {
        let Self { namespace, workload, uid, .. } = self;
        // The workload has been scaled, so a failure to record the Event is only logged.
        if let Err(error) = record_scaling_event(namespace, workload, uid, from, to).await {
            tracing::warn!("cannot record an Event for {workload}: {error:#}");
        }
        let count_has_changed = |workloads: &ByName<WorkloadSummary>| {
            workloads.get(&workload.name).is_none_or(|summary| summary.replica_count != from)
        };
        namespace.workloads(workload.kind).wait_for_write(count_has_changed).await;
    }

    async fn set_record(&self, record: Option<ScaleRecord>) -> Result<()> {
        let Self { namespace, workload, uid, .. } = self;
        let existing_uids = namespace
            .workloads(workload.kind)
            .read(|workloads| workloads.values().map(|summary| summary.uid.clone()).collect())
            .await?;
        namespace.records.set(workload, uid, record, &existing_uids).await
    }

    /// Gives the victims a lower deletion cost than any other pod, so that the ReplicaSet removes
    /// them first. Another pod may still have a low cost from a time when it was idle.
    async fn lower_deletion_cost(&self, victims: &[String], fence: FenceCheck<'_>) -> Result<()> {
        let mut pods = self.namespace.pods_of(&self.workload).await?;
        pods.retain(|pod| !pod.is_terminating());
        let survivors = pods.iter().filter(|pod| !victims.contains(&pod.name));
        // A pod without the annotation, such as any new pod, has a cost of zero.
        let lowest_survivor_cost = survivors.map(|pod| pod.deletion_cost).fold(0, i32::min);
        let victim_cost = lowest_survivor_cost.saturating_sub(1);
        let needs_patch =
            |pod: &PodSummary| victims.contains(&pod.name) && pod.deletion_cost > victim_cost;
        pods.retain(needs_patch);
        if pods.is_empty() || !fence.passes().await {
            return Ok(());
        }

        let api = self.namespace.pod_api();
        let params = patch_params();
        let patch = Patch::Merge(json!({
            "metadata": { "annotations": { DELETION_COST_ANNOTATION: victim_cost.to_string() } },
        }));
        let patches =
            pods.iter().map(|pod| call_unless_stale(api.patch(&pod.name, &params, &patch)));
        try_join_all(patches).await?;
        let all_are_patched = |cached: &ByName<PodSummary>| {
            !pods.iter().filter_map(|pod| cached.get(&pod.name)).any(needs_patch)
        };
        self.namespace.pods.wait_for_write(all_are_patched).await;
        Ok(())
    }
}
