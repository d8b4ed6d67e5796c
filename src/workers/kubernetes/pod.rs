//! The fields that queuepace reads from a pod, and the summary that it keeps.

use std::{net::IpAddr, time::Duration};

use chrono::{DateTime, Utc};
use k8s_openapi::{
    api::core::v1::{ContainerState, PodCondition, PodIP},
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::{ResourceExt, api::Object};
use serde::Deserialize;

use super::{
    quantity::{ResourceList, ResourceTotals},
    reflector::ObjectSummary,
};
use crate::{
    config::{Workload, WorkloadKind},
    model::WorkerWarning,
    workers::replicas::ReplicaState,
};

/// Among pods of equal rank, a ReplicaSet first removes those with the lowest deletion cost.
pub const DELETION_COST_ANNOTATION: &str = "controller.kubernetes.io/pod-deletion-cost";

/// The default of `terminationGracePeriodSeconds`.
const DEFAULT_GRACE_PERIOD: Duration = Duration::from_secs(30);

// The order in which a ReplicaSet removes its pods.
pub const RANK_NOT_CREATED: i64 = -1;
const RANK_UNSCHEDULED: i64 = 0;
const RANK_PENDING: i64 = 1;
const RANK_UNKNOWN: i64 = 2;
const RANK_NOT_READY: i64 = 3;
const RANK_READY: i64 = 4;

pub type PodObject = Object<PodSpec, PodStatus>;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    node_name: Option<String>,
    termination_grace_period_seconds: Option<i64>,
    containers: Vec<PodContainer>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct PodContainer {
    resources: ResourceRequirements,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct ResourceRequirements {
    limits: ResourceList,
    requests: ResourceList,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodStatus {
    phase: PodPhase,
    conditions: Vec<PodCondition>,
    init_container_statuses: Vec<PodContainerStatus>,
    container_statuses: Vec<PodContainerStatus>,
    #[serde(rename = "podIPs")]
    pod_ips: Vec<PodIP>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
enum PodPhase {
    Running,
    Succeeded,
    Failed,
    Unknown,
    #[default]
    #[serde(other)]
    Pending,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct PodContainerStatus {
    state: ContainerState,
}

#[derive(Clone, PartialEq)]
pub struct PodSummary {
    pub name: String,
    owner: PodOwner,
    /// Tells the ReplicaSets of a Deployment apart.
    pub template_hash: String,
    pub state: ReplicaState,
    /// A ReplicaSet removes the pods with the lowest rank first.
    pub rank: i64,
    pub deletion_cost: i32,
    pub addresses: Vec<IpAddr>,
    pub grace_period: Duration,
    pub created_at: DateTime<Utc>,
    /// When the newest running container started. `None` if no container is running.
    pub started_at: Option<DateTime<Utc>>,
    /// When the grace period of a terminating pod ends. `None` if the pod is not terminating.
    pub kill_at: Option<DateTime<Utc>>,
    pub limits: ResourceTotals,
    pub requests: ResourceTotals,
}

#[derive(Clone, PartialEq)]
struct PodOwner {
    kind: WorkloadKind,
    name: String,
}

impl PodSummary {
    pub fn belongs_to(&self, workload: &Workload) -> bool {
        self.owner.kind == workload.kind && self.owner.name == workload.name
    }

    pub fn is_terminating(&self) -> bool {
        self.kill_at.is_some()
    }
}

impl ObjectSummary for PodSummary {
    type Object = PodObject;

    /// Skips a pod that has ended, or that belongs to neither a Deployment nor a StatefulSet.
    fn from_object(pod: &PodObject) -> Option<Self> {
        let no_status = PodStatus::default();
        let status = pod.status.as_ref().unwrap_or(&no_status);
        let template_hash = pod.labels().get("pod-template-hash").cloned().unwrap_or_default();
        let deletion_cost = pod.annotations().get(DELETION_COST_ANNOTATION);
        let kill_at = pod.metadata.deletion_timestamp.as_ref().and_then(to_utc);
        let resources = pod.spec.containers.iter().map(|container| &container.resources);
        Some(Self {
            name: pod.name_any(),
            owner: owner_of(pod, &template_hash)?,
            template_hash,
            state: if kill_at.is_some() { ReplicaState::Draining } else { status.replica_state() },
            rank: removal_rank(&pod.spec, status)?,
            deletion_cost: deletion_cost.and_then(|cost| cost.parse().ok()).unwrap_or(0),
            addresses: status.pod_ips.iter().filter_map(|entry| entry.ip.parse().ok()).collect(),
            grace_period: pod.spec.grace_period(),
            created_at: to_utc(pod.metadata.creation_timestamp.as_ref()?)?,
            started_at: status.last_container_start(),
            kill_at,
            limits: ResourceTotals::sum(resources.clone().map(|resources| &resources.limits)),
            requests: ResourceTotals::sum(resources.map(|resources| &resources.requests)),
        })
    }
}

impl PodSpec {
    pub fn grace_period(&self) -> Duration {
        match self.termination_grace_period_seconds {
            Some(seconds @ 0..) => Duration::from_secs(seconds as u64),
            _ => DEFAULT_GRACE_PERIOD,
        }
    }
}

impl PodStatus {
    /// The state of a pod that is not terminating.
    fn replica_state(&self) -> ReplicaState {
        if let Some(scheduled) = self.condition("PodScheduled")
            && scheduled.status == "False"
        {
            let cause = scheduled.message.clone().unwrap_or_default();
            return ReplicaState::Stuck(WorkerWarning::Unschedulable(cause));
        }
        let containers = self.init_container_statuses.iter().chain(&self.container_statuses);
        // Of several causes, the first in alphabetical order is shown, so the warning is stable.
        let failure = containers.filter_map(|container| failure_cause(&container.state)).min();
        match failure {
            Some(cause) => cannot_start(cause),
            None if self.phase == PodPhase::Running => ReplicaState::Running,
            None => ReplicaState::Starting,
        }
    }

    fn condition(&self, name: &str) -> Option<&PodCondition> {
        self.conditions.iter().find(|condition| condition.type_ == name)
    }

    fn last_container_start(&self) -> Option<DateTime<Utc>> {
        let containers = self.container_statuses.iter();
        let running = containers.filter_map(|container| container.state.running.as_ref());
        running.filter_map(|running| to_utc(running.started_at.as_ref()?)).max()
    }
}

pub fn cannot_start(cause: &str) -> ReplicaState {
    let message = format!("{cause}: see `kubectl get events` and the pods' logs");
    ReplicaState::Stuck(WorkerWarning::CannotStart(message))
}

fn owner_of(pod: &PodObject, template_hash: &str) -> Option<PodOwner> {
    let controller = pod.owner_references().iter().find(|owner| owner.controller == Some(true))?;
    match controller.kind.as_str() {
        "StatefulSet" => {
            Some(PodOwner { kind: WorkloadKind::StatefulSet, name: controller.name.clone() })
        }
        // A Deployment names each ReplicaSet after itself and the hash of the pod template.
        "ReplicaSet" => {
            let deployment = controller.name.strip_suffix(&format!("-{template_hash}"))?;
            Some(PodOwner { kind: WorkloadKind::Deployment, name: deployment.into() })
        }
        _ => None,
    }
}

/// Returns `None` for a pod that has ended.
fn removal_rank(spec: &PodSpec, status: &PodStatus) -> Option<i64> {
    let is_ready = status.condition("Ready").is_some_and(|ready| ready.status == "True");
    match status.phase {
        PodPhase::Succeeded | PodPhase::Failed => None,
        _ if spec.node_name.is_none() => Some(RANK_UNSCHEDULED),
        PodPhase::Pending => Some(RANK_PENDING),
        PodPhase::Unknown => Some(RANK_UNKNOWN),
        PodPhase::Running if is_ready => Some(RANK_READY),
        PodPhase::Running => Some(RANK_NOT_READY),
    }
}

/// Explains why a container is not running, unless it is starting normally.
///
/// The kubelet alternates between several reasons for one cause. They map to the same text, so
/// that the warning does not change while its cause lasts.
fn failure_cause(container: &ContainerState) -> Option<&str> {
    const KEEPS_EXITING: &str = "it keeps exiting";
    let waiting_reason = container.waiting.as_ref().and_then(|waiting| waiting.reason.as_deref());
    let exited_with_error = container.terminated.as_ref().is_some_and(|exit| exit.exit_code != 0);
    match waiting_reason {
        Some("ContainerCreating" | "PodInitializing") => None,
        Some("ErrImagePull" | "ImagePullBackOff") => Some("its image cannot be pulled"),
        Some("CrashLoopBackOff") => Some(KEEPS_EXITING),
        Some(reason) => Some(reason),
        None if exited_with_error => Some(KEEPS_EXITING),
        None => None,
    }
}

fn to_utc(Time(timestamp): &Time) -> Option<DateTime<Utc>> {
    DateTime::from_timestamp(timestamp.as_second(), 0)
}
