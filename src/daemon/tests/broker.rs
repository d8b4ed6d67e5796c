//! One instance's way to the simulated broker.

use std::{net::IpAddr, time::Duration};

use anyhow::{Result, anyhow, ensure};
use async_trait::async_trait;
use tokio::{
    sync::{mpsc, watch},
    time::{sleep, timeout},
};

use super::world::{Fault, POOLS, Shared, TICK, World};
use crate::{
    broker::{Coordination, LockOutcome, QueueSource, WatchSet},
    model::{BrokerSnapshot, Consumer, Counters, QueueFault, QueueReading, QueueStats},
};

const DEADLINE: Duration = Duration::from_secs(5);
const ROUND_TRIP: Duration = Duration::from_millis(2);

pub struct Broker {
    world: Shared,
    instance: usize,
    /// Whether the last try to connect succeeded; `None` during the first after a loss.
    line: watch::Sender<Option<bool>>,
}

impl Broker {
    pub fn new(world: Shared, instance: usize) -> Self {
        Self { world, instance, line: watch::Sender::new(None) }
    }

    /// Whether a request is answered in time.
    async fn answers(&self) -> bool {
        sleep(ROUND_TRIP).await;
        let heard = self.world.wait_while(|world| world.is_silent(self.instance));
        let in_time = timeout(DEADLINE, heard).await.is_ok();
        self.world.wait_while(|world| world.has(Fault::Frozen(self.instance))).await;
        in_time && !self.world.get().has(Fault::BrokerDown)
    }

    async fn is_open(&self) -> bool {
        self.answers().await && self.world.get().instances[self.instance].connected
    }
}

#[async_trait]
impl QueueSource for Broker {
    async fn poll(
        &self,
        _: watch::Receiver<WatchSet>,
        rounds: mpsc::Sender<Result<BrokerSnapshot>>,
    ) {
        loop {
            let connects = self.answers().await;
            self.line.send_replace(Some(connects));
            if connects {
                self.world.get().disconnect(self.instance);
                self.world.get().instances[self.instance].connected = true;
                while self.is_open().await {
                    let round = round(&self.world.get());
                    drop(rounds.send(Ok(round)).await);
                    sleep(TICK).await;
                }
                self.line.send_replace(None);
            }
            drop(rounds.send(Err(anyhow!("lost"))).await);
            sleep(4 * TICK).await;
        }
    }

    async fn consumers(&self, queues: &[String]) -> Result<Vec<Consumer>> {
        ensure!(self.answers().await && !self.world.get().has(Fault::ApisDown));
        let world = self.world.get();
        let subscribed = world.subscribed(usize::from(queues[0] == POOLS[1]));
        let consumer =
            |address: IpAddr, busy: bool| Consumer { address, unacked: Some(busy.into()) };
        Ok(subscribed.map(|it| consumer(it.container.addresses[0], it.job.is_some())).collect())
    }
}

#[async_trait]
impl Coordination for Broker {
    async fn try_lock(&self, _: &str) -> LockOutcome {
        let up = self.line.subscribe().wait_for(Option::is_some).await.map(|up| *up);
        if up.ok() != Some(Some(true)) {
            return LockOutcome::Unreachable;
        }
        if !self.is_open().await {
            return LockOutcome::Unknown;
        }
        let holder = *self.world.get().lock.get_or_insert(self.instance);
        if holder == self.instance { LockOutcome::Ours } else { LockOutcome::Theirs }
    }

    async fn gossip(
        &self,
        _: &str,
        mut said: mpsc::Receiver<Vec<u8>>,
        heard: mpsc::Sender<Vec<u8>>,
    ) {
        self.world.get().instances[self.instance].hears = Some(heard);
        while let Some(word) = said.recv().await {
            let world = self.world.get();
            let other = world.instances[1 - self.instance].hears.as_ref();
            if let Some(other) = other.filter(|_| world.is_in_touch(0) && world.is_in_touch(1)) {
                drop(other.try_send(word));
            }
        }
    }
}

fn round(world: &World) -> BrokerSnapshot {
    let mut round = BrokerSnapshot::default();
    for (pool, name) in POOLS.into_iter().enumerate() {
        let queue = &world.queues[pool];
        let counters = Some(Counters { live: true, ..queue.counters });
        let stats =
            QueueStats { counters, unacked: Some(world.held(pool)), ..QueueStats::default() };
        let reading = match world.has(Fault::QueueDeleted(pool)) {
            true => Err(QueueFault::Missing { queue: name.into(), vhost: "/".into() }),
            false => Ok(QueueReading {
                ready: queue.ready.len() as u64,
                consumers: world.subscribed(pool).count() as u32,
                stats: (!world.has(Fault::ApisDown)).then_some(stats),
                ..QueueReading::default()
            }),
        };
        round.queues.insert(name.into(), reading);
    }
    round
}
