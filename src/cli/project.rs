//! Which project's containers a command is about.

use std::path::Path;

use anyhow::Result;

use crate::{
    config::{Invalid, Settings},
    workers::Docker,
};

pub async fn name(settings: &Settings) -> Result<String> {
    if let Some(name) = settings.project.as_ref().or(settings.namespace.as_ref()) {
        return Ok(name.clone());
    }
    // In a container only the engine can tell, and a guess could orphan the workers.
    let in_container = ["/.dockerenv", "/run/.containerenv"].iter().any(|f| Path::new(f).exists());
    let asks = in_container && settings.uses_docker();
    let own = if asks { Docker::connect().await?.own_project().await } else { None };
    Ok(own.or(settings.fallback_project.clone()).ok_or_else(|| {
        Invalid(
            "there is no pool: pass --queue, --image and --sla, write queuepace.toml, \
             name the Compose project or the stack with the labelled services in --project, \
             or the namespace with the annotated workloads in --namespace"
                .into(),
        )
    })?)
}
