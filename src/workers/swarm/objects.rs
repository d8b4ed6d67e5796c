//! The fields that queuepace reads from Swarm's services, tasks and nodes.

use std::{collections::HashMap, time::Duration};

use serde::Deserialize;
use serde_json::{Value, json};

use crate::workers::replicas::ScaleRecord;

/// The service label that holds the [`ScaleRecord`]. `docker stack deploy` drops this label when
/// it resets the replica count.
const RECORD_LABEL: &str = "queuepace.internal.scaled";

/// Swarm's default for `stop_grace_period`.
const DEFAULT_GRACE_PERIOD: Duration = Duration::from_secs(10);

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct SwarmService {
    #[serde(rename = "ID")]
    pub id: String,
    pub version: ObjectVersion,
    pub spec: ServiceSpec,
    pub update_status: Option<UpdateStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct ObjectVersion {
    pub index: u64,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct ServiceSpec {
    pub name: String,
    pub labels: Option<HashMap<String, String>>,
    pub task_template: TaskSpec,
    mode: ServiceMode,
    update_config: Option<UpdateConfig>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct ServiceMode {
    replicated: Option<ReplicatedMode>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ReplicatedMode {
    replicas: Option<u64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct UpdateConfig {
    failure_action: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct UpdateStatus {
    pub state: Option<UpdateState>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum UpdateState {
    Updating,
    Paused,
    RollbackPaused,
    #[serde(other)]
    Other,
}

impl ServiceSpec {
    /// Returns `None` for a global service or a job.
    pub fn replica_count(&self) -> Option<u32> {
        let replicas = self.mode.replicated.as_ref()?.replicas?;
        u32::try_from(replicas).ok()
    }

    pub fn record(&self) -> Option<ScaleRecord> {
        let json = self.labels.as_ref()?.get(RECORD_LABEL)?;
        serde_json::from_str(json).ok()
    }

    pub fn rolls_back_on_failure(&self) -> bool {
        let Some(config) = &self.update_config else { return false };
        config.failure_action.as_deref() == Some("rollback")
    }
}

/// A service together with its spec as raw JSON.
///
/// A spec must be posted back exactly as it was read, apart from the intended change. Swarm restarts
/// every task if a typed model drops a field or fills in a default.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
pub struct EditableService {
    /// The service as it was read. Edits change only `raw_spec`.
    pub service: SwarmService,
    pub raw_spec: Value,
}

impl TryFrom<Value> for EditableService {
    type Error = serde_json::Error;

    fn try_from(mut json: Value) -> Result<Self, Self::Error> {
        let service = SwarmService::deserialize(&json)?;
        Ok(Self { service, raw_spec: json["Spec"].take() })
    }
}

impl EditableService {
    pub fn set_replica_count(&mut self, count: u32) {
        self.raw_spec["Mode"]["Replicated"]["Replicas"] = count.into();
    }

    pub fn set_record(&mut self, record: Option<ScaleRecord>) {
        let labels = &mut self.raw_spec["Labels"];
        if let Some(record) = record {
            labels[RECORD_LABEL] = json!(record).to_string().into();
        } else if let Some(labels) = labels.as_object_mut() {
            labels.remove(RECORD_LABEL);
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct SwarmTask {
    #[serde(rename = "ID")]
    pub id: String,
    #[serde(rename = "ServiceID")]
    pub service_id: String,
    /// `None` until the scheduler has assigned the task to a node.
    #[serde(rename = "NodeID")]
    pub node_id: Option<String>,
    /// The number of the replica. A replacement task gets the slot of the task that it replaces.
    pub slot: u64,
    pub created_at: String,
    pub spec: TaskSpec,
    pub desired_state: TaskState,
    pub status: TaskStatus,
    pub networks_attachments: Option<Vec<NetworkAttachment>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct TaskSpec {
    container_spec: Option<TaskContainerSpec>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct TaskContainerSpec {
    /// In nanoseconds.
    stop_grace_period: Option<i64>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct TaskStatus {
    pub state: TaskState,
    #[serde(rename = "Err")]
    pub error: Option<String>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TaskState {
    Running,
    Complete,
    Shutdown,
    Failed,
    Rejected,
    Remove,
    Orphaned,
    /// Any state before `running`, such as `pending` or `preparing`.
    #[default]
    #[serde(other)]
    NotStarted,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct NetworkAttachment {
    /// In CIDR notation, such as `10.0.1.5/24`.
    pub addresses: Option<Vec<String>>,
}

impl SwarmTask {
    pub fn has_ended(&self) -> bool {
        !matches!(self.status.state, TaskState::NotStarted | TaskState::Running)
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.status.state, TaskState::Failed | TaskState::Rejected)
    }

    /// Whether Swarm has told the task to stop.
    pub fn is_stopping(&self) -> bool {
        matches!(self.desired_state, TaskState::Shutdown | TaskState::Remove)
    }
}

impl TaskSpec {
    pub fn grace_period(&self) -> Duration {
        match self.container_spec.as_ref().and_then(|spec| spec.stop_grace_period) {
            Some(nanoseconds @ 0..) => Duration::from_nanos(nanoseconds as u64),
            _ => DEFAULT_GRACE_PERIOD,
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct SwarmNode {
    #[serde(rename = "ID")]
    pub id: String,
    status: SwarmNodeStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct SwarmNodeStatus {
    state: String,
}

impl SwarmNode {
    pub fn is_down(&self) -> bool {
        self.status.state == "down"
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edit_keeps_unknown_fields_and_adds_no_defaults() {
        let spec = json!({
            "Name": "shop_worker",
            "Labels": { "team": "shop" },
            "Mode": { "Replicated": { "Replicas": 1 } },
            "TaskTemplate": { "ContainerSpec": { "Image": "worker", "Unknown": [null] } },
        });
        let mut editable: EditableService =
            serde_json::from_value(json!({ "ID": "s", "Spec": spec })).unwrap();
        editable.set_replica_count(4);
        editable.set_record(Some(ScaleRecord { original_count: 1, scaled_to_zero: false }));

        let mut expected = spec.clone();
        expected["Mode"]["Replicated"]["Replicas"] = 4.into();
        expected["Labels"]["queuepace.internal.scaled"] = r#"{"had":1,"parked":false}"#.into();
        assert_eq!(editable.raw_spec, expected);

        editable.set_replica_count(1);
        editable.set_record(None);
        assert_eq!(editable.raw_spec, spec);
    }
}
