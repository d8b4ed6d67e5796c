//! What the control loop asks its caller to do.

use std::sync::Arc;

use chrono::{DateTime, Utc};

use crate::model::{DesiredState, Event, EventKind, HistoryRecord, Now, QueueActivity};

/// If the wall clock is set back by more than this, event timestamps follow it.
const MAX_TIMESTAMP_LEAD_MICROS: i64 = 1_000_000;

#[derive(Default)]
#[must_use]
pub struct Outputs {
    /// For the reconcilers. A pool that is not listed keeps its last desired state.
    pub desired_states: Vec<DesiredStateUpdate>,
    /// For the log.
    pub events: Vec<Event>,
    /// Whether `events` also go to the webhooks. Those of a standby do not.
    pub notify: bool,
    /// For the history. A standby has none, because it may share the leader's database.
    pub records: Vec<HistoryRecord>,
    /// The overrides or the active alerts have changed, so they must be saved.
    pub state_changed: bool,
}

pub struct DesiredStateUpdate {
    pub pool: Arc<str>,
    /// `None` if the workers are only to be observed.
    pub desired: Option<DesiredState>,
    /// `None` while the metrics are stale.
    pub activity: Option<QueueActivity>,
}

/// Collects the outputs of one call of the control loop.
#[derive(Default)]
pub(super) struct OutputBuffer {
    outputs: Outputs,
    pub standby: bool,
    last_timestamp_micros: i64,
}

impl OutputBuffer {
    /// Creates an event, but does not output it.
    pub fn new_event(
        &mut self,
        now: Now,
        kind: EventKind,
        pool: Option<&str>,
        reason: impl ToString,
    ) -> Event {
        Event::new(self.unique_timestamp(now), kind, pool, reason)
    }

    pub fn emit(&mut self, now: Now, kind: EventKind, pool: Option<&str>, reason: impl ToString) {
        let event = self.new_event(now, kind, pool, reason);
        self.emit_event(event);
    }

    pub fn emit_event(&mut self, event: Event) {
        self.record(HistoryRecord::Event(Box::new(event.clone())));
        self.outputs.events.push(event);
    }

    pub fn record(&mut self, record: HistoryRecord) {
        if !self.standby {
            self.outputs.records.push(record);
        }
    }

    pub fn set_desired_state(&mut self, update: DesiredStateUpdate) {
        self.outputs.desired_states.push(update);
    }

    pub fn mark_state_changed(&mut self) {
        self.outputs.state_changed = true;
    }

    pub fn take(&mut self) -> Outputs {
        Outputs { notify: !self.standby, ..std::mem::take(&mut self.outputs) }
    }

    /// An event's timestamp is its key in the history, so no two events get the same one.
    fn unique_timestamp(&mut self, now: Now) -> DateTime<Utc> {
        let mut micros = now.wall.timestamp_micros();
        if (0..MAX_TIMESTAMP_LEAD_MICROS).contains(&(self.last_timestamp_micros - micros)) {
            micros = self.last_timestamp_micros + 1;
        }
        self.last_timestamp_micros = micros;
        DateTime::from_timestamp_micros(micros).unwrap_or(now.wall)
    }
}
