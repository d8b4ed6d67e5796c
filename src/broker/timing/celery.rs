//! Follows Celery's events, to get the timestamps of each task and to count the unfinished tasks.
//!
//! A worker's events arrive in order, but the publisher's `task-sent` event may arrive at any point
//! among them. A task with an ETA must not start before that time. A worker takes it from the queue
//! at once and holds it unacked, so the broker's numbers alone would show it as work in progress.

use std::{
    borrow::Cow,
    collections::HashMap,
    hash::{BuildHasher, RandomState},
};

use serde::Deserialize;
use tokio::time::Instant;

use super::{
    parse::{parse_one_or_many, parse_rfc3339},
    report_buffer::{MessageTimestamps, ReportBuffer},
};
use crate::model::{QueueReading, Seconds};

pub const EXCHANGE: &str = "celeryev";
pub const BINDING_KEYS: [&str; 2] = ["task.#", "worker.#"];

/// The size limit of each table of tasks. A task that does not fit produces no report.
const MAX_TASKS: usize = 50_000;
const MAX_WORKERS: usize = 10_000;
const MAX_NAME_BYTES: usize = 255;
/// A worker counts as dead after this long without an event.
const WORKER_TIMEOUT: Seconds = 30.0;
const WORKER_TIMEOUT_WITHOUT_HEARTBEATS: Seconds = 3600.0;

#[derive(Deserialize)]
struct CeleryEvent<'a> {
    #[serde(rename = "type", borrow)]
    kind: Cow<'a, str>,
    timestamp: f64,
    #[serde(borrow)]
    hostname: Cow<'a, str>,
    #[serde(default, borrow)]
    uuid: Cow<'a, str>,
    retries: Option<u32>,
    queue: Option<String>,
    eta: Option<String>,
    runtime: Option<f64>,
}

/// The hash of a task's UUID.
type TaskId = u64;

/// One execution of a task. A retry keeps the ID of the task.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct TaskAttempt {
    id: TaskId,
    retries: u32,
}

#[derive(Default)]
pub struct CeleryTracker {
    hasher: RandomState,
    /// The tasks that have been sent, and that no worker has.
    queued: RecentAttempts<SentTask>,
    received: HashMap<TaskId, ReceivedTask>,
    /// The tasks that finished before their `task-sent` event arrived.
    finished: RecentAttempts<FinishedTask>,
    /// By host name.
    workers: HashMap<String, CeleryWorker>,
}

/// The contents of a `task-sent` event.
struct SentTask {
    queue: String,
    publisher: String,
    /// When the task was sent, or its ETA if that is later.
    due: f64,
    has_eta: bool,
}

struct ReceivedTask {
    retries: u32,
    worker: String,
    sent: Option<SentTask>,
    eta: Option<f64>,
    started: Option<f64>,
    /// The worker has gone offline, so the broker has requeued the task.
    requeued: bool,
}

struct FinishedTask {
    worker: String,
    started: Option<f64>,
    finished: f64,
}

#[derive(Default)]
struct CeleryWorker {
    /// This is monotonic, so that a jump of the wall clock does not make every worker seem dead.
    last_event_at: Option<Instant>,
    sends_heartbeats: bool,
    /// The queue of the last finished task. It is assumed for tasks without a `task-sent` event.
    last_queue: Option<String>,
}

/// The numbers of unfinished tasks of one queue.
#[derive(Clone, Copy, Default)]
pub struct UnfinishedTasks {
    /// Received by a worker, and due.
    received_due: u64,
    /// Received by a worker, and waiting for their ETA.
    received_not_due: u64,
    /// The part of `received_not_due` that is back in the queue, as the worker has gone offline.
    requeued_not_due: u64,
    /// In the queue, never received, and waiting for their ETA.
    queued_not_due: u64,
}

impl UnfinishedTasks {
    /// Adds the counts to `reading`, and removes the tasks that are not due from its backlog.
    pub fn apply_to(&self, reading: &mut QueueReading) {
        reading.not_due_in_workers = self.received_not_due;
        reading.reported_in_flight = self.received_due;
        let requeued = self.requeued_not_due.min(reading.ready);
        reading.not_due_in_queue = self.queued_not_due.min(reading.ready - requeued);
        reading.ready -= requeued + reading.not_due_in_queue;
    }
}

