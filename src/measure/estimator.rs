//! Turns the readings of one pool's queues into its metrics.

use serde::{Deserialize, Serialize};

use super::{
    arrivals::{ArrivalAverages, ArrivalEstimator},
    critical::Critical,
    flow::Flow,
    ledger::Ledger,
    rate::Rate,
    readiness::ReadinessTracker,
    service::Learner,
};
use crate::model::{
    Cohort, CriticalTimeSource, CriticalTimeStatus, Fleet, Metrics, Now, OLDEST_MESSAGE,
    QueueReading, Seconds, Sla, StartupTime, Time, TimingReport, Warning, in_seconds,
};
/// After a longer gap between readings, nothing is concluded about what happened in it.
const LONGEST_GAP: Seconds = 10.0;
/// A timestamp that makes a message older than this, or younger than that, is wrong.
const BELIEVABLE_AGE: std::ops::Range<Seconds> = -5.0..OLDEST_MESSAGE;

/// Measures one pool.
#[derive(Default)]
pub struct Estimator {
    readiness: ReadinessTracker,
    ledger: Ledger,
    flow: Flow,
    learner: Learner,
    critical: Critical,
    arrivals: ArrivalEstimator,
    completions: Rate,
    redeliveries: Rate,
    metrics: Metrics,
    last_read: Option<Time>,
    watched_since: Time,
    /// When a message was last seen.
    last_busy: Time,
    /// From when on it is sure that the messages in workers have not been finished.
    last_progress: Time,
    set_aside: Option<Seconds>,
}

/// What an estimator has learned, to be kept across a restart.
///
/// It is stored in a pool's checkpoint, so the serialized names in it must not change.
#[derive(Clone, Serialize, Deserialize)]
pub struct EstimatorState {
    #[serde(rename = "learner")]
    service_time: Learner,
    startup: Option<StartupTime>,
    #[serde(default)]
    pub arrivals: ArrivalAverages,
}

impl Estimator {
    pub fn checkpoint(&self) -> EstimatorState {
        EstimatorState {
            service_time: self.learner.clone(),
            startup: self.readiness.startup,
            arrivals: self.arrivals.averages.clone(),
        }
    }

    pub fn restore(&mut self, state: EstimatorState) {
        self.learner = state.service_time;
        self.readiness.startup = state.startup;
        self.arrivals.averages = state.arrivals;
    }

    /// Forgets the queue's contents and consumers, but not what has been learned.
    pub fn reset(&mut self) {
        let previous = std::mem::take(self);
        self.restore(previous.checkpoint());
        self.readiness.ever_consumed = previous.readiness.ever_consumed;
    }

    /// Something is amiss with the queue or the engine, so the starts that are under way say
    /// nothing of how long one takes.
    pub fn discard_start_timings(&mut self) {
        self.readiness.discard_start_timings();
    }

    /// Takes in a reading, and the reports that came since the one before.
    pub fn read(
        &mut self,
        now: Now,
        reading: &QueueReading,
        fleet: Fleet,
        reports: &[TimingReport],
    ) {
        let time = now.time;
        if self.last_read.replace(time).is_none_or(|last| time - last > LONGEST_GAP) {
            self.ledger = Ledger::default();
            self.readiness.none_consuming_since = None;
            self.flow.resume(time, reading.ready);
            (self.watched_since, self.last_busy, self.last_progress) = (time, time, time);
        }
        let progress = self.ledger.read(time, reading);
        self.readiness.read(time, fleet, reading, progress.finished > 0.0);
        self.date_old_backlog(now, reading);
        reports.iter().filter_map(|r| r.service_time).for_each(|s| self.learner.reported(s));

        self.metrics.arrivals.clear();
        self.metrics.completed = progress.finished;
        self.redeliveries.add(time, progress.redelivered);
        let total_workers = f64::from(self.readiness.consuming) + self.readiness.external_workers();
        self.flow.tick(time, reading.ready, total_workers, fleet.draining, &self.learner);
        if let Some(settled) = self.flow.settle(progress, &mut self.learner) {
            self.metrics.arrivals.extend(&settled.arrivals);
            self.critical.started(&settled.waits);
            self.arrivals.record(&settled.arrivals);
            if progress.lag.is_some() {
                self.arrivals.record_counted(settled.until, &settled.arrivals);
                self.completions.add(settled.until, progress.finished);
            }
        }
        let in_flight = self.ledger.in_flight().map(|counted| self.flow.in_flight(counted));
        if reading.ready > 0 || in_flight > Some(0.0) || progress.finished > 0.0 {
            self.last_busy = time;
        }
        if progress.finished > 0.0 || progress.lag.is_none() || in_flight <= Some(0.0) {
            self.last_progress = time + progress.lag.unwrap_or(0.0);
        }
        self.critical.read(time, self.learner.service(), reports, &mut self.metrics.finished);
        self.describe(time, reading, in_flight, progress.lag.is_some());
    }

