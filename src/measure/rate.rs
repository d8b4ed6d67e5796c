//! A rate from counts, steady whether messages come by the thousand or minutes apart.

use std::collections::VecDeque;

use crate::model::{Seconds, Time};

/// A rate covers at least this long and this many messages, but never more than `LONGEST`.
const SHORTEST: (Seconds, f64) = (10.0, 10.0);
const LONGEST: Seconds = 300.0;

#[derive(Default)]
pub(super) struct Rate {
    /// The running total, at the moments when it grew.
    marks: VecDeque<(Time, f64)>,
    now: Time,
    /// How long counts have come for.
    age: Seconds,
}

impl Rate {
    pub fn add(&mut self, now: Time, count: f64) {
        self.age += if self.marks.is_empty() { 0.0 } else { now - self.now };
        let total = self.marks.back().map_or(0.0, |(_, total)| total + count);
        if self.per_second().is_none_or(|rate| rate == 0.0) {
            // Traffic that follows a silence is not averaged with what came before it.
            let start = if self.marks.is_empty() { now } else { self.now };
            let before = self.marks.back().map_or(0.0, |(_, total)| *total);
            self.marks.clear();
            self.marks.push_back((start, before));
        }
        self.now = now;
        if count > 1e-6 {
            self.marks.push_back((now, total));
        }
        while let Some(&(at, before)) = self.marks.get(1)
            && (now - at >= SHORTEST.0 && total - before >= SHORTEST.1 || now - at > LONGEST)
        {
            self.marks.pop_front();
        }
    }

    pub fn per_second(&self) -> Option<f64> {
        let (&(start, before), &(end, total)) = self.marks.front().zip(self.marks.back())?;
        let (count, silence) = (total - before, self.now - end);
        if count <= 0.0 {
            return (self.now > start).then_some(0.0);
        }
        // The usual pause between two messages says nothing; a longer one lowers the rate, and a
        // far longer one ends it. A few messages are too few to know the usual pause.
        let pause = (end - start) / count;
        let ended = count >= SHORTEST.1 && silence > SHORTEST.0.max(5.0 * pause);
        let span = end - start + (silence - pause).max(0.0);
        // A batch that has just come in one piece is not yet a rate.
        Some(if ended { 0.0 } else { count / span.max(self.age.clamp(1.0, SHORTEST.0)) })
    }
}
