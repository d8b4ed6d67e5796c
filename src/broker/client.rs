//! Maintains the AMQP connection to one vhost, which polling and coordination share.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use async_trait::async_trait;
use backon::{BackoffBuilder, ExponentialBuilder};
use lapin::Connection;
use tokio::{
    sync::{mpsc, watch},
    time::sleep,
};

use super::{
    amqp::connect,
    coordination::{LeaderLock, LockOutcome, publish_to_peers, receive_from_peers},
    readings::{poll_queues, read_queues_once},
    stats::{StatsCache, StatsPoller},
    timing::{subscribe, subscription_queue_name},
    traits::{Coordination, QueueSource},
    watch_set::WatchSet,
};
use crate::{
    config::BrokerSettings,
    model::{BrokerSnapshot, Consumer, TimingSource, TimingWarning, Warning},
};

const MIN_RECONNECT_DELAY: Duration = Duration::from_millis(250);
const MAX_RECONNECT_DELAY: Duration = Duration::from_secs(2);
/// The broker takes a moment to release the lock of an instance that has just exited, so a lock
/// counts as held only after this many attempts to acquire it have failed.
const LOCK_CHECK_ATTEMPTS: u32 = 12;
const LOCK_CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// The client for one vhost of a RabbitMQ broker or cluster.
pub struct Broker {
    settings: BrokerSettings,
    stats_poller: StatsPoller,
    /// [`QueueSource::poll`] sets this state, and the [`Coordination`] methods watch it.
    connection_state: watch::Sender<ConnectionState>,
}

#[derive(Clone)]
enum ConnectionState {
    /// The first attempt to connect, at startup or after a lost connection, has not finished.
    Connecting,
    Connected {
        connection: Arc<Connection>,
        leader_lock: Arc<LeaderLock>,
    },
    /// The last attempt to connect failed.
    Unreachable,
}

impl Broker {
    /// Does not connect yet.
    pub fn new(settings: &BrokerSettings) -> Result<Self> {
        Ok(Self {
            settings: settings.clone(),
            stats_poller: StatsPoller::new(settings),
            connection_state: watch::Sender::new(ConnectionState::Connecting),
        })
    }

    /// Whether another instance is known to hold the project's leader lock.
    pub async fn has_leader(&self, project: &str) -> bool {
        let Ok(amqp) = connect(&self.settings.amqp).await else { return false };
        let management = self.stats_poller.management();
        // A lock on a node that is down does not count, so the state of the nodes must be known.
        management.refresh_nodes().await;
        let leader_lock = LeaderLock::new(amqp.connection);
        for _ in 0..LOCK_CHECK_ATTEMPTS {
            if leader_lock.try_acquire(project, management).await != LockOutcome::HeldByOther {
                return false;
            }
            sleep(LOCK_CHECK_INTERVAL).await;
        }
        true
    }

    /// Reads the queues once, for diagnostics. Returns the snapshot, and notes for the user on
    /// optional APIs and permissions that are missing. A configured timing source that cannot be
    /// subscribed to becomes a warning in the snapshot.
    pub async fn inspect(&self, watch_set: &WatchSet) -> Result<(BrokerSnapshot, Vec<String>)> {
        let amqp = connect(&self.settings.amqp).await?;
        let (stats, mut notes) = self.stats_poller.fetch_once(&watch_set.queues).await;
        let mut snapshot = read_queues_once(&amqp, watch_set, &stats).await?;
        for source in watch_set.timing_sources.keys().cloned() {
            let queue = subscription_queue_name();
            let Err(error) = subscribe(&amqp.connection, &source, &queue).await else { continue };
            if source == TimingSource::Reports {
                // Workers' reports are optional: they are subscribed to without being configured.
                notes.push(error.to_string());
            } else {
                let warning = Warning::Broker(error.to_string());
                snapshot.timing_warnings.push(TimingWarning { source, queue: None, warning });
            }
        }
        Ok((snapshot, notes))
    }

