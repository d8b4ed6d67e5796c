//! Validates the timestamps from a timing source, and buffers the reports until the next snapshot.

use std::collections::HashMap;

use crate::{
    broker::QueueSelector,
    model::{MAX_MESSAGE_AGE, Seconds, TimingReport, Warning},
};

const MAX_BUFFERED_REPORTS: usize = 50_000;
const MAX_QUEUES_WITH_WARNINGS: usize = 1000;
/// A finish time that is further from the present than this is invalid.
const MAX_FINISH_TIME_OFFSET: Seconds = 86_400.0;
/// A smaller difference between two clocks is ignored.
const CLOCK_SKEW_TOLERANCE: Seconds = 1.0;
/// How long a warning is shown after its last occurrence.
const WARNING_TTL: Seconds = 60.0;
/// A longer host name is truncated in warnings.
const MAX_HOST_NAME_CHARS: usize = 80;

/// The timestamps of one finished message.
pub struct MessageTimestamps<'a> {
    /// When the message was sent or, if it was delayed, when it became due.
    pub due: f64,
    pub started: Option<f64>,
    pub finished: f64,
    /// The host whose clock gave `due`.
    pub publisher_host: Option<&'a str>,
    /// The host whose clock gave `started` and `finished`.
    pub worker_host: Option<&'a str>,
}

#[derive(Default)]
pub struct ReportBuffer {
    /// Reports for other queues are ignored.
    pub queues: QueueSelector,
    reports: HashMap<String, Vec<TimingReport>>,
    report_count: usize,
    /// The key is the queue's name, or `None` for a report whose queue is unknown.
    warnings: HashMap<Option<String>, ReportWarnings>,
}

/// The latest warning of each kind for one queue.
#[derive(Default)]
struct ReportWarnings {
    dropped_reports: Option<TimestampedWarning>,
    clock_skew: Option<TimestampedWarning>,
}

struct TimestampedWarning {
    warning: Warning,
    raised_at: f64,
}

impl ReportBuffer {
    /// Buffers a report for the message, or raises a warning if its timestamps are unusable.
    pub fn add(&mut self, queue: &str, timestamps: &MessageTimestamps, now: f64) {
        if !self.queues.matches(queue) {
            return;
        }
        if !timestamps.are_plausible(now) {
            self.record_dropped(Some(queue), "had a time that cannot be right", now);
            return;
        }
        let MessageTimestamps { due, started, finished, publisher_host, worker_host } = *timestamps;
        let publisher_ahead_by = due - started.unwrap_or(finished);
        if publisher_ahead_by > CLOCK_SKEW_TOLERANCE {
            let warning = Warning::ClocksDisagree {
                ahead: describe_host("the publisher", publisher_host),
                behind: describe_host("the worker", worker_host),
                by: publisher_ahead_by,
            };
            self.record_clock_skew(queue, warning, now);
            // The report is not used, because its critical time would be too low.
            return;
        }
        let worker_ahead_by = finished - now;
        if worker_ahead_by > CLOCK_SKEW_TOLERANCE {
            let warning = Warning::ClocksDisagree {
                ahead: describe_host("the worker", worker_host),
                behind: "queuepace".into(),
                by: worker_ahead_by,
            };
            self.record_clock_skew(queue, warning, now);
        }
        if self.report_count >= MAX_BUFFERED_REPORTS {
            self.record_dropped(Some(queue), "came faster than reports are taken in", now);
            return;
        }
        self.report_count += 1;
        let report = TimingReport {
            critical_time: (finished - due).max(0.0),
            service_time: started.map(|started| (finished - started).max(0.0)),
        };
        // Unlike `entry`, this does not allocate a key for every report.
        if let Some(reports) = self.reports.get_mut(queue) {
            reports.push(report);
        } else {
            self.reports.insert(queue.into(), vec![report]);
        }
    }

