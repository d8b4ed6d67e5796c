//! Learns how long a message takes, how much that varies, and how many a worker handles at once.
//!
//! The mean is busy time over messages finished. Busy time depends on the concurrency, which no
//! broker shows, so it is added up for each likely one, and the one that best predicts how many
//! are finished wins. The spread shows in how much a busy pool's output varies.

use serde::{Deserialize, Serialize};

use crate::model::{STATS_INTERVAL, Seconds, ServiceModel};

const CONCURRENCIES: [f64; 14] = [1., 2., 3., 4., 6., 8., 12., 16., 24., 32., 48., 64., 128., 256.];
/// The mean rests on this many messages or this many seconds, whichever is more.
const MEMORY: (f64, Seconds) = (300.0, 30.0);
/// When the output of this many messages is this many standard deviations from the prediction,
/// the work has changed, and the past then weighs only as much as this many.
const RECENT: f64 = 100.0;
const SURPRISE: f64 = 2.5;
const FRESH_START: f64 = 15.0;
/// The variance of service time over its mean squared, until measured, and that guess's weight.
const USUAL_VARIANCE: (f64, f64) = (0.6, 10.0);

/// The workers and what they hold, at one moment.
#[derive(Clone, Copy, Default)]
pub(super) struct Load {
    pub held: f64,
    pub total_workers: f64,
    pub draining: f64,
    /// Messages are ready, so every worker holds all it can.
    pub full: bool,
}

impl Load {
    pub fn in_service(&self, concurrency: f64) -> f64 {
        self.held.min((self.total_workers + self.draining) * concurrency)
    }
}

/// What the workers did between two counts.
pub(super) struct Work {
    pub span: Seconds,
    /// The time in which all were busy, and the worker-seconds in it.
    pub full_span: Seconds,
    pub full_work: Seconds,
    pub draining_work: Seconds,
    pub finished: f64,
    /// Otherwise `finished` is only how far the queue fell, which arrivals can mask.
    pub counted: bool,
    pub ends: [Load; 2],
}

impl Work {
    /// Message-seconds of service, if each worker handles `concurrency` at once.
    fn busy(&self, concurrency: f64) -> Seconds {
        let [first, last] = self.ends.map(|end| end.in_service(concurrency));
        let otherwise = match self.ends.map(|end| end.full) {
            _ if !self.counted => 0.0,
            [false, false] => (first + last) / 2.0,
            [false, true] => first,
            [true, false] => last,
            [true, true] => 0.75 * (first + last) / 2.0,
        };
        self.full_work * concurrency + self.draining_work + (self.span - self.full_span) * otherwise
    }
}

/// Busy time and finished messages, if one concurrency is the true one.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Tally {
    busy: Seconds,
    done: f64,
}

impl Tally {
    /// How many are finished in this much busy time.
    fn predict(&self, busy: Seconds) -> f64 {
        busy * self.done / self.busy.max(1e-9)
    }
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Output {
    predicted: f64,
    done: f64,
}

impl Output {
    /// The variance of service time that the miss suggests, beyond what is `explained`. The
    /// prediction is itself only as sure as the `past` that it rests on.
    fn variance(&self, past: Tally, explained: f64) -> f64 {
        let scale = self.predicted * (1.0 + self.predicted / past.done) + 1.0;
        ((self.done - self.predicted).powi(2) - explained) / scale
    }
}

/// The stretch of time that is judged next.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Window {
    span: Seconds,
    /// How much of it some worker was not known to be busy.
    slack: Seconds,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Fit {
    past: Tally,
    window: Tally,
    error: f64,
}

/// A mean that forgets.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Average {
    sum: f64,
    weight: f64,
}

impl Average {
    fn add(&mut self, value: f64, memory: f64) {
        let keep = 1.0 - 1.0 / memory;
        *self = Self { sum: self.sum * keep + value, weight: self.weight * keep + 1.0 };
    }

