//! What is kept of each kind of object.

use std::{collections::HashMap, net::IpAddr, time::Duration};

use chrono::{DateTime, Utc};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{ResourceExt, api::DynamicObject};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::api::{items, text};
use crate::{
    config::WorkloadKind,
    model::WorkerWarning,
    workers::replicas::{Mark, State},
};

pub const COST: &str = "controller.kubernetes.io/pod-deletion-cost";

/// They apply manifests, though not on the server's side. Any other writer is taken for a person.
const DEPLOYERS: [&str; 4] =
    ["kubectl-client-side-apply", "kubectl-replace", "helm", "argocd-controller"];

/// A Deployment or a StatefulSet.
#[derive(Clone, Default, PartialEq)]
pub struct Controller {
    pub uid: String,
    pub count: u32,
    pub deployed: bool,
    pub grace: Duration,
    pub annotations: HashMap<String, String>,
    /// Why it cannot make pods, as under a quota.
    pub refusal: Option<String>,
    /// These two are a StatefulSet's.
    pub first_ordinal: i64,
    pub ordered: bool,
}

pub fn controller(object: &DynamicObject) -> Option<Controller> {
    let spec = &object.data["spec"];
    let ours = object.annotations().iter().filter(|(key, _)| key.starts_with("queuepace."));
    let failure = condition(object, "ReplicaFailure").filter(|it| it["status"] == "True");
    // Whoever set the count last owns its field.
    let deployed = object.managed_fields().iter().any(|entry| {
        entry.fields_v1.as_ref().is_some_and(|it| !it.0["f:spec"]["f:replicas"].is_null())
            && entry.subresource.is_none()
            && (entry.operation.as_deref() == Some("Apply")
                || DEPLOYERS.contains(&entry.manager.as_deref().unwrap_or_default()))
    });
    Some(Controller {
        uid: object.uid()?,
        count: count(object),
        deployed,
        grace: grace(&spec["template"]["spec"]),
        annotations: ours.map(|(key, value)| (key.clone(), value.clone())).collect(),
        // It begins with the name of a pod, which is another at each try.
        refusal: failure.and_then(|it| text(&it["message"]).splitn(2, ": ").last().map(Into::into)),
        first_ordinal: spec["ordinals"]["start"].as_i64().unwrap_or(0),
        ordered: spec["podManagementPolicy"] == "OrderedReady",
    })
}

/// Of a workload or of its scale, which at zero has no such field.
pub fn count(object: &DynamicObject) -> u32 {
    object.data["spec"]["replicas"].as_u64().unwrap_or(0) as u32
}

#[derive(Clone, PartialEq)]
pub struct Pod {
    pub owner: (WorkloadKind, String),
    /// Tells a Deployment's ReplicaSets apart.
    pub template: String,
    pub state: State,
    /// A ReplicaSet removes the lowest first, and only among equals goes by `cost`.
    pub rank: i64,
    pub cost: i32,
    /// None of its containers runs.
    pub down: bool,
    pub addresses: Vec<IpAddr>,
    pub grace: Duration,
    pub created: DateTime<Utc>,
    pub started: Option<DateTime<Utc>>,
    /// When its grace period ends.
    pub deadline: Option<DateTime<Utc>>,
    /// What its use is a percentage of, in cores and in bytes.
    pub cpu: Option<f64>,
    pub memory: Option<f64>,
}

/// `None` for one that has ended, or that is of neither kind of workload.
pub fn pod(object: &DynamicObject) -> Option<Pod> {
    let (spec, status) = (&object.data["spec"], &object.data["status"]);
    let owner = object.owner_references().iter().find(|owner| owner.controller == Some(true))?;
    let template = object.labels().get("pod-template-hash").cloned().unwrap_or_default();
    let owner = match &*owner.kind {
        "StatefulSet" => (WorkloadKind::StatefulSet, owner.name.clone()),
        "ReplicaSet" => {
            (WorkloadKind::Deployment, owner.name.strip_suffix(&format!("-{template}"))?.into())
        }
        _ => return None,
    };
    let ready = condition(object, "Ready").is_some_and(|it| it["status"] == "True");
    let rank = match text(&status["phase"]) {
        "Succeeded" | "Failed" => return None,
        _ if spec["nodeName"].is_null() => 0,
        "Running" => 3 + i64::from(ready),
        "Unknown" => 2,
        _ => 1,
    };
    let starts = items(&status["containerStatuses"]).map(|it| &it["state"]["running"]["startedAt"]);
    let started = starts.filter_map(|time| text(time).parse().ok()).max();
    let total = |kind: &str, resource: &str| -> Option<f64> {
        items(&spec["containers"]).map(|it| quantity(&it["resources"][kind][resource])).sum()
    };
    let time = |time: &Option<Time>| DateTime::from_timestamp(time.as_ref()?.0.as_second(), 0);
    Some(Pod {
        owner,
        template,
        state: state(object),
        rank,
        cost: object.annotations().get(COST).and_then(|cost| cost.parse().ok()).unwrap_or(0),
        down: started.is_none(),
        addresses: items(&status["podIPs"]).filter_map(|it| text(&it["ip"]).parse().ok()).collect(),
        grace: grace(spec),
        created: time(&object.metadata.creation_timestamp)?,
        started,
        deadline: time(&object.metadata.deletion_timestamp),
        cpu: total("limits", "cpu"),
        memory: total("limits", "memory").or(total("requests", "memory")),
    })
}

