//! Metrics, settings and `now` become a decision. Nothing here does I/O or reads a clock.
//!
//! The `calendar` picks a profile. Its SLA and each of its rules cast a `vote`, and `combine`
//! makes one count of them. The `doctor` holds the SLA back where more workers would not help.
//! Under a common limit, `share` may then cut the count.

mod calendar;
mod combine;
mod doctor;
mod lint;
mod pace;
mod rulebook;
mod series;
mod share;
mod sla;
mod times;
mod vote;
mod what_if;
mod window;

pub use doctor::Doctor;
pub use lint::lint;
pub use share::{Claim, share};
pub use sla::Experience;
pub use times::Times;
pub use what_if::what_if;

use crate::{
    config::Policy,
    model::{
        Admission, Bottleneck, Decision, Fleet, Metric, Metrics, Now, Reason, Sample, Seconds,
        Startup, Time, Warning,
    },
};
use calendar::Calendar;
use combine::{bound, combine};
use rulebook::Rulebook;
use vote::{Say, Vote};

/// How many workers are started before any is known to get to work.
const ON_TRUST: u32 = 4;
/// How early a scheduled minimum is started while no start has been timed.
const UNMEASURED_LEAD: Seconds = 60.0;
const LONGEST_LEAD: Seconds = 3600.0;

/// Everything that a decision rests on.
#[derive(Clone, Copy)]
pub struct Situation<'a> {
    pub now: Now,
    pub fleet: Fleet,
    /// `None` without a fresh reading.
    pub metrics: Option<&'a Metrics>,
    /// What rules look at besides `metrics`. Whatever is in neither is missing.
    pub outside: &'a [(Metric, Sample<'a>)],
    /// The operator stopped the service.
    pub stopped: bool,
    /// One of the pool's queues does not exist.
    pub queue_missing: bool,
}

impl<'a> Situation<'a> {
    /// A pool with nothing amiss, and no metrics but those of its queues.
    pub fn new(now: Now, fleet: Fleet, metrics: Option<&'a Metrics>) -> Self {
        Self { now, fleet, metrics, outside: &[], stopped: false, queue_missing: false }
    }
}

/// Decides one pool's count.
pub struct Decider {
    policy: Policy,
    calendar: Calendar,
    sla: sla::Controller,
    doctor: Doctor,
    rulebook: Rulebook,
    trust: Trust,
    startup: Option<Startup>,
    desired: Option<u32>,
}

impl Decider {
    pub fn new(policy: Policy) -> Self {
        let mut rulebook = Rulebook::default();
        rulebook.revise(&[], &policy.rules);
        let (calendar, sla, doctor, trust) = Default::default();
        Self { policy, calendar, sla, doctor, rulebook, trust, startup: None, desired: None }
    }

    /// Goes on under another policy, with all that has been learned.
    pub fn revise(&mut self, policy: Policy) {
        self.rulebook.revise(&self.policy.rules, &policy.rules);
        self.calendar = Calendar::default();
        self.policy = policy;
    }

    pub fn experience(&self) -> Experience {
        self.sla.past.clone()
    }

    pub fn recall(&mut self, experience: Experience) {
        self.sla.past = experience;
    }

    /// For a pool that shares no limit with others.
    pub fn decide(&mut self, situation: Situation) -> Decision {
        let decision = self.propose(situation);
        self.commit(situation.now.time, decision.desired);
        decision
    }

