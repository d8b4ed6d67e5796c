//! RabbitMQ: one connection and one poller for all pools on a vhost. No message of the user's is
//! ever consumed, held or requeued.

mod amqp;
mod api;
mod connect;
mod depths;
mod lock;
mod management;
mod nodes;
mod peers;
mod prometheus;
mod stats;
mod taps;
mod wanted;

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::Result;
use async_trait::async_trait;
use backon::{BackoffBuilder, ExponentialBuilder};
use tokio::{
    sync::{mpsc, watch},
    time::{MissedTickBehavior, interval, sleep, timeout},
};

pub use lock::LockOutcome;
pub use wanted::{Queues, WatchSet};

use crate::{
    config,
    model::{
        BrokerSnapshot, Consumer, QueueFault, QueueReading, TimingSource, TimingWarning, Warning,
    },
};
use amqp::Session;
use depths::Depths;
use lock::Lock;
use stats::{Latest, Sources};
use taps::Taps;

/// Often enough that a pool at zero has a container running within a second of a message.
const POLL: Duration = Duration::from_millis(250);

/// One vhost, as the daemon uses it.
#[async_trait]
pub trait QueueSource: Send + Sync {
    /// Sends a round after each poll, and the reason whenever the broker is lost, until nobody
    /// listens. It reconnects by itself.
    async fn poll(
        &self,
        queues: watch::Receiver<WatchSet>,
        rounds: mpsc::Sender<Result<BrokerSnapshot>>,
    );

    /// Where the consumers of these queues connect from, and what each holds.
    async fn consumers(&self, queues: &[String]) -> Result<Vec<Consumer>>;
}

/// How the instances of a project find their leader and exchange messages.
#[async_trait]
pub trait Coordination: Send + Sync {
    /// Takes or confirms the project's leader lock, on the connection of [`QueueSource::poll`].
    async fn try_lock(&self, project: &str) -> LockOutcome;

    /// Carries words between the project's instances, ourselves included. Some may be lost.
    async fn gossip(
        &self,
        project: &str,
        said: mpsc::Receiver<Vec<u8>>,
        heard: mpsc::Sender<Vec<u8>>,
    );
}

pub struct Broker {
    settings: config::BrokerSettings,
    sources: Sources,
    line: watch::Sender<Line>,
}

#[derive(Clone)]
enum Line {
    /// At the start and after a loss, until the next try to connect has ended.
    Connecting,
    Up(Arc<Lock>),
    Down,
}

impl Broker {
    pub fn new(settings: &config::BrokerSettings) -> Result<Self> {
        let (sources, line) = (Sources::new(settings)?, watch::Sender::new(Line::Connecting));
        Ok(Self { settings: settings.clone(), sources, line })
    }

    /// Whether some instance is known to hold the project's lock.
    pub async fn is_led(&self, project: &str) -> bool {
        let Ok(session) = Session::connect(&self.settings.amqp).await else { return false };
        self.sources.management.look_up_nodes().await;
        let lock = Lock::new(session.connection);
        // The broker takes a moment to free the lock of an instance that has just ended.
        for _ in 0..12 {
            if lock.claim(project, &self.sources.management).await != LockOutcome::Theirs {
                return false;
            }
            tokio::time::sleep(POLL).await;
        }
        true
    }

    /// Reads the queues once. The second part says what a missing API or permission would add.
    /// A tap that was asked for and cannot be opened is among the round's notices.
    pub async fn inspect(&self, wanted: &WatchSet) -> Result<(BrokerSnapshot, Vec<String>)> {
        let mut session = Session::connect(&self.settings.amqp).await?;
        let (latest, mut notes) = self.sources.once(&wanted.queues).await;
        let queues = Depths::default().read(&mut session, wanted, &latest).await?;
        let mut round = new_snapshot(queues, &latest);
        for tap in wanted.taps.keys().cloned() {
            let Err(error) = taps::open(&session.connection, &tap).await else { continue };
            if tap == TimingSource::Reports {
                notes.push(error.to_string());
            } else {
                let warning = Warning::Broker(error.to_string());
                round.timing_warnings.push(TimingWarning { source: tap, queue: None, warning });
            }
        }
        Ok((round, notes))
    }
}

