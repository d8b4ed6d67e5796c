use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

/// Priority, minimum, wanted, running and draining.
type Pool = (i32, u32, u32, u32, u32);

fn shares(limit: u32, pools: &[Pool]) -> Vec<u32> {
    let wish = |&(_, min, desired, ..): &Pool| Decision { min, desired, ..Decision::default() };
    let mut decisions = pools.iter().map(wish).collect_vec();
    let claims = pools.iter().zip(&mut decisions).map(|(pool, decision)| {
        let &(priority, _, _, running, draining) = pool;
        let fleet = Fleet { running, draining, ..Fleet::default() };
        Claim { priority, decision, fleet, ordered: running, blind: false }
    });
    share(limit, 0, &mut claims.collect_vec());
    decisions.iter().map(|decision| decision.desired).collect()
}

#[test]
fn ten_workers_go_to_minimums_then_by_priority_then_evenly() {
    for (what, pools, expected) in [
        ("enough for all", [(0, 0, 4, 0, 0), (0, 0, 6, 0, 0)], [4, 6]),
        ("priority first", [(0, 0, 9, 0, 0), (1, 0, 8, 0, 0)], [2, 8]),
        ("but after minimums", [(0, 3, 9, 0, 0), (1, 0, 20, 0, 0)], [3, 7]),
        ("which hold even above the limit", [(0, 6, 9, 0, 0), (1, 6, 9, 0, 0)], [6, 6]),
        ("evenly", [(0, 0, 90, 0, 0), (0, 2, 7, 0, 0)], [5, 5]),
        ("a modest pool gets all it wants", [(0, 0, 90, 0, 0), (0, 0, 2, 0, 0)], [8, 2]),
        ("the basic pool is told to drain", [(0, 1, 10, 10, 0), (1, 0, 6, 0, 0)], [4, 0]),
        ("its draining workers keep their room", [(0, 1, 10, 4, 6), (1, 0, 6, 0, 0)], [4, 0]),
        ("and hand it on as they exit", [(0, 1, 10, 4, 2), (1, 0, 6, 0, 0)], [4, 4]),
    ] {
        assert_eq!(shares(10, &pools), expected, "{what}");
    }
}

#[test]
fn an_odd_worker_stays_where_it_is() {
    assert_eq!(shares(5, &[(0, 0, 9, 2, 0), (0, 0, 9, 3, 0)]), [2, 3]);
    assert_eq!(shares(5, &[(0, 0, 9, 3, 0), (0, 0, 9, 2, 0)]), [3, 2]);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn nothing_is_started_beyond_the_limit_and_no_room_is_wasted(
        limit in 0..60u32,
        pools in prop::collection::vec((0..3, Just(0), 0..20u32, 0..10u32, 0..4u32), 1..6),
    ) {
        let counts = shares(limit, &pools);
        let up: u32 = pools.iter().map(|pool| pool.3 + pool.4).sum();
        let started = pools.iter().zip(&counts).map(|(pool, count)| count.saturating_sub(pool.3));
        prop_assert!(started.sum::<u32>() <= limit.saturating_sub(up));

        let follow = |pools: &[Pool], counts: Vec<u32>| {
            pools.iter().zip(counts).map(|(p, count)| (p.0, p.1, p.2, count, 0)).collect_vec()
        };
        let settled = shares(limit, &follow(&pools, counts));
        prop_assert_eq!(settled.iter().sum::<u32>(), limit.min(pools.iter().map(|p| p.2).sum()));
        prop_assert_eq!(&shares(limit, &follow(&pools, settled.clone())), &settled);
    }
}
