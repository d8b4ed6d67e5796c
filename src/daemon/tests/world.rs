//! The simulated queues, workers and faults, and the invariants that are checked on each change.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use tokio::{
    sync::mpsc,
    time::{Instant, sleep},
};

use super::worker::{HeldJob, WorkerProcess, WorkerTrait};
use crate::{
    model::Counters,
    workers::docker::simulated::{EngineHealth, ProcessEvent, SimulatedHost},
};

pub const PROJECT: &str = "shop";
pub const IMAGE: &str = "worker";
pub const POOLS: [&str; 2] = ["a", "b"];
pub const MIN_WORKERS: [usize; 2] = [0, 1];
pub const MAX_WORKERS: usize = 5;
pub const SHARED_LIMIT: usize = 8;
pub const INSTANCES: usize = 2;
pub const DRAIN_TIMEOUT: Duration = Duration::from_secs(20);
pub const TICK: Duration = Duration::from_millis(250);
/// The broker closes a connection that has been silent for this long.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(12);
/// Two instances that are both connected for this long know each other's pauses.
const GOSSIP_TIME: Duration = Duration::from_secs(2);
const HOST_MEMORY: i64 = 64 << 30;
const OUT_OF_MEMORY_EXIT_CODE: i64 = 137;

/// A fault that lasts for a while.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum InjectedFault {
    BrokerDown,
    BrokerFrozen,
    /// The broker's management and Prometheus APIs are down.
    BrokerApisDown,
    /// The queue of this pool does not exist.
    QueueDeleted(usize),
    EngineUnreachable,
    EngineHung,
    /// Workers that start during this fault have this trait.
    NewWorkers(WorkerTrait),
    /// Workers that start during this fault run out of memory.
    OutOfMemory,
    /// This instance has been killed.
    Killed(usize),
    /// This instance's process is suspended.
    Frozen(usize),
    /// This instance cannot reach the broker.
    Partitioned(usize),
    ClockSkew {
        instance: usize,
        hours: i64,
    },
    /// The operator has paused this pool.
    Paused(usize),
}

/// The two kinds of change that the leader fence tells apart.
#[derive(Clone, Copy, PartialEq)]
pub enum WorkerChange {
    /// Creating or starting a container, or removing one that is not running.
    Start,
    /// Marking, stopping or killing a container.
    Stop,
}

#[derive(Clone)]
pub struct SharedWorld(Arc<Mutex<SimulatedWorld>>);

pub struct SimulatedWorld {
    faults: Vec<InjectedFault>,
    pub docker: SimulatedHost,
    pub queues: [PoolQueue; POOLS.len()],
    /// The traits of all workers of each pool.
    pub worker_traits: [Vec<WorkerTrait>; POOLS.len()],
    /// The workers whose process is running, oldest first.
    pub workers: Vec<WorkerProcess>,
    pub instances: [InstanceState; INSTANCES],
    /// The instance that holds the leader lock.
    pub leader: Option<usize>,
    pub history: Vec<LogLine>,
    /// The invariants that were violated.
    pub violations: Vec<String>,
}

pub struct LogLine {
    pub at: Instant,
    pub text: String,
}

#[derive(Default)]
pub struct PoolQueue {
    /// How long each waiting job takes.
    pub ready: VecDeque<Duration>,
    pub counters: Counters,
}

#[derive(Default)]
pub struct InstanceState {
    /// The broker has a connection from this instance.
    pub connected: bool,
    /// Receives the messages from the other instance.
    pub inbox: Option<mpsc::Sender<Vec<u8>>>,
    pub times_killed: u32,
    silent_for: Duration,
    /// For each paused pool, how long the instance has been able to hear of the pause. It knows of
    /// the pause from `GOSSIP_TIME` on.
    exposed_to_pause: [Duration; POOLS.len()],
}

