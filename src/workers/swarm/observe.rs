//! Turns a Swarm service and its tasks into [`ObservedReplicas`].

use std::{
    collections::{BTreeMap, HashSet},
    net::IpAddr,
};

use super::objects::{SwarmService, SwarmTask, TaskState, UpdateState};
use crate::{
    model::WorkerWarning,
    workers::replicas::{NotScalable, ObservedReplicas, Replica, ReplicaState},
};

/// On scale-in, Swarm first removes the tasks that have no node.
const RANK_UNPLACED: i64 = 0;
/// After those it may remove any task, whether or not the task is running.
const RANK_OTHER: i64 = 1;

/// `tasks` may include those of other services. `live_nodes` holds the ids of the nodes that are
/// not down.
pub fn observe_service(
    service: &SwarmService,
    tasks: &[SwarmTask],
    live_nodes: &HashSet<String>,
) -> Result<ObservedReplicas, NotScalable> {
    let name = &service.spec.name;
    let Some(count) = service.spec.replica_count() else {
        return Err(NotScalable(format!(
            "service `{name}` is global or a job, and has no count to scale: \
             deploy it with `mode: replicated`"
        )));
    };
    let mut observed = ObservedReplicas {
        count,
        grace_period: service.spec.task_template.grace_period(),
        grace_period_setting: "stop_grace_period",
        record: service.spec.record(),
        blocked_by: blocking_update(service),
        ..ObservedReplicas::default()
    };

    let mut placeholder_state = ReplicaState::Starting;
    for slot in slots_of(service, tasks) {
        if slot.is_abandoned() {
            placeholder_state =
                cannot_start("a task has ended, and the service's restart_policy replaces none");
        }
        for task in slot.unfinished {
            // Swarm never updates the state of a task on a lost node.
            let on_live_node = task.node_id.as_ref().is_some_and(|id| live_nodes.contains(id));
            if task.is_stopping() && !on_live_node {
                continue;
            }
            observed.grace_period = observed.grace_period.min(task.spec.grace_period());
            observed.replicas.push(to_replica(name, task, slot.last_ended));
        }
    }
    // Swarm may start a missing task at any moment, so its placeholder may soon hold a job.
    let placeholder = Replica::placeholder(placeholder_state, RANK_OTHER);
    observed.fill_with(Replica { has_no_process: false, ..placeholder });
    Ok(observed)
}

/// Explains why a rolling update of the service rules out scaling, if it does.
///
/// Any change to a service resumes its paused update, and replaces the spec that a rollback would
/// restore.
pub fn blocking_update(service: &SwarmService) -> Option<String> {
    if service.spec.replica_count() == Some(0) {
        return None;
    }
    let name = &service.spec.name;
    match service.update_status.as_ref()?.state? {
        UpdateState::Paused | UpdateState::RollbackPaused => Some(format!(
            "the update of service `{name}` is paused, and scaling would resume it: \
             deploy it again, or run `docker service rollback {name}`"
        )),
        UpdateState::Updating if service.spec.rolls_back_on_failure() => Some(format!(
            "service `{name}` is not scaled until its update is over, as Swarm could then no \
             longer roll it back"
        )),
        UpdateState::Updating | UpdateState::Other => None,
    }
}

/// The tasks that share a slot, which is one replica's position in the service.
#[derive(Default)]
struct TaskSlot<'a> {
    unfinished: Vec<&'a SwarmTask>,
    /// The newest of the tasks that have ended.
    last_ended: Option<&'a SwarmTask>,
}

impl TaskSlot<'_> {
    /// Whether the slot's task has ended and Swarm has not replaced it.
    fn is_abandoned(&self) -> bool {
        self.unfinished.is_empty()
            && self.last_ended.is_some_and(|task| task.desired_state == TaskState::Shutdown)
    }
}

fn slots_of<'a>(service: &SwarmService, tasks: &'a [SwarmTask]) -> Vec<TaskSlot<'a>> {
    let mut slots: BTreeMap<u64, TaskSlot> = BTreeMap::new();
    for task in tasks.iter().filter(|task| task.service_id == service.id) {
        let slot = slots.entry(task.slot).or_default();
        if !task.has_ended() {
            slot.unfinished.push(task);
        } else if slot.last_ended.is_none_or(|last| task.created_at >= last.created_at) {
            slot.last_ended = Some(task);
        }
    }
    slots.into_values().collect()
}

/// `predecessor` is the last task that ended in the same slot.
fn to_replica(service_name: &str, task: &SwarmTask, predecessor: Option<&SwarmTask>) -> Replica {
    let state = replica_state(task, predecessor);
    let is_unplaced = matches!(state, ReplicaState::Stuck(WorkerWarning::Unschedulable(_)));
    Replica {
        name: format!("{service_name}.{}.{}", task.slot, task.id),
        state,
        rank: if is_unplaced { RANK_UNPLACED } else { RANK_OTHER },
        has_no_process: is_unplaced,
        addresses: addresses_of(task),
    }
}

fn replica_state(task: &SwarmTask, predecessor: Option<&SwarmTask>) -> ReplicaState {
    if task.is_stopping() {
        return ReplicaState::Draining;
    }
    if task.status.state == TaskState::Running {
        return ReplicaState::Running;
    }
    if let Some(error) = &task.status.error
        && task.node_id.is_none()
    {
        return ReplicaState::Stuck(WorkerWarning::Unschedulable(error.clone()));
    }
    match predecessor {
        Some(predecessor) if predecessor.has_failed() => {
            cannot_start(predecessor.status.error.as_deref().unwrap_or_default())
        }
        _ => ReplicaState::Starting,
    }
}

fn cannot_start(cause: &str) -> ReplicaState {
    let message = format!("{cause}: see `docker service ps --no-trunc`");
    ReplicaState::Stuck(WorkerWarning::CannotStart(message))
}

fn addresses_of(task: &SwarmTask) -> Vec<IpAddr> {
    let networks = task.networks_attachments.iter().flatten();
    let cidrs = networks.flat_map(|network| network.addresses.iter().flatten());
    cidrs.filter_map(|cidr| cidr.split('/').next()?.parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn task(slot: u64, node: &str, desired_state: &str, state: &str) -> SwarmTask {
        let task = json!({
            "ServiceID": "s", "Slot": slot, "NodeID": node, "DesiredState": desired_state,
            "Status": { "State": state },
        });
        from_value(task).unwrap()
    }

    #[test]
    fn only_tasks_that_run_or_will_run_are_counted() {
        let service = json!({ "ID": "s", "Spec": { "Mode": { "Replicated": { "Replicas": 5 } } } });
        let tasks = [
            task(1, "up", "running", "running"),
            task(2, "up", "remove", "running"),
            task(2, "up", "running", "preparing"),
            task(3, "lost", "shutdown", "running"),
            task(3, "up", "running", "running"),
            task(4, "up", "shutdown", "failed"),
            task(4, "up", "ready", "ready"),
            task(5, "up", "shutdown", "complete"),
        ];
        let live_nodes = HashSet::from(["up".into()]);
        let observed = observe_service(&from_value(service).unwrap(), &tasks, &live_nodes).unwrap();
        let fleet = observed.to_workers().fleet();
        assert_eq!((fleet.running, fleet.starting, fleet.draining), (2, 1, 1));
        assert_eq!(observed.active().count(), 5);
        assert!(observed.active().all(|replica| !replica.has_no_process));
    }
}
