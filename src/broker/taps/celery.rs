//! Celery's events, joined into each task's times and into what the workers hold.
//!
//! A worker's events come in order, but the publisher's may come at any point among them.

use std::{
    borrow::Cow,
    collections::HashMap,
    hash::{BuildHasher, RandomState},
};

use serde::Deserialize;
use tokio::time::Instant;

use super::{
    audit::iso_time,
    inbox::{Inbox, Times},
    reports::one_or_many,
};
use crate::model::{QueueReading, Seconds};

pub(super) const EXCHANGE: &str = "celeryev";
pub(super) const KEYS: [&str; 2] = ["task.#", "worker.#"];

/// The most tasks in one table. Those beyond it are left to the estimate.
const MOST_TASKS: usize = 50_000;
const MOST_WORKERS: usize = 10_000;
const LONGEST_NAME: usize = 255;
/// A worker is gone after this long without a heartbeat, or without any event if it sends none.
const MISSED_BEATS: Seconds = 30.0;
const SILENCE: Seconds = 3600.0;

#[derive(Deserialize)]
struct Event<'a> {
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

/// The hash of a task's id, and how often it has been retried.
type Attempt = (u64, u32);

#[derive(Default)]
pub(super) struct Tasks {
    hasher: RandomState,
    /// Sent, and with no worker.
    sent: Recent<Sent>,
    /// By the hash of the id.
    taken: HashMap<u64, Taken>,
    /// Ended before we heard that they were sent.
    ended: Recent<Ended>,
    workers: HashMap<String, Worker>,
}

struct Sent {
    queue: String,
    publisher: String,
    due: f64,
    /// It was sent with an `eta`.
    timed: bool,
}

struct Taken {
    retries: u32,
    worker: String,
    sent: Option<Sent>,
    eta: Option<f64>,
    started: Option<f64>,
    /// Its worker has left, so it is back in the queue.
    returned: bool,
}

struct Ended {
    worker: String,
    started: Option<f64>,
    finished: f64,
}

#[derive(Default)]
struct Worker {
    /// On the monotonic clock, or a jump of the other would make all seem gone.
    heard: Option<Instant>,
    beats: bool,
    /// Stands in for the queue of a task that was sent before we listened.
    last_queue: Option<String>,
}

/// The tasks of one queue that have not ended.
#[derive(Clone, Copy, Default)]
pub(super) struct Held {
    /// Received by a worker, as are the next.
    scheduled: u64,
    due: u64,
    /// In the queue and not yet due: never received, and given back.
    early: u64,
    returned: u64,
}

impl Held {
    pub fn amend(&self, reading: &mut QueueReading) {
        (reading.scheduled, reading.in_hand) = (self.scheduled, self.due);
        let returned = self.returned.min(reading.ready);
        reading.early = self.early.min(reading.ready - returned);
        reading.ready -= returned + reading.early;
    }
}

impl Tasks {
    pub fn read(&mut self, body: &[u8], now: f64, inbox: &mut Inbox) {
        match one_or_many::<Event>(body) {
            Ok(events) => events.into_iter().for_each(|event| self.note(event, now, inbox)),
            Err(cause) => inbox.discard(None, cause, now),
        }
    }

    fn note(&mut self, event: Event, now: f64, inbox: &mut Inbox) {
        if event.hostname.len().max(event.queue.as_ref().map_or(0, String::len)) > LONGEST_NAME {
            return inbox.discard(None, "had too long a name", now);
        }
        let attempt = (self.hasher.hash_one(&event.uuid), event.retries.unwrap_or(0));
        if event.kind == "task-sent" {
            return self.send(attempt, event, now, inbox);
        }
        if self.workers.len() >= MOST_WORKERS && !self.workers.contains_key(&*event.hostname) {
            return;
        }
        let worker = self.workers.entry(event.hostname.to_string()).or_default();
        worker.heard = Some(Instant::now());
        worker.beats |= event.kind.starts_with("worker-");
        let own = self.taken.get_mut(&attempt.0).filter(|task| task.worker == event.hostname);
        match (&*event.kind, own) {
            ("task-received", _) => self.receive(attempt, &event, now, inbox),
            ("task-started", Some(task)) => task.started = Some(event.timestamp),
            // The next attempt may have been received already.
            ("task-retried", Some(Taken { started: None, .. })) => {}
            ("task-succeeded" | "task-failed" | "task-retried", Some(_)) => {
                self.end(attempt.0, &event, now, inbox);
            }
            ("task-revoked" | "task-rejected", Some(_)) => self.release(|id, _| id == attempt.0),
            // The broker's counters do not show that a task goes back, so it stays among the taken.
            ("worker-offline", _) => {
                self.release(|_, task| task.worker == event.hostname && !task.is_scheduled(now));
                let own = self.taken.values_mut().filter(|task| task.worker == event.hostname);
                own.for_each(|task| task.returned = true);
            }
            _ => {}
        }
    }

