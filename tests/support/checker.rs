//! The promises that hold through any fault, for a pool of example workers from an image.
//!
//!     let checker = Checker::start(&rig, &queue, MAX);
//!     let _queuepace = rig.run_file(&rig.pool(&queue, &Checker::keys(MAX), ""));
//!     checker.under_load(|| the_fault());
//!     checker.finish();

use std::collections::{HashMap, HashSet};
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use itertools::Itertools;
use serde_json::Value;

use super::{Container, Queue, Rig, docker, eventually, images, ms, wait_for};

/// The load keeps two workers busy, so at any moment there is a job to cut short.
const JOB_INTERVAL: Duration = ms(500);
const WORK: Duration = ms(900);

pub struct Checker<'a> {
    rig: &'a Rig,
    queue: &'a Queue,
    max: usize,
    /// Containers with similar labels, which queuepace must not touch.
    bystanders: Vec<Container>,
    listener: Child,
    events: Arc<Mutex<Vec<Event>>>,
    expected: Mutex<Expectations>,
}

#[derive(Default)]
struct Expectations {
    /// The jobs that the broker has confirmed.
    confirmed: HashSet<u64>,
    allow_redeliveries: bool,
    allow_kills: bool,
    victims: Vec<Container>,
}

#[derive(Clone, Debug)]
struct Event {
    action: String,
    container: Container,
    /// Its labels, and `name`, `signal` and `exitCode`.
    attributes: HashMap<String, String>,
}

/// What the engine's events say of the pool's workers.
struct Replayed {
    running: Vec<Container>,
    /// The most that ever ran at once.
    peak: usize,
}

impl<'a> Checker<'a> {
    /// The keys of a pool that follows its backlog up and down without delay.
    pub fn keys(max: usize) -> String {
        let rule =
            "metric = 'backlog_per_worker', target = 1, window = '2s', scale_in_after = '2s'";
        format!("max = {max}\nwarmup = '1s'\ntrack = [{{ {rule} }}]")
    }

    /// Call it before any worker is started. The pool is named after `queue`, and its `min` is 0.
    pub fn start(rig: &'a Rig, queue: &'a Queue, max: usize) -> Self {
        let (project, pool) = (&rig.project, &queue.name);
        let bystanders = [
            (&["run", "--detach"][..], format!("{project}-2"), pool.clone()),
            (&["create"], project.to_uppercase(), pool.clone()),
            (&["create"], project.clone(), format!("{pool}-2")),
        ]
        .map(|(command, project, pool)| {
            let labels = [
                format!("--label={}", rig.labels()[0]),
                format!("--label=queuepace.project={project}"),
                format!("--label=queuepace.pool={pool}"),
                "--label=queuepace.internal.number=1".into(),
            ];
            let labels = labels.each_ref().map(String::as_str);
            let rest = ["--network=none", images::worker(), "sleep", "3600"];
            Container(docker(&[command, &labels, &rest].concat()))
        });

        let since = chrono::Utc::now().format("--since=%s%.9f").to_string();
        let mut command = Command::new("docker");
        command.args(["events", &since, "--format={{json .}}", "--filter=type=container"]);
        command.arg("--filter=label=queuepace.pool");
        let mut listener = command.stdout(Stdio::piped()).spawn().unwrap();
        let events = Arc::<Mutex<Vec<Event>>>::default();
        let (lines, all) =
            (BufReader::new(listener.stdout.take().unwrap()).lines(), events.clone());
        thread::spawn(move || {
            lines.map_while(Result::ok).for_each(|line| all.lock().unwrap().push(Event::new(&line)))
        });
        let (bystanders, expected) = (bystanders.into(), Mutex::default());
        Self { rig, queue, max, bystanders, listener, events, expected }
    }

    /// Sends jobs all through `fault`, which begins when two workers run and a job is done.
    pub fn under_load<T>(&self, fault: impl FnOnce() -> T) -> T {
        let (keep_sending, stop) = channel::<()>();
        thread::scope(|scope| {
            scope.spawn(move || {
                while stop.recv_timeout(JOB_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                    self.send(1, WORK);
                }
            });
            // The load ends when this is dropped, even if `fault` panics.
            let _keep_sending = keep_sending;
            let done = self.queue.records().len();
            eventually("the pool is finishing jobs", || {
                self.running().len() >= self.max.min(2) && self.queue.records().len() > done
            });
            fault()
        })
    }

    /// Sends jobs. Only those that the broker confirms must be finished.
    pub fn send(&self, count: u64, work: Duration) {
        let confirmed = self.queue.try_send(count, work);
        self.expected.lock().unwrap().confirmed.extend(confirmed.into_iter().flatten());
    }

    /// The pool's running workers by the engine's events, oldest first.
    pub fn running(&self) -> Vec<Container> {
        self.replay().running
    }

    /// The running workers that have had no signal.
    pub fn unsignalled(&self) -> Vec<Container> {
        let signalled = self.with_event("kill");
        self.running().into_iter().filter(|worker| !signalled.contains(worker)).collect()
    }

    /// The pool's workers that have had an event of this kind.
    pub fn with_event(&self, action: &str) -> Vec<Container> {
        let events = self.events.lock().unwrap();
        let found = events.iter().filter(|event| event.action == action && self.owns(event));
        found.map(|event| event.container.clone()).collect()
    }