    fn mean(&self) -> Option<f64> {
        (self.weight > 0.0).then(|| self.sum / self.weight)
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Learner {
    fits: [Fit; CONCURRENCIES.len()],
    best: usize,
    window: Window,
    recent: Output,
    finished_any: bool,
    /// How many messages a worker holds when it has all it can take.
    prefetch: Average,
    /// The most that one has been seen to hold, for while they have never been full.
    most_held: f64,
    /// The workers in the last window, if all were busy throughout it.
    last_crew: Option<f64>,
    variance: Average,
    /// Reported service times, and their squares.
    reports: [Average; 2],
    service: Option<ServiceModel>,
}

impl Learner {
    pub fn service(&self) -> Option<ServiceModel> {
        self.service
    }

    pub fn concurrency(&self) -> f64 {
        self.within_prefetch(CONCURRENCIES[self.best])
    }

    /// How many messages this many full workers hold and have not begun.
    pub fn buffer_of(&self, total_workers: f64) -> Option<f64> {
        Some(total_workers * (self.prefetch()? - self.concurrency()))
    }

    fn prefetch(&self) -> Option<f64> {
        self.prefetch.mean().map(|held| held.round().max(1.0))
    }

    fn within_prefetch(&self, concurrency: f64) -> f64 {
        self.prefetch().map_or(concurrency, |prefetch| concurrency.min(prefetch))
    }

    pub fn reported(&mut self, time: Seconds) {
        self.reports[0].add(time, MEMORY.0);
        self.reports[1].add(time * time, MEMORY.0);
    }

    pub fn observe(&mut self, work: &Work) {
        let [before, after] = work.ends;
        // Without counters, what a new worker takes would pass for finished.
        let misleading = !work.counted && after.total_workers > before.total_workers;
        if misleading || work.finished + work.full_span + before.held + after.held == 0.0 {
            return;
        }
        if after.full && after.held > 0.0 {
            self.prefetch.add(after.held / (after.total_workers + after.draining), 4.0);
        }
        // A message in progress has had busy time too. If all take as long, it is half done; if
        // their times vary as widely as their mean, having begun says nothing of the end.
        let progress = ((1.0 - self.variance()) / 2.0).max(0.0);
        self.most_held = self
            .most_held
            .max((after.held / (after.total_workers + after.draining).max(1.0)).round());
        let most = self.prefetch().unwrap_or(self.most_held.max(1.0));
        for (fit, concurrency) in self.fits.iter_mut().zip(CONCURRENCIES) {
            let concurrency =
                if work.full_span > 0.0 { concurrency.min(most) } else { concurrency };
            let begun = after.in_service(concurrency) - before.in_service(concurrency);
            fit.window.busy += work.busy(concurrency);
            fit.window.done += work.finished + progress * begun;
        }
        self.finished_any |= work.finished > 0.0;
        self.window.span += work.span;
        self.window.slack +=
            work.span - work.full_span + if work.counted { 0.0 } else { work.span };
        let mean = self.service.map_or(f64::INFINITY, |service| service.mean);
        if self.window.span >= STATS_INTERVAL.max(mean) {
            self.close_window(mean);
        }
        self.service = self.conclude(work.counted);
    }

    fn close_window(&mut self, mean: Seconds) {
        let Window { span, slack } = std::mem::take(&mut self.window);
        let Fit { past, window, .. } = self.fits[self.best];
        let output = Output { predicted: past.predict(window.busy), done: window.done.max(0.0) };
        let mut keep = (-(output.done / MEMORY.0).min(span / MEMORY.1)).exp();
        let readiness = window.busy / span;
        let last_crew = std::mem::replace(&mut self.last_crew, (slack == 0.0).then_some(readiness));
        // Busy time is only sampled while workers are idle, which would pass for variance.
        if past.done > 10.0 && slack < span / 4.0 {
            let variance = self.variance().max(0.3);
            let fade = (-output.predicted / RECENT).exp();
            self.recent.predicted = self.recent.predicted * fade + output.predicted;
            self.recent.done = self.recent.done * fade + output.done;
            if self.recent.variance(past, 0.0) > SURPRISE.powi(2) * variance {
                keep = keep.min(FRESH_START / past.done);
                self.recent = Output::default();
            }
            let same_crew = last_crew.is_some_and(|last| (readiness / last - 1.0).abs() < 0.25);
            if slack == 0.0 && span >= mean && same_crew {
                // Each worker's unfinished message adds a variance of about a sixth.
                self.variance
                    .add(output.variance(past, readiness / 6.0).min(12.0 * variance), 200.0);
            }
        }
        for fit in &mut self.fits {
            let miss = (fit.past.predict(fit.window.busy) - fit.window.done).powi(2);
            let error = if past.done > 0.0 { miss / (output.done + 1.0) } else { 0.0 };
            fit.error = 0.99 * fit.error + error.min(100.0);
            fit.past.busy = keep * fit.past.busy + fit.window.busy;
            fit.past.done = (keep * fit.past.done + fit.window.done).max(0.0);
            fit.window = Tally::default();
        }
        // Assuming too little concurrency costs workers, and too much costs the SLA.
        let least = self.fits.iter().map(|fit| fit.error).fold(f64::INFINITY, f64::min);
        self.best = self.fits.iter().position(|fit| fit.error <= 1.2 * least + 2.0).unwrap_or(0);
    }

    /// The variance of service time over its mean squared.
    fn variance(&self) -> f64 {
        let (usual, weight) = USUAL_VARIANCE;
        // With prefetch, a message can also be stuck behind a slow one.
        let usual = if self.most_held > 1.5 * self.concurrency() { 2.0 * usual } else { usual };
        let [times, squares] = self.reports;
        let variance = match times.mean().zip(squares.mean()) {
            Some((mean, square)) if mean > 0.0 && times.weight > weight => {
                square / mean / mean - 1.0
            }
            _ => (self.variance.sum + usual * weight) / (self.variance.weight + weight),
        };
        variance.clamp(0.01, 4.0)
    }

    fn conclude(&self, counted: bool) -> Option<ServiceModel> {
        let Fit { past, window, .. } = self.fits[self.best];
        let busy = past.busy + window.busy;
        let measured =
            (self.finished_any && busy > 0.0).then(|| busy / (past.done + window.done).max(1.0));
        let reported = self.reports[0].mean().filter(|_| !counted || measured.is_none());
        Some(ServiceModel {
            mean: reported.or(measured)?.max(1e-5),
            spread: self.variance().ln_1p().sqrt(),
            concurrency: self.concurrency(),
            prefetch: self.prefetch().unwrap_or(self.most_held).max(self.concurrency()),
        })
    }
}
