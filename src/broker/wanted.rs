//! What is to be watched on the broker.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use crate::{
    config,
    model::{TimingSource, is_pattern, matches_pattern},
};

/// The beginning of the names of our own queues.
pub(super) const OURS: &str = "queuepace.";
/// Dramatiq keeps a queue's delayed messages in one with this ending, and its dead ones in that.
pub(super) const DELAYED: &str = ".DQ";
pub(super) const DEAD: &str = ".XQ";

/// The share of its SLA's limit that a message may wait unseen in a queue that was at rest.
const UNSEEN: f64 = 1.0 / 40.0;
/// The same without an SLA, and at most.
const FOR_RULES: Duration = Duration::from_secs(1);
const LONGEST: Duration = Duration::from_secs(2);

#[derive(Clone, Default, PartialEq)]
pub struct WatchSet {
    pub(super) queues: Queues,
    /// Each source of exact times, and the queues that it is asked about.
    pub(super) taps: BTreeMap<TimingSource, Queues>,
    /// Patterns also match queues that could have no pool, such as exclusive ones.
    pub(super) any_kind: bool,
    /// How long a resting queue may go unasked, by its name or pattern.
    patience: BTreeMap<String, Duration>,
}

impl WatchSet {
    /// The queues of these pools, and those that their rules look at.
    pub fn for_pools<'a>(pools: impl IntoIterator<Item = &'a config::PoolSettings>) -> Self {
        let mut wanted = Self::default();
        for pool in pools {
            let limits = pool.policy.profiles().filter_map(|profile| Some(profile.sla?.limit()));
            let unseen =
                limits.reduce(f64::min).map(|limit| Duration::from_secs_f64(limit * UNSEEN));
            let unseen = unseen.unwrap_or(FOR_RULES);
            for queue in pool.queues.iter().cloned().chain(pool.watched_queues()) {
                let patience = wanted.patience.entry(queue.clone()).or_insert(LONGEST);
                *patience = unseen.min(*patience);
                wanted.queues.extend([queue]);
            }
            if let Some(tap) = &pool.tap {
                wanted.taps.entry(tap.clone()).or_default().extend(pool.queues.iter().cloned());
            }
        }
        wanted.taps.insert(TimingSource::Reports, wanted.queues.clone());
        wanted
    }

    /// These queues, to be looked at only.
    pub fn for_show(queues: Queues) -> Self {
        Self {
            taps: [(TimingSource::Reports, queues.clone())].into(),
            queues,
            any_kind: true,
            ..Self::default()
        }
    }

    pub(super) fn patience(&self, queue: &str) -> Duration {
        let patterns =
            self.queues.patterns.iter().filter(|pattern| matches_pattern(pattern, queue));
        let keys = patterns.map(String::as_str).chain([queue]);
        keys.filter_map(|key| self.patience.get(key).copied()).min().unwrap_or(LONGEST)
    }
}

/// Queues by name, and by patterns in which `*` stands for any text.
#[derive(Clone, Default, PartialEq)]
pub struct Queues {
    pub(super) names: BTreeSet<String>,
    pub(super) patterns: BTreeSet<String>,
}

impl Queues {
    pub fn contains(&self, queue: &str) -> bool {
        self.names.contains(queue)
            || self.patterns.iter().any(|pattern| matches_pattern(pattern, queue))
    }

    /// Whether it is one of them, or has the delayed messages of one.
    pub(super) fn concern(&self, queue: &str) -> bool {
        self.contains(queue) || queue.strip_suffix(DELAYED).is_some_and(|main| self.contains(main))
    }
}

impl Extend<String> for Queues {
    fn extend<T: IntoIterator<Item = String>>(&mut self, queues: T) {
        for queue in queues {
            if is_pattern(&queue) { &mut self.patterns } else { &mut self.names }.insert(queue);
        }
    }
}

impl FromIterator<String> for Queues {
    fn from_iter<T: IntoIterator<Item = String>>(queues: T) -> Self {
        let mut all = Self::default();
        all.extend(queues);
        all
    }
}
