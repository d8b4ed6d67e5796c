//! One test for each rule of the planner.

use super::fake_pool::{DRAIN_TIMEOUT, FakePool, START_TIMEOUT, WorkerBehavior};
use crate::workers::docker::plan::{
    ContainerAction, ContainerExit, ContainerPhase, ContainerRole, MemoryHeadroom, StoppedBy,
};

fn actions_on(action: fn(String) -> ContainerAction, ids: &[u32]) -> Vec<ContainerAction> {
    ids.iter().map(|id| action(id.to_string())).collect()
}

#[test]
fn queued_starts_are_listed_and_are_the_first_to_go() {
    let mut pool = FakePool::new(WorkerBehavior::Graceful).settled(2);
    pool.starts_per_second = 0;
    assert_eq!(pool.run(5, 2), vec![ContainerAction::Create(1); 3]);
    assert_eq!(pool.planner.observed_workers().fleet().starting, 3);
    assert_eq!(pool.step(3), actions_on(ContainerAction::CancelStart, &[5, 4]));
}

#[test]
fn queued_starts_are_cancelled_even_while_scale_in_is_blocked() {
    let mut pool = FakePool::new(WorkerBehavior::Graceful).settled(2);
    pool.starts_per_second = 0;
    pool.scale_in_blocked = true;
    pool.step(4);
    assert_eq!(pool.step(1), actions_on(ContainerAction::CancelStart, &[4, 3]));
}

#[test]
fn a_container_that_the_engine_may_still_be_starting_counts_towards_max_until_it_is_removed() {
    let mut pool = FakePool::new(WorkerBehavior::Graceful).settled(9);
    pool.add(1).container.phase = ContainerPhase::Created;
    assert_eq!(pool.step(10), actions_on(ContainerAction::Remove, &[10]));
    assert_eq!(pool.planner.observed_workers().fleet().starting, 1);
    assert_eq!(pool.planner.observed_workers().warnings, []);
    assert_eq!(pool.step(10), [ContainerAction::Create(1)]);
}

#[test]
fn idle_workers_go_before_busy_ones_and_the_newest_when_none_can_be_told_apart() {
    for (nat, victims) in [(false, [2, 1]), (true, [3, 2])] {
        let mut pool = FakePool::new(WorkerBehavior::Graceful).settled(3);
        pool.nat = nat;
        pool.get(3).busy = true;
        assert_eq!(pool.step(1), actions_on(ContainerAction::Drain, &victims));
    }
}

#[test]
fn a_worker_that_is_still_starting_is_chosen_first_but_signalled_only_once_it_consumes() {
    let mut pool = FakePool::new(WorkerBehavior::ConsumesAfter(8)).settled(1);
    pool.run(2, 3);
    assert_eq!(pool.run(1, 6), []);
    assert_eq!(pool.step(1), actions_on(ContainerAction::Drain, &[2]));
}

#[test]
fn draining_workers_count_towards_max() {
    let mut pool = FakePool::new(WorkerBehavior::Graceful).settled(10);
    for worker in &mut pool.workers {
        worker.busy = true;
    }
    pool.step(7);
    assert_eq!(pool.run(10, 5), []);
    assert!(pool.warns("draining ones"));
    pool.get(10).busy = false;
    assert_eq!(pool.step(10)[0], ContainerAction::Create(1));
}

#[test]
fn a_worker_is_replaced_only_when_the_control_loop_can_have_seen_that_it_is_draining() {
    for (count, started_at_once) in [(1, 0), (2, 1)] {
        let mut pool = FakePool::new(WorkerBehavior::Graceful).settled(1);
        pool.get(1).busy = true;
        assert_eq!(pool.step(0), actions_on(ContainerAction::Drain, &[1]));
        assert_eq!(pool.step(count), vec![ContainerAction::Create(1); started_at_once]);
        assert_eq!(pool.step(count), [ContainerAction::Create(1)]);
    }
}

