//! Turns trouble that comes and goes into alerts that begin once and end once.

use std::collections::BTreeMap;

use crate::{
    model::{Alert, Event, EventKind},
    model::{Seconds, Time},
};

/// An alert ends when its trouble has been gone this many times as long as it took to begin.
const SLOWER_TO_END: f64 = 2.0;

/// A pool, or the whole project, and one of its alerts.
pub(super) type Key = (Option<String>, Alert);

pub(super) enum Sign {
    Fine,
    /// It cannot be told now, so the alert stays as it is.
    Unknown,
    /// With a sentence on it.
    Trouble(String),
}

/// Has only those that are on or about to be.
pub(super) struct Alarms(BTreeMap<Key, Latch>);

#[derive(Default)]
struct Latch {
    on: bool,
    /// Since when the signs have said otherwise.
    doubted: Option<Time>,
}

impl Alarms {
    pub fn new(on: Vec<Key>) -> Self {
        Self(on.into_iter().map(|key| (key, Latch { on: true, doubted: None })).collect())
    }

    pub fn on(&self) -> impl Iterator<Item = &Key> {
        self.0.iter().filter(|(_, latch)| latch.on).map(|(key, _)| key)
    }

    /// Those that are on for this pool, and those of the whole project if they `concern` it.
    pub fn of(&self, pool: &str, concern: bool) -> Vec<Alert> {
        let is_on = |key: Key| self.0.get(&key).is_some_and(|latch| latch.on);
        let either =
            |alert: &Alert| is_on((Some(pool.into()), *alert)) || concern && is_on((None, *alert));
        Alert::ALL.into_iter().filter(either).collect()
    }

    /// Whatever has no sign is fine. Returns the alerts that begin or end.
    pub fn update(
        &mut self,
        now: Time,
        after: Seconds,
        mut signs: BTreeMap<Key, Sign>,
    ) -> Vec<Event> {
        for (key, _) in signs.iter().filter(|(_, sign)| matches!(sign, Sign::Trouble(_))) {
            self.0.entry(key.clone()).or_default();
        }
        let mut events = Vec::new();
        self.0.retain(|key @ (pool, alert), latch| {
            let (kind, text, wait) = match (signs.remove(key).unwrap_or(Sign::Fine), latch.on) {
                (Sign::Trouble(cause), false) => {
                    (EventKind::Alert, format!("{alert}: {cause}"), after)
                }
                (Sign::Fine, true) => {
                    (EventKind::AlertOver, alert.when_over().into(), SLOWER_TO_END * after)
                }
                _ => {
                    latch.doubted = None;
                    return latch.on;
                }
            };
            if now - *latch.doubted.get_or_insert(now) < wait {
                return true;
            }
            *latch = Latch { on: !latch.on, doubted: None };
            events.push(Event { alert: Some(*alert), ..Event::new(kind, pool.as_deref(), text) });
            latch.on
        });
        events
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each letter is ten seconds: `t` of trouble, `?` unknown, `.` fine.
    fn changes(signs: &str) -> Vec<(usize, EventKind)> {
        let mut alarms = Alarms::new(Vec::new());
        let each = signs.chars().enumerate().flat_map(|(index, letter)| {
            let sign = match letter {
                't' => Sign::Trouble("late".into()),
                '?' => Sign::Unknown,
                _ => Sign::Fine,
            };
            let now = Time::START + 10.0 * index as f64;
            let events = alarms.update(now, 30.0, [((None, Alert::SlaMissed), sign)].into());
            events.into_iter().map(move |event| (index, event.kind))
        });
        each.collect()
    }

    #[test]
    fn short_trouble_raises_no_alert() {
        assert_eq!(changes("ttt.ttt.ttt?ttt"), []);
    }

    #[test]
    fn trouble_that_comes_and_goes_is_one_alert() {
        let changes = changes("tttt..t.....tt????????........");
        assert_eq!(changes, [(3, EventKind::Alert), (28, EventKind::AlertOver)]);
    }
}