    fn send(&mut self, attempt: Attempt, event: Event, now: f64, inbox: &mut Inbox) {
        let due = event.eta().map_or(event.timestamp, |eta| eta.max(event.timestamp));
        let Some(queue) = event.queue else { return };
        let sent =
            Sent { queue, publisher: event.hostname.into_owned(), due, timed: event.eta.is_some() };
        match self.taken.get_mut(&attempt.0).filter(|task| task.retries == attempt.1) {
            Some(task) => task.sent = Some(sent),
            None => match self.ended.remove(attempt) {
                Some(ended) => self.report(sent, &ended, now, inbox),
                None => self.sent.insert(attempt, sent),
            },
        }
    }

    fn receive(&mut self, attempt: Attempt, event: &Event, now: f64, inbox: &mut Inbox) {
        let (id, retries) = attempt;
        if self.taken.get(&id).is_some_and(|task| task.retries < retries) {
            self.end(id, event, now, inbox);
        }
        let sent = self.taken.remove(&id).and_then(|task| task.sent).or(self.sent.remove(attempt));
        if self.taken.len() < MOST_TASKS {
            let (worker, eta) = (event.hostname.to_string(), event.eta());
            self.taken
                .insert(id, Taken { retries, worker, sent, eta, started: None, returned: false });
        }
    }

    fn end(&mut self, id: u64, event: &Event, now: f64, inbox: &mut Inbox) {
        let Some(Taken { retries, worker, sent, started, .. }) = self.taken.remove(&id) else {
            return;
        };
        let started = started.or(event.runtime.map(|runtime| event.timestamp - runtime));
        let ended = Ended { worker, started, finished: event.timestamp };
        match sent {
            Some(sent) => self.report(sent, &ended, now, inbox),
            None => self.ended.insert((id, retries), ended),
        }
    }

    fn report(&mut self, sent: Sent, ended: &Ended, now: f64, inbox: &mut Inbox) {
        let (publisher, worker) = (Some(sent.publisher.as_str()), Some(ended.worker.as_str()));
        let Ended { started, finished, .. } = *ended;
        let times = Times { due: sent.due, started, finished, publisher, worker };
        inbox.accept(&sent.queue, &times, now);
        if let Some(worker) = self.workers.get_mut(&ended.worker) {
            worker.last_queue = Some(sent.queue);
        }
    }

    /// Takes tasks from their workers. They may be delivered again.
    fn release(&mut self, chosen: impl Fn(u64, &Taken) -> bool) {
        for (id, task) in self.taken.extract_if(|id, task| chosen(*id, task)) {
            task.sent.into_iter().for_each(|sent| self.sent.insert((id, task.retries), sent));
        }
    }

    /// By queue.
    pub fn held(&mut self, now: f64) -> HashMap<&str, Held> {
        let is_gone = |_: &String, worker: &mut Worker| {
            let limit = if worker.beats { MISSED_BEATS } else { SILENCE };
            worker.heard.is_none_or(|heard| heard.elapsed().as_secs_f64() > limit)
        };
        for (name, _) in Vec::from_iter(self.workers.extract_if(is_gone)) {
            self.release(|_, task| task.worker == name);
        }
        let mut queues: HashMap<&str, Held> = HashMap::new();
        for task in self.taken.values() {
            let usual = || self.workers.get(&task.worker)?.last_queue.as_ref();
            let Some(queue) = task.sent.as_ref().map(|sent| &sent.queue).or_else(usual) else {
                continue;
            };
            let held = queues.entry(queue).or_default();
            match (task.is_scheduled(now), task.returned) {
                (true, returned) => {
                    held.scheduled += 1;
                    held.returned += u64::from(returned);
                }
                (false, true) => {}
                (false, false) => held.due += 1,
            }
        }
        for sent in self.sent.values().filter(|sent| sent.timed && sent.due > now) {
            queues.entry(&sent.queue).or_default().early += 1;
        }
        queues
    }
}

impl Event<'_> {
    fn eta(&self) -> Option<f64> {
        self.eta.as_deref().and_then(iso_time)
    }
}

impl Taken {
    fn is_scheduled(&self, now: f64) -> bool {
        self.started.is_none() && self.eta.is_some_and(|eta| eta > now)
    }
}

/// A table that forgets its older half when it is full.
struct Recent<T>([HashMap<Attempt, T>; 2]);

impl<T> Default for Recent<T> {
    fn default() -> Self {
        Self(Default::default())
    }
}

impl<T> Recent<T> {
    fn insert(&mut self, key: Attempt, value: T) {
        let [newer, older] = &mut self.0;
        if newer.len() >= MOST_TASKS {
            *older = std::mem::take(newer);
        }
        newer.insert(key, value);
    }