#[test]
fn a_job_is_cut_short_only_at_the_drain_timeout_and_a_warning_says_so() {
    for behavior in [WorkerBehavior::Graceful, WorkerBehavior::UnsubscribesAfterJob] {
        let mut pool = FakePool::new(behavior).settled(1);
        pool.get(1).busy = true;
        assert_eq!(pool.run(0, DRAIN_TIMEOUT + 1), actions_on(ContainerAction::Drain, &[1]));
        assert_eq!(pool.planner.observed_workers().fleet().draining, 1);
        assert_eq!(pool.step(0), actions_on(ContainerAction::Kill, &[1]));
        assert!(pool.warns("raise drain_timeout") && !pool.warns("ignores"));
    }
}

#[test]
fn the_drain_timeout_counts_from_the_signal_and_not_from_the_mark() {
    let mut pool = FakePool::new(WorkerBehavior::UnsubscribesAfterJob).settled(1);
    pool.get(1).busy = true;
    pool.get(1).container.signal_unconfirmed = true;
    assert_eq!(pool.run(0, 2 * DRAIN_TIMEOUT), actions_on(ContainerAction::Drain, &[1]));
    pool.get(1).container.signal_unconfirmed = false;
    assert_eq!(pool.run(0, DRAIN_TIMEOUT), []);
    assert_eq!(pool.step(0), actions_on(ContainerAction::Kill, &[1]));
}

#[test]
fn a_worker_that_ignores_its_signal_counts_again_and_is_killed_only_if_surplus_in_an_idle_pool() {
    for nat in [false, true] {
        let mut pool = FakePool::new(WorkerBehavior::IgnoresSignal).settled(2);
        pool.nat = nat;
        assert_eq!(pool.run(1, 20), actions_on(ContainerAction::Drain, &[2]));
        assert!(pool.warns("worker 2 ignores its stop signal"));
        assert_eq!(pool.planner.observed_workers().fleet().running, 2);
        assert_eq!(pool.run(2, 2 * DRAIN_TIMEOUT), []);
        for busy in [2, 1] {
            pool.get(busy).busy = true;
            assert_eq!(pool.run(1, 20), []);
            pool.get(busy).busy = false;
        }
        assert_eq!(pool.run(1, 5), []);
        assert_eq!(pool.step(1), actions_on(ContainerAction::Kill, &[2]));
    }
}

#[test]
fn an_outdated_worker_that_ignores_its_signal_is_killed_when_idle_even_if_the_pool_is_busy() {
    let mut pool = FakePool::new(WorkerBehavior::IgnoresSignal).settled(2);
    pool.deploy(WorkerBehavior::Graceful);
    pool.run(2, 2);
    pool.get(3).busy = true;
    pool.run(2, 3 * DRAIN_TIMEOUT);
    assert_eq!(pool.running(), [3, 4]);
}

#[test]
fn once_a_worker_has_died_on_its_signal_only_idle_ones_are_stopped() {
    let mut pool = FakePool::new(WorkerBehavior::DiesOnSignal).settled(3);
    pool.run(2, 2);
    assert!(pool.warns("worker 3 died on its stop signal"));
    pool.get(2).busy = true;
    pool.run(0, 30);
    assert_eq!(pool.running(), [2]);

    pool.deploy(WorkerBehavior::Graceful);
    pool.run(1, 30);
    assert_eq!(pool.running(), [2, 4]);
    pool.get(2).busy = false;
    pool.run(1, 3);
    assert_eq!((pool.running(), pool.planner.observed_workers().warnings), (vec![4], vec![]));
}

#[test]
fn crashes_at_the_start_are_retried_singly_with_a_growing_delay_and_the_last_is_kept() {
    let mut pool = FakePool::new(WorkerBehavior::Crashes(1));
    pool.max = 4;
    pool.run(4, 60);
    assert_eq!(pool.creations, [1, 1, 1, 1, 4, 8, 14, 24, 42]);
    assert_eq!((pool.workers.len(), pool.planner.observed_workers().workers), (1, vec![]));
    assert!(pool.warns("docker logs 9"));

    pool.behavior = WorkerBehavior::Graceful;
    pool.run(4, 30);
    assert_eq!((pool.workers.len(), pool.consuming()), (4, 4));
    assert_eq!(pool.planner.observed_workers().warnings, []);
}

