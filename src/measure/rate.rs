//! Estimates a rate from counts. The estimate is steady whether messages come by the thousand or
//! minutes apart.

use std::collections::VecDeque;

use crate::model::{NEGLIGIBLE_COUNT, Seconds, Time};

/// A rate covers at least this long and this many messages, but never more than `MAX_WINDOW`.
const MIN_WINDOW: Seconds = 10.0;
const MIN_MESSAGES: f64 = 10.0;
const MAX_WINDOW: Seconds = 300.0;
/// In its first seconds, a rate covers the time observed so far, but at least this long.
const MIN_INITIAL_WINDOW: Seconds = 1.0;
/// Traffic has ended after a silence of this many times the mean gap between messages.
const GAPS_UNTIL_ENDED: f64 = 5.0;

#[derive(Default)]
pub(super) struct RateEstimator {
    /// The running total at the times when it grew, oldest first.
    totals: VecDeque<RunningTotal>,
    updated_at: Time,
    observed_for: Seconds,
}

#[derive(Clone, Copy)]
struct RunningTotal {
    at: Time,
    total: f64,
}

impl RateEstimator {
    pub fn add(&mut self, now: Time, count: f64) {
        let mut total = 0.0;
        let mut previous = RunningTotal { at: now, total };
        if let Some(last) = self.totals.back() {
            self.observed_for += now - self.updated_at;
            total = last.total + count;
            previous = RunningTotal { at: self.updated_at, total: last.total };
        }
        if self.per_second().is_none_or(|rate| rate == 0.0) {
            // Traffic that follows a silence is not averaged with what came before it.
            self.totals.clear();
            self.totals.push_back(previous);
        }
        self.updated_at = now;
        if count > NEGLIGIBLE_COUNT {
            self.totals.push_back(RunningTotal { at: now, total });
        }
        let can_start_window = |start: &RunningTotal| {
            let span = now - start.at;
            (span >= MIN_WINDOW && total - start.total >= MIN_MESSAGES) || span > MAX_WINDOW
        };
        while self.totals.get(1).is_some_and(can_start_window) {
            self.totals.pop_front();
        }
    }

    pub fn per_second(&self) -> Option<f64> {
        let first = self.totals.front()?;
        let last = self.totals.back()?;
        let count = last.total - first.total;
        if count <= 0.0 {
            return (self.updated_at > first.at).then_some(0.0);
        }
        // A silence as long as the mean gap between messages is normal. A longer one lowers the
        // rate, and a far longer one ends it, if there were enough messages to know the mean gap.
        let silence = self.updated_at - last.at;
        let mean_gap = (last.at - first.at) / count;
        if count >= MIN_MESSAGES && silence > MIN_WINDOW.max(GAPS_UNTIL_ENDED * mean_gap) {
            return Some(0.0);
        }
        let span = last.at - first.at + (silence - mean_gap).max(0.0);
        // Without a minimum span, one batch of messages would look like a very high rate.
        let min_span = self.observed_for.clamp(MIN_INITIAL_WINDOW, MIN_WINDOW);
        Some(count / span.max(min_span))
    }
}
