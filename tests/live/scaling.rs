//! How many workers run, and which ones go.

use itertools::Itertools;
use serde_json::json;

use crate::support::scenarios::{count_workers_during, trickle_with_bursts, wake_up};
use crate::support::*;

/// An idle pool is at its minimum within 90 s, so what stays for this long was kept on purpose.
pub const LONGER_THAN_SCALE_IN: std::time::Duration = secs(100);

#[test]
fn bursts_that_need_ten_workers_keep_the_sla_from_zero_and_back() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let queuepace = rig.run(&queue, "--sla 'p95 < 30s' --max 25");
    queuepace.until_idle();
    assert_eq!(rig.workers(), []);

    // Each burst is 320 s of work, to be done in 30 s.
    let counts = count_workers_during(&rig, || trickle_with_bursts(&queue, 2, 160, secs(2)));

    let p95 = percentile(&queue.all_done_once(), 95);
    assert!(p95 < 30.0, "p95 was {p95} s with {counts:?} workers");
    assert!((10..=25).contains(counts.iter().max().unwrap()), "{counts:?}");
    eventually("the pool is back at zero", || rig.workers().is_empty());
    queue.all_done_once();
}

#[test]
fn the_very_first_burst_keeps_the_sla_with_nothing_learned() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let queuepace = rig.run(&queue, "--sla 'p95 < 25s'");
    queuepace.until_idle();

    queue.send(50, secs(2));

    let p95 = percentile(&queue.all_done_once(), 95);
    assert!(p95 < 25.0, "p95 was {p95} s");
}

#[test]
fn a_pool_at_zero_asks_for_a_container_within_a_second_of_a_message() {
    // How long the engine then takes to start it depends on the machine: see the benchmark.
    let tries = [(); 3].map(|()| wake_up().created);
    assert!(tries.iter().filter(|seconds| **seconds < 1.0).count() >= 2, "{tries:?}");
}

#[test]
fn a_backlog_that_no_one_could_clear_in_time_starts_no_more_than_max() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    queue.send(500, secs(1));
    let _queuepace = rig.run(&queue, "--sla 2s --max 3");

    eventually("three workers consume", || queue.consumers() == 3);
    let ours = format!("label=queuepace.project={}", rig.project);
    throughout(secs(15), "three containers", || Container::all(&[&ours]).len() == 3);
}

/// Of the pool's workers, only the one in the queue's last job stays, and it gets no signal.
#[track_caller]
fn assert_only_the_busy_worker_stays(rig: &Rig, queue: &Queue) {
    let finished = queue.records().len();
    let [last] = wait_for("one worker is left", || {
        assert_eq!(queue.records().len(), finished, "idle workers stayed until the job was over");
        rig.workers().try_into().ok()
    });
    assert!(!Container::logs(&last).contains("stopping"), "the busy worker got the signal");
    assert!(last.0.starts_with(&queue.all_done_once()[finished].host));
}

#[test]
fn idle_workers_go_and_the_one_in_a_long_job_is_left_alone() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let _queuepace = rig.run(&queue, "--sla 25s --max 3");
    queue.send(30, secs(3));
    queue.send(1, secs(120));
    eventually("three workers consume", || queue.consumers() == 3);
    eventually("the short jobs are done", || queue.records().len() == 30);

    assert_only_the_busy_worker_stays(&rig, &queue);
}

#[test]
fn idle_workers_go_even_if_no_job_has_been_seen_to_finish() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let mut before = rig.run(&queue, "--sla 10m --min 3");
    eventually("three workers consume", || queue.consumers() == 3);
    queue.send(1, secs(140));
    std::thread::sleep(secs(20));
    before.stop("TERM");

    let _queuepace = rig.run(&queue, "--sla 10m --min 0");

    assert_only_the_busy_worker_stays(&rig, &queue);
}

