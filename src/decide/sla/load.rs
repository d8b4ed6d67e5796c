//! The rate of arrivals, and how even it is.

use serde::{Deserialize, Serialize};

use crate::model::{Seconds, Slice};

const RECENT: Seconds = 15.0;
const USUAL: Seconds = 200.0;
const LONG: Seconds = 1200.0;

/// A mean over time that forgets, and is right from its first sample on.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Mean {
    value: f64,
    span: Seconds,
}

impl Mean {
    fn add(&mut self, amount: f64, span: Seconds, memory: Seconds) {
        self.span = (self.span + span).min(memory.max(span));
        self.value += (amount - self.value * span) / self.span;
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Load {
    recent: Mean,
    usual: Mean,
    /// How far `recent` strays from `usual`, and the rate over the same time.
    stray: Mean,
    long: Mean,
}

impl Load {
    pub fn record(&mut self, arrivals: &[Slice]) {
        for &Slice { span, count } in arrivals.iter().filter(|slice| slice.span > 0.0) {
            self.recent.add(count, span, RECENT);
            self.usual.add(count, span, USUAL);
            self.stray.add((self.recent.value - self.usual.value).abs() * span, span, LONG);
            self.long.add(count, span, LONG);
        }
    }

    /// Messages a second, over the last few minutes.
    pub fn rate(&self) -> f64 {
        self.usual.value
    }

    /// The rate to expect, given that of the last ten seconds. A rise counts only as far as chance
    /// does not explain it.
    pub fn forecast(&self, latest: f64) -> f64 {
        let chance = 2.0 * (latest / 10.0).sqrt();
        latest.min(self.usual.value).max(latest - chance)
    }

    /// Near 0 for an even flow, and about 1 when messages come in bursts or one by one.
    pub fn unevenness(&self) -> f64 {
        if self.long.value > 1e-9 { self.stray.value / self.long.value } else { 1.0 }
    }
}
