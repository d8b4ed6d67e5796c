//! Critical times, estimated or reported, and their percentiles over the last five minutes.

use std::collections::VecDeque;

use hdrhistogram::Histogram;

use crate::model::{
    Cohort, CriticalTimeSource, Seconds, ServiceModel, Time, TimingReport, Warning,
};

/// The five minutes are kept in slots, which expire one at a time.
const SLOTS: usize = 10;
const SLOT_LENGTH: Seconds = 30.0;
/// Histograms count time in tenths of a millisecond, and messages in small fractions.
const TIME_UNIT: Seconds = 1e-4;
const COUNT_UNIT: f64 = 1.0 / 4096.0;
const MAX_TIME: Seconds = 1e9;
/// Bounds the waits that are kept while the service time is unknown.
const MAX_PENDING_WAITS: usize = 1000;

/// The most service times that are drawn for the messages of one cohort.
const MAX_DRAWS: f64 = 2.0;
/// Each draw takes a typical, a slow and a very slow service time, weighted by how common they
/// are. With this stratified sampling, a percentile of a few messages does not jump by chance.
const STRATA: [Stratum; 3] = [
    Stratum { from: 0.0, share: 0.9 },
    Stratum { from: 0.9, share: 0.09 },
    Stratum { from: 0.99, share: 0.01 },
];
/// Steps of this length cover the quantiles more evenly than any other.
const GOLDEN_RATIO: f64 = 0.618_033_988_749_895;

/// Reports have stopped when this many messages have gone unreported, and the first of them was
/// started longer ago than `REPORT_TIMEOUT` plus this many service times.
const MAX_UNREPORTED: f64 = 3.0;
const REPORT_TIMEOUT: Seconds = 10.0;
const REPORT_TIMEOUT_SERVICE_TIMES: f64 = 3.0;
/// Reports that all exceed the estimate by this factor and margin include time outside the queue.
const SKEW_FACTOR: f64 = 2.0;
const SKEW_MARGIN: Seconds = 10.0;
/// It takes ten reports in one slot to conclude that.
const MIN_REPORTS_FOR_SKEW: u64 = (10.0 / COUNT_UNIT) as u64;

/// A range of quantiles.
struct Stratum {
    from: f64,
    share: f64,
}

#[derive(Default)]
pub(super) struct CriticalTimeEstimator {
    estimated: RollingHistogram,
    reported: RollingHistogram,
    /// Waits to which no service time has been added yet.
    pending_waits: Vec<Cohort>,
    /// The position of the last draw within its stratum, from 0 to 1.
    draw: f64,
    coverage: ReportCoverage,
}

/// Tracks what share of the recent messages had a timing report.
#[derive(Default)]
struct ReportCoverage {
    /// Decaying counts of the reports, and of all messages.
    reported: f64,
    total: f64,
    /// The messages since the last report, and when the first of them was started.
    unreported: f64,
    unreported_since: Time,
}

impl CriticalTimeEstimator {
    /// Takes in the waits of messages that workers have started.
    pub fn record_waits(&mut self, waits: &[Cohort]) {
        if self.pending_waits.len() < MAX_PENDING_WAITS {
            self.pending_waits.extend(waits);
        }
    }

    /// Replaces the contents of `finished` with the new critical times, from the better source.
    pub fn update(
        &mut self,
        now: Time,
        service: Option<ServiceModel>,
        reports: &[TimingReport],
        finished: &mut Vec<Cohort>,
    ) {
        // The order of the queue gives each wait. A message's own service time cannot be observed,
        // so it is drawn from the distribution of service times.
        finished.clear();
        if let Some(service) = service {
            for wait in self.pending_waits.drain(..) {
                let in_buffer = wait.age.min(service.buffer_wait()).max(0.0);
                let in_queue = wait.age - in_buffer;
                let in_worker = time_in_worker(service, in_buffer);
                let draws = wait.count.ceil().min(MAX_DRAWS);
                for _ in 0..draws as u32 {
                    self.draw = (self.draw + GOLDEN_RATIO).fract();
                    finished.extend(STRATA.map(|Stratum { from, share }| Cohort {
                        age: in_queue + in_worker.quantile(from + share * self.draw),
                        count: share * wait.count / draws,
                    }));
                }
            }
        }
        self.estimated.record(now, finished.iter().copied());
        let exact = reports.iter().map(|report| Cohort { age: report.critical_time, count: 1.0 });
        self.reported.record(now, exact.clone());

        let messages: f64 = finished.iter().map(|cohort| cohort.count).sum();
        self.coverage.update(now, reports.len(), messages, service);
        if self.source() == CriticalTimeSource::Reported {
            finished.clear();
            finished.extend(exact);
        }
    }

    /// Reports are used only while they cover most messages.
    pub fn source(&self) -> CriticalTimeSource {
        if self.coverage.reported > self.coverage.total / 2.0 {
            CriticalTimeSource::Reported
        } else {
            CriticalTimeSource::Estimate
        }
    }

