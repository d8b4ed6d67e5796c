//! The messages that wait, first in, first out, each with the time that it arrived.

use std::collections::VecDeque;

use crate::model::{Cohort, Seconds, Time};

/// Less than this is rounding error, not a message.
const DUST: f64 = 1e-6;
/// Arrivals this close, as a share of the longest wait, are kept as one. That bounds the memory.
const RESOLUTION: f64 = 1.0 / 32.0;

/// Messages that arrived evenly over a stretch of time.
#[derive(Clone, Copy)]
struct Batch {
    from: Time,
    span: Seconds,
    count: f64,
}

#[derive(Default)]
pub(super) struct Line {
    batches: VecDeque<Batch>,
    len: f64,
    /// The first batch was there before us, so its time is only when we first saw it.
    undated: bool,
}

impl Line {
    pub fn found(now: Time, count: f64) -> Self {
        let mut line = Self::default();
        line.join(Batch { from: now, span: 0.0, count });
        line.undated = count > 0.0;
        line
    }

    pub fn copy_from(&mut self, other: &Self) {
        self.batches.clone_from(&other.batches);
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
        let Some(found) = self.batches.pop_front_if(|_| self.undated) else { return };
        let span = (found.from - oldest).max(0.0) / f64::from(PARTS);
        for part in 1..=PARTS {
            let from = found.from + -span * f64::from(part);
            self.batches.push_front(Batch { from, span, count: found.count / f64::from(PARTS) });
        }
        self.undated = false;
    }

    fn join(&mut self, batch: Batch) {
        if batch.count < DUST {
            return;
        }
        self.len += batch.count;
        let (end, longest) = (batch.from + batch.span, self.longest_wait(batch.from));
        match self.batches.back_mut() {
            Some(last) if end - last.from < longest * RESOLUTION => {
                (last.span, last.count) = (end - last.from, last.count + batch.count);
            }
            _ => self.batches.push_back(batch),
        }
    }

    /// Plays the `span` before `end`, in which `started` messages left and the line came to `len`.
    /// Tells how long those had waited, and returns how many arrived.
    pub fn pass(
        &mut self,
        (span, end): (Seconds, Time),
        started: f64,
        len: f64,
        mut waited: impl FnMut(Cohort),
    ) -> f64 {
        let (from, arrived) = (end + -span, (len - self.len + started).max(0.0));
        self.join(Batch { from, span, count: arrived });
        let (leaving, mut left) = (self.len - len, 0.0);
        while leaving - left > DUST
            && let Some(first) = self.batches.front_mut()
        {
            let count = first.count.min(leaving - left);
            let part = first.span * count / first.count;
            let left_at = from + span * (left + count / 2.0) / leaving;
            waited(Cohort { age: (left_at - first.from - part / 2.0).max(0.0), count });
            *first = Batch {
                from: first.from + part,
                span: first.span - part,
                count: first.count - count,
            };
            left += count;
            if first.count < DUST {
                self.batches.pop_front();
                self.undated = false;
            }
        }
        self.len = if self.batches.is_empty() { 0.0 } else { self.len - left };
        arrived
    }

    pub fn longest_wait(&self, now: Time) -> Seconds {
        self.batches.front().map_or(0.0, |oldest| now - oldest.from)
    }

    pub fn cohorts(&self, now: Time) -> impl Iterator<Item = Cohort> {
        self.batches
            .iter()
            .map(move |b| Cohort { age: now - b.from - b.span / 2.0, count: b.count })
    }
}
