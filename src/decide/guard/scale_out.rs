//! Recognises when more workers will not help, and holds the SLA controller back for as long.

use super::saturation::Saturation;
use crate::model::{
    Admission, Bottleneck, Decision, Limit, Metrics, Overload, Proposal, Reason, STATS_INTERVAL,
    Seconds, Sla, Time, Warning,
};

/// What "slow" is measured against where no SLA says.
const USUAL_LIMIT: Seconds = 60.0;
/// One or two workers may just have long messages; this many that all finish nothing are stuck.
const WITNESSES: f64 = 3.0;
/// A pool on the edge of its limit is warned of once, not each time that it crosses it.
const LINGER: Seconds = 5.0;

#[derive(Default)]
pub struct ScaleOutGuard {
    troubles: Vec<Bottleneck>,
    /// The most workers that can be of use, and the trouble that says so.
    ceiling: Option<(u32, Bottleneck)>,
    /// The last overload, and when it was last true.
    overload: Option<(Overload, Time)>,
    service_known_for: Seconds,
    saturation: Saturation,
    last: Time,
    /// The service time before workers last stopped finishing, which inflates it.
    healthy_service: Option<Seconds>,
    /// Since then: how long messages have waited, and how many should have been finished.
    stall: (Seconds, f64),
}

/// A trouble, and the most workers that are of use while it lasts.
type Finding = (Bottleneck, Option<f64>);

impl ScaleOutGuard {
    pub fn examine(&mut self, now: Time, sla: Option<Sla>, metrics: &Metrics) {
        let span = now - std::mem::replace(&mut self.last, now);
        let limit = sla.map_or(USUAL_LIMIT, |sla| sla.limit());
        self.watch_stall(span, metrics);
        // Each of these would also pass for one of those after it.
        let finding = (single_active(metrics))
            .or_else(|| poison(metrics))
            .or_else(|| self.stuck(limit, metrics))
            .or_else(|| self.saturation.examine(now, span, limit, metrics))
            .or_else(|| slow_service(sla, metrics))
            .or_else(|| self.hoarding(limit, metrics));
        self.ceiling = finding.and_then(|(trouble, useful)| {
            Some(((useful? - metrics.external_workers).ceil().max(0.0) as u32, trouble))
        });
        let scheduled = Bottleneck::Scheduled { count: metrics.scheduled };
        self.troubles.clear();
        self.service_known_for = metrics.service.map_or(0.0, |_| self.service_known_for + span);
        let doubtful =
            |trouble: &_| matches!(trouble, Bottleneck::Hoarding { .. }) && !self.is_sure(metrics);
        let trouble = finding.map(|(trouble, _)| trouble).filter(|trouble| !doubtful(trouble));
        self.troubles.extend(trouble);
        self.troubles.extend((metrics.scheduled > 0).then_some(scheduled));
    }

    /// It takes some seconds to tell whether workers that hold several messages work on them all.
    fn is_sure(&self, metrics: &Metrics) -> bool {
        self.service_known_for >= 3.0 * STATS_INTERVAL
            || metrics.service.is_some_and(|service| service.prefetch == 1.0)
    }

    pub fn troubles(&self) -> &[Bottleneck] {
        &self.troubles
    }

    /// The troubles or, where more workers would help, why the pool cannot have them.
    pub fn warnings(
        &mut self,
        decision: &Decision,
        metrics: &Metrics,
    ) -> impl Iterator<Item = Warning> {
        let lingering = self.overload.filter(|(_, at)| self.last - *at < LINGER);
        self.overload = overload(decision, metrics).map(|it| (it, self.last)).or(lingering);
        let overload = self
            .overload
            .filter(|_| self.ceiling.is_none() && self.is_sure(metrics))
            .map(|(it, _)| it);
        self.troubles
            .iter()
            .copied()
            .map(Warning::Bottleneck)
            .chain(overload.map(Warning::Overload))
    }

    /// A burst that workers are being started for is no reason to hold messages back.
    pub fn admission(&self, decision: &Decision, metrics: &Metrics) -> Admission {
        let held_back = metrics.oldest_age.filter(|_| self.ceiling.is_some() && metrics.ready > 0);
        let time = overload(decision, metrics).map(|overload| overload.critical_time).or(held_back);
        match time.zip(decision.sla) {
            Some((time, sla)) if time > sla.limit() => Admission::RetryAfter(time - sla.limit()),
            _ => Admission::Open,
        }
    }

    /// Only saturation takes workers back. The other troubles just add none.
    pub fn restrain(&self, proposal: Proposal, current: u32) -> Proposal {
        let Some((useful, trouble)) = self.ceiling else { return proposal };
        let count =
            if let Bottleneck::Saturated { .. } = trouble { useful } else { useful.max(current) };
        if proposal.count < count {
            proposal
        } else {
            Proposal { count, reason: Reason::Bottleneck(trouble) }
        }
    }

