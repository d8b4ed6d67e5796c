//! Finds the pools that the project's services describe in their labels or annotations.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{mpsc, watch},
    time::timeout,
};

use super::Shared;
use crate::{
    config::{Pool, Settings, pool_from_labels},
    workers::{Engine, Labelled},
};

const POLL: Duration = Duration::from_secs(2);

#[derive(Clone, Default, PartialEq)]
pub struct Found {
    pub pools: Vec<Pool>,
    /// What is wrong with the labels of the services that are left out.
    pub problems: Vec<String>,
    /// Why an engine could not be searched.
    pub failures: Vec<String>,
}

/// The pools of the settings, and those of the other services' labels.
pub async fn with_labelled(engine: &dyn Engine, project: &str, settings: &Settings) -> Found {
    let (given, search) = (&settings.pools, engine.labelled(settings).await);
    let mut found =
        Found { pools: given.to_vec(), problems: Vec::new(), failures: search.failures };
    for Labelled { name, service, labels } in search.found {
        if given.iter().any(|pool| pool.target.deployed().as_ref() == Some(&service)) {
            continue;
        }
        match pool_from_labels(&name, &service, &labels, &settings.customs) {
            Some(Ok(pool)) => match (settings.knows_broker_of(&pool).err())
                .or_else(|| found.pools.iter().find_map(|other| pool.clash_with(other)))
            {
                Some(clash) => found.problems.push(format!("{service}: {clash}")),
                None => found.pools.push(pool),
            },
            Some(Err(invalid)) => found.problems.push(invalid.0),
            None => {}
        }
    }
    if found.pools.is_empty() && found.problems.is_empty() && found.failures.is_empty() {
        let mark = match &settings.namespace {
            Some(namespace) => format!("annotate a workload in namespace `{namespace}`"),
            None => format!("label a service of project `{project}`"),
        };
        found.problems.push(format!(
            "there is no pool: {mark} with queuepace.sla, \
             pass --queue, --image and --sla, or write a settings file"
        ));
    }
    found
}

/// Sends the pools whenever they change, with the settings that they were found under.
pub(super) async fn follow(
    shared: Arc<Shared>,
    mut settings: watch::Receiver<Arc<Settings>>,
    changes: mpsc::Sender<(Arc<Settings>, Found)>,
) {
    let mut known = None;
    loop {
        let given = settings.borrow_and_update().clone();
        let found = (given.clone(), with_labelled(&*shared.engine, &shared.project, &given).await);
        if known.replace(found.clone()) != known && changes.send(found).await.is_err() {
            return;
        }
        if let Ok(Err(_)) = timeout(POLL, settings.changed()).await {
            return;
        }
    }
}