    /// What the pool asks for. [`commit`](Self::commit) must follow, with what it gets.
    pub fn propose(&mut self, situation: Situation) -> Decision {
        let Situation { now, fleet, metrics, stopped, queue_missing, .. } = situation;
        let policy = &self.policy;
        self.startup = metrics.and_then(|metrics| metrics.startup).or(self.startup);
        let (profile, coming) = self.calendar.at(policy, now.wall, || lead(policy, self.startup));
        if stopped {
            self.desired = None;
            let (max, sla, reasons) = (profile.max, profile.sla, vec![Reason::Stopped]);
            return Decision {
                desired: 0,
                min: 0,
                max,
                profile: profile.name.clone(),
                sla,
                reasons,
            };
        }
        let current = *self.desired.get_or_insert(fleet.size());

        metrics.inspect(|metrics| self.doctor.examine(now.time, profile.sla, metrics));
        let mut votes = Vec::with_capacity(1 + profile.rules.len());
        match (metrics, profile.sla) {
            (Some(metrics), Some(sla)) => {
                let proposal = self.sla.propose(now.time, sla, profile.headroom, metrics, current);
                votes.push(Vote::of_sla(self.doctor.restrain(proposal, current), true, current));
            }
            (Some(_), None) => {}
            (None, _) => {
                let reason = if queue_missing { Reason::MissingQueue } else { Reason::NoReadings };
                votes.push(Vote::without_count(Say::Missing, reason));
            }
        }
        let standing = self.rulebook.vote(policy, profile, &situation, current, &mut votes);
        let mut decision = combine(profile, &votes, standing);

        if let Some(limit) = metrics.and_then(|m| self.trust.limit(profile.max, m, current))
            && decision.desired > limit
        {
            decision.reasons.push(Reason::Unproven { wanted: decision.desired });
            decision.desired = limit;
        }
        let early = coming.filter(|coming| coming.min > profile.min).map(|coming| {
            decision.max = decision.max.max(coming.min);
            (coming.min, Reason::Coming { profile: coming.name.clone(), min: coming.min })
        });
        let floors = [
            queue_missing.then_some((1, Reason::MissingQueue)),
            metrics.is_some_and(|metrics| metrics.auto_delete).then_some((1, Reason::AutoDelete)),
            // A worker that stops gives them back, and they would wake the pool again.
            // While other messages come, they need a worker with room for them too.
            metrics.filter(|metrics| metrics.scheduled > 0).map(|metrics| {
                let in_use = metrics.backlog() > 0 || metrics.completion_rate > Some(0.0);
                let clogged = if in_use { metrics.clogged } else { 0 };
                (
                    1 + clogged,
                    Reason::Bottleneck(Bottleneck::Scheduled { count: metrics.scheduled }),
                )
            }),
            early,
        ];
        bound(&mut decision, profile, &votes, floors.into_iter().flatten());
        decision
    }

    /// Takes note of the count that the pool is given.
    pub fn commit(&mut self, now: Time, count: u32) {
        // A stopped service has no count of ours: it begins again from what the operator starts.
        if let Some(desired) = &mut self.desired {
            self.rulebook.pace.moved(now, std::mem::replace(desired, count), count);
        }
    }

    /// Why more workers would not help or, where they would, why the pool cannot have them.
    /// `decision` is the last one, as a shared limit left it.
    pub fn warnings(
        &mut self,
        decision: &Decision,
        metrics: &Metrics,
    ) -> impl Iterator<Item = Warning> {
        self.doctor.warnings(decision, metrics)
    }

    pub fn admission(&self, decision: &Decision, metrics: &Metrics) -> Admission {
        self.doctor.admission(decision, metrics)
    }
}

/// How long before a scheduled minimum its workers are asked for, with room for a slow start.
fn lead(policy: &Policy, startup: Option<Startup>) -> Seconds {
    let most = f64::from(policy.profiles().map(|profile| profile.min).max().unwrap_or(0));
    let measured = startup.map(|startup| 10.0 + 2.0 * (startup.first + startup.each_more * most));
    measured.unwrap_or(UNMEASURED_LEAD + most).min(LONGEST_LEAD)
}

/// Workers that crash or never connect leave the backlog growing, which must not drive the pool to
/// its maximum.
#[derive(Default)]
struct Trust {
    /// A worker has been seen to take messages.
    proven: bool,
}

impl Trust {
    /// The most that may be asked for while the workers are in doubt.
    fn limit(&mut self, max: u32, metrics: &Metrics, current: u32) -> Option<u32> {
        self.proven |= metrics.working > 0;
        if !self.proven {
            return Some(current.max(ON_TRUST.min(max / 2)).max(1));
        }
        let (startup, waited) = metrics.startup.zip(metrics.coming.first())?;
        let queued = startup.each_more * metrics.coming.len().max(current as usize) as f64;
        (*waited > 5.0 + 3.0 * (startup.first + queued)).then_some(current)
    }
}

#[cfg(test)]
mod tests;
