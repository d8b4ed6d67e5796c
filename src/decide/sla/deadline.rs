//! Every waiting message has a deadline. How many more workers does it take to meet them all?

use super::Plan;
use crate::model::{Metrics, Seconds};

/// The fewest workers to add so that each prefix of the line is begun in time.
pub(super) fn shortfall(plan: &Plan, metrics: &Metrics, current: u32, life: Seconds) -> u32 {
    if metrics.waiting.is_empty() {
        return 0;
    }
    let pace = plan.service.throughput();
    let (startup, each_more) = (plan.startup.first, plan.startup.each_more);
    let servers = f64::from(metrics.working.min(current)) + metrics.others;
    let coming = f64::from(current.saturating_sub(metrics.working));
    let waited = metrics.coming.iter().sum::<f64>() / metrics.coming.len().max(1) as f64;
    let coming_in = (startup - waited).max(each_more * coming / 2.0);
    let new_in = startup.max(each_more * coming);
    // A worker that is started for a moment's use would arrive as the backlog ends.
    let least_use = (plan.slack / 4.0).max(startup / 2.0).max(life / 60.0).max(0.5);

    let waiting: f64 = metrics.waiting.iter().map(|cohort| cohort.count).sum();
    // Messages in a worker's prefetch buffer are out of a new worker's reach.
    let buffered = (waiting - metrics.ready as f64).max(0.0);
    let workers_for = |messages: f64, due: Seconds| {
        let due = due.max(new_in + least_use);
        let begun = pace * (servers * due + coming * (due - coming_in).max(0.0))
            + coming * plan.service.concurrency / 2.0;
        let short = (messages - begun).min(messages - buffered - coming).max(0.0);
        // Each new worker begins messages on arrival, and then at its pace.
        let useful = due - new_in + plan.service.mean / 2.0;
        let at_once = (short / pace / useful).min(short / plan.service.concurrency);
        // On a slow engine the later ones of a batch help less, and at some point not at all.
        2.0 * at_once / (1.0 + (1.0 - 2.0 * at_once * each_more / useful).max(0.0).sqrt())
    };

    let mut ahead = 0.0;
    let mut most: f64 = 0.0;
    for cohort in &metrics.waiting {
        ahead += cohort.count;
        most = most.max(workers_for(ahead, plan.slack - cohort.age));
    }
    let horizon = new_in + least_use;
    let future = metrics.arrival_rate.unwrap_or(0.0) * horizon;
    most = most.max(workers_for(waiting + future, horizon + plan.slack));
    (most - 0.05).ceil() as u32
}
