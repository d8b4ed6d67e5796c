//! Swarm's listings become a view of one service.

use std::time::Duration;

use itertools::Itertools;
use serde_json::Value;

use crate::{
    model::WorkerWarning,
    workers::replicas::{Replica, State, View},
};

/// `docker stack deploy` drops it, as it resets the count.
pub const MARK: &str = "queuepace.internal.scaled";
pub const REPLICAS: &str = "/Spec/Mode/Replicated/Replicas";

const USUAL_GRACE: Duration = Duration::from_secs(10);
/// Tasks without a node go first. Of the others any may go, running or not.
const NO_NODE: i64 = 0;
const ANY: i64 = 1;

/// `None` unless the service is replicated. `lost` has the ids of the nodes that are down.
pub fn view(service: &Value, tasks: &[Value], lost: &[Value]) -> Option<View> {
    let count = u32::try_from(service.pointer(REPLICAS)?.as_u64()?).ok()?;
    let own = tasks.iter().filter(|task| task["ServiceID"] == service["ID"]);
    let slots = own.into_group_map_by(|task| task["Slot"].as_u64());
    let (mut replicas, mut ended) = (Vec::new(), None);
    let mut grace = grace_of(&service["Spec"]["TaskTemplate"]);
    for (slot, tasks) in slots.into_iter().sorted_by_key(|(slot, _)| *slot) {
        let (over, live): (Vec<_>, Vec<_>) = tasks.into_iter().partition(|task| is_over(task));
        let last = over.into_iter().max_by_key(|task| task["CreatedAt"].as_str());
        if live.is_empty() && last.is_some_and(|task| task["DesiredState"] == "shutdown") {
            ended = Some("a task has ended, and the service's restart_policy replaces none");
        }
        for task in live {
            // The state of a task on a lost node is never brought up to date.
            let gone =
                is_leaving(task) && (task["NodeID"].is_null() || lost.contains(&task["NodeID"]));
            if !gone {
                let name = format!("{}.{}", text(&service["Spec"]["Name"]), slot.unwrap_or(0));
                grace = grace.min(grace_of(&task["Spec"]));
                replicas.push(replica(name, task, last));
            }
        }
    }
    let mut view = View {
        count,
        replicas,
        grace,
        grace_key: "stop_grace_period",
        mark: serde_json::from_str(text(&service["Spec"]["Labels"][MARK])).ok(),
        obstacle: obstacle(service).filter(|_| count > 0),
        ..View::default()
    };
    view.fill(Replica::awaited(ended.map_or(State::Starting, failing), ANY, false));
    Some(view)
}

/// `before` is the last task that ended in its slot.
fn replica(name: String, task: &Value, before: Option<&Value>) -> Replica {
    let (status, placed) = (&task["Status"], !task["NodeID"].is_null());
    let failure = before
        .map(|task| &task["Status"])
        .filter(|status| matches!(text(&status["State"]), "failed" | "rejected"));
    let state = match (status["Err"].as_str(), failure) {
        _ if is_leaving(task) => State::Draining,
        _ if status["State"] == "running" => State::Running,
        (Some(cause), _) if !placed => State::Stuck(WorkerWarning::Unplaced(cause.into())),
        (_, Some(failure)) => failing(text(&failure["Err"])),
        _ => State::Starting,
    };
    let empty = matches!(state, State::Stuck(WorkerWarning::Unplaced(_)));
    let networks = task["NetworksAttachments"].as_array().into_iter().flatten();
    let addresses = (networks.filter_map(|network| network["Addresses"].as_array()).flatten())
        .filter_map(|address| text(address).split('/').next()?.parse().ok());
    Replica {
        name: format!("{name}.{}", text(&task["ID"])),
        state,
        rank: if empty { NO_NODE } else { ANY },
        empty,
        addresses: addresses.collect(),
    }
}

fn failing(cause: &str) -> State {
    State::Stuck(WorkerWarning::CannotStart(format!("{cause}: see `docker service ps --no-trunc`")))
}

/// Any change of a service resumes its paused update, and becomes what a rollback goes back to.
fn obstacle(service: &Value) -> Option<String> {
    let name = text(&service["Spec"]["Name"]);
    let rolls_back = service["Spec"]["UpdateConfig"]["FailureAction"] == "rollback";
    match text(&service["UpdateStatus"]["State"]) {
        "paused" | "rollback_paused" => Some(format!(
            "the update of service `{name}` is paused, and scaling would resume it: \
             deploy it again, or run `docker service rollback {name}`"
        )),
        "updating" if rolls_back => Some(format!(
            "service `{name}` is not scaled until its update is over, as Swarm could then no \
             longer roll it back"
        )),
        _ => None,
    }
}

fn is_over(task: &Value) -> bool {
    let over = ["complete", "shutdown", "failed", "rejected", "remove", "orphaned"];
    over.contains(&text(&task["Status"]["State"]))
}

fn is_leaving(task: &Value) -> bool {
    matches!(text(&task["DesiredState"]), "shutdown" | "remove")
}

fn grace_of(spec: &Value) -> Duration {
    spec["ContainerSpec"]["StopGracePeriod"].as_u64().map_or(USUAL_GRACE, Duration::from_nanos)
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_tasks_that_are_or_will_be_at_work_are_counted() {
        let service = json!({ "ID": "s", "Spec": { "Mode": { "Replicated": { "Replicas": 5 } } } });
        let tasks = [
            (1, "up", "running", "running"),
            (2, "up", "remove", "running"),
            (2, "up", "running", "preparing"),
            (3, "lost", "shutdown", "running"),
            (3, "up", "running", "running"),
            (4, "up", "shutdown", "failed"),
            (4, "up", "ready", "ready"),
            (5, "up", "shutdown", "complete"),
        ]
        .map(|(slot, node, desired, state)| {
            json!({
                "ServiceID": "s", "Slot": slot, "NodeID": node, "DesiredState": desired,
                "Status": { "State": state },
            })
        });
        let view = view(&service, &tasks, &["lost".into()]).unwrap();
        let fleet = view.listing().fleet();
        assert_eq!((fleet.running, fleet.starting, fleet.draining), (2, 1, 1));
        assert!(view.staying().count() == 5 && view.staying().all(|replica| !replica.empty));
    }
}