    fn watch_stall(&mut self, span: Seconds, metrics: &Metrics) {
        if metrics.stalled_for == 0.0 {
            self.healthy_service = metrics.service.map(|service| service.mean);
            self.stall = (0.0, 0.0);
        } else if metrics.ready > 0 {
            let expected =
                self.healthy_service.map_or(0.0, |mean| span * metrics.total_workers() / mean);
            self.stall = (self.stall.0 + span, self.stall.1 + expected);
        }
    }

    fn stuck(&self, limit: Seconds, metrics: &Metrics) -> Option<Finding> {
        let (mean, stalled_for) = (self.healthy_service.unwrap_or(0.0), metrics.stalled_for);
        let (waited, expected) = self.stall;
        let evident =
            metrics.total_workers() >= WITNESSES && waited >= 2.0 + 3.0 * mean && expected >= 20.0;
        // A worker that cannot publish under an alarm is blocked with its message in hand.
        let overdue = stalled_for
            > if metrics.alarm { 2.0 + 3.0 * mean } else { limit.max(10.0 * mean.max(1.0)) };
        let held = metrics.in_flight? as u64;
        ((evident || overdue) && metrics.total_workers() > 0.0)
            .then_some((Bottleneck::Stuck { held, stalled_for }, Some(WITNESSES)))
    }

    /// Prefetched messages wait longer than the limit. A new worker gets only what is ready, a
    /// bufferful at a time, and its share of what keeps arriving.
    fn hoarding(&self, limit: Seconds, metrics: &Metrics) -> Option<Finding> {
        let (service, buffered) =
            (metrics.service?, metrics.waiting_count() - metrics.ready as f64);
        let wait = buffered / (metrics.total_workers() * service.throughput());
        let overdue = buffered >= 1.0 && metrics.ready == 0 && metrics.oldest_age > Some(limit);
        if !(metrics.total_workers() > 0.0 && (wait > limit || overdue && service.buffer() > limit))
        {
            return None;
        }
        let advice = (service.concurrency * (limit / service.mean / 4.0).max(1.0)) as u32;
        let held = metrics.in_flight? as u64;
        let for_arrivals = 1.5 * metrics.traffic.sustained_rate / service.throughput();
        let useful =
            (metrics.total_workers() + metrics.ready as f64 / service.prefetch).max(for_arrivals);
        Some((Bottleneck::Hoarding { held, prefetch: metrics.prefetch, advice }, Some(useful)))
    }
}

fn single_active(metrics: &Metrics) -> Option<Finding> {
    metrics.single_active.then_some((Bottleneck::SingleActive, Some(1.0)))
}

/// Workers that stop give back what they hold once. A loop does it over and over.
fn poison(metrics: &Metrics) -> Option<Finding> {
    let (redeliveries, finished) = metrics.redelivery_rate.zip(metrics.completion_rate)?;
    let held = metrics.in_flight.unwrap_or(0.0);
    let looping = redeliveries > finished.max(0.5)
        && redeliveries * 10.0 > 3.0 * held
        && metrics.backlog() > 0;
    // Good messages that wait behind it are still worth more workers.
    let others_wait = finished > 0.0 && metrics.ready as f64 > metrics.total_workers();
    looping.then_some((Bottleneck::Poison { redeliveries }, (!others_wait).then_some(1.0)))
}

/// The controller then plans for a limit that can be met, so there is nothing to hold back.
fn slow_service(sla: Option<Sla>, metrics: &Metrics) -> Option<Finding> {
    let (sla, service_time) = sla.zip(metrics.service.map(|service| service.mean))?;
    (service_time > sla.limit() && metrics.stalled_for < service_time)
        .then_some((Bottleneck::SlowService { service_time, sla }, None))
}

/// What lies ahead, if a limit keeps the pool from the workers that its SLA needs.
fn overload(decision: &Decision, metrics: &Metrics) -> Option<Overload> {
    let (sla, service) = decision.sla.zip(metrics.service)?;
    let shared = decision.is_limited_by(Limit::Shared);
    let (line, rate) = (metrics.waiting_count(), metrics.arrival_rate.unwrap_or(0.0));
    let pace =
        (f64::from(decision.desired) + metrics.external_workers).max(1.0) * service.throughput();
    let (critical_time, slack) = (line / pace + service.mean, sla.limit() - service.mean);
    if decision.desired < decision.max && !shared || critical_time <= sla.limit() || slack <= 0.0 {
        return None;
    }
    let needed = (line / slack).max(rate) / service.throughput() - metrics.external_workers;
    Some(Overload {
        sla,
        workers: decision.desired,
        critical_time,
        needed: needed.ceil() as u32,
        clear_in: (pace > rate).then(|| line / (pace - rate)),
    })
}
