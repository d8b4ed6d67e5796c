//! The planner against a make-believe engine.

use proptest::prelude::*;

use super::{world::*, *};

fn each(action: fn(String) -> Action, ids: &[u32]) -> Vec<Action> {
    ids.iter().map(|id| action(id.to_string())).collect()
}

#[test]
fn queued_starts_are_listed_and_are_the_first_to_go() {
    let mut world = World::new(Habit::Good).settled(2);
    world.turns = 0;
    assert_eq!(world.run(5, 2), vec![Action::Create(1); 3]);
    assert_eq!(world.planner.listing().fleet().starting, 3);
    assert_eq!(world.step(3), each(Action::Cancel, &[5, 4]));
}

#[test]
fn queued_starts_are_given_up_without_readings_too() {
    let mut world = World::new(Habit::Good).settled(2);
    (world.turns, world.blind) = (0, true);
    world.step(4);
    assert_eq!(world.step(1), each(Action::Cancel, &[4, 3]));
}

#[test]
fn a_container_that_the_engine_may_still_be_starting_counts_towards_max_until_it_is_removed() {
    let mut world = World::new(Habit::Good).settled(9);
    world.add(1).container.phase = Phase::Created;
    assert_eq!(world.step(10), each(Action::Remove, &[10]));
    assert_eq!(world.planner.listing().warnings, []);
    assert_eq!(world.step(10), [Action::Create(1)]);
}

#[test]
fn idle_workers_go_before_busy_ones_and_the_newest_when_none_can_be_told_apart() {
    for (nat, victims) in [(false, [2, 1]), (true, [3, 2])] {
        let mut world = World::new(Habit::Good).settled(3);
        (world.nat, world.get(3).busy) = (nat, true);
        assert_eq!(world.step(1), each(Action::Drain, &victims));
    }
}

#[test]
fn a_worker_that_is_still_starting_is_chosen_first_but_signalled_only_once_it_listens() {
    let mut world = World::new(Habit::WorksAfter(8)).settled(1);
    world.run(2, 3);
    assert_eq!(world.run(1, 6), []);
    assert_eq!(world.step(1), each(Action::Drain, &[2]));
}

#[test]
fn draining_workers_count_towards_max() {
    let mut world = World::new(Habit::Good).settled(10);
    world.processes.iter_mut().for_each(|process| process.busy = true);
    world.step(7);
    assert_eq!(world.run(10, 5), []);
    assert!(world.warns("draining ones"));
    world.get(10).busy = false;
    assert_eq!(world.step(10)[0], Action::Create(1));
}

#[test]
fn a_job_is_cut_short_only_at_the_drain_timeout_and_a_warning_says_so() {
    for habit in [Habit::Good, Habit::Lingers] {
        let mut world = World::new(habit).settled(1);
        world.get(1).busy = true;
        assert_eq!(world.run(0, DRAIN_TIMEOUT + 1), each(Action::Drain, &[1]));
        assert_eq!(world.planner.listing().fleet().draining, 1);
        assert_eq!(world.step(0), each(Action::Kill, &[1]));
        assert!(world.warns("raise drain_timeout") && !world.warns("ignores"));
    }
}

#[test]
fn the_drain_timeout_counts_from_the_signal_and_not_from_the_mark() {
    let mut world = World::new(Habit::Lingers).settled(1);
    (world.get(1).busy, world.get(1).container.unsignalled) = (true, true);
    assert_eq!(world.run(0, 2 * DRAIN_TIMEOUT), each(Action::Drain, &[1]));
    world.get(1).container.unsignalled = false;
    assert_eq!(world.run(0, DRAIN_TIMEOUT), []);
    assert_eq!(world.step(0), each(Action::Kill, &[1]));
}

