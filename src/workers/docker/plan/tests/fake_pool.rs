//! Feeds the planner with observations and applies its actions, one second at a time.
//!
//! It works on the planner's own types, so a test can set up any state directly. The tests of the
//! whole reconciler use the simulated Docker API instead.

use std::{net::IpAddr, time::Duration};

use tokio::time::Instant;

use crate::{
    model::{Consumer, Counters, DesiredState, JobTimes, QueueActivity, SignalResponse},
    workers::docker::plan::{
        Container, ContainerAction, ContainerExit, ContainerPhase, ContainerRole, MemoryHeadroom,
        Observation, Planner, PlannerSettings, StoppedBy,
    },
    workers::docker::signal_route::SignalRoute,
};

/// In seconds, as are all times here.
pub const DRAIN_TIMEOUT: u64 = 100;
pub const START_TIMEOUT: u64 = 20;
pub const LONGEST_JOB: u64 = 15;
const ORIGINAL: ContainerRole = ContainerRole::Original { has_fixed_address: false };

/// What the workers of a version do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WorkerBehavior {
    /// Unsubscribes on its stop signal, and exits 0 when its job is done.
    Graceful,
    /// Exits with this code right after its start.
    Crashes(i64),
    /// Installs its signal handler and subscribes at this age.
    ConsumesAfter(u64),
    /// Has a signal handler, and never subscribes.
    NeverConsumes,
    /// Has a signal handler that does nothing.
    IgnoresSignal,
    /// Exits 143 at once.
    DiesOnSignal,
    /// Finishes its job, and exits 143.
    DrainsLikeJvm,
    /// Stays subscribed until its job is done.
    UnsubscribesAfterJob,
}

pub struct FakeWorker {
    pub container: Container,
    pub behavior: WorkerBehavior,
    pub started: u64,
    pub signalled: Option<u64>,
    pub busy: bool,
    /// Its channel is closed, and the process lives on.
    pub disconnected: bool,
    /// The messages that it has been delivered. It gets one each time it becomes busy.
    deliveries: u64,
    was_busy: bool,
}

pub struct FakePool {
    pub planner: Planner,
    pub start: Instant,
    pub second: u64,
    pub workers: Vec<FakeWorker>,
    pub behavior: WorkerBehavior,
    pub version: u32,
    pub max: u32,
    pub min: u32,
    /// The broker is lost.
    pub scale_in_blocked: bool,
    pub ready: u64,
    /// The workers ack each message before they do the work.
    pub acks_early: bool,
    last_delivery: Option<u64>,
    last_redelivery: Option<u64>,
    /// What the control loop remembers.
    pub signal_response: SignalResponse,
    /// The broker sees one address for all workers.
    pub nat: bool,
    pub memory: Option<MemoryHeadroom>,
    pub starts_per_second: usize,
    /// The second of each `Create`.
    pub creations: Vec<u64>,
}

impl FakePool {
    pub fn new(behavior: WorkerBehavior) -> Self {
        Self::with(behavior, &[1], false)
    }

    pub fn with(behavior: WorkerBehavior, weights: &[u32], is_compose_service: bool) -> Self {
        let drain_timeout = Duration::from_secs(DRAIN_TIMEOUT);
        let start_timeout = Duration::from_secs(START_TIMEOUT);
        let settings = PlannerSettings {
            weights: weights.into(),
            drain_timeout,
            start_timeout,
            is_compose_service,
        };
        let start = Instant::now();
        let mut pool = Self {
            planner: Planner::new(settings, start),
            start,
            second: 0,
            workers: Vec::new(),
            behavior,
            version: 0,
            max: 10,
            min: 0,
            scale_in_blocked: false,
            ready: 0,
            acks_early: false,
            last_delivery: None,
            last_redelivery: None,
            signal_response: SignalResponse::Unknown,
            nat: false,
            memory: None,
            starts_per_second: 4,
            creations: Vec::new(),
        };
        if is_compose_service {
            pool.add(1).container.role = ORIGINAL;
        }
        pool
    }

