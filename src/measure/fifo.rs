//! A first-in, first-out model of the waiting messages, which tells how long each has waited.

use std::collections::VecDeque;

use crate::model::{Cohort, NEGLIGIBLE_COUNT, Seconds, Time};

/// Arrivals this close, as a share of the longest wait, are merged. That bounds the memory.
const RESOLUTION: f64 = 1.0 / 32.0;
/// The initial backlog is split into this many batches when its age becomes known.
const INITIAL_BACKLOG_BATCHES: u8 = 16;

/// Messages that arrived evenly over an interval.
#[derive(Clone, Copy)]
struct ArrivalBatch {
    from: Time,
    span: Seconds,
    count: f64,
}

#[derive(Default)]
pub(super) struct FifoModel {
    /// Oldest first.
    batches: VecDeque<ArrivalBatch>,
    len: f64,
    /// The first batch was already waiting at the first reading, so it is older than its `from`.
    head_age_unknown: bool,
}

impl FifoModel {
    /// A queue that holds `count` messages of unknown age at the first reading.
    pub fn with_initial_backlog(now: Time, count: f64) -> Self {
        let mut queue = Self::default();
        queue.push(ArrivalBatch { from: now, span: 0.0, count });
        queue.head_age_unknown = count > 0.0;
        queue
    }

    /// Becomes a copy of `other` without allocating.
    pub fn copy_from(&mut self, other: &Self) {
        self.batches.clone_from(&other.batches);
        self.len = other.len;
        self.head_age_unknown = other.head_age_unknown;
    }

    pub fn len(&self) -> f64 {
        self.len
    }

    pub fn head_age_unknown(&self) -> bool {
        self.head_age_unknown
    }

    /// Spreads the arrivals of the initial backlog evenly from `oldest` to the first reading.
    pub fn backdate_initial_backlog(&mut self, oldest: Time) {
        let Some(backlog) = self.batches.pop_front_if(|_| self.head_age_unknown) else { return };
        let span = (backlog.from - oldest).max(0.0) / f64::from(INITIAL_BACKLOG_BATCHES);
        let count = backlog.count / f64::from(INITIAL_BACKLOG_BATCHES);
        for index in 1..=INITIAL_BACKLOG_BATCHES {
            let from = backlog.from + -span * f64::from(index);
            self.batches.push_front(ArrivalBatch { from, span, count });
        }
        self.head_age_unknown = false;
    }

    fn push(&mut self, batch: ArrivalBatch) {
        if batch.count < NEGLIGIBLE_COUNT {
            return;
        }
        self.len += batch.count;
        let end = batch.from + batch.span;
        let longest_wait = self.longest_wait(batch.from);
        match self.batches.back_mut() {
            Some(last) if end - last.from < longest_wait * RESOLUTION => {
                last.span = end - last.from;
                last.count += batch.count;
            }
            _ => self.batches.push_back(batch),
        }
    }

    /// Advances through the `span` before `end`, in which workers started `started` messages and
    /// the length became `new_len`. Calls `on_start` with the waits of the messages that left the
    /// queue, and returns how many messages arrived.
    pub fn advance(
        &mut self,
        span: Seconds,
        end: Time,
        started: f64,
        new_len: f64,
        mut on_start: impl FnMut(Cohort),
    ) -> f64 {
        let from = end + -span;
        let arrived = (new_len - self.len + started).max(0.0);
        self.push(ArrivalBatch { from, span, count: arrived });

        let to_remove = self.len - new_len;
        let mut removed = 0.0;
        while to_remove - removed > NEGLIGIBLE_COUNT
            && let Some(head) = self.batches.front_mut()
        {
            let count = head.count.min(to_remove - removed);
            let arrival_span = head.span * count / head.count;
            // Messages arrive and leave evenly, so the middle one stands for all `count`.
            let started_at = from + span * (removed + count / 2.0) / to_remove;
            let wait = started_at - head.from - arrival_span / 2.0;
            on_start(Cohort { age: wait.max(0.0), count });
            head.from = head.from + arrival_span;
            head.span -= arrival_span;
            head.count -= count;
            removed += count;
            if head.count < NEGLIGIBLE_COUNT {
                self.batches.pop_front();
                self.head_age_unknown = false;
            }
        }
        self.len = if self.batches.is_empty() { 0.0 } else { self.len - removed };
        arrived
    }

    pub fn longest_wait(&self, now: Time) -> Seconds {
        self.batches.front().map_or(0.0, |oldest| now - oldest.from)
    }

    /// The waiting messages by their mean age, oldest first.
    pub fn cohorts(&self, now: Time) -> impl Iterator<Item = Cohort> {
        self.batches.iter().map(move |batch| Cohort {
            age: now - batch.from - batch.span / 2.0,
            count: batch.count,
        })
    }
}
