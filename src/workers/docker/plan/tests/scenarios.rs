//! One test for each rule of the planner.

use std::time::Duration;

use super::fake_pool::{DRAIN_TIMEOUT, FakePool, LONGEST_JOB, START_TIMEOUT, WorkerBehavior};
use crate::model::SignalResponse;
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
        let mut pool = FakePool::new(WorkerBehavior::Graceful).behind_nat(nat).settled(3);
        pool.signal_response = SignalResponse::Drains;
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
    pool.run(7, 4);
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
        pool.step(0);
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
fn a_worker_that_ignores_its_signal_counts_again_and_is_not_killed_while_it_gets_messages() {
    for (nat, acks_early) in [(false, false), (false, true), (true, false), (true, true)] {
        let mut pool = FakePool::new(WorkerBehavior::IgnoresSignal).behind_nat(nat).settled(2);
        pool.acks_early = acks_early;
        assert_eq!(pool.run(1, 20), actions_on(ContainerAction::Drain, &[2]));
        assert!(pool.warns("worker 2 ignores its stop signal"));
        assert_eq!(pool.planner.observed_workers().fleet().running, 2);
        assert_eq!(pool.run(2, 2 * DRAIN_TIMEOUT), [], "it is not surplus");

        for _ in 0..5 {
            pool.get(2).busy = true;
            assert_eq!(pool.run(1, 50), []);
            pool.get(2).busy = false;
            assert_eq!(pool.run(1, 10), []);
        }
        let warnings = pool.planner.observed_workers().warnings;
        assert!(
            pool.warns("is waiting for worker 2") && warnings.iter().any(|it| it.raises_alert())
        );

        assert_eq!(
            pool.run(1, DRAIN_TIMEOUT),
            [ContainerAction::Kill("2".into()), ContainerAction::Remove("2".into())]
        );
        assert!(pool.warns("worker 2 was killed"));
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

/// Three workers have each begun a job, and one of them is then stopped.
fn stop_one_of_three_busy(behavior: WorkerBehavior, acks_early: bool) -> FakePool {
    let mut pool = FakePool::new(behavior).settled(3);
    pool.acks_early = acks_early;
    pool.workers.iter_mut().for_each(|worker| worker.busy = true);
    pool.run(3, 2);
    assert_eq!(pool.step(2), actions_on(ContainerAction::Drain, &[3]));
    pool
}

#[test]
fn once_a_worker_has_died_on_its_signal_only_those_without_a_job_are_stopped() {
    let mut pool = stop_one_of_three_busy(WorkerBehavior::DiesOnSignal, false);
    pool.run(2, 2);
    assert!(pool.warns("died on its stop signal (exit code 143)"));
    let exits = pool.planner.observed_workers().unclean_exits;
    assert_eq!(
        exits[0].to_string(),
        "worker 3 died on its stop signal, and may have been in a job"
    );
    pool.get(1).busy = false;
    pool.run(0, 2 * LONGEST_JOB);
    assert_eq!(pool.running(), [2]);

    pool.deploy(WorkerBehavior::Graceful);
    pool.run(1, 30);
    assert_eq!(pool.running(), [2, 4]);
    pool.get(2).busy = false;
    pool.run(1, 2 * LONGEST_JOB);
    assert_eq!(pool.running(), [4]);
    pool.run(0, 5);
    pool.run(1, 5);
    assert_eq!(pool.planner.observed_workers().warnings, [], "the new version has drained");
}

#[test]
fn that_workers_die_on_their_signal_is_remembered_across_versions_and_restarts() {
    let mut pool = stop_one_of_three_busy(WorkerBehavior::DiesOnSignal, true);
    pool.run(2, 2);
    for _ in 0..2 {
        pool.deploy(WorkerBehavior::DiesOnSignal);
        pool.restart_queuepace();
        for _ in 0..10 {
            for busy in [true, false] {
                pool.workers.iter_mut().for_each(|worker| worker.busy = busy);
                let actions = pool.run(2, 10);
                assert!(!actions.iter().any(|it| matches!(it, ContainerAction::Drain(_))));
            }
        }
    }
    pool.run(2, 2 * DRAIN_TIMEOUT);
    let current = pool.weight_of(|worker| worker.container.version == "2");
    assert_eq!(
        (current, pool.workers.len()),
        (2, 2),
        "old workers go after a time without messages"
    );
}

#[test]
fn only_one_job_is_put_at_risk_until_the_workers_are_known_to_drain() {
    for (behavior, left) in [(WorkerBehavior::DiesOnSignal, 3), (WorkerBehavior::Graceful, 0)] {
        let mut pool = FakePool::new(behavior).settled(4);
        pool.workers.iter_mut().for_each(|worker| worker.busy = true);
        pool.run(4, 2);
        pool.run(0, 5);
        assert_eq!(pool.consuming(), left, "{behavior:?}");
    }
}

#[test]
fn a_drain_that_ends_with_the_exit_code_of_the_signal_is_clean() {
    for (acks_early, job_left) in [(false, 0), (false, 5), (true, 5)] {
        let mut pool = stop_one_of_three_busy(WorkerBehavior::DrainsLikeJvm, acks_early);
        pool.run(2, job_left);
        pool.get(3).busy = false;
        pool.run(2, 10);
        let observed = pool.planner.observed_workers();
        assert_eq!((observed.warnings, observed.unclean_exits), (vec![], vec![]));
        assert_eq!(pool.step(0), actions_on(ContainerAction::Drain, &[2, 1]));
    }
}

#[test]
fn surplus_workers_that_are_loading_get_their_signal_when_they_can_act_on_it() {
    for (nat, boot_time) in [(false, 10), (true, 10), (false, 15)] {
        let mut pool =
            FakePool::new(WorkerBehavior::UnsubscribesAfterJob).behind_nat(nat).settled(2);
        pool.workers.iter_mut().for_each(|worker| worker.busy = true);
        pool.behavior = WorkerBehavior::ConsumesAfter(boot_time);
        pool.run(5, 3);
        let fleet = pool.planner.observed_workers().fleet();
        assert_eq!((fleet.consuming(), fleet.booting), (2, 3));

        assert_eq!(pool.run(1, boot_time - 2), actions_on(ContainerAction::Drain, &[2]));
        pool.run(1, 5);
        pool.workers.iter_mut().for_each(|worker| worker.busy = false);
        pool.run(1, 2);
        assert_eq!((pool.running(), pool.planner.observed_workers().warnings), (vec![1], vec![]));
    }
}

#[test]
fn a_worker_that_loses_its_consumer_is_replaced_within_seconds_and_drained() {
    for (nat, max) in [(false, 10), (true, 10), (false, 1)] {
        let mut pool = FakePool::new(WorkerBehavior::Graceful).behind_nat(nat).settled(1);
        pool.max = max;
        pool.get(1).disconnected = true;
        pool.run(1, 6);
        assert_eq!(pool.consuming(), 1);
        pool.run(1, 15);
        assert_eq!(pool.running(), [2]);
    }
}

#[test]
fn a_disconnected_worker_finishes_its_job() {
    let mut pool = FakePool::new(WorkerBehavior::Graceful).settled(1);
    pool.get(1).busy = true;
    pool.run(1, 2);
    pool.get(1).disconnected = true;
    let actions = pool.run(1, DRAIN_TIMEOUT);
    assert_eq!(actions, [ContainerAction::Create(1), ContainerAction::Drain("1".into())]);
}

#[test]
fn workers_that_exit_on_an_empty_queue_are_started_only_for_waiting_messages() {
    let mut pool = FakePool::new(WorkerBehavior::Crashes(0));
    pool.run(4, 60);
    assert_eq!((pool.creations.len(), pool.planner.observed_workers().warnings), (4, vec![]));

    pool.ready = 2;
    assert_eq!(pool.run(4, 2), vec![ContainerAction::Create(1); 2]);
    pool.ready = 0;
    pool.run(4, 60);
    assert_eq!((pool.creations.len(), pool.planner.observed_workers().warnings), (6, vec![]));
}

#[test]
fn a_subscriber_that_has_reached_its_limit_of_messages_is_replaced_on_an_empty_queue_too() {
    let mut pool = FakePool::new(WorkerBehavior::Graceful);
    for id in 1..10 {
        pool.run(1, 2);
        pool.get(id).busy = true;
        pool.step(1);
        pool.end(id, 0, None);
    }
    pool.run(1, 3);
    assert_eq!((pool.running(), pool.planner.observed_workers().warnings), (vec![10], vec![]));
}

#[test]
fn a_worker_that_waits_out_docker_s_restart_delay_is_replaced() {
    let mut pool = FakePool::new(WorkerBehavior::Graceful).settled(1);
    pool.get(1).busy = true;
    pool.step(1);
    let exit = ContainerExit { ran_for: Duration::from_secs(5), ..ContainerExit::default() };
    pool.get(1).container.phase = ContainerPhase::Restarting(exit);
    pool.get(1).busy = false;
    assert_eq!(pool.step(1), []);
    assert_eq!(pool.step(1), [ContainerAction::Create(1), ContainerAction::Drain("1".into())]);
}

#[test]
fn each_crash_is_recorded_once() {
    let mut pool = FakePool::new(WorkerBehavior::Graceful).settled(2);
    pool.end(1, 3, None);
    pool.end(2, 0, None);
    pool.run(2, 5);
    let exits = pool.planner.observed_workers().unclean_exits;
    assert_eq!(
        Vec::from_iter(exits.iter().map(ToString::to_string)),
        ["worker 1 exited with code 3"]
    );
}

#[test]
fn the_memory_guard_never_withholds_the_first_worker_or_the_minimum() {
    for (min, started) in [(0, 1), (3, 3)] {
        let mut pool = FakePool::new(WorkerBehavior::Graceful);
        pool.min = min;
        pool.memory = Some(MemoryHeadroom { free_bytes: 0, bytes_per_unit: 100 });
        assert_eq!(pool.run(5, 20), vec![ContainerAction::Create(1); started]);
    }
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
    pool.ready = 5;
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
    let exit = ContainerExit { ran_for: Duration::from_secs(15), ..ContainerExit::default() };
    pool.get(3).container.phase = ContainerPhase::Restarting(exit);
    let expected =
        [vec![ContainerAction::Create(1); 2], actions_on(ContainerAction::Remove, &[1, 2])]
            .concat();
    assert_eq!(pool.step(3), expected);
    assert_eq!(pool.planner.observed_workers().warnings, []);
}

#[test]
fn the_worker_without_a_consumer_is_replaced_after_the_start_timeout() {
    let mut pool = FakePool::new(WorkerBehavior::NeverConsumes);
    pool.step(1);
    pool.behavior = WorkerBehavior::Graceful;
    assert_eq!(pool.run(2, START_TIMEOUT), [ContainerAction::Create(1)]);
    assert_eq!(pool.run(2, 2)[0], ContainerAction::Drain("1".into()));
    assert!(pool.warns("docker logs 1"));
    pool.run(2, 10);
    assert_eq!(pool.consuming(), 2);
}

#[test]
fn a_worker_that_is_slower_than_the_start_timeout_gets_through_without_losing_its_signal() {
    let mut pool = FakePool::new(WorkerBehavior::ConsumesAfter(3 * START_TIMEOUT));
    pool.run(3, 2 * START_TIMEOUT);
    assert!(pool.warns("raise start_timeout"));
    pool.run(3, 4 * START_TIMEOUT);
    assert_eq!((pool.running(), pool.planner.observed_workers().warnings), (vec![1, 2, 3], vec![]));
}

#[test]
fn while_scale_in_is_blocked_workers_are_started_but_not_stopped_or_replaced() {
    let mut pool = FakePool::new(WorkerBehavior::NeverConsumes);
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

#[test]
fn workers_of_a_previous_queue_are_all_replaced() {
    for nat in [false, true] {
        let mut pool = FakePool::new(WorkerBehavior::Graceful).behind_nat(nat).settled(2);
        pool.max = 2;
        pool.workers.iter_mut().for_each(|worker| worker.disconnected = true);
        pool.deploy(WorkerBehavior::Graceful);
        pool.restart_queuepace();
        pool.run(2, START_TIMEOUT - 1);
        assert_eq!((pool.running(), pool.consuming()), (vec![3, 4], 2));
    }
}

#[test]
fn workers_that_hang_before_they_have_a_handler_do_not_block_a_fixed_version() {
    let mut pool = FakePool::new(WorkerBehavior::ConsumesAfter(u64::MAX));
    pool.max = 2;
    pool.run(2, 3 * START_TIMEOUT);
    pool.deploy(WorkerBehavior::Graceful);
    pool.run(2, 2 * START_TIMEOUT);
    assert_eq!((pool.running().len(), pool.consuming()), (2, 2));
}

#[test]
fn a_new_version_that_only_exits_0_is_slowed_down_while_the_old_one_serves_the_queue() {
    let mut pool = FakePool::new(WorkerBehavior::Graceful).settled(2);
    pool.deploy(WorkerBehavior::Crashes(0));
    for second in 0..120 {
        pool.get(1).busy = second % 2 == 0;
        pool.step(2);
    }
    assert!(pool.creations.len() < 15 && pool.warns("code 0"), "{:?}", pool.creations);
    assert_eq!(pool.consuming(), 2);
}

#[test]
fn a_worker_that_is_only_guessed_to_be_disconnected_is_not_killed_while_messages_flow() {
    let mut pool = FakePool::new(WorkerBehavior::IgnoresSignal).behind_nat(true).settled(3);
    pool.get(3).disconnected = true;
    for second in 0..3 * DRAIN_TIMEOUT {
        pool.get(1).busy = second % 10 < 5;
        pool.step(3);
    }
    assert!(pool.running().contains(&1) && pool.consuming() >= 3);
}