impl CeleryTracker {
    /// Handles the events in one message, and adds a report to `buffer` for each finished task.
    pub fn ingest(&mut self, body: &[u8], now: f64, buffer: &mut ReportBuffer) {
        match parse_one_or_many::<CeleryEvent>(body) {
            Ok(events) => {
                for event in events {
                    self.handle_event(event, now, buffer);
                }
            }
            Err(cause) => buffer.record_dropped(None, cause, now),
        }
    }

    fn handle_event(&mut self, event: CeleryEvent, now: f64, buffer: &mut ReportBuffer) {
        let queue = event.queue.as_deref().unwrap_or_default();
        if event.hostname.len() > MAX_NAME_BYTES || queue.len() > MAX_NAME_BYTES {
            return buffer.record_dropped(None, "had too long a name", now);
        }
        let id = self.hasher.hash_one(&event.uuid);
        let attempt = TaskAttempt { id, retries: event.retries.unwrap_or(0) };
        if event.kind == "task-sent" {
            return self.handle_sent(attempt, event, now, buffer);
        }

        if self.workers.len() >= MAX_WORKERS && !self.workers.contains_key(&*event.hostname) {
            return;
        }
        let worker = self.workers.entry(event.hostname.to_string()).or_default();
        worker.last_event_at = Some(Instant::now());
        worker.sends_heartbeats |= event.kind.starts_with("worker-");

        let task_at_this_worker =
            self.received.get_mut(&id).filter(|task| task.worker == event.hostname);
        match (&*event.kind, task_at_this_worker) {
            ("task-received", _) => self.handle_received(attempt, &event, now, buffer),
            ("task-started", Some(task)) => task.started = Some(event.timestamp),
            // The tracked task is already the next attempt, which this event does not finish.
            ("task-retried", Some(ReceivedTask { started: None, .. })) => {}
            ("task-succeeded" | "task-failed" | "task-retried", Some(_)) => {
                self.finish(id, &event, now, buffer);
            }
            ("task-revoked" | "task-rejected", Some(_)) => self.unassign(|other, _| other == id),
            ("worker-offline", _) => self.handle_worker_offline(&event.hostname, now),
            _ => {}
        }
    }

    fn handle_sent(
        &mut self,
        attempt: TaskAttempt,
        event: CeleryEvent,
        now: f64,
        buffer: &mut ReportBuffer,
    ) {
        let due = event.eta().map_or(event.timestamp, |eta| eta.max(event.timestamp));
        let Some(queue) = event.queue else { return };
        let publisher = event.hostname.into_owned();
        let sent = SentTask { queue, publisher, due, has_eta: event.eta.is_some() };
        if let Some(task) = self.received.get_mut(&attempt.id)
            && task.retries == attempt.retries
        {
            task.sent = Some(sent);
        } else if let Some(finished) = self.finished.remove(attempt) {
            self.report(sent, &finished, now, buffer);
        } else {
            self.queued.insert(attempt, sent);
        }
    }

    fn handle_received(
        &mut self,
        attempt: TaskAttempt,
        event: &CeleryEvent,
        now: f64,
        buffer: &mut ReportBuffer,
    ) {
        // A retry may be received before the `task-retried` event of the previous attempt.
        if self.received.get(&attempt.id).is_some_and(|task| task.retries < attempt.retries) {
            self.finish(attempt.id, event, now, buffer);
        }
        // A redelivered task keeps the time at which it was sent.
        let redelivered = self.received.remove(&attempt.id).and_then(|task| task.sent);
        let queued = self.queued.remove(attempt);
        if self.received.len() < MAX_TASKS {
            let task = ReceivedTask {
                retries: attempt.retries,
                worker: event.hostname.to_string(),
                sent: redelivered.or(queued),
                eta: event.eta(),
                started: None,
                requeued: false,
            };
            self.received.insert(attempt.id, task);
        }
    }

    fn handle_worker_offline(&mut self, worker: &str, now: f64) {
        self.unassign(|_, task| task.worker == worker && !task.is_waiting_for_eta(now));
        // The broker's counters do not show that a task was requeued, so the tasks that wait for
        // their ETA still count as received.
        for task in self.received.values_mut().filter(|task| task.worker == worker) {
            task.requeued = true;
        }
    }

    fn finish(&mut self, id: TaskId, event: &CeleryEvent, now: f64, buffer: &mut ReportBuffer) {
        let Some(task) = self.received.remove(&id) else { return };
        let started = task.started.or(event.runtime.map(|runtime| event.timestamp - runtime));
        let finished = FinishedTask { worker: task.worker, started, finished: event.timestamp };
        match task.sent {
            Some(sent) => self.report(sent, &finished, now, buffer),
            None => self.finished.insert(TaskAttempt { id, retries: task.retries }, finished),
        }
    }

