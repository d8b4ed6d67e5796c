//! Keeps looking for pools in the labels and annotations of the project's services.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{mpsc, watch},
    time::timeout,
};

use super::context::TaskContext;
use crate::{
    config::Settings,
    workers::{DiscoveredPools, discover_pools},
};

const POLL_INTERVAL: Duration = Duration::from_secs(2);

/// All pools, and the settings that they were discovered with.
#[derive(Clone, PartialEq)]
pub(super) struct PoolsUpdate {
    pub settings: Arc<Settings>,
    pub discovered: DiscoveredPools,
}

/// Sends an update whenever the pools or the settings change.
pub(super) async fn watch_pools(
    context: Arc<TaskContext>,
    mut settings_updates: watch::Receiver<Arc<Settings>>,
    updates: mpsc::Sender<PoolsUpdate>,
) {
    let mut last_sent = None;
    loop {
        let settings = settings_updates.borrow_and_update().clone();
        let engines = &*context.connections.engines;
        let discovered = discover_pools(engines, &context.project, &settings).await;
        let update = PoolsUpdate { settings, discovered };
        if last_sent.as_ref() != Some(&update) {
            last_sent = Some(update.clone());
            if updates.send(update).await.is_err() {
                return;
            }
        }
        if let Ok(Err(_closed)) = timeout(POLL_INTERVAL, settings_updates.changed()).await {
            return;
        }
    }
}
