//! What was learned about pools that are not configured at the moment: those of an earlier run
//! that have not been discovered yet, and those that were removed and may come back.

use std::{collections::BTreeMap, time::Duration};

use super::PoolCheckpoint;
use crate::{config::PoolSettings, model::Time};

/// What was learned longer ago may be about other workers and other traffic.
pub const MAX_CHECKPOINT_AGE: Duration = Duration::from_hours(24);

#[derive(Default)]
pub(super) struct UnclaimedCheckpoints(BTreeMap<PoolIdentity, UnclaimedCheckpoint>);

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct PoolIdentity {
    name: String,
    queues: Vec<String>,
}

struct UnclaimedCheckpoint {
    checkpoint: PoolCheckpoint,
    since: Time,
}

impl UnclaimedCheckpoints {
    pub fn new(now: Time, by_pool: BTreeMap<String, PoolCheckpoint>) -> Self {
        let mut unclaimed = Self::default();
        for (pool, checkpoint) in by_pool {
            unclaimed.insert(now, &pool, checkpoint);
        }
        unclaimed
    }

    pub fn insert(&mut self, now: Time, pool: &str, checkpoint: PoolCheckpoint) {
        let identity = PoolIdentity { name: pool.into(), queues: checkpoint.queues.clone() };
        self.0.insert(identity, UnclaimedCheckpoint { checkpoint, since: now });
    }

    pub fn take(&mut self, pool: &PoolSettings) -> Option<PoolCheckpoint> {
        let identity = PoolIdentity { name: pool.name.clone(), queues: pool.queues.clone() };
        Some(self.0.remove(&identity)?.checkpoint)
    }

    pub fn evict(&mut self, now: Time) {
        self.0.retain(|_, unclaimed| now - unclaimed.since < MAX_CHECKPOINT_AGE.as_secs_f64());
    }
}