    fn report(&mut self, sent: SentTask, task: &FinishedTask, now: f64, buffer: &mut ReportBuffer) {
        let timestamps = MessageTimestamps {
            due: sent.due,
            started: task.started,
            finished: task.finished,
            publisher_host: Some(&sent.publisher),
            worker_host: Some(&task.worker),
        };
        buffer.add(&sent.queue, &timestamps, now);
        if let Some(worker) = self.workers.get_mut(&task.worker) {
            worker.last_queue = Some(sent.queue);
        }
    }

    /// Moves the matching tasks from `received` back to `queued`, as they may be delivered again.
    fn unassign(&mut self, predicate: impl Fn(TaskId, &ReceivedTask) -> bool) {
        for (id, task) in self.received.extract_if(|id, task| predicate(*id, task)) {
            if let Some(sent) = task.sent {
                self.queued.insert(TaskAttempt { id, retries: task.retries }, sent);
            }
        }
    }

    fn remove_dead_workers(&mut self) {
        let dead: Vec<_> = self.workers.extract_if(|_, worker| worker.is_dead()).collect();
        for (name, _) in dead {
            self.unassign(|_, task| task.worker == name);
        }
    }

    /// Counts the unfinished tasks, by queue name.
    pub fn unfinished_tasks(&mut self, now: f64) -> HashMap<&str, UnfinishedTasks> {
        self.remove_dead_workers();
        let mut by_queue: HashMap<&str, UnfinishedTasks> = HashMap::new();
        for task in self.received.values() {
            let queue = match &task.sent {
                Some(sent) => Some(&sent.queue),
                None => self.workers.get(&task.worker).and_then(|it| it.last_queue.as_ref()),
            };
            let Some(queue) = queue else { continue };
            let counts = by_queue.entry(queue).or_default();
            if task.is_waiting_for_eta(now) {
                counts.received_not_due += 1;
                counts.requeued_not_due += u64::from(task.requeued);
            } else if !task.requeued {
                counts.received_due += 1;
            }
        }
        for sent in self.queued.values().filter(|sent| sent.has_eta && sent.due > now) {
            by_queue.entry(&sent.queue).or_default().queued_not_due += 1;
        }
        by_queue
    }
}

impl CeleryEvent<'_> {
    fn eta(&self) -> Option<f64> {
        self.eta.as_deref().and_then(parse_rfc3339)
    }
}

impl ReceivedTask {
    fn is_waiting_for_eta(&self, now: f64) -> bool {
        self.started.is_none() && self.eta.is_some_and(|eta| eta > now)
    }
}

impl CeleryWorker {
    fn is_dead(&self) -> bool {
        let timeout =
            if self.sends_heartbeats { WORKER_TIMEOUT } else { WORKER_TIMEOUT_WITHOUT_HEARTBEATS };
        self.last_event_at.is_none_or(|at| at.elapsed().as_secs_f64() > timeout)
    }
}

/// A bounded map, which drops its older half when it is full.
struct RecentAttempts<T> {
    newer: HashMap<TaskAttempt, T>,
    older: HashMap<TaskAttempt, T>,
}

impl<T> Default for RecentAttempts<T> {
    fn default() -> Self {
        Self { newer: HashMap::new(), older: HashMap::new() }
    }
}

impl<T> RecentAttempts<T> {
    fn insert(&mut self, attempt: TaskAttempt, value: T) {
        if self.newer.len() >= MAX_TASKS {
            self.older = std::mem::take(&mut self.newer);
        }
        self.newer.insert(attempt, value);
    }

    fn values(&self) -> impl Iterator<Item = &T> {
        self.newer.values().chain(self.older.values())
    }

