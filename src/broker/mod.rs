//! RabbitMQ: one connection and one poller for all pools on a vhost. No message of the user's is
//! ever consumed, held or requeued.

mod amqp;
mod api;
mod management;
mod prometheus;
mod reports;
mod stats;

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use backon::{BackoffBuilder, ExponentialBuilder};
use tokio::{
    sync::{mpsc, watch},
    time::{MissedTickBehavior, interval, sleep, timeout},
};

pub(crate) use api::client;
pub use management::Management;

use crate::{
    config,
    model::{Reading, Report, Warning},
};
use amqp::Session;
use reports::Reports;
use stats::{Latest, Sources};

/// Often enough that a pool at zero has a container running within a second of a message.
const POLL: Duration = Duration::from_millis(250);

pub type Queues = BTreeSet<String>;

/// One look at every watched queue.
#[derive(Default)]
pub struct Round {
    pub queues: HashMap<String, Result<Reading, QueueFault>>,
    /// By queue.
    pub reports: HashMap<String, Vec<Report>>,
    /// Why no HTTP API answers, if none does.
    pub depth_alone: Option<String>,
    /// What the broker is short of and where, while it blocks publishers.
    pub alarm: Option<String>,
}

impl Round {
    /// What is wrong for every pool.
    pub fn warnings(&self) -> impl Iterator<Item = Warning> {
        let depth_alone = self.depth_alone.clone().map(Warning::DepthAlone);
        depth_alone.into_iter().chain(self.alarm.clone().map(Warning::Alarm))
    }
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum QueueFault {
    #[error(
        "queue `{queue}` does not exist on vhost `{vhost}`: check the name, \
         unless the worker declares it"
    )]
    Missing { queue: String, vhost: String },
    #[error(
        "queue `{0}` is a stream, whose length is its whole log and no backlog: \
         use a classic or quorum queue"
    )]
    Stream(String),
    #[error("the broker refuses to show queue `{queue}` ({reply}): {remedy}")]
    Refused { queue: String, reply: String, remedy: &'static str },
}

pub struct Broker {
    settings: config::Broker,
    sources: Arc<Sources>,
}

impl Broker {
    pub fn new(settings: &config::Broker) -> Result<Self> {
        Ok(Self { settings: settings.clone(), sources: Arc::new(Sources::new(settings)?) })
    }

    pub fn management(&self) -> Management {
        self.sources.management.clone()
    }

    /// Reads the queues once. The second part says what a missing API or permission would add.
    pub async fn inspect(&self, queues: &Queues) -> Result<(Round, Vec<String>)> {
        let mut session = Session::connect(&self.settings.amqp).await?;
        let (latest, mut notes) = self.sources.once(queues).await;
        if let Err(error) = Reports::open(&session, queues).await {
            notes.push(format!("{error:#}"));
        }
        Ok((read(&mut session, queues, &latest).await?, notes))
    }

    /// Sends a round after each poll, and the reason whenever the broker is lost, until nobody
    /// listens. It reconnects by itself.
    pub async fn poll(self, queues: watch::Receiver<Queues>, rounds: mpsc::Sender<Result<Round>>) {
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
                    let session = Session::connect(&self.settings.amqp).await?;
                    tracing::info!(broker = %self.settings.amqp, "connected");
                    pause = pauses.build();
                    follow(session, queues.clone(), &mut latest, &rounds).await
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
}

async fn follow(
    mut session: Session,
    mut queues: watch::Receiver<Queues>,
    latest: &mut watch::Receiver<Latest>,
    rounds: &mpsc::Sender<Result<Round>>,
) -> Result<()> {
    let mut ticks = interval(POLL);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (mut names, mut reports) = (Queues::new(), None);
    queues.mark_changed();
    loop {
        ticks.tick().await;
        if queues.has_changed()? {
            names = queues.borrow_and_update().clone();
            // Reports are optional, and `check` says what keeps them away.
            reports = Reports::open(&session, &names).await.ok();
            // A queue's kind is worth a short wait: no worker should be started for a stream.
            let known = latest.wait_for(|latest| latest.asked_about(&names));
            drop(timeout(Duration::from_secs(2), known).await);
        }
        // Statistics are taken before the depth, so that they never count what it has yet to show.
        let stats = latest.borrow().clone();
        let mut round = read(&mut session, &names, &stats).await?;
        round.reports = reports.as_ref().map(Reports::take).unwrap_or_default();
        if rounds.send(Ok(round)).await.is_err() {
            return Ok(());
        }
    }
}

async fn read(session: &mut Session, queues: &Queues, latest: &Latest) -> Result<Round> {
    let depths = session.depths(queues).await?.into_iter().map(|(queue, depth)| {
        let reading = depth.and_then(|depth| match latest.is_stream(&queue) {
            true => Err(QueueFault::Stream(queue.clone())),
            false => {
                Ok(Reading { stats: latest.stats(&queue), alarm: latest.alarm.is_some(), ..depth })
            }
        });
        (queue, reading)
    });
    Ok(Round {
        queues: depths.collect(),
        depth_alone: latest.silence(),
        alarm: latest.alarm.clone(),
        ..Round::default()
    })
}
