//! Critical times, estimated or reported, and their percentiles over the last five minutes.

use std::collections::VecDeque;

use hdrhistogram::Histogram;

use crate::model::{
    Cohort, CriticalTimeSource, Seconds, ServiceModel, Time, TimingReport, Warning,
};

const SLOTS: usize = 10;
const SLOT: Seconds = 30.0;
/// Histograms count time in tenths of a millisecond, and messages in small parts.
const TIME_UNIT: Seconds = 1e-4;
const COUNT_UNIT: f64 = 1.0 / 4096.0;
/// The most service times that are drawn for the messages of one cohort.
const DRAWS: f64 = 2.0;
/// Each draw takes a usual, a slow and a very slow one, weighted by how common they are. Then a
/// percentile of a few messages does not jump with the luck of the draw.
const STRATA: [(f64, f64); 3] = [(0.0, 0.9), (0.9, 0.09), (0.99, 0.01)];
/// Steps of this length cover the quantiles more evenly than any other.
const GOLDEN_RATIO: f64 = 0.618_033_988_749_895;
/// Reports have stopped when this many messages were begun after the last, this long ago.
const SILENCE: (f64, Seconds) = (3.0, 10.0);
/// Reports that all exceed twice the estimate by this much tell of time outside the queue.
const UNEXPLAINED: Seconds = 10.0;
const ENOUGH: u64 = (10.0 / COUNT_UNIT) as u64;

#[derive(Default)]
pub(super) struct Critical {
    estimated: Window,
    reported: Window,
    /// Waits that still lack their service time.
    waits: Vec<Cohort>,
    /// Walks evenly through the quantiles of service time.
    draw: f64,
    /// How many messages were lately reported, and how many were seen in all.
    coverage: (f64, f64),
    /// How many were seen since the last report, and when the first of them was.
    unreported: (f64, Time),
}

impl Critical {
    pub fn started(&mut self, waits: &[Cohort]) {
        if self.waits.len() < 1000 {
            self.waits.extend(waits);
        }
    }

    /// Replaces `finished` with the critical times that are new, from the better source.
    pub fn read(
        &mut self,
        now: Time,
        service: Option<ServiceModel>,
        reports: &[TimingReport],
        finished: &mut Vec<Cohort>,
    ) {
        // The order of the queue gives each wait. A message's own time in the worker cannot be
        // seen, so it is drawn from the distribution of them.
        finished.clear();
        if let Some(service) = service {
            for wait in self.waits.drain(..) {
                let (queued, inside) = split(wait.age, service);
                let draws = wait.count.ceil().min(DRAWS);
                for _ in 0..draws as u32 {
                    self.draw = (self.draw + GOLDEN_RATIO).fract();
                    finished.extend(STRATA.map(|(from, share)| Cohort {
                        age: queued + inside.quantile(from + share * self.draw),
                        count: share * wait.count / draws,
                    }));
                }
            }
        }
        self.estimated.record(now, finished.iter().copied());
        let exact = reports.iter().map(|report| Cohort { age: report.critical_time, count: 1.0 });
        self.reported.record(now, exact.clone());

        let seen: f64 = finished.iter().map(|cohort| cohort.count).sum();
        let keep = 1.0 / (1.0 + seen / (100.0 + 10.0 * self.coverage.0.sqrt()));
        let (reported, all) = self.coverage;
        self.coverage = ((reported + reports.len() as f64) * keep, (all + seen) * keep);
        if !reports.is_empty() || self.unreported.0 == 0.0 {
            self.unreported = (0.0, now);
        }
        self.unreported.0 += if reports.is_empty() { seen } else { 0.0 };
        let patience = SILENCE.1 + service.map_or(0.0, |service| 3.0 * service.mean);
        if self.unreported.0 >= SILENCE.0 && now - self.unreported.1 > patience {
            self.coverage = (0.0, 0.0);
        }
        if self.source() == CriticalTimeSource::Reported {
            finished.clear();
            finished.extend(exact);
        }
    }

    /// Reports count only while they cover most messages.
    pub fn source(&self) -> CriticalTimeSource {
        let (reported, all) = self.coverage;
        if reported > all / 2.0 {
            CriticalTimeSource::Reported
        } else {
            CriticalTimeSource::Estimate
        }
    }

    /// A publisher's slow clock makes no time impossible, only all of them too long.
    pub fn warning(&self) -> Option<Warning> {
        let (_, latest) = self.reported.slots.iter().rfind(|(_, slot)| slot.len() >= ENOUGH)?;
        let slowest = self.estimated.slots.iter().map(|(_, slot)| slot.max()).max()?;
        let [quickest, slowest] = [latest.min(), slowest].map(|time| time as f64 * TIME_UNIT);
        (quickest > 2.0 * slowest + UNEXPLAINED)
            .then_some(Warning::ReportsRunLong { by: quickest - slowest })
    }

    pub fn percentiles<const N: usize>(
        &self,
        percentiles: [f64; N],
        unfinished: impl Iterator<Item = Cohort>,
    ) -> [Option<Seconds>; N] {
        let window = if self.source() == CriticalTimeSource::Reported {
            &self.reported
        } else {
            &self.estimated
        };
        let mut finished = histogram();
        window.slots.iter().for_each(|(_, slot)| finished += slot);
        let mut all = finished.clone();
        unfinished.for_each(|cohort| record(&mut all, cohort));
        // An unfinished message's age is only the least that it will take, so it never lowers one.
        percentiles.map(|percentile| {
            let filled = [&finished, &all].into_iter().filter(|times| !times.is_empty());
            let values = filled.map(|t| t.median_equivalent(t.value_at_percentile(percentile)));
            values.max().map(|value| value as f64 * TIME_UNIT)
        })
    }
}

/// A wait as its part in the broker's queue, and the time in the worker that follows. The wait in
/// a prefetch buffer belongs to the latter, as it varies with the few messages ahead in it.
fn split(wait: Seconds, service: ServiceModel) -> (Seconds, ServiceModel) {
    let buffered = wait.min(service.buffer());
    if buffered <= 0.0 {
        return (wait, service);
    }
    let messages = 1.0 + buffered * service.throughput();
    let spread = (service.spread.powi(2).exp_m1() / messages).ln_1p().sqrt();
    (wait - buffered, ServiceModel { mean: service.mean + buffered, spread, ..service })
}

#[derive(Default)]
struct Window {
    slots: VecDeque<(Time, Histogram<u64>)>,
}

impl Window {
    fn record(&mut self, now: Time, times: impl Iterator<Item = Cohort>) {
        while self.slots.pop_front_if(|(start, _)| now - *start >= SLOTS as f64 * SLOT).is_some() {}
        for cohort in times {
            if self.slots.back().is_none_or(|(start, _)| now - *start >= SLOT) {
                self.slots.push_back((now, histogram()));
            }
            if let Some((_, slot)) = self.slots.back_mut() {
                record(slot, cohort);
            }
        }
    }
}

/// Two significant digits keep a value within 0.4% of the middle of its bucket.
fn histogram() -> Histogram<u64> {
    Histogram::new(2).expect("two digits are within the limit")
}

fn record(times: &mut Histogram<u64>, Cohort { age, count }: Cohort) {
    let count = (count / COUNT_UNIT).round() as u64;
    if count > 0 {
        let value = (age.min(1e9) / TIME_UNIT) as u64;
        times.record_n(value, count).expect("the histogram grows to fit");
    }
}
