//! Turns the readings of one pool's queues into its metrics.

use serde::{Deserialize, Serialize};

use super::{
    arrivals::{ArrivalAverages, ArrivalEstimator},
    counters::{CounterDelta, CounterTracker},
    critical_time::CriticalTimeEstimator,
    flow::FlowEstimator,
    rate::RateEstimator,
    readiness::ReadinessTracker,
    service_time::ServiceTimeEstimator,
    turnover::TurnoverEstimator,
};
use crate::model::{
    Cohort, CriticalTimeSource, CriticalTimeStatus, DEFAULT_PERCENTILE, Fleet, JobTimes,
    MAX_MESSAGE_AGE, Metrics, Now, QueueActivity, QueueReading, Seconds, Sla, StartupTime, Time,
    TimingReport, Warning, in_seconds,
};

/// After a longer gap between readings, nothing is concluded about what happened in it.
const MAX_GAP: Seconds = 10.0;
/// A timestamp that gives a message an age outside this range is wrong.
const PLAUSIBLE_AGE: std::ops::Range<Seconds> = -5.0..MAX_MESSAGE_AGE;

/// Measures one pool.
#[derive(Default)]
pub struct Estimator {
    readiness: ReadinessTracker,
    counters: CounterTracker,
    flow: FlowEstimator,
    service_time: ServiceTimeEstimator,
    critical_times: CriticalTimeEstimator,
    arrivals: ArrivalEstimator,
    completions: RateEstimator,
    redeliveries: RateEstimator,
    metrics: Metrics,
    last_read_at: Option<Time>,
    observed_since: Time,
    turnover: TurnoverEstimator,
    /// When a message was last seen, ready or in a worker.
    last_message_at: Time,
    /// When a message was last delivered or acked, or may have been.
    last_delivery_at: Time,
    last_counted_delivery_at: Option<Time>,
    last_redelivery_at: Option<Time>,
    /// Since when workers have certainly held messages without finishing any. It can be in the
    /// future, by the lag of the counters.
    stalled_since: Time,
    /// The age that the oldest message's timestamp implies, if that was ignored as implausible.
    implausible_age: Option<Seconds>,
}

/// What an estimator has learned, to be kept across a restart.
///
/// It is stored in a pool's checkpoint, so the serialized names in it must not change.
#[derive(Clone, Serialize, Deserialize)]
pub struct EstimatorState {
    #[serde(rename = "learner")]
    service_time: ServiceTimeEstimator,
    startup: Option<StartupTime>,
    #[serde(default)]
    pub arrivals: ArrivalAverages,
}

impl Estimator {
    pub fn checkpoint(&self) -> EstimatorState {
        EstimatorState {
            service_time: self.service_time.clone(),
            startup: self.readiness.startup,
            arrivals: self.arrivals.averages.clone(),
        }
    }

    pub fn restore(&mut self, state: EstimatorState) {
        self.service_time = state.service_time;
        self.readiness.startup = state.startup;
        self.arrivals.averages = state.arrivals;
    }

    /// Forgets the queue's contents and consumers, but not what has been learned.
    pub fn reset(&mut self) {
        let previous = std::mem::take(self);
        self.restore(previous.checkpoint());
        self.readiness.ever_consumed = previous.readiness.ever_consumed;
    }

    /// Keeps the starts that are under way out of the start-up time, because a fault of the queue
    /// or the engine may have delayed them.
    pub fn discard_start_timings(&mut self) {
        self.readiness.discard_start_timings();
    }

    /// A known number replaces the estimate from the consumer count.
    pub fn set_consumers_per_worker(&mut self, known: Option<u32>) {
        self.readiness.known_consumers_per_worker = known;
    }

    /// Takes in how many workers have exited cleanly by themselves since the last call.
    pub fn record_retired_workers(&mut self, count: u64) {
        if count > 0 {
            self.turnover.record_retired_workers(count);
            self.readiness.record_retirement();
        }
    }

