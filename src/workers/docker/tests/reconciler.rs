//! The reconciler's timers, and its stop signals across restarts.

use std::time::Duration;

use itertools::Itertools;
use tokio::time::{Instant, sleep};

use super::harness::{
    AMPLE_MEMORY, DRAIN_TIMEOUT, ReconcilerHarness, START_TIMEOUT, WorkerProgram,
};
use crate::workers::docker::simulated::DockerRequest;

const SECOND: Duration = Duration::from_secs(1);

/// A pool with one worker that has passed its probation.
async fn one_worker(program: WorkerProgram) -> ReconcilerHarness {
    let mut harness = ReconcilerHarness::new(program, AMPLE_MEMORY).await;
    harness.run(1, 5).await;
    assert_eq!(harness.observed.fleet().running, 1);
    harness
}

#[track_caller]
fn assert_just_after(elapsed: Duration, timer: Duration) {
    assert!((timer..timer + SECOND).contains(&elapsed), "{elapsed:?} for a timer of {timer:?}");
}

#[tokio::test(start_paused = true)]
async fn the_delay_after_a_crash_doubles_up_to_a_minute_and_only_the_last_container_is_kept() {
    let mut harness = ReconcilerHarness::new(WorkerProgram::Crashing, AMPLE_MEMORY).await;
    for _ in 0..200 {
        harness.run(1, 1).await;
        assert!(harness.container_names().len() <= 2);
    }
    let starts = harness.runs.iter().map(|run| run.started_at);
    let delays = starts.tuple_windows().map(|(earlier, later)| (later - earlier).as_secs());
    assert_eq!(delays.collect_vec(), [1, 2, 4, 8, 16, 32, 60, 60]);
    let [kept] = &harness.container_names()[..] else { panic!("one container must be kept") };
    assert!(harness.has_warning(&format!("docker logs {kept}")));

    harness.program = WorkerProgram::Idle;
    harness.run(3, 70).await;
    assert_eq!(harness.observed.fleet().running, 3);
    assert_eq!(harness.container_names().len(), 3);
    assert_eq!(harness.observed.warnings, []);
}

#[tokio::test(start_paused = true)]
async fn a_worker_that_does_not_consume_is_replaced_after_the_start_timeout_which_then_doubles() {
    let mut harness = ReconcilerHarness::new(WorkerProgram::NeverConsuming, AMPLE_MEMORY).await;
    harness.run(1, 70).await;
    let [first, second, third] = &harness.runs[..] else { panic!("three workers must start") };
    assert_just_after(first.signals[0] - first.started_at, START_TIMEOUT);
    assert_just_after(second.signals[0] - second.started_at, 2 * START_TIMEOUT);
    assert!(third.signals.is_empty());
    assert!(harness.has_warning(&format!("docker logs {}", harness.container_names()[0])));
}

