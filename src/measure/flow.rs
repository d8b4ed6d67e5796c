//! Infers the flow of messages through a queue from its depth, which is current, and its counters,
//! which are late.
//!
//! The depth shows how much the queue grew or shrank between two readings, but not how many
//! messages came and went in that interval. That number is first predicted from the workers'
//! throughput, and then confirmed when the counters next change.

use super::{
    counters::CounterDelta,
    fifo::FifoModel,
    service_time::{Occupancy, ServiceTimeEstimator, WorkSample},
};
use crate::model::{ArrivalInterval, Cohort, STATS_INTERVAL, Seconds, Time};

/// Counters that do not change confirm intervals once the oldest is this many lags old.
const LAGS_UNTIL_CONFIRMED: f64 = 2.0;
/// How long the counters may take to show a message that has left the queue.
const MAX_COUNTER_DELAY: Seconds = 2.0 * STATS_INTERVAL;
/// Keeps a division by an empty span finite.
const MIN_SPAN: Seconds = 1e-3;

#[derive(Default)]
pub(super) struct FlowEstimator {
    /// The waiting messages at the end of the last confirmed interval.
    confirmed: FifoModel,
    /// The waiting messages as they are predicted to be now.
    predicted: FifoModel,
    last: Option<FlowInterval>,
    unconfirmed: Vec<FlowInterval>,
    occupancy: Occupancy,
    /// How many of the messages in `confirmed` are in workers' prefetch buffers.
    buffered: f64,
    /// Deliveries a second in the intervals that were confirmed last.
    delivery_rate: f64,
    /// Started messages that the depth has shown and the counters have not, and since when.
    uncounted_starts: f64,
    uncounted_since: Time,
    /// Started messages that the depth has shown beyond the prediction. They are subtracted from
    /// the next prediction, so that none is counted twice.
    unpredicted_starts: f64,
    /// The result of `confirm`, kept to reuse its allocations.
    result: ConfirmedFlow,
}

/// The time between two readings.
#[derive(Clone, Copy, Default)]
struct FlowInterval {
    end: Time,
    span: Seconds,
    ready: f64,
    total_workers: f64,
    draining: f64,
    /// The share of the interval in which every worker held as many messages as it could.
    full_share: f64,
    /// The workers that were consuming throughout the interval.
    steady_workers: f64,
    /// The ready and buffered messages at the end of the interval.
    waiting: f64,
    /// How many messages workers started in the interval.
    started: f64,
}

/// The arrivals and waits in intervals that the counters have confirmed.
#[derive(Default)]
pub(super) struct ConfirmedFlow {
    pub until: Time,
    pub arrivals: Vec<ArrivalInterval>,
    /// How long the messages that were started had waited.
    pub waits: Vec<Cohort>,
}

impl FlowInterval {
    /// Ready messages show that every worker holds as many messages as it can.
    fn workers_full(&self) -> bool {
        self.ready > 0.0 && self.total_workers > 0.0
    }

    /// Advances `queue` through this interval, and returns how many messages arrived.
    fn apply_to(&self, queue: &mut FifoModel, on_start: impl FnMut(Cohort)) -> f64 {
        queue.advance(self.span, self.end, self.started, self.waiting, on_start)
    }

    /// How many messages the workers start in the part of the interval in which all are busy.
    fn expected_starts(&self, service_time: &ServiceTimeEstimator) -> f64 {
        let busy_share = if self.waiting > self.ready { 1.0 } else { self.full_share };
        let by_steady_workers = self.steady_workers * self.span * service_time.throughput();
        // Each new worker starts a message at once.
        busy_share * (by_steady_workers + self.total_workers - self.steady_workers)
    }
}

impl FlowEstimator {
    /// Starts at the first reading, or continues after a gap without learning from the gap.
    pub fn resume(&mut self, now: Time, ready: u64) {
        let ready = ready as f64;
        let span = self.last.map_or(0.0, |last| now - last.end);
        let gap = FlowInterval { end: now, span, ready, waiting: ready, ..FlowInterval::default() };
        let mut queue = std::mem::take(&mut self.predicted);
        if self.last.is_some() {
            gap.apply_to(&mut queue, |_| {});
        } else {
            queue = FifoModel::with_initial_backlog(now, ready);
        }
        *self = Self { predicted: queue, last: Some(gap), ..Self::default() };
        self.confirmed.copy_from(&self.predicted);
    }

