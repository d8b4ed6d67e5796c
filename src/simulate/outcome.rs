use hdrhistogram::Histogram;

use super::World;
use crate::model::{Seconds, Sla};

const MICROSECOND: Seconds = 1e-6;

/// What a run cost, and how it kept the SLA, by the simulated world's own record.
#[derive(Clone)]
pub struct Outcome {
    pub messages: u64,
    pub late: u64,
    /// From when each worker was asked for until it had gone.
    pub worker_seconds: Seconds,
    pub busy_seconds: Seconds,
    pub starts: u64,
    sla: Option<Sla>,
    times: Histogram<u64>,
    /// The late messages and all messages, by the hour in which they were sent.
    hours: Vec<(u64, u64)>,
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
            times: Histogram::new(3).expect("three digits are within the limit"),
            hours: Vec::new(),
        }
    }

    pub(super) fn record(&mut self, finished: &[(Seconds, Seconds)]) {
        let limit = self.sla.map_or(f64::INFINITY, |sla| sla.limit());
        for &(sent, time) in finished {
            let (hour, late) = ((sent / 3600.0) as usize, u64::from(time > limit));
            if hour >= self.hours.len() {
                self.hours.resize(hour + 1, (0, 0));
            }
            self.hours[hour] = (self.hours[hour].0 + late, self.hours[hour].1 + 1);
            self.messages += 1;
            self.late += late;
            self.times.record((time / MICROSECOND) as u64).expect("the histogram grows to fit");
        }
    }

    /// Messages that were never finished count as late.
    pub(super) fn close(mut self, world: &World) -> Self {
        self.messages += world.unfinished();
        self.late += world.unfinished();
        Self { worker_seconds: world.paid, busy_seconds: world.busy, starts: world.starts, ..self }
    }

    pub fn percentile(&self, percentile: f64) -> Option<Seconds> {
        let value = self.times.median_equivalent(self.times.value_at_percentile(percentile));
        (!self.times.is_empty()).then_some(value as f64 * MICROSECOND)
    }

    pub fn late_share(&self) -> f64 {
        self.late as f64 / self.messages.max(1) as f64
    }

    pub fn keeps_sla(&self) -> bool {
        self.sla.is_some_and(|sla| self.late_share() <= sla.budget())
    }

    /// The highest late share among the hours.
    pub fn worst_hour(&self) -> f64 {
        self.hours.iter().map(|&(late, all)| late as f64 / all.max(1) as f64).fold(0.0, f64::max)
    }

    /// Worker time paid for over worker time used: 1 is the physical limit.
    pub fn cost(&self) -> f64 {
        self.worker_seconds / self.busy_seconds
    }

    /// Worker time paid for each start.
    pub fn life(&self) -> Seconds {
        self.worker_seconds / self.starts.max(1) as f64
    }
}
