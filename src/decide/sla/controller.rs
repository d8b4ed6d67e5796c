//! Proposes a worker count from the deadlines, the reserve and the cost of starts.

use serde::{Deserialize, Serialize};

use super::{budget::Budget, churn::Churn, deadline, plan::Plan, reserve::Reserve};
use crate::model::{
    Metrics, Proposal, Reason, STATS_INTERVAL, Seconds, Sla, SlaReason, StartupTime, Time,
};
/// A pool that has had no new message for this long gives up its spare workers.
const IDLE_TIME: Seconds = 60.0;
/// Where only trying shows whether fewer workers will do, this long passes between two tries.
const PROBE_TIME: Seconds = 10.0;
/// Until the first start has been timed.
const USUAL_STARTUP: StartupTime = StartupTime { first: 1.0, each_more: 0.0 };

type Choice = (u32, SlaReason);

/// What the controller has learned of the traffic, to be kept across a restart.
///
/// It is stored in a pool's checkpoint, so the serialized names in it must not change.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ControllerState {
    budget: Budget,
    reserve: Reserve,
}

#[derive(Default)]
pub struct SlaController {
    pub state: ControllerState,
    churn: Churn,
    last: Option<Time>,
    /// When a message last arrived or waited.
    last_arrival: Time,
    /// Since when workers have been at a backlog without any service time being known.
    guessing_since: Option<Time>,
    /// When fewer workers were last tried, or there was no cause to.
    last_probe: Time,
}

impl SlaController {
    pub fn propose(
        &mut self,
        now: Time,
        sla: Sla,
        headroom: f64,
        metrics: &Metrics,
        current: u32,
    ) -> Proposal {
        let span = self.last.replace(now).map_or(0.0, |last| now - last);
        let limit = sla.limit() * (1.0 - headroom);
        let startup = metrics.startup.unwrap_or(USUAL_STARTUP);
        self.state.budget.record(span, &metrics.finished, limit);
        if !metrics.waiting.is_empty() || metrics.arrivals.iter().any(|slice| slice.count > 1e-6) {
            self.last_arrival = now;
        }
        let load = metrics
            .service
            .map_or(0.0, |service| metrics.traffic.average_rate / service.throughput());
        self.churn.price(
            (load - metrics.external_workers).max(0.0),
            metrics.traffic.burstiness,
            startup,
        );
        self.churn.record(span, current);

        let (count, reason) = match metrics.service {
            None => self.guess(now, limit, metrics, current),
            Some(service) => {
                let plan =
                    Plan::new(limit, self.state.budget.margin(sla.budget()), service, startup);
                self.follow(now, &plan, load, metrics, current)
            }
        };
        Proposal { count, reason: Reason::Sla(reason) }
    }

    /// Until a message has been finished, each takes at least as long as the workers have been at
    /// it. The pool grows with that time, a few workers at first in case the guess is far off.
    fn guess(&mut self, now: Time, limit: Seconds, metrics: &Metrics, current: u32) -> Choice {
        let waiting = metrics.ready;
        if waiting == 0 {
            self.guessing_since = None;
            return self.release(now, metrics, current);
        }
        // The counters that would end the guessing can take this long, whatever the limit.
        let limit = limit.max(STATS_INTERVAL);
        let since =
            (metrics.total_workers() > 0.0).then(|| *self.guessing_since.get_or_insert(now));
        let spent = since.map_or(0.0, |since| now - since) / limit;
        let needed = waiting as f64 * (spent.max(0.05) / 0.75).min(1.0);
        let wanted = needed.min(4.0 + 120.0 * spent) - metrics.external_workers;
        let workers = current.max(wanted.ceil() as u32);
        (workers, SlaReason::FirstBurst { waiting, workers })
    }