    pub fn behind_nat(self, nat: bool) -> Self {
        Self { nat, ..self }
    }

    /// A pool of `count` workers that have passed their probation.
    pub fn settled(mut self, count: u32) -> Self {
        self.run(count, 15);
        self
    }

    /// Containers are named 1, 2, 3 and so on, in the order in which they were made.
    pub fn add(&mut self, weight: u32) -> &mut FakeWorker {
        self.creations.push(self.second);
        let number = self.creations.len() as u32;
        let id = number.to_string();
        let version = self.version.to_string();
        let addresses = vec![IpAddr::from(number.to_be_bytes())];
        let name = id.clone();
        let container = Container { id, name, weight, version, addresses, ..Default::default() };
        let behavior = self.behavior;
        let started = self.second;
        self.workers.push(FakeWorker {
            container,
            behavior,
            started,
            signalled: None,
            busy: false,
            disconnected: false,
            deliveries: 0,
            was_busy: false,
        });
        self.workers.last_mut().unwrap()
    }

    pub fn get(&mut self, id: impl ToString) -> &mut FakeWorker {
        self.workers.iter_mut().find(|worker| worker.container.id == id.to_string()).unwrap()
    }

    pub fn end(&mut self, id: impl ToString, code: i64, stopped_by: Option<StoppedBy>) {
        let second = self.second;
        let worker = self.get(id);
        worker.exit(second, code);
        worker.container.stopped_by = stopped_by;
    }

    pub fn deploy(&mut self, behavior: WorkerBehavior) {
        self.behavior = behavior;
        self.version += 1;
    }

    pub fn restart_queuepace(&mut self) {
        self.planner = Planner::new(self.planner.settings.clone(), self.start);
    }

    pub fn running(&self) -> Vec<u32> {
        let running = self.workers.iter().filter(|p| p.container.phase == ContainerPhase::Running);
        running.map(|worker| worker.container.id.parse().unwrap()).collect()
    }

    pub fn weight_of(&self, test: impl Fn(&FakeWorker) -> bool) -> u32 {
        self.workers.iter().filter(|p| test(p)).map(|worker| worker.container.weight).sum()
    }

    pub fn consuming(&self) -> u32 {
        self.weight_of(|worker| worker.subscribed(self.second))
    }

    pub fn warns(&self, words: &str) -> bool {
        self.planner
            .observed_workers()
            .warnings
            .iter()
            .any(|warning| warning.to_string().contains(words))
    }

    pub fn run(&mut self, count: u32, seconds: u64) -> Vec<ContainerAction> {
        (0..seconds).flat_map(|_| self.step(count)).collect()
    }