    /// Takes in a reading, and the timing reports that came since the previous reading.
    pub fn update(
        &mut self,
        now: Now,
        reading: &QueueReading,
        fleet: Fleet,
        reports: &[TimingReport],
    ) {
        let time = now.time;
        if self.last_read_at.replace(time).is_none_or(|last| time - last > MAX_GAP) {
            self.counters = CounterTracker::default();
            self.readiness.none_consuming_since = None;
            self.flow.resume(time, reading.ready);
            self.observed_since = time;
            self.last_message_at = time;
            self.last_delivery_at = time;
            self.stalled_since = time;
        }
        let delta = self.counters.read(time, reading);
        self.readiness.read(time, fleet, reading, delta.finished > 0.0);
        self.backdate_initial_backlog(now, reading);
        for service_time in reports.iter().filter_map(|report| report.service_time) {
            self.service_time.record_report(service_time);
        }

        self.metrics.arrivals.clear();
        self.metrics.completed = delta.finished;
        self.turnover.record_finished(delta.finished);
        self.redeliveries.add(time, delta.redelivered);
        let total_workers = f64::from(self.readiness.consuming) + self.readiness.external_workers();
        self.flow.record_depth(
            time,
            reading.ready,
            total_workers,
            fleet.draining,
            &self.service_time,
        );
        if let Some(confirmed) = self.flow.confirm(delta, &mut self.service_time) {
            self.metrics.arrivals.extend(&confirmed.arrivals);
            self.critical_times.record_waits(&confirmed.waits);
            self.arrivals.record(&confirmed.arrivals);
            if delta.lag.is_some() {
                self.arrivals.record_counted(confirmed.until, &confirmed.arrivals);
                self.completions.add(confirmed.until, delta.finished);
            }
        }
        let in_flight = self.counters.in_flight().map(|counted| self.flow.in_flight(counted));
        let workers_hold_messages = in_flight.is_some_and(|count| count > 0.0);
        if reading.ready > 0 || workers_hold_messages || delta.finished > 0.0 {
            self.last_message_at = time;
        }
        self.record_deliveries(time, reading, delta);
        if delta.finished > 0.0 || delta.lag.is_none() || !workers_hold_messages {
            self.stalled_since = time + delta.lag.unwrap_or(0.0);
        }
        self.critical_times.update(
            time,
            self.service_time.model(),
            reports,
            &mut self.metrics.new_critical_times,
        );
        self.update_metrics(time, reading, in_flight, delta);
    }

    fn record_deliveries(&mut self, time: Time, reading: &QueueReading, delta: CounterDelta) {
        let any_counted = delta.delivered + delta.finished + delta.redelivered > 0.0;
        // A queue has no counters before its first delivery. If it holds messages and still has
        // none, its deliveries cannot be seen.
        let is_empty = reading.ready == 0 && reading.stats.is_some_and(|it| it.unacked == Some(0));
        if any_counted || (delta.lag.is_none() && !is_empty) {
            self.last_delivery_at = time;
        }
        if any_counted {
            self.last_counted_delivery_at = Some(time);
        }
        if delta.redelivered > 0.0 {
            self.last_redelivery_at = Some(time);
        }
    }

    pub fn activity(&self) -> QueueActivity {
        /// With a shorter mean, workers probably ack each message before they process it.
        const MIN_MEASURABLE_JOB: Seconds = 0.1;

        let now = self.last_read_at.unwrap_or_default();
        let service = self
            .metrics
            .service
            .filter(|service| service.mean >= MIN_MEASURABLE_JOB && !self.counters.auto_ack);
        QueueActivity {
            no_delivery_for: now - self.last_delivery_at,
            idle: self.metrics.is_idle(),
            delivered_ago: self.last_counted_delivery_at.map(|at| now - at),
            redelivered_ago: self.last_redelivery_at.map(|at| now - at),
            job_times: service.map(|it| JobTimes {
                mean: it.mean,
                longest: it.longest_hold(),
                are_buffered: self.metrics.prefetch != Some(1) && it.buffer_wait() > 0.0,
            }),
            ..self.readiness.activity()
        }
    }

