//! Computes how many more workers it takes to start every waiting message by its deadline.

use super::parameters::PlanParameters;
use crate::model::{Metrics, Seconds};

/// New workers get at least this long to work: a share of the allowed wait, a share of their
/// lifetime, and a fixed time. Otherwise they would be started only to find the backlog gone.
const MIN_WORK_WAIT_DIVISOR: f64 = 4.0;
const MIN_WORK_LIFETIME_DIVISOR: f64 = 50.0;
const MIN_WORK_TIME: Seconds = 0.5;
/// This fraction of a worker is within the error of the measurements.
const MEASUREMENT_ERROR: f64 = 0.05;
const MAX_ADDITIONAL_WORKERS: f64 = 1e6;

/// The fewest workers to add so that every waiting message is started in time, as are those that
/// arrive at `rate` before the workers can help. `lifetime` is how long each would have to be kept.
pub(super) fn additional_workers(
    params: &PlanParameters,
    metrics: &Metrics,
    current: u32,
    rate: f64,
    lifetime: Seconds,
) -> u32 {
    if metrics.waiting.is_empty() {
        return 0;
    }
    let PlanParameters { service, startup, allowed_wait, .. } = params;
    let throughput = service.throughput();
    let total_workers = f64::from(metrics.consuming.min(current)) + metrics.external_workers;
    let booting = f64::from(current.saturating_sub(metrics.consuming));
    let mean_boot_time =
        metrics.booting_for.iter().sum::<f64>() / metrics.booting_for.len().max(1) as f64;
    let booting_ready_in =
        (startup.first - mean_boot_time).max(startup.per_additional_worker * booting / 2.0);
    let new_ready_in = startup.first.max(startup.per_additional_worker * booting);
    // Earlier deadlines are moved to this time.
    let min_horizon = new_ready_in
        + (allowed_wait / MIN_WORK_WAIT_DIVISOR)
            .max(lifetime / MIN_WORK_LIFETIME_DIVISOR)
            .max(MIN_WORK_TIME);
    // Messages in a worker's prefetch buffer cannot go to a new worker.
    let buffered = (metrics.waiting_count() - metrics.ready as f64).max(0.0);

    let workers_for = |messages: f64, due: Seconds| {
        let due = due.max(min_horizon);
        // A new worker starts its first messages at once, which is worth half a service time.
        let head_start = service.mean / 2.0;
        let started = throughput
            * (total_workers * due + booting * ((due - booting_ready_in).max(0.0) + head_start));
        let remaining = (messages - started).min(messages - buffered - booting).max(0.0);
        let work_time = due - new_ready_in + head_start;
        let if_simultaneous = remaining / throughput / work_time;
        // A slow engine starts workers one by one, so the later ones help less or not at all.
        let lost = (2.0 * if_simultaneous * startup.per_additional_worker / work_time).min(1.0);
        (2.0 * if_simultaneous / (1.0 + (1.0 - lost).sqrt())).min(remaining / service.concurrency)
    };
    let with_arrivals = metrics.waiting_count() + rate * min_horizon;
    let mut needed = workers_for(with_arrivals, min_horizon + allowed_wait);
    let mut ahead = 0.0;
    for cohort in &metrics.waiting {
        ahead += cohort.count;
        needed = needed.max(workers_for(ahead, allowed_wait - cohort.age));
    }
    (needed - MEASUREMENT_ERROR).ceil().min(MAX_ADDITIONAL_WORKERS) as u32
}
