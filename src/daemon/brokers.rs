//! The brokers of a running daemon: what each is asked, and what was last wrong with it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::Result;
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
    time::timeout,
};

use super::notices::Notices;
use crate::{
    broker::{QueueSource, WatchSet},
    config::{self, BrokerName},
    model::{BrokerSnapshot, Warning},
    report::Journal,
};

/// A broker that has sent no round for this long is taken for lost.
const SILENCE: Duration = Duration::from_secs(3);

/// A round, why the broker is lost, or `None` for its silence.
pub(super) type News = Option<Result<BrokerSnapshot>>;

pub(super) struct Brokers(BTreeMap<BrokerName, Polled>);

#[derive(Default)]
struct Polled {
    wanted: watch::Sender<WatchSet>,
    lost: bool,
    /// Why it is lost, if that is known.
    outage: Option<String>,
    notices: Notices,
}

impl Brokers {
    pub fn start(
        links: &BTreeMap<BrokerName, Arc<dyn QueueSource>>,
        tasks: &mut JoinSet<()>,
    ) -> (Self, mpsc::Receiver<(BrokerName, News)>) {
        let (send, news) = mpsc::channel(1);
        let each = links.iter().map(|(name, link)| {
            let polled = Polled::default();
            tasks.spawn(relay(name.clone(), link.clone(), polled.wanted.subscribe(), send.clone()));
            (name.clone(), polled)
        });
        (Self(each.collect()), news)
    }

    pub fn configure<'a>(&self, pools: impl Iterator<Item = &'a config::PoolSettings> + Clone) {
        for (name, polled) in &self.0 {
            let wanted = WatchSet::for_pools(pools.clone().filter(|pool| pool.broker == *name));
            if *polled.wanted.borrow() != wanted {
                polled.wanted.send_replace(wanted);
            }
        }
    }

    pub fn hear(
        &mut self,
        journal: &Journal,
        name: &BrokerName,
        news: News,
    ) -> Option<BrokerSnapshot> {
        let polled = self.0.get_mut(name)?;
        let round = news.and_then(|news| {
            polled.outage = news.as_ref().err().map(|error| format!("{error:#}"));
            news.ok()
        });
        polled.lost = round.is_none();
        let warnings = polled.outage.clone().map(Warning::Outage).into_iter();
        let warnings = warnings.chain(round.iter().flat_map(BrokerSnapshot::warnings));
        polled.notices.update(journal, None, warnings.collect());
        round
    }

    pub fn is_lost(&self, name: &BrokerName) -> bool {
        self.0[name].lost
    }

    /// Why one of them is lost, if any is.
    pub fn outage(&self) -> Option<String> {
        let lost = self.0.values().find(|polled| polled.lost)?;
        Some(lost.outage.clone().unwrap_or("the broker does not answer".into()))
    }

    pub fn warnings_of(&self, name: &BrokerName) -> impl Iterator<Item = &Warning> {
        self.0[name].notices.all()
    }

    pub fn warnings(&self) -> impl Iterator<Item = &Warning> {
        self.0.values().flat_map(|polled| polled.notices.all())
    }
}

async fn relay(
    name: BrokerName,
    link: Arc<dyn QueueSource>,
    wanted: watch::Receiver<WatchSet>,
    news: mpsc::Sender<(BrokerName, News)>,
) {
    let (send, mut rounds) = mpsc::channel(1);
    let forward = async {
        loop {
            let round = timeout(SILENCE, rounds.recv()).await.ok().flatten();
            if news.send((name.clone(), round)).await.is_err() {
                return;
            }
        }
    };
    tokio::select! {
        biased;
        () = link.poll(wanted, send) => {}
        () = forward => {}
    }
}