    fn update_metrics(
        &mut self,
        time: Time,
        reading: &QueueReading,
        in_flight: Option<f64>,
        delta: CounterDelta,
    ) {
        let has_counters = delta.lag.is_some();
        let metrics = &mut self.metrics;
        metrics.ready = reading.ready;
        metrics.in_flight = in_flight;
        metrics.waiting.clear();
        metrics.waiting.extend(self.flow.queue().cohorts(time));
        let longest_wait = self.flow.queue().longest_wait(time);
        metrics.stalled_for = (time - self.stalled_since).max(0.0);
        metrics.oldest_age =
            (!self.flow.queue().head_age_unknown()).then(|| longest_wait.max(metrics.stalled_for));
        metrics.quiet_for = time - self.last_message_at;
        metrics.observed_for = time - self.observed_since;
        metrics.unacked_withheld = reading.stats.is_some() && in_flight.is_none();
        metrics.arrival_rate = self.arrivals.current_rate().filter(|_| has_counters);
        metrics.traffic = self.arrivals.traffic();
        metrics.completion_rate = self.completions.per_second().filter(|_| has_counters);
        metrics.redelivery_rate = self.redeliveries.per_second().filter(|_| has_counters);
        metrics.service = self.service_time.model();

        metrics.consuming = self.readiness.consuming;
        metrics.external_workers = self.readiness.external_workers();
        let concurrency = self.service_time.concurrency();
        metrics.busy = in_flight.map(|held| (held / concurrency).min(metrics.total_workers()));
        metrics.booting_for.clear();
        metrics.booting_for.extend(self.readiness.booting_for(time));
        metrics.ever_consumed = self.readiness.ever_consumed;
        metrics.none_consuming_for = self.readiness.none_consuming_since.map(|since| time - since);
        metrics.startup = self.readiness.startup;
        metrics.restart_overhead = self.turnover.overhead(metrics.startup);
        if let Some(stats) = reading.stats {
            metrics.auto_delete = stats.auto_delete;
            metrics.single_active = stats.single_active;
            metrics.prefetch = stats.prefetch;
        }
        let not_due = reading.not_due_in_workers + reading.not_due_in_queue;
        metrics.workers_filled_by_scheduled =
            self.readiness.workers_filled_by(not_due, metrics.prefetch);
        metrics.scheduled = not_due + reading.in_delay_queue;
        metrics.alarm = reading.alarm;
    }

    /// Takes the age of the messages that were waiting at the first reading from the publisher's
    /// timestamp. Later messages are timed by our own clock, which cannot be skewed.
    fn backdate_initial_backlog(&mut self, now: Now, reading: &QueueReading) {
        if !self.flow.queue().head_age_unknown() {
            self.implausible_age = None;
        } else if let Some(timestamp) = reading.stats.and_then(|stats| stats.head_timestamp) {
            // It should be seconds, but publishers also write milliseconds and finer units.
            let age = now.wall.timestamp_millis() as f64 / 1000.0 - in_seconds(timestamp as f64);
            if PLAUSIBLE_AGE.contains(&age) {
                self.implausible_age = None;
                self.flow.backdate_initial_backlog(now.time + -age);
            } else {
                self.implausible_age = Some(age);
            }
        }
    }

    pub fn metrics(&self) -> &Metrics {
        &self.metrics
    }

    /// Percentiles of critical time over the last five minutes, including unfinished messages.
    pub fn critical_time<const N: usize>(&self, percentiles: [f64; N]) -> [Option<Seconds>; N] {
        let held =
            Cohort { age: self.metrics.stalled_for, count: self.metrics.in_flight.unwrap_or(0.0) };
        let unfinished = self.metrics.waiting.iter().copied().chain([held]);
        self.critical_times.percentiles(percentiles, unfinished)
    }

    /// The percentiles that users see.
    pub fn critical_time_status(&self, sla: Option<Sla>) -> CriticalTimeStatus {
        let sla_percentile = sla.map_or(DEFAULT_PERCENTILE, |sla| sla.percentile());
        let [p50, p95, p99, at_sla] = self.critical_time([50.0, 95.0, 99.0, sla_percentile]);
        CriticalTimeStatus { p50, p95, p99, at_sla: sla.and(at_sla), source: self.source() }
    }

    pub fn source(&self) -> CriticalTimeSource {
        self.critical_times.source()
    }

    pub fn warning(&self) -> Option<Warning> {
        if self.counters.auto_ack {
            return Some(Warning::AutoAck);
        }
        if let Some(claimed_age) = self.implausible_age {
            return Some(Warning::TimestampIgnored { claimed_age });
        }
        // A new queue has no statistics for its first seconds.
        if self.metrics.unacked_withheld && self.metrics.stats_are_complete() {
            return Some(Warning::UnackedWithheld);
        }
        self.critical_times.warning()
    }
}
