//! Tests that assert on latency. Each runs alone, before the other tests.

use crate::support::scenarios::{count_workers_during, trickle_with_bursts, wake_up};
use crate::support::*;

#[test]
fn a_burst_that_needs_ten_workers_keeps_the_sla_from_zero_and_back() {
    let alone = run_alone();
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let queuepace = rig.run(&queue, "--sla 'p95 < 30s' --max 25");
    queuepace.until_idle();
    assert_eq!(rig.workers(), []);

    // The burst is 320 s of work, to be done in 30 s.
    let counts = count_workers_during(&rig, || trickle_with_bursts(&queue, 1, 160, secs(2)));

    let p95 = percentile(&queue.all_done_once(), 95);
    assert!(p95 < 30.0, "p95 was {p95} s with {counts:?} workers");
    assert!((10..=25).contains(counts.iter().max().unwrap()), "{counts:?}");
    // The rest only waits for the idle timer, which needs no quiet machine.
    drop(alone);
    eventually("the pool is back at zero", || rig.workers().is_empty());
    queue.all_done_once();
}

#[test]
fn a_pool_at_zero_asks_for_a_container_within_a_second_of_a_message() {
    let _alone = run_alone();
    // How long the engine then takes to start it depends on the machine: see the benchmark.
    let mut tries = Vec::new();
    let in_time = |tries: &[f64]| tries.iter().filter(|seconds| **seconds < 1.0).count();
    // Two of three tries must be in time, so the third is needed only if one was late.
    while tries.len() < 3 && in_time(&tries) < 2 {
        tries.push(wake_up().created);
    }
    assert_eq!(in_time(&tries), 2, "{tries:?}");
}
