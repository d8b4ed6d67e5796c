//! The SLA is kept on every kind of broker. These tests assert on latency, so each runs alone.

use crate::support::scenarios::*;
use crate::support::*;

const SLA: &str = "--sla 'p95 < 20s'";

/// The burst is four times what one worker does within the SLA. Returns the pool, back at zero.
#[track_caller]
fn assert_keeps_the_sla(queue_type: &str, run: impl FnOnce(&Rig, &Queue) -> Daemon) -> Pool {
    let alone = run_alone();
    let rig = Rig::new();
    let queue = rig.queue_of_type("orders", queue_type);
    let queuepace = run(&rig, &queue);
    queuepace.until("the queue is seen", |pool| pool.ready == Some(0.0));

    trickle_with_bursts(&queue, 1, 40, secs(2));

    let p95 = percentile(&queue.all_done_once(), 95);
    assert!(p95 < 20.0, "p95 was {p95} s");
    drop(alone);
    eventually("the pool is back at zero", || rig.workers().is_empty());
    queue.all_done_once();
    queuepace.pool()
}

#[test]
fn a_quorum_queue_keeps_the_sla_from_zero_and_back() {
    assert_keeps_the_sla("quorum", |rig, queue| rig.run(queue, SLA));
}

#[test]
fn a_broker_with_only_the_management_api_keeps_the_sla_from_zero_and_back() {
    let pool = assert_keeps_the_sla("classic", |rig, queue| {
        run_through_relay(rig, queue, SLA, &["5672:5672", "15672:15672"])
    });
    assert!(pool.p95().is_some() && pool.in_flight == Some(0.0), "{pool:?}");
}

#[test]
fn a_broker_with_neither_api_keeps_the_sla_from_zero_and_back() {
    let pool = assert_keeps_the_sla("classic", |rig, queue| {
        run_through_relay(rig, queue, SLA, &["5672:5672"])
    });
    assert!(pool.warns("management") && pool.in_flight.is_none(), "{pool:?}");
}

#[test]
fn a_distant_managed_broker_keeps_the_sla_from_zero_and_back() {
    let pool = assert_keeps_the_sla("quorum", |rig, queue| {
        run_over_tls(rig, queue, SLA, distant_relay(rig, &["5671:5671", "443:15671"]))
    });
    assert_eq!(pool.in_flight, Some(0.0), "the API was not used");
}

#[test]
fn a_pool_keeps_its_sla_beside_faulty_pools() {
    let _alone = run_alone();
    let rig = Rig::new();
    let queue = rig.queue("good");
    let _queuepace = run_beside_faulty_pools(&rig, &rig.pool(&queue, "sla = '20s'", ""));

    queue.send(20, secs(2));

    let p95 = percentile(&queue.all_done_once(), 95);
    assert!(p95 < 20.0, "p95 was {p95} s");
}
