//! The fields that queuepace reads from a Deployment or a StatefulSet, and the summary that it keeps.

use std::{collections::HashMap, time::Duration};

use k8s_openapi::{
    api::apps::v1::{Deployment, DeploymentCondition, StatefulSet, StatefulSetOrdinals},
    apimachinery::pkg::apis::meta::v1::{FieldsV1, ManagedFieldsEntry},
};
use kube::{
    ResourceExt,
    api::{ApiResource, Object},
};
use serde::Deserialize;

use super::{pod::PodSpec, reflector::ObjectSummary};
use crate::config::{LABEL_PREFIX, WorkloadKind};

/// The field managers of tools that apply manifests without server-side apply. Any other manager
/// that does not use server-side apply is assumed to be a person.
const CLIENT_SIDE_DEPLOY_TOOLS: [&str; 4] =
    ["kubectl-client-side-apply", "kubectl-replace", "helm", "argocd-controller"];

pub type WorkloadObject = Object<WorkloadSpec, WorkloadStatus>;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WorkloadSpec {
    replicas: u32,
    template: PodTemplate,
    // Only a StatefulSet has the remaining fields.
    ordinals: StatefulSetOrdinals,
    pod_management_policy: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct PodTemplate {
    spec: PodSpec,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct WorkloadStatus {
    /// The conditions of a StatefulSet have the same form as those of a Deployment.
    conditions: Vec<DeploymentCondition>,
}

#[derive(Clone, Default, PartialEq)]
pub struct WorkloadSummary {
    pub uid: String,
    pub replica_count: u32,
    pub count_from_manifest: bool,
    pub grace_period: Duration,
    /// Only the `queuepace.*` annotations.
    pub annotations: HashMap<String, String>,
    /// Why the workload's controller cannot create pods, such as an exceeded quota.
    pub creation_failure: Option<String>,
    /// The number in the name of a StatefulSet's first pod.
    pub first_ordinal: i64,
    /// Whether a StatefulSet starts and stops only one pod at a time.
    pub ordered_ready: bool,
}

impl ObjectSummary for WorkloadSummary {
    type Object = WorkloadObject;

    fn from_object(workload: &WorkloadObject) -> Option<Self> {
        let spec = &workload.spec;
        let annotations = workload
            .annotations()
            .iter()
            .filter(|(key, _)| key.starts_with(LABEL_PREFIX))
            .map(|(key, value)| (key.clone(), value.clone()));
        Some(Self {
            uid: workload.uid()?,
            replica_count: spec.replicas,
            // The manager that last set the replica count owns that field.
            count_from_manifest: workload
                .managed_fields()
                .iter()
                .any(|entry| owns_replica_count(entry) && is_deploy_tool(entry)),
            grace_period: spec.template.spec.grace_period(),
            annotations: annotations.collect(),
            creation_failure: workload.status.as_ref().and_then(creation_failure),
            first_ordinal: spec.ordinals.start.unwrap_or(0).into(),
            ordered_ready: spec.pod_management_policy.as_deref() == Some("OrderedReady"),
        })
    }
}

pub fn workload_resource(kind: WorkloadKind) -> ApiResource {
    match kind {
        WorkloadKind::Deployment => ApiResource::erase::<Deployment>(&()),
        WorkloadKind::StatefulSet => ApiResource::erase::<StatefulSet>(&()),
    }
}

fn owns_replica_count(entry: &ManagedFieldsEntry) -> bool {
    // The set of managed fields is a tree that mirrors the object, so it has no fixed type.
    let Some(FieldsV1(fields)) = &entry.fields_v1 else { return false };
    fields.pointer("/f:spec/f:replicas").is_some()
}

fn is_deploy_tool(entry: &ManagedFieldsEntry) -> bool {
    let used_scale_subresource = entry.subresource.is_some();
    let used_server_side_apply = entry.operation.as_deref() == Some("Apply");
    let manager = entry.manager.as_deref().unwrap_or_default();
    !used_scale_subresource
        && (used_server_side_apply || CLIENT_SIDE_DEPLOY_TOOLS.contains(&manager))
}

fn creation_failure(status: &WorkloadStatus) -> Option<String> {
    let failure = status.conditions.iter().find(|condition| condition.type_ == "ReplicaFailure")?;
    if failure.status != "True" {
        return None;
    }
    // The message starts with the name of a pod, which differs on each attempt.
    let message = failure.message.as_deref().unwrap_or_default();
    let cause = message.split_once(": ").map_or(message, |(_pod, cause)| cause);
    Some(cause.into())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_stateful_set_and_a_quota_failure_are_read_from_their_fields() {
        let object = json!({
            "metadata": { "uid": "u" },
            "spec": {
                "replicas": 2,
                "ordinals": { "start": 5 },
                "podManagementPolicy": "OrderedReady",
                "template": { "spec": { "terminationGracePeriodSeconds": 90 } },
            },
            "status": { "conditions": [{
                "type": "ReplicaFailure",
                "status": "True",
                "message": "pods \"w-x\" is forbidden: exceeded quota: shop",
            }] },
        });
        let summary =
            WorkloadSummary::from_object(&serde_json::from_value(object).unwrap()).unwrap();
        assert_eq!(summary.replica_count, 2);
        assert_eq!(summary.first_ordinal, 5);
        assert!(summary.ordered_ready);
        assert_eq!(summary.grace_period, Duration::from_secs(90));
        assert_eq!(summary.creation_failure.as_deref(), Some("exceeded quota: shop"));
    }
}
