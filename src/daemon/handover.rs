//! Decides when a leader that cannot act gives way to a standby that can.
//!
//! The standby must be at least as able for every pool, and more able for one. That order has no
//! cycles, so the lead does not pass back and forth between instances that each have a fault.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

/// How long a standby must be the better instance without interruption. When a fault that both
/// share begins or ends, one of them notices it some seconds before the other.
const HANDOVER_DELAY: Duration = Duration::from_secs(10);

/// How well an instance can act on a pool, from worst to best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Ability {
    /// It cannot list the workers, or the pool's task is stuck.
    Unable,
    /// It has lost the pool's broker, or the engine rejects its starts.
    Limited,
    Full,
}

/// An instance's ability for each of its pools, by name.
pub(super) type Abilities = BTreeMap<String, Ability>;

#[derive(Default)]
pub(super) struct Handover {
    /// By the id of the standby.
    better_since: BTreeMap<u64, Instant>,
}

impl Handover {
    /// Takes the ids of the standbys that are better than this leader now. Returns whether to step
    /// down.
    pub fn is_due(&mut self, better_standbys: &[u64]) -> bool {
        self.better_since.retain(|id, _| better_standbys.contains(id));
        for &id in better_standbys {
            self.better_since.entry(id).or_insert_with(Instant::now);
        }
        let is_due = self.better_since.values().any(|since| since.elapsed() >= HANDOVER_DELAY);
        if is_due {
            self.better_since.clear();
        }
        is_due
    }
}

/// Whether the instance with `theirs` would be the better leader.
///
/// A pool that only they have counts only if `our_discovery_fails`. Otherwise the settings differ,
/// which is for the operator to fix.
pub(super) fn is_better(theirs: &Abilities, ours: &Abilities, our_discovery_fails: bool) -> bool {
    let is_never_worse = ours.iter().all(|(pool, &our_ability)| {
        theirs.get(pool).copied().unwrap_or(Ability::Unable) >= our_ability
    });
    let is_better_once = theirs.iter().any(|(pool, &their_ability)| match ours.get(pool) {
        Some(&our_ability) => their_ability > our_ability,
        None => our_discovery_fails && their_ability > Ability::Unable,
    });
    is_never_worse && is_better_once
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;
    use tokio::time::sleep;

    use super::*;

    /// One character for each pool: `0`, `1` or `2` for its ability, or `-` if it is missing.
    fn abilities(text: &str) -> Abilities {
        let levels = [Ability::Unable, Ability::Limited, Ability::Full];
        let pools = text.chars().enumerate();
        let ability = |(pool, level): (usize, char)| {
            Some((pool.to_string(), levels[level.to_digit(10)? as usize]))
        };
        pools.filter_map(ability).collect()
    }

    #[test]
    fn a_standby_is_better_if_some_pool_gains_and_none_loses() {
        for (theirs, ours, our_discovery_fails, expected) in [
            ("22", "00", false, true),
            ("22", "21", false, true),
            ("1-", "00", false, true),
            ("00", "00", false, false),
            ("22", "22", false, false),
            ("20", "02", false, false),
            ("2-", "02", false, false),
            ("22", "2-", false, false),
            ("22", "--", true, true),
            ("00", "--", true, false),
        ] {
            let actual = is_better(&abilities(theirs), &abilities(ours), our_discovery_fails);
            assert_eq!(actual, expected, "{theirs} against {ours}");
        }
    }

    #[test]
    fn two_instances_are_never_both_better_than_each_other() {
        let levels = ['-', '0', '1', '2'];
        let all = levels.iter().cartesian_product(levels).map(|(a, b)| format!("{a}{b}"));
        for [a, b] in all.map(|text| abilities(&text)).collect_vec().iter().array_combinations() {
            assert!(!(is_better(a, b, true) && is_better(b, a, true)), "{a:?} {b:?}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn the_same_standby_must_be_better_for_the_whole_delay() {
        let mut handover = Handover::default();
        let mut outcomes = Vec::new();
        for better in [&[1][..], &[1], &[], &[1], &[2], &[1, 2], &[2], &[2]] {
            outcomes.push(handover.is_due(better));
            sleep(HANDOVER_DELAY / 2).await;
        }
        assert_eq!(outcomes, [false, false, false, false, false, false, true, false]);
    }
}
