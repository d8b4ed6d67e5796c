use std::{net::IpAddr, time::Duration};

use itertools::Itertools;
use proptest::{collection::vec, option, prelude::*, sample::select};

use super::{
    ObservedReplicas, RemovalOrder, Replica, ReplicaState, ScaleRecord, ScaleUpdate,
    planner::ScalePlanner,
};
use crate::model::{Consumer, DesiredState, InFlightStats, WorkerWarning};

const DRAIN_TIMEOUT: Duration = Duration::from_mins(30);

/// A cluster with the default grace period, and which of its workers truly hold a job.
#[derive(Clone, Debug)]
struct TestCluster {
    observed: ObservedReplicas,
    busy: Vec<bool>,
}

impl TestCluster {
    /// `letters` has one letter for each replica: busy, idle, starting, unplaced or draining.
    fn new(letters: &str, removal_order: RemovalOrder, rank: impl Fn(usize, char) -> i64) -> Self {
        let replicas = letters.chars().enumerate().map(|(index, letter)| Replica {
            name: index.to_string(),
            state: match letter {
                's' => ReplicaState::Starting,
                'u' => ReplicaState::Stuck(WorkerWarning::Unschedulable("no room".into())),
                'd' => ReplicaState::Draining,
                _ => ReplicaState::Running,
            },
            rank: rank(index, letter),
            has_no_process: letter == 'u',
            addresses: vec![IpAddr::from([10, 0, 0, index as u8])],
        });
        let grace_period = Duration::from_secs(30);
        let mut observed = ObservedReplicas {
            replicas: replicas.collect(),
            grace_period,
            removal_order,
            ..ObservedReplicas::default()
        };
        observed.count = observed.active().count() as u32;
        Self { observed, busy: letters.chars().map(|letter| letter == 'b').collect() }
    }

    /// Unplaced replicas are removed first, and all others have the same rank.
    fn of(letters: &str, removal_order: RemovalOrder) -> Self {
        Self::new(letters, removal_order, |_, letter| i64::from(letter != 'u'))
    }

    fn consumers(&self) -> Vec<Consumer> {
        let all = self.observed.replicas.iter().zip(&self.busy);
        (all.filter(|(replica, _)| replica.state == ReplicaState::Running))
            .map(|(replica, busy)| Consumer {
                address: replica.addresses[0],
                unacked: Some(u64::from(*busy)),
                counters: None,
            })
            .collect()
    }

    /// The desired state of a pool whose jobs have all been short so far.
    fn desired(&self, count: u32) -> DesiredState {
        let unacked = self.busy.iter().filter(|busy| **busy).count() as u64;
        let in_flight = InFlightStats {
            unacked: Some(unacked),
            longest: Some(1.0),
            ..InFlightStats::default()
        };
        DesiredState {
            count,
            max: 10,
            idle: unacked == 0,
            in_flight: Some(in_flight),
            ..DesiredState::default()
        }
    }

    fn plan(&self, desired: DesiredState, consumers: &[Consumer]) -> ScaleUpdate {
        ScalePlanner {
            observed: &self.observed,
            desired,
            drain_timeout: DRAIN_TIMEOUT,
            disconnected: &[],
        }
        .plan(consumers)
    }

    fn count_after(&self, desired: DesiredState) -> u32 {
        self.plan(desired, &self.consumers()).count
    }

    /// Whether the engine would stop a busy worker, given the worst choice that its rules allow.
    fn cuts_a_job(&self, update: &ScaleUpdate) -> bool {
        let selectable = self.observed.removal_order == RemovalOrder::Selectable;
        let all = self.observed.replicas.iter().zip(&self.busy);
        (all.filter(|(replica, _)| replica.state != ReplicaState::Draining))
            .sorted_by_key(|(replica, busy)| {
                (replica.rank, selectable && !update.victims.contains(&replica.name), !**busy)
            })
            .take(self.observed.count.saturating_sub(update.count) as usize)
            .any(|(_, busy)| *busy)
    }
}

