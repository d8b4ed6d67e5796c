//! Divides `limits.max_workers` among the pools.

use std::cmp::Reverse;

use crate::model::Fleet;

pub(super) struct SharedLimit {
    pub max_workers: u32,
    /// The workers of pools that cannot decide yet, or are being removed.
    pub reserved: u32,
    /// The last claims of the pools that are not decided in this tick.
    pub last_claims: Vec<Claim>,
}

/// What one pool asks of the shared limit.
#[derive(Clone, Copy, Debug)]
pub(super) struct Claim {
    /// The pool's position in name order, which breaks ties.
    pub pool_index: usize,
    pub priority: i32,
    /// The pool gets this many workers even if that exceeds the limit.
    pub guaranteed: u32,
    pub requested: u32,
    pub fleet: Fleet,
    /// The count that the engine was last asked for. It may not show all of those workers yet.
    pub last_count_for_engine: u32,
    /// None of the pool's workers can be stopped while its metrics are stale.
    pub metrics_stale: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Allocation {
    /// The pool's part of the limit.
    pub share: u32,
    /// How much of that it can have now, while workers that must go are still running.
    pub available_now: u32,
}

impl Claim {
    /// The workers that exist or have been requested, and are not draining.
    fn active(&self) -> u32 {
        self.fleet.size().max(self.last_count_for_engine)
    }

    /// Like [`active`](Self::active), but without requested workers that may replace draining ones.
    fn active_without_replacements(&self) -> u32 {
        self.fleet.size().max(self.last_count_for_engine.saturating_sub(self.fleet.draining))
    }

