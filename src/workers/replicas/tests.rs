use std::{net::IpAddr, time::Duration};

use itertools::Itertools;
use proptest::{collection::vec, option, prelude::*, sample::select};

use super::{
    Mark, Removal, Replica, State, Step, View,
    plan::{Plan, way_out},
};
use crate::model::{Consumer, DesiredState, JobStats, WorkerWarning};

const DRAIN_TIMEOUT: Duration = Duration::from_mins(30);

/// A cluster with the default grace period, and which of its workers truly hold a job.
#[derive(Clone, Debug)]
struct World {
    view: View,
    busy: Vec<bool>,
}

impl World {
    /// One letter for each replica: busy, idle, starting, unplaced or draining.
    fn new(letters: &str, removal: Removal, rank: impl Fn(usize, char) -> i64) -> Self {
        let replicas = letters.chars().enumerate().map(|(index, letter)| Replica {
            name: index.to_string(),
            state: match letter {
                's' => State::Starting,
                'u' => State::Stuck(WorkerWarning::Unplaced("no room".into())),
                'd' => State::Draining,
                _ => State::Running,
            },
            rank: rank(index, letter),
            empty: letter == 'u',
            addresses: vec![IpAddr::from([10, 0, 0, index as u8])],
        });
        let grace = Duration::from_secs(30);
        let mut view = View { replicas: replicas.collect(), grace, removal, ..View::default() };
        view.count = view.staying().count() as u32;
        Self { view, busy: letters.chars().map(|letter| letter == 'b').collect() }
    }

    fn of(letters: &str, removal: Removal) -> Self {
        Self::new(letters, removal, |_, letter| i64::from(letter != 'u'))
    }

    fn consumers(&self) -> Vec<Consumer> {
        let all = self.view.replicas.iter().zip(&self.busy);
        (all.filter(|(replica, _)| replica.state == State::Running))
            .map(|(it, busy)| Consumer {
                address: it.addresses[0],
                unacked: Some(u64::from(*busy)),
            })
            .collect()
    }

    /// With jobs that have all been short so far.
    fn order(&self, count: u32) -> DesiredState {
        let held = self.busy.iter().filter(|busy| **busy).count() as u64;
        let jobs = JobStats { held: Some(held), longest: Some(1.0), ..JobStats::default() };
        DesiredState {
            count,
            max: 10,
            idle: held == 0,
            jobs: Some(jobs),
            ..DesiredState::default()
        }
    }

    fn step(&self, order: DesiredState, consumers: &[Consumer]) -> Step {
        Plan { view: &self.view, order, drain_timeout: DRAIN_TIMEOUT }.step(Some(consumers))
    }

    fn count_after(&self, order: DesiredState) -> u32 {
        self.step(order, &self.consumers()).count
    }

    /// Whether the engine would stop a busy worker, if it chose as badly as it may.
    fn cuts_a_job(&self, step: &Step) -> bool {
        let steered = self.view.removal == Removal::Steered;
        let all = self.view.replicas.iter().zip(&self.busy);
        (all.filter(|(replica, _)| replica.state != State::Draining))
            .sorted_by_key(|(it, busy)| {
                (it.rank, steered && !step.victims.contains(&it.name), !**busy)
            })
            .take(self.view.count.saturating_sub(step.count) as usize)
            .any(|(_, busy)| *busy)
    }
}

