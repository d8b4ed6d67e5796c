//! The messages that wait, first in, first out, each with the time that it arrived.

use std::collections::VecDeque;

use crate::model::{Cohort, Time};

/// Less than this is rounding error, not a message.
const DUST: f64 = 1e-6;
/// Arrivals this close, as a share of the longest wait, are kept as one. That bounds the memory.
const RESOLUTION: f64 = 1.0 / 32.0;

#[derive(Default)]
pub(super) struct Line {
    cohorts: VecDeque<(Time, f64)>,
    len: f64,
    /// The first cohort was there before us, so its time is only when we first saw it.
    undated: bool,
}

impl Line {
    pub fn found(now: Time, count: f64) -> Self {
        let mut line = Self::default();
        line.join(now, count);
        line.undated = count > 0.0;
        line
    }

    pub fn copy_from(&mut self, other: &Self) {
        self.cohorts.clone_from(&other.cohorts);
        (self.len, self.undated) = (other.len, other.undated);
    }

    pub fn len(&self) -> f64 {
        self.len
    }

    pub fn undated(&self) -> bool {
        self.undated
    }

    /// Spreads the undated messages evenly from when the oldest was sent to when we saw them.
    pub fn date(&mut self, oldest: Time) {
        const PARTS: u8 = 16;
        let Some((seen, count)) = self.cohorts.pop_front_if(|_| self.undated) else { return };
        let step = (seen - oldest).max(0.0) / f64::from(PARTS);
        for part in 1..=PARTS {
            self.cohorts.push_front((seen + -step * f64::from(part), count / f64::from(PARTS)));
        }
        self.undated = false;
    }

    pub fn join(&mut self, at: Time, count: f64) {
        if count < DUST {
            return;
        }
        self.len += count;
        let longest = self.cohorts.front().map_or(0.0, |(oldest, _)| at - *oldest);
        match self.cohorts.back_mut() {
            Some((last, held)) if at - *last < longest * RESOLUTION => *held += count,
            _ => self.cohorts.push_back((at, count)),
        }
    }

    /// Lets the oldest go until `len` are left, and tells how long each had waited.
    pub fn shorten(&mut self, at: Time, len: f64, mut left: impl FnMut(Cohort)) {
        while self.len - len > DUST
            && let Some((since, held)) = self.cohorts.front_mut()
        {
            let count = held.min(self.len - len);
            left(Cohort { age: (at - *since).max(0.0), count });
            *held -= count;
            self.len -= count;
            if *held < DUST {
                self.cohorts.pop_front();
                self.undated = false;
            }
        }
        if self.cohorts.is_empty() {
            self.len = 0.0;
        }
    }

    pub fn cohorts(&self, now: Time) -> impl Iterator<Item = Cohort> {
        self.cohorts.iter().map(move |&(since, count)| Cohort { age: now - since, count })
    }
}
