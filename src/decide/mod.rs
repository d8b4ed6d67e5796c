//! Metrics, settings and `now` become a decision. Nothing here does I/O or reads a clock.

mod sla;

use crate::{
    config::Policy,
    model::{Decision, Fleet, Metrics, Now, Reason, Warning},
};

/// How many workers are started before any is known to get to work.
const ON_TRUST: u32 = 4;

/// Everything that a decision rests on.
#[derive(Clone, Copy)]
pub struct Situation<'a> {
    pub now: Now,
    pub fleet: Fleet,
    /// `None` without a fresh reading.
    pub metrics: Option<&'a Metrics>,
    /// The operator stopped the service.
    pub stopped: bool,
    /// One of the pool's queues does not exist.
    pub queue_missing: bool,
}

/// Decides one pool's count.
#[derive(Default)]
pub struct Decider {
    sla: sla::Controller,
    desired: Option<u32>,
    /// A worker has been seen to take messages.
    proven: bool,
}

impl Decider {
    pub fn decide(&mut self, policy: &Policy, situation: Situation) -> Decision {
        let Situation { now, fleet, metrics, stopped, queue_missing } = situation;
        if stopped {
            self.desired = None;
            return Decision { desired: 0, max: policy.max, reasons: vec![Reason::Stopped] };
        }
        let current = self.desired.unwrap_or(fleet.size());
        let proposal = (policy.sla.zip(metrics)).map(|(sla, metrics)| {
            self.sla.propose(now.time, sla, policy.headroom, metrics, current)
        });
        let (mut desired, mut reasons) = match proposal {
            Some(proposal) => (proposal.count, vec![proposal.reason]),
            None if queue_missing => (current, Vec::new()),
            None => (current, vec![Reason::NoReadings]),
        };
        if let Some(limit) = metrics.and_then(|metrics| self.trust(policy, metrics, current))
            && desired > limit
        {
            reasons.push(Reason::Unproven { wanted: desired });
            desired = limit;
        }
        let floors = [
            (policy.min, Reason::Min(policy.min)),
            (if metrics.is_none() { policy.default } else { 0 }, Reason::Default(policy.default)),
            (queue_missing.into(), Reason::MissingQueue),
            (metrics.is_some_and(|metrics| metrics.auto_delete).into(), Reason::AutoDelete),
        ];
        for (floor, reason) in floors {
            if desired < floor || reasons.is_empty() && floor > 0 {
                desired = desired.max(floor);
                reasons.push(reason);
            }
        }
        if desired > policy.max {
            reasons.push(Reason::Max { max: policy.max, wanted: desired });
            desired = policy.max;
        }
        self.desired = Some(desired);
        Decision { desired, max: policy.max, reasons }
    }

    /// The most that may be asked for while the workers are in doubt. Those that crash or never
    /// connect leave the backlog growing, which must not drive the pool to its maximum.
    fn trust(&mut self, policy: &Policy, metrics: &Metrics, current: u32) -> Option<u32> {
        self.proven |= metrics.working > 0;
        if !self.proven {
            return Some(current.max(ON_TRUST.min(policy.max / 2)).max(1));
        }
        let (startup, waited) = metrics.startup.zip(metrics.coming.first())?;
        let queued = startup.each_more * metrics.coming.len().max(current as usize) as f64;
        (*waited > 5.0 + 3.0 * (startup.first + queued)).then_some(current)
    }

    pub fn warning(policy: &Policy, metrics: &Metrics) -> Option<Warning> {
        let (sla, service) = policy.sla.zip(metrics.service)?;
        (service.mean > sla.limit())
            .then_some(Warning::ServiceOverSla { service_time: service.mean, sla })
    }
}
