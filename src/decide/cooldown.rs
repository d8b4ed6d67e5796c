//! The wait of step rules after a change of the worker count.

use crate::model::{Seconds, Time};

/// New workers that are not consuming after this long no longer delay the rules.
const MAX_WAIT_FOR_WORKERS: Seconds = 120.0;

#[derive(Default)]
pub(super) struct Cooldown {
    /// When the count last changed or, after a scale-out, when the new workers began to consume.
    pub changed_at: Option<Time>,
    /// When the count was raised, for as long as the new workers are not all consuming.
    scaled_out_at: Option<Time>,
}

impl Cooldown {
    pub fn record_count(&mut self, now: Time, from: u32, to: u32) {
        if from != to {
            self.changed_at = Some(now);
            self.scaled_out_at = (to > from).then_some(now);
        }
    }

    /// Ends the wait for new workers once `current` of them consume, or they take too long.
    pub fn update(&mut self, now: Time, consuming: u32, current: u32) {
        let Some(scaled_out_at) = self.scaled_out_at else { return };
        if consuming >= current {
            self.changed_at = Some(now);
            self.scaled_out_at = None;
        } else if now - scaled_out_at > MAX_WAIT_FOR_WORKERS {
            self.scaled_out_at = None;
        }
    }

    pub fn awaits_workers(&self) -> bool {
        self.scaled_out_at.is_some()
    }

    /// What is left of a cooldown of this length. It begins only when the new workers consume.
    pub fn remaining(&self, now: Time, length: Seconds) -> Seconds {
        match self.changed_at {
            _ if self.awaits_workers() => length,
            Some(changed_at) => length - (now - changed_at),
            None => 0.0,
        }
    }
}