    /// The pool's containers by the engine's listing, with the stopped ones.
    pub fn containers(&self) -> Vec<Container> {
        let [project, pool] = [("project", &self.rig.project), ("pool", &self.queue.name)]
            .map(|(key, value)| format!("label=queuepace.{key}={value}"));
        Container::all(&[&project, &pool])
    }

    /// The fault ends connections, so the broker hands their jobs out again.
    pub fn allow_redeliveries(&self) {
        self.expected.lock().unwrap().allow_redeliveries = true;
    }

    /// The workers ignore their signal, so they are killed, but still not in mid-job.
    pub fn allow_kills(&self) {
        self.expected.lock().unwrap().allow_kills = true;
    }

    /// A running worker that the test is about to end. One job may be delivered again for it.
    pub fn victim(&self) -> Container {
        let victim = wait_for("a worker is running and has had no signal", || {
            self.unsignalled()
                .into_iter()
                .find(|it| !self.expected.lock().unwrap().victims.contains(it))
        });
        self.expected.lock().unwrap().victims.push(victim.clone());
        victim
    }

    /// The test has just thrown away the jobs that were waiting.
    pub fn forget_sent_jobs(&self) {
        // A job that is on its way now may have gone with them.
        thread::sleep(JOB_INTERVAL);
        self.expected.lock().unwrap().confirmed.clear();
    }

    /// Waits until all jobs are done and the pool is back at zero.
    #[track_caller]
    pub fn settle(&self) {
        eventually("every job is finished", || {
            let done: HashSet<_> = self.queue.records().iter().map(|record| record.id).collect();
            self.expected.lock().unwrap().confirmed.is_subset(&done)
        });
        eventually("the pool is back at zero", || self.running().is_empty());
    }

    /// Has the pool scale in, out to `max` and in again by itself, and checks all that happened.
    #[track_caller]
    pub fn finish(self) {
        self.settle();
        eventually("the pool scales out to max", || {
            if (self.queue.ready() as usize) < 4 * self.max {
                self.send(self.max as u64, WORK);
            }
            self.running().len() >= self.max
        });
        self.settle();
        eventually("no container is left behind", || self.containers().is_empty());
        self.check();
    }

    /// Checks what has happened so far.
    #[track_caller]
    pub fn check(&self) {
        let mut events = self.events.lock().unwrap().clone().into_iter();
        let touched = events.find(|event| self.bystanders.contains(&event.container));
        assert!(touched.is_none(), "a bystander was touched: {touched:?}");
        self.check_workers();
    }

    /// Like [`check`](Self::check), but ignores the bystanders. One of them belongs to another pool
    /// of the project, so `down` removes it.
    #[track_caller]
    pub fn check_workers(&self) {
        let (events, expected) =
            (self.events.lock().unwrap().clone(), self.expected.lock().unwrap());
        let most = self.replay().peak;
        assert!(most <= self.max, "{most} workers ran at once");

        let own =
            events.iter().filter(|it| self.owns(it) && !expected.victims.contains(&it.container));
        for (worker, events) in own.into_group_map_by(|event| &event.container) {
            let ends = events.iter().filter_map(|event| match event.action.as_str() {
                "kill" => Some(format!("signal {}", event.attributes["signal"])),
                "die" => Some(format!("exit {}", event.attributes["exitCode"])),
                _ => None,
            });
            // The example worker exits 0 only when it has finished what it holds.
            let ends = ends.collect_vec().join(", ");
            let fine = ["", "signal 15", "signal 15, exit 0"].contains(&ends.as_str())
                || expected.allow_kills && ends == "signal 15, signal 9, exit 137";
            assert!(fine, "{worker:?} did not get one signal and end by itself: {ends}");
        }

        let records = self.queue.records();
        let again = records.iter().filter(|record| record.redelivered).collect_vec();
        let excused = expected.allow_redeliveries || again.len() <= expected.victims.len();
        assert!(excused, "these jobs were cut short: {again:?}");
    }

    fn owns(&self, event: &Event) -> bool {
        event.attributes.get("queuepace.project") == Some(&self.rig.project)
            && event.attributes["queuepace.pool"] == self.queue.name
    }

    fn replay(&self) -> Replayed {
        let mut running = Vec::new();
        let mut peak = 0;
        for event in self.events.lock().unwrap().iter().filter(|event| self.owns(event)) {
            match event.action.as_str() {
                "start" => running.push(event.container.clone()),
                "die" => running.retain(|container| *container != event.container),
                _ => {}
            }
            peak = peak.max(running.len());
        }
        Replayed { running, peak }
    }
}

impl Drop for Checker<'_> {
    fn drop(&mut self) {
        self.listener.kill().ok();
        self.listener.wait().ok();
    }
}

impl Event {
    fn new(line: &str) -> Self {
        let mut event: Value = serde_json::from_str(line).unwrap();
        Self {
            action: event["Action"].as_str().unwrap().into(),
            container: Container(event["Actor"]["ID"].as_str().unwrap().into()),
            attributes: serde_json::from_value(event["Actor"]["Attributes"].take()).unwrap(),
        }
    }
}
