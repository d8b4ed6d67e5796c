//! Describes a pool for `status`, the dashboard and the Prometheus metrics.

use super::pool::Pool;
use crate::model::{Alert, CriticalTimeStatus, Override, PoolStatus, Warning, WorkerCounts};

/// `broker_warnings` are those of the pool's broker, which concern each of its pools.
pub(super) fn pool_status<'a>(
    pool: &'a Pool,
    broker_warnings: impl Iterator<Item = &'a Warning>,
    alerts: Vec<Alert>,
    operator_override: Option<Override>,
) -> PoolStatus {
    let default_profile = &pool.settings.policy.default_profile;
    let decision = pool.decision();
    let sla = decision.map_or(default_profile.sla, |decision| decision.sla);
    let metrics = pool.observer.metrics();
    let service = metrics.and_then(|metrics| metrics.service);
    let fleet = pool.fleet();
    let critical_time = match pool.observer.fresh() {
        Some(estimator) => estimator.critical_time_status(sla),
        None => CriticalTimeStatus::default(),
    };
    let workers = pool.observed().into_iter().flat_map(|observed| &observed.workers);
    let reasons = decision.into_iter().flat_map(|decision| &decision.reasons);
    PoolStatus {
        name: pool.settings.name.clone(),
        queues: pool.settings.queues.clone(),
        sla: sla.map(|sla| sla.to_string()),
        sla_percentile: sla.map(|sla| sla.percentile()),
        sla_limit: sla.map(|sla| sla.limit()),
        min: decision.map_or(default_profile.min, |decision| decision.min),
        max: decision.map_or(default_profile.max, |decision| decision.max),
        desired: decision.map(|decision| decision.desired),
        workers: WorkerCounts {
            running: fleet.map(|fleet| fleet.consuming()),
            starting: fleet.map(|fleet| fleet.starting + fleet.booting),
            draining: fleet.map(|fleet| fleet.draining),
        },
        backlog: metrics.map(|metrics| metrics.backlog()),
        ready: metrics.map(|metrics| metrics.ready),
        in_flight: metrics.and_then(|metrics| Some(metrics.in_flight?.round() as u64)),
        critical_time,
        oldest_age: metrics.and_then(|metrics| metrics.oldest_age),
        service_time: service.map(|service| service.mean),
        startup_time: metrics.and_then(|metrics| Some(metrics.startup?.first)),
        arrival_rate: metrics.and_then(|metrics| metrics.arrival_rate),
        completion_rate: metrics.and_then(|metrics| metrics.completion_rate),
        throughput_per_worker: service.map(|service| service.throughput()),
        profile: decision.map_or(&default_profile.name, |decision| &decision.profile).to_string(),
        reasons: reasons.map(ToString::to_string).collect(),
        warnings: broker_warnings.chain(pool.warnings.iter()).map(ToString::to_string).collect(),
        alerts,
        hold: operator_override,
        containers: workers.map(Into::into).collect(),
        cost_per_hour: pool.settings.cost_per_hour,
        totals: pool.recorder.totals,
    }
}