fn worlds() -> impl Strategy<Value = World> {
    let removal = select(vec![Removal::Arbitrary, Removal::Steered, Removal::Serial]);
    ("[bisud]{0,8}", removal, vec(0..3_i64, 8))
        .prop_map(|(letters, removal, ranks)| World::new(&letters, removal, |at, _| ranks[at]))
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
        world in worlds(),
        count in 0..10_u32,
        unlisted in vec(any::<bool>(), 8),
        longest in option::of(0.0..100.0),
        consumers_current: bool,
    ) {
        let mut consumers = world.consumers();
        for (consumer, _) in consumers.iter_mut().zip(unlisted).filter(|(_, unlisted)| *unlisted) {
            consumer.unacked = Some(0);
        }
        let mut order = world.order(count);
        order.jobs = order.jobs.map(|jobs| JobStats { longest, consumers_current, ..jobs });
        prop_assert!(!world.cuts_a_job(&world.step(order, &consumers)));
    }

    #[test]
    fn the_count_moves_towards_the_order_within_max_and_never_falls_blind(
        world in worlds(), count in 0..12_u32, scale_in_blocked: bool,
    ) {
        let (before, order) = (world.view.count, DesiredState { scale_in_blocked, ..world.order(count) });
        let after = world.count_after(order);
        prop_assert!((before.min(count)..=before.max(count)).contains(&after));
        prop_assert!(after <= before || after + world.view.draining() <= order.max);
        prop_assert!(after >= before || !scale_in_blocked);
        prop_assert!(after >= count.min(order.max - world.view.draining()));
    }

    #[test]
    fn an_idle_pool_returns_to_zero_and_is_not_taken_for_stopped(mut world in worlds()) {
        world.busy.fill(false);
        let had = world.view.count;
        for _ in 0..=had {
            let step = world.step(world.order(0), &[]);
            let View { replicas, .. } = &mut world.view;
            replicas.retain(|it| it.state != State::Draining && !step.victims.contains(&it.name));
            (world.view.count, world.view.mark) = (step.count, step.mark);
        }
        prop_assert!(world.view.count == 0 && !world.view.stopped());
        prop_assert_eq!(way_out(&world.view, DRAIN_TIMEOUT).count, had);
    }
}

#[test]
fn idle_workers_go_beside_a_busy_one_only_where_it_is_known_which_go() {
    let by_ordinal = |letters| World::new(letters, Removal::Serial, |index, _| -(index as i64));
    let busy_is_not_ready = World::new("ibi", Removal::Steered, |_, it| i64::from(it != 'b'));
    for (world, left) in [
        (World::of("ibi", Removal::Steered), 1),
        (World::of("ibi", Removal::Arbitrary), 3),
        (World::of("ibuu", Removal::Arbitrary), 2),
        (by_ordinal("bii"), 2),
        (by_ordinal("biid"), 3),
        (by_ordinal("iib"), 3),
        (busy_is_not_ready, 3),
    ] {
        assert_eq!(world.count_after(world.order(1)), left, "{world:?}");
    }
}

#[test]
fn a_busy_worker_goes_only_under_a_grace_period_that_was_chosen_and_suffices() {
    for (grace, longest, consumers_current, left) in [
        (30, Some(0.1), false, 2),
        (300, Some(1.0), false, 1),
        (300, Some(1.0), true, 2),
        (300, Some(100.0), false, 2),
        (300, None, false, 2),
        (1800, None, true, 1),
    ] {
        let mut world = World::of("bb", Removal::Arbitrary);
        world.view.grace = Duration::from_secs(grace);
        let jobs = Some(JobStats { held: Some(2), longest, consumers_current, quiet_for: 0.0 });
        assert_eq!(
            world.count_after(DesiredState { jobs, ..world.order(1) }),
            left,
            "{grace} {jobs:?}"
        );
    }
}

#[test]
fn on_depth_alone_workers_go_after_a_quiet_of_drain_timeout() {
    let world = World::of("ii", Removal::Arbitrary);
    for (quiet_for, left) in [(1799.0, 2), (1800.0, 0)] {
        let jobs = Some(JobStats { quiet_for, ..JobStats::default() });
        assert_eq!(
            world.step(DesiredState { jobs, idle: false, ..world.order(0) }, &[]).count,
            left
        );
    }
}

#[test]
fn only_a_zero_from_the_operators_hand_is_kept() {
    let mark = |parked| Some(Mark { had: 1, parked });
    for (mark, deployed, count) in
        [(mark(false), false, 0), (mark(false), true, 2), (mark(true), false, 2), (None, false, 2)]
    {
        let mut world = World::of("", Removal::Arbitrary);
        (world.view.mark, world.view.deployed) = (mark, deployed);
        assert_eq!(world.count_after(world.order(2)), count, "{world:?}");
        assert_eq!(way_out(&world.view, DRAIN_TIMEOUT).count == 0, count == 0 || mark.is_none());
    }
}

#[test]
fn the_way_out_lowers_the_count_only_under_a_grace_period_that_suffices() {
    let mut view = World::of("bbb", Removal::Steered).view;
    view.mark = Some(Mark { had: 1, parked: false });
    assert_eq!(way_out(&view, DRAIN_TIMEOUT).count, 3);
    assert_eq!(way_out(&view, view.grace).count, 1);
}
