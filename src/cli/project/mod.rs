//! Determines the setup that a command applies to: its project, its identity and its state folder.
//!
//! A setup keeps these when its settings change, so they are looked up among the setups that have
//! run before: first in the state folder, and then in the labels of the engine's containers.

mod kinship;
mod lookup;
mod records;
mod state_of_0_1;
#[cfg(test)]
mod tests;

use std::{
    fs::File,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Result, bail, ensure};
use tokio::time::timeout;

use self::{
    lookup::{Lookup, Surroundings},
    records::SetupFolder,
};
use crate::{
    api::StateDir,
    broker::Broker,
    config::{Invalid, Settings},
    workers::{Docker, Fingerprint, FoundOwner, Owner},
};

/// Docker and Podman each create one of these files in every container.
const CONTAINER_MARKER_FILES: [&str; 2] = ["/.dockerenv", "/run/.containerenv"];
/// An engine that does not respond must not hold up the start.
const ENGINE_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Setup {
    pub owner: Owner,
    /// Where its state and its history are kept.
    pub folder: PathBuf,
    /// Names the state or the workers that may be this setup's, and that it leaves alone.
    pub warnings: Vec<String>,
    /// A shared lock on the folder, which shows other processes that the setup is running.
    _running: Option<File>,
}

/// The setup that `queuepace run` acts for. Unless it is a dry run, the setup is recorded.
pub async fn claim(settings: &Settings, state: &StateDir, dry_run: bool) -> Result<Setup> {
    let fingerprint = fingerprint(settings).await?;
    let lookup = Lookup { settings, state, fingerprint, surroundings: &RealSurroundings(settings) };
    Ok(if dry_run { lookup.find_for_dry_run().await } else { lookup.claim().await })
}

/// The setup that any other command applies to. Changes nothing.
pub async fn find(settings: &Settings, state: &StateDir) -> Result<Owner> {
    let fingerprint = fingerprint(settings).await?;
    Ok(Lookup { settings, state, fingerprint, surroundings: &RealSurroundings(settings) }
        .find()
        .await)
}

/// Like [`find`], for settings that have a project's name but no real broker.
pub async fn find_by_name(settings: &Settings) -> Result<Owner> {
    let project = fingerprint(settings).await?.name;
    let mut owner = Owner::named(&project);
    let found = RealSurroundings(settings).owners_on_engine().await.into_iter();
    let mut identities = found.map(|found| found.identity).filter(|it| it.project == project);
    if let Some(first) = identities.next() {
        ensure!(
            identities.all(|other| other.is_same_setup(&first)),
            "several setups on this engine are named `{project}`: choose one by its settings file \
             or by --broker"
        );
        owner.identity = first;
    }
    Ok(owner)
}

/// Whether an instance that reports the project's name is that of another setup.
pub fn only_a_namesake_runs(owner: &Owner, state: &StateDir) -> bool {
    let folders = SetupFolder::list(&records::projects_folder(state));
    let running = folders.into_iter().filter(|folder| records::is_locked(&folder.path));
    let running = running.filter_map(|folder| Some(folder.record?.identity));
    let namesakes: Vec<_> = running.filter(|it| it.project == owner.project()).collect();
    // Settings without a real broker cannot tell the setups apart.
    owner.identity.fingerprint.has_broker()
        && !namesakes.is_empty()
        && !namesakes.iter().any(|namesake| namesake.is_same_setup(&owner.identity))
}

async fn fingerprint(settings: &Settings) -> Result<Fingerprint> {
    if let Some(name) = settings.project.as_ref().or(settings.namespace.as_ref()) {
        return Ok(Fingerprint::new(settings, name, false));
    }
    // In a container, only the engine knows the project. A wrong guess could orphan the workers.
    let in_container = CONTAINER_MARKER_FILES.iter().any(|file| Path::new(file).exists());
    if in_container
        && settings.uses_docker()
        && let Some(name) = Docker::connect(Owner::default()).await?.own_project().await
    {
        let mut fingerprint = Fingerprint::new(settings, &name, false);
        fingerprint.runs_in_project = true;
        return Ok(fingerprint);
    }
    if let Some(name) = &settings.fallback_project {
        return Ok(Fingerprint::new(settings, name, true));
    }
    bail!(Invalid(
        "there is no pool: pass --queue, --image and --sla, write queuepace.toml, \
         name the Compose project or the stack with the labelled services in --project, \
         or the namespace with the annotated workloads in --namespace"
            .into(),
    ))
}

struct RealSurroundings<'a>(&'a Settings);

impl Surroundings for RealSurroundings<'_> {
    async fn owners_on_engine(&self) -> Vec<FoundOwner> {
        if !self.0.uses_docker() {
            return Vec::new();
        }
        let find =
            async { Docker::connect(Owner::default()).await?.find_owners(&self.0.pools).await };
        timeout(ENGINE_TIMEOUT, find).await.ok().and_then(Result::ok).unwrap_or_default()
    }

    async fn has_workers_of_0_1(&self, project: &str) -> bool {
        let find = async {
            let docker = Docker::connect(Owner::default()).await?;
            docker.has_workers_of_0_1(project, &self.0.pools).await
        };
        self.0.uses_docker() && matches!(timeout(ENGINE_TIMEOUT, find).await, Ok(Ok(true)))
    }

    async fn has_leader(&self, project: &str) -> bool {
        let Ok(broker) = Broker::new(&self.0.broker) else { return false };
        broker.has_leader(project).await
    }
}
