//! Detects that something which the workers share, such as a database, is saturated: more workers
//! finish no more messages.
//!
//! Messages that became slower just as the pool grew look the same at first, but then the pool soon
//! catches up. If it does not, workers are removed step by step. If the throughput holds, those
//! workers were useless. If it falls at the first step, the suspicion was wrong.

use super::diagnosis::BottleneckDiagnosis;
use crate::model::{Bottleneck, Metrics, Seconds, Time};

/// Two throughputs differ significantly if their ratio is above this.
const SIGNIFICANT_RATIO: f64 = 1.2;
/// A measurement lasts at least this long, this many service times and this many messages, so that
/// a significant difference is not due to chance.
const MIN_MEASUREMENT_TIME: Seconds = 10.0;
const MIN_MEASUREMENT_SERVICE_TIMES: f64 = 3.0;
const MIN_MEASUREMENT_MESSAGES: f64 = 100.0;
/// A step down multiplies the worker count by this, and a step up divides it by this.
const STEP_FACTOR: f64 = 0.6;
/// Saturation is suspected if the pool has grown by this factor with hardly more throughput.
const SUSPICIOUS_GROWTH: f64 = 2.0;
/// The pool keeps up if it can clear its queue within this share of the limit. While it does, its
/// earlier sizes are forgotten after `HISTORY_TIME`.
const KEEPING_UP_SHARE: f64 = 0.5;
const HISTORY_TIME: Seconds = 60.0;
/// How long a saturated pool is held at its size before more workers are tried.
const HOLD_TIME: Seconds = 60.0;
/// How long saturation is not suspected again after a wrong suspicion.
const BACKOFF_TIME: Seconds = 600.0;

#[derive(Default)]
pub(super) struct SaturationDetector {
    /// The sizes that the pool has recently grown through, smallest first.
    growth: Vec<PastSize>,
    /// The last measured throughput, if it was too low to clear the queue within the limit.
    insufficient_throughput: Option<f64>,
    phase: SaturationPhase,
    /// The worker count that is being tried or held.
    cap: f64,
    /// The throughput at which the pool seems to be saturated, in messages a second.
    plateau: f64,
    meter: ThroughputMeter,
}

struct PastSize {
    workers: f64,
    /// The throughput of one worker when the pool last had this size, and when that was.
    worker_throughput: f64,
    at: Time,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum SaturationPhase {
    /// Saturation is not suspected.
    #[default]
    Watching,
    /// A suspicion was wrong, and no other is raised for a while.
    Backoff { remaining: Seconds },
    /// Fewer workers are being tried.
    Shrinking {
        /// The last count that kept the throughput up.
        sufficient: f64,
        /// Whether any step down has kept the throughput up.
        confirmed: bool,
    },
    /// The pool is held at the fewest workers that reach the plateau.
    Holding { remaining: Seconds },
    /// More workers than the `sufficient` count are being tried, in case the saturation has ended.
    Probing { sufficient: f64 },
}

impl SaturationDetector {
    /// `span` is the time since the last metrics, and `limit` is the limit on critical time.
    pub fn diagnose(
        &mut self,
        now: Time,
        span: Seconds,
        limit: Seconds,
        metrics: &Metrics,
    ) -> Option<BottleneckDiagnosis> {
        let service = metrics.service?;
        let workers = metrics.total_workers();
        let worker_throughput = service.throughput();
        while self.growth.pop_if(|size| size.workers >= workers).is_some() {}
        if metrics.waiting_count() <= workers * worker_throughput * limit * KEEPING_UP_SHARE {
            self.growth.retain(|size| now - size.at < HISTORY_TIME);
        }
        self.growth.push(PastSize { workers, worker_throughput, at: now });
        if let SaturationPhase::Backoff { remaining } | SaturationPhase::Holding { remaining } =
            &mut self.phase
        {
            *remaining -= span;
        }

        let is_resizing = workers > self.cap || !metrics.booting_for.is_empty();
        if metrics.ready == 0 {
            // With an empty queue, the throughput shows the arrivals and not the workers' capacity.
            self.meter = ThroughputMeter::default();
            self.insufficient_throughput = None;
            if self.is_suspected() {
                self.phase = SaturationPhase::Watching;
            }
        } else if is_resizing && self.is_suspected() {
            self.meter = ThroughputMeter::default();
        } else if let Some(measured) = self.meter.add(span, service.mean, metrics) {
            let is_insufficient = metrics.waiting_count() > measured.throughput * limit;
            let stays_behind = is_insufficient
                && self
                    .insufficient_throughput
                    .is_some_and(|previous| measured.throughput < previous * SIGNIFICANT_RATIO);
            self.insufficient_throughput = is_insufficient.then_some(measured.throughput);
            self.advance_phase(measured, workers, stays_behind);
        }
        self.is_suspected().then_some(BottleneckDiagnosis {
            bottleneck: Bottleneck::Saturated { rate: self.plateau, workers: self.cap as u32 },
            useful_workers: Some(self.cap),
        })
    }

