//! Learns how long a message takes, how much that varies, and how many a worker handles at once.
//!
//! The mean is busy time divided by finished messages. Busy time depends on the concurrency, which
//! no broker shows, so it is added up for each candidate concurrency. The candidate that best
//! predicts the number of finished messages is used. The variance of service time follows from how
//! much the throughput of a busy pool varies.
//!
//! "Variance" here is always relative: the variance divided by the square of the mean.
//!
//! The estimator is stored in a pool's checkpoint, so the serialized names in it must not change.

use serde::{Deserialize, Serialize};

use crate::model::{STATS_INTERVAL, Seconds, ServiceModel};

const CONCURRENCIES: [f64; 14] = [1., 2., 3., 4., 6., 8., 12., 16., 24., 32., 48., 64., 128., 256.];
/// The mean covers this many messages or this many seconds, whichever is more.
const HISTORY_MESSAGES: f64 = 300.0;
const HISTORY_TIME: Seconds = 30.0;
const MIN_MEAN: Seconds = 1e-5;
/// How many samples the averages of the prefetch and of the variance cover.
const PREFETCH_SAMPLES: f64 = 4.0;
const VARIANCE_SAMPLES: f64 = 200.0;

/// The workload has changed if the time for the last `CHANGE_MESSAGES` is `CHANGE_DEVIATIONS`
/// standard deviations from the prediction. The history then weighs only `HISTORY_AFTER_CHANGE`
/// messages.
const CHANGE_MESSAGES: f64 = 100.0;
const CHANGE_DEVIATIONS: f64 = 2.5;
const HISTORY_AFTER_CHANGE: f64 = 15.0;
/// A prediction is checked only if it rests on more messages than this.
const MIN_MESSAGES_TO_PREDICT: f64 = 10.0;

/// The variance that is assumed until it is measured, and how many samples that assumption weighs.
const PRIOR_VARIANCE: f64 = 0.6;
const PRIOR_WEIGHT: f64 = 10.0;
const MIN_VARIANCE: f64 = 0.01;
const MAX_VARIANCE: f64 = 4.0;

/// The share of a candidate's error that is kept from one window to the next.
const ERROR_DECAY: f64 = 0.99;
const MAX_WINDOW_ERROR: f64 = 100.0;
/// A candidate is as good as the best if its error is within this factor and this margin.
const ERROR_TOLERANCE_FACTOR: f64 = 1.2;
const ERROR_TOLERANCE_MARGIN: f64 = 2.0;

/// The workers and the messages that they hold, at one time.
#[derive(Clone, Copy, Default)]
pub(super) struct Occupancy {
    pub held: f64,
    pub total_workers: f64,
    pub draining: f64,
    /// Messages are ready, so every worker holds as many as it can.
    pub full: bool,
}

impl Occupancy {
    /// How many of the held messages are being processed, and are not just prefetched.
    pub fn in_service(&self, concurrency: f64) -> f64 {
        self.held.min((self.total_workers + self.draining) * concurrency)
    }
}

/// What the workers did between two changes of the counters.
pub(super) struct WorkSample {
    pub span: Seconds,
    /// The time in which all workers were busy.
    pub full_span: Seconds,
    /// The worker-seconds in `full_span`, of consuming workers and of draining workers.
    pub full_work: Seconds,
    pub draining_work: Seconds,
    pub finished: f64,
    /// Without counters, `finished` is only the decrease of the depth, which arrivals can mask.
    pub has_counters: bool,
    pub before: Occupancy,
    pub after: Occupancy,
}

impl WorkSample {
    /// Message-seconds of service, if each worker handles `concurrency` messages at once.
    fn busy_time(&self, concurrency: f64) -> Seconds {
        /// The assumed utilization in a lull between two times at which all workers were busy.
        const LULL_UTILIZATION: f64 = 0.75;
        let before = self.before.in_service(concurrency);
        let after = self.after.in_service(concurrency);
        let in_service_when_not_full = match (self.before.full, self.after.full) {
            _ if !self.has_counters => 0.0,
            (false, false) => (before + after) / 2.0,
            (false, true) => before,
            (true, false) => after,
            (true, true) => LULL_UTILIZATION * (before + after) / 2.0,
        };
        self.full_work * concurrency
            + self.draining_work
            + (self.span - self.full_span) * in_service_when_not_full
    }
}

/// Busy time and finished messages, as they are for one candidate concurrency.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct WorkTotals {
    busy: Seconds,
    #[serde(rename = "done")]
    finished: f64,
}

impl WorkTotals {
    /// How many messages are finished in this much busy time.
    fn predict(&self, busy: Seconds) -> f64 {
        const MIN_BUSY_TIME: Seconds = 1e-9;
        busy * self.finished / self.busy.max(MIN_BUSY_TIME)
    }
}

/// A predicted number of finished messages, and the actual number.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Prediction {
    predicted: f64,
    #[serde(rename = "done")]
    actual: f64,
}

