//! Feeds the planner with observations and applies its actions, one second at a time.
//!
//! It works on the planner's own types, so a test can set up any state directly. The tests of the
//! whole reconciler use the simulated Docker API instead.

use std::{net::IpAddr, time::Duration};

use tokio::time::Instant;

use crate::{
    model::{Consumer, DesiredState},
    workers::docker::plan::{
        Container, ContainerAction, ContainerExit, ContainerPhase, ContainerRole, MemoryHeadroom,
        Planner, PlannerSettings, StoppedBy,
    },
};

/// In seconds, as are all times here.
pub const DRAIN_TIMEOUT: u64 = 100;
pub const START_TIMEOUT: u64 = 20;
const ORIGINAL: ContainerRole = ContainerRole::Original { has_fixed_address: false };

/// What the workers of a version do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WorkerBehavior {
    /// Unsubscribes on its stop signal, and exits 0 when its job is done.
    Graceful,
    /// Exits with this code right after its start.
    Crashes(i64),
    ConsumesAfter(u64),
    IgnoresSignal,
    DiesOnSignal,
    /// Stays subscribed until its job is done.
    UnsubscribesAfterJob,
}

pub struct FakeWorker {
    pub container: Container,
    pub behavior: WorkerBehavior,
    pub started: u64,
    pub signalled: Option<u64>,
    pub busy: bool,
}

pub struct FakePool {
    pub planner: Planner,
    pub start: Instant,
    pub second: u64,
    pub workers: Vec<FakeWorker>,
    pub behavior: WorkerBehavior,
    pub version: u32,
    pub max: u32,
    pub scale_in_blocked: bool,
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
            scale_in_blocked: false,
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
            worker.advance(second, &mut starts_left);
        }
        let containers = self.workers.iter().map(|worker| worker.container.clone()).collect();
        let now = self.start + Duration::from_secs(second);
        self.planner.observe(now, Some(self.version.to_string()), containers);

        let subscribed = self.workers.iter().filter(|worker| worker.subscribed(second));
        let consumers: Vec<_> = subscribed
            .map(|FakeWorker { container, busy, .. }| Consumer {
                address: if self.nat { [10, 0, 0, 1].into() } else { container.addresses[0] },
                unacked: Some(u64::from(*busy)),
                counters: None,
            })
            .collect();
        let desired = DesiredState {
            count,
            max: self.max,
            consuming: self.consuming().min(self.planner.observed_workers().fleet().running),
            idle: self.weight_of(|worker| worker.busy) == 0,
            scale_in_blocked: self.scale_in_blocked,
            ..DesiredState::default()
        };
        let mut actions = self.planner.grow(desired, self.memory);
        let consumers = self.planner.needs_consumers(desired).then_some(&consumers[..]);
        actions.extend(self.planner.shrink(desired, consumers));
        actions.extend(self.planner.clean_up(&actions));
        for action in &actions {
            self.apply(action);
        }
        actions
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
                assert!(!scale_in_blocked && second - worker.signalled.unwrap() >= DRAIN_TIMEOUT);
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

    fn subscribed(&self, second: u64) -> bool {
        let stopped = self.container.stopped_by.is_some();
        self.container.phase == ContainerPhase::Running
            && match self.behavior {
                WorkerBehavior::Crashes(_) => false,
                WorkerBehavior::ConsumesAfter(seconds) => {
                    !stopped && second - self.started >= seconds
                }
                WorkerBehavior::IgnoresSignal | WorkerBehavior::UnsubscribesAfterJob => true,
                WorkerBehavior::Graceful | WorkerBehavior::DiesOnSignal => !stopped,
            }
    }
}
