//! Where the times of every tap are judged, and wait for the next round.

use std::collections::HashMap;

use chrono::{DateTime, TimeZone};

use crate::{
    broker::Queues,
    model::{OLDEST_MESSAGE, Seconds, TimingReport, Warning},
};

/// The most reports that are kept for one round, and the most queues with a warning.
const MOST_WAITING: usize = 50_000;
const MOST_WARNED: usize = 1000;
/// A message that claims to end further from now has a wrong timestamp.
const FURTHEST: Seconds = 86_400.0;
/// Clocks that differ by less than this agree.
const TOLERANCE: Seconds = 1.0;
/// How long a warning outlasts its last cause.
const MEMORY: Seconds = 60.0;
/// No more of a host's name is shown.
const LONGEST_NAME: usize = 80;

/// What a tap tells of one finished message.
pub(super) struct Times<'a> {
    /// When it was sent, or due if that is later.
    pub due: f64,
    pub started: Option<f64>,
    pub finished: f64,
    pub publisher: Option<&'a str>,
    pub worker: Option<&'a str>,
}

#[derive(Default)]
pub(super) struct Inbox {
    pub queues: Queues,
    reports: HashMap<String, Vec<TimingReport>>,
    waiting: usize,
    /// By queue, if it is known.
    flaws: HashMap<Option<String>, Flaws>,
}

/// The last of each kind, and when it was seen.
#[derive(Default)]
struct Flaws {
    dropped: Option<(f64, Warning)>,
    clocks: Option<(f64, Warning)>,
}

impl Inbox {
    pub fn accept(&mut self, queue: &str, times: &Times, now: f64) {
        if !self.queues.contains(queue) {
            return;
        }
        let Times { due, started, finished, publisher, worker } = *times;
        let spans = [due, started.unwrap_or(finished)].map(|time| (finished - time).abs());
        if !((finished - now).abs() < FURTHEST && spans.iter().all(|span| *span < OLDEST_MESSAGE)) {
            return self.discard(Some(queue), "had a time that cannot be right", now);
        }
        let worker = || clock_of("the worker", worker);
        let early = due - started.unwrap_or(finished);
        if early > TOLERANCE {
            // Its critical time would read low.
            return self.disagree(
                queue,
                clock_of("the publisher", publisher),
                worker(),
                early,
                now,
            );
        }
        if finished - now > TOLERANCE {
            self.disagree(queue, worker(), "queuepace".into(), finished - now, now);
        }
        if self.waiting >= MOST_WAITING {
            return self.discard(Some(queue), "came faster than reports are taken in", now);
        }
        self.waiting += 1;
        let report = TimingReport {
            critical_time: (finished - due).max(0.0),
            service_time: started.map(|started| (finished - started).max(0.0)),
        };
        match self.reports.get_mut(queue) {
            Some(reports) => reports.push(report),
            None => drop(self.reports.insert(queue.into(), vec![report])),
        }
    }

    pub fn discard(&mut self, queue: Option<&str>, cause: &'static str, now: f64) {
        let Some(flaws) = self.flaws_of(queue) else { return };
        let count = match flaws.dropped {
            Some((_, Warning::ReportsDropped { count, .. })) => count.saturating_add(1),
            _ => 1,
        };
        flaws.dropped = Some((now, Warning::ReportsDropped { count, cause }));
    }

    fn disagree(&mut self, queue: &str, ahead: String, behind: String, by: Seconds, now: f64) {
        if let Some(flaws) = self.flaws_of(Some(queue)) {
            flaws.clocks = Some((now, Warning::ClocksDisagree { ahead, behind, by }));
        }
    }

    fn flaws_of(&mut self, queue: Option<&str>) -> Option<&mut Flaws> {
        let key = queue.map(String::from);
        let fits = self.flaws.len() < MOST_WARNED || self.flaws.contains_key(&key);
        let ours = queue.is_none_or(|queue| self.queues.contains(queue));
        (fits && ours).then(|| self.flaws.entry(key).or_default())
    }

    pub fn take(&mut self) -> HashMap<String, Vec<TimingReport>> {
        self.waiting = 0;
        std::mem::take(&mut self.reports)
    }

    pub fn warnings(&mut self, now: f64) -> impl Iterator<Item = (Option<String>, Warning)> {
        self.flaws.retain(|_, Flaws { dropped, clocks }| {
            for flaw in [&mut *dropped, &mut *clocks] {
                flaw.take_if(|(seen, _)| (now - *seen).abs() > MEMORY);
            }
            dropped.is_some() || clocks.is_some()
        });
        self.flaws.iter().flat_map(|(queue, Flaws { dropped, clocks })| {
            dropped.iter().chain(clocks).map(|(_, warning)| (queue.clone(), warning.clone()))
        })
    }
}

fn clock_of(role: &str, host: Option<&str>) -> String {
    let Some(host) = host else { return role.into() };
    format!("{role} `{}`", String::from_iter(host.escape_debug().take(LONGEST_NAME)))
}

pub(super) fn seconds(time: DateTime<impl TimeZone>) -> f64 {
    time.timestamp_micros() as f64 / 1e6
}

#[cfg(test)]
impl Inbox {
    /// 2027-01-04 09:30:15 UTC.
    pub const NOW: f64 = 1_799_055_015.0;

    pub fn of_orders() -> Self {
        Self { queues: Queues::from_iter(["orders".into()]), ..Self::default() }
    }

    /// The critical and service times in milliseconds.
    pub fn times(&mut self) -> Vec<(u64, Option<u64>)> {
        let ms = |time: Seconds| (time * 1000.0).round() as u64;
        let reports = self.take().into_values().flatten();
        reports.map(|report| (ms(report.critical_time), report.service_time.map(ms))).collect()
    }

    pub fn complaints(&mut self) -> String {
        self.warnings(Self::NOW).map(|(_, warning)| warning.to_string()).collect()
    }
}
