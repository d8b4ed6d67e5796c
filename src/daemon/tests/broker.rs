//! One process's connection to the simulated broker.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use async_trait::async_trait;
use tokio::{
    sync::{mpsc, watch},
    time::{sleep, timeout},
};

use super::{
    instance::InstanceProcess,
    readings::{consumers, snapshot},
    world::{InjectedFault, TICK},
};
use crate::{
    broker::{Coordination, LockOutcome, QueueSource, WatchSet},
    model::{BrokerSnapshot, Consumer},
};

const REQUEST_DEADLINE: Duration = Duration::from_secs(5);
const ROUND_TRIP: Duration = Duration::from_millis(2);
const RECONNECT_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
enum ConnectAttempt {
    /// The first attempt after the start, or after a lost connection, has not ended.
    Pending,
    Succeeded,
    Failed,
}

pub struct SimulatedBrokerClient {
    process: InstanceProcess,
    last_attempt: watch::Sender<ConnectAttempt>,
}

impl SimulatedBrokerClient {
    pub fn new(process: InstanceProcess) -> Self {
        Self { process, last_attempt: watch::Sender::new(ConnectAttempt::Pending) }
    }

    /// Sends a request, and returns whether the broker responds in time.
    async fn broker_responds(&self) -> bool {
        let InstanceProcess { world, instance, .. } = &self.process;
        sleep(ROUND_TRIP).await;
        let response = world.wait_while(|world| world.is_silent(*instance));
        let in_time = timeout(REQUEST_DEADLINE, response).await.is_ok();
        self.process.wait_until_running().await;
        in_time && !world.lock().has(InjectedFault::BrokerDown)
    }

    async fn connection_is_open(&self) -> bool {
        let InstanceProcess { world, instance, .. } = &self.process;
        self.broker_responds().await && world.lock().instances[*instance].connected
    }
}

#[async_trait]
impl QueueSource for SimulatedBrokerClient {
    async fn poll(
        &self,
        _: watch::Receiver<WatchSet>,
        snapshots: mpsc::Sender<Result<BrokerSnapshot>>,
    ) {
        let InstanceProcess { world, instance, .. } = &self.process;
        loop {
            if self.broker_responds().await {
                self.last_attempt.send_replace(ConnectAttempt::Succeeded);
                // The new connection replaces the old one, which may have held the lock.
                world.lock().disconnect(*instance);
                world.lock().instances[*instance].connected = true;
                while self.connection_is_open().await {
                    let snapshot = snapshot(&world.lock());
                    snapshots.send(Ok(snapshot)).await.ok();
                    sleep(TICK).await;
                }
                self.last_attempt.send_replace(ConnectAttempt::Pending);
            } else {
                self.last_attempt.send_replace(ConnectAttempt::Failed);
            }
            snapshots.send(Err(anyhow!("lost"))).await.ok();
            sleep(RECONNECT_DELAY).await;
        }
    }

    async fn consumers(&self, queues: &[String]) -> Result<Vec<Consumer>> {
        ensure!(self.broker_responds().await);
        let world = self.process.world.lock();
        ensure!(!world.has(InjectedFault::BrokerApisDown));
        Ok(consumers(&world, &queues[0]))
    }
}

#[async_trait]
impl Coordination for SimulatedBrokerClient {
    async fn try_lock(&self, _: &str) -> LockOutcome {
        let mut attempts = self.last_attempt.subscribe();
        let attempt = *attempts.wait_for(|it| *it != ConnectAttempt::Pending).await.unwrap();
        if attempt == ConnectAttempt::Failed {
            return LockOutcome::Unreachable;
        }
        if !self.connection_is_open().await {
            return LockOutcome::Unknown;
        }
        let InstanceProcess { world, instance, .. } = &self.process;
        let leader = *world.lock().leader.get_or_insert(*instance);
        if leader == *instance { LockOutcome::Acquired } else { LockOutcome::HeldByOther }
    }

    async fn release_lock(&self) {
        if self.connection_is_open().await {
            let InstanceProcess { world, instance, .. } = &self.process;
            world.lock().leader.take_if(|leader| leader == instance);
        }
    }

    async fn gossip(
        &self,
        _: &str,
        mut outgoing: mpsc::Receiver<Vec<u8>>,
        incoming: mpsc::Sender<Vec<u8>>,
    ) {
        let InstanceProcess { world, instance, .. } = &self.process;
        world.lock().instances[*instance].inbox = Some(incoming);
        while let Some(message) = outgoing.recv().await {
            let world = world.lock();
            if world.instances_can_gossip()
                && let Some(other_inbox) = &world.instances[1 - instance].inbox
            {
                other_inbox.try_send(message).ok();
            }
        }
    }
}
