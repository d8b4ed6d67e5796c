//! Turns the broker's cumulative counters into the change since the last reading.
//!
//! The counters cannot be used as they are: they reset, and they miss rejected messages. The number
//! of messages in flight is therefore computed from them, but checked against the broker's gauge of
//! unacked messages, which is older.

use std::collections::VecDeque;

use crate::model::{Counters, QueueReading, QueueStats, STATS_INTERVAL, Seconds, Time};

/// How late even live counters can be, given how often they are read.
const LIVE_LAG: Seconds = 1.0;
/// How old the unacked gauge can be.
const MAX_GAUGE_AGE: Seconds = 2.0 * STATS_INTERVAL;
/// How often the computed number of messages in flight is compared with the gauge.
const COMPARISON_INTERVAL: Seconds = STATS_INTERVAL / 2.0;
/// How long the counters and the gauge must disagree before the gauge is believed. It is well over
/// the gauge's age, so that both cover the same period.
const DRIFT_WINDOW: Seconds = 25.0;

/// How many messages were delivered and finished since the counters last changed.
#[derive(Clone, Copy, Default)]
pub(super) struct CounterDelta {
    pub delivered: f64,
    pub finished: f64,
    pub redelivered: f64,
    /// The total of messages that workers hold, not a change.
    pub in_flight: f64,
    /// How late the counters may be; `None` without counters.
    pub lag: Option<Seconds>,
}

#[derive(Default)]
pub(super) struct CounterTracker {
    last_counters: Option<Counters>,
    epoch: u32,
    in_flight: Option<f64>,
    /// When `in_flight` was last initialized from the gauge.
    initialized_at: Time,
    /// The queue has never delivered a message, so its counters start from zero when they appear.
    never_delivered: bool,
    comparisons: VecDeque<GaugeComparison>,
    corrections: Corrections,
    /// A consumer may hold any number of messages that the broker has counted as finished.
    pub auto_ack: bool,
}

/// The messages in flight at one time, according to the counters and to the gauge.
struct GaugeComparison {
    at: Time,
    computed: f64,
    gauge: f64,
}

impl CounterTracker {
    pub fn read(&mut self, now: Time, reading: &QueueReading) -> CounterDelta {
        self.auto_ack = reading.consumers > 0 && reading.stats.is_some_and(|stats| stats.auto_ack);
        let delta = self.uncorrected_delta(now, reading.stats);
        self.corrections.apply(now, delta, reading)
    }

    /// The messages that workers hold, if that can be known.
    pub fn in_flight(&self) -> Option<f64> {
        if self.auto_ack {
            return None;
        }
        self.in_flight.map(|unacked| self.corrections.in_flight(unacked))
    }

    fn uncorrected_delta(&mut self, now: Time, stats: Option<QueueStats>) -> CounterDelta {
        let gauge = stats.and_then(|stats| stats.unacked).map(|count| count as f64);
        let counters = stats.and_then(|stats| stats.counters);
        if let Some(stats) = stats
            && stats.epoch != self.epoch
        {
            self.epoch = stats.epoch;
            self.last_counters = None;
            self.never_delivered = false;
        }
        let previous = std::mem::replace(&mut self.last_counters, counters);
        let Some(counters) = counters else {
            self.never_delivered =
                previous.is_none() && gauge.map_or(self.never_delivered, |unacked| unacked == 0.0);
            self.in_flight = gauge;
            return CounterDelta { in_flight: gauge.unwrap_or(0.0), ..CounterDelta::default() };
        };
        let previous = if std::mem::take(&mut self.never_delivered) {
            self.in_flight = Some(0.0);
            Some(Counters { live: counters.live, ..Counters::default() })
        } else {
            previous.filter(|previous| previous.live == counters.live)
        };

        let increase = previous.and_then(|previous| increase(previous, counters));
        let mut delta = increase.unwrap_or_default();
        if let Some(in_flight) = self.in_flight
            && increase.is_some()
        {
            self.in_flight = Some((in_flight + delta.delivered - delta.finished).max(0.0));
        } else {
            self.comparisons.clear();
            self.initialized_at = now;
            self.in_flight = gauge;
        }
        if let Some(mut in_flight) = self.in_flight
            && let Some(gauge) = gauge
        {
            // The initial value of the gauge may have been from before the last deliveries.
            if now - self.initialized_at <= MAX_GAUGE_AGE {
                let unfinished = counters.delivered.saturating_sub(counters.finished) as f64;
                in_flight = in_flight.max(gauge.min(unfinished));
            }
            let drift = self.drift(now, in_flight, gauge).min(in_flight);
            self.in_flight = Some(in_flight - drift);
            delta.finished += drift.max(0.0);
        }
        if let Some(previous) = previous {
            delta.redelivered = counters.redelivered.saturating_sub(previous.redelivered) as f64;
        }
        delta.in_flight = self.in_flight.unwrap_or(0.0);
        delta.lag = Some(if counters.live { LIVE_LAG } else { STATS_INTERVAL });
        delta
    }

