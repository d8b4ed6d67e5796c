//! The pauses and overrides in force, and what they make of a decision.

use std::collections::BTreeMap;

use crate::{
    model::{Decision, Fleet, Now, Reason, Time},
    report::Hold,
};

/// By pool. Each has its end on the monotonic clock too, so a jump of the other does not move it.
#[derive(Default)]
pub(super) struct Holds(BTreeMap<String, (Hold, Option<Time>)>);

impl Holds {
    pub fn set(&mut self, now: Now, pool: &str, hold: Option<Hold>) {
        let Some(hold) = hold else {
            self.0.remove(pool);
            return;
        };
        let end = hold.until.map(|until| now.time + (until - now.wall).as_seconds_f64());
        self.0.insert(pool.into(), (hold, end));
    }

    pub fn of(&self, pool: &str) -> Option<Hold> {
        self.0.get(pool).map(|(hold, _)| *hold)
    }

    pub fn all(&self) -> BTreeMap<String, Hold> {
        self.0.iter().map(|(pool, (hold, _))| (pool.clone(), *hold)).collect()
    }

    /// Ends those whose time is up, and returns their pools.
    pub fn expire(&mut self, now: Time) -> Vec<String> {
        let over = self.0.extract_if(.., |_, (_, end)| end.is_some_and(|end| end <= now));
        over.map(|(pool, _)| pool).collect()
    }
}

/// Puts the operator's wish in place of the policy's. A shared limit is applied after this.
pub(super) fn impose(hold: Hold, decision: &mut Decision, fleet: Fleet, auto_delete: bool) {
    let wanted = decision.desired;
    let Some(count) = hold.workers else {
        (decision.desired, decision.min) = (fleet.size(), fleet.size());
        return decision.reasons = vec![Reason::Paused { wanted }];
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
    use super::*;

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
                Hold { workers, until: None, above_max },
                Fleet { running: 3, ..Fleet::default() },
            );
            impose(hold, &mut decision, fleet, auto_delete);
            assert_eq!((decision.desired, decision.max), (desired, max), "{hold:?}");
            assert!(decision.min <= decision.desired, "{hold:?}");
        }
    }
}