#[test]
fn a_deaf_worker_counts_again_and_is_killed_only_when_spare_and_in_a_lull() {
    for nat in [false, true] {
        let mut world = World::new(Habit::Deaf).settled(2);
        world.nat = nat;
        assert_eq!(world.run(1, 20), each(Action::Drain, &[2]));
        assert!(world.warns("worker 2 ignores its stop signal"));
        assert_eq!(world.planner.listing().fleet().running, 2);
        assert_eq!(world.run(2, 2 * DRAIN_TIMEOUT), []);
        for busy in [2, 1] {
            world.get(busy).busy = true;
            assert_eq!(world.run(1, 20), []);
            world.get(busy).busy = false;
        }
        assert_eq!(world.run(1, 5), []);
        assert_eq!(world.step(1), each(Action::Kill, &[2]));
    }
}

#[test]
fn a_deaf_worker_of_an_old_version_goes_when_it_is_seen_idle_even_if_the_pool_never_is() {
    let mut world = World::new(Habit::Deaf).settled(2);
    world.deploy(Habit::Good);
    world.run(2, 2);
    world.get(3).busy = true;
    world.run(2, 3 * DRAIN_TIMEOUT);
    assert_eq!(world.running(), [3, 4]);
}

#[test]
fn once_a_worker_has_died_on_its_signal_only_idle_ones_are_stopped() {
    let mut world = World::new(Habit::DiesOnSignal).settled(3);
    world.run(2, 2);
    assert!(world.warns("worker 3 died on its stop signal"));
    world.get(2).busy = true;
    world.run(0, 30);
    assert_eq!(world.running(), [2]);

    world.deploy(Habit::Good);
    world.run(1, 30);
    assert_eq!(world.running(), [2, 4]);
    world.get(2).busy = false;
    world.run(1, 3);
    assert_eq!((world.running(), world.planner.listing().warnings), (vec![4], vec![]));
}

#[test]
fn crashes_at_the_start_are_retried_singly_with_a_growing_pause_and_the_last_is_kept() {
    let mut world = World::new(Habit::Crashes(1));
    world.max = 4;
    world.run(4, 60);
    assert_eq!(world.creations, [1, 1, 1, 1, 4, 8, 14, 24, 42]);
    assert_eq!((world.processes.len(), world.planner.listing().workers), (1, vec![]));
    assert!(world.warns("docker logs 9"));

    world.habit = Habit::Good;
    world.run(4, 30);
    assert_eq!((world.processes.len(), world.at_work()), (4, 4));
    assert_eq!(world.planner.listing().warnings, []);
}

#[test]
fn the_pause_ends_when_the_broker_is_back() {
    let mut world = World::new(Habit::Crashes(1));
    world.blind = true;
    world.run(1, 100);
    (world.blind, world.habit) = (false, Habit::Good);
    assert_eq!(world.step(1), [Action::Create(1)]);
}

#[test]
fn a_command_that_only_exits_0_is_slowed_down_too() {
    let mut world = World::new(Habit::Crashes(0));
    world.run(1, 120);
    assert!(world.creations.len() < 12 && world.warns("code 0"), "{:?}", world.creations);
}

#[test]
fn a_refusal_lists_nothing_as_starting() {
    let mut world = World::new(Habit::Good);
    world.turns = 0;
    world.run(3, 2);
    world.planner.refused("no such network".into());
    assert_eq!(world.planner.listing().workers, []);
    assert!(world.warns("no such network"));
}

#[test]
fn a_worker_that_dies_later_or_retires_is_replaced_at_once_unless_docker_restarts_it() {
    let mut world = World::new(Habit::Good).settled(3);
    world.end(1, 0, None);
    world.end(2, 1, None);
    world.get(3).container.phase = Phase::Restarting(Exit::default());
    let expected = [vec![Action::Create(1); 2], each(Action::Remove, &[1, 2])].concat();
    assert_eq!(world.step(3), expected);
    assert_eq!(world.planner.listing().warnings, []);
}

