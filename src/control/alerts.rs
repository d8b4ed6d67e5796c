//! Turns conditions that come and go into alerts that begin once and end once.

use std::collections::BTreeMap;

use super::outputs::OutputBuffer;
use crate::model::{Alert, Event, EventKind, Now, Seconds, Time};

/// An alert ends when its condition has been clear for this many times the delay of its beginning.
const RESOLVE_DELAY_FACTOR: f64 = 2.0;

/// A pool's name, or `None` for the whole project, and one of its alerts. The state file stores it.
pub type AlertKey = (Option<String>, Alert);

pub(super) enum AlertCondition {
    Clear,
    /// There is no data, so the alert stays as it is.
    Unknown,
    /// The condition holds, and the text gives the evidence.
    Met(String),
}

/// The alerts that are firing or pending.
pub(super) struct Alerts(BTreeMap<AlertKey, AlertState>);

#[derive(Default)]
struct AlertState {
    firing: bool,
    /// Since when the condition has disagreed with `firing`.
    pending_since: Option<Time>,
}

impl Alerts {
    pub fn new(firing: Vec<AlertKey>) -> Self {
        let state = || AlertState { firing: true, pending_since: None };
        Self(firing.into_iter().map(|key| (key, state())).collect())
    }

    pub fn firing(&self) -> impl Iterator<Item = &AlertKey> {
        self.0.iter().filter(|(_, state)| state.firing).map(|(key, _)| key)
    }

    pub fn is_firing(&self, pool: Option<&str>, alert: Alert) -> bool {
        self.0.get(&(pool.map(String::from), alert)).is_some_and(|state| state.firing)
    }

    /// An alert that is not among `conditions` is clear. One whose condition has been met for
    /// `delay` begins.
    pub fn update(
        &mut self,
        now: Now,
        delay: Seconds,
        mut conditions: BTreeMap<AlertKey, AlertCondition>,
        output: &mut OutputBuffer,
    ) {
        for (key, condition) in &conditions {
            if matches!(condition, AlertCondition::Met(_)) {
                self.0.entry(key.clone()).or_default();
            }
        }
        for (key, state) in &mut self.0 {
            let (pool, alert) = key;
            let (kind, text) = match conditions.remove(key).unwrap_or(AlertCondition::Clear) {
                AlertCondition::Met(evidence) if !state.firing => {
                    if !state.toggle_after(now.time, delay) {
                        continue;
                    }
                    (EventKind::Alert, format!("{alert}: {evidence}"))
                }
                AlertCondition::Clear if state.firing => {
                    if !state.toggle_after(now.time, RESOLVE_DELAY_FACTOR * delay) {
                        continue;
                    }
                    (EventKind::AlertOver, alert.when_over().into())
                }
                _ => {
                    state.pending_since = None;
                    continue;
                }
            };
            let event = output.new_event(now, kind, pool.as_deref(), text);
            output.emit_event(Event { alert: Some(*alert), ..event });
            output.mark_state_changed();
        }
        self.0.retain(|_, state| state.firing || state.pending_since.is_some());
    }
}

impl AlertState {
    /// Begins or ends the alert once that has been pending for `delay`. Returns whether it did.
    fn toggle_after(&mut self, now: Time, delay: Seconds) -> bool {
        let pending_since = *self.pending_since.get_or_insert(now);
        let is_due = now - pending_since >= delay;
        if is_due {
            *self = Self { firing: !self.firing, pending_since: None };
        }
        is_due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each letter is ten seconds in which the condition is met (`m`), unknown (`?`) or clear (`.`).
    fn changes(conditions: &str) -> Vec<(usize, EventKind)> {
        let mut alerts = Alerts::new(Vec::new());
        let mut output = OutputBuffer::default();
        let mut changes = Vec::new();
        for (index, letter) in conditions.chars().enumerate() {
            let condition = match letter {
                'm' => AlertCondition::Met("late".into()),
                '?' => AlertCondition::Unknown,
                _ => AlertCondition::Clear,
            };
            let now = Now { time: Time::START + 10.0 * index as f64, wall: Default::default() };
            alerts.update(now, 30.0, [((None, Alert::SlaMissed), condition)].into(), &mut output);
            changes.extend(output.take().events.iter().map(|event| (index, event.kind)));
        }
        changes
    }

    #[test]
    fn a_short_condition_raises_no_alert() {
        assert_eq!(changes("mmm.mmm.mmm?mmm"), []);
    }

    #[test]
    fn a_condition_that_comes_and_goes_is_one_alert() {
        let changes = changes("mmmm..m.....mm????????........");
        assert_eq!(changes, [(3, EventKind::Alert), (28, EventKind::AlertOver)]);
    }
}