    /// How far the computed number has stayed above every recent value of the gauge. The result is
    /// negative if it has stayed below.
    fn drift(&mut self, now: Time, computed: f64, gauge: f64) -> f64 {
        if self.comparisons.back().is_some_and(|last| now - last.at < COMPARISON_INTERVAL) {
            return 0.0;
        }
        self.comparisons.push_back(GaugeComparison { at: now, computed, gauge });
        let expired = self.comparisons.pop_front_if(|oldest| now - oldest.at >= DRIFT_WINDOW);
        if expired.is_none() {
            // The comparisons do not cover a whole window yet.
            return 0.0;
        }
        let computed = Extremes::of(self.comparisons.iter().map(|entry| entry.computed));
        let gauge = Extremes::of(self.comparisons.iter().map(|entry| entry.gauge));
        let drift = (computed.min - gauge.max).max(0.0) + (computed.max - gauge.min).min(0.0);
        for comparison in &mut self.comparisons {
            comparison.computed -= drift;
        }
        drift
    }
}

/// The deliveries and acks between two readings, or `None` if the counters were reset.
fn increase(previous: Counters, current: Counters) -> Option<CounterDelta> {
    Some(CounterDelta {
        delivered: current.delivered.checked_sub(previous.delivered)? as f64,
        finished: current.finished.checked_sub(previous.finished)? as f64,
        ..CounterDelta::default()
    })
}

struct Extremes {
    min: f64,
    max: f64,
}

impl Extremes {
    fn of(values: impl Iterator<Item = f64> + Clone) -> Self {
        Self {
            min: values.clone().fold(f64::INFINITY, f64::min),
            max: values.fold(f64::NEG_INFINITY, f64::max),
        }
    }
}

/// Corrects the broker's counts with what the workers report of their messages.
#[derive(Default)]
struct Corrections {
    /// Messages that are unacked but not yet due. They count as delivered when they are due.
    scheduled: f64,
    /// Messages that are acked but not yet finished.
    acked_early: f64,
    /// Corrections that were larger than their delta, and are subtracted from the next one.
    delivered_carry: f64,
    finished_carry: f64,
    counters_changed_at: Time,
}

impl Corrections {
    fn apply(&mut self, now: Time, delta: CounterDelta, reading: &QueueReading) -> CounterDelta {
        if delta.delivered + delta.finished > 0.0 {
            self.counters_changed_at = now;
        } else if delta.lag.is_some_and(|lag| now - self.counters_changed_at < lag) {
            // The counters may not yet include the messages that the workers report.
            return CounterDelta { in_flight: self.in_flight(delta.in_flight), ..delta };
        }
        let scheduled = (reading.not_due_in_workers as f64).min(delta.in_flight);
        let acked_early =
            (reading.reported_in_flight as f64 - (delta.in_flight - scheduled)).max(0.0);
        let delivered = delta.delivered - (scheduled - self.scheduled) - self.delivered_carry;
        let finished = delta.finished - (acked_early - self.acked_early) - self.finished_carry;
        self.scheduled = scheduled;
        self.acked_early = acked_early;
        self.delivered_carry = (-delivered).max(0.0);
        self.finished_carry = (-finished).max(0.0);

        let has_counters = delta.lag.is_some();
        CounterDelta {
            delivered: if has_counters { delivered.max(0.0) } else { 0.0 },
            finished: if has_counters { finished.max(0.0) } else { 0.0 },
            in_flight: self.in_flight(delta.in_flight),
            ..delta
        }
    }

    fn in_flight(&self, unacked: f64) -> f64 {
        (unacked - self.scheduled).max(0.0) + self.acked_early
    }
}