#[test]
fn the_worker_without_a_consumer_is_replaced_after_the_start_timeout() {
    let mut world = World::new(Habit::WorksAfter(u64::MAX));
    world.step(1);
    world.habit = Habit::Good;
    assert_eq!(world.run(2, START_TIMEOUT + 1), [Action::Create(1)]);
    assert_eq!(world.run(2, 2)[0], Action::Drain("1".into()));
    assert!(world.warns("docker logs 1"));
    world.run(2, 10);
    assert_eq!(world.at_work(), 2);
}

#[test]
fn a_slow_starter_gets_through_in_the_end() {
    let mut world = World::new(Habit::WorksAfter(3 * START_TIMEOUT));
    world.run(3, 12 * START_TIMEOUT);
    assert_eq!((world.at_work(), world.creations.len()), (3, 7));
}

#[test]
fn blind_it_starts_workers_but_stops_and_replaces_none() {
    let mut world = World::new(Habit::WorksAfter(u64::MAX));
    world.blind = true;
    assert_eq!(world.run(2, 5), vec![Action::Create(1); 2]);
    world.deploy(Habit::Good);
    assert_eq!([world.run(2, 200), world.run(0, 200)].concat(), []);
}

#[test]
fn a_new_version_replaces_workers_gradually_and_at_max_one_by_one() {
    for (count, fewest) in [(8, 8), (10, 9)] {
        let mut world = World::new(Habit::Good).settled(count);
        world.deploy(Habit::Good);
        for _ in 0..80 {
            world.step(count);
            assert!(world.at_work() >= fewest);
        }
        assert_eq!(world.running(), (count + 1..=2 * count).collect::<Vec<_>>());
    }
}

#[test]
fn a_new_version_that_crashes_leaves_the_old_workers_running() {
    for (count, left) in [(4, 4), (10, 9)] {
        let mut world = World::new(Habit::Good).settled(count);
        world.deploy(Habit::Crashes(1));
        world.run(count, 300);
        assert_eq!(world.at_work(), left);
    }
}

#[test]
fn no_worker_is_started_whose_memory_would_not_fit() {
    let mut world = World::new(Habit::Good).settled(1);
    world.room = Some(Room { free: 250, each: 100 });
    assert_eq!(world.run(8, 5), vec![Action::Create(1); 2]);
    assert!(world.warns("memory"));
}

#[test]
fn the_largest_sizes_that_fit_the_order_are_started() {
    let mut world = World::with(Habit::Good, &[1, 4, 6], false);
    world.max = 12;
    assert_eq!(world.step(11), [6, 4, 1].map(Action::Create));
}

#[test]
fn a_heavy_worker_may_pass_max_by_less_than_its_weight() {
    let mut world = World::with(Habit::Good, &[6], false);
    world.max = 12;
    for weight in [5, 5] {
        world.add(weight);
    }
    world.run(12, 30);
    assert_eq!(world.at_work(), 16);
}

#[test]
fn no_heavy_worker_is_stopped_if_that_would_leave_too_little() {
    let mut world = World::with(Habit::Good, &[4], false);
    world.max = 40;
    world = world.settled(30);
    assert_eq!((world.at_work(), world.run(29, 5)), (32, vec![]));
    assert_eq!(world.step(28), each(Action::Drain, &[8]));
}

#[test]
fn a_service_s_own_container_is_stopped_last_kept_and_started_first() {
    let mut world = World::with(Habit::Good, &[1], true).settled(3);
    assert_eq!(world.step(0), each(Action::Drain, &[3, 2, 1]));
    assert_eq!(world.run(0, 10), each(Action::Remove, &[2, 3]));
    assert!(!world.planner.listing().stopped);
    assert_eq!(world.step(2), [Action::Revive("1".into()), Action::Create(1)]);
}

#[test]
fn a_service_s_container_with_a_fixed_port_outlasts_even_busy_copies() {
    let mut world = World::with(Habit::Good, &[1], true).settled(2);
    (world.get(1).container.role, world.get(2).busy) = (Role::Original { pinned: true }, true);
    assert_eq!(world.step(1), each(Action::Drain, &[2]));
}

