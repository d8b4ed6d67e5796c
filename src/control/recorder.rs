//! Adds up a pool's metrics into running totals and into the points of its history.

use std::collections::{BTreeMap, VecDeque};

use super::outputs::OutputBuffer;
use crate::{
    measure::LatencyHistogram,
    model::{
        ArrivalInterval, Cohort, DEFAULT_PERCENTILE, Decision, Fleet, HistoryRecord, Metrics, Now,
        PoolTotals, SERIES_STEP, Seconds, SeriesPoint, Sla, Time,
    },
};

/// The SLA is judged over this long, the same time that the percentiles in the status cover.
const SLA_WINDOW: Seconds = 300.0;
/// Fewer late messages than this do not miss the SLA, however few messages there were in all.
const MIN_LATE_MESSAGES: f64 = 2.5;
/// Arrivals become known some seconds after they happen. A longer delay means a gap in the readings.
const MAX_ARRIVAL_DELAY: Seconds = 20.0;

/// A pool as it is after a tick. `None` is unknown.
#[derive(Clone, Copy)]
pub(super) struct PoolSample<'a> {
    pub metrics: Option<&'a Metrics>,
    pub fleet: Option<Fleet>,
    pub decision: Option<&'a Decision>,
}

/// The evidence that an SLA is missed.
#[derive(Debug, PartialEq)]
pub(super) struct SlaMiss {
    /// The messages in the window that finished late, or are overdue.
    pub late: f64,
    pub total: f64,
}

#[derive(Default)]
pub(super) struct HistoryRecorder {
    pub totals: PoolTotals,
    /// How long the pool's workers have been known.
    observed_for: Seconds,
    last_fleet: Option<(Time, Fleet)>,
    open_point: OpenPoint,
    /// The totals at the start of each point in the SLA window, oldest first.
    window: VecDeque<(Time, PoolTotals)>,
    /// Up to when arrivals are known, in seconds since 1970.
    arrivals_known_until: Seconds,
    /// The arrivals that have not been output yet, by the start of their step.
    arrivals: BTreeMap<i64, u64>,
}

/// The point of the series that is being filled.
#[derive(Default)]
struct OpenPoint {
    point: SeriesPoint,
    critical_times: LatencyHistogram,
    totals_at_start: PoolTotals,
    observed_at_start: Seconds,
}

impl HistoryRecorder {
    pub fn add(&mut self, now: Now, pool: &str, sample: PoolSample, output: &mut OutputBuffer) {
        let PoolSample { metrics, fleet, decision } = sample;
        let sla = decision.and_then(|decision| decision.sla);
        self.add_worker_time(now.time, fleet);
        if let Some(metrics) = metrics {
            self.add_arrivals(now, &metrics.arrivals);
            self.open_point.critical_times.add(&metrics.new_critical_times);
            if let Some(sla) = sla {
                self.totals.finished +=
                    metrics.new_critical_times.iter().map(|it| it.count).sum::<f64>();
                self.totals.late += count_late(sla, &metrics.new_critical_times);
            }
        }
        let step = step_of(now.wall.timestamp());
        if step != self.open_point.point.at {
            self.close_point(now.time, pool, metrics, sla, output);
        }

        // A point has the highest value of each gauge within its step.
        let point = &mut self.open_point.point;
        point.at = step;
        point.limit_ms = sla.map(|sla| millis(sla.limit()));
        raise(&mut point.backlog, metrics.map(|metrics| metrics.backlog() as i64));
        raise(&mut point.running, fleet.map(|fleet| fleet.consuming()));
        raise(&mut point.desired, decision.map(|decision| decision.desired));
    }

    fn add_worker_time(&mut self, now: Time, fleet: Option<Fleet>) {
        if let Some((then, fleet)) = self.last_fleet {
            self.observed_for += now - then;
            self.totals.worker_seconds += f64::from(fleet.size() + fleet.draining) * (now - then);
        }
        self.last_fleet = fleet.map(|fleet| (now, fleet));
    }

    /// Places consecutive intervals on the wall clock, right after the earlier ones if possible.
    fn add_arrivals(&mut self, now: Now, intervals: &[ArrivalInterval]) {
        if intervals.is_empty() {
            return;
        }
        let length: Seconds = intervals.iter().map(|interval| interval.span).sum();
        let latest_start = now.wall.timestamp_millis() as f64 / 1e3 - length;
        let plausible_starts = latest_start - MAX_ARRIVAL_DELAY..=latest_start;
        if !plausible_starts.contains(&self.arrivals_known_until) {
            self.arrivals_known_until = latest_start;
        }
        for interval in intervals {
            self.spread_over_steps(self.arrivals_known_until, interval);
            self.arrivals_known_until += interval.span;
        }
    }

    fn spread_over_steps(&mut self, mut start: Seconds, interval: &ArrivalInterval) {
        let end = start + interval.span;
        let mut remaining = interval.count;
        while remaining > 0.0 {
            let step = step_of(start as i64);
            let step_end = (step + SERIES_STEP) as f64;
            let in_step = if step_end < end {
                remaining * (step_end - start) / (end - start)
            } else {
                remaining
            };
            let whole = whole_messages(self.totals.arrived, self.totals.arrived + in_step);
            if whole > 0 {
                *self.arrivals.entry(step).or_default() += whole as u64;
            }
            self.totals.arrived += in_step;
            remaining -= in_step;
            start = step_end;
        }
    }

