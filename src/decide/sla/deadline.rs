//! Every waiting message has a deadline. How many more workers does it take to meet them all?

use super::plan::Plan;
use crate::model::{Metrics, Seconds};

/// The fewest workers to add so that each prefix of the line is begun in time, and so is what
/// arrives at `rate` before they can help. `life` is how long each would have to be kept.
pub(super) fn shortfall(
    plan: &Plan,
    metrics: &Metrics,
    current: u32,
    rate: f64,
    life: Seconds,
) -> u32 {
    if metrics.waiting.is_empty() {
        return 0;
    }
    let Plan { service, startup, slack, .. } = plan;
    let pace = service.throughput();
    let total_workers = f64::from(metrics.consuming.min(current)) + metrics.external_workers;
    let coming = f64::from(current.saturating_sub(metrics.consuming));
    let waited = metrics.booting_for.iter().sum::<f64>() / metrics.booting_for.len().max(1) as f64;
    let coming_in = (startup.first - waited).max(startup.each_more * coming / 2.0);
    let new_in = startup.first.max(startup.each_more * coming);
    // What is due sooner than this is given this long: a worker that is started for a moment's
    // use would arrive as the backlog ends.
    let soonest = new_in + (slack / 4.0).max(life / 50.0).max(0.5);
    // Messages in a worker's prefetch buffer are out of a new worker's reach.
    let buffered = (metrics.waiting_count() - metrics.ready as f64).max(0.0);

    let workers_for = |messages: f64, due: Seconds| {
        let due = due.max(soonest);
        // A worker begins messages as it arrives, and then at its pace.
        let by_arrival = service.mean / 2.0;
        let begun =
            pace * (total_workers * due + coming * ((due - coming_in).max(0.0) + by_arrival));
        let short = (messages - begun).min(messages - buffered - coming).max(0.0);
        let useful = due - new_in + by_arrival;
        let at_once = short / pace / useful;
        // On a slow engine the later ones of a batch help less, and at some point not at all.
        let lost = (2.0 * at_once * startup.each_more / useful).min(1.0);
        (2.0 * at_once / (1.0 + (1.0 - lost).sqrt())).min(short / service.concurrency)
    };
    let (mut ahead, mut most) =
        (0.0, workers_for(metrics.waiting_count() + rate * soonest, soonest + slack));
    for cohort in &metrics.waiting {
        ahead += cohort.count;
        most = most.max(workers_for(ahead, slack - cohort.age));
    }
    // A twentieth of a worker is within the error of the measurements.
    (most - 0.05).ceil().min(1e6) as u32
}
