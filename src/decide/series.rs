//! Reduces the samples of a rule's metric to one number, in two stages.
//!
//! A *grain* is a fixed period of a few seconds. The samples in each grain are reduced with the
//! signal's `statistic`, and the grains in its window with its `aggregate`.

use super::sliding_window::{SlidingWindow, merge};
use crate::{
    config::Signal,
    measure::LatencyHistogram,
    model::{Builtin, Metric, Sample, Seconds, Statistic, Summary, Time},
};

/// A metric that has had no sample for less than this is late, and not yet missing.
const GRACE_PERIOD: Seconds = 10.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum SignalValue {
    /// The aggregate of the window, before any division by workers.
    Known(f64),
    /// No grain is complete yet, or the metric is late.
    Measuring,
    Missing,
}

#[derive(Default)]
pub(super) struct SignalSeries {
    /// The index of the grain that is being filled, counted from `Time::START`.
    open_grain: u64,
    /// The samples in the open grain or, for a metric of critical time, the critical times in it.
    samples: Option<Summary>,
    critical_times: Option<LatencyHistogram>,
    /// One sample a second is taken, so that totals and counts do not depend on the tick rate.
    last_sampled_second: Option<u64>,
    /// The values of the closed grains.
    window: SlidingWindow,
    /// The second since which the metric has been observed.
    observed_since: Option<u64>,
    last_grain_closed_at: Option<Time>,
    absent_since: Option<Time>,
}

impl SignalSeries {
    /// Takes in a sample. If that closes a grain, the grain's value is multiplied by `factor`.
    pub fn read(&mut self, now: Time, signal: &Signal, sample: Sample, factor: f64) -> SignalValue {
        let second = (now - Time::START) as u64;
        let grain = second / signal.grain.as_secs();
        // Critical times that become known now belong to the time that has just passed, so they
        // are added before the grain is closed.
        if let Sample::Times(metrics) = sample {
            self.critical_times.get_or_insert_default().add(&metrics.new_critical_times);
        }
        if grain != self.open_grain {
            self.close_grain(now, signal, sample, factor);
            let grains_in_window = signal.window.as_secs() / signal.grain.as_secs();
            self.window.drop_before(grain.saturating_sub(grains_in_window));
            if self.window.summary().is_none() {
                self.observed_since = None;
            }
            self.open_grain = grain;
        }
        match sample {
            Sample::Missing => return self.record_absence(now, signal),
            Sample::Values(values) if self.last_sampled_second != Some(second) => {
                self.last_sampled_second = Some(second);
                self.samples = merge(self.samples, Some(values));
            }
            Sample::Values(_) | Sample::Times(_) => {}
        }
        self.absent_since = None;
        self.observed_since.get_or_insert(second);
        match self.window.summary() {
            Some(grains) => SignalValue::Known(grains.get(signal.aggregate)),
            None => SignalValue::Measuring,
        }
    }

    /// Lets time pass while no sample is expected. The metric does not become missing by this.
    pub fn skip(&mut self, now: Time, signal: &Signal, factor: f64) {
        self.absent_since = None;
        self.read(now, signal, Sample::Missing, factor);
    }

    fn record_absence(&mut self, now: Time, signal: &Signal) -> SignalValue {
        // A gap would look like a low total, so a total needs a whole window without one.
        if signal.statistic == Statistic::Total || signal.aggregate == Statistic::Total {
            self.observed_since = None;
        }
        let absent_for = now - *self.absent_since.get_or_insert(now);
        if absent_for < GRACE_PERIOD { SignalValue::Measuring } else { SignalValue::Missing }
    }

    fn close_grain(&mut self, now: Time, signal: &Signal, sample: Sample, factor: f64) {
        let samples = if let Some(critical_times) = self.critical_times.take()
            && let Some(percentile) = critical_time_percentile(&signal.metric)
            && let Sample::Times(metrics) = sample
        {
            critical_times.close(percentile, metrics).map(Summary::of)
        } else {
            self.samples.take()
        };
        if let Some(samples) = samples {
            self.window.push(self.open_grain, samples.get(signal.statistic) * factor);
            self.last_grain_closed_at = Some(now);
        }
    }

    /// Whether the metric has been observed since the start of the window.
    pub fn covers_window(&self, signal: &Signal) -> bool {
        let window_end = self.open_grain * signal.grain.as_secs();
        self.observed_since.is_some_and(|since| since + signal.window.as_secs() <= window_end)
    }

    /// Whether a grain was closed after `time`. Without a time, any closed grain counts.
    pub fn has_grain_after(&self, time: Option<Time>) -> bool {
        let Some(closed_at) = self.last_grain_closed_at else { return false };
        time.is_none_or(|time| closed_at > time)
    }
}

fn critical_time_percentile(metric: &Metric) -> Option<f64> {
    match *metric {
        Metric::Own(Builtin::CriticalTime(percentile))
        | Metric::Pool(_, Builtin::CriticalTime(percentile))
        | Metric::Queue(_, Builtin::CriticalTime(percentile)) => Some(percentile),
        _ => None,
    }
}
