//! Aggregation in two stages: samples become grains, and the grains of a window one number.

use super::window::{Window, join};
use crate::{
    config::Signal,
    measure::LatencyHistogram,
    model::{Builtin, Metric, Sample, Seconds, Statistic, Summary, Time},
};

/// A metric that has been away for less than this is late, and not yet missing.
const GRACE: Seconds = 10.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Level {
    /// The aggregate of the window, before any division by workers.
    Known(f64),
    Measuring,
    Missing,
}

#[derive(Default)]
pub(super) struct Series {
    /// Grains are numbered from the start of time. This one is being filled.
    grain: u64,
    samples: Option<Summary>,
    /// One sample a second is taken, so that totals and counts do not depend on who asks how often.
    sampled_second: Option<u64>,
    times: Option<LatencyHistogram>,
    window: Window,
    /// The second since which the metric has been watched.
    since: Option<u64>,
    closed_at: Option<Time>,
    absent_since: Option<Time>,
}

impl Series {
    /// Takes in a sample. The value of each grain is multiplied by `scale`.
    pub fn read(&mut self, now: Time, signal: &Signal, sample: Sample, scale: f64) -> Level {
        let second = (now - Time::START) as u64;
        let grain = second / signal.grain.as_secs();
        // Critical times that become known now belong to the time that has just passed.
        if let Sample::Times(metrics) = sample {
            self.times.get_or_insert_default().add(&metrics.finished);
        }
        if grain != self.grain {
            self.close(now, signal, sample, scale);
            self.window.forget_before(grain.saturating_sub(grains(signal)));
            self.since = self.since.filter(|_| self.window.summary().is_some());
            self.grain = grain;
        }
        match sample {
            Sample::Missing => {
                // A gap would pass for a low total.
                let sums = [signal.statistic, signal.aggregate].contains(&Statistic::Total);
                self.since.take_if(|_| sums);
                let away = now - *self.absent_since.get_or_insert(now);
                return if away < GRACE { Level::Measuring } else { Level::Missing };
            }
            Sample::Values(values) if self.sampled_second.replace(second) != Some(second) => {
                self.samples = join(self.samples, Some(values));
            }
            Sample::Values(_) | Sample::Times(_) => {}
        }
        self.absent_since = None;
        self.since.get_or_insert(second);
        self.window
            .summary()
            .map_or(Level::Measuring, |all| Level::Known(all.get(signal.aggregate)))
    }

    /// Begins anew the time after which an absent metric is missing.
    pub fn excuse(&mut self) {
        self.absent_since = None;
    }

    fn close(&mut self, now: Time, signal: &Signal, sample: Sample, scale: f64) {
        let percentile = match signal.metric {
            Metric::Own(Builtin::CriticalTime(percentile))
            | Metric::Pool(_, Builtin::CriticalTime(percentile))
            | Metric::Queue(_, Builtin::CriticalTime(percentile)) => Some(percentile),
            _ => None,
        };
        let samples = match (self.times.take().zip(percentile), sample) {
            (Some((times, percentile)), Sample::Times(metrics)) => {
                times.close(percentile, metrics).map(Summary::of)
            }
            _ => self.samples.take(),
        };
        if let Some(samples) = samples {
            self.window.push(self.grain, samples.get(signal.statistic) * scale);
            self.closed_at = Some(now);
        }
    }

    /// Whether the metric was watched from the start of the window.
    pub fn is_whole(&self, signal: &Signal) -> bool {
        let end = self.grain * signal.grain.as_secs();
        self.since.is_some_and(|since| since + signal.window.as_secs() <= end)
    }

    /// When the latest grain ended.
    pub fn closed_at(&self) -> Option<Time> {
        self.closed_at
    }
}

fn grains(signal: &Signal) -> u64 {
    signal.window.as_secs() / signal.grain.as_secs()
}