    /// The lowest share that the pool can be given.
    fn lowest_share(&self) -> u32 {
        let unstoppable = if self.metrics_stale { self.active().min(self.requested) } else { 0 };
        self.guaranteed.max(unstoppable)
    }
}

impl SharedLimit {
    /// Returns an allocation for each of `claims`.
    ///
    /// Every pool gets its guaranteed count. The rest goes to the higher priority first, and in
    /// equal parts within a priority. A draining worker's place is passed on only when it exits.
    pub fn allocate(self, mut claims: Vec<Claim>) -> Vec<Allocation> {
        let wanted = claims.len();
        claims.extend(self.last_claims);

        let requested: Vec<_> = claims.iter().map(|claim| claim.requested).collect();
        let mut shares: Vec<_> = claims.iter().map(Claim::lowest_share).collect();
        let unassigned = self.max_workers.saturating_sub(shares.iter().sum());
        distribute(unassigned, &claims, &mut shares, &requested);

        // The workers that a pool was granted may have begun to drain since. They are not replaced
        // if that would exceed the limit.
        let committed = claims.iter().map(|claim| claim.active() + claim.fleet.draining);
        let is_overcommitted =
            committed.fold(self.reserved, u32::saturating_add) > self.max_workers;

        // A pool keeps what it has of its share, and grows only into room that is free now.
        let mut available_now = Vec::with_capacity(claims.len());
        let mut occupied = self.reserved;
        for (claim, &share) in claims.iter().zip(&shares) {
            let existing =
                if is_overcommitted { claim.active_without_replacements() } else { claim.active() };
            let kept = existing.min(share).max(claim.guaranteed);
            occupied = occupied.saturating_add(claim.active().max(kept) + claim.fleet.draining);
            available_now.push(kept);
        }
        distribute(self.max_workers.saturating_sub(occupied), &claims, &mut available_now, &shares);

        let allocations = shares.into_iter().zip(available_now);
        allocations
            .map(|(share, available_now)| Allocation { share, available_now })
            .take(wanted)
            .collect()
    }
}

/// Raises `counts` towards `targets`, by `free` workers in all.
fn distribute(mut free: u32, claims: &[Claim], counts: &mut [u32], targets: &[u32]) {
    let mut short: Vec<_> = (0..claims.len()).filter(|&i| counts[i] < targets[i]).collect();
    // A worker that cannot be divided stays with the pool that has it, so that it does not move
    // back and forth between pools.
    short.sort_by_key(|&i| {
        let claim = &claims[i];
        (Reverse(claim.priority), Reverse(claim.last_count_for_engine), claim.pool_index)
    });
    for tier in short.chunk_by(|&a, &b| claims[a].priority == claims[b].priority) {
        let cost_of = |level: u32| -> u64 {
            let added = tier.iter().map(|&i| level.clamp(counts[i], targets[i]) - counts[i]);
            added.map(u64::from).sum()
        };
        let highest_target = tier.iter().map(|&i| targets[i]).max().unwrap_or(0);
        let level = highest_level(highest_target, |level| cost_of(level) <= u64::from(free));
        free -= cost_of(level) as u32;
        for &i in tier {
            counts[i] = level.clamp(counts[i], targets[i]);
            if free > 0 && counts[i] == level && level < targets[i] {
                counts[i] += 1;
                free -= 1;
            }
        }
    }
}

/// The highest level up to `max` that `fits`, by binary search. Level 0 always fits.
fn highest_level(max: u32, fits: impl Fn(u32) -> bool) -> u32 {
    let mut low = 0;
    let mut high = max;
    while low < high {
        let middle = high - (high - low) / 2;
        if fits(middle) {
            low = middle;
        } else {
            high = middle - 1;
        }
    }
    low
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn claim(priority: i32, guaranteed: u32, requested: u32, running: u32, draining: u32) -> Claim {
        Claim {
            pool_index: 0,
            priority,
            guaranteed,
            requested,
            fleet: Fleet { running, draining, ..Fleet::default() },
            last_count_for_engine: running,
            metrics_stale: false,
        }
    }

    fn counts(max_workers: u32, claims: &[Claim]) -> Vec<u32> {
        let limit = SharedLimit { max_workers, reserved: 0, last_claims: Vec::new() };
        limit.allocate(claims.to_vec()).iter().map(|allocation| allocation.available_now).collect()
    }

    #[test]
    fn ten_workers_go_to_minimums_then_by_priority_then_evenly() {
        for (case, first, second, expected) in [
            ("enough for all", claim(0, 0, 4, 0, 0), claim(0, 0, 6, 0, 0), [4, 6]),
            ("priority first", claim(0, 0, 9, 0, 0), claim(1, 0, 8, 0, 0), [2, 8]),
            ("but after minimums", claim(0, 3, 9, 0, 0), claim(1, 0, 20, 0, 0), [3, 7]),
            ("which hold above the limit", claim(0, 6, 9, 0, 0), claim(1, 6, 9, 0, 0), [6, 6]),
            ("evenly", claim(0, 0, 90, 0, 0), claim(0, 2, 7, 0, 0), [5, 5]),
            ("a small request is met", claim(0, 0, 90, 0, 0), claim(0, 0, 2, 0, 0), [8, 2]),
            ("the lower priority drains", claim(0, 1, 10, 10, 0), claim(1, 0, 6, 0, 0), [4, 0]),
            ("draining workers take room", claim(0, 1, 10, 4, 6), claim(1, 0, 6, 0, 0), [4, 0]),
            ("until they exit", claim(0, 1, 10, 4, 2), claim(1, 0, 6, 0, 0), [4, 4]),
        ] {
            assert_eq!(counts(10, &[first, second]), expected, "{case}");
        }
    }

    #[test]
    fn a_granted_worker_that_has_begun_to_drain_is_replaced_only_if_there_is_room() {
        let two_of_three_drain = Claim { last_count_for_engine: 3, ..claim(0, 0, 3, 1, 2) };
        let other = claim(0, 0, 5, 5, 0);
        assert_eq!(counts(8, &[two_of_three_drain, other]), [1, 5]);
        assert_eq!(counts(10, &[two_of_three_drain, other]), [3, 5]);
    }

    #[test]
    fn a_pool_keeps_its_pending_workers_while_another_pool_drains() {
        let four_are_pending = Claim { last_count_for_engine: 10, ..claim(0, 0, 10, 6, 0) };
        assert_eq!(counts(12, &[four_are_pending, claim(0, 0, 2, 2, 1)]), [10, 2]);
    }

    #[test]
    fn an_odd_worker_stays_where_it_is() {
        assert_eq!(counts(5, &[claim(0, 0, 9, 2, 0), claim(0, 0, 9, 3, 0)]), [2, 3]);
        assert_eq!(counts(5, &[claim(0, 0, 9, 3, 0), claim(0, 0, 9, 2, 0)]), [3, 2]);
    }

    fn any_claim() -> impl Strategy<Value = Claim> {
        (0..3, 0..20u32, 0..10u32, 0..4u32).prop_map(|(priority, requested, running, draining)| {
            claim(priority, 0, requested, running, draining)
        })
    }

    /// The same claims once each pool has `counts` workers and none is draining.
    fn settled(claims: &[Claim], counts: &[u32]) -> Vec<Claim> {
        let settle = |(old, &count): (&Claim, _)| claim(old.priority, 0, old.requested, count, 0);
        claims.iter().zip(counts).map(settle).collect()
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
            claims in prop::collection::vec(any_claim(), 1..6),
        ) {
            let first = counts(limit, &claims);
            let existing: u32 = claims.iter().map(|it| it.fleet.running + it.fleet.draining).sum();
            let started = claims.iter().zip(&first).map(|(it, n)| n.saturating_sub(it.fleet.running));
            prop_assert!(started.sum::<u32>() <= limit.saturating_sub(existing));

            let second = counts(limit, &settled(&claims, &first));
            let requested = claims.iter().map(|claim| claim.requested).sum();
            prop_assert_eq!(second.iter().sum::<u32>(), limit.min(requested));
            prop_assert_eq!(&counts(limit, &settled(&claims, &second)), &second);
        }
    }
}
