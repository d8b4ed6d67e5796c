//! How many workers run, and which ones go.

use serde_json::json;

use crate::support::scenarios::count_workers_during;
use crate::support::*;

#[test]
fn idle_workers_go_and_the_one_in_a_long_job_is_left_alone() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let mut before = rig.run(&queue, "--sla 20m --min 3");
    eventually("three workers consume", || queue.consumers() == 3);
    queue.send(1, secs(600));
    before.until("the job is in flight", |pool| pool.in_flight == Some(1.0));
    before.stop("TERM");

    let _queuepace = rig.run(&queue, "--sla 20m --min 0");

    // The busy worker cannot exit before its job ends, so it is the one that is left.
    let [last]: [Container; 1] = wait_for("one worker is left", || rig.workers().try_into().ok());
    let log = last.logs();
    assert!(log.contains("working on") && !log.contains("stopping"), "{log}");
    assert_eq!((queue.ready(), queue.consumers()), (0, 1));
}

#[test]
fn a_pool_with_nothing_ready_and_forty_unacknowledged_is_busy() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let queuepace = rig.run(&queue, "--sla 20m --max 1 --env PREFETCH=40 --env CONCURRENCY=40");
    queue.send(40, secs(600));

    let pool = queuepace.until("all are in flight", |pool| pool.in_flight == Some(40.0));

    assert_eq!((pool.ready, pool.backlog), (Some(0.0), Some(40.0)));
    assert_eq!((pool.desired, pool.workers.draining), (Some(1), 0));
    assert_eq!(queue.consumers(), 1);
}

#[test]
fn a_consumer_that_is_not_ours_counts_and_is_never_stopped() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let other = rig.start_worker(&queue, &["--env=PREFETCH=10", "--env=CONCURRENCY=10"]);
    eventually("it consumes", || queue.consumers() == 1);
    let queuepace = rig.run(&queue, "--sla 10s");
    queuepace.until_idle();

    let counts = count_workers_during(&rig, || queue.send_steadily(6.0, secs(10), secs(1)));

    assert!(counts.iter().all(|count| *count <= 2), "{counts:?}");
    queue.all_done_once();
    rig.scale_to_zero(&queuepace, "orders");
    assert_eq!(other.inspect()["State"]["Running"], true);
}

#[test]
fn a_queue_that_the_worker_declares_gets_one_worker_and_other_pools_go_on() {
    let rig = Rig::new();
    let (later, orders) = (rig.undeclared_queue("later"), rig.queue("orders"));
    let slow_start = "mounts = './:/shared'\n\
        command = ['sh', '-c', 'until [ -e /shared/start ]; do sleep 1; done; exec worker']";
    let queuepace = rig.run_file(
        &(rig.pool(&later, "sla = '5s'", slow_start) + &rig.pool(&orders, "sla = '5s'", "")),
    );

    let pool = queuepace.until_pool("later", "a warning", |pool| pool.warns("not exist"));
    assert!(pool.warns("later"), "{pool:?}");
    orders.send(1, ms(10));
    orders.all_done_once();
    rig.write("start", "");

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
    let queuepace = rig.run(&queue, "--sla 5s");

    queue.send(1, ms(10));

    queue.all_done_once();
    let pool = queuepace.until("the worker is kept", |pool| pool.has_reason("is auto-delete"));
    assert_eq!((pool.desired, queue.consumers()), (Some(1), 1));
}
