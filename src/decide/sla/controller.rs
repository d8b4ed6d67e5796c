//! Proposes a worker count from the deadlines, the reserve and the cost of starts.

use serde::{Deserialize, Serialize};

use super::{
    budget::ErrorBudget, churn::ChurnLimiter, deadline, parameters::PlanParameters,
    reserve::ReserveSizer,
};
use crate::model::{
    Metrics, NEGLIGIBLE_COUNT, Proposal, Reason, STATS_INTERVAL, Seconds, Sla, SlaReason,
    StartupTime, Time,
};

/// A pool that has had no new message for this long gives up its spare workers.
const IDLE_TIME: Seconds = 60.0;
/// The time between two probes, which remove workers to find out whether fewer suffice.
const PROBE_TIME: Seconds = 10.0;
/// A probe keeps this many tenths of the workers.
const PROBE_TENTHS: u32 = 9;
/// The pool is probed if its workers hold more than this many unstarted messages each.
const PROBE_MIN_BUFFERED: f64 = 0.25;
/// The arrival rate is fully trusted once it has been observed for this long.
const RATE_WARMUP: Seconds = 2.0 * STATS_INTERVAL;

/// What the controller has learned of the traffic, to be kept across a restart.
///
/// It is stored in a pool's checkpoint, so the serialized names in it must not change.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ControllerState {
    budget: ErrorBudget,
    reserve: ReserveSizer,
}

#[derive(Default)]
pub struct SlaController {
    pub state: ControllerState,
    churn: ChurnLimiter,
    last_proposal: Option<Time>,
    /// When a message last arrived or waited.
    last_arrival: Time,
    /// Since when workers have been consuming a backlog without any service time being known.
    unmeasured_since: Option<Time>,
    /// When the last probe was made, or there was last no reason for one.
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
        let span = self.last_proposal.replace(now).map_or(0.0, |last| now - last);
        let limit = sla.limit() * (1.0 - headroom);
        let startup = metrics.startup.unwrap_or(StartupTime::ASSUMED);
        self.state.budget.record(span, &metrics.new_critical_times, limit);
        if !metrics.waiting.is_empty()
            || metrics.arrivals.iter().any(|interval| interval.count > NEGLIGIBLE_COUNT)
        {
            self.last_arrival = now;
        }
        let service = metrics.service.map(|it| it.with_overhead(metrics.restart_overhead));
        let load =
            service.map_or(0.0, |service| metrics.traffic.average_rate / service.throughput());
        self.churn.set_lifetimes(
            (load - metrics.external_workers).max(0.0),
            metrics.traffic.burstiness,
            startup,
        );
        self.churn.record(span, current);

