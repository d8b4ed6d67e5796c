//! One instance's way to the simulated engine, with the real planner for each pool.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use async_trait::async_trait;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use super::world::{DRAIN_TIMEOUT, Fault, LIMIT, MAX, POOLS, Process, Shared, World};
use crate::{
    config::{PoolSettings, ServiceRef, Settings},
    model::{DesiredState, ObservedWorkers, Resource, ResourceUsage},
    workers::{
        self, ConsumerLookup, Discovery, LeaderFence, Reconciler,
        docker::plan::{Action, Container, Phase, Planner, Rules},
    },
};

const DEADLINE: Duration = Duration::from_secs(30);
const LATENCY: Duration = Duration::from_millis(30);

#[derive(Clone)]
pub struct Engine {
    pub world: Shared,
    pub instance: usize,
}

impl Engine {
    /// A request that has been sent is carried out, even if its sender is gone by then.
    async fn call<T: Send + 'static>(
        &self,
        effect: impl FnOnce(&mut World) -> T + Send + 'static,
    ) -> Result<T> {
        ensure!(!self.world.get().has(Fault::EngineGone), "no socket");
        let world = self.world.clone();
        let request = tokio::spawn(async move {
            world.wait_while(|world| world.has(Fault::EngineHangs)).await;
            effect(&mut world.get())
        });
        let answer = timeout(DEADLINE, request).await;
        sleep(LATENCY).await;
        self.world.wait_while(|world| world.has(Fault::Frozen(self.instance))).await;
        Ok(answer??)
    }
}

#[async_trait]
impl workers::EngineSet for Engine {
    async fn reconciler(
        &self,
        pool: &PoolSettings,
        fence: Arc<dyn LeaderFence>,
        consumers: Arc<dyn ConsumerLookup>,
    ) -> Result<Box<dyn Reconciler>> {
        let PoolSettings { drain_timeout, start_timeout, .. } = *pool;
        let rules = Rules { weights: vec![1], drain_timeout, start_timeout, service: false };
        let wake = Arc::<Notify>::default();
        self.world.get().wakes.push(wake.clone());
        Ok(Box::new(Containers {
            engine: self.clone(),
            pool: usize::from(pool.name == POOLS[1]),
            planner: Planner::new(rules, Instant::now()),
            numbers: Vec::new(),
            fence,
            consumers,
            wake,
        }))
    }

    async fn labelled(&self, _: &Settings) -> Discovery {
        Discovery::default()
    }

    fn unsupported_resource(&self, _: &PoolSettings, _: Resource) -> Option<String> {
        unreachable!("no rule asks")
    }

    async fn usage(&self, _: &PoolSettings) -> Result<Vec<ResourceUsage>> {
        unreachable!("no rule asks")
    }

    async fn release(&self, _: &str, _: Option<&ServiceRef>, _: Duration) -> Result<u32> {
        unreachable!("no pool is removed")
    }

    async fn remaining(&self, _: &str, _: Option<&ServiceRef>) -> Result<u32> {
        unreachable!("no pool is removed")
    }
}

struct Containers {
    engine: Engine,
    pool: usize,
    planner: Planner,
    /// Those that were taken in the last listing.
    numbers: Vec<u32>,
    fence: Arc<dyn LeaderFence>,
    consumers: Arc<dyn ConsumerLookup>,
    wake: Arc<Notify>,
}

#[async_trait]
impl Reconciler for Containers {
    async fn observe(&mut self) -> Result<ObservedWorkers> {
        let pool = self.pool;
        let list = move |world: &mut World| {
            let ours = world.processes.iter().filter(|process| process.pool == pool);
            Vec::from_iter(ours.map(|process| process.container.clone()))
        };
        let containers = self.engine.call(list).await?;
        self.numbers = containers.iter().map(|container| container.number).collect();
        self.planner.observe(Instant::now(), Some(String::new()), containers);
        Ok(self.planner.listing())
    }

    async fn reconcile(&mut self, order: DesiredState) -> Result<()> {
        let starts = self.planner.grow(order, None);
        self.carry_out(&starts).await?;
        let chooses = self.planner.needs_consumers(order);
        let consumers = if chooses { self.consumers.consumers().await } else { None };
        let mut actions = self.planner.shrink(order, consumers.as_deref());
        actions.extend(self.planner.tidy(&starts));
        self.carry_out(&actions).await
    }

    async fn changed(&mut self) {
        let tick = Duration::from_secs(if self.planner.at_rest() { 5 } else { 1 });
        drop(timeout(tick, self.wake.notified()).await);
    }
}

impl Containers {
    async fn carry_out(&self, actions: &[Action]) -> Result<()> {
        let (pool, instance) = (self.pool, self.engine.instance);
        let mut free = (1..).filter(|number| !self.numbers.contains(number));
        for action in actions.iter().cloned() {
            let stops = matches!(action, Action::Drain(_) | Action::Kill(_));
            let number = if matches!(action, Action::Create(_)) { free.next() } else { None };
            if if stops { self.fence.may_stop().await } else { self.fence.may_start().await } {
                self.engine.world.get().authorize(instance, pool, stops);
                let effect = move |world: &mut World| {
                    world.note(format!("instance {instance}, pool {pool}: {action:?}"));
                    match number {
                        Some(number) => create(world, pool, number),
                        None => change(world, &action),
                    }
                };
                self.engine.call(effect).await?;
            }
        }
        Ok(())
    }
}

/// A name that is taken is refused.
fn create(world: &mut World, pool: usize, number: u32) {
    if world.processes.iter().any(|it| (it.pool, it.container.number) == (pool, number)) {
        return;
    }
    world.made += 1;
    let (id, addresses) = (world.made.to_string(), vec![world.made.to_be_bytes().into()]);
    let (name, phase) = (id.clone(), Phase::Running);
    let container = Container { id, name, number, weight: 1, phase, addresses, ..<_>::default() };
    let (started, deaf) = (Instant::now(), world.has(Fault::Deaf));
    world.processes.push(Process { pool, container, started, signalled: None, deaf, job: None });
    let running = [0, 1].map(|pool| world.running(pool).count());
    world.demand(running[pool] <= MAX, "max is never passed");
    // A minimum is kept even above the shared limit.
    world.demand(running[pool] == 1 || running[0] + running[1] <= LIMIT, "the shared limit holds");
}

fn change(world: &mut World, action: &Action) {
    let (Action::Drain(id) | Action::Kill(id) | Action::Remove(id)) = action else {
        unreachable!("{action:?} is for services and queued starts")
    };
    let Some(index) = world.processes.iter().position(|it| it.container.id == *id) else { return };
    let process = &mut world.processes[index];
    match (action, process.is_running()) {
        (Action::Drain(_), true) => {
            let first = process.signal();
            world.demand(first, "a worker gets one signal");
        }
        (Action::Kill(_), true) => {
            let overdue = process.signalled.is_some_and(|at| at.elapsed() >= DRAIN_TIMEOUT);
            let harmless = process.job.is_none() || process.deaf;
            world.demand(overdue && harmless, "no job is cut short");
            world.end(index, 137, false);
        }
        (Action::Remove(_), true) => world.demand(false, "only what has ended is removed"),
        (Action::Remove(_), false) => drop(world.processes.remove(index)),
        _ => {}
    }
}
