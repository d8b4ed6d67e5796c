//! Two simulated hosts that share a broker. Each has an engine, and may run a daemon.

use std::{
    future::pending,
    panic::panic_any,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use anyhow::{Result, bail, ensure};
use async_trait::async_trait;
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep},
};

use crate::{
    broker::{Coordination, LockOutcome, QueueSource, WatchSet},
    config::{PoolSettings, ServiceRef, Settings},
    model::{
        BrokerSnapshot, Consumer, DesiredState, ObservedWorkers, QueueReading, ResourceUsage,
        Worker, WorkerState, WorkerWarning,
    },
    supervisor::InjectedPanic,
    workers::{ConsumerLookup, Discovery, Engine, LeaderFence, ProgressFn, Reconciler},
};

pub const POOL: &str = "orders";
pub const TICK: Duration = Duration::from_millis(250);
/// How long a worker takes to start, and to drain.
const TRANSITION_TIME: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HostFault {
    EngineUnreachable,
    EngineRejectsStarts,
    ReconcilerPanics,
    ReconcilerHangs,
    ControlLoopPanics,
    GossipPanics,
    /// Its messages to the other instance are lost.
    Muted,
    BrokerLost,
}

#[derive(Default)]
pub struct World {
    pub hosts: [Host; 2],
    /// The host whose daemon holds the lock.
    pub leader: Option<usize>,
    pub times_lock_was_taken: u32,
    pub starts_without_lock: u32,
}

#[derive(Default)]
pub struct Host {
    pub workers: Vec<SimulatedWorker>,
    pub fault: Option<HostFault>,
    /// How many of its workers consume, as the reconciler was last told.
    pub subscribed_workers: Option<u32>,
    pub inbox: Option<mpsc::Sender<Vec<u8>>>,
}

pub struct SimulatedWorker {
    state: WorkerState,
    since: Instant,
}

impl World {
    pub fn consumers(&self) -> usize {
        let workers = self.hosts.iter().flat_map(|host| &host.workers);
        workers.filter(|worker| worker.state == WorkerState::Running).count()
    }

    pub fn finish_transitions(&mut self) {
        for host in &mut self.hosts {
            let is_due = |worker: &SimulatedWorker| worker.since.elapsed() >= TRANSITION_TIME;
            host.workers.retain(|it| !(it.state == WorkerState::Draining && is_due(it)));
            for worker in host.workers.iter_mut().filter(|it| is_due(it)) {
                worker.state = WorkerState::Running;
            }
        }
    }
}

/// One daemon's view of the world: its broker client, and its engine.
#[derive(Clone)]
pub struct HostClient {
    pub world: Arc<Mutex<World>>,
    pub host: usize,
}

impl HostClient {
    fn world(&self) -> MutexGuard<'_, World> {
        self.world.lock().unwrap()
    }

    fn has(&self, fault: HostFault) -> bool {
        self.world().hosts[self.host].fault == Some(fault)
    }

    pub fn panic_once_on(&self, fault: HostFault) {
        if self.has(fault) {
            self.world().hosts[self.host].fault = None;
            panic_any(InjectedPanic);
        }
    }

    fn panic_on(&self, fault: HostFault) {
        if self.has(fault) {
            panic_any(InjectedPanic);
        }
    }

    fn observed(&self) -> ObservedWorkers {
        let worker =
            |it: &SimulatedWorker| Worker { name: "worker".into(), state: it.state, weight: 1 };
        let workers = self.world().hosts[self.host].workers.iter().map(worker).collect();
        let engine_id = Some(self.host.to_string().into());
        ObservedWorkers { workers, engine_id, ..ObservedWorkers::default() }
    }
}

#[async_trait]
impl QueueSource for HostClient {
    async fn poll(
        &self,
        _: watch::Receiver<WatchSet>,
        snapshots: mpsc::Sender<Result<BrokerSnapshot>>,
    ) {
        loop {
            let consumers = self.world().consumers() as u32;
            let reading = QueueReading { consumers, ..QueueReading::default() };
            let queues = [(POOL.into(), Ok(reading))].into();
            if !self.has(HostFault::BrokerLost) {
                snapshots.send(Ok(BrokerSnapshot { queues, ..Default::default() })).await.ok();
            }
            sleep(TICK).await;
        }
    }

    async fn consumers(&self, _: &[String]) -> Result<Vec<Consumer>> {
        bail!("there is no management API")
    }
}

