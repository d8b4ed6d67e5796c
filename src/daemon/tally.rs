//! Adds a pool's readings up, into totals and into the points of its history.

use std::collections::{BTreeMap, VecDeque};

use crate::{
    decide::Times,
    model::{Cohort, Decision, Fleet, Metrics, Now, Seconds, Sla, Slice, Time},
    model::{HistoryRecord, PoolTotals, SERIES_STEP, SeriesPoint},
};

/// The SLA is judged over this long, as the percentiles are shown.
const WINDOW: Seconds = 300.0;
/// Fewer late messages than this are no missed SLA, however few there were in all.
const FEWEST_LATE: f64 = 2.5;
/// Arrivals become known some seconds late. Any later, and there was a gap.
const LONGEST_LAG: Seconds = 20.0;

#[derive(Default)]
pub(super) struct Tally {
    pub totals: PoolTotals,
    /// When the last reading was, and the workers that were up then.
    last: Option<(Time, u32)>,
    watched: Seconds,
    /// The point in the making, and the totals and `watched` at its start.
    point: SeriesPoint,
    before: (PoolTotals, Seconds),
    times: Times,
    /// The time, `finished` and `late` at the start of each recent point.
    recent: VecDeque<(Time, f64, f64)>,
    /// Up to when arrivals are known, in seconds since 1970.
    arrivals_until: Seconds,
    arrivals: BTreeMap<i64, u64>,
}

impl Tally {
    /// Returns what is ready for the history.
    pub fn add(
        &mut self,
        pool: &str,
        now: Now,
        metrics: Option<&Metrics>,
        fleet: Option<Fleet>,
        decision: Option<&Decision>,
    ) -> Vec<HistoryRecord> {
        let sla = decision.and_then(|decision| decision.sla);
        let up = fleet.map(|fleet| (now.time, fleet.size() + fleet.draining));
        if let Some((then, workers)) = std::mem::replace(&mut self.last, up) {
            self.watched += now.time - then;
            self.totals.worker_seconds += f64::from(workers) * (now.time - then);
        }
        if let Some(metrics) = metrics {
            self.place(now, &metrics.arrivals);
            self.times.add(&metrics.finished);
            if let Some(sla) = sla {
                self.totals.finished += metrics.finished.iter().map(|it| it.count).sum::<f64>();
                self.totals.late += over(sla, &metrics.finished);
            }
        }
        let at = now.wall.timestamp() / SERIES_STEP * SERIES_STEP;
        let records =
            if at == self.point.at { Vec::new() } else { self.close(pool, now, metrics, sla) };
        let point = &mut self.point;
        point.at = at;
        point.limit_ms = sla.map(|sla| millis(sla.limit()));
        point.backlog = point.backlog.max(metrics.map(|metrics| metrics.backlog() as i64));
        point.running = point.running.max(fleet.map(|fleet| fleet.running));
        point.desired = point.desired.max(decision.map(|decision| decision.desired));
        records
    }

    /// Spreads each slice over the steps that it covers.
    fn place(&mut self, now: Now, slices: &[Slice]) {
        let length: Seconds = slices.iter().map(|slice| slice.span).sum();
        let latest = now.wall.timestamp_millis() as f64 / 1e3 - length;
        let follows = (latest - LONGEST_LAG..=latest).contains(&self.arrivals_until);
        let mut start = if follows || slices.is_empty() { self.arrivals_until } else { latest };
        for slice in slices {
            let (end, mut left) = (start + slice.span, slice.count.max(0.0));
            while left > 0.0 {
                let at = start as i64 / SERIES_STEP * SERIES_STEP;
                let next = (at + SERIES_STEP) as f64;
                let part = if next < end { left * (next - start) / (end - start) } else { left };
                let whole = gain(self.totals.arrived, self.totals.arrived + part);
                if whole > 0 {
                    *self.arrivals.entry(at).or_default() += whole as u64;
                }
                self.totals.arrived += part;
                (start, left) = (next, left - part);
            }
            start = end;
        }
        self.arrivals_until = start;
    }

