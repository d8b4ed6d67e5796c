//! The broker's counters, made trustworthy: they reset, and they miss rejected messages.

use std::collections::VecDeque;

use crate::model::{Counters, QueueReading, QueueStats, STATS_INTERVAL, Seconds, Time};

/// How late even live counters can be, given how often they are read.
const LIVE_LAG: Seconds = 1.0;
/// How long the counters and the unacked gauge must disagree before the gauge is believed. It is
/// well over the gauge's age, so that the two have seen the same moments.
const DISAGREEMENT: Seconds = 25.0;

/// What the counters say has happened since they last moved.
#[derive(Clone, Copy, Default)]
pub(super) struct Progress {
    pub delivered: f64,
    pub finished: f64,
    pub redelivered: f64,
    pub in_flight: f64,
    /// How late the counters may be; `None` without counters.
    pub lag: Option<Seconds>,
}

#[derive(Default)]
pub(super) struct Ledger {
    counters: Option<Counters>,
    epoch: u32,
    in_flight: Option<f64>,
    /// When `in_flight` was last taken from the gauge.
    anchored: Time,
    /// The queue had no counters at all, so they start from nothing when they appear.
    unused: bool,
    /// Recent moments, with our count of messages in flight and the gauge's.
    checks: VecDeque<(Time, f64, f64)>,
    amends: Amends,
    /// A consumer may hold any number of messages that the broker has counted as finished.
    pub auto_ack: bool,
}

/// Where the workers' own word differs from the broker's.
#[derive(Default)]
struct Amends {
    /// Unacked and not yet due. They count as delivered when they are.
    scheduled: f64,
    /// Acked and not yet finished.
    running: f64,
    /// What has yet to be taken off the deliveries and off the finishes.
    owed: [f64; 2],
    last_move: Time,
}

impl Amends {
    fn apply(&mut self, now: Time, counted: Progress, reading: &QueueReading) -> Progress {
        let moved = counted.delivered + counted.finished > 0.0;
        if moved {
            self.last_move = now;
        } else if counted.lag.is_some_and(|lag| now - self.last_move < lag) {
            // The counters will soon tell of the same messages.
            return Progress { in_flight: self.in_flight(counted.in_flight), ..counted };
        }
        let scheduled = (reading.scheduled as f64).min(counted.in_flight);
        let running = (reading.in_hand as f64 - (counted.in_flight - scheduled)).max(0.0);
        let delivered = counted.delivered - (scheduled - self.scheduled) - self.owed[0];
        let finished = counted.finished - (running - self.running) - self.owed[1];
        (self.scheduled, self.running) = (scheduled, running);
        self.owed = [delivered, finished].map(|count| (-count).max(0.0));
        let in_flight = self.in_flight(counted.in_flight);
        let [delivered, finished] =
            [delivered, finished].map(|count| counted.lag.map_or(0.0, |_| count.max(0.0)));
        Progress { delivered, finished, in_flight, ..counted }
    }

    fn in_flight(&self, counted: f64) -> f64 {
        (counted - self.scheduled).max(0.0) + self.running
    }
}

impl Ledger {
    pub fn read(&mut self, now: Time, reading: &QueueReading) -> Progress {
        self.auto_ack = reading.consumers > 0 && reading.stats.is_some_and(|stats| stats.auto_ack);
        let counted = self.count(now, reading.stats);
        self.amends.apply(now, counted, reading)
    }

    fn count(&mut self, now: Time, stats: Option<QueueStats>) -> Progress {
        let gauge = stats.and_then(|stats| stats.unacked).map(|count| count as f64);
        let counters = stats.and_then(|stats| stats.counters);
        if let Some(QueueStats { epoch, .. }) = stats.filter(|stats| stats.epoch != self.epoch) {
            (self.epoch, self.counters, self.unused) = (epoch, None, false);
        }
        let before = std::mem::replace(&mut self.counters, counters);
        let Some(counters) = counters else {
            self.unused = before.is_none() && gauge.map_or(self.unused, |held| held == 0.0);
            self.in_flight = gauge;
            return Progress { in_flight: gauge.unwrap_or(0.0), ..Progress::default() };
        };
        let before = if std::mem::take(&mut self.unused) {
            self.in_flight = Some(0.0);
            Some(Counters { live: counters.live, ..Counters::default() })
        } else {
            before.filter(|before| before.live == counters.live)
        };
        let moved = before.and_then(|before| {
            let delivered = counters.delivered.checked_sub(before.delivered)?;
            Some((delivered as f64, counters.finished.checked_sub(before.finished)? as f64))
        });
        let (delivered, mut finished) = moved.unwrap_or_default();
        self.in_flight = match self.in_flight.filter(|_| moved.is_some()) {
            Some(held) => Some((held + delivered - finished).max(0.0)),
            None => {
                self.checks.clear();
                self.anchored = now;
                gauge
            }
        };
        if let Some((mut held, gauge)) = self.in_flight.zip(gauge) {
            // The gauge that the count began from may have been from before the last deliveries.
            if now - self.anchored <= 2.0 * STATS_INTERVAL {
                held = held
                    .max(gauge.min(counters.delivered.saturating_sub(counters.finished) as f64));
            }
            let excess = self.excess(now, held, gauge).min(held);
            self.in_flight = Some(held - excess);
            finished += excess.max(0.0);
        }
        let lag = Some(if counters.live { LIVE_LAG } else { STATS_INTERVAL });
        let again =
            before.map_or(0, |before| counters.redelivered.saturating_sub(before.redelivered));
        Progress {
            delivered,
            finished,
            redelivered: again as f64,
            in_flight: self.in_flight.unwrap_or(0.0),
            lag,
        }
    }

    /// How far our count has stayed above every recent value of the gauge, or below (negative).
    fn excess(&mut self, now: Time, held: f64, gauge: f64) -> f64 {
        if self.checks.back().is_some_and(|(at, ..)| now - *at < STATS_INTERVAL / 2.0) {
            return 0.0;
        }
        self.checks.push_back((now, held, gauge));
        if self.checks.pop_front_if(|(at, ..)| now - *at >= DISAGREEMENT).is_none() {
            return 0.0;
        }
        let (ours, theirs) = self.checks.iter().fold((EMPTY, EMPTY), |(ours, theirs), check| {
            (widen(ours, check.1), widen(theirs, check.2))
        });
        let excess = (ours.0 - theirs.1).max(0.0) + (ours.1 - theirs.0).min(0.0);
        self.checks.iter_mut().for_each(|(_, held, _)| *held -= excess);
        excess
    }

    pub fn in_flight(&self) -> Option<f64> {
        self.in_flight.filter(|_| !self.auto_ack).map(|counted| self.amends.in_flight(counted))
    }
}

const EMPTY: (f64, f64) = (f64::INFINITY, f64::NEG_INFINITY);

fn widen((low, high): (f64, f64), value: f64) -> (f64, f64) {
    (low.min(value), high.max(value))
}