impl SharedWorld {
    pub fn new() -> Self {
        let docker = SimulatedHost::new(HOST_MEMORY);
        docker.add_image(IMAGE, "sha256:1");
        Self(Arc::new(Mutex::new(SimulatedWorld {
            faults: Vec::new(),
            docker,
            queues: Default::default(),
            worker_traits: Default::default(),
            workers: Vec::new(),
            instances: Default::default(),
            leader: None,
            history: Vec::new(),
            violations: Vec::new(),
        })))
    }

    /// Returns the world, updated with all that Docker has done to the workers so far.
    pub fn lock(&self) -> MutexGuard<'_, SimulatedWorld> {
        let mut world = self.0.lock().unwrap();
        for event in world.docker.take_process_events() {
            world.apply(event);
        }
        world
    }

    pub async fn wait_while(&self, condition: impl Fn(&SimulatedWorld) -> bool) {
        while condition(&self.lock()) {
            sleep(TICK).await;
        }
    }
}

pub fn pool_index(name: &str) -> usize {
    POOLS.iter().position(|pool| *pool == name).unwrap()
}

impl SimulatedWorld {
    pub fn has(&self, fault: InjectedFault) -> bool {
        self.faults.contains(&fault)
    }

    pub fn begin_fault(&mut self, fault: InjectedFault) {
        self.faults.push(fault);
        self.log(format!("{fault:?} begins"));
        self.update_engine_health();
    }

    pub fn end_fault(&mut self, fault: InjectedFault) {
        self.faults.retain(|active| *active != fault);
        self.log(format!("{fault:?} ends"));
        self.update_engine_health();
    }

    fn update_engine_health(&self) {
        self.docker.set_health(if self.has(InjectedFault::EngineUnreachable) {
            EngineHealth::Unreachable
        } else if self.has(InjectedFault::EngineHung) {
            EngineHealth::Hung
        } else {
            EngineHealth::Up
        });
    }

    /// Whether nothing passes between the broker and this instance.
    pub fn is_silent(&self, instance: usize) -> bool {
        self.has(InjectedFault::BrokerFrozen)
            || self.has(InjectedFault::Frozen(instance))
            || self.has(InjectedFault::Partitioned(instance))
    }

    fn reaches_broker(&self, instance: usize) -> bool {
        self.instances[instance].connected && !self.is_silent(instance)
    }

    pub fn instances_can_gossip(&self) -> bool {
        (0..INSTANCES).all(|instance| self.reaches_broker(instance))
    }

    /// Closes an instance's connection to the broker, which releases its leader lock.
    pub fn disconnect(&mut self, instance: usize) {
        self.instances[instance].connected = false;
        if self.leader == Some(instance) {
            self.leader = None;
        }
    }

    pub fn workers_of(&self, pool: usize) -> impl Iterator<Item = &WorkerProcess> {
        self.workers.iter().filter(move |worker| worker.pool == pool)
    }

    pub fn consumers_of(&self, pool: usize) -> impl Iterator<Item = &WorkerProcess> {
        self.workers_of(pool).filter(|worker| worker.is_subscribed())
    }

    pub fn unacked(&self, pool: usize) -> u64 {
        self.workers_of(pool).filter(|worker| worker.holds_unacked()).count() as u64
    }

    fn worker_index(&self, container_id: &str) -> Option<usize> {
        self.workers.iter().position(|worker| worker.container_id == container_id)
    }

    /// Returns `None` if the container is not running.
    pub fn running_for(&self, container_id: &str) -> Option<Duration> {
        Some(self.workers[self.worker_index(container_id)?].started_at.elapsed())
    }

    /// Whether a container has had its stop signal, or has exited and needs none.
    pub fn was_signalled(&self, container_id: &str) -> bool {
        let index = self.worker_index(container_id);
        index.is_none_or(|index| self.workers[index].signalled_at.is_some())
    }

    pub fn pool_of_name(&self, container_name: &str) -> Option<usize> {
        POOLS.iter().position(|pool| container_name.starts_with(&format!("{PROJECT}-{pool}-")))
    }