    fn close_point(
        &mut self,
        now: Time,
        pool: &str,
        metrics: Option<&Metrics>,
        sla: Option<Sla>,
        output: &mut OutputBuffer,
    ) {
        let totals = self.totals;
        let next = OpenPoint {
            totals_at_start: totals,
            observed_at_start: self.observed_for,
            ..OpenPoint::default()
        };
        let closed = std::mem::replace(&mut self.open_point, next);
        let before = closed.totals_at_start;
        while self.window.pop_front_if(|(then, _)| now - *then > SLA_WINDOW).is_some() {}
        self.window.push_back((now, before));

        let is_first_sample = closed.point.at == 0;
        if !is_first_sample {
            let percentile = sla.map_or(DEFAULT_PERCENTILE, |sla| sla.percentile());
            let critical_time =
                metrics.and_then(|metrics| closed.critical_times.close(percentile, metrics));
            let point = SeriesPoint {
                watched_ms: millis(self.observed_for - closed.observed_at_start),
                worker_ms: millis(totals.worker_seconds - before.worker_seconds),
                arrived: whole_messages(before.arrived, totals.arrived),
                finished: whole_messages(before.finished, totals.finished),
                late: whole_messages(before.late, totals.late),
                // A critical time of zero means that there was no message.
                critical_ms: critical_time.filter(|time| *time > 0.0).map(millis),
                ..closed.point
            };
            output.record(HistoryRecord::SeriesPoint(pool.into(), point));
        }
        if !self.arrivals.is_empty() {
            let arrivals = std::mem::take(&mut self.arrivals).into_iter().collect();
            output.record(HistoryRecord::Arrivals(pool.into(), arrivals));
        }
    }

    /// `None` while the SLA is kept. Messages that are unfinished and overdue count as late.
    pub fn sla_miss(&self, sla: Sla, metrics: &Metrics) -> Option<SlaMiss> {
        let (_, window_start) = self.window.front()?;
        let mut overdue = count_late(sla, &metrics.waiting);
        if metrics.oldest_age.is_some_and(|age| age > sla.limit()) {
            // The messages in progress are older than those that wait.
            overdue += metrics.in_flight.unwrap_or(0.0).min(metrics.total_workers());
        }
        let late = self.totals.late - window_start.late + overdue;
        let total = self.totals.finished - window_start.finished + overdue;
        let is_missed = late >= MIN_LATE_MESSAGES && late > sla.budget() * total;
        is_missed.then_some(SlaMiss { late, total })
    }
}

/// The start of the step that contains a second.
fn step_of(second: i64) -> i64 {
    second / SERIES_STEP * SERIES_STEP
}

fn raise<T: Ord + Copy>(highest: &mut Option<T>, value: Option<T>) {
    if let Some(value) = value {
        *highest = Some(highest.map_or(value, |highest| highest.max(value)));
    }
}

fn count_late(sla: Sla, cohorts: &[Cohort]) -> f64 {
    cohorts.iter().filter(|cohort| cohort.age > sla.limit()).map(|cohort| cohort.count).sum()
}

/// The whole messages between two running totals. No fraction is lost from one step to the next.
fn whole_messages(from: f64, to: f64) -> i64 {
    (to.round() - from.round()) as i64
}

fn millis(time: Seconds) -> i64 {
    (time * 1e3).round() as i64
}

#[cfg(test)]
mod tests {
    use chrono::DateTime;

    use super::*;

    const START: i64 = 1_800_000_000;

    fn add(recorder: &mut HistoryRecorder, second: i64, metrics: &Metrics) -> Vec<HistoryRecord> {
        let wall = DateTime::from_timestamp(START + second, 0).unwrap();
        let now = Now { time: Time::START + second as f64, wall };
        let decision = Decision { sla: "p95 < 5s".parse().ok(), ..Decision::default() };
        let sample = PoolSample {
            metrics: Some(metrics),
            fleet: Some(Fleet::default()),
            decision: Some(&decision),
        };
        let mut output = OutputBuffer::default();
        recorder.add(now, "orders", sample, &mut output);
        output.take().records
    }

    #[test]
    fn one_late_message_misses_no_sla_and_several_do_for_five_minutes() {
        let mut recorder = HistoryRecorder::default();
        let sla = "5s".parse().unwrap();
        let idle = Metrics::default();
        let late = |count| Metrics {
            new_critical_times: vec![Cohort { age: 9.0, count }],
            ..idle.clone()
        };
        add(&mut recorder, 0, &late(1.0));
        assert_eq!(recorder.sla_miss(sla, &idle), None);
        add(&mut recorder, 2, &late(2.0));
        assert_eq!(recorder.sla_miss(sla, &idle), Some(SlaMiss { late: 3.0, total: 3.0 }));
        for second in 3..310 {
            add(&mut recorder, second, &idle);
        }
        assert_eq!(recorder.sla_miss(sla, &idle), None);
    }

    #[test]
    fn arrivals_that_become_known_late_are_put_where_they_happened() {
        let arrivals = [(3.0, 0.0), (2.0, 100.0), (1.0, 1.0)];
        let arrivals = arrivals.map(|(span, count)| ArrivalInterval { span, count });
        let metrics = Metrics { arrivals: arrivals.into(), ..Metrics::default() };
        let records = add(&mut HistoryRecorder::default(), 6, &metrics);
        let [HistoryRecord::Arrivals(_, counts)] = &records[..] else { panic!("no arrivals") };
        assert_eq!(*counts, [(START + 2, 50), (START + 4, 51)]);
    }
}
