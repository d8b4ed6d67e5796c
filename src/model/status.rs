//! The one snapshot behind every view. Times are in seconds, and `None` is unknown.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use crate::{
    config,
    measure::Meter,
    model::{
        Alert, CriticalTimeSource, Decision, Fleet, Override, Role, Seconds, Warning, Worker,
        WorkerState,
    },
};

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
    /// Those that belong to no one pool.
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct PoolStatus {
    pub name: String,
    pub queues: Vec<String>,
    /// The one in force, as are `min`, `max` and `profile`.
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
    /// Those that are on.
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
            WorkerState::Starting => "starting",
            WorkerState::Running => "running",
            WorkerState::Draining => "draining",
        };
        Self { name: worker.name.clone(), state: state.into(), weight: worker.weight }
    }
}

/// Since queuepace started. Estimated counts need not be whole.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct PoolTotals {
    pub arrived: f64,
    /// Those that finished while an SLA was in force.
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
#[derive(Debug, Serialize, Deserialize)]
pub struct CriticalTimeStatus {
    pub p50: Option<Seconds>,
    pub p95: Option<Seconds>,
    pub p99: Option<Seconds>,
    /// At the SLA's own percentile.
    pub at_sla: Option<Seconds>,
    pub source: CriticalTimeSource,
}

impl PoolStatus {
    /// `meter` is `None` without a fresh reading.
    pub fn new<'a>(
        pool: &config::PoolSettings,
        meter: Option<&Meter>,
        fleet: Option<Fleet>,
        decision: Option<&Decision>,
        warnings: impl Iterator<Item = &'a Warning>,
    ) -> Self {
        let usual = &pool.policy.default_profile;
        let sla = decision.map_or(usual.sla, |decision| decision.sla);
        let percentiles = [50.0, 95.0, 99.0, sla.map_or(95.0, |sla| sla.percentile())];
        let [p50, p95, p99, at_sla] = meter.map_or([None; 4], |m| m.critical_time(percentiles));
        let source = meter.map_or(CriticalTimeSource::Estimate, Meter::source);
        let metrics = meter.map(Meter::metrics);
        let service = metrics.and_then(|metrics| metrics.service);
        Self {
            name: pool.name.clone(),
            queues: pool.queues.clone(),
            sla: sla.map(|sla| sla.to_string()),
            sla_percentile: sla.map(|sla| sla.percentile()),
            sla_limit: sla.map(|sla| sla.limit()),
            min: decision.map_or(usual.min, |decision| decision.min),
            max: decision.map_or(usual.max, |decision| decision.max),
            desired: decision.map(|decision| decision.desired),
            workers: WorkerCounts {
                running: fleet.map(|fleet| fleet.running),
                starting: fleet.map(|fleet| fleet.starting),
                draining: fleet.map(|fleet| fleet.draining),
            },
            backlog: metrics.map(|metrics| metrics.backlog()),
            ready: metrics.map(|metrics| metrics.ready),
            in_flight: metrics.and_then(|metrics| Some(metrics.in_flight?.round() as u64)),
            critical_time: CriticalTimeStatus { p50, p95, p99, at_sla: sla.and(at_sla), source },
            oldest_age: metrics.and_then(|metrics| metrics.oldest_age),
            service_time: service.map(|service| service.mean),
            startup_time: metrics.and_then(|metrics| Some(metrics.startup?.first)),
            arrival_rate: metrics.and_then(|metrics| metrics.arrival_rate),
            completion_rate: metrics.and_then(|metrics| metrics.completion_rate),
            throughput_per_worker: service.map(|service| service.throughput()),
            profile: decision.map_or(&usual.name, |decision| &decision.profile).to_string(),
            reasons: decision.iter().flat_map(|d| &d.reasons).map(ToString::to_string).collect(),
            warnings: warnings.map(ToString::to_string).collect(),
            alerts: Vec::new(),
            hold: None,
            containers: Vec::new(),
            cost_per_hour: pool.cost_per_hour,
            totals: PoolTotals::default(),
        }
    }
}