    /// Adds the interval that ends with this reading of the depth.
    pub fn record_depth(
        &mut self,
        now: Time,
        ready: u64,
        total_workers: f64,
        draining: u32,
        service_time: &ServiceTimeEstimator,
    ) {
        let last = self.last.unwrap_or_default();
        let span = now - last.end;
        let steady_workers =
            if span > 0.0 { total_workers.min(last.total_workers) } else { total_workers };
        let mut interval = FlowInterval {
            end: now,
            span,
            ready: ready as f64,
            total_workers,
            draining: f64::from(draining),
            steady_workers,
            ..FlowInterval::default()
        };
        interval.full_share = match (last.workers_full(), interval.workers_full()) {
            (true, true) => 1.0,
            (false, false) => 0.0,
            _ => 0.5,
        };
        self.predict(interval, service_time);
    }

    fn predict(&mut self, mut interval: FlowInterval, service_time: &ServiceTimeEstimator) {
        let buffered = match service_time.buffered_when_full(interval.total_workers) {
            Some(buffered) if interval.workers_full() => buffered,
            _ => self.buffered,
        };
        interval.waiting = interval.ready + buffered;
        let expected = interval.expected_starts(service_time) - self.unpredicted_starts;
        interval.started = expected.max(self.predicted.len() - interval.waiting).max(0.0);
        self.unpredicted_starts =
            if interval.waiting > 0.0 { interval.started - expected } else { 0.0 };
        interval.apply_to(&mut self.predicted, |_| {});
        self.unconfirmed.push(interval);
        self.last = Some(interval);
    }

    /// Confirms the intervals that `delta` covers, if any, and trains `service_time` on them.
    pub fn confirm(
        &mut self,
        delta: CounterDelta,
        service_time: &mut ServiceTimeEstimator,
    ) -> Option<&ConfirmedFlow> {
        let now = self.last?.end;
        let covered = match delta.lag {
            // Counters that have not changed only cover the time before their lag.
            Some(lag) if delta.delivered + delta.finished == 0.0 => {
                if now - self.unconfirmed.first()?.end < LAGS_UNTIL_CONFIRMED * lag {
                    return None;
                }
                self.unconfirmed.partition_point(|interval| now - interval.end >= lag)
            }
            _ => self.unconfirmed.len(),
        };
        let mut unconfirmed = std::mem::take(&mut self.unconfirmed);
        let (intervals, later) = unconfirmed.split_at_mut(covered);
        let last = *intervals.last()?;
        let occupancy = Occupancy {
            held: delta.in_flight,
            total_workers: last.total_workers,
            draining: last.draining,
            full: last.workers_full(),
        };
        let depth_decrease = (self.confirmed.len() - self.buffered - last.ready).max(0.0);
        let sum = |of: fn(&FlowInterval) -> f64| intervals.iter().map(of).sum();
        service_time.observe(&WorkSample {
            span: sum(|each| each.span),
            full_span: sum(|each| each.span * each.full_share),
            full_work: sum(|each| each.span * each.full_share * each.steady_workers),
            draining_work: sum(|each| each.span * each.full_share * each.draining),
            finished: if delta.lag.is_some() { delta.finished } else { depth_decrease },
            has_counters: delta.lag.is_some(),
            before: std::mem::replace(&mut self.occupancy, occupancy),
            after: occupancy,
        });
        self.distribute_deliveries(intervals, delta, service_time);

        let result = &mut self.result;
        result.until = last.end;
        result.arrivals.clear();
        result.waits.clear();
        for interval in intervals {
            let count = interval.apply_to(&mut self.confirmed, |wait| result.waits.push(wait));
            result.arrivals.push(ArrivalInterval { span: interval.span, count });
        }

        // The later intervals are predicted again, from the confirmed state.
        self.predicted.copy_from(&self.confirmed);
        self.unpredicted_starts = 0.0;
        let later = later.to_vec();
        unconfirmed.clear();
        self.unconfirmed = unconfirmed;
        for interval in later {
            self.predict(interval, service_time);
        }
        Some(&self.result)
    }

