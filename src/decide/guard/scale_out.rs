//! Runs the checks for bottlenecks, and turns the result into a cap on the worker count, warnings
//! and advice for publishers.

use super::{
    diagnosis::{
        BottleneckDiagnosis, StallDetector, excessive_prefetch, redelivery_loop,
        single_active_consumer, slow_service,
    },
    saturation::SaturationDetector,
};
use crate::model::{
    Admission, Bottleneck, Decision, Limit, Metrics, Overload, Proposal, Reason, STATS_INTERVAL,
    Seconds, Sla, Time, Warning,
};

/// The limit on critical time that the checks use for a pool without an SLA.
const DEFAULT_LIMIT: Seconds = 60.0;
/// An overload warning outlasts its cause by this long, so that it does not flap.
const OVERLOAD_HOLD_TIME: Seconds = 5.0;
/// It takes this long to learn whether workers that hold several messages process them all at once.
const CONCURRENCY_LEARNING_TIME: Seconds = 3.0 * STATS_INTERVAL;

#[derive(Default)]
pub struct ScaleOutGuard {
    /// The bottlenecks that users are told of.
    bottlenecks: Vec<Bottleneck>,
    cap: Option<WorkerCap>,
    last_overload: Option<Overload>,
    last_overload_at: Time,
    service_time_known_for: Seconds,
    stall: StallDetector,
    saturation: SaturationDetector,
    examined_at: Time,
}

/// The most workers of this pool that are useful, and the bottleneck that is the cause.
#[derive(Clone, Copy)]
struct WorkerCap {
    workers: u32,
    bottleneck: Bottleneck,
}

impl ScaleOutGuard {
    /// Looks for bottlenecks in the latest metrics.
    pub fn update(&mut self, now: Time, sla: Option<Sla>, metrics: &Metrics) {
        let span = now - self.examined_at;
        self.examined_at = now;
        self.service_time_known_for =
            if metrics.service.is_some() { self.service_time_known_for + span } else { 0.0 };
        self.stall.update(span, metrics);

        // The order matters: each bottleneck can also cause the symptoms of those after it.
        let limit = sla.map_or(DEFAULT_LIMIT, |sla| sla.limit());
        let diagnosis = single_active_consumer(metrics)
            .or_else(|| redelivery_loop(metrics))
            .or_else(|| self.stall.diagnose(limit, metrics))
            .or_else(|| self.saturation.diagnose(now, span, limit, metrics))
            .or_else(|| slow_service(sla, metrics))
            .or_else(|| excessive_prefetch(limit, metrics));

        self.cap = None;
        self.bottlenecks.clear();
        if let Some(BottleneckDiagnosis { bottleneck, useful_workers }) = diagnosis {
            if let Some(useful_workers) = useful_workers {
                let workers = (useful_workers - metrics.external_workers).ceil().max(0.0) as u32;
                self.cap = Some(WorkerCap { workers, bottleneck });
            }
            let depends_on_concurrency = matches!(bottleneck, Bottleneck::ExcessivePrefetch { .. });
            if !depends_on_concurrency || self.knows_concurrency(metrics) {
                self.bottlenecks.push(bottleneck);
            }
        }
        if metrics.scheduled > 0 {
            self.bottlenecks.push(Bottleneck::Scheduled { count: metrics.scheduled });
        }
    }

    fn knows_concurrency(&self, metrics: &Metrics) -> bool {
        self.service_time_known_for >= CONCURRENCY_LEARNING_TIME
            || metrics.service.is_some_and(|service| service.prefetch == 1.0)
    }

    pub fn bottlenecks(&self) -> &[Bottleneck] {
        &self.bottlenecks
    }

    /// Warns of the bottlenecks and, if more workers would help, of the limit that forbids them.
    pub fn warnings(
        &mut self,
        decision: &Decision,
        metrics: &Metrics,
    ) -> impl Iterator<Item = Warning> {
        if let Some(overload) = forecast_overload(decision, metrics) {
            self.last_overload = Some(overload);
            self.last_overload_at = self.examined_at;
        } else if self.examined_at - self.last_overload_at >= OVERLOAD_HOLD_TIME {
            self.last_overload = None;
        }
        let more_workers_would_help = self.cap.is_none() && self.knows_concurrency(metrics);
        let overload = self.last_overload.filter(|_| more_workers_would_help);
        let bottlenecks = self.bottlenecks.iter().copied().map(Warning::Bottleneck);
        bottlenecks.chain(overload.map(Warning::Overload))
    }

    /// Whether publishers should wait. They should only if a limit or a bottleneck keeps the pool
    /// from meeting its SLA, and not for a burst that workers are being started for.
    pub fn admission(&self, decision: &Decision, metrics: &Metrics) -> Admission {
        let critical_time = match forecast_overload(decision, metrics) {
            Some(overload) => Some(overload.critical_time),
            None if self.cap.is_some() && metrics.ready > 0 => metrics.oldest_age,
            None => None,
        };
        match (critical_time, decision.sla) {
            (Some(time), Some(sla)) if time > sla.limit() => {
                Admission::RetryAfter(time - sla.limit())
            }
            _ => Admission::Open,
        }
    }

    /// Caps an SLA controller's proposal. Only saturation removes workers. The other bottlenecks
    /// just prevent scaling out.
    pub(crate) fn cap_proposal(&self, proposal: Proposal, current: u32) -> Proposal {
        let Some(WorkerCap { workers, bottleneck }) = self.cap else { return proposal };
        let max = match bottleneck {
            Bottleneck::Saturated { .. } => workers,
            _ => workers.max(current),
        };
        if proposal.count < max {
            proposal
        } else {
            Proposal { count: max, reason: Reason::Bottleneck(bottleneck) }
        }
    }
}

/// Forecasts the SLA miss, if `max` or the shared limit denies the pool workers that it needs.
fn forecast_overload(decision: &Decision, metrics: &Metrics) -> Option<Overload> {
    let sla = decision.sla?;
    let service = metrics.service?;
    let is_at_limit = decision.desired >= decision.max || decision.is_limited_by(Limit::Shared);
    let waiting = metrics.waiting_count();
    let workers = (f64::from(decision.desired) + metrics.external_workers).max(1.0);
    let capacity = workers * service.throughput();
    let critical_time = waiting / capacity + service.mean;
    let allowed_wait = sla.limit() - service.mean;
    if !is_at_limit || critical_time <= sla.limit() || allowed_wait <= 0.0 {
        return None;
    }
    let arrival_rate = metrics.arrival_rate.unwrap_or(0.0);
    let needed_capacity = (waiting / allowed_wait).max(arrival_rate);
    let needed = needed_capacity / service.throughput() - metrics.external_workers;
    Some(Overload {
        sla,
        workers: decision.desired,
        critical_time,
        needed: needed.ceil() as u32,
        clear_in: (capacity > arrival_rate).then(|| waiting / (capacity - arrival_rate)),
    })
}
