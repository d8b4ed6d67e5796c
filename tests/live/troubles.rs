//! When scaling is the wrong answer.

use serde_json::json;

use crate::support::*;

#[test]
fn the_prefetch_of_a_worker_that_holds_the_whole_backlog_is_named() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let queuepace = rig.run(&queue, "--sla 20s --min 1 --max 1 --env PREFETCH=250");
    eventually("the worker consumes", || queue.consumers() == 1);
    queuepace.until_idle();

    queue.send(200, secs(2));

    queuepace.until("the prefetch is named", |pool| {
        pool.warns("a prefetch of 250") && pool.has_reason("lower the prefetch to")
    });
}

#[test]
fn a_poison_message_starts_no_workers_and_the_warning_ends_with_it() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let poison = rig.write("poison", "");
    let mount = format!("--mount={}:/shared", rig.folder().display());
    let queuepace =
        rig.run(&queue, &format!("--sla 3s {mount} --env POISON_MS=13 -- test-awkward"));
    queue.send(3, ms(200));
    eventually("the good jobs are taken", || queue.ready() == 0);
    queuepace.until_idle();

    queue.send(1, ms(13));

    let pool = queuepace.until("the loop is named", |pool| pool.warns("redelivery loop"));
    assert!(pool.desires_at_most(2), "{pool:?}");
    std::fs::remove_file(poison).unwrap();
    queuepace.until("it is over", |pool| pool.backlog == Some(0.0) && !pool.warns("redelivery"));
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

    throughout(secs(8), "no second worker is asked for", || queuepace.pool().desires_at_most(1));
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
            && pool.backlog.is_some_and(|backlog| backlog < 110.0)
    });
    let (status, wait) = admission("orders");
    assert!(status == 429 && (5..30).contains(&wait.unwrap()), "{status} {wait:?}");
    assert_eq!(rig.containers().len(), 2);
    queue.all_done_once();
    eventually("messages are welcome again", || admission("orders") == (200, None));
}
