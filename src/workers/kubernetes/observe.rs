//! Turns a workload and its pods into [`ObservedReplicas`].

use std::{collections::HashSet, time::Duration};

use chrono::{DateTime, TimeDelta, Utc};
use itertools::Itertools;

use super::{
    pod::{PodSummary, RANK_NOT_CREATED, cannot_start},
    workload::WorkloadSummary,
};
use crate::{
    config::WorkloadKind,
    model::Span,
    workers::replicas::{ObservedReplicas, RemovalOrder, Replica, ReplicaState},
};

/// A pod that still exists this long after the end of its grace period is on a lost node.
const LOST_POD_DELAY: TimeDelta = TimeDelta::seconds(30);
/// The rank of every pod during a rollout, when any of them may be removed first.
const RANK_DURING_ROLLOUT: i64 = 0;

/// Leaves `record` and `blocked_by` unset, because they come from other objects.
pub fn observe_workload(
    kind: WorkloadKind,
    workload: &WorkloadSummary,
    pods: &[PodSummary],
    start_timeout: Duration,
    now: DateTime<Utc>,
) -> ObservedReplicas {
    let is_lost = |pod: &PodSummary| pod.kill_at.is_some_and(|at| now - at >= LOST_POD_DELAY);
    let reachable_pods = pods.iter().filter(|pod| !is_lost(pod));
    let active_pods = pods.iter().filter(|pod| !pod.is_terminating());
    let grace_periods = active_pods.clone().map(|pod| pod.grace_period);
    let mut observed = ObservedReplicas {
        count: workload.replica_count,
        replicas: reachable_pods.map(|pod| to_replica(pod, start_timeout, now)).collect(),
        grace_period: grace_periods.fold(workload.grace_period, Duration::min),
        grace_period_setting: "terminationGracePeriodSeconds",
        count_from_manifest: workload.count_from_manifest,
        ..ObservedReplicas::default()
    };

    let placeholder_state = placeholder_state(workload, &observed.replicas);
    let is_rolling_out = !active_pods.map(|pod| &pod.template_hash).all_equal();
    match kind {
        WorkloadKind::StatefulSet => rank_by_ordinal(&mut observed, workload, placeholder_state),
        // In a rollout, each ReplicaSet removes its share of pods, whatever the state of the pods
        // in the other ReplicaSets.
        WorkloadKind::Deployment if is_rolling_out => {
            for replica in &mut observed.replicas {
                replica.rank = RANK_DURING_ROLLOUT;
            }
            observed.fill_with(Replica::placeholder(placeholder_state, RANK_DURING_ROLLOUT));
        }
        WorkloadKind::Deployment => {
            observed.removal_order = RemovalOrder::Selectable;
            observed.fill_with(Replica::placeholder(placeholder_state, RANK_NOT_CREATED));
        }
    }
    observed
}

fn to_replica(pod: &PodSummary, start_timeout: Duration, now: DateTime<Utc>) -> Replica {
    let is_overdue = (now - pod.created_at).to_std().is_ok_and(|age| age >= start_timeout);
    let state = match &pod.state {
        ReplicaState::Starting if is_overdue => cannot_start(&format!(
            "a pod is still pending after {}",
            Span(start_timeout.as_secs_f64())
        )),
        state => state.clone(),
    };
    Replica {
        name: pod.name.clone(),
        state,
        rank: pod.rank,
        // A pod that is merely overdue may still start at any moment, so this tests `pod.state`.
        has_no_process: pod.started_at.is_none() && matches!(pod.state, ReplicaState::Stuck(_)),
        addresses: pod.addresses.clone(),
    }
}

/// A pod that has yet to be created is expected to get stuck if an existing pod is stuck.
fn placeholder_state(workload: &WorkloadSummary, replicas: &[Replica]) -> ReplicaState {
    if let Some(cause) = &workload.creation_failure {
        return cannot_start(cause);
    }
    let stuck = replicas.iter().find(|replica| matches!(replica.state, ReplicaState::Stuck(_)));
    stuck.map_or(ReplicaState::Starting, |replica| replica.state.clone())
}

/// A StatefulSet removes the pod with the highest ordinal first, whatever its state. So the rank of
/// a pod is its negated ordinal.
fn rank_by_ordinal(
    observed: &mut ObservedReplicas,
    workload: &WorkloadSummary,
    placeholder_state: ReplicaState,
) {
    for replica in &mut observed.replicas {
        let ordinal = replica.name.rsplit('-').next().and_then(|suffix| suffix.parse::<i64>().ok());
        replica.rank = -ordinal.unwrap_or(0);
    }
    let existing_ranks: HashSet<i64> = observed.active().map(|replica| replica.rank).collect();
    for ordinal in (workload.first_ordinal..).take(observed.count as usize) {
        let rank = -ordinal;
        if !existing_ranks.contains(&rank) {
            observed.replicas.push(Replica::placeholder(placeholder_state.clone(), rank));
        }
    }
    if workload.ordered_ready {
        observed.removal_order = RemovalOrder::Sequential;
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{super::reflector::ObjectSummary, *};

    const NOW: &str = "2027-01-01T12:00:00Z";

    fn pod(name: &str, template_hash: &str, ready: &str, kill_at: Option<&str>) -> PodSummary {
        let owner = json!({
            "apiVersion": "apps/v1", "kind": "ReplicaSet", "name": format!("w-{template_hash}"),
            "uid": "", "controller": true,
        });
        let object = json!({
            "metadata": {
                "name": name,
                "labels": { "pod-template-hash": template_hash }, "ownerReferences": [owner],
                "creationTimestamp": NOW, "deletionTimestamp": kill_at,
            },
            "spec": { "nodeName": "n" },
            "status": { "phase": "Running", "conditions": [{ "type": "Ready", "status": ready }] },
        });
        PodSummary::from_object(&serde_json::from_value(object).unwrap()).unwrap()
    }

    /// Asserts how a workload with three replicas and one draining pod is ranked.
    #[track_caller]
    fn assert_ranks(kind: WorkloadKind, pods: &[PodSummary], order: RemovalOrder, ranks: [i64; 3]) {
        let workload = WorkloadSummary { replica_count: 3, ..WorkloadSummary::default() };
        let observed = observe_workload(kind, &workload, pods, Duration::MAX, NOW.parse().unwrap());
        assert_eq!(observed.removal_order, order);
        assert_eq!(observed.active().map(|replica| replica.rank).collect_vec(), ranks);
        assert_eq!(observed.draining_count(), 1);
    }

    #[test]
    fn pods_are_ranked_as_their_controller_removes_them() {
        use WorkloadKind::*;
        let mut pods = vec![
            pod("w-0", "a", "False", None),
            pod("w-2", "a", "True", None),
            pod("w-3", "b", "True", Some("2027-01-01T12:10:00Z")),
            pod("w-4", "b", "True", Some("2027-01-01T11:00:00Z")),
        ];
        assert_ranks(Deployment, &pods, RemovalOrder::Selectable, [3, 4, -1]);
        assert_ranks(StatefulSet, &pods, RemovalOrder::Arbitrary, [0, -2, -1]);
        pods.push(pod("w-5", "b", "True", None));
        assert_ranks(Deployment, &pods, RemovalOrder::Arbitrary, [0, 0, 0]);
    }
}