    /// Warns if even the shortest reported time is far above the longest estimate. That is the only
    /// sign of a publisher whose clock is behind, since each report alone is plausible.
    pub fn warning(&self) -> Option<Warning> {
        let reported =
            self.reported.histograms().rfind(|slot| slot.len() >= MIN_REPORTS_FOR_SKEW)?;
        let shortest_report = reported.min() as f64 * TIME_UNIT;
        let longest_estimate =
            self.estimated.histograms().map(|slot| slot.max()).max()? as f64 * TIME_UNIT;
        (shortest_report > SKEW_FACTOR * longest_estimate + SKEW_MARGIN)
            .then_some(Warning::ReportsRunLong { by: shortest_report - longest_estimate })
    }

    pub fn percentiles<const N: usize>(
        &self,
        percentiles: [f64; N],
        unfinished: impl Iterator<Item = Cohort>,
    ) -> [Option<Seconds>; N] {
        let recent = match self.source() {
            CriticalTimeSource::Reported => &self.reported,
            CriticalTimeSource::Estimate => &self.estimated,
        };
        let mut finished = new_histogram();
        for slot in recent.histograms() {
            finished += slot;
        }
        let mut all = finished.clone();
        for cohort in unfinished {
            record(&mut all, cohort);
        }
        // An unfinished message's age is only a lower bound, so it must not lower a percentile.
        percentiles.map(|percentile| {
            let filled = [&finished, &all].into_iter().filter(|times| !times.is_empty());
            let values =
                filled.map(|times| times.median_equivalent(times.value_at_percentile(percentile)));
            values.max().map(|value| value as f64 * TIME_UNIT)
        })
    }
}

impl ReportCoverage {
    fn update(&mut self, now: Time, reports: usize, messages: f64, service: Option<ServiceModel>) {
        /// The counts cover this many messages, plus this many standard deviations of `reported`.
        const BASE_MESSAGES: f64 = 100.0;
        const DEVIATIONS: f64 = 10.0;
        let decay = 1.0 / (1.0 + messages / (BASE_MESSAGES + DEVIATIONS * self.reported.sqrt()));
        self.reported = (self.reported + reports as f64) * decay;
        self.total = (self.total + messages) * decay;

        if reports > 0 || self.unreported == 0.0 {
            self.unreported = 0.0;
            self.unreported_since = now;
        }
        if reports == 0 {
            self.unreported += messages;
        }
        let service_time = service.map_or(0.0, |service| service.mean);
        let timeout = REPORT_TIMEOUT + REPORT_TIMEOUT_SERVICE_TIMES * service_time;
        if self.unreported >= MAX_UNREPORTED && now - self.unreported_since > timeout {
            self.reported = 0.0;
            self.total = 0.0;
        }
    }
}

/// The distribution of a message's whole time in a worker, given its mean wait in the prefetch
/// buffer. That wait is not fixed: it varies with the service times of the few messages ahead.
fn time_in_worker(service: ServiceModel, in_buffer: Seconds) -> ServiceModel {
    if in_buffer <= 0.0 {
        return service;
    }
    let messages = 1.0 + in_buffer * service.throughput();
    let spread = (service.spread.powi(2).exp_m1() / messages).ln_1p().sqrt();
    ServiceModel { mean: service.mean + in_buffer, spread, ..service }
}

/// The critical times of the last five minutes.
#[derive(Default)]
struct RollingHistogram {
    /// Oldest first.
    slots: VecDeque<HistogramSlot>,
}

struct HistogramSlot {
    start: Time,
    times: Histogram<u64>,
}

impl RollingHistogram {
    fn record(&mut self, now: Time, cohorts: impl Iterator<Item = Cohort>) {
        let retention = SLOTS as f64 * SLOT_LENGTH;
        while self.slots.pop_front_if(|slot| now - slot.start >= retention).is_some() {}
        for cohort in cohorts {
            if self.slots.back().is_none_or(|slot| now - slot.start >= SLOT_LENGTH) {
                self.slots.push_back(HistogramSlot { start: now, times: new_histogram() });
            }
            if let Some(slot) = self.slots.back_mut() {
                record(&mut slot.times, cohort);
            }
        }
    }

    fn histograms(&self) -> impl DoubleEndedIterator<Item = &Histogram<u64>> {
        self.slots.iter().map(|slot| &slot.times)
    }
}

/// Two significant digits keep a value within 0.4% of the middle of its bucket.
fn new_histogram() -> Histogram<u64> {
    Histogram::new(2).expect("two digits are within the limit")
}

fn record(times: &mut Histogram<u64>, Cohort { age, count }: Cohort) {
    let count = (count / COUNT_UNIT).round() as u64;
    if count > 0 {
        let value = (age.min(MAX_TIME) / TIME_UNIT) as u64;
        times.record_n(value, count).expect("the histogram grows to fit");
    }
}
