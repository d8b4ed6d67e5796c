//! Finds the pools that the project's services describe in their labels or annotations.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{mpsc, watch},
    time::timeout,
};

use super::Shared;
use crate::{
    config::Settings,
    workers::{DiscoveredPools, discover_pools},
};

const POLL: Duration = Duration::from_secs(2);

/// Sends the pools whenever they change, with the settings that they were found under.
pub(super) async fn follow(
    shared: Arc<Shared>,
    mut settings: watch::Receiver<Arc<Settings>>,
    changes: mpsc::Sender<(Arc<Settings>, DiscoveredPools)>,
) {
    let mut known = None;
    loop {
        let given = settings.borrow_and_update().clone();
        let found = (given.clone(), discover_pools(&*shared.engine, &shared.project, &given).await);
        if known.replace(found.clone()) != known && changes.send(found).await.is_err() {
            return;
        }
        if let Ok(Err(_)) = timeout(POLL, settings.changed()).await {
            return;
        }
    }
}