fn state(pod: &DynamicObject) -> State {
    let status = &pod.data["status"];
    let unplaced = condition(pod, "PodScheduled").filter(|it| it["status"] == "False");
    let containers =
        items(&status["initContainerStatuses"]).chain(items(&status["containerStatuses"]));
    let failure = containers.filter_map(|container| {
        let (waits, ended) = (&container["state"]["waiting"], &container["state"]["terminated"]);
        // One cause has several names in turn.
        match waits["reason"].as_str() {
            Some("ContainerCreating" | "PodInitializing") => None,
            Some("ErrImagePull" | "ImagePullBackOff") => Some("its image cannot be pulled"),
            Some("CrashLoopBackOff") => Some("it keeps exiting"),
            None => ended["exitCode"].as_i64().filter(|it| *it != 0).map(|_| "it keeps exiting"),
            reason => reason,
        }
    });
    match (unplaced, failure.min()) {
        _ if pod.metadata.deletion_timestamp.is_some() => State::Draining,
        (Some(why), _) => State::Stuck(WorkerWarning::Unplaced(text(&why["message"]).into())),
        (_, Some(cause)) => failing(cause),
        _ if status["phase"] == "Running" => State::Running,
        _ => State::Starting,
    }
}

pub fn failing(cause: &str) -> State {
    State::Stuck(WorkerWarning::CannotStart(format!(
        "{cause}: see `kubectl get events` and the pods' logs"
    )))
}

/// The kind and name of the workload that an HPA or a ScaledObject scales.
pub fn rival(object: &DynamicObject) -> Option<(String, String)> {
    let (target, notes) = (&object.data["spec"]["scaleTargetRef"], object.annotations());
    let paused = notes.get("autoscaling.keda.sh/paused").is_some_and(|it| it == "true")
        && !notes.contains_key("autoscaling.keda.sh/paused-replicas");
    let kind = target["kind"].as_str().unwrap_or("Deployment");
    (!paused).then(|| (kind.to_lowercase(), text(&target["name"]).into()))
}

/// A workload's mark. One that is made again under the same name begins without.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub uid: String,
    #[serde(flatten)]
    pub mark: Mark,
}

pub fn entries(map: &DynamicObject) -> Option<HashMap<String, Entry>> {
    let entry =
        |(key, json): (&String, _)| Some((key.clone(), serde_json::from_str(text(json)).ok()?));
    Some(map.data["data"].as_object()?.iter().filter_map(entry).collect())
}

fn condition<'a>(object: &'a DynamicObject, name: &str) -> Option<&'a Value> {
    items(&object.data["status"]["conditions"]).find(|condition| condition["type"] == name)
}

fn grace(spec: &Value) -> Duration {
    Duration::from_secs(spec["terminationGracePeriodSeconds"].as_u64().unwrap_or(30))
}

/// Such as "250m", "128Mi" or "1e3".
pub fn quantity(value: &Value) -> Option<f64> {
    let scaled = |base: f64, lowest: i32, suffixes: &[&str]| {
        (lowest..).zip(suffixes).find_map(|(power, suffix)| {
            Some(text(value).strip_suffix(suffix)?.parse::<f64>().ok()? * base.powi(power))
        })
    };
    scaled(1000.0, -3, &["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]).or(scaled(
        1024.0,
        1,
        &["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"],
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_are_read_in_each_of_their_forms() {
        for (text, value) in [
            ("250m", 0.25),
            ("2", 2.0),
            ("5000000n", 0.005),
            ("1e3", 1e3),
            ("1.5Ki", 1536.0),
            ("1G", 1e9),
        ] {
            assert!((quantity(&text.into()).unwrap() / value - 1.0).abs() < 1e-9, "{text}");
        }
        assert_eq!(quantity(&Value::Null), None);
    }
}
