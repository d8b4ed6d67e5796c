//! The pauses and overrides in force, which the instances of a project replicate to each other.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::model::{Now, Override, Seconds, Time};

/// How long an entry outlasts its pool. A service that is removed and created again is still paused.
const ABANDONED_AFTER: Seconds = 7.0 * 86_400.0;

/// The latest operator action on each pool, by the pool's name.
///
/// It is stored in the state file and sent between instances, so its serialized form must not
/// change. When two tables are merged, the entry that was written last wins.
pub type OverrideTable = BTreeMap<String, OverrideEntry>;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct OverrideEntry {
    /// `None` once the override has ended. The entry stays, so that an instance that was away
    /// cannot bring the override back.
    #[serde(rename = "hold")]
    pub value: Option<Override>,
    /// Milliseconds since 1970, but always later than the entry that this one replaced.
    #[serde(rename = "at")]
    pub written_at: i64,
}

#[derive(Default)]
pub(super) struct Overrides {
    table: OverrideTable,
    /// When each override with an end expires. This is monotonic time, so that a jump of the wall
    /// clock does not move it.
    expiries: BTreeMap<String, Time>,
    /// Since when each entry has been unchanged and without a pool.
    without_pool_since: BTreeMap<String, Time>,
}

impl Overrides {
    pub fn table(&self) -> &OverrideTable {
        &self.table
    }

    pub fn get(&self, pool: &str) -> Option<Override> {
        self.table.get(pool)?.value
    }

    /// `None` ends the pool's override.
    pub fn set(&mut self, now: Now, pool: &str, value: Option<Override>) {
        let previous = self.table.get(pool).map_or(0, |entry| entry.written_at);
        let written_at = now.wall.timestamp_millis().max(previous.saturating_add(1));
        self.insert(now, pool.into(), OverrideEntry { value, written_at });
    }

    /// Takes over the entries that are later than ours. Returns the pools whose override changed.
    pub fn merge(&mut self, now: Now, other: OverrideTable) -> Vec<String> {
        let mut changed = Vec::new();
        for (pool, entry) in other {
            if self.table.get(&pool).is_some_and(|ours| ours.written_at >= entry.written_at) {
                continue;
            }
            if entry.value != self.get(&pool) {
                changed.push(pool.clone());
            }
            self.insert(now, pool, entry);
        }
        changed
    }

    /// Ends the overrides whose time is up, and returns their pools.
    pub fn expire(&mut self, now: Time) -> Vec<String> {
        let expired = self.expiries.extract_if(.., |_, expiry| *expiry <= now);
        let pools: Vec<_> = expired.map(|(pool, _)| pool).collect();
        for pool in &pools {
            // `written_at` stays as it is, because each instance ends it by its own clock.
            if let Some(entry) = self.table.get_mut(pool) {
                entry.value = None;
            }
        }
        pools
    }

    /// The entries whose pools have been gone for a long time.
    pub fn abandoned(&mut self, now: Time, has_pool: impl Fn(&str) -> bool) -> Vec<String> {
        self.without_pool_since.retain(|pool, _| !has_pool(pool));
        let mut abandoned = Vec::new();
        for pool in self.table.keys().filter(|pool| !has_pool(pool)) {
            if now - *self.without_pool_since.entry(pool.clone()).or_insert(now) >= ABANDONED_AFTER
            {
                abandoned.push(pool.clone());
            }
        }
        abandoned
    }

    pub fn remove(&mut self, pool: &str) {
        self.table.remove(pool);
        self.expiries.remove(pool);
        self.without_pool_since.remove(pool);
    }

    fn insert(&mut self, now: Now, pool: String, entry: OverrideEntry) {
        self.without_pool_since.remove(&pool);
        if let Some(until) = entry.value.and_then(|value| value.until) {
            self.expiries.insert(pool.clone(), now.time + (until - now.wall).as_seconds_f64());
        } else {
            self.expiries.remove(&pool);
        }
        self.table.insert(pool, entry);
    }
}

#[cfg(test)]
mod tests {
    use chrono::{DateTime, TimeDelta};

    use super::*;

    #[test]
    fn the_later_action_wins_whatever_the_clocks_say_and_a_resume_is_not_undone() {
        let at =
            |hours| Now { time: Time::START, wall: DateTime::UNIX_EPOCH + TimeDelta::hours(hours) };
        let pause = Some(Override { workers: None, until: None, above_max: false });
        let mut clock_ahead = Overrides::default();
        let mut clock_behind = Overrides::default();
        clock_ahead.set(at(9), "orders", pause);
        let paused = clock_ahead.table().clone();
        assert_eq!(clock_behind.merge(at(8), paused.clone()), ["orders"]);
        assert_eq!(clock_behind.get("orders"), pause);

        clock_behind.set(at(8), "orders", None);

        assert_eq!(clock_ahead.merge(at(9), clock_behind.table().clone()), ["orders"]);
        assert_eq!(clock_ahead.get("orders"), None);
        assert!(clock_behind.merge(at(8), paused).is_empty());
    }
}