    /// Advances by one second. `apply` checks the invariants of each action.
    pub fn step(&mut self, count: u32) -> Vec<ContainerAction> {
        self.second += 1;
        let second = self.second;
        let mut starts_left = self.starts_per_second;
        for worker in &mut self.workers {
            let was_busy = std::mem::replace(&mut worker.was_busy, worker.busy);
            worker.deliveries += u64::from(worker.busy && !was_busy);
            if worker.busy != was_busy && (worker.busy || !self.acks_early) {
                self.last_delivery = Some(second);
            }
            let held_unacked = worker.busy && !self.acks_early;
            worker.advance(second, &mut starts_left);
            if held_unacked && !worker.busy {
                self.last_redelivery = Some(second);
            }
        }
        let consumers = self.consumers();
        let activity = self.activity(consumers.len() as u32);
        let stop_time = |it: &FakeWorker| Some((it.container.id.clone(), it.stop_time()?));
        let observation = Observation {
            version: Some(self.version.to_string()),
            containers: self.workers.iter().map(|worker| worker.container.clone()).collect(),
            stop_times: self.workers.iter().filter_map(stop_time).collect(),
            activity: (!self.scale_in_blocked).then_some(activity),
            consumers: self.planner.consumer_list_interval().map(|_| consumers.clone()),
        };
        self.planner.observe(self.start + Duration::from_secs(second), observation);
        let observed = self.planner.observed_workers().signal_response;
        if observed != SignalResponse::Unknown {
            self.signal_response = observed;
        }

        let desired = DesiredState {
            count,
            min: self.min,
            max: self.max,
            idle: activity.idle,
            scale_in_blocked: self.scale_in_blocked,
            signal_response: self.signal_response,
            ..DesiredState::default()
        };
        let mut actions = self.planner.grow(desired, self.memory);
        let consumers = self.planner.needs_consumers(desired).then_some(&consumers[..]);
        for action in self.planner.shrink(desired, consumers) {
            if let ContainerAction::Probe(id) = action {
                let route = self.get(&id).signal_route(second);
                self.planner.set_signal_route(&id, route);
            }
        }
        actions.extend(self.planner.shrink(desired, consumers));
        actions.retain(|action| !matches!(action, ContainerAction::Probe(_)));
        actions.extend(self.planner.clean_up(&actions));
        for action in &actions {
            self.apply(action);
        }
        actions
    }

    fn consumers(&self) -> Vec<Consumer> {
        let subscribed = self.workers.iter().filter(|worker| worker.subscribed(self.second));
        let consumer = |worker: &FakeWorker| {
            let unacked = u64::from(worker.busy && !self.acks_early);
            let delivered = worker.deliveries;
            let finished = delivered.saturating_sub(unacked);
            Consumer {
                address: if self.nat {
                    [10, 0, 0, 1].into()
                } else {
                    worker.container.addresses[0]
                },
                unacked: Some(unacked),
                counters: Some(Counters { delivered, finished, ..Counters::default() }),
            }
        };
        subscribed.map(consumer).collect()
    }

    fn activity(&self, consumers: u32) -> QueueActivity {
        let ago = |second: Option<u64>| second.map(|second| (self.second - second) as f64);
        let job_times = JobTimes { mean: 5.0, longest: LONGEST_JOB as f64, are_buffered: false };
        QueueActivity {
            consumers,
            subscribed_workers: consumers,
            max_subscribed_workers: consumers,
            polling: false,
            ready: self.ready,
            idle: self.ready == 0 && (self.acks_early || self.weight_of(|it| it.busy) == 0),
            no_delivery_for: ago(self.last_delivery).unwrap_or(self.second as f64),
            delivered_ago: ago(self.last_delivery),
            redelivered_ago: ago(self.last_redelivery),
            job_times: (!self.acks_early).then_some(job_times),
        }
    }

    pub fn apply(&mut self, action: &ContainerAction) {
        let second = self.second;
        let scale_in_blocked = self.scale_in_blocked;
        if let ContainerAction::Create(_) | ContainerAction::StartExisting(_) = action {
            assert!(self.weight_of(FakeWorker::counts_towards_max) < self.max, "a start at max");
        }
        match action {
            ContainerAction::Create(weight) => drop(self.add(*weight)),
            ContainerAction::StartExisting(id) => {
                let worker = self.get(id);
                assert!(!worker.counts_towards_max());
                worker.container.phase = ContainerPhase::Starting;
                worker.container.stopped_by = None;
                worker.signalled = None;
            }
            ContainerAction::Probe(_) => unreachable!("`step` carries out the probes"),
            ContainerAction::Drain(id) => {
                let worker = self.get(id);
                assert!(
                    !scale_in_blocked && worker.container.stopped_by.is_none(),
                    "a needless signal"
                );
                worker.signalled = Some(second);
                worker.container.stopped_by = Some(StoppedBy::Queuepace);
            }
            ContainerAction::Kill(id) => {
                let worker = self.get(id);
                let is_loading = worker.signal_route(second) == SignalRoute::Discarded;
                let is_overdue = second - worker.signalled.unwrap() >= DRAIN_TIMEOUT;
                assert!(!scale_in_blocked && (is_overdue || is_loading));
                worker.exit(second, 137);
            }
            ContainerAction::MarkStopped(id) => {
                assert!(!self.get(id).counts_towards_max());
                self.get(id).container.stopped_by = Some(StoppedBy::Queuepace);
            }
            ContainerAction::CancelStart(id) | ContainerAction::Remove(id) => {
                let Container { phase, role, .. } = self.get(id).container;
                let harmless = matches!(
                    phase,
                    ContainerPhase::Queued | ContainerPhase::Created | ContainerPhase::Exited(_)
                );
                assert!(harmless, "{phase:?} removed");
                assert!(role == ContainerRole::Disposable || phase == ContainerPhase::Queued);
                self.workers.retain(|worker| worker.container.id != *id);
            }
        }
    }
}

