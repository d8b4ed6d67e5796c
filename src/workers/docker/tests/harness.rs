//! Runs one pool's reconciler, and plays its workers, its broker and the control loop.

use std::{
    future::pending,
    net::IpAddr,
    path::Path,
    sync::{Arc, Mutex},
    time::Duration,
};

use async_trait::async_trait;
use tokio::time::{Instant, timeout};

use crate::{
    config::{File, Flags, PoolSettings, Settings},
    model::{Consumer, DesiredState, ObservedWorkers, QueueActivity, ResourceUsage},
    workers::{
        ConsumerLookup, DockerEngine, Engine, LeaderFence, Owner, Reconciler,
        docker::simulated::{
            DockerRequest, ProcessEvent, ProcessTree, RequestHook, SimulatedApi, SimulatedHost,
        },
    },
};

pub const START_TIMEOUT: Duration = Duration::from_secs(20);
pub const DRAIN_TIMEOUT: Duration = Duration::from_secs(30);
pub const AMPLE_MEMORY: i64 = 64 << 30;
const MAX_WORKERS: u32 = 10;
/// The longest time between two steps of the workers and of the reconciler.
const STEP: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq)]
pub enum WorkerProgram {
    /// Consumes, holds no job, and exits 0 on its stop signal.
    Idle,
    /// Holds a job that never ends, and unsubscribes on its stop signal.
    Busy,
    /// Exits 1 right after its start.
    Crashing,
    /// Never subscribes, and exits 0 on its stop signal.
    NeverConsuming,
    /// Consumes, holds no job, and ignores its stop signal.
    IgnoringSignal,
}

/// One run of a container.
pub struct WorkerRun {
    id: String,
    address: IpAddr,
    program: WorkerProgram,
    pub running: bool,
    pub started_at: Instant,
    pub signals: Vec<Instant>,
    pub killed_at: Option<Instant>,
}

impl WorkerRun {
    fn is_subscribed(&self) -> bool {
        self.running
            && match self.program {
                WorkerProgram::Idle | WorkerProgram::Busy => self.signals.is_empty(),
                WorkerProgram::Crashing | WorkerProgram::NeverConsuming => false,
                WorkerProgram::IgnoringSignal => true,
            }
    }

    fn exit_code(&self) -> Option<i64> {
        match self.program {
            WorkerProgram::Crashing => Some(1),
            WorkerProgram::Idle | WorkerProgram::NeverConsuming if !self.signals.is_empty() => {
                Some(0)
            }
            _ => None,
        }
    }
}

pub type RequestFilter = fn(DockerRequest) -> bool;

/// What surrounds one queuepace process: the broker, the leader lock and the way to the engine.
#[derive(Default)]
pub struct Surroundings {
    /// The requests that never reach the engine.
    pub lose_requests: Option<RequestFilter>,
    /// The process loses the leader lock while it waits for the response to such a request.
    pub lose_lock_during: Option<RequestFilter>,
    pub lock_is_lost: bool,
    consumers: Vec<Consumer>,
    idle: bool,
    last_delivery_at: Option<Instant>,
}

#[derive(Default)]
struct SharedSurroundings(Mutex<Surroundings>);

#[async_trait]
impl RequestHook for SharedSurroundings {
    async fn before_request(&self, request: DockerRequest<'_>) {
        let is_lost = {
            let mut surroundings = self.0.lock().unwrap();
            if surroundings.lose_lock_during.is_some_and(|matches| matches(request)) {
                surroundings.lock_is_lost = true;
            }
            surroundings.lose_requests.is_some_and(|matches| matches(request))
        };
        if is_lost {
            pending::<()>().await;
        }
    }
}

#[async_trait]
impl LeaderFence for SharedSurroundings {
    async fn may_start_or_remove(&self) -> bool {
        !self.0.lock().unwrap().lock_is_lost
    }

    async fn may_stop_or_rename(&self) -> bool {
        !self.0.lock().unwrap().lock_is_lost
    }
}

#[async_trait]
impl ConsumerLookup for SharedSurroundings {
    fn activity(&self) -> Option<QueueActivity> {
        let surroundings = self.0.lock().unwrap();
        let consumers = surroundings.consumers.len() as u32;
        Some(QueueActivity {
            consumers,
            subscribed_workers: consumers,
            max_subscribed_workers: consumers,
            idle: surroundings.idle,
            no_delivery_for: surroundings
                .last_delivery_at
                .map_or(0.0, |at| at.elapsed().as_secs_f64()),
            ..QueueActivity::default()
        })
    }

    async fn consumers(&self) -> Option<Vec<Consumer>> {
        Some(self.0.lock().unwrap().consumers.clone())
    }
}

/// The parts that a restart of queuepace replaces.
struct QueuepaceProcess {
    surroundings: Arc<SharedSurroundings>,
    engine: DockerEngine,
    reconciler: Box<dyn Reconciler>,
}

impl QueuepaceProcess {
    async fn start(host: &SimulatedHost, owner: &Owner, pool: &PoolSettings) -> Self {
        let surroundings = Arc::<SharedSurroundings>::default();
        let engine = SimulatedApi::new(host, surroundings.clone()).into_engine_of(owner.clone());
        let reconciler = engine.reconciler(pool, surroundings.clone(), surroundings.clone()).await;
        Self { surroundings, engine, reconciler: reconciler.unwrap() }
    }
}

