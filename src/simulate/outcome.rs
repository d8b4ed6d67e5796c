use hdrhistogram::Histogram;

use super::World;
use crate::model::{Seconds, Sla};

const MICROSECOND: Seconds = 1e-6;
const HOUR: Seconds = 3600.0;
const HISTOGRAM_SIGNIFICANT_DIGITS: u8 = 3;

/// What a run cost and how well it kept the SLA, from the simulation's exact figures.
#[derive(Clone)]
pub struct Outcome {
    pub messages: u64,
    pub late: u64,
    /// Each worker counts from when it was requested until it exited.
    pub worker_seconds: Seconds,
    pub busy_seconds: Seconds,
    pub starts: u64,
    sla: Option<Sla>,
    critical_times: Histogram<u64>,
    /// Indexed by the hour in which the messages were sent.
    hours: Vec<HourCounts>,
}

#[derive(Clone, Default)]
struct HourCounts {
    messages: u64,
    late: u64,
}

impl Outcome {
    pub(super) fn new(sla: Option<Sla>) -> Self {
        Self {
            messages: 0,
            late: 0,
            worker_seconds: 0.0,
            busy_seconds: 0.0,
            starts: 0,
            sla,
            critical_times: Histogram::new(HISTOGRAM_SIGNIFICANT_DIGITS)
                .expect("three digits are within the limit"),
            hours: Vec::new(),
        }
    }

    pub(super) fn record(&mut self, finished: &[(Seconds, Seconds)]) {
        let limit = self.sla.map_or(f64::INFINITY, |sla| sla.limit());
        for &(sent, time) in finished {
            let hour = (sent / HOUR) as usize;
            let late = u64::from(time > limit);
            if hour >= self.hours.len() {
                self.hours.resize(hour + 1, HourCounts::default());
            }
            self.hours[hour].messages += 1;
            self.hours[hour].late += late;
            self.messages += 1;
            self.late += late;
            self.critical_times
                .record((time / MICROSECOND) as u64)
                .expect("the histogram grows to fit");
        }
    }

    /// Messages that were never finished count as late.
    pub(super) fn close(mut self, world: &World) -> Self {
        self.messages += world.unfinished();
        self.late += world.unfinished();
        Self {
            worker_seconds: world.worker_seconds,
            busy_seconds: world.busy,
            starts: world.starts,
            ..self
        }
    }

    pub fn percentile(&self, percentile: f64) -> Option<Seconds> {
        let value = self
            .critical_times
            .median_equivalent(self.critical_times.value_at_percentile(percentile));
        (!self.critical_times.is_empty()).then_some(value as f64 * MICROSECOND)
    }

    pub fn late_share(&self) -> f64 {
        self.late as f64 / self.messages.max(1) as f64
    }

    pub fn keeps_sla(&self) -> bool {
        self.sla.is_some_and(|sla| self.late_share() <= sla.budget())
    }

    /// The highest late share among the hours.
    pub fn worst_hour(&self) -> f64 {
        let late_shares =
            self.hours.iter().map(|hour| hour.late as f64 / hour.messages.max(1) as f64);
        late_shares.fold(0.0, f64::max)
    }

    /// The ratio of worker time to busy time. The best possible value is 1.
    pub fn cost(&self) -> f64 {
        self.worker_seconds / self.busy_seconds
    }

    /// The mean lifetime of a worker.
    pub fn mean_worker_lifetime(&self) -> Seconds {
        self.worker_seconds / self.starts.max(1) as f64
    }
}
