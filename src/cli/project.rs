//! Determines the name of the project that a command applies to.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use crate::{
    api::StateDir,
    config::{Invalid, Settings},
    workers::{Docker, Owner},
};

/// Docker and Podman each create one of these files in every container.
const CONTAINER_MARKER_FILES: [&str; 2] = ["/.dockerenv", "/run/.containerenv"];

pub struct Setup {
    pub owner: Owner,
    /// Where its state and its history are kept.
    pub folder: PathBuf,
}

/// The setup that `queuepace run` acts for.
pub async fn claim(settings: &Settings, state: &StateDir, dry_run: bool) -> Result<Setup> {
    let project = name(settings).await?;
    Ok(Setup { folder: state.of_project(&project, dry_run), owner: Owner { project } })
}

pub async fn name(settings: &Settings) -> Result<String> {
    if let Some(name) = settings.project.as_ref().or(settings.namespace.as_ref()) {
        return Ok(name.clone());
    }
    // In a container, only the engine knows the project. A wrong guess could orphan the workers.
    let in_container = CONTAINER_MARKER_FILES.iter().any(|file| Path::new(file).exists());
    if in_container
        && settings.uses_docker()
        && let Some(name) = Docker::connect().await?.own_project().await
    {
        return Ok(name);
    }
    if let Some(name) = &settings.fallback_project {
        return Ok(name.clone());
    }
    bail!(Invalid(
        "there is no pool: pass --queue, --image and --sla, write queuepace.toml, \
         name the Compose project or the stack with the labelled services in --project, \
         or the namespace with the annotated workloads in --namespace"
            .into(),
    ))
}