    /// Counts a report that cannot be used, and raises a warning with the cause.
    pub fn record_dropped(&mut self, queue: Option<&str>, cause: &'static str, now: f64) {
        let Some(warnings) = self.warnings_of(queue) else { return };
        let count = match warnings.dropped_reports.as_ref().map(|previous| &previous.warning) {
            Some(Warning::ReportsDropped { count, .. }) => count.saturating_add(1),
            _ => 1,
        };
        let warning = Warning::ReportsDropped { count, cause };
        warnings.dropped_reports = Some(TimestampedWarning { warning, raised_at: now });
    }

    fn record_clock_skew(&mut self, queue: &str, warning: Warning, now: f64) {
        if let Some(warnings) = self.warnings_of(Some(queue)) {
            warnings.clock_skew = Some(TimestampedWarning { warning, raised_at: now });
        }
    }

    /// Returns `None` if the queue is not watched, or too many queues already have warnings.
    fn warnings_of(&mut self, queue: Option<&str>) -> Option<&mut ReportWarnings> {
        if queue.is_some_and(|queue| !self.queues.matches(queue)) {
            return None;
        }
        let key = queue.map(String::from);
        if self.warnings.len() >= MAX_QUEUES_WITH_WARNINGS && !self.warnings.contains_key(&key) {
            return None;
        }
        Some(self.warnings.entry(key).or_default())
    }

    /// Empties the buffer, and returns the reports by queue name.
    pub fn take_reports(&mut self) -> HashMap<String, Vec<TimingReport>> {
        self.report_count = 0;
        std::mem::take(&mut self.reports)
    }

    /// Removes the expired warnings, and returns the others, each with its queue if that is known.
    pub fn warnings(&mut self, now: f64) -> impl Iterator<Item = (Option<String>, Warning)> {
        // The wall clock may jump in either direction.
        let is_expired =
            |entry: &mut TimestampedWarning| (now - entry.raised_at).abs() > WARNING_TTL;
        self.warnings.retain(|_, warnings| {
            warnings.dropped_reports.take_if(is_expired);
            warnings.clock_skew.take_if(is_expired);
            warnings.dropped_reports.is_some() || warnings.clock_skew.is_some()
        });
        self.warnings.iter().flat_map(|(queue, warnings)| {
            let entries = warnings.dropped_reports.iter().chain(&warnings.clock_skew);
            entries.map(|entry| (queue.clone(), entry.warning.clone()))
        })
    }
}

impl MessageTimestamps<'_> {
    /// False if any timestamp is NaN.
    fn are_plausible(&self, now: f64) -> bool {
        let is_near_finish = |time: f64| (self.finished - time).abs() < MAX_MESSAGE_AGE;
        (self.finished - now).abs() < MAX_FINISH_TIME_OFFSET
            && is_near_finish(self.due)
            && self.started.is_none_or(is_near_finish)
    }
}

fn describe_host(role: &str, host: Option<&str>) -> String {
    let Some(host) = host else { return role.into() };
    let printable_host: String = host.escape_debug().take(MAX_HOST_NAME_CHARS).collect();
    format!("{role} `{printable_host}`")
}

#[cfg(test)]
impl ReportBuffer {
    /// 2027-01-04 09:30:15 UTC.
    pub const NOW: f64 = 1_799_055_015.0;

    pub fn for_orders_queue() -> Self {
        Self { queues: QueueSelector::from_iter(["orders".into()]), ..Self::default() }
    }

    /// The critical and service times in milliseconds.
    pub fn times_in_millis(&mut self) -> Vec<(u64, Option<u64>)> {
        let ms = |time: Seconds| (time * 1000.0).round() as u64;
        let reports = self.take_reports().into_values().flatten();
        reports.map(|report| (ms(report.critical_time), report.service_time.map(ms))).collect()
    }

    pub fn warning_text(&mut self) -> String {
        self.warnings(Self::NOW).map(|(_, warning)| warning.to_string()).collect()
    }
}
