//! What a pool has learned, in the versioned form in which the history stores it.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    decide::{ControllerCheckpoint, ControllerState},
    measure::{ArrivalAverages, EstimatorState},
    model::SignalResponse,
};

/// Raise this with every change of the serialized form but a new field with a default,
/// and add a migration to `from_json`.
const VERSION: u32 = 2;

#[derive(Serialize, Deserialize)]
pub struct PoolCheckpoint {
    version: u32,
    /// A checkpoint applies only to a pool that still has these queues.
    pub(super) queues: Vec<String>,
    pub(super) estimator: EstimatorState,
    pub(super) controllers: Vec<ControllerCheckpoint>,
    #[serde(default)]
    pub(super) signal_response: SignalResponse,
}

impl PoolCheckpoint {
    pub(super) fn new(
        queues: Vec<String>,
        estimator: EstimatorState,
        controllers: Vec<ControllerCheckpoint>,
        signal_response: SignalResponse,
    ) -> Self {
        Self { version: VERSION, queues, estimator, controllers, signal_response }
    }

    pub(super) fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a checkpoint has only numbers, strings and lists")
    }

    /// `None` if the checkpoint is damaged or from a later release. The pool then learns from scratch.
    pub fn from_json(json: Value) -> Option<Self> {
        match json.get("version") {
            None => serde_json::from_value(json).ok().map(CheckpointV1::migrate),
            Some(version) if *version == VERSION => serde_json::from_value(json).ok(),
            Some(_) => None,
        }
    }
}

/// Version 1, which queuepace 0.1 wrote, has no `version` field and only one controller.
#[derive(Deserialize)]
struct CheckpointV1 {
    queues: Vec<String>,
    #[serde(rename = "meter")]
    estimator: EstimatorState,
    #[serde(rename = "decider")]
    controller: ControllerV1,
}

#[derive(Deserialize)]
struct ControllerV1 {
    #[serde(rename = "load")]
    arrivals: ArrivalAverages,
    #[serde(flatten)]
    state: ControllerState,
}

impl CheckpointV1 {
    fn migrate(self) -> PoolCheckpoint {
        let Self { queues, mut estimator, controller } = self;
        estimator.arrivals = controller.arrivals;
        let controllers = vec![ControllerCheckpoint { rule: None, state: controller.state }];
        PoolCheckpoint::new(queues, estimator, controllers, SignalResponse::Unknown)
    }
}