impl Prediction {
    /// The variance of service time that the error implies, beyond what is `explained`. It allows
    /// for the uncertainty of the `history` that the prediction rests on.
    fn implied_variance(&self, history: WorkTotals, explained: f64) -> f64 {
        let scale = self.predicted * (1.0 + self.predicted / history.finished) + 1.0;
        ((self.actual - self.predicted).powi(2) - explained) / scale
    }
}

/// The period over which the candidates' predictions are next compared.
#[derive(Clone, Default, Serialize, Deserialize)]
struct EvaluationWindow {
    span: Seconds,
    /// The part of `span` in which some worker was not known to be busy.
    #[serde(rename = "slack")]
    idle_span: Seconds,
}

/// How well one of `CONCURRENCIES` explains the observations.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct ConcurrencyFit {
    #[serde(rename = "past")]
    history: WorkTotals,
    window: WorkTotals,
    error: f64,
}

/// A mean in which older samples weigh exponentially less.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct DecayingMean {
    sum: f64,
    weight: f64,
}

impl DecayingMean {
    /// The mean covers about the last `samples` values.
    fn add(&mut self, value: f64, samples: f64) {
        let decay = 1.0 - 1.0 / samples;
        *self = Self { sum: self.sum * decay + value, weight: self.weight * decay + 1.0 };
    }

