//! Computes the replica count to ask a cluster for. Does no I/O and reads no clock.
//!
//! A cluster kills a stopped replica when its grace period ends, and the kill cannot be cancelled.
//! So the count is lowered only as far as the replicas that the cluster would remove are safe to
//! stop.

use std::time::Duration;

use itertools::Itertools;

use super::{ObservedReplicas, RemovalOrder, Replica, ReplicaState, ScaleRecord};
use crate::model::{Consumer, DesiredState, InFlightStats};

/// No engine has a default grace period this long, so an operator has chosen it to suit the jobs.
const DELIBERATE_GRACE_PERIOD: Duration = Duration::from_secs(60);
/// How many times the longest job must fit in the grace period before a busy worker is stopped.
const BUSY_SAFETY_FACTOR: f64 = 10.0;
/// The same factor for a worker that was idle a few seconds ago.
const IDLE_SAFETY_FACTOR: f64 = 2.0;

/// The values to write to a service.
#[derive(Clone, Debug, PartialEq)]
pub struct ScaleUpdate {
    pub count: u32,
    /// `None` deletes the stored record.
    pub record: Option<ScaleRecord>,
    /// The names of the replicas to remove, for an engine with [`RemovalOrder::Selectable`].
    pub victims: Vec<String>,
}

impl ScaleUpdate {
    pub fn differs_from(&self, observed: &ObservedReplicas) -> bool {
        self.count != observed.count || self.record != observed.record
    }

    /// The update that releases a service. It deletes the record, and restores the original
    /// replica count unless that could cut a job short.
    pub fn for_release(observed: &ObservedReplicas, drain_timeout: Duration) -> Self {
        let mut count = observed.count;
        if let Some(ScaleRecord { original_count, .. }) = observed.record
            && observed.may_scale()
            && (original_count >= observed.count || observed.grace_period >= drain_timeout)
        {
            count = original_count;
        }
        Self { count, record: None, victims: Vec::new() }
    }
}

pub struct ScalePlanner<'a> {
    pub observed: &'a ObservedReplicas,
    pub desired: DesiredState,
    pub drain_timeout: Duration,
    /// The names of the replicas that have lost their consumer.
    pub disconnected: &'a [String],
}

