//! One task for each configured broker, which is one vhost. It polls the queues and sends the
//! results to the event loop.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::{
    sync::{mpsc, watch},
    time::timeout,
};

use super::tasks::{BackgroundTasks, Importance};
use crate::{
    broker::{QueueSource, WatchSet},
    config::{BrokerName, PoolSettings},
    control::BrokerUpdate,
};

/// A broker that has sent no snapshot for this long counts as lost.
const SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(3);

/// Each of these causes one tick of the control loop.
pub(super) struct PollResult {
    pub broker: BrokerName,
    pub update: BrokerUpdate,
}

/// Tells each broker's task which queues to poll.
pub(super) struct Pollers(BTreeMap<BrokerName, watch::Sender<WatchSet>>);

impl Pollers {
    pub fn start(
        brokers: &BTreeMap<BrokerName, Arc<dyn QueueSource>>,
        results: mpsc::Sender<PollResult>,
        tasks: &mut BackgroundTasks,
    ) -> Self {
        let mut watch_sets = BTreeMap::new();
        for (name, source) in brokers {
            let (sender, watch_set) = watch::channel(WatchSet::default());
            watch_sets.insert(name.clone(), sender);
            let (name, source, results) = (name.clone(), source.clone(), results.clone());
            tasks.spawn("the task that polls a broker", Importance::Essential, move || {
                poll(name.clone(), source.clone(), watch_set.clone(), results.clone())
            });
        }
        Self(watch_sets)
    }

    pub fn configure(&self, pools: &[PoolSettings]) {
        for (name, sender) in &self.0 {
            let watch_set = WatchSet::for_pools(pools.iter().filter(|pool| pool.broker == *name));
            if *sender.borrow() != watch_set {
                sender.send_replace(watch_set);
            }
        }
    }
}

async fn poll(
    broker: BrokerName,
    source: Arc<dyn QueueSource>,
    watch_set: watch::Receiver<WatchSet>,
    results: mpsc::Sender<PollResult>,
) {
    let (sender, mut snapshots) = mpsc::channel(1);
    let forward = async {
        loop {
            let update = match timeout(SNAPSHOT_TIMEOUT, snapshots.recv()).await {
                Ok(Some(Ok(snapshot))) => BrokerUpdate::Snapshot(snapshot),
                Ok(Some(Err(error))) => BrokerUpdate::Failed(format!("{error:#}")),
                Ok(None) | Err(_) => BrokerUpdate::Silent,
            };
            if results.send(PollResult { broker: broker.clone(), update }).await.is_err() {
                return;
            }
        }
    };
    tokio::select! {
        biased;
        () = source.poll(watch_set, sender) => {}
        () = forward => {}
    }
}
