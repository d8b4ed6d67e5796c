//! Which count to ask a cluster for. No I/O, and no clock.
//!
//! A cluster kills what it stops once the grace period is over, and that cannot be called off. So
//! the count falls only as far as the replicas that would go can be spared.

use std::time::Duration;

use itertools::Itertools;

use super::view::{Mark, Removal, Replica, State, View};
use crate::model::{Consumer, DesiredState, JobStats};

/// A grace period this long is no engine's default: somebody has chosen it for the jobs.
const CHOSEN_GRACE: Duration = Duration::from_secs(60);
/// How many times the longest job must fit in the grace period, to stop a worker that is busy,
/// and one that was idle some seconds ago.
const MARGIN_IF_BUSY: f64 = 10.0;
const MARGIN_IF_IDLE: f64 = 2.0;

#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    pub count: u32,
    pub mark: Option<Mark>,
    /// The replicas that an engine which can be steered is to remove.
    pub victims: Vec<String>,
}

impl Step {
    pub fn changes(&self, view: &View) -> bool {
        (self.count, self.mark) != (view.count, view.mark)
    }
}

pub struct Plan<'a> {
    pub view: &'a View,
    pub order: DesiredState,
    pub drain_timeout: Duration,
}

impl Plan<'_> {
    pub fn step(&self, consumers: Option<&[Consumer]>) -> Step {
        let Self { view, order, .. } = *self;
        if !self.may_act() {
            return Step { count: view.count, mark: view.mark, victims: Vec::new() };
        }
        let victims = self.victims(consumers.unwrap_or_default());
        let room = order.max.saturating_sub(view.draining());
        let count = (view.count - victims.len() as u32).max(order.count.min(room));
        let had = view.mark.map(|mark| mark.had).or((count + view.count > 0).then_some(view.count));
        Step {
            count,
            mark: had.map(|had| Mark { had, parked: count == 0 }),
            victims: victims.into_iter().map(|replica| replica.name.clone()).collect(),
        }
    }

    pub fn may_act(&self) -> bool {
        !self.view.stopped() && self.view.obstacle.is_none()
    }

    /// How many replicas should go.
    pub fn surplus(&self) -> u32 {
        let known = self.may_act() && !self.order.scale_in_blocked;
        if known { self.view.count.saturating_sub(self.order.count) } else { 0 }
    }

    /// Whether a busy worker has time to finish.
    pub fn grace_suffices(&self) -> bool {
        let measured = |jobs: JobStats| !jobs.consumers_current && self.fits(jobs, MARGIN_IF_BUSY);
        self.view.grace >= self.drain_timeout
            || self.view.grace >= CHOSEN_GRACE && self.order.jobs.is_some_and(measured)
    }

    fn fits(&self, jobs: JobStats, margin: f64) -> bool {
        jobs.longest.is_some_and(|longest| longest * margin <= self.view.grace.as_secs_f64())
    }

    /// Where work in progress cannot be seen, `drain_timeout` is all that bounds a job.
    fn all_idle(&self) -> bool {
        let outlasted = |jobs: JobStats| {
            jobs.held.is_none() && jobs.quiet_for >= self.drain_timeout.as_secs_f64()
        };
        self.order.idle || self.order.jobs.is_some_and(outlasted)
    }

    /// The list of consumers is seconds old. It must account for all that is held now, and a job
    /// that began since must either be ruled out or be short.
    fn trusts(&self, consumers: &[Consumer]) -> bool {
        let listed: u64 = consumers.iter().filter_map(|consumer| consumer.unacked).sum();
        self.order.jobs.is_some_and(|jobs| {
            jobs.held.is_some_and(|held| listed >= held)
                && (jobs.consumers_current || self.fits(jobs, MARGIN_IF_IDLE))
        })
    }

    fn victims(&self, consumers: &[Consumer]) -> Vec<&Replica> {
        let view = self.view;
        let (graced, trusted) = (self.grace_suffices(), self.trusts(consumers));
        let idle = |replica: &Replica| replica.empty || seems_idle(replica, consumers);
        let spare = |replica: &&Replica| {
            graced || self.all_idle() || replica.empty || trusted && idle(replica)
        };
        // With more replicas than the count, some are about to go, and there is no telling which.
        let in_flux = view.staying().count() > view.count as usize;
        let mut limit = self.surplus() as usize;
        if view.removal == Removal::Serial && !graced {
            // The next would get its signal later, when it may have taken a job.
            limit = limit.min(usize::from(!in_flux && view.draining() == 0));
        }
        let ranks = view.staying().into_group_map_by(|it| (!in_flux).then_some(it.rank));
        let mut victims = Vec::new();
        for (_, mut rank) in ranks.into_iter().sorted_by_key(|(rank, _)| *rank) {
            rank.sort_by_key(|replica| (!idle(replica), replica.state == State::Running));
            let whole = rank.iter().all(spare);
            if whole || view.removal == Removal::Steered && !in_flux {
                victims.extend(rank.into_iter().filter(spare));
            }
            if !whole {
                break;
            }
        }
        victims.truncate(limit);
        victims
    }
}

/// Replicas that share an address, as on a node's network, are idle only all together.
fn seems_idle(replica: &Replica, consumers: &[Consumer]) -> bool {
    let own = consumers.iter().filter(|it| replica.addresses.contains(&it.address.to_canonical()));
    own.map(|consumer| consumer.unacked == Some(0)).reduce(|a, b| a && b) == Some(true)
}

/// The way out: back to the count that it had, as far as that cuts no job short.
pub fn way_out(view: &View, drain_timeout: Duration) -> Step {
    let ours = view.mark.filter(|_| !view.stopped() && view.obstacle.is_none());
    let safe = |had: &u32| *had >= view.count || view.grace >= drain_timeout;
    let count = ours.map(|mark| mark.had).filter(safe).unwrap_or(view.count);
    Step { count, mark: None, victims: Vec::new() }
}