impl ScalePlanner<'_> {
    /// Changes the desired count so that other replicas run in place of the disconnected ones. If
    /// the engine lets queuepace choose, those are removed once that is safe and their replacements
    /// consume, or need their room below `max`.
    pub fn replace_disconnected(&mut self, consuming: u32) {
        let disconnected = self.disconnected.len() as u32;
        let DesiredState { count, max, scale_in_blocked, .. } = self.desired;
        if disconnected == 0 || count == 0 {
            return;
        }
        if self.removal_is_pending() {
            self.desired.count = self.observed.count;
            return;
        }
        let healthy = self.observed.count.saturating_sub(disconnected);
        let needs_room = healthy < count && self.observed.count >= max;
        let can_choose =
            self.observed.removal_order == RemovalOrder::Selectable && !scale_in_blocked;
        if can_choose && (consuming >= count || needs_room) {
            self.desired.count = count.min(healthy);
            let victims = self.victims(&[]);
            if self.disconnected.iter().all(|name| victims.iter().any(|it| it.name == *name)) {
                return;
            }
        }
        self.desired.count = (count + disconnected).min(max.max(count));
    }

    /// `consumers` is the broker's list of consumers, or empty if that is unknown.
    pub fn plan(&self, consumers: &[Consumer]) -> ScaleUpdate {
        let Self { observed, desired, .. } = *self;
        if !observed.may_scale() {
            let ObservedReplicas { count, record, .. } = *observed;
            return ScaleUpdate { count, record, victims: Vec::new() };
        }
        let victims = self.victims(consumers);
        let lowest_safe_count = observed.count - victims.len() as u32;
        let max_beside_draining = desired.max.saturating_sub(observed.draining_count());
        let count = desired.count.min(max_beside_draining).max(lowest_safe_count);
        ScaleUpdate {
            count,
            record: self.record_for(count),
            victims: victims.into_iter().map(|replica| replica.name.clone()).collect(),
        }
    }

    /// How many replicas should be removed, whether or not that is safe yet.
    pub fn surplus(&self) -> u32 {
        if !self.observed.may_scale() || self.desired.scale_in_blocked {
            return 0;
        }
        self.observed.count.saturating_sub(self.desired.count)
    }

    /// Whether a busy worker would have time to finish its job after its stop signal.
    pub fn grace_period_suffices(&self) -> bool {
        let grace_period = self.observed.grace_period;
        if grace_period >= self.drain_timeout {
            return true;
        }
        let Some(in_flight) = self.desired.in_flight else { return false };
        // If no job has finished lately, the current jobs may be longer than any that was measured.
        grace_period >= DELIBERATE_GRACE_PERIOD
            && !in_flight.stalled
            && self.longest_job_fits(in_flight, BUSY_SAFETY_FACTOR)
    }

    /// A service gets its record once it has any replica, even if queuepace has not scaled it, so
    /// that a later stop by the operator is recognized.
    fn record_for(&self, new_count: u32) -> Option<ScaleRecord> {
        let original_count = match self.observed.record {
            Some(record) => record.original_count,
            None if new_count == 0 && self.observed.count == 0 => return None,
            None => self.observed.count,
        };
        Some(ScaleRecord { original_count, scaled_to_zero: new_count == 0 })
    }

    fn longest_job_fits(&self, in_flight: InFlightStats, safety_factor: f64) -> bool {
        let grace_seconds = self.observed.grace_period.as_secs_f64();
        in_flight.longest.is_some_and(|longest| longest * safety_factor <= grace_seconds)
    }

    /// Where unacked messages cannot be seen, `drain_timeout` is the only bound on a job's length.
    fn whole_pool_is_idle(&self) -> bool {
        let quiet_for_drain_timeout = self.desired.in_flight.is_some_and(|in_flight| {
            in_flight.unacked.is_none() && in_flight.quiet_for >= self.drain_timeout.as_secs_f64()
        });
        self.desired.idle || quiet_for_drain_timeout
    }

    /// The broker's list of consumers is a few seconds old. To be reliable, it must account for
    /// every unacked message, and any job that began since must be either ruled out or short.
    fn consumers_are_reliable(&self, consumers: &[Consumer]) -> bool {
        let Some(in_flight) = self.desired.in_flight else { return false };
        let listed_unacked: u64 = consumers.iter().filter_map(|consumer| consumer.unacked).sum();
        let covers_all_unacked = in_flight.unacked.is_some_and(|unacked| listed_unacked >= unacked);
        covers_all_unacked
            && (in_flight.stalled || self.longest_job_fits(in_flight, IDLE_SAFETY_FACTOR))
    }

    /// The surplus replicas that are safe to stop, and that the engine would really remove.
    fn victims(&self, consumers: &[Consumer]) -> Vec<&Replica> {
        let any_replica_may_stop = self.grace_period_suffices() || self.whole_pool_is_idle();
        let consumers_are_reliable = self.consumers_are_reliable(consumers);
        let safe_to_stop = |replica: &Replica| {
            any_replica_may_stop
                || replica.has_no_process
                || (consumers_are_reliable && appears_idle(replica, consumers))
        };
        let can_select =
            self.observed.removal_order == RemovalOrder::Selectable && !self.removal_is_pending();

        let mut victims = Vec::new();
        for mut group in self.removal_groups() {
            // Disconnected replicas go first, then idle ones before busy ones, and starting replicas before running ones.
            group.sort_by_key(|replica| {
                (
                    !self.disconnected.contains(&replica.name),
                    !appears_idle(replica, consumers),
                    replica.state == ReplicaState::Running,
                )
            });
            if group.iter().all(|replica| safe_to_stop(replica)) {
                victims.extend(group);
                continue;
            }
            if can_select {
                victims.extend(group.into_iter().filter(|replica| safe_to_stop(replica)));
            }
            // The engine removes no replica of a later group while this group has a member left.
            break;
        }
        victims.truncate(self.max_victims() as usize);
        victims
    }

    /// Whether the engine has more active replicas than its count. It is then about to remove some
    /// of them, and queuepace cannot tell which.
    fn removal_is_pending(&self) -> bool {
        self.observed.active().count() > self.observed.count as usize
    }

    /// Groups the active replicas by rank, in the order in which the engine removes them.
    fn removal_groups(&self) -> Vec<Vec<&Replica>> {
        let active = self.observed.active();
        if self.removal_is_pending() {
            return vec![active.collect()];
        }
        let by_rank = active.into_group_map_by(|replica| replica.rank);
        by_rank.into_iter().sorted_by_key(|(rank, _)| *rank).map(|(_, group)| group).collect()
    }

    fn max_victims(&self) -> u32 {
        if self.observed.removal_order != RemovalOrder::Sequential || self.grace_period_suffices() {
            return self.surplus();
        }
        // A second victim would get its stop signal only after the first has exited. By then it
        // may have taken a job.
        if self.removal_is_pending() || self.observed.draining_count() > 0 {
            return 0;
        }
        self.surplus().min(1)
    }
}

/// Replicas that share an address, as they do on a node's network, appear idle only if all are.
fn appears_idle(replica: &Replica, consumers: &[Consumer]) -> bool {
    let own_consumers = consumers
        .iter()
        .filter(|consumer| replica.addresses.contains(&consumer.address.to_canonical()))
        .collect_vec();
    let all_idle = own_consumers.iter().all(|consumer| consumer.unacked == Some(0));
    replica.has_no_process || (!own_consumers.is_empty() && all_idle)
}
