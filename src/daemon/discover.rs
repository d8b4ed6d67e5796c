//! Finds the pools that the project's Compose services describe in their labels.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use tokio::{sync::mpsc, time::sleep};

use super::Shared;
use crate::{
    config::{Pool, Settings, Target, pool_from_labels},
    workers::Docker,
};

const POLL: Duration = Duration::from_secs(2);

#[derive(Clone, Default, PartialEq)]
pub struct Found {
    pub pools: Vec<Pool>,
    /// What is wrong with the labels of the services that are left out.
    pub problems: Vec<String>,
}

/// The pools of the settings, and those of the other services' labels.
pub async fn with_labelled(docker: &Docker, project: &str, settings: &Settings) -> Result<Found> {
    let given = &settings.pools;
    let mut found = Found { pools: given.to_vec(), problems: Vec::new() };
    for (service, labels) in docker.labelled(project).await? {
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

/// Sends the pools whenever they change. While the engine cannot be asked they stay as they are.
pub(super) async fn follow(shared: Arc<Shared>, given: Settings, changes: mpsc::Sender<Found>) {
    let mut known = Found { pools: given.pools.clone(), problems: Vec::new() };
    loop {
        let found = async { with_labelled(shared.docker().await?, &shared.project, &given).await };
        let found = found.await.unwrap_or_else(|error| {
            // A pool reports the engine's trouble itself.
            let problems = known.pools.is_empty().then(|| format!("{error:#}"));
            Found { pools: known.pools.clone(), problems: Vec::from_iter(problems) }
        });
        if found != known && changes.send(found.clone()).await.is_err() {
            return;
        }
        known = found;
        sleep(POLL).await;
    }
}
