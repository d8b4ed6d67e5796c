//! Tracks which nodes of a RabbitMQ cluster are running.
//!
//! A node counts only the deliveries and acks of its own connections, and the management API sums
//! the counters of the running nodes. Totals from before and after a node joins or leaves are
//! therefore not comparable. Each total carries an epoch, and only totals of the same epoch are.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use tokio::time::Instant;

/// How often the list of nodes is refreshed while all of them are running.
const REFRESH_INTERVAL: Duration = Duration::from_secs(5);
/// The broker logs each unauthorized request, so retries are infrequent.
const UNAUTHORIZED_RETRY_DELAY: Duration = Duration::from_mins(1);

/// Shared by the clients of both HTTP APIs, either of which can update it.
#[derive(Clone, Default)]
pub struct ClusterMembership(Arc<Mutex<MembershipState>>);

#[derive(Default)]
struct MembershipState {
    running: BTreeSet<String>,
    /// The number of nodes, including those that are down.
    cluster_size: usize,
    updated_at: Option<Instant>,
    unauthorized_at: Option<Instant>,
    /// How many times the set of running nodes has changed, or may have.
    change_count: u32,
}

impl ClusterMembership {
    /// Without a `cluster_size`, the largest known size is kept.
    pub fn update(&self, running: BTreeSet<String>, cluster_size: Option<usize>) {
        let mut state = self.state();
        if !state.running.is_empty() && state.running != running {
            state.change_count += 1;
        }
        state.cluster_size = cluster_size.unwrap_or(state.cluster_size.max(running.len()));
        state.running = running;
        state.updated_at = Some(Instant::now());
    }

    /// The names of the running nodes, unless the last update is older than `max_age`.
    pub fn running_nodes(&self, max_age: Duration) -> Option<BTreeSet<String>> {
        let state = self.state();
        is_within(state.updated_at, max_age).then(|| state.running.clone())
    }

    /// Marks the list of nodes as outdated, so that it is refreshed at the next opportunity.
    pub fn invalidate(&self) {
        self.state().updated_at = None;
    }

    /// Whether to request the list of nodes from the management API. A node that is down may return
    /// at any time, so the list is then refreshed on every poll.
    pub fn needs_refresh(&self) -> bool {
        let state = self.state();
        if is_within(state.unauthorized_at, UNAUTHORIZED_RETRY_DELAY) {
            return false;
        }
        state.has_down_node() || !is_within(state.updated_at, REFRESH_INTERVAL)
    }

    pub fn has_down_node(&self) -> bool {
        self.state().has_down_node()
    }

    pub fn record_unauthorized(&self) {
        self.state().unauthorized_at = Some(Instant::now());
    }

    /// A failed refresh counts as a change if a node is down, as it may have returned unnoticed.
    pub fn record_failed_refresh(&self) {
        let mut state = self.state();
        if state.has_down_node() {
            state.change_count += 1;
        }
    }

    /// Call this before reading counters, and pass the result to [`Self::epoch_since`] afterwards.
    pub fn change_count(&self) -> u32 {
        self.state().change_count
    }

    /// The epoch of counters that have just been read. It is the sum of the change counts before
    /// and after, so counters that were read during a change get an epoch of their own.
    pub fn epoch_since(&self, change_count_before: u32) -> u32 {
        change_count_before + self.change_count()
    }

    fn state(&self) -> MutexGuard<'_, MembershipState> {
        self.0.lock().expect("no holder of the lock panics")
    }
}

impl MembershipState {
    fn has_down_node(&self) -> bool {
        self.running.len() < self.cluster_size
    }
}

fn is_within(event: Option<Instant>, max_age: Duration) -> bool {
    event.is_some_and(|at| at.elapsed() < max_age)
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    #[test]
    fn totals_share_an_epoch_only_while_the_same_nodes_are_known_to_run() {
        let cluster = ClusterMembership::default();
        let epoch_during = |event: &dyn Fn()| {
            let before = cluster.change_count();
            event();
            cluster.epoch_since(before)
        };
        let refresh = |running: &str| {
            epoch_during(&|| {
                cluster.update(running.split(' ').map(String::from).collect(), Some(3))
            })
        };
        let failed_refresh = || epoch_during(&|| cluster.record_failed_refresh());

        assert_eq!([refresh("a b c"), failed_refresh()], [0, 0]);
        assert!(!cluster.needs_refresh());
        let while_down = [refresh("a b"), refresh("a b"), failed_refresh()];
        assert!(cluster.needs_refresh());
        let after_return = [refresh("a b c"), epoch_during(&|| ())];
        assert!(while_down.iter().chain(&after_return).chain(&[0]).all_unique());
    }
}