#[tokio::test(start_paused = true)]
async fn a_busy_worker_gets_one_signal_and_is_killed_after_the_drain_timeout() {
    let mut harness = one_worker(WorkerProgram::Busy).await;
    harness.run(0, 2).await;
    assert_eq!(harness.observed.fleet().draining, 1);
    assert!(harness.container_names()[0].contains("-drain."));

    harness.run(0, 60).await;
    let worker = &harness.runs[0];
    assert_eq!(worker.signals.len(), 1);
    assert_just_after(worker.killed_at.unwrap() - worker.signals[0], DRAIN_TIMEOUT);
    assert!(harness.has_warning("raise drain_timeout"));
    assert!(harness.container_names().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_worker_that_ignores_its_signal_counts_as_running_until_the_drain_timeout() {
    let mut harness = one_worker(WorkerProgram::IgnoringSignal).await;
    harness.run(0, 15).await;
    assert!(harness.has_warning("ignores its stop signal"));
    assert_eq!(harness.observed.fleet().running, 1);

    harness.run(0, 60).await;
    let worker = &harness.runs[0];
    assert_eq!(worker.signals.len(), 1);
    assert_just_after(worker.killed_at.unwrap() - worker.signals[0], DRAIN_TIMEOUT);
}

#[tokio::test(start_paused = true)]
async fn a_restart_during_a_drain_sends_no_second_signal_and_restarts_the_drain_timeout() {
    let mut harness = one_worker(WorkerProgram::Busy).await;
    harness.run(0, 20).await;
    harness.restart_queuepace().await;
    let restarted_at = Instant::now();
    harness.run(0, 60).await;
    assert_eq!(harness.runs[0].signals.len(), 1);
    assert_just_after(harness.runs[0].killed_at.unwrap() - restarted_at, DRAIN_TIMEOUT);
}

#[tokio::test(start_paused = true)]
async fn a_restart_between_the_signal_and_its_confirmation_sends_no_second_signal() {
    let mut harness = one_worker(WorkerProgram::Busy).await;
    harness.change_surroundings(|surroundings| {
        surroundings.lose_requests = Some(
            |request| matches!(request, DockerRequest::Rename { name, .. } if name.contains("-drain.")),
        );
    });
    harness.run(0, 2).await;
    assert!(harness.container_names()[0].contains("-stop."));
    assert_eq!(harness.runs[0].signals.len(), 1);

    harness.restart_queuepace().await;
    harness.run(0, 20).await;
    assert!(harness.container_names()[0].contains("-drain."));
    assert_eq!(harness.runs[0].signals.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn after_a_restart_between_the_mark_and_the_signal_the_worker_is_signalled_only_if_surplus() {
    for (count, signals) in [(0, 1), (1, 0)] {
        let mut harness = one_worker(WorkerProgram::Busy).await;
        let name = harness.container_names().remove(0);
        harness.change_surroundings(|surroundings| {
            surroundings.lose_requests = Some(|it| matches!(it, DockerRequest::Stop { .. }));
        });
        harness.run(0, 2).await;

        harness.restart_queuepace().await;
        harness.run(0, 3).await;
        assert!(harness.container_names()[0].contains("-stop."), "a signal may be on its way");
        assert!(harness.runs[0].signals.is_empty());
        harness.program = WorkerProgram::Idle;
        harness.run(count, 20).await;
        assert_eq!(harness.runs[0].signals.len(), signals);
        assert_eq!(harness.container_names()[0] == name, signals == 0);
    }
}

#[tokio::test(start_paused = true)]
async fn no_worker_is_started_that_would_not_fit_in_the_host_s_memory() {
    // Each simulated worker uses 40 MiB.
    let mut harness = ReconcilerHarness::new(WorkerProgram::Idle, 100 << 20).await;
    harness.run(1, 15).await;
    harness.run(5, 60).await;
    assert_eq!(harness.runs.len(), 2);
    assert!(harness.has_warning("memory"));
}

#[tokio::test(start_paused = true)]
async fn usage_covers_every_running_worker_and_says_how_long_it_has_consumed() {
    let mut harness = one_worker(WorkerProgram::Idle).await;
    harness.program = WorkerProgram::NeverConsuming;
    harness.run(2, 5).await;
    sleep(5 * SECOND).await;

    let usage = harness.usage().await;
    let consuming_for = usage.iter().filter_map(|worker| worker.consuming_for).collect_vec();
    assert_eq!((usage.len(), consuming_for.len()), (2, 1));
    assert_just_after(harness.runs[0].started_at.elapsed(), consuming_for[0]);
}

#[tokio::test(start_paused = true)]
async fn a_leader_that_loses_the_lock_while_it_marks_a_worker_sends_no_signal() {
    let mut harness = one_worker(WorkerProgram::Idle).await;
    harness.change_surroundings(|surroundings| {
        surroundings.lose_lock_during = Some(|it| matches!(it, DockerRequest::Rename { .. }));
    });
    harness.run(0, 20).await;
    assert!(harness.runs[0].signals.is_empty());

    harness.restart_queuepace().await;
    harness.run(0, 20).await;
    assert_eq!(harness.runs[0].signals.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_leader_that_loses_the_lock_while_it_inspects_a_worker_does_not_mark_it() {
    let mut harness = one_worker(WorkerProgram::Idle).await;
    let names = harness.container_names();
    harness.change_surroundings(|surroundings| {
        surroundings.lose_lock_during = Some(|it| matches!(it, DockerRequest::Inspect { .. }));
    });
    harness.run(0, 20).await;
    assert_eq!(harness.container_names(), names);
    assert!(harness.runs[0].signals.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_worker_behind_a_shell_gets_one_signal_even_across_a_restart() {
    let mut harness = ReconcilerHarness::new(WorkerProgram::Busy, AMPLE_MEMORY).await;
    harness.process_tree.behind_shell = true;
    harness.run(1, 5).await;
    harness.run(0, 2).await;
    assert_eq!(harness.runs[0].signals.len(), 1);
    harness.restart_queuepace().await;
    harness.run(0, 20).await;
    assert_eq!((harness.runs[0].signals.len(), harness.observed.fleet().draining), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn a_worker_without_a_signal_handler_keeps_counting_at_once() {
    let mut harness = ReconcilerHarness::new(WorkerProgram::IgnoringSignal, AMPLE_MEMORY).await;
    harness.process_tree.lacks_handler = true;
    harness.run(1, 5).await;
    harness.run(0, 2).await;
    assert!(harness.has_warning("ignores its stop signal"));
    harness.run(1, 10).await;
    assert_eq!((harness.runs.len(), harness.observed.fleet().consuming()), (1, 1));
}