#[test]
fn a_pool_with_nothing_ready_and_forty_unacknowledged_is_busy() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let queuepace = rig.run(&queue, "--sla 20m --max 1 --env PREFETCH=40 --env CONCURRENCY=40");
    queue.send(40, secs(600));

    let pool = queuepace.until("all are in flight", |pool| pool.in_flight == Some(40.0));

    assert_eq!((pool.ready, pool.backlog), (Some(0.0), Some(40.0)));
    throughout(LONGER_THAN_SCALE_IN, "the worker is wanted", || {
        let pool = queuepace.pool();
        pool.desired == Some(1) && pool.workers.draining == 0
    });
    assert_eq!(queue.consumers(), 1);
}

#[test]
fn steady_arrivals_that_need_five_workers_settle_without_swinging() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let queuepace = rig.run(&queue, "--sla 10s --max 10");
    queuepace.until_idle();

    let load = |time| queue.send_steadily(5.0, time, ms(900));
    load(secs(80));
    let counts = count_workers_during(&rig, || load(secs(50)));

    let (fewest, most) = counts.iter().minmax().into_option().unwrap();
    assert!(*fewest >= 4 && *most <= 7 && most - fewest <= 2, "{counts:?}");
    let settled = queue.all_done_once().into_iter().filter(|job| job.id >= 400).collect_vec();
    assert!(percentile(&settled, 95) < 10.0);
}

#[test]
fn a_worker_that_handles_many_messages_at_once_is_not_multiplied() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let queuepace = rig.run(&queue, "--sla 10s --min 1 --env PREFETCH=20 --env CONCURRENCY=20");
    queuepace.until("a worker runs", |pool| pool.workers.running == 1);

    // One message at a time, this would take ten workers.
    let counts = count_workers_during(&rig, || queue.send_steadily(10.0, secs(40), secs(1)));

    assert!(counts.iter().all(|count| *count <= 3), "{counts:?}");
    assert!(percentile(&queue.all_done_once(), 95) < 10.0);
}

#[test]
fn a_consumer_that_is_not_ours_counts_and_is_never_stopped() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let other = rig.start_worker(&queue, &["--env=PREFETCH=10", "--env=CONCURRENCY=10"]);
    eventually("it consumes", || queue.consumers() == 1);
    let queuepace = rig.run(&queue, "--sla 10s");
    queuepace.until_idle();

    let counts = count_workers_during(&rig, || queue.send_steadily(6.0, secs(30), secs(1)));

    assert!(counts.iter().all(|count| *count <= 2), "{counts:?}");
    queue.all_done_once();
    eventually("ours are gone", || rig.workers().is_empty());
    assert_eq!(other.inspect()["State"]["Running"], true);
}

#[test]
fn a_queue_that_the_worker_declares_gets_one_worker_and_other_pools_go_on() {
    let rig = Rig::new();
    let (later, orders) = (rig.undeclared_queue("later"), rig.queue("orders"));
    let slow_start = r#"command = ["sh", "-c", "sleep 15; exec worker"]"#;
    let queuepace = rig.run_file(
        &(rig.pool(&later, "sla = '5s'", slow_start) + &rig.pool(&orders, "sla = '5s'", "")),
    );

    let pool = queuepace.until_pool("later", "a warning", |pool| pool.warns("not exist"));
    assert!(pool.warns("later"), "{pool:?}");
    orders.send(1, ms(10));
    orders.all_done_once();

    queuepace.until_pool("later", "the queue is found", |pool| {
        assert!(pool.workers.running + pool.workers.starting <= 1, "{pool:?}");
        pool.ready == Some(0.0) && !pool.warns("not exist")
    });
    later.send(1, ms(10));
    later.all_done_once();
}

#[test]
fn an_auto_delete_queue_keeps_one_worker() {
    let rig = Rig::new();
    let queue = rig.undeclared_queue("orders");
    let path = format!("queues/{}/orders", rig.escaped_vhost());
    rig.broker.put(&path, json!({ "durable": true, "auto_delete": true }));
    let _queuepace = rig.run(&queue, "--sla 5s");

    queue.send(1, ms(10));

    queue.all_done_once();
    throughout(LONGER_THAN_SCALE_IN, "the queue has a consumer", || queue.consumers() >= 1);
}