    /// Returns `None` if the container has been removed.
    pub fn pool_of_container(&self, container_id: &str) -> Option<usize> {
        self.pool_of_name(&self.docker.container_name(container_id)?)
    }

    pub fn log(&mut self, text: String) {
        self.history.push(LogLine { at: Instant::now(), text });
    }

    pub fn check(&mut self, holds: bool, invariant: &str) {
        if !holds {
            self.violations.push(invariant.into());
            self.log(format!("VIOLATED: {invariant}"));
        }
    }

    /// Checks that an instance is allowed to make a change to a pool's workers.
    pub fn check_may_act(&mut self, instance: usize, pool: Option<usize>, change: WorkerChange) {
        // Without a broker there is no lock to hold, and a pool must still keep its minimum.
        let starts_without_broker = change == WorkerChange::Start && !self.reaches_broker(instance);
        self.check(self.leader == Some(instance) || starts_without_broker, "only the leader acts");
        if let Some(pool) = pool {
            let must_know = self.instances[instance].exposed_to_pause[pool] > 2 * GOSSIP_TIME;
            self.check(!(self.has(InjectedFault::Paused(pool)) && must_know), "a pause holds");
        }
    }

    /// Records that the operator has paused a pool through this instance.
    pub fn record_pause(&mut self, instance: usize, pool: usize) {
        self.instances[instance].exposed_to_pause[pool] = GOSSIP_TIME;
    }

    /// Kills a worker as the operator would, and removes its container too if `remove` is set.
    pub fn operator_kill(&mut self, index: usize, remove: bool) {
        let id = self.end_process(index, "is killed by the operator");
        self.docker.operator_kill(&id);
        if remove {
            self.docker.operator_remove(&id);
        }
    }

    fn apply(&mut self, event: ProcessEvent) {
        match event {
            ProcessEvent::Started { id, pool, address, at } => {
                let pool = pool_index(&pool.unwrap());
                let mut traits = self.worker_traits[pool].clone();
                for fault in &self.faults {
                    if let InjectedFault::NewWorkers(worker_trait) = fault {
                        traits.push(*worker_trait);
                    }
                }
                self.history
                    .push(LogLine { at, text: format!("{id} starts in pool {pool}: {traits:?}") });
                let worker = WorkerProcess {
                    container_id: id,
                    pool,
                    address,
                    started_at: at,
                    has_booted: false,
                    signalled_at: None,
                    traits,
                    job: None,
                    messages_taken: 0,
                };
                self.docker.set_process_tree(&worker.container_id, worker.process_tree());
                self.workers.push(worker);
                let in_pool = self.workers_of(pool).count();
                self.check(in_pool <= MAX_WORKERS, "max is never exceeded");
                // A pool's first worker may exceed the shared limit, as a minimum overrides it.
                let within_limit = in_pool == 1 || self.workers.len() <= SHARED_LIMIT;
                self.check(within_limit, "the shared limit holds");
            }
            ProcessEvent::Signalled { id, at } => {
                let index = self.worker_index(&id).unwrap();
                let is_first = self.workers[index].signalled_at.replace(at).is_none();
                self.check(is_first, "a worker gets one signal");
                self.check(self.workers[index].has_handler(), "a worker can act on its signal");
            }
            ProcessEvent::Killed { id, at } => {
                let index = self.worker_index(&id).unwrap();
                let worker = &self.workers[index];
                let overdue = worker.signalled_at.is_some_and(|since| at - since >= DRAIN_TIMEOUT);
                let has_job = worker.job.is_some();
                self.check(overdue, "a worker is killed only after drain_timeout");
                self.check(!has_job, "no job is lost or cut short");
                self.end_process(index, "is killed");
            }
        }
    }

    /// Forgets a worker, requeues its unacked job, and returns the id of its container.
    fn end_process(&mut self, index: usize, how: &str) -> String {
        self.requeue_job(index);
        let id = self.workers.remove(index).container_id;
        self.log(format!("{id} {how}"));
        id
    }