    fn mean(&self) -> Option<f64> {
        (self.weight > 0.0).then(|| self.sum / self.weight)
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct ServiceTimeEstimator {
    fits: [ConcurrencyFit; CONCURRENCIES.len()],
    #[serde(rename = "best")]
    best_fit: usize,
    window: EvaluationWindow,
    recent: Prediction,
    finished_any: bool,
    /// How many messages a worker holds when it is full.
    prefetch: DecayingMean,
    /// The most messages that a worker has held. It stands in for `prefetch` until one is full.
    most_held: f64,
    /// The mean number of messages in service in the last window, if all workers were always busy.
    #[serde(rename = "last_crew")]
    last_in_service: Option<f64>,
    variance: DecayingMean,
    /// The means of the reported service times and of their squares.
    #[serde(rename = "reports")]
    reported_moments: [DecayingMean; 2],
    #[serde(rename = "service")]
    model: Option<ServiceModel>,
}

impl ServiceTimeEstimator {
    pub fn model(&self) -> Option<ServiceModel> {
        self.model
    }

    /// Messages a second from one busy worker, or zero while that is unknown.
    pub fn throughput(&self) -> f64 {
        self.model.map_or(0.0, |model| model.throughput())
    }

    pub fn concurrency(&self) -> f64 {
        let concurrency = CONCURRENCIES[self.best_fit];
        self.prefetch().map_or(concurrency, |prefetch| concurrency.min(prefetch))
    }

    /// How many messages this many full workers have prefetched and not started.
    pub fn buffered_when_full(&self, total_workers: f64) -> Option<f64> {
        Some(total_workers * (self.prefetch()? - self.concurrency()))
    }

    fn prefetch(&self) -> Option<f64> {
        self.prefetch.mean().map(|held| held.round().max(1.0))
    }

    /// Takes in a service time that a worker has reported.
    pub fn record_report(&mut self, time: Seconds) {
        let [times, squares] = &mut self.reported_moments;
        times.add(time, HISTORY_MESSAGES);
        squares.add(time * time, HISTORY_MESSAGES);
    }

    pub fn observe(&mut self, work: &WorkSample) {
        let WorkSample { before, after, .. } = *work;
        // Without counters, the messages that a new worker takes would look finished.
        let misleading = !work.has_counters && after.total_workers > before.total_workers;
        let idle = work.finished + work.full_span + before.held + after.held == 0.0;
        if misleading || idle {
            return;
        }
        let holders = after.total_workers + after.draining;
        if after.full && after.held > 0.0 {
            self.prefetch.add(after.held / holders, PREFETCH_SAMPLES);
        }
        // A message in progress has used busy time too, so it counts as partly finished. If all
        // messages take equally long, it is half finished on average. If their times vary as widely
        // as their mean, the time that it has used says nothing about the time that is left.
        let finished_share = ((1.0 - self.variance()) / 2.0).max(0.0);
        self.most_held = self.most_held.max((after.held / holders.max(1.0)).round());
        let max_concurrency = self.prefetch().unwrap_or(self.most_held.max(1.0));
        for (fit, concurrency) in self.fits.iter_mut().zip(CONCURRENCIES) {
            let concurrency =
                if work.full_span > 0.0 { concurrency.min(max_concurrency) } else { concurrency };
            let newly_in_service = after.in_service(concurrency) - before.in_service(concurrency);
            fit.window.busy += work.busy_time(concurrency);
            fit.window.finished += work.finished + finished_share * newly_in_service;
        }
        self.finished_any |= work.finished > 0.0;
        self.window.span += work.span;
        let uncounted_span = if work.has_counters { 0.0 } else { work.span };
        self.window.idle_span += work.span - work.full_span + uncounted_span;
        let mean = self.model.map_or(f64::INFINITY, |model| model.mean);
        if self.window.span >= STATS_INTERVAL.max(mean) {
            self.close_window(mean);
        }
        self.model = self.estimate(work.has_counters);
    }

    fn close_window(&mut self, mean: Seconds) {
        /// Busy time is only sampled while workers are idle, and the sampling error would look like
        /// variance. A window with a larger idle share is therefore not checked.
        const MAX_IDLE_SHARE: f64 = 0.25;
        /// A change of workload is tested against at least this variance.
        const MIN_TESTED_VARIANCE: f64 = 0.3;
        /// The variance is sampled only if the pool's size changed by less than this share.
        const MAX_SIZE_CHANGE: f64 = 0.25;
        /// One sample counts for at most this many times the present variance.
        const MAX_SAMPLE_FACTOR: f64 = 12.0;

        let EvaluationWindow { span, idle_span } = std::mem::take(&mut self.window);
        let ConcurrencyFit { history, window, .. } = self.fits[self.best_fit];
        let prediction = Prediction {
            predicted: history.predict(window.busy),
            actual: window.finished.max(0.0),
        };
        let mut decay = (-(prediction.actual / HISTORY_MESSAGES).min(span / HISTORY_TIME)).exp();
        let in_service = window.busy / span;
        let always_busy = idle_span == 0.0;
        let last_in_service = self.last_in_service;
        self.last_in_service = always_busy.then_some(in_service);

        if history.finished > MIN_MESSAGES_TO_PREDICT && idle_span < span * MAX_IDLE_SHARE {
            let variance = self.variance().max(MIN_TESTED_VARIANCE);
            let recent_decay = (-prediction.predicted / CHANGE_MESSAGES).exp();
            self.recent.predicted = self.recent.predicted * recent_decay + prediction.predicted;
            self.recent.actual = self.recent.actual * recent_decay + prediction.actual;
            if self.recent.implied_variance(history, 0.0) > CHANGE_DEVIATIONS.powi(2) * variance {
                decay = decay.min(HISTORY_AFTER_CHANGE / history.finished);
                self.recent = Prediction::default();
            }
            let same_size = last_in_service
                .is_some_and(|last| (in_service / last - 1.0).abs() < MAX_SIZE_CHANGE);
            if always_busy && span >= mean && same_size {
                // Each unfinished message adds a variance of about a sixth.
                let sample = prediction.implied_variance(history, in_service / 6.0);
                self.variance.add(sample.min(MAX_SAMPLE_FACTOR * variance), VARIANCE_SAMPLES);
            }
        }
        for fit in &mut self.fits {
            let squared_error =
                (fit.history.predict(fit.window.busy) - fit.window.finished).powi(2);
            let error = if history.finished > 0.0 {
                squared_error / (prediction.actual + 1.0)
            } else {
                0.0
            };
            fit.error = ERROR_DECAY * fit.error + error.min(MAX_WINDOW_ERROR);
            fit.history.busy = decay * fit.history.busy + fit.window.busy;
            fit.history.finished = (decay * fit.history.finished + fit.window.finished).max(0.0);
            fit.window = WorkTotals::default();
        }
        // The lowest concurrency that fits is chosen: one that is too low only costs workers, but
        // one that is too high misses the SLA.
        let least_error = self.fits.iter().map(|fit| fit.error).fold(f64::INFINITY, f64::min);
        let tolerated = ERROR_TOLERANCE_FACTOR * least_error + ERROR_TOLERANCE_MARGIN;
        self.best_fit = self.fits.iter().position(|fit| fit.error <= tolerated).unwrap_or(0);
    }

    fn variance(&self) -> f64 {
        /// Workers that hold this many times their concurrency have a prefetch buffer, in which a
        /// message can be stuck behind a slow one. That raises the prior by `BUFFER_FACTOR`.
        const BUFFER_THRESHOLD: f64 = 1.5;
        const BUFFER_FACTOR: f64 = 2.0;
        let has_buffer = self.most_held > BUFFER_THRESHOLD * self.concurrency();
        let prior = if has_buffer { BUFFER_FACTOR * PRIOR_VARIANCE } else { PRIOR_VARIANCE };
        let [times, squares] = self.reported_moments;
        let variance = match times.mean().zip(squares.mean()) {
            Some((mean, mean_square)) if mean > 0.0 && times.weight > PRIOR_WEIGHT => {
                mean_square / mean / mean - 1.0
            }
            _ => (self.variance.sum + prior * PRIOR_WEIGHT) / (self.variance.weight + PRIOR_WEIGHT),
        };
        variance.clamp(MIN_VARIANCE, MAX_VARIANCE)
    }

    fn estimate(&self, has_counters: bool) -> Option<ServiceModel> {
        let ConcurrencyFit { history, window, .. } = self.fits[self.best_fit];
        let busy = history.busy + window.busy;
        let finished = history.finished + window.finished;
        let measured = (self.finished_any && busy > 0.0).then(|| busy / finished.max(1.0));
        let [reported, _] = self.reported_moments;
        let mean =
            if has_counters { measured.or(reported.mean()) } else { reported.mean().or(measured) };
        Some(ServiceModel {
            mean: mean?.max(MIN_MEAN),
            spread: self.variance().ln_1p().sqrt(),
            concurrency: self.concurrency(),
            prefetch: self.prefetch().unwrap_or(self.most_held).max(self.concurrency()),
        })
    }
}
