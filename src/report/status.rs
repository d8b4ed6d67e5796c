//! The one snapshot behind every view. Times are in seconds, and `None` is unknown.

use serde::{Deserialize, Serialize};

use crate::{
    config,
    measure::Meter,
    model::{Decision, Fleet, Seconds, Source, Warning},
};

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub project: String,
    pub pools: Vec<PoolStatus>,
    /// Those that belong to no one pool.
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct PoolStatus {
    pub name: String,
    pub queues: Vec<String>,
    /// The one in force, as are `min`, `max` and `profile`.
    pub sla: Option<String>,
    pub min: u32,
    pub max: u32,
    pub desired: Option<u32>,
    pub workers: Workers,
    pub backlog: Option<u64>,
    pub ready: Option<u64>,
    pub in_flight: Option<u64>,
    pub critical_time: CriticalTime,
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
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Workers {
    pub running: Option<u32>,
    pub starting: Option<u32>,
    pub draining: Option<u32>,
}

/// Over the last five minutes.
#[derive(Debug, Serialize, Deserialize)]
pub struct CriticalTime {
    pub p50: Option<Seconds>,
    pub p95: Option<Seconds>,
    pub p99: Option<Seconds>,
    /// At the SLA's own percentile.
    pub at_sla: Option<Seconds>,
    pub source: Source,
}

impl PoolStatus {
    /// `meter` is `None` without a fresh reading.
    pub fn new<'a>(
        pool: &config::Pool,
        meter: Option<&Meter>,
        fleet: Option<Fleet>,
        decision: Option<&Decision>,
        warnings: impl Iterator<Item = &'a Warning>,
    ) -> Self {
        let usual = &pool.policy.usual;
        let sla = decision.map_or(usual.sla, |decision| decision.sla);
        let percentiles = [50.0, 95.0, 99.0, sla.map_or(95.0, |sla| sla.percentile())];
        let [p50, p95, p99, at_sla] = meter.map_or([None; 4], |m| m.critical_time(percentiles));
        let source = meter.map_or(Source::Estimate, Meter::source);
        let metrics = meter.map(Meter::metrics);
        let service = metrics.and_then(|metrics| metrics.service);
        Self {
            name: pool.name.clone(),
            queues: pool.queues.clone(),
            sla: sla.map(|sla| sla.to_string()),
            min: decision.map_or(usual.min, |decision| decision.min),
            max: decision.map_or(usual.max, |decision| decision.max),
            desired: decision.map(|decision| decision.desired),
            workers: Workers {
                running: fleet.map(|fleet| fleet.running),
                starting: fleet.map(|fleet| fleet.starting),
                draining: fleet.map(|fleet| fleet.draining),
            },
            backlog: metrics.map(|metrics| metrics.backlog()),
            ready: metrics.map(|metrics| metrics.ready),
            in_flight: metrics.and_then(|metrics| Some(metrics.in_flight?.round() as u64)),
            critical_time: CriticalTime { p50, p95, p99, at_sla: sla.and(at_sla), source },
            oldest_age: metrics.and_then(|metrics| metrics.oldest_age),
            service_time: service.map(|service| service.mean),
            startup_time: metrics.and_then(|metrics| Some(metrics.startup?.first)),
            arrival_rate: metrics.and_then(|metrics| metrics.arrival_rate),
            completion_rate: metrics.and_then(|metrics| metrics.completion_rate),
            throughput_per_worker: service.map(|service| service.throughput()),
            profile: decision.map_or(&usual.name, |decision| &decision.profile).to_string(),
            reasons: decision.iter().flat_map(|d| &d.reasons).map(ToString::to_string).collect(),
            warnings: warnings.map(ToString::to_string).collect(),
        }
    }
}