    fn is_suspected(&self) -> bool {
        !matches!(self.phase, SaturationPhase::Watching | SaturationPhase::Backoff { .. })
    }

    /// `stays_behind` means that this measurement and the previous one were both too low for the
    /// queue, and that this one was not significantly higher.
    fn advance_phase(&mut self, measured: MeasuredThroughput, workers: f64, stays_behind: bool) {
        use SaturationPhase::{Backoff, Holding, Probing, Shrinking, Watching};
        let throughput = measured.throughput;
        let reaches_plateau = throughput * SIGNIFICANT_RATIO >= self.plateau;
        let exceeds_plateau = throughput > self.plateau * SIGNIFICANT_RATIO;
        match self.phase {
            Watching if stays_behind && self.growth_was_useless(measured) => {
                self.plateau = throughput;
                self.phase = Shrinking { sufficient: workers, confirmed: false };
                self.cap = step_down(measured.mean_workers.floor());
            }
            Backoff { remaining } if remaining <= 0.0 => self.phase = Watching,
            Shrinking { .. } if reaches_plateau && self.cap > 1.0 => {
                self.plateau = self.plateau.max(throughput);
                self.phase = Shrinking { sufficient: self.cap, confirmed: true };
                self.cap = step_down(self.cap);
            }
            Shrinking { .. } if reaches_plateau => self.hold_at(self.cap),
            Shrinking { sufficient, confirmed: true } => self.hold_at(sufficient),
            Shrinking { confirmed: false, .. } => self.phase = Backoff { remaining: BACKOFF_TIME },
            Holding { remaining } if remaining <= 0.0 || !reaches_plateau || exceeds_plateau => {
                self.plateau = throughput;
                self.phase = Probing { sufficient: self.cap };
                self.cap = (self.cap / STEP_FACTOR).ceil();
            }
            Probing { .. } if exceeds_plateau => self.phase = Watching,
            Probing { sufficient } => self.hold_at(sufficient),
            Watching | Backoff { .. } | Holding { .. } => {}
        }
    }

    fn hold_at(&mut self, workers: f64) {
        self.phase = SaturationPhase::Holding { remaining: HOLD_TIME };
        self.cap = workers;
    }

    /// Whether the pool has grown by `SUSPICIOUS_GROWTH` without significantly more throughput.
    fn growth_was_useless(&self, measured: MeasuredThroughput) -> bool {
        let smaller = 1.0..=measured.mean_workers / SUSPICIOUS_GROWTH;
        let Some(earlier) = self.growth.iter().rfind(|size| smaller.contains(&size.workers)) else {
            return false;
        };
        let worker_throughput = measured.throughput / measured.mean_workers;
        worker_throughput < earlier.worker_throughput * SIGNIFICANT_RATIO / SUSPICIOUS_GROWTH
    }
}

/// Removes at least one worker, but never the last.
fn step_down(workers: f64) -> f64 {
    (workers * STEP_FACTOR).ceil().min(workers - 1.0).max(1.0)
}

/// Measures the pool's throughput. The broker's counters change in steps, so a measurement begins
/// and ends at such a step.
#[derive(Default)]
struct ThroughputMeter {
    started: bool,
    span: Seconds,
    worker_seconds: f64,
    finished: f64,
}

#[derive(Clone, Copy)]
struct MeasuredThroughput {
    /// Messages a second from the whole pool.
    throughput: f64,
    mean_workers: f64,
}

impl ThroughputMeter {
    /// Returns the measurement once it is long enough, and then starts over.
    fn add(
        &mut self,
        span: Seconds,
        service_time: Seconds,
        metrics: &Metrics,
    ) -> Option<MeasuredThroughput> {
        let counters_changed = metrics.completed > 0.0;
        if !self.started {
            self.started = counters_changed;
            return None;
        }
        self.span += span;
        self.worker_seconds += span * metrics.total_workers();
        self.finished += metrics.completed;
        let min_span = MIN_MEASUREMENT_TIME.max(MIN_MEASUREMENT_SERVICE_TIMES * service_time);
        if !counters_changed || self.span < min_span || self.finished < MIN_MEASUREMENT_MESSAGES {
            return None;
        }
        let measured = MeasuredThroughput {
            throughput: self.finished / self.span,
            mean_workers: self.worker_seconds / self.span,
        };
        *self = Self::default();
        Some(measured)
    }
}