    fn remove(&mut self, attempt: TaskAttempt) -> Option<T> {
        self.newer.remove(&attempt).or_else(|| self.older.remove(&attempt))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const NOW: f64 = ReportBuffer::NOW;

    struct CeleryFixture {
        tracker: CeleryTracker,
        buffer: ReportBuffer,
    }

    impl CeleryFixture {
        fn new() -> Self {
            Self { tracker: CeleryTracker::default(), buffer: ReportBuffer::for_orders_queue() }
        }

        /// Delivers an event of the only task, with a timestamp `ago` seconds in the past.
        fn event_with(&mut self, kind: &str, ago: f64, mut event: Value) -> &mut Self {
            let host = if kind == "task-sent" { "gen1@web" } else { "celery@a" };
            let common_fields = json!({ "type": kind, "timestamp": NOW - ago, "hostname": host,
                                "uuid": "1", "queue": "orders" });
            event.as_object_mut().unwrap().extend(common_fields.as_object().unwrap().clone());
            self.tracker.ingest(event.to_string().as_bytes(), NOW, &mut self.buffer);
            self
        }

        fn event(&mut self, kind: &str, ago: f64) -> &mut Self {
            self.event_with(kind, ago, json!({}))
        }

        /// The numbers of received tasks that are not due and that are due, `later` seconds from
        /// now.
        fn received_counts(&mut self, later: f64) -> (u64, u64) {
            let tasks =
                self.tracker.unfinished_tasks(NOW + later).remove("orders").unwrap_or_default();
            (tasks.received_not_due, tasks.received_due)
        }
    }

    #[test]
    fn the_publisher_s_event_may_come_at_any_point() {
        for point in 0..4 {
            let mut events =
                vec![("task-received", 4.0), ("task-started", 3.0), ("task-succeeded", 1.0)];
            events.insert(point, ("task-sent", 5.0));
            let mut celery = CeleryFixture::new();
            for (kind, ago) in events {
                celery.event(kind, ago);
            }
            assert_eq!(
                (celery.buffer.times_in_millis(), celery.received_counts(0.0)),
                (vec![(4000, Some(2000))], (0, 0))
            );
        }
    }

    #[test]
    fn a_task_with_an_eta_is_scheduled_until_then_and_counts_from_then() {
        let eta = || json!({ "eta": "2027-01-04T09:30:25+00:00" });
        let mut celery = CeleryFixture::new();
        celery.event_with("task-sent", 5.0, eta()).event_with("task-received", 4.0, eta());
        assert_eq!([celery.received_counts(9.0), celery.received_counts(11.0)], [(1, 0), (0, 1)]);
        celery.event("task-started", -10.5).event("task-succeeded", -11.0);
        assert_eq!(celery.buffer.times_in_millis(), [(1000, Some(500))]);
    }

    #[test]
    fn tasks_in_the_queue_are_no_backlog_until_they_are_due() {
        let mut celery = CeleryFixture::new();
        celery.event_with("task-sent", 5.0, json!({ "eta": "2027-01-04T10:30:15+00:00" }));
        let read = |celery: &mut CeleryFixture, ready| {
            let mut reading = QueueReading { ready, ..QueueReading::default() };
            celery.tracker.unfinished_tasks(NOW)["orders"].apply_to(&mut reading);
            (reading.ready, reading.not_due_in_queue)
        };
        assert_eq!([read(&mut celery, 1), read(&mut celery, 0)], [(0, 1), (0, 0)]);
        assert_eq!(read(celery.event_with("task-sent", 1.0, json!({ "retries": 1 })), 2), (1, 1));
    }

    #[test]
    fn a_retry_that_is_received_before_the_last_attempt_ends_is_an_attempt_of_its_own() {
        let again = || json!({ "retries": 1 });
        let mut celery = CeleryFixture::new();
        celery.event("task-sent", 9.0).event("task-received", 9.0).event("task-started", 8.0);
        celery.event_with("task-sent", 7.0, again()).event_with("task-received", 7.0, again());
        assert_eq!(celery.event("task-retried", 7.0).received_counts(0.0), (0, 1));
        celery.event("task-started", 6.5).event("task-failed", 6.0);
        assert_eq!(celery.buffer.times_in_millis(), [(2000, Some(1000)), (1000, Some(500))]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_worker_that_leaves_or_dies_holds_nothing_and_its_task_keeps_its_send_time() {
        let mut celery = CeleryFixture::new();
        celery.event("worker-heartbeat", 9.0).event("task-sent", 9.0).event("task-received", 8.0);
        tokio::time::advance(std::time::Duration::from_secs(29)).await;
        assert_eq!(celery.received_counts(3600.0), (0, 1), "only the wall clock has jumped");
        tokio::time::advance(std::time::Duration::from_secs(2)).await;
        assert_eq!(celery.received_counts(31.0), (0, 0));
        assert_eq!(
            celery.event("task-received", 7.0).event("worker-offline", 6.0).received_counts(0.0),
            (0, 0)
        );
        celery.event("task-received", 3.0).event("task-started", 2.0).event("task-succeeded", 1.0);
        assert_eq!(celery.buffer.times_in_millis(), [(8000, Some(1000))]);
    }
}