    fn describe(
        &mut self,
        time: Time,
        reading: &QueueReading,
        in_flight: Option<f64>,
        counted: bool,
    ) {
        let metrics = &mut self.metrics;
        metrics.ready = reading.ready;
        metrics.in_flight = in_flight;
        metrics.waiting.clear();
        metrics.waiting.extend(self.flow.line().cohorts(time));
        let longest_wait = self.flow.line().longest_wait(time);
        metrics.stalled_for = (time - self.last_progress).max(0.0);
        metrics.oldest_age =
            (!self.flow.line().undated()).then(|| longest_wait.max(metrics.stalled_for));
        metrics.quiet_for = time - self.last_busy;
        metrics.observed_for = time - self.watched_since;
        metrics.unacked_withheld = reading.stats.is_some() && in_flight.is_none();
        metrics.arrival_rate = self.arrivals.current_rate().filter(|_| counted);
        metrics.traffic = self.arrivals.traffic();
        metrics.completion_rate = self.completions.per_second().filter(|_| counted);
        metrics.redelivery_rate = self.redeliveries.per_second().filter(|_| counted);
        metrics.service = self.learner.service();

        metrics.consuming = self.readiness.consuming;
        metrics.external_workers = self.readiness.external_workers();
        let concurrency = self.learner.concurrency();
        metrics.busy = in_flight.map(|held| (held / concurrency).min(metrics.total_workers()));
        metrics.booting_for.clear();
        metrics.booting_for.extend(self.readiness.coming(time));
        metrics.ever_consumed = self.readiness.ever_consumed;
        metrics.none_consuming_for = self.readiness.none_consuming_since.map(|since| time - since);
        metrics.startup = self.readiness.startup;
        if let Some(stats) = reading.stats {
            (metrics.auto_delete, metrics.single_active) = (stats.auto_delete, stats.single_active);
            metrics.prefetch = stats.prefetch;
        }
        let in_the_way = reading.scheduled + reading.early;
        metrics.workers_filled_by_scheduled =
            self.readiness.filled_by(in_the_way, metrics.prefetch);
        (metrics.scheduled, metrics.alarm) = (in_the_way + reading.delayed, reading.alarm);
    }

    /// Messages that arrive while we watch are dated by our own clock, which cannot be off. Only
    /// those that were there first need the publisher's.
    fn date_old_backlog(&mut self, now: Now, reading: &QueueReading) {
        if !self.flow.line().undated() {
            self.set_aside = None;
        } else if let Some(stamp) = reading.stats.and_then(|stats| stats.head_timestamp) {
            // It should be seconds, but publishers also write milliseconds and finer units.
            let age = now.wall.timestamp_millis() as f64 / 1000.0 - in_seconds(stamp as f64);
            self.set_aside = (!BELIEVABLE_AGE.contains(&age)).then_some(age);
            if self.set_aside.is_none() {
                self.flow.date(now.time + -age);
            }
        }
    }

    pub fn metrics(&self) -> &Metrics {
        &self.metrics
    }

    /// Percentiles of critical time over the last five minutes, counting what is unfinished too.
    pub fn critical_time<const N: usize>(&self, percentiles: [f64; N]) -> [Option<Seconds>; N] {
        let held =
            Cohort { age: self.metrics.stalled_for, count: self.metrics.in_flight.unwrap_or(0.0) };
        let unfinished = self.metrics.waiting.iter().copied().chain([held]);
        self.critical.percentiles(percentiles, unfinished)
    }

    /// The percentiles that users see.
    pub fn critical_time_status(&self, sla: Option<Sla>) -> CriticalTimeStatus {
        let sla_percentile = sla.map_or(95.0, |sla| sla.percentile());
        let [p50, p95, p99, at_sla] = self.critical_time([50.0, 95.0, 99.0, sla_percentile]);
        CriticalTimeStatus { p50, p95, p99, at_sla: sla.and(at_sla), source: self.source() }
    }

    pub fn source(&self) -> CriticalTimeSource {
        self.critical.source()
    }

    pub fn warning(&self) -> Option<Warning> {
        if self.ledger.auto_ack {
            return Some(Warning::AutoAck);
        }
        // A new queue has no statistics for its first seconds.
        let withheld = self.metrics.unacked_withheld && self.metrics.is_settled();
        let set_aside =
            self.set_aside.map(|claimed_age| Warning::TimestampSetAside { claimed_age });
        set_aside.or(withheld.then_some(Warning::UnackedWithheld)).or(self.critical.warning())
    }
}