#[test]
fn the_backoff_ends_when_the_broker_is_back() {
    let mut pool = FakePool::new(WorkerBehavior::Crashes(1));
    pool.scale_in_blocked = true;
    pool.run(1, 100);
    pool.scale_in_blocked = false;
    pool.behavior = WorkerBehavior::Graceful;
    assert_eq!(pool.step(1), [ContainerAction::Create(1)]);
}

#[test]
fn a_command_that_only_exits_0_is_slowed_down_too() {
    let mut pool = FakePool::new(WorkerBehavior::Crashes(0));
    pool.run(1, 120);
    assert!(pool.creations.len() < 12 && pool.warns("code 0"), "{:?}", pool.creations);
}

#[test]
fn a_rejected_start_lists_nothing_as_starting() {
    let mut pool = FakePool::new(WorkerBehavior::Graceful);
    pool.starts_per_second = 0;
    pool.run(3, 2);
    pool.planner.record_rejection("no such network".into());
    assert_eq!(pool.planner.observed_workers().workers, []);
    assert!(pool.warns("no such network"));
}

#[test]
fn a_worker_that_dies_later_or_retires_is_replaced_at_once_unless_docker_restarts_it() {
    let mut pool = FakePool::new(WorkerBehavior::Graceful).settled(3);
    pool.end(1, 0, None);
    pool.end(2, 1, None);
    pool.get(3).container.phase = ContainerPhase::Restarting(ContainerExit::default());
    let expected =
        [vec![ContainerAction::Create(1); 2], actions_on(ContainerAction::Remove, &[1, 2])]
            .concat();
    assert_eq!(pool.step(3), expected);
    assert_eq!(pool.planner.observed_workers().warnings, []);
}

#[test]
fn the_worker_without_a_consumer_is_replaced_after_the_start_timeout() {
    let mut pool = FakePool::new(WorkerBehavior::ConsumesAfter(u64::MAX));
    pool.step(1);
    pool.behavior = WorkerBehavior::Graceful;
    assert_eq!(pool.run(2, START_TIMEOUT + 1), [ContainerAction::Create(1)]);
    assert_eq!(pool.run(2, 2)[0], ContainerAction::Drain("1".into()));
    assert!(pool.warns("docker logs 1"));
    pool.run(2, 10);
    assert_eq!(pool.consuming(), 2);
}

#[test]
fn the_start_timeout_doubles_until_a_slow_worker_can_start() {
    let mut pool = FakePool::new(WorkerBehavior::ConsumesAfter(3 * START_TIMEOUT));
    pool.run(3, 12 * START_TIMEOUT);
    assert_eq!((pool.consuming(), pool.creations.len()), (3, 7));
}

#[test]
fn while_scale_in_is_blocked_workers_are_started_but_not_stopped_or_replaced() {
    let mut pool = FakePool::new(WorkerBehavior::ConsumesAfter(u64::MAX));
    pool.scale_in_blocked = true;
    assert_eq!(pool.run(2, 5), vec![ContainerAction::Create(1); 2]);
    pool.deploy(WorkerBehavior::Graceful);
    assert_eq!([pool.run(2, 200), pool.run(0, 200)].concat(), []);
}

#[test]
fn a_new_version_replaces_workers_gradually_and_at_max_one_by_one() {
    for (count, fewest) in [(8, 8), (10, 9)] {
        let mut pool = FakePool::new(WorkerBehavior::Graceful).settled(count);
        pool.deploy(WorkerBehavior::Graceful);
        for _ in 0..80 {
            pool.step(count);
            assert!(pool.consuming() >= fewest);
        }
        assert_eq!(pool.running(), (count + 1..=2 * count).collect::<Vec<_>>());
    }
}

#[test]
fn a_new_version_that_crashes_leaves_the_old_workers_running() {
    for (count, left) in [(4, 4), (10, 9)] {
        let mut pool = FakePool::new(WorkerBehavior::Graceful).settled(count);
        pool.deploy(WorkerBehavior::Crashes(1));
        pool.run(count, 300);
        assert_eq!(pool.consuming(), left);
    }
}

