//! Something that the workers share is saturated: more of them finish no more messages.
//!
//! Messages that became slower just as the pool grew look the same at first, but the pool soon
//! catches up. When it does not, workers are given back step
//! by step: if the output holds they were of no use, and if it falls at once the alarm was false.

use crate::model::{Bottleneck, Metrics, Seconds, Time};

/// A trial lasts at least this long and this many messages, so that a fifth shows above chance.
const TRIAL: (Seconds, f64) = (10.0, 100.0);
const CLEARLY: f64 = 1.2;
/// Each step takes the pool to this share of its size, or back.
const STEP: f64 = 0.6;
/// While the pool keeps up, a size that it had longer ago than this says nothing of now.
const LATELY: Seconds = 60.0;
/// How long the pool is held before more workers are tried, and left alone after a false alarm.
const HOLD: Seconds = 60.0;
const TRUCE: Seconds = 600.0;

#[derive(Default)]
pub(super) struct Saturation {
    /// The sizes that the pool has lately grown through.
    growth: Vec<Size>,
    /// The output of the last trial, if the line was too long for it.
    too_slow: Option<f64>,
    phase: Phase,
    /// The size that is being tried or held, and the output that it is compared with.
    size: f64,
    plateau: f64,
    trial: Trial,
}

struct Size {
    workers: f64,
    /// A worker's throughput when the pool last had this size, and when that was.
    pace: f64,
    at: Time,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    #[default]
    Watching,
    Truce(Seconds),
    /// The last size that kept the output up, and whether any step has.
    Shrinking {
        enough: f64,
        confirmed: bool,
    },
    Holding(Seconds),
    Probing {
        enough: f64,
    },
}

#[derive(Default)]
struct Trial {
    span: Seconds,
    work: Seconds,
    finished: f64,
    /// Counters move in steps, so a trial begins and ends with one.
    begun: bool,
}

impl Saturation {
    pub fn examine(
        &mut self,
        now: Time,
        span: Seconds,
        limit: Seconds,
        metrics: &Metrics,
    ) -> Option<(Bottleneck, Option<f64>)> {
        let (workers, pace) = (metrics.total_workers(), metrics.service?.throughput());
        while self.growth.pop_if(|size| size.workers >= workers).is_some() {}
        if metrics.waiting_count() <= workers * pace * limit / 2.0 {
            self.growth.retain(|size| now - size.at < LATELY);
        }
        self.growth.push(Size { workers, pace, at: now });
        if let Phase::Truce(left) | Phase::Holding(left) = &mut self.phase {
            *left -= span;
        }
        let resizing = workers > self.size || !metrics.booting_for.is_empty();
        if metrics.ready == 0 {
            // The output now shows the arrivals, not what the workers can do.
            (self.trial, self.too_slow) = (Trial::default(), None);
            self.phase = if self.is_suspected() { Phase::Watching } else { self.phase };
        } else if resizing && self.is_suspected() {
            self.trial = Trial::default();
        } else if let Some((rate, size)) = self.trial.add(span, metrics) {
            let too_slow = (metrics.waiting_count() > rate * limit).then_some(rate);
            let before = std::mem::replace(&mut self.too_slow, too_slow);
            let no_better =
                before.zip(too_slow).is_some_and(|(before, now)| now < before * CLEARLY);
            self.judge(rate, size, workers, no_better);
        }
        let trouble = Bottleneck::Saturated { rate: self.plateau, workers: self.size as u32 };
        self.is_suspected().then_some((trouble, Some(self.size)))
    }

    fn is_suspected(&self) -> bool {
        !matches!(self.phase, Phase::Watching | Phase::Truce(_))
    }

    /// The pool finished `rate` messages a second with `size` workers, on average.
    fn judge(&mut self, rate: f64, size: f64, total_workers: f64, no_better: bool) {
        let fewer = |size: f64| (size * STEP).ceil().min(size - 1.0).max(1.0);
        let holds = rate * CLEARLY >= self.plateau;
        (self.phase, self.size) = match self.phase {
            Phase::Watching => {
                // Twice the workers, and hardly more output.
                let half = self
                    .growth
                    .iter()
                    .rfind(|earlier| (1.0..=size / 2.0).contains(&earlier.workers));
                if !(no_better && half.is_some_and(|half| rate / size < half.pace * CLEARLY / 2.0))
                {
                    return;
                }
                self.plateau = rate;
                (Phase::Shrinking { enough: total_workers, confirmed: false }, fewer(size.floor()))
            }
            Phase::Truce(left) if left <= 0.0 => (Phase::Watching, self.size),
            Phase::Shrinking { .. } if holds && self.size > 1.0 => {
                self.plateau = self.plateau.max(rate);
                (Phase::Shrinking { enough: self.size, confirmed: true }, fewer(self.size))
            }
            Phase::Shrinking { .. } if holds => (Phase::Holding(HOLD), self.size),
            Phase::Shrinking { enough, confirmed: true } => (Phase::Holding(HOLD), enough),
            Phase::Shrinking { .. } => (Phase::Truce(TRUCE), self.size),
            Phase::Holding(left) if left <= 0.0 || !holds || rate > self.plateau * CLEARLY => {
                self.plateau = rate;
                (Phase::Probing { enough: self.size }, (self.size / STEP).ceil())
            }
            Phase::Probing { .. } if rate > self.plateau * CLEARLY => (Phase::Watching, self.size),
            Phase::Probing { enough } => (Phase::Holding(HOLD), enough),
            Phase::Truce(_) | Phase::Holding(_) => return,
        };
    }
}

impl Trial {
    /// Once it is long enough: the messages finished a second, and the mean number of workers.
    fn add(&mut self, span: Seconds, metrics: &Metrics) -> Option<(f64, f64)> {
        if !self.begun {
            self.begun = metrics.completed > 0.0;
            return None;
        }
        self.span += span;
        self.work += span * metrics.total_workers();
        self.finished += metrics.completed;
        let long_enough =
            self.span >= TRIAL.0.max(3.0 * metrics.service?.mean) && self.finished >= TRIAL.1;
        (long_enough && metrics.completed > 0.0).then(|| {
            let Self { span, work, finished, .. } = std::mem::take(self);
            (finished / span, work / span)
        })
    }
}