pub struct ReconcilerHarness {
    pub host: SimulatedHost,
    /// What the workers that start from here on do.
    pub program: WorkerProgram,
    pub process_tree: ProcessTree,
    /// Every run so far, oldest first.
    pub runs: Vec<WorkerRun>,
    pub observed: ObservedWorkers,
    owner: Owner,
    pool: PoolSettings,
    process: QueuepaceProcess,
}

pub fn parse_settings(text: String) -> Settings {
    let file = File::new(Path::new("queuepace.toml"), text);
    Flags::default().load_with(Some(&file), |_| None).unwrap()
}

impl ReconcilerHarness {
    /// A pool that runs an image, with [`START_TIMEOUT`] and [`DRAIN_TIMEOUT`].
    pub async fn new(program: WorkerProgram, host_memory: i64) -> Self {
        let host = SimulatedHost::new(host_memory);
        host.add_image("worker", "sha256:1");
        let settings = parse_settings(format!(
            "broker.url = 'amqp://broker'
            [pools.orders]
            sla = '10s'
            start_timeout = '{}s'
            drain_timeout = '{}s'
            docker.image = 'worker'",
            START_TIMEOUT.as_secs(),
            DRAIN_TIMEOUT.as_secs(),
        ));
        Self { program, ..Self::for_pool(host, "shop", &settings.pools[0]).await }
    }

    pub async fn for_pool(host: SimulatedHost, project: &str, pool: &PoolSettings) -> Self {
        Self::for_owner(host, Owner::named(project), pool).await
    }

    pub async fn for_owner(host: SimulatedHost, owner: Owner, pool: &PoolSettings) -> Self {
        Self {
            process: QueuepaceProcess::start(&host, &owner, pool).await,
            host,
            program: WorkerProgram::Idle,
            process_tree: ProcessTree::default(),
            runs: Vec::new(),
            observed: ObservedWorkers::default(),
            owner,
            pool: pool.clone(),
        }
    }

    pub fn change_surroundings(&self, change: impl FnOnce(&mut Surroundings)) {
        change(&mut self.process.surroundings.0.lock().unwrap());
    }

    /// Kills queuepace, and starts a process that remembers nothing.
    pub async fn restart_queuepace(&mut self) {
        self.change_surroundings(|old| old.lose_requests = Some(|_| true));
        self.process = QueuepaceProcess::start(&self.host, &self.owner, &self.pool).await;
    }

    /// Reconciles the pool towards `count` workers for this many seconds.
    pub async fn run(&mut self, count: u32, seconds: u64) {
        let end = Instant::now() + Duration::from_secs(seconds);
        while Instant::now() < end {
            self.advance_workers();
            self.observed = self.process.reconciler.observe().await.unwrap();
            let desired = self.desired_state(count);
            self.process.reconciler.reconcile(desired).await.unwrap();
            timeout(STEP, self.process.reconciler.changed()).await.ok();
        }
        self.advance_workers();
    }

    pub async fn usage(&self) -> Vec<ResourceUsage> {
        self.process.engine.usage(&self.pool).await.unwrap()
    }

    pub fn has_warning(&self, text: &str) -> bool {
        self.observed.warnings.iter().any(|warning| warning.to_string().contains(text))
    }

    pub fn container_names(&self) -> Vec<String> {
        self.host.containers().into_iter().map(|container| container.name).collect()
    }

    fn desired_state(&self, count: u32) -> DesiredState {
        DesiredState { count, max: MAX_WORKERS, idle: self.is_idle(), ..DesiredState::default() }
    }

    fn is_idle(&self) -> bool {
        !self.runs.iter().any(|run| run.running && run.program == WorkerProgram::Busy)
    }

    fn advance_workers(&mut self) {
        for event in self.host.take_process_events() {
            match event {
                ProcessEvent::Started { id, address, at, .. } => {
                    self.host.set_process_tree(&id, self.process_tree);
                    self.runs.push(WorkerRun {
                        id,
                        address,
                        program: self.program,
                        running: true,
                        started_at: at,
                        signals: Vec::new(),
                        killed_at: None,
                    })
                }
                ProcessEvent::Signalled { id, at } => self.last_run_of(&id).signals.push(at),
                ProcessEvent::Killed { id, at } => {
                    let run = self.last_run_of(&id);
                    run.killed_at = Some(at);
                    run.running = false;
                }
            }
        }
        for run in self.runs.iter_mut().filter(|run| run.running) {
            if let Some(code) = run.exit_code() {
                self.host.exit(&run.id, code, false);
                run.running = false;
            }
        }
        let subscribed = self.runs.iter().filter(|run| run.is_subscribed());
        let consumers = subscribed.map(|run| Consumer {
            address: run.address,
            unacked: Some((run.program == WorkerProgram::Busy).into()),
            counters: None,
        });
        self.change_surroundings(|surroundings| {
            surroundings.consumers = consumers.collect();
            surroundings.idle = self.is_idle();
            surroundings.last_delivery_at = self.runs.last().map(|run| run.started_at);
        });
    }

    fn last_run_of(&mut self, id: &str) -> &mut WorkerRun {
        self.runs.iter_mut().rfind(|run| run.id == id).unwrap()
    }
}
