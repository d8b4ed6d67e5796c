//! A workload and its pods become a view.

use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};
use itertools::Itertools;

use super::objects::{Controller, Pod, failing};
use crate::{
    config::WorkloadKind,
    model::Span,
    workers::replicas::{Removal, Replica, State, View},
};

/// A pod that is still there this long after its grace period is on a node that is lost.
const OVERDUE: TimeDelta = TimeDelta::seconds(30);

pub fn view(
    kind: WorkloadKind,
    controller: &Controller,
    pods: &[(String, Pod)],
    start_timeout: Duration,
    now: DateTime<Utc>,
) -> View {
    let there = |pod: &Pod| pod.deadline.is_none_or(|deadline| now - deadline < OVERDUE);
    let replicas = pods.iter().filter(|(_, pod)| there(pod)).map(|(name, pod)| {
        let late = (now - pod.created).to_std().is_ok_and(|age| age >= start_timeout);
        let state = match &pod.state {
            State::Starting if late => failing(&format!(
                "a pod is still pending after {}",
                Span(start_timeout.as_secs_f64())
            )),
            state => state.clone(),
        };
        let empty = pod.down && matches!(pod.state, State::Stuck(_));
        Replica {
            name: name.clone(),
            state,
            rank: pod.rank,
            empty,
            addresses: pod.addresses.clone(),
        }
    });
    let staying = pods.iter().map(|(_, pod)| pod).filter(|pod| pod.deadline.is_none());
    let mut view = View {
        count: controller.count,
        replicas: replicas.collect(),
        grace: staying.clone().map(|pod| pod.grace).fold(controller.grace, Duration::min),
        grace_key: "terminationGracePeriodSeconds",
        deployed: controller.deployed,
        ..View::default()
    };
    let stuck = view.replicas.iter().map(|it| &it.state).find(|it| matches!(it, State::Stuck(_)));
    let refusal = controller.refusal.as_deref().map(failing);
    let awaited = refusal.or(stuck.cloned()).unwrap_or(State::Starting);
    match kind {
        WorkloadKind::StatefulSet => by_ordinal(&mut view, controller, awaited),
        WorkloadKind::Deployment if staying.map(|pod| &pod.template).all_equal() => {
            view.removal = Removal::Steered;
            view.fill(Replica::awaited(awaited, -1, true));
        }
        // In a rollout each ReplicaSet gives up its share, whatever the pods of the others do.
        WorkloadKind::Deployment => {
            view.fill(Replica::awaited(awaited, 0, true));
            view.replicas.iter_mut().for_each(|replica| replica.rank = 0);
        }
    }
    view
}

/// The highest ordinal goes first, whatever its state.
fn by_ordinal(view: &mut View, controller: &Controller, awaited: State) {
    for replica in &mut view.replicas {
        let ordinal = replica.name.rsplit('-').next().and_then(|it| it.parse::<i64>().ok());
        replica.rank = -ordinal.unwrap_or(0);
    }
    let made: std::collections::HashSet<_> = view.staying().map(|replica| replica.rank).collect();
    let ranks = (controller.first_ordinal..).take(view.count as usize).map(|ordinal| -ordinal);
    let missing = ranks.filter(|rank| !made.contains(rank));
    view.replicas.extend(missing.map(|rank| Replica::awaited(awaited.clone(), rank, true)));
    if controller.ordered {
        view.removal = Removal::Serial;
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{super::objects, *};

    const NOW: &str = "2027-01-01T12:00:00Z";

    fn pod(name: &str, template: &str, ready: &str, deadline: Option<&str>) -> (String, Pod) {
        let owner = json!({
            "apiVersion": "apps/v1", "kind": "ReplicaSet", "name": format!("w-{template}"),
            "uid": "", "controller": true,
        });
        let object = json!({
            "metadata": {
                "labels": { "pod-template-hash": template }, "ownerReferences": [owner],
                "creationTimestamp": NOW, "deletionTimestamp": deadline,
            },
            "spec": { "nodeName": "n" },
            "status": { "phase": "Running", "conditions": [{ "type": "Ready", "status": ready }] },
        });
        (name.into(), objects::pod(&serde_json::from_value(object).unwrap()).unwrap())
    }

    fn of(kind: WorkloadKind, count: u32, pods: &[(String, Pod)]) -> (Removal, Vec<i64>, u32) {
        let controller = Controller { count, ..Controller::default() };
        let view = view(kind, &controller, pods, Duration::MAX, NOW.parse().unwrap());
        (view.removal, view.staying().map(|replica| replica.rank).collect(), view.draining())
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
        assert_eq!(of(Deployment, 3, &pods), (Removal::Steered, vec![3, 4, -1], 1));
        assert_eq!(of(StatefulSet, 3, &pods), (Removal::Arbitrary, vec![0, -2, -1], 1));
        pods.push(pod("w-5", "b", "True", None));
        assert_eq!(of(Deployment, 3, &pods), (Removal::Arbitrary, vec![0, 0, 0], 1));
    }
}