    fn close(
        &mut self,
        pool: &str,
        now: Now,
        metrics: Option<&Metrics>,
        sla: Option<Sla>,
    ) -> Vec<HistoryRecord> {
        let totals = self.totals;
        let (before, watched) = std::mem::replace(&mut self.before, (totals, self.watched));
        while self.recent.pop_front_if(|(then, ..)| now.time - *then > WINDOW).is_some() {}
        self.recent.push_back((now.time, before.finished, before.late));

        let (times, percentile) =
            (std::mem::take(&mut self.times), sla.map_or(95.0, |sla| sla.percentile()));
        let critical = metrics.and_then(|metrics| times.close(percentile, metrics));
        let point = SeriesPoint {
            watched_ms: millis(self.watched - watched),
            worker_ms: millis(totals.worker_seconds - before.worker_seconds),
            arrived: gain(before.arrived, totals.arrived),
            finished: gain(before.finished, totals.finished),
            late: gain(before.late, totals.late),
            // Zero stands for no message at all.
            critical_ms: critical.filter(|time| *time > 0.0).map(millis),
            ..std::mem::take(&mut self.point)
        };
        let arrivals = Vec::from_iter(std::mem::take(&mut self.arrivals));
        let arrivals =
            (!arrivals.is_empty()).then(|| HistoryRecord::Arrivals(pool.into(), arrivals));
        (point.at > 0)
            .then(|| HistoryRecord::SeriesPoint(pool.into(), point))
            .into_iter()
            .chain(arrivals)
            .collect()
    }

    /// If the SLA is missed: how many messages were late of late or are overdue, and of how many.
    pub fn missed(&self, sla: Sla, metrics: &Metrics) -> Option<(f64, f64)> {
        let (_, finished, late) = self.recent.front()?;
        let mut overdue = over(sla, &metrics.waiting);
        if metrics.oldest_age > Some(sla.limit()) {
            // What workers hold is older than what waits.
            overdue += metrics.in_flight.unwrap_or(0.0).min(metrics.servers());
        }
        let (late, all) =
            (self.totals.late - late + overdue, self.totals.finished - finished + overdue);
        (late >= FEWEST_LATE && late > sla.budget() * all).then_some((late, all))
    }
}

fn over(sla: Sla, cohorts: &[Cohort]) -> f64 {
    cohorts.iter().filter(|cohort| cohort.age > sla.limit()).map(|cohort| cohort.count).sum()
}

/// The whole messages between two totals. No fraction is lost from one step to the next.
fn gain(from: f64, to: f64) -> i64 {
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

    fn add(tally: &mut Tally, second: i64, metrics: &Metrics) -> Vec<HistoryRecord> {
        let wall = DateTime::from_timestamp(START + second, 0).unwrap();
        let now = Now { time: Time::START + second as f64, wall };
        let decision = Decision { sla: "p95 < 5s".parse().ok(), ..Decision::default() };
        tally.add("orders", now, Some(metrics), Some(Fleet::default()), Some(&decision))
    }

    #[test]
    fn one_late_message_misses_no_sla_and_several_do_for_five_minutes() {
        let (mut tally, sla, calm) = (Tally::default(), "5s".parse().unwrap(), Metrics::default());
        let late = |count| Metrics { finished: vec![Cohort { age: 9.0, count }], ..calm.clone() };
        add(&mut tally, 0, &late(1.0));
        assert_eq!(tally.missed(sla, &calm), None);
        add(&mut tally, 2, &late(2.0));
        assert_eq!(tally.missed(sla, &calm), Some((3.0, 3.0)));
        (3..310).for_each(|second| drop(add(&mut tally, second, &calm)));
        assert_eq!(tally.missed(sla, &calm), None);
    }

    #[test]
    fn arrivals_that_become_known_late_are_put_where_they_happened() {
        let arrivals =
            [(3.0, 0.0), (2.0, 100.0), (1.0, 1.0)].map(|(span, count)| Slice { span, count });
        let metrics = Metrics { arrivals: arrivals.into(), ..Metrics::default() };
        let records = add(&mut Tally::default(), 6, &metrics);
        let [HistoryRecord::Arrivals(_, counts)] = &records[..] else { panic!("no arrivals") };
        assert_eq!(*counts, [(START + 2, 50), (START + 4, 51)]);
    }
}
