//! Determines the name of the project that a command applies to.

use std::path::Path;

use anyhow::{Result, bail};

use crate::{
    config::{Invalid, Settings},
    workers::Docker,
};

/// Docker and Podman each create one of these files in every container.
const CONTAINER_MARKER_FILES: [&str; 2] = ["/.dockerenv", "/run/.containerenv"];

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