impl FakeWorker {
    fn advance(&mut self, second: u64, starts_left: &mut usize) {
        let stopped = self.container.stopped_by.is_some();
        match (self.container.phase, self.behavior) {
            (ContainerPhase::Queued, _) if *starts_left == 0 => {}
            (ContainerPhase::Queued | ContainerPhase::Starting, _) => {
                if self.container.phase == ContainerPhase::Queued {
                    *starts_left -= 1;
                }
                self.container.phase = ContainerPhase::Running;
                self.started = second;
            }
            (ContainerPhase::Running, WorkerBehavior::Crashes(code)) => self.exit(second, code),
            (ContainerPhase::Running, WorkerBehavior::IgnoresSignal) => {}
            (ContainerPhase::Running, WorkerBehavior::DiesOnSignal) if stopped => {
                self.exit(second, 143)
            }
            (ContainerPhase::Running, WorkerBehavior::DrainsLikeJvm) if stopped && !self.busy => {
                self.exit(second, 143)
            }
            (ContainerPhase::Running | ContainerPhase::Restarting(_), _)
                if stopped && !self.busy =>
            {
                self.exit(second, 0)
            }
            _ => {}
        }
    }

    fn exit(&mut self, second: u64, code: i64) {
        // The nanoseconds make two exits of one container differ, as they do on a real engine.
        let ran_for = Duration::from_secs(second - self.started) + Duration::from_nanos(second);
        self.container.phase =
            ContainerPhase::Exited(ContainerExit { code, ran_for, out_of_memory: false });
        self.busy = false;
    }

    pub fn counts_towards_max(&self) -> bool {
        !matches!(self.container.phase, ContainerPhase::Exited(_))
    }

    fn signal_route(&self, second: u64) -> SignalRoute {
        match self.behavior {
            WorkerBehavior::ConsumesAfter(age) if second - self.started < age => {
                SignalRoute::Discarded
            }
            _ => SignalRoute::Direct,
        }
    }

    /// A worker that exits in the step after its signal has exited at once.
    fn stop_time(&self) -> Option<Duration> {
        let ContainerPhase::Exited(exit) = self.container.phase else { return None };
        let exited = self.started + exit.ran_for.as_secs();
        Some(Duration::from_secs(exited.saturating_sub(self.signalled? + 1)))
    }

    fn subscribed(&self, second: u64) -> bool {
        let stopped = self.container.stopped_by.is_some();
        self.container.phase == ContainerPhase::Running
            && !self.disconnected
            && match self.behavior {
                WorkerBehavior::Crashes(_) | WorkerBehavior::NeverConsumes => false,
                WorkerBehavior::ConsumesAfter(seconds) => {
                    !stopped && second - self.started >= seconds
                }
                WorkerBehavior::IgnoresSignal | WorkerBehavior::UnsubscribesAfterJob => true,
                WorkerBehavior::Graceful
                | WorkerBehavior::DiesOnSignal
                | WorkerBehavior::DrainsLikeJvm => !stopped,
            }
    }
}
