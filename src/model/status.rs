//! The one snapshot behind every view. Times are in seconds, and `None` is unknown.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::{Alert, CriticalTimeSource, Override, Role, Seconds, Worker, WorkerState};

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub project: String,
    pub at: DateTime<Utc>,
    pub dry_run: bool,
    /// `None` in a dry run, and until the broker has first answered.
    pub role: Option<Role>,
    pub pools: Vec<PoolStatus>,
    /// Pools that left the settings and are being drained.
    pub removed: Vec<String>,
    /// The warnings that belong to no single pool.
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct PoolStatus {
    pub name: String,
    pub queues: Vec<String>,
    /// The SLA in force now. `min`, `max` and `profile` are the current ones too.
    pub sla: Option<String>,
    pub sla_percentile: Option<f64>,
    pub sla_limit: Option<Seconds>,
    pub min: u32,
    pub max: u32,
    pub desired: Option<u32>,
    pub workers: WorkerCounts,
    pub backlog: Option<u64>,
    pub ready: Option<u64>,
    pub in_flight: Option<u64>,
    pub critical_time: CriticalTimeStatus,
    pub oldest_age: Option<Seconds>,
    pub service_time: Option<Seconds>,
    pub startup_time: Option<Seconds>,
    /// Messages a second.
    pub arrival_rate: Option<f64>,
    pub completion_rate: Option<f64>,
    pub throughput_per_worker: Option<f64>,
    pub profile: String,
    pub reasons: Vec<String>,
    pub warnings: Vec<String>,
    /// The alerts that are firing.
    pub alerts: Vec<Alert>,
    pub hold: Option<Override>,
    pub containers: Vec<WorkerStatus>,
    pub cost_per_hour: Option<f64>,
    pub totals: PoolTotals,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct WorkerStatus {
    pub name: String,
    pub state: String,
    pub weight: u32,
}

impl From<&Worker> for WorkerStatus {
    fn from(worker: &Worker) -> Self {
        let state = match worker.state {
            WorkerState::Starting | WorkerState::Booting => "starting",
            WorkerState::Running => "running",
            WorkerState::Disconnected => "disconnected",
            WorkerState::Draining => "draining",
        };
        Self { name: worker.name.clone(), state: state.into(), weight: worker.weight }
    }
}

/// Since queuepace started. Estimated counts need not be whole.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct PoolTotals {
    pub arrived: f64,
    /// The messages that finished while an SLA was in force.
    pub finished: f64,
    pub late: f64,
    pub worker_seconds: Seconds,
    pub scaled_out: u32,
    pub scaled_in: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct WorkerCounts {
    pub running: Option<u32>,
    pub starting: Option<u32>,
    pub draining: Option<u32>,
}

/// Over the last five minutes.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct CriticalTimeStatus {
    pub p50: Option<Seconds>,
    pub p95: Option<Seconds>,
    pub p99: Option<Seconds>,
    /// At the SLA's own percentile.
    pub at_sla: Option<Seconds>,
    pub source: CriticalTimeSource,
}
