//! One pool for many queues, and queues that come and go.

use lapin::options::QueueDeclareOptions;
use lapin::types::{AMQPValue, FieldTable};
use serde_json::json;

use crate::support::scenarios::assert_a_pattern_counts;
use crate::support::*;

#[test]
fn a_pattern_counts_its_queues_as_they_come_and_go() {
    assert_a_pattern_counts(&Rig::new(), 10);
}

#[test]
fn a_pattern_s_pool_wakes_for_any_of_its_queues_and_needs_the_management_api() {
    let rig = Rig::new();
    let (_idle, queue) = (rig.queue("orders.eu"), rig.queue("orders.us"));
    let queuepace = rig.run_file(&rig.pool(&queue, "queue = 'orders.*'\nsla = '10s'\nmax = 2", ""));
    queuepace.until_idle();

    queue.send(20, ms(500));

    queue.all_done_once();
    queuepace.until("it is measured", |pool| pool.p95().is_some() && pool.backlog == Some(0.0));
    rig.scale_to_zero(&queuepace, &queue.name);
    let outcome = rig.queuepace("check", &["--management-url=off"]);
    assert!(outcome.code == Some(1) && outcome.stderr.contains("match `orders.*`"), "{outcome:?}");
}

#[test]
fn a_watched_queue_still_expires_by_its_argument_or_by_a_policy() {
    let rig = Rig::new();
    let policy = json!({ "pattern": "^by-policy$", "definition": { "expires": 20_000 } });
    rig.broker.put(&format!("policies/{}/expiry", rig.vhost), policy);
    let (by_policy, by_argument) = (rig.queue("by-policy"), rig.undeclared_queue("by-argument"));
    let mut arguments = FieldTable::default();
    arguments.insert("x-expires".into(), AMQPValue::LongInt(20_000));
    let (name, durable) = ("by-argument".into(), QueueDeclareOptions::durable());
    block_on(by_argument.channel().queue_declare(name, durable, arguments)).unwrap();
    let queues = [by_policy, by_argument];
    queues.iter().for_each(|queue| queue.send(2, ms(1)));

    let pools = queues.each_ref().map(|queue| rig.pool(queue, "sla = '1h'\nmax = 0", ""));
    let queuepace = rig.run_file(&pools.concat());

    for queue in &queues {
        queuepace.until_pool(&queue.name, "it is seen", |pool| pool.ready == Some(2.0));
    }
    for queue in &queues {
        queuepace.until_pool(&queue.name, "it expires", |pool| pool.warns("does not exist"));
    }
}