#[test]
fn no_worker_is_started_whose_memory_would_not_fit() {
    let mut pool = FakePool::new(WorkerBehavior::Graceful).settled(1);
    pool.memory = Some(MemoryHeadroom { free_bytes: 250, bytes_per_unit: 100 });
    assert_eq!(pool.run(8, 5), vec![ContainerAction::Create(1); 2]);
    assert!(pool.warns("memory"));
}

#[test]
fn the_largest_sizes_that_fit_the_desired_count_are_started() {
    let mut pool = FakePool::with(WorkerBehavior::Graceful, &[1, 4, 6], false);
    pool.max = 12;
    assert_eq!(pool.step(11), [6, 4, 1].map(ContainerAction::Create));
}

#[test]
fn a_heavy_worker_may_pass_max_by_less_than_its_weight() {
    let mut pool = FakePool::with(WorkerBehavior::Graceful, &[6], false);
    pool.max = 12;
    for weight in [5, 5] {
        pool.add(weight);
    }
    pool.run(12, 30);
    assert_eq!(pool.consuming(), 16);
}

#[test]
fn no_heavy_worker_is_stopped_if_that_would_leave_too_little() {
    let mut pool = FakePool::with(WorkerBehavior::Graceful, &[4], false);
    pool.max = 40;
    pool = pool.settled(30);
    assert_eq!((pool.consuming(), pool.run(29, 5)), (32, vec![]));
    assert_eq!(pool.step(28), actions_on(ContainerAction::Drain, &[8]));
}

#[test]
fn a_service_s_own_container_is_stopped_last_kept_and_started_first() {
    let mut pool = FakePool::with(WorkerBehavior::Graceful, &[1], true).settled(3);
    assert_eq!(pool.step(0), actions_on(ContainerAction::Drain, &[3, 2, 1]));
    assert_eq!(pool.run(0, 10), actions_on(ContainerAction::Remove, &[2, 3]));
    assert!(!pool.planner.observed_workers().stopped);
    assert_eq!(
        pool.step(2),
        [ContainerAction::StartExisting("1".into()), ContainerAction::Create(1)]
    );
}

#[test]
fn a_service_s_container_with_a_fixed_port_outlasts_even_busy_copies() {
    let mut pool = FakePool::with(WorkerBehavior::Graceful, &[1], true).settled(2);
    pool.get(1).container.role = ContainerRole::Original { has_fixed_address: true };
    pool.get(2).busy = true;
    assert_eq!(pool.step(1), actions_on(ContainerAction::Drain, &[2]));
}

#[test]
fn a_worker_from_before_the_service_does_not_hide_that_it_was_stopped() {
    let mut pool = FakePool::with(WorkerBehavior::Graceful, &[1], true).settled(2);
    pool.get(2).container.from_previous_target = true;
    pool.end(1, 0, Some(StoppedBy::Operator));
    pool.run(2, 30);
    assert_eq!((pool.running(), pool.planner.observed_workers().stopped), (vec![], true));
}

#[test]
fn a_stopped_service_stays_so_and_a_copy_that_slipped_through_is_drained() {
    let mut pool = FakePool::with(WorkerBehavior::Graceful, &[1], true).settled(2);
    pool.step(3);
    pool.end(1, 0, Some(StoppedBy::Operator));
    pool.end(2, 0, Some(StoppedBy::Operator));
    assert_eq!(
        pool.run(3, 60),
        [ContainerAction::Drain("3".into()), ContainerAction::Remove("3".into())]
    );
    assert!(pool.planner.observed_workers().stopped);

    pool.apply(&ContainerAction::StartExisting("1".into()));
    assert_eq!(pool.run(3, 3), [], "Compose may be starting the others");
    pool.run(3, 10);
    assert_eq!((pool.consuming(), pool.planner.observed_workers().stopped), (3, false));
}

#[test]
fn one_container_stopped_by_hand_or_crashed_does_not_stop_its_service() {
    for (id, stopped_by) in
        [(1, Some(StoppedBy::Operator)), (2, Some(StoppedBy::Operator)), (1, None)]
    {
        let mut pool = FakePool::with(WorkerBehavior::Graceful, &[1], true).settled(2);
        pool.end(id, 0, stopped_by);
        pool.run(2, 10);
        assert_eq!((pool.consuming(), pool.planner.observed_workers().stopped), (2, false));
    }
}
