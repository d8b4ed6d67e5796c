//! When scaling is the wrong answer.

use serde_json::json;

use crate::support::*;

fn stays_within(queuepace: &Daemon, most: u32, time: std::time::Duration) {
    throughout(time, "no useless worker is asked for", || queuepace.pool().desired <= Some(most));
}

#[test]
fn a_backlog_that_one_worker_has_prefetched_starts_no_other() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let queuepace = rig.run(&queue, "--sla 20s --min 1 --env PREFETCH=250");
    eventually("the worker consumes", || queue.consumers() == 1);
    queuepace.until_idle();

    queue.send(200, secs(2));

    stays_within(&queuepace, 1, secs(20));
    let pool = queuepace.until("prefetch is named", |pool| pool.warns("a prefetch of 250"));
    assert!(pool.reasons.concat().contains("lower the prefetch to 2"), "{pool:?}");
}

#[test]
fn a_poison_message_starts_no_workers_and_the_warning_ends_with_it() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let queuepace = rig.run(&queue, "--sla 3s --env POISON_MS=13 -- test-awkward");
    queue.send(3, ms(200));
    eventually("the good jobs are taken", || queue.ready() == 0);
    queuepace.until_idle();

    queue.send(1, ms(13));

    let pool = queuepace.until("the loop is named", |pool| pool.warns("redelivery loop"));
    assert!(pool.desired <= Some(2), "{pool:?}");
    stays_within(&queuepace, 2, secs(15));
    queuepace.until("it is over", |pool| pool.backlog == Some(0.0) && !pool.warns("redelivery"));
}

#[test]
fn workers_that_wait_for_a_shared_database_are_given_back() {
    let rig = Rig::new();
    let (queue, tokens) = (rig.queue("orders"), rig.queue("tokens"));
    tokens.send(4, ms(0));
    let queuepace = rig.run(&queue, "--sla 10s --max 16 --env TOKENS=tokens -- test-awkward");
    queue.send_steadily(4.0, secs(10), ms(300));

    queue.send(5000, ms(300));

    queuepace.until("the pool has grown", |pool| pool.workers.running == 16);
    queuepace.until("saturation is named", |pool| pool.warns("is saturated"));
    queuepace.until("they are given back", |pool| {
        pool.workers.running <= 6 && pool.warns("is saturated")
    });
}

#[test]
fn workers_that_finish_nothing_are_named_and_not_multiplied() {
    let rig = Rig::new();
    let (queue, tokens) = (rig.queue("orders"), rig.queue("tokens"));
    let queuepace = rig.run(&queue, "--sla 10s --max 40 --env TOKENS=tokens -- test-awkward");

    queue.send(12, ms(100));

    let pool = queuepace.until("it is named", |pool| pool.warns("have finished none"));
    queue.send(300, ms(100));
    stays_within(&queuepace, pool.desired.unwrap(), secs(10));
    tokens.send(20, ms(0));
    queuepace.until("it is over", |pool| pool.backlog == Some(0.0) && pool.warnings.is_empty());
}

#[test]
fn a_single_active_consumer_gets_one_worker() {
    let rig = Rig::new();
    let declared = json!({ "durable": true, "arguments": { "x-single-active-consumer": true } });
    rig.broker.put(&format!("queues/{}/orders", rig.escaped_vhost()), declared);
    let queue = rig.undeclared_queue("orders");
    let queuepace = rig.run(&queue, "--sla 2s");
    queuepace.until("it is named", |pool| pool.warns("single active consumer"));

    queue.send(40, ms(250));

    stays_within(&queuepace, 1, secs(8));
    queue.all_done_once();
}

#[test]
fn jobs_that_are_slower_than_the_limit_are_named_and_get_no_worker_each() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let queuepace = rig.run(&queue, "--sla 1s --max 40");
    queue.send(4, secs(3));
    queuepace.until("it is named", |pool| pool.warns("no number of workers can keep"));

    queue.send_steadily(0.3, secs(10), secs(3));
    queue.send(24, secs(3));

    stays_within(&queuepace, 20, secs(8));
    queue.all_done_once();
}

#[test]
fn a_pool_at_its_maximum_says_what_it_lacks_and_asks_producers_to_wait() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let queuepace = rig.run(&queue, "--sla 5s --max 2");
    let admission = |pool: &str| {
        let url = format!("{}/api/v1/pools/{pool}/admission", queuepace.url);
        let answer = block_on(async { http().get(url).send().await }).unwrap();
        let wait =
            answer.headers().get("retry-after").map(|wait| wait.to_str().unwrap().parse::<u32>());
        (answer.status().as_u16(), wait.map(Result::unwrap))
    };
    queuepace.until_idle();
    assert_eq!((admission("orders"), admission("other")), ((200, None), (404, None)));

    // 30 s of work for two workers.
    queue.send(120, ms(500));

    queuepace.until("it says so", |pool| {
        pool.warns("will miss p95 < 5s by")
            && pool.warns("will be gone in")
            && pool.backlog < Some(110.0)
    });
    let (status, wait) = admission("orders");
    assert!(status == 429 && (5..30).contains(&wait.unwrap()), "{status} {wait:?}");
    queue.all_done_once();
    eventually("messages are welcome again", || admission("orders") == (200, None));
}