        match service {
            None => self.size_without_service_time(now, limit, metrics, current),
            Some(service) => {
                let params = PlanParameters::new(
                    limit,
                    self.state.budget.margin(sla.budget()),
                    service,
                    startup,
                );
                self.size_with_service_time(now, &params, load, metrics, current)
            }
        }
    }

    /// Until a message has been finished, the service time is at least as long as the workers have
    /// been consuming. The pool grows with that time, slowly at first in case that is far off.
    fn size_without_service_time(
        &mut self,
        now: Time,
        limit: Seconds,
        metrics: &Metrics,
        current: u32,
    ) -> Proposal {
        /// The service time is assumed to be at least this share of the limit.
        const MIN_SERVICE_SHARE: f64 = 0.05;
        /// The backlog is to be cleared within this share of the limit.
        const TARGET_SHARE: f64 = 0.75;
        /// The count starts at this many workers, and may grow by this many within the limit.
        const INITIAL_WORKERS: f64 = 4.0;
        const WORKERS_PER_LIMIT: f64 = 120.0;

        let waiting = metrics.ready;
        if waiting == 0 {
            self.unmeasured_since = None;
            return self.scale_in(now, metrics, current);
        }
        // The counters can take this long to show the first finished message, whatever the limit.
        let limit = limit.max(STATS_INTERVAL);
        let elapsed_share = if metrics.total_workers() > 0.0 {
            (now - *self.unmeasured_since.get_or_insert(now)) / limit
        } else {
            0.0
        };
        let needed =
            waiting as f64 * (elapsed_share.max(MIN_SERVICE_SHARE) / TARGET_SHARE).min(1.0);
        let wanted = needed.min(INITIAL_WORKERS + WORKERS_PER_LIMIT * elapsed_share)
            - metrics.external_workers;
        let workers = current.max(wanted.ceil() as u32);
        sla_proposal(workers, SlaReason::FirstBurst { waiting, workers })
    }

    /// `load` is the number of workers that the average arrivals keep busy.
    fn size_with_service_time(
        &mut self,
        now: Time,
        params: &PlanParameters,
        load: f64,
        metrics: &Metrics,
        current: u32,
    ) -> Proposal {
        let reserve = self.state.reserve.size(params, load, &metrics.arrivals);
        let idle = now - self.last_arrival >= IDLE_TIME && params.cold_start_fits();
        let reserve =
            if idle { 0 } else { reserve.saturating_sub(metrics.external_workers as u32) };
        // The first seconds are too short a basis for a forecast.
        let confidence = (metrics.observed_for / RATE_WARMUP).min(1.0);
        let rate = expected_rate(
            metrics.traffic.average_rate,
            confidence * metrics.arrival_rate.unwrap_or(0.0),
        );
        let additional = deadline::additional_workers(
            params,
            metrics,
            current,
            rate,
            self.churn.next_lifetime(),
        );

        let for_backlog = if additional > 0 {
            let waiting = metrics.waiting_count().ceil() as u64;
            let time_per_message = 1.0 / params.service.throughput();
            let workers = current + additional;
            sla_proposal(
                workers,
                SlaReason::Deadline { waiting, time_per_message, workers, limit: params.limit },
            )
        } else if current == 0 && metrics.ready > 0 && metrics.external_workers == 0.0 {
            sla_proposal(1, SlaReason::Wake { waiting: metrics.ready })
        } else if metrics.ready == 0
            && metrics.waiting_count() > metrics.total_workers() * PROBE_MIN_BUFFERED
        {
            self.probe(now, params, metrics, current)
        } else {
            self.scale_in(now, metrics, current)
        };
        if reserve < for_backlog.count.max(1) {
            return for_backlog;
        }
        let rate = metrics.traffic.average_rate;
        let startup = params.startup.first;
        sla_proposal(reserve, SlaReason::Reserve { workers: reserve, rate, startup })
    }

    /// Workers that hold several messages each may be processing them all, or may have them
    /// waiting in their prefetch buffers. Only removing some workers tells which.
    fn probe(
        &mut self,
        now: Time,
        params: &PlanParameters,
        metrics: &Metrics,
        current: u32,
    ) -> Proposal {
        let fewer = (current * PROBE_TENTHS / 10).max(self.churn.workers_to_keep()).max(1);
        let wait =
            metrics.waiting_count() / (metrics.total_workers() * params.service.throughput());
        if wait >= params.allowed_wait || fewer >= current || !metrics.stats_are_complete() {
            self.last_probe = now;
        } else if now - self.last_probe >= PROBE_TIME {
            self.last_probe = now;
            return sla_proposal(
                fewer,
                SlaReason::Probe { backlog: metrics.backlog(), workers: fewer },
            );
        }
        sla_proposal(current, SlaReason::Busy { backlog: metrics.backlog(), workers: current })
    }

    /// The count when no more workers are needed.
    fn scale_in(&mut self, now: Time, metrics: &Metrics, current: u32) -> Proposal {
        let backlog = metrics.backlog();
        let quiet_for = metrics.quiet_for;
        if metrics.ready > 0 {
            self.last_probe = now;
            return sla_proposal(current, SlaReason::Busy { backlog, workers: current });
        }
        if current > 0 && !metrics.stats_are_complete() {
            return sla_proposal(current, SlaReason::Measuring);
        }
        let Some(busy) = metrics.busy else {
            // It is unknown how many workers are busy, so the count is halved until messages wait.
            let drain_after = metrics.idle_timeout();
            if current > 0 && (quiet_for < drain_after || now - self.last_probe < PROBE_TIME) {
                return sla_proposal(current, SlaReason::Quiet { drain_after });
            }
            self.last_probe = now;
            return sla_proposal(current / 2, SlaReason::Idle { quiet_for });
        };
        let ours = (busy - metrics.external_workers).ceil().max(0.0) as u32;
        let needed = ours.max(u32::from(backlog > 0)).min(current);
        let active = now - self.last_arrival < IDLE_TIME;
        let spare = if active { self.churn.workers_to_keep().min(current) } else { 0 };
        match needed.max(spare) {
            count if count > needed => sla_proposal(count, SlaReason::Spare { workers: count }),
            count if backlog == 0 => sla_proposal(count, SlaReason::Idle { quiet_for }),
            count if count < current => {
                sla_proposal(count, SlaReason::Surplus { busy, workers: count })
            }
            count => sla_proposal(count, SlaReason::Busy { backlog, workers: count }),
        }
    }
}

fn sla_proposal(count: u32, reason: SlaReason) -> Proposal {
    Proposal { count, reason: Reason::Sla(reason) }
}

/// The arrival rate to plan for. A rise of the `latest` rate above the `average` counts only as far
/// as chance does not explain it.
fn expected_rate(average: f64, latest: f64) -> f64 {
    /// The seconds that the latest rate covers, and how many standard deviations are chance.
    const RATE_WINDOW: Seconds = 10.0;
    const DEVIATIONS: f64 = 2.0;
    let chance = DEVIATIONS * (latest / RATE_WINDOW).sqrt();
    latest.min(average).max(latest - chance)
}