    fn values(&self) -> impl Iterator<Item = &T> {
        self.0.iter().flat_map(HashMap::values)
    }

    fn remove(&mut self, key: Attempt) -> Option<T> {
        self.0.iter_mut().find_map(|table| table.remove(&key))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const NOW: f64 = Inbox::NOW;

    struct Scene(Tasks, Inbox);

    impl Scene {
        fn new() -> Self {
            Self(Tasks::default(), Inbox::of_orders())
        }

        /// An event of the one task, `ago` seconds ago.
        fn hear(&mut self, kind: &str, ago: f64, mut event: Value) -> &mut Self {
            let host = if kind == "task-sent" { "gen1@web" } else { "celery@a" };
            let usual = json!({ "type": kind, "timestamp": NOW - ago, "hostname": host,
                                "uuid": "1", "queue": "orders" });
            event.as_object_mut().unwrap().extend(usual.as_object().unwrap().clone());
            self.0.read(event.to_string().as_bytes(), NOW, &mut self.1);
            self
        }

        fn at(&mut self, kind: &str, ago: f64) -> &mut Self {
            self.hear(kind, ago, json!({}))
        }

        /// The scheduled and the due.
        fn held(&mut self, later: f64) -> (u64, u64) {
            let held = self.0.held(NOW + later).remove("orders").unwrap_or_default();
            (held.scheduled, held.due)
        }
    }

    #[test]
    fn the_publisher_s_event_may_come_at_any_point() {
        for point in 0..4 {
            let mut events =
                vec![("task-received", 4.0), ("task-started", 3.0), ("task-succeeded", 1.0)];
            events.insert(point, ("task-sent", 5.0));
            let mut scene = Scene::new();
            events.into_iter().for_each(|(kind, ago)| _ = scene.at(kind, ago));
            assert_eq!((scene.1.times(), scene.held(0.0)), (vec![(4000, Some(2000))], (0, 0)));
        }
    }

    #[test]
    fn a_task_with_an_eta_is_scheduled_until_then_and_counts_from_then() {
        let eta = || json!({ "eta": "2027-01-04T09:30:25+00:00" });
        let mut scene = Scene::new();
        scene.hear("task-sent", 5.0, eta()).hear("task-received", 4.0, eta());
        assert_eq!([scene.held(9.0), scene.held(11.0)], [(1, 0), (0, 1)]);
        scene.at("task-started", -10.5).at("task-succeeded", -11.0);
        assert_eq!(scene.1.times(), [(1000, Some(500))]);
    }

    #[test]
    fn tasks_in_the_queue_are_no_backlog_until_they_are_due() {
        let mut scene = Scene::new();
        scene.hear("task-sent", 5.0, json!({ "eta": "2027-01-04T10:30:15+00:00" }));
        let read = |scene: &mut Scene, ready| {
            let mut reading = QueueReading { ready, ..QueueReading::default() };
            scene.0.held(NOW)["orders"].amend(&mut reading);
            (reading.ready, reading.early)
        };
        assert_eq!([read(&mut scene, 1), read(&mut scene, 0)], [(0, 1), (0, 0)]);
        assert_eq!(read(scene.hear("task-sent", 1.0, json!({ "retries": 1 })), 2), (1, 1));
    }

    #[test]
    fn a_retry_that_is_received_before_the_last_attempt_ends_is_an_attempt_of_its_own() {
        let again = || json!({ "retries": 1 });
        let mut scene = Scene::new();
        scene.at("task-sent", 9.0).at("task-received", 9.0).at("task-started", 8.0);
        scene.hear("task-sent", 7.0, again()).hear("task-received", 7.0, again());
        assert_eq!(scene.at("task-retried", 7.0).held(0.0), (0, 1));
        scene.at("task-started", 6.5).at("task-failed", 6.0);
        assert_eq!(scene.1.times(), [(2000, Some(1000)), (1000, Some(500))]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_worker_that_leaves_or_dies_holds_nothing_and_its_task_keeps_its_send_time() {
        let mut scene = Scene::new();
        scene.at("worker-heartbeat", 9.0).at("task-sent", 9.0).at("task-received", 8.0);
        tokio::time::advance(std::time::Duration::from_secs(29)).await;
        assert_eq!(scene.held(3600.0), (0, 1), "only the wall clock has jumped");
        tokio::time::advance(std::time::Duration::from_secs(2)).await;
        assert_eq!(scene.held(31.0), (0, 0));
        assert_eq!(scene.at("task-received", 7.0).at("worker-offline", 6.0).held(0.0), (0, 0));
        scene.at("task-received", 3.0).at("task-started", 2.0).at("task-succeeded", 1.0);
        assert_eq!(scene.1.times(), [(8000, Some(1000))]);
    }
}