#[async_trait]
impl Coordination for HostClient {
    async fn try_lock(&self, _: &str) -> LockOutcome {
        let mut world = self.world();
        world.times_lock_was_taken += u32::from(world.leader.is_none());
        let leader = *world.leader.get_or_insert(self.host);
        if leader == self.host { LockOutcome::Acquired } else { LockOutcome::HeldByOther }
    }

    async fn release_lock(&self) {
        self.world().leader.take_if(|leader| *leader == self.host);
    }

    async fn gossip(
        &self,
        _: &str,
        mut outgoing: mpsc::Receiver<Vec<u8>>,
        incoming: mpsc::Sender<Vec<u8>>,
    ) {
        self.panic_on(HostFault::GossipPanics);
        self.world().hosts[self.host].inbox = Some(incoming);
        while let Some(message) = outgoing.recv().await {
            let other_inbox = self.world().hosts[1 - self.host].inbox.clone();
            if let Some(inbox) = other_inbox.filter(|_| !self.has(HostFault::Muted)) {
                inbox.try_send(message).ok();
            }
        }
    }
}

struct SimulatedReconciler {
    client: HostClient,
    fence: Arc<dyn LeaderFence>,
    consumers: Arc<dyn ConsumerLookup>,
    start_was_rejected: bool,
}

#[async_trait]
impl Reconciler for SimulatedReconciler {
    async fn observe(&mut self) -> Result<ObservedWorkers> {
        self.client.panic_on(HostFault::ReconcilerPanics);
        if self.client.has(HostFault::ReconcilerHangs) {
            pending::<()>().await;
        }
        ensure!(!self.client.has(HostFault::EngineUnreachable), "cannot talk to the engine");
        self.client.world().hosts[self.client.host].subscribed_workers =
            self.consumers.activity().map(|activity| activity.subscribed_workers);
        let mut observed = self.client.observed();
        if self.start_was_rejected {
            observed.warnings.push(WorkerWarning::CannotStart("the disk is full".into()));
        }
        Ok(observed)
    }

    async fn reconcile(&mut self, desired: DesiredState) -> Result<()> {
        let fleet = self.client.observed().fleet();
        let host = self.client.host;
        let has_room = fleet.size() + fleet.draining < desired.max;
        if fleet.size() < desired.count && has_room && self.fence.may_start_or_remove().await {
            self.start_was_rejected = self.client.has(HostFault::EngineRejectsStarts);
            let mut world = self.client.world();
            world.starts_without_lock += u32::from(world.leader != Some(host));
            if !self.start_was_rejected {
                let worker =
                    SimulatedWorker { state: WorkerState::Starting, since: Instant::now() };
                world.hosts[host].workers.push(worker);
            }
        } else if fleet.size() > desired.count && self.fence.may_stop_or_rename().await {
            let workers = &mut self.client.world().hosts[host].workers;
            let worker = workers.iter_mut().rfind(|it| it.state != WorkerState::Draining).unwrap();
            *worker = SimulatedWorker { state: WorkerState::Draining, since: Instant::now() };
        }
        Ok(())
    }

    async fn changed(&mut self) {
        sleep(TICK).await;
    }
}

#[async_trait]
impl Engine for HostClient {
    async fn discover(&self, _: &Settings) -> Discovery {
        Discovery::default()
    }

    fn discovery_is_opt_in(&self) -> bool {
        false
    }

    async fn reconciler(
        &self,
        _: &PoolSettings,
        fence: Arc<dyn LeaderFence>,
        consumers: Arc<dyn ConsumerLookup>,
    ) -> Result<Box<dyn Reconciler>> {
        Ok(Box::new(SimulatedReconciler {
            client: self.clone(),
            fence,
            consumers,
            start_was_rejected: false,
        }))
    }

    async fn check(&self, _: &PoolSettings) -> Result<Vec<String>> {
        unreachable!("the daemon checks no pool")
    }

    async fn usage(&self, _: &PoolSettings) -> Result<Vec<ResourceUsage>> {
        unreachable!("no rule needs it")
    }

    async fn release(&self, _: &str, _: Option<&ServiceRef>, _: Duration) -> Result<u32> {
        unreachable!("no pool is removed")
    }

    async fn remaining(&self, _: &str, _: Option<&ServiceRef>) -> Result<u32> {
        unreachable!("no pool is removed")
    }

    async fn down(&self, _: &Settings, _: &[PoolSettings], _: ProgressFn) -> Vec<Result<u32>> {
        unreachable!("the daemon takes nothing down")
    }
}
