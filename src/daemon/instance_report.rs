//! What an instance tells the others about its engine and its workers.
//!
//! Instances of different releases exchange this, so only fields with a default may be added. 0.1
//! sends no report, and ignores those of others.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use super::handover::Ability;
use crate::model::{SignalResponse, Worker, WorkerState};

/// A report is sent twice a second. One of this age, and an order that answers it, no longer count.
pub(super) const REPORT_LIFETIME: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct InstanceReport {
    /// How long the sender had been running when it made the report.
    pub uptime: Duration,
    /// The pools for which its ability is less than full.
    pub impaired: BTreeMap<String, Ability>,
    /// The id of its Docker engine.
    pub engine: Option<String>,
    /// By pool, for the pools that have workers on that engine, or have just had some.
    pub workers: BTreeMap<String, Vec<ReportedWorker>>,
    /// By pool. Only the leader gives orders.
    pub orders: BTreeMap<String, Vec<DrainOrder>>,
}

/// Tells a standby to drain the workers on its engine down to a count.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct DrainOrder {
    /// The id of the standby.
    pub to: u64,
    pub keep: u32,
    /// The pool is known to hold no message.
    pub idle: bool,
    /// What the leader has learned, which a standby that has just started may not know.
    #[serde(default)]
    pub signal_response: SignalResponse,
    /// The `uptime` of the standby's report that the order answers. The order expires with that
    /// report, so one that was held up on its way is not obeyed.
    pub in_reply_to: Duration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct ReportedWorker {
    name: String,
    state: ReportedState,
    weight: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum ReportedState {
    Booting,
    Running,
    Disconnected,
    Draining,
    #[serde(other)]
    Starting,
}

impl From<&Worker> for ReportedWorker {
    fn from(worker: &Worker) -> Self {
        let state = match worker.state {
            WorkerState::Starting => ReportedState::Starting,
            WorkerState::Booting => ReportedState::Booting,
            WorkerState::Running => ReportedState::Running,
            WorkerState::Disconnected => ReportedState::Disconnected,
            WorkerState::Draining => ReportedState::Draining,
        };
        Self { name: worker.name.clone(), state, weight: worker.weight }
    }
}

impl From<ReportedWorker> for Worker {
    fn from(ReportedWorker { name, state, weight }: ReportedWorker) -> Self {
        let state = match state {
            ReportedState::Starting => WorkerState::Starting,
            ReportedState::Booting => WorkerState::Booting,
            ReportedState::Running => WorkerState::Running,
            ReportedState::Disconnected => WorkerState::Disconnected,
            ReportedState::Draining => WorkerState::Draining,
        };
        // Each engine numbers its containers from 1, so the names alone would collide.
        Self { name: format!("{name} (on another host)"), state, weight }
    }
}