    fn requeue_job(&mut self, index: usize) {
        let worker = &mut self.workers[index];
        if let Some(job) = worker.job.take_if(|job| !job.acked) {
            self.queues[worker.pool].ready.push_back(job.duration);
        }
    }

    /// Advances the broker and the workers by one `TICK`.
    pub fn tick(&mut self) {
        for instance in 0..INSTANCES {
            self.tick_connection(instance);
            self.tick_gossip(instance);
        }
        let ids: Vec<_> = self.workers.iter().map(|worker| worker.container_id.clone()).collect();
        for id in ids {
            self.tick_worker(self.worker_index(&id).unwrap());
        }
        for pool in 0..POOLS.len() {
            if self.queue_is_gone(pool) {
                self.queues[pool].counters = Counters::default();
            }
        }
    }

    fn queue_is_gone(&self, pool: usize) -> bool {
        self.has(InjectedFault::BrokerDown) || self.has(InjectedFault::QueueDeleted(pool))
    }

    fn tick_connection(&mut self, instance: usize) {
        // A frozen broker does not notice missed heartbeats.
        let misses_heartbeats = self.is_silent(instance) && !self.has(InjectedFault::BrokerFrozen);
        let silent_for = &mut self.instances[instance].silent_for;
        *silent_for = if misses_heartbeats { *silent_for + TICK } else { Duration::ZERO };
        if *silent_for >= HEARTBEAT_TIMEOUT || self.has(InjectedFault::BrokerDown) {
            self.disconnect(instance);
        }
    }

    fn tick_gossip(&mut self, instance: usize) {
        let other = 1 - instance;
        for pool in 0..POOLS.len() {
            let knows = |it: usize| self.instances[it].exposed_to_pause[pool] >= GOSSIP_TIME;
            let can_hear = knows(instance) || (knows(other) && self.instances_can_gossip());
            let is_exposed = self.has(InjectedFault::Paused(pool)) && can_hear;
            let exposure = &mut self.instances[instance].exposed_to_pause[pool];
            *exposure = if is_exposed { *exposure + TICK } else { Duration::ZERO };
        }
    }

    fn tick_worker(&mut self, index: usize) {
        let now = Instant::now();
        let pool = self.workers[index].pool;
        let queue_is_gone = self.queue_is_gone(pool);
        let broker_is_frozen = self.has(InjectedFault::BrokerFrozen);
        let memory_is_short = self.has(InjectedFault::OutOfMemory);
        if queue_is_gone {
            self.requeue_job(index);
        }

        let worker = &mut self.workers[index];
        let queue = &mut self.queues[pool];
        worker.boot();
        self.docker.set_process_tree(&worker.container_id, worker.process_tree());
        let can_finish = |job: &mut HeldJob| job.ends_at <= now && (job.acked || !broker_is_frozen);
        if worker.job.take_if(can_finish).is_some_and(|job| !job.acked) {
            queue.counters.finished += 1;
        }
        let has_drained = worker.job.is_none() && worker.is_ending();
        let can_receive =
            worker.job.is_none() && worker.is_subscribed() && !queue_is_gone && !broker_is_frozen;
        if memory_is_short && worker.started_at.elapsed() <= TICK {
            let id = self.end_process(index, "runs out of memory");
            self.docker.exit(&id, OUT_OF_MEMORY_EXIT_CODE, true);
        } else if has_drained {
            let id = self.end_process(index, "exits with 0");
            self.docker.exit(&id, 0, false);
        } else if can_receive && let Some(duration) = queue.ready.pop_front() {
            let acked = worker.has(WorkerTrait::AcksEarly);
            worker.job = Some(HeldJob { duration, ends_at: now + duration, acked });
            worker.messages_taken += 1;
            queue.counters.delivered += 1;
            queue.counters.finished += u64::from(acked);
        }
    }
}