    /// Connects, polls until the connection fails, sends the error, and starts over after a delay.
    /// Returns when `snapshots` is closed.
    async fn poll_with_reconnects(
        &self,
        watch_set: watch::Receiver<WatchSet>,
        stats: watch::Receiver<StatsCache>,
        snapshots: mpsc::Sender<Result<BrokerSnapshot>>,
    ) {
        let backoff = ExponentialBuilder::new()
            .with_min_delay(MIN_RECONNECT_DELAY)
            .with_max_delay(MAX_RECONNECT_DELAY)
            .with_jitter()
            .without_max_times();
        let mut delays = backoff.build();
        loop {
            let error = match connect(&self.settings.amqp).await {
                Ok(amqp) => {
                    tracing::info!(broker = %amqp.node, "connected");
                    delays = backoff.build();
                    self.connection_state.send_replace(ConnectionState::Connected {
                        connection: amqp.connection.clone(),
                        leader_lock: Arc::new(LeaderLock::new(amqp.connection.clone())),
                    });
                    let result =
                        poll_queues(amqp, watch_set.clone(), stats.clone(), &snapshots).await;
                    self.connection_state.send_replace(ConnectionState::Connecting);
                    match result {
                        Ok(()) => return,
                        Err(error) => error,
                    }
                }
                Err(error) => {
                    self.connection_state.send_replace(ConnectionState::Unreachable);
                    error
                }
            };
            if snapshots.send(Err(error)).await.is_err() {
                return;
            }
            sleep(delays.next().unwrap_or(MIN_RECONNECT_DELAY)).await;
        }
    }

    /// Receives the messages of other instances, and subscribes again after each reconnect.
    async fn receive_on_each_connection(&self, project: &str, incoming: mpsc::Sender<Vec<u8>>) {
        let mut states = self.connection_state.subscribe();
        loop {
            let state = states.borrow_and_update().clone();
            let receive = async {
                match state {
                    ConnectionState::Connected { connection, .. } => {
                        receive_from_peers(&connection, &self.settings, project, &incoming).await;
                    }
                    _ => std::future::pending().await,
                }
            };
            tokio::select! {
                _ = states.changed() => {}
                () = receive => {}
            }
        }
    }
}

#[async_trait]
impl QueueSource for Broker {
    async fn poll(
        &self,
        watch_set: watch::Receiver<WatchSet>,
        snapshots: mpsc::Sender<Result<BrokerSnapshot>>,
    ) {
        // The HTTP APIs are polled separately, so that a slow API never delays a snapshot.
        let (stats_sender, stats_receiver) = watch::channel(StatsCache::default());
        tokio::select! {
            () = self.poll_with_reconnects(watch_set.clone(), stats_receiver, snapshots) => {}
            () = self.stats_poller.run(watch_set, stats_sender) => {}
        }
    }

    async fn consumers(&self, queues: &[String]) -> Result<Vec<Consumer>> {
        self.stats_poller.management().consumers(queues).await
    }
}

#[async_trait]
impl Coordination for Broker {
    async fn try_lock(&self, project: &str) -> LockOutcome {
        let mut states = self.connection_state.subscribe();
        let attempt_finished = |state: &_| !matches!(state, ConnectionState::Connecting);
        let state = states.wait_for(attempt_finished).await.map(|state| state.clone());
        match state {
            Ok(ConnectionState::Connected { leader_lock, .. }) => {
                leader_lock.try_acquire(project, self.stats_poller.management()).await
            }
            _ => LockOutcome::Unreachable,
        }
    }

    async fn release_lock(&self) {
        let state = self.connection_state.borrow().clone();
        if let ConnectionState::Connected { leader_lock, .. } = state {
            leader_lock.release().await;
        }
    }

    async fn gossip(
        &self,
        project: &str,
        outgoing: mpsc::Receiver<Vec<u8>>,
        incoming: mpsc::Sender<Vec<u8>>,
    ) {
        tokio::join!(
            self.receive_on_each_connection(project, incoming),
            publish_to_peers(&self.settings, project, outgoing),
        );
    }
}