#[async_trait]
impl QueueSource for Broker {
    async fn poll(
        &self,
        queues: watch::Receiver<WatchSet>,
        rounds: mpsc::Sender<Result<BrokerSnapshot>>,
    ) {
        let pauses = ExponentialBuilder::new()
            .with_min_delay(POLL)
            .with_max_delay(Duration::from_secs(2))
            .with_jitter()
            .without_max_times();
        let (publish, mut latest) = watch::channel(Latest::default());
        let depths = async {
            let mut pause = pauses.build();
            loop {
                let Err(error) = async {
                    let session = Session::connect(&self.settings.amqp).await;
                    let session =
                        session.inspect_err(|_| _ = self.line.send_replace(Line::Down))?;
                    tracing::info!(broker = %session.node, "connected");
                    pause = pauses.build();
                    self.line.send_replace(Line::Up(Lock::new(session.connection.clone()).into()));
                    let end = follow(session, queues.clone(), &mut latest, &rounds).await;
                    self.line.send_replace(Line::Connecting);
                    end
                }
                .await
                else {
                    return;
                };
                if rounds.send(Err(error)).await.is_err() {
                    return;
                }
                sleep(pause.next().unwrap_or(POLL)).await;
            }
        };
        tokio::select! {
            () = depths => {}
            () = self.sources.follow(queues.clone(), publish) => {}
        }
    }

    async fn consumers(&self, queues: &[String]) -> Result<Vec<Consumer>> {
        self.sources.management.consumers(queues).await
    }
}

#[async_trait]
impl Coordination for Broker {
    async fn try_lock(&self, project: &str) -> LockOutcome {
        let mut lines = self.line.subscribe();
        let settled = lines.wait_for(|line| !matches!(line, Line::Connecting));
        match settled.await.map(|line| line.clone()) {
            Ok(Line::Up(lock)) => lock.claim(project, &self.sources.management).await,
            _ => LockOutcome::Unreachable,
        }
    }

    async fn gossip(
        &self,
        project: &str,
        said: mpsc::Receiver<Vec<u8>>,
        heard: mpsc::Sender<Vec<u8>>,
    ) {
        let mut lines = self.line.subscribe();
        let listening = async {
            loop {
                let line = lines.borrow_and_update().clone();
                let listen = async {
                    let Line::Up(lock) = line else { return std::future::pending().await };
                    peers::listen(&lock.connection, &self.settings, project, &heard).await
                };
                tokio::select! {
                    _ = lines.changed() => {}
                    () = listen => {}
                }
            }
        };
        tokio::join!(listening, peers::tell(&self.settings, project, said));
    }
}

fn new_snapshot(
    queues: HashMap<String, Result<QueueReading, QueueFault>>,
    latest: &Latest,
) -> BrokerSnapshot {
    BrokerSnapshot {
        queues,
        api_error: latest.silence(),
        listing_error: latest.outdated(),
        alarm: latest.alarm.clone(),
        ..BrokerSnapshot::default()
    }
}

async fn follow(
    mut session: Session,
    mut queues: watch::Receiver<WatchSet>,
    latest: &mut watch::Receiver<Latest>,
    rounds: &mpsc::Sender<Result<BrokerSnapshot>>,
) -> Result<()> {
    let mut ticks = interval(POLL);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (mut wanted, mut depths, mut taps) = <(WatchSet, Depths, Taps)>::default();
    queues.mark_changed();
    loop {
        ticks.tick().await;
        if queues.has_changed()? {
            wanted = queues.borrow_and_update().clone();
            taps.configure(&session.connection, &wanted.taps);
            // A queue's kind is worth a short wait: no worker should be started for a stream.
            let known = latest.wait_for(|latest| latest.asked_about(&wanted.queues));
            drop(timeout(Duration::from_secs(2), known).await);
        }
        // Statistics are taken before the depth, so that they never count what it has yet to show.
        let stats = latest.borrow().clone();
        let mut round = new_snapshot(depths.read(&mut session, &wanted, &stats).await?, &stats);
        taps.fill(&mut round);
        if rounds.send(Ok(round)).await.is_err() {
            return Ok(());
        }
    }
}
