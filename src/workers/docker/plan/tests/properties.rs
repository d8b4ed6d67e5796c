//! The planner under random sequences of events.

use proptest::prelude::*;

use super::fake_pool::{DRAIN_TIMEOUT, FakePool, WorkerBehavior};

#[derive(Clone, Debug)]
enum PoolEvent {
    SetCount(u32),
    Deploy(WorkerBehavior),
    BlockScaleIn(bool),
    Busy(prop::sample::Index, bool),
    Crash(prop::sample::Index),
    Disconnect(prop::sample::Index),
    RestartQueuepace,
}

fn events() -> impl Strategy<Value = Vec<(PoolEvent, u64)>> {
    use WorkerBehavior::*;
    let behaviors = vec![
        Graceful,
        Crashes(0),
        Crashes(1),
        ConsumesAfter(30),
        IgnoresSignal,
        DiesOnSignal,
        DrainsLikeJvm,
        NeverConsumes,
        UnsubscribesAfterJob,
    ];
    let event = prop_oneof![
        4 => (0..=10u32).prop_map(PoolEvent::SetCount),
        1 => prop::sample::select(behaviors).prop_map(PoolEvent::Deploy),
        1 => any::<bool>().prop_map(PoolEvent::BlockScaleIn),
        3 => any::<(prop::sample::Index, bool)>().prop_map(|(which, busy)| PoolEvent::Busy(which, busy)),
        1 => any::<prop::sample::Index>().prop_map(PoolEvent::Crash),
        1 => any::<prop::sample::Index>().prop_map(PoolEvent::Disconnect),
        1 => Just(PoolEvent::RestartQueuepace),
    ];
    prop::collection::vec((event, 1..20u64), 0..30)
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::with_cases(200)
    })]

    #[test]
    fn the_invariants_always_hold_and_a_good_version_settles_at_the_desired_count(
        events in events(),
        weights in prop::sample::select(vec![vec![1], vec![1, 4, 6], vec![3]]),
        nat: bool,
        acks_early: bool,
    ) {
        let mut pool = FakePool::with(WorkerBehavior::Graceful, &weights, false);
        let mut count = 0;
        pool.nat = nat;
        pool.acks_early = acks_early;
        for (event, seconds) in events {
            let running = pool.running();
            match event {
                PoolEvent::SetCount(new) => count = new,
                PoolEvent::Deploy(behavior) => pool.deploy(behavior),
                PoolEvent::BlockScaleIn(scale_in_blocked) => pool.scale_in_blocked = scale_in_blocked,
                PoolEvent::Busy(..) | PoolEvent::Crash(_) | PoolEvent::Disconnect(_) if running.is_empty() => {}
                PoolEvent::Busy(which, busy) => pool.get(which.get(&running)).busy = busy,
                PoolEvent::Crash(which) => pool.end(which.get(&running), 1, None),
                PoolEvent::Disconnect(which) => pool.get(which.get(&running)).disconnected = true,
                PoolEvent::RestartQueuepace => pool.restart_queuepace(),
            }
            pool.run(count, seconds);
        }

        pool.deploy(WorkerBehavior::Graceful);
        pool.scale_in_blocked = false;
        for worker in &mut pool.workers {
            worker.busy = false;
        }
        pool.run(count, 12 * DRAIN_TIMEOUT);
        prop_assert_eq!(pool.run(count, 30), []);
        prop_assert_eq!(pool.consuming(), pool.weight_of(|_| true));
        let current = pool.weight_of(|p| p.container.version == pool.version.to_string() && p.counts_towards_max());
        prop_assert_eq!(current, pool.weight_of(|_| true));
        prop_assert!((count..count + weights.last().unwrap()).contains(&current), "{current}");
    }
}