fn clusters() -> impl Strategy<Value = TestCluster> {
    let removal_order =
        select(vec![RemovalOrder::Arbitrary, RemovalOrder::Selectable, RemovalOrder::Sequential]);
    ("[bisud]{0,8}", removal_order, vec(0..3_i64, 8)).prop_map(|(letters, removal_order, ranks)| {
        TestCluster::new(&letters, removal_order, |index, _| ranks[index])
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 4000,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_job_is_cut_short_even_by_a_list_that_lacks_the_newest_jobs(
        cluster in clusters(),
        count in 0..10_u32,
        unlisted in vec(any::<bool>(), 8),
        longest in option::of(0.0..100.0),
        stalled: bool,
    ) {
        let mut consumers = cluster.consumers();
        for (consumer, _) in consumers.iter_mut().zip(unlisted).filter(|(_, unlisted)| *unlisted) {
            consumer.unacked = Some(0);
        }
        let mut desired = cluster.desired(count);
        desired.in_flight = desired.in_flight.map(|in_flight| InFlightStats { longest, stalled, ..in_flight });
        prop_assert!(!cluster.cuts_a_job(&cluster.plan(desired, &consumers)));
    }

    #[test]
    fn the_count_approaches_the_desired_count_within_max_and_never_falls_while_blocked(
        cluster in clusters(), count in 0..12_u32, scale_in_blocked: bool,
    ) {
        let before = cluster.observed.count;
        let desired = DesiredState { scale_in_blocked, ..cluster.desired(count) };
        let after = cluster.count_after(desired);
        prop_assert!((before.min(count)..=before.max(count)).contains(&after));
        prop_assert!(after <= before || after + cluster.observed.draining_count() <= desired.max);
        prop_assert!(after >= before || !scale_in_blocked);
        prop_assert!(after >= count.min(desired.max - cluster.observed.draining_count()));
    }

    #[test]
    fn an_idle_pool_returns_to_zero_and_does_not_count_as_stopped(mut cluster in clusters()) {
        cluster.busy.fill(false);
        let original_count = cluster.observed.count;
        for _ in 0..=original_count {
            let update = cluster.plan(cluster.desired(0), &[]);
            let ObservedReplicas { replicas, .. } = &mut cluster.observed;
            replicas.retain(|replica| {
                replica.state != ReplicaState::Draining && !update.victims.contains(&replica.name)
            });
            cluster.observed.count = update.count;
            cluster.observed.record = update.record;
        }
        prop_assert!(cluster.observed.count == 0 && !cluster.observed.stopped_by_operator());
        let release = ScaleUpdate::for_release(&cluster.observed, DRAIN_TIMEOUT);
        prop_assert_eq!(release.count, original_count);
    }
}

#[test]
fn idle_workers_are_removed_beside_a_busy_one_only_if_the_victims_are_known() {
    let by_ordinal =
        |letters| TestCluster::new(letters, RemovalOrder::Sequential, |index, _| -(index as i64));
    let busy_is_not_ready =
        TestCluster::new("ibi", RemovalOrder::Selectable, |_, letter| i64::from(letter != 'b'));
    for (cluster, expected_count) in [
        (TestCluster::of("ibi", RemovalOrder::Selectable), 1),
        (TestCluster::of("ibi", RemovalOrder::Arbitrary), 3),
        (TestCluster::of("ibuu", RemovalOrder::Arbitrary), 2),
        (by_ordinal("bii"), 2),
        (by_ordinal("biid"), 3),
        (by_ordinal("iib"), 3),
        (busy_is_not_ready, 3),
    ] {
        assert_eq!(cluster.count_after(cluster.desired(1)), expected_count, "{cluster:?}");
    }
}

#[test]
fn a_busy_worker_is_removed_only_under_a_deliberate_and_sufficient_grace_period() {
    for (grace_period, longest, stalled, expected_count) in [
        (30, Some(0.1), false, 2),
        (300, Some(1.0), false, 1),
        (300, Some(1.0), true, 2),
        (300, Some(100.0), false, 2),
        (300, None, false, 2),
        (1800, None, true, 1),
    ] {
        let mut cluster = TestCluster::of("bb", RemovalOrder::Arbitrary);
        cluster.observed.grace_period = Duration::from_secs(grace_period);
        let in_flight = Some(InFlightStats { unacked: Some(2), longest, stalled, quiet_for: 0.0 });
        assert_eq!(
            cluster.count_after(DesiredState { in_flight, ..cluster.desired(1) }),
            expected_count,
            "{grace_period} {in_flight:?}"
        );
    }
}

#[test]
fn without_unacked_counts_workers_are_removed_after_a_quiet_drain_timeout() {
    let cluster = TestCluster::of("ii", RemovalOrder::Arbitrary);
    for (quiet_for, expected_count) in [(1799.0, 2), (1800.0, 0)] {
        let in_flight = Some(InFlightStats { quiet_for, ..InFlightStats::default() });
        assert_eq!(
            cluster.plan(DesiredState { in_flight, idle: false, ..cluster.desired(0) }, &[]).count,
            expected_count
        );
    }
}

#[test]
fn a_count_of_zero_is_kept_only_if_the_operator_set_it() {
    let record = |scaled_to_zero| Some(ScaleRecord { original_count: 1, scaled_to_zero });
    for (record, count_from_manifest, count) in [
        (record(false), false, 0),
        (record(false), true, 2),
        (record(true), false, 2),
        (None, false, 2),
    ] {
        let mut cluster = TestCluster::of("", RemovalOrder::Arbitrary);
        cluster.observed.record = record;
        cluster.observed.count_from_manifest = count_from_manifest;
        assert_eq!(cluster.count_after(cluster.desired(2)), count, "{cluster:?}");
        assert_eq!(
            ScaleUpdate::for_release(&cluster.observed, DRAIN_TIMEOUT).count == 0,
            count == 0 || record.is_none()
        );
    }
}

#[test]
fn a_release_lowers_the_count_only_under_a_sufficient_grace_period() {
    let mut observed = TestCluster::of("bbb", RemovalOrder::Selectable).observed;
    observed.record = Some(ScaleRecord { original_count: 1, scaled_to_zero: false });
    assert_eq!(ScaleUpdate::for_release(&observed, DRAIN_TIMEOUT).count, 3);
    assert_eq!(ScaleUpdate::for_release(&observed, observed.grace_period).count, 1);
}

#[test]
fn the_record_keeps_its_stored_form() {
    let stored = r#"{"had":3,"parked":true}"#;
    let record = ScaleRecord { original_count: 3, scaled_to_zero: true };
    assert_eq!(serde_json::from_str::<ScaleRecord>(stored).unwrap(), record);
    assert_eq!(serde_json::json!(record).to_string(), stored);
}

#[test]
fn a_disconnected_replica_is_made_up_for_and_removed_where_it_can_be_chosen() {
    use RemovalOrder::{Arbitrary, Selectable};
    for (case, replicas, order, max, count, victims) in [
        ("another one is added", "ii", Selectable, 5, 3, &[][..]),
        ("it stays while that one starts", "iis", Selectable, 5, 3, &[]),
        ("also at max", "iiu", Selectable, 3, 3, &[]),
        ("and goes when that one consumes", "iii", Selectable, 5, 2, &["1"]),
        ("at max it goes first", "ii", Selectable, 2, 1, &["1"]),
        ("Swarm would remove another one", "iii", Arbitrary, 5, 3, &[]),
    ] {
        let cluster = TestCluster::of(replicas, order);
        let mut planner = ScalePlanner {
            observed: &cluster.observed,
            desired: DesiredState { count: 2, max, idle: true, ..DesiredState::default() },
            drain_timeout: DRAIN_TIMEOUT,
            disconnected: &["1".into()],
        };
        planner.replace_disconnected(replicas.matches('i').count() as u32 - 1);
        let update = planner.plan(&[]);
        assert_eq!(update.count, count, "{case}");
        assert_eq!(update.victims, victims, "{case}");
    }
}