    /// Corrects `waiting` in each interval, and gives each its share of the counted deliveries.
    fn distribute_deliveries(
        &mut self,
        intervals: &mut [FlowInterval],
        delta: CounterDelta,
        service_time: &ServiceTimeEstimator,
    ) {
        let in_service = self.occupancy.in_service(service_time.concurrency());
        let buffered = (self.occupancy.held - in_service).max(0.0);
        let buffered_before = std::mem::replace(&mut self.buffered, buffered);
        let last_index = intervals.len() - 1;
        let end = intervals[last_index].end;
        let span: Seconds = intervals.iter().map(|interval| interval.span).sum();
        let rate_before = self.delivery_rate;
        self.delivery_rate = delta.delivered / span.max(MIN_SPAN);
        let capacity = service_time.throughput() * self.occupancy.total_workers;
        // A burst that went straight into empty prefetch buffers never shows in the depth. Its age
        // follows from how long it has kept all workers busy.
        let hidden_burst = buffered_before < 1.0 && buffered > capacity && capacity > rate_before;
        let burst_age = (delta.finished - rate_before * span) / (capacity - rate_before);

        // In each interval, workers started at least as many messages as the queue shrank by.
        let mut visible_starts = 0.0;
        let mut waiting_before = self.confirmed.len();
        for (index, interval) in intervals.iter_mut().enumerate() {
            let ago = end - interval.end;
            let buffered_then = match service_time.buffered_when_full(interval.total_workers) {
                Some(when_full) if interval.workers_full() && index < last_index => when_full,
                _ if hidden_burst && ago > burst_age.max(0.0) => buffered_before,
                _ if hidden_burst => buffered + (capacity - rate_before) * ago,
                _ => buffered + (buffered_before - buffered) * ago / span.max(MIN_SPAN),
            };
            interval.waiting = interval.ready + buffered_then;
            interval.started = (waiting_before - interval.waiting).max(0.0);
            visible_starts += interval.started;
            waiting_before = interval.waiting;
        }

        // Messages that left the queue and are never counted were purged, expired or redelivered.
        let may_still_be_counted = self.uncounted_starts > 0.0
            && end - self.uncounted_since < MAX_COUNTER_DELAY
            && delta.lag.is_some();
        if !may_still_be_counted {
            self.uncounted_starts = 0.0;
            self.uncounted_since = end;
        }
        let hidden_starts =
            delta.delivered - (buffered - buffered_before) - self.uncounted_starts - visible_starts;
        self.uncounted_starts = (-hidden_starts).max(0.0);
        distribute_hidden_starts(intervals, hidden_starts, service_time);
    }

    /// The `counted` messages in workers, raised by what the depth has shown since the count.
    pub fn in_flight(&self, counted: f64) -> f64 {
        let Some(last) = self.last else { return counted };
        let unconfirmed: f64 = self.unconfirmed.iter().map(|interval| interval.started).sum();
        let started = self.uncounted_starts + unconfirmed;
        let in_service = if last.workers_full() {
            last.total_workers
        } else {
            started.ceil().min(last.total_workers)
        };
        counted.max(in_service + last.waiting - last.ready)
    }

    /// The messages that are waiting now.
    pub fn queue(&self) -> &FifoModel {
        &self.predicted
    }

    pub fn backdate_initial_backlog(&mut self, oldest: Time) {
        self.confirmed.backdate_initial_backlog(oldest);
        self.predicted.backdate_initial_backlog(oldest);
    }
}

/// Distributes the started messages that did not show in the depth: to busy workers up to their
/// throughput, and the rest to idle workers.
fn distribute_hidden_starts(
    intervals: &mut [FlowInterval],
    hidden_starts: f64,
    service_time: &ServiceTimeEstimator,
) {
    /// These give an interval some weight even if it had no idle time or no worker.
    const MIN_IDLE_SHARE: f64 = 1e-9;
    const MIN_WORKERS: f64 = 1e-3;
    /// These keep a division by a total weight of zero finite.
    const MIN_BUSY_WEIGHT: f64 = 1e-12;
    const MIN_IDLE_WEIGHT: f64 = 1e-18;

    let busy_weight = |interval: &FlowInterval| {
        (interval.expected_starts(service_time) - interval.started).max(0.0)
    };
    let idle_weight = |interval: &FlowInterval| {
        let idle_share = 1.0 - interval.full_share + MIN_IDLE_SHARE;
        interval.span * idle_share * (interval.total_workers + MIN_WORKERS)
    };
    let total_busy: f64 = intervals.iter().map(busy_weight).sum();
    let total_idle: f64 = intervals.iter().map(idle_weight).sum();
    let to_busy = hidden_starts.clamp(0.0, total_busy);
    let to_idle = hidden_starts.max(0.0) - to_busy;
    for interval in intervals {
        interval.started += to_busy * busy_weight(interval) / total_busy.max(MIN_BUSY_WEIGHT)
            + to_idle * idle_weight(interval) / total_idle.max(MIN_IDLE_WEIGHT);
    }
}
