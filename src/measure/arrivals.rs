//! The arrival rate, over each of the periods for which it is needed.

use serde::{Deserialize, Serialize};

use super::rate::RateEstimator;
use crate::model::{ArrivalInterval, STATS_INTERVAL, Seconds, Time, Traffic};

/// The time constants of the three moving averages.
const SHORT_TIME_CONSTANT: Seconds = 15.0;
const MEDIUM_TIME_CONSTANT: Seconds = 200.0;
const LONG_TIME_CONSTANT: Seconds = 1200.0;
/// The sustained rate is the lower of the rates in the last two windows of at least this length.
const SUSTAINED_WINDOW: Seconds = STATS_INTERVAL / 2.0;
/// A lower rate, in messages a second, is no traffic at all.
const NEGLIGIBLE_RATE: f64 = 1e-9;

#[derive(Default)]
pub(super) struct ArrivalEstimator {
    current: RateEstimator,
    /// The window that is being filled, and the rates of the two before it.
    open_window: ArrivalInterval,
    window_rates: [f64; 2],
    pub averages: ArrivalAverages,
}

/// Moving averages of the arrival rate. They are stored in a pool's checkpoint.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ArrivalAverages {
    #[serde(rename = "recent")]
    short: MovingAverage,
    #[serde(rename = "usual")]
    medium: MovingAverage,
    /// How far `short` is from `medium`, averaged over the same time as `long`.
    #[serde(rename = "stray")]
    deviation: MovingAverage,
    long: MovingAverage,
}

/// An exponential moving average of a rate. It is a plain mean until it has covered its time
/// constant, so it has no bias at the start.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct MovingAverage {
    value: f64,
    span: Seconds,
}

impl MovingAverage {
    fn add(&mut self, amount: f64, span: Seconds, time_constant: Seconds) {
        self.span = (self.span + span).min(time_constant.max(span));
        self.value += (amount - self.value * span) / self.span;
    }
}

impl ArrivalEstimator {
    /// Takes in arrivals, whether counted by the broker or inferred from the queue's depth.
    pub fn record(&mut self, arrivals: &[ArrivalInterval]) {
        for &interval in arrivals {
            self.averages.add(interval);
            self.open_window.span += interval.span;
            self.open_window.count += interval.count;
            if self.open_window.span >= SUSTAINED_WINDOW {
                let window = std::mem::take(&mut self.open_window);
                self.window_rates = [self.window_rates[1], window.count / window.span];
            }
        }
    }

    /// Updates the current rate. Users see that rate, so it rests on the broker's counters alone.
    pub fn record_counted(&mut self, until: Time, arrivals: &[ArrivalInterval]) {
        self.current.add(until, arrivals.iter().map(|interval| interval.count).sum());
    }

    pub fn current_rate(&self) -> Option<f64> {
        self.current.per_second()
    }

    pub fn traffic(&self) -> Traffic {
        let ArrivalAverages { medium, deviation, long, .. } = &self.averages;
        let has_traffic = long.value > NEGLIGIBLE_RATE;
        Traffic {
            sustained_rate: self.window_rates[0].min(self.window_rates[1]),
            average_rate: medium.value,
            burstiness: if has_traffic { deviation.value / long.value } else { 1.0 },
        }
    }
}

impl ArrivalAverages {
    fn add(&mut self, ArrivalInterval { span, count }: ArrivalInterval) {
        if span <= 0.0 {
            return;
        }
        self.short.add(count, span, SHORT_TIME_CONSTANT);
        self.medium.add(count, span, MEDIUM_TIME_CONSTANT);
        let deviation = (self.short.value - self.medium.value).abs();
        self.deviation.add(deviation * span, span, LONG_TIME_CONSTANT);
        self.long.add(count, span, LONG_TIME_CONSTANT);
    }
}