    /// `load` is the number of workers that the usual arrivals keep busy.
    fn follow(
        &mut self,
        now: Time,
        plan: &Plan,
        load: f64,
        metrics: &Metrics,
        current: u32,
    ) -> Choice {
        let reserve = self.state.reserve.size(plan, load, &metrics.arrivals);
        let idle = now - self.last_arrival >= IDLE_TIME && plan.start_fits();
        let reserve =
            if idle { 0 } else { reserve.saturating_sub(metrics.external_workers as u32) };
        // The rate of the first seconds is too little to forecast from.
        let trust = (metrics.observed_for / (2.0 * STATS_INTERVAL)).min(1.0);
        let rate = expected_rate(
            metrics.traffic.average_rate,
            trust * metrics.arrival_rate.unwrap_or(0.0),
        );
        let more = deadline::shortfall(plan, metrics, current, rate, self.churn.life_of_next());

        let (count, reason) = if more > 0 {
            let (waiting, each) =
                (metrics.waiting_count().ceil() as u64, 1.0 / plan.service.throughput());
            let workers = current + more;
            (workers, SlaReason::Deadline { waiting, each, workers, limit: plan.limit })
        } else if current == 0 && metrics.ready > 0 && metrics.external_workers == 0.0 {
            (1, SlaReason::Wake { waiting: metrics.ready })
        } else if metrics.ready == 0 && metrics.waiting_count() > metrics.total_workers() / 4.0 {
            self.probe(now, plan, metrics, current)
        } else {
            self.release(now, metrics, current)
        };
        if reserve < count.max(1) {
            return (count, reason);
        }
        let (rate, startup) = (metrics.traffic.average_rate, plan.startup.first);
        (reserve, SlaReason::Reserve { workers: reserve, rate, startup })
    }

    /// Workers that hold several messages each may be working on them all, or have a line in their
    /// prefetch buffers. Only taking some away tells which.
    fn probe(&mut self, now: Time, plan: &Plan, metrics: &Metrics, current: u32) -> Choice {
        let fewer = (current * 9 / 10).max(self.churn.keep()).max(1);
        let wait = metrics.waiting_count() / (metrics.total_workers() * plan.service.throughput());
        if wait >= plan.slack || fewer >= current || !metrics.is_settled() {
            self.last_probe = now;
        } else if now - self.last_probe >= PROBE_TIME {
            self.last_probe = now;
            return (fewer, SlaReason::Probe { backlog: metrics.backlog(), workers: fewer });
        }
        (current, SlaReason::Busy { backlog: metrics.backlog(), workers: current })
    }

    /// The count when no more workers are needed.
    fn release(&mut self, now: Time, metrics: &Metrics, current: u32) -> Choice {
        let (backlog, quiet_for) = (metrics.backlog(), metrics.quiet_for);
        if metrics.ready > 0 {
            self.last_probe = now;
            return (current, SlaReason::Busy { backlog, workers: current });
        }
        if current > 0 && !metrics.is_settled() {
            return (current, SlaReason::Measuring);
        }
        let Some(busy) = metrics.busy else {
            // Workers may be busy unseen, so they go by halves until something waits.
            let drain_after = metrics.quiet_time();
            if current > 0 && (quiet_for < drain_after || now - self.last_probe < PROBE_TIME) {
                return (current, SlaReason::Quiet { drain_after });
            }
            self.last_probe = now;
            return (current / 2, SlaReason::Idle { quiet_for });
        };
        let ours = (busy - metrics.external_workers).ceil().max(0.0) as u32;
        let needed = ours.max(u32::from(backlog > 0)).min(current);
        let active = now - self.last_arrival < IDLE_TIME;
        let spare = if active { self.churn.keep().min(current) } else { 0 };
        match needed.max(spare) {
            count if count > needed => (count, SlaReason::Spare { workers: count }),
            count if backlog == 0 => (count, SlaReason::Idle { quiet_for }),
            count if count < current => (count, SlaReason::Surplus { busy, workers: count }),
            count => (count, SlaReason::Busy { backlog, workers: count }),
        }
    }
}

/// The arrival rate to plan for. A rise of the `latest` rate above the `average` counts only as far
/// as chance does not explain it.
fn expected_rate(average: f64, latest: f64) -> f64 {
    /// The seconds that the latest rate covers, and how many standard deviations are chance.
    const WINDOW: Seconds = 10.0;
    const DEVIATIONS: f64 = 2.0;
    let chance = DEVIATIONS * (latest / WINDOW).sqrt();
    latest.min(average).max(latest - chance)
}
