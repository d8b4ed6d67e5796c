//! The SLA controller: the fewest workers that keep the promise.
//!
//! Three questions are asked in turn. Do the messages that wait need more workers to meet their
//! deadlines? Is a reserve needed, because a start takes longer than a message can wait? And if
//! workers are idle, has the pool paid off its starts, so that they may go?

mod budget;
mod churn;
mod deadline;
mod reserve;

use crate::model::{Metrics, Proposal, Reason, Seconds, Service, Sla, SlaReason, Startup, Time};
use budget::Budget;
use churn::Churn;
use reserve::Reserve;

/// On depth alone, workers begin to go when nothing has waited for this long.
const QUIET_TIME: Seconds = 60.0;
/// The same where an API leaves out the unacked count, which is more likely a passing fault.
const WITHHELD_TIME: Seconds = 1800.0;
/// A pool that has seen no message for this long gives up its spare workers.
const IDLE_TIME: Seconds = 60.0;

#[derive(Default)]
pub(super) struct Controller {
    budget: Budget,
    churn: Churn,
    reserve: Reserve,
    last: Option<Time>,
    /// When the first worker got to work without any service time being known.
    guessing_since: Option<Time>,
    last_release: Time,
}

/// What the parts of the controller plan with.
#[derive(Clone, Copy)]
struct Plan {
    limit: Seconds,
    /// The share of messages that may be late from here on.
    allowance: f64,
    service: Service,
    startup: Startup,
    /// How long a message may wait for a worker.
    slack: Seconds,
}

impl Controller {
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
        self.budget.record(span, &metrics.finished, limit);
        let startup = metrics.startup.unwrap_or(Startup { first: 1.0, each_more: 0.0 });
        self.churn.record(span, metrics, current, startup);
        let (count, reason) = match metrics.service {
            None => self.guess(now, limit, metrics, current),
            Some(service) => {
                let allowance = self.budget.allowance(sla.budget());
                let tail = service.quantile(1.0 - allowance);
                let slack = (limit - tail).max((limit - service.mean) / 4.0).max(0.0);
                let plan = Plan { limit, allowance, service, startup, slack };
                self.plan(now, &plan, metrics, current)
            }
        };
        Proposal { count, reason: Reason::Sla(reason) }
    }

    /// Until a message has been finished, each takes at least as long as the workers have been
    /// at it. The pool may double as that time grows.
    fn guess(&mut self, now: Time, limit: Seconds, metrics: &Metrics, current: u32) -> Choice {
        let waiting = metrics.ready;
        if waiting == 0 {
            self.guessing_since = None;
            return self.release(now, metrics, current, 0);
        }
        let working = metrics.servers() > 0.0;
        let spent = if working { now - *self.guessing_since.get_or_insert(now) } else { 0.0 };
        let needed = waiting as f64 * spent.max(limit / 20.0) / (limit * 0.75);
        let trusted = 4.0 * (1.0 + spent * 20.0 / limit);
        let wanted = needed.min(trusted).min(waiting as f64) - metrics.others;
        let workers = current.max(wanted.ceil() as u32);
        (workers, SlaReason::FirstBurst { waiting, workers })
    }

    fn plan(&mut self, now: Time, plan: &Plan, metrics: &Metrics, current: u32) -> Choice {
        let waiting = metrics.ready;
        let reserve = self.reserve.size(plan, metrics);
        let workers = current + deadline::shortfall(plan, metrics, current, self.churn.life());
        if workers > current.max(reserve) {
            let each = 1.0 / plan.service.throughput();
            let waiting = metrics.waiting.iter().map(|cohort| cohort.count).sum::<f64>() as u64;
            return (workers, SlaReason::Deadline { waiting, each, workers, limit: plan.limit });
        }
        if reserve == 0 && current == 0 && waiting > 0 && metrics.others == 0.0 {
            return (1, SlaReason::Wake { waiting });
        }
        match self.release(now, metrics, current, reserve) {
            (count, _) if count <= reserve && reserve > 0 => {
                let (rate, startup) = (self.reserve.rate(), plan.startup.first);
                (reserve, SlaReason::Reserve { workers: reserve, rate, startup })
            }
            choice => choice,
        }
    }

    /// The count when no more workers are needed.
    fn release(&mut self, now: Time, metrics: &Metrics, current: u32, reserve: u32) -> Choice {
        let (backlog, quiet_for) = (metrics.backlog(), metrics.quiet_for);
        if metrics.ready > 0 {
            return (current, SlaReason::Busy { backlog, workers: current });
        }
        let Some(busy) = metrics.busy else {
            // Workers may be busy unseen, so they go a few at a time until something waits.
            let drain_after = if metrics.unacked_withheld { WITHHELD_TIME } else { QUIET_TIME };
            let due = quiet_for >= drain_after && now - self.last_release >= QUIET_TIME / 12.0;
            if !due && current > 0 {
                return (current, SlaReason::Quiet { drain_after });
            }
            self.last_release = now;
            return (current * 2 / 3, SlaReason::Idle { quiet_for });
        };
        let ours = (busy - metrics.others).ceil().max(0.0) as u32;
        let needed = ours.max(u32::from(backlog > 0)).min(current);
        if current > 0 && (!metrics.is_settled() || backlog > 0 && metrics.service.is_none()) {
            return (current, SlaReason::Measuring);
        }
        let spare = if quiet_for < IDLE_TIME { self.churn.keep().min(current) } else { 0 };
        match needed.max(spare).max(reserve.min(current)) {
            count if count > needed => (count, SlaReason::Spare { workers: count }),
            count if backlog == 0 => (count, SlaReason::Idle { quiet_for }),
            count if count < current => (count, SlaReason::Surplus { busy, workers: count }),
            count => (count, SlaReason::Busy { backlog, workers: count }),
        }
    }
}

type Choice = (u32, SlaReason);
