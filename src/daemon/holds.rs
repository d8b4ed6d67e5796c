//! The pauses and overrides in force, and what they make of a decision.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::{
    model::Override,
    model::{Decision, Fleet, Now, Reason, Time},
};

/// The operator's last word on each pool. Of two instances' entries the later one counts.
pub(super) type Book = BTreeMap<String, Entry>;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Entry {
    /// `None` once it has ended, so that an instance that was away does not bring it back.
    hold: Option<Override>,
    /// Milliseconds since 1970, but always after the entry that it replaced.
    at: i64,
}

#[derive(Default)]
pub(super) struct Holds {
    pub book: watch::Sender<Book>,
    /// On the monotonic clock, so that a jump of the other does not move them.
    ends: BTreeMap<String, Time>,
}

impl Holds {
    pub fn set(&mut self, now: Now, pool: &str, hold: Option<Override>) {
        let last = self.book.borrow().get(pool).map_or(0, |entry| entry.at);
        let at = now.wall.timestamp_millis().max(last.saturating_add(1));
        self.merge(now, [(pool.into(), Entry { hold, at })].into());
    }

    /// Takes in the entries that are later than ours, and returns the holds that this changes.
    pub fn merge(&mut self, now: Now, theirs: Book) -> Vec<(String, Option<Override>)> {
        let mut changes = Vec::new();
        for (pool, entry @ Entry { hold, at }) in theirs {
            if self.book.borrow().get(&pool).is_some_and(|ours| ours.at >= at) {
                continue;
            }
            changes.extend((hold != self.of(&pool)).then(|| (pool.clone(), hold)));
            match hold.and_then(|hold| hold.until) {
                Some(end) => {
                    self.ends.insert(pool.clone(), now.time + (end - now.wall).as_seconds_f64())
                }
                None => self.ends.remove(&pool),
            };
            self.book.send_modify(|book| _ = book.insert(pool, entry));
        }
        changes
    }

    pub fn of(&self, pool: &str) -> Option<Override> {
        self.book.borrow().get(pool)?.hold
    }

    /// Ends those whose time is up, and returns their pools.
    pub fn expire(&mut self, now: Time) -> Vec<String> {
        let over = Vec::from_iter(self.ends.extract_if(.., |_, end| *end <= now).map(|it| it.0));
        for pool in &over {
            // Its date stays: each instance ends it by its own clock.
            self.book
                .send_modify(|book| _ = book.entry(pool.clone()).and_modify(|it| it.hold = None));
        }
        over
    }
}

/// Leaves the count as it is, for a reason that tells what the policy asks for.
pub(super) fn stand_still(decision: &mut Decision, fleet: Fleet, reason: fn(u32) -> Reason) {
    decision.reasons = vec![reason(decision.desired)];
    (decision.desired, decision.min) = (fleet.size(), fleet.size());
}

pub(super) fn stands_still(decision: &Decision) -> bool {
    matches!(decision.reasons[..], [Reason::Paused { .. } | Reason::Standby { .. }, ..])
}

/// Puts the operator's wish in place of the policy's. A shared limit is applied after this.
pub(super) fn impose(hold: Override, decision: &mut Decision, fleet: Fleet, auto_delete: bool) {
    let wanted = decision.desired;
    let Some(count) = hold.workers else {
        return stand_still(decision, fleet, |wanted| Reason::Paused { wanted });
    };
    if decision.reasons.contains(&Reason::Stopped) {
        return;
    }
    decision.reasons = vec![Reason::Override { count, wanted }];
    if hold.above_max {
        (decision.min, decision.max) = (count, decision.max.max(count));
    } else if count > decision.max {
        decision.reasons.push(Reason::Max { max: decision.max, wanted: count });
    }
    decision.desired = count.min(decision.max);
    if auto_delete && decision.desired == 0 {
        decision.reasons.push(Reason::AutoDelete);
        decision.desired = 1;
    }
    decision.min = decision.min.min(decision.desired).max(auto_delete.into());
}

#[cfg(test)]
mod tests {
    use chrono::{DateTime, TimeDelta};

    use super::*;

    #[test]
    fn the_later_word_counts_whatever_the_clocks_say_and_an_end_is_not_undone() {
        let at =
            |hours| Now { time: Time::START, wall: DateTime::UNIX_EPOCH + TimeDelta::hours(hours) };
        let pause = Some(Override { workers: None, until: None, above_max: false });
        let (mut ahead, mut behind) = (Holds::default(), Holds::default());
        ahead.set(at(9), "orders", pause);
        let paused = ahead.book.borrow().clone();
        assert_eq!(behind.merge(at(8), paused.clone()), [("orders".into(), pause)]);

        behind.set(at(8), "orders", None);

        assert_eq!(ahead.merge(at(9), behind.book.borrow().clone()), [("orders".into(), None)]);
        assert_eq!(behind.merge(at(8), paused), []);
    }

    #[test]
    fn an_override_passes_max_only_when_told_to_and_never_deletes_a_queue() {
        for (workers, above_max, auto_delete, desired, max) in [
            (None, false, false, 3, 10),
            (Some(0), false, false, 0, 10),
            (Some(0), false, true, 1, 10),
            (Some(15), false, false, 10, 10),
            (Some(15), true, false, 15, 15),
        ] {
            let mut decision = Decision { desired: 7, min: 2, max: 10, ..Decision::default() };
            let (hold, fleet) = (
                Override { workers, until: None, above_max },
                Fleet { running: 3, ..Fleet::default() },
            );
            impose(hold, &mut decision, fleet, auto_delete);
            assert_eq!((decision.desired, decision.max), (desired, max), "{hold:?}");
            assert!(decision.min <= decision.desired, "{hold:?}");
        }
    }
}
