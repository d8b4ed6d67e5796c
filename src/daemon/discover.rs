//! Finds the pools that the project's Compose services describe in their labels.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use tokio::{
    sync::{mpsc, watch},
    time::timeout,
};

use super::Shared;
use crate::{
    config::{Pool, Settings, Target, pool_from_labels},
    workers::Engine,
};

const POLL: Duration = Duration::from_secs(2);

#[derive(Clone, Default, PartialEq)]
pub struct Found {
    pub pools: Vec<Pool>,
    /// What is wrong with the labels of the services that are left out.
    pub problems: Vec<String>,
}

/// The pools of the settings, and those of the other services' labels.
pub async fn with_labelled(
    engine: &dyn Engine,
    project: &str,
    settings: &Settings,
) -> Result<Found> {
    let given = &settings.pools;
    let mut found = Found { pools: given.to_vec(), problems: Vec::new() };
    for (service, labels) in engine.labelled().await? {
        let target = Target::Compose { service: service.clone() };
        if given.iter().any(|pool| pool.target == target) {
            continue;
        }
        match pool_from_labels(&service, &labels, &settings.customs) {
            Some(Ok(pool)) => match found.pools.iter().find_map(|other| pool.clash_with(other)) {
                Some(clash) => found.problems.push(format!("service `{service}`: {clash}")),
                None => found.pools.push(pool),
            },
            Some(Err(invalid)) => found.problems.push(invalid.0),
            None => {}
        }
    }
    if found.pools.is_empty() && found.problems.is_empty() {
        found.problems.push(format!(
            "there is no pool: label a service of project `{project}` with queuepace.sla, \
             pass --queue, --image and --sla, or write a settings file"
        ));
    }
    Ok(found)
}

/// Sends the pools whenever they change, with the settings that they were found under. While the
/// engine cannot be asked they stay as they are.
pub(super) async fn follow(
    shared: Arc<Shared>,
    mut settings: watch::Receiver<Arc<Settings>>,
    changes: mpsc::Sender<(Arc<Settings>, Result<Found, String>)>,
) {
    let mut known = None;
    loop {
        let given = settings.borrow_and_update().clone();
        let found = with_labelled(&*shared.engine, &shared.project, &given);
        let found = (given.clone(), found.await.map_err(|error| format!("{error:#}")));
        if known.replace(found.clone()) != known && changes.send(found).await.is_err() {
            return;
        }
        if let Ok(Err(_)) = timeout(POLL, settings.changed()).await {
            return;
        }
    }
}