#[test]
fn a_worker_from_before_the_service_does_not_hide_that_it_was_stopped() {
    let mut world = World::with(Habit::Good, &[1], true).settled(2);
    world.get(2).container.stray = true;
    world.end(1, 0, Some(Stopper::Operator));
    world.run(2, 30);
    assert_eq!((world.running(), world.planner.listing().stopped), (vec![], true));
}

#[test]
fn a_stopped_service_stays_so_and_a_copy_that_slipped_through_is_drained() {
    let mut world = World::with(Habit::Good, &[1], true).settled(2);
    world.step(3);
    world.end(1, 0, Some(Stopper::Operator));
    world.end(2, 0, Some(Stopper::Operator));
    assert_eq!(world.run(3, 60), [Action::Drain("3".into()), Action::Remove("3".into())]);
    assert!(world.planner.listing().stopped);

    world.apply(&Action::Revive("1".into()));
    assert_eq!(world.run(3, 3), [], "Compose may be starting the others");
    world.run(3, 10);
    assert_eq!((world.at_work(), world.planner.listing().stopped), (3, false));
}

#[test]
fn one_container_stopped_by_hand_or_crashed_does_not_stop_its_service() {
    for (id, stopper) in [(1, Some(Stopper::Operator)), (2, Some(Stopper::Operator)), (1, None)] {
        let mut world = World::with(Habit::Good, &[1], true).settled(2);
        world.end(id, 0, stopper);
        world.run(2, 10);
        assert_eq!((world.at_work(), world.planner.listing().stopped), (2, false));
    }
}

#[derive(Clone, Debug)]
enum Event {
    DesiredState(u32),
    Deploy(Habit),
    Blind(bool),
    Busy(prop::sample::Index, bool),
    Crash(prop::sample::Index),
    Restart,
}

fn events() -> impl Strategy<Value = Vec<(Event, u64)>> {
    use Habit::*;
    let habits = vec![Good, Crashes(0), Crashes(1), WorksAfter(30), Deaf, DiesOnSignal, Lingers];
    let event = prop_oneof![
        4 => (0..=10u32).prop_map(Event::DesiredState),
        1 => prop::sample::select(habits).prop_map(Event::Deploy),
        1 => any::<bool>().prop_map(Event::Blind),
        3 => any::<(prop::sample::Index, bool)>().prop_map(|(which, busy)| Event::Busy(which, busy)),
        1 => any::<prop::sample::Index>().prop_map(Event::Crash),
        1 => Just(Event::Restart),
    ];
    prop::collection::vec((event, 1..20u64), 0..30)
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::with_cases(200)
    })]

    #[test]
    fn whatever_happens_the_promises_hold_and_a_good_version_settles_at_the_order(
        events in events(),
        weights in prop::sample::select(vec![vec![1], vec![1, 4, 6], vec![3]]),
        nat: bool,
    ) {
        let (mut world, mut count) = (World::with(Habit::Good, &weights, false), 0);
        world.nat = nat;
        for (event, seconds) in events {
            let running = world.running();
            match event {
                Event::DesiredState(new) => count = new,
                Event::Deploy(habit) => world.deploy(habit),
                Event::Blind(blind) => world.blind = blind,
                Event::Busy(..) | Event::Crash(_) if running.is_empty() => {}
                Event::Busy(which, busy) => world.get(which.get(&running)).busy = busy,
                Event::Crash(which) => world.end(which.get(&running), 1, None),
                Event::Restart => {
                    world.planner = Planner::new(world.planner.rules.clone(), world.start);
                }
            }
            world.run(count, seconds);
        }

        world.deploy(Habit::Good);
        world.blind = false;
        world.processes.iter_mut().for_each(|process| process.busy = false);
        world.run(count, 12 * DRAIN_TIMEOUT);
        prop_assert_eq!(world.run(count, 30), []);
        let current = world.units(|p| p.container.version == world.version.to_string() && p.is_up());
        prop_assert_eq!(current, world.units(|_| true));
        prop_assert!((count..count + weights.last().unwrap()).contains(&current), "{current}");
    }
}
