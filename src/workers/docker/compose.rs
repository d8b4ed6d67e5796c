//! Compose services: finding them, and copying their containers.

use std::collections::HashMap;

use anyhow::{Context, Result};
use bollard::models::{
    ContainerCreateBody, ContainerInspectResponse, EndpointSettings, HostConfig,
};
use itertools::Itertools;

use super::{
    Docker,
    names::{self, COMPOSE_PROJECT, COMPOSE_SERVICE, Selector, is_hex},
    plan::{Container, Role},
    recipe::Recipe,
};

impl Docker {
    /// The Compose project or the Swarm stack of the container that queuepace runs in.
    pub async fn own_project(&self) -> Option<String> {
        // The host name can be set to anything, but its file lies in the container's folder.
        let mounts = std::fs::read_to_string("/proc/self/mountinfo").ok()?;
        let mount = mounts.lines().find(|line| line.contains(" /etc/hostname "))?;
        let id = mount.split('/').rfind(|part| is_hex(part, 64))?;
        let mut labels = self.api.inspect(id).await.ok()??.config?.labels?;
        labels.remove(crate::workers::STACK).or(labels.remove(COMPOSE_PROJECT))
    }

    /// The services that have `queuepace.*` labels, each with the labels that it has now.
    pub async fn labelled(&self, project: &str) -> Result<Vec<(String, HashMap<String, String>)>> {
        let inventory = self.inventory().await?;
        let labelled = inventory.in_project(project).filter_map(|(selector, entries)| {
            let Selector::Service { service, .. } = selector else { return None };
            let template = template(entries.iter().map(|entry| &entry.container))?;
            Some((service.clone(), entries[template].labels.clone()?))
        });
        Ok(labelled.sorted_by(|a, b| a.0.cmp(&b.0)).collect())
    }
}

/// Which of a service's containers, oldest first, is the one to copy: Compose's newest, or else ours.
pub fn template<'a>(containers: impl IntoIterator<Item = &'a Container>) -> Option<usize> {
    containers.into_iter().position_max_by_key(|container| container.role != Role::Copy)
}

/// A container to take the place of one that is gone.
pub fn replica(template: ContainerInspectResponse) -> Result<Recipe> {
    let mut body: ContainerCreateBody = (serde_json::to_value(template.config))
        .and_then(serde_json::from_value)
        .ok()
        .context("Docker shows no settings for the service's container")?;
    let host = body.host_config.insert(template.host_config.unwrap_or_default());
    let mode = host.network_mode.clone().unwrap_or_default();
    let id = template.id.unwrap_or_default();
    let is_short_id = |name: &String| is_hex(name, 12) && id.starts_with(name);
    body.hostname.take_if(|name| is_short_id(name) || mode.starts_with("container:"));
    // The tag may have moved on to an image that the service was not deployed with.
    body.image = template.image;

    let networks = template.network_settings.and_then(|settings| settings.networks);
    let networks = networks.into_iter().flatten().map(|(network, endpoint)| {
        let settings = EndpointSettings {
            aliases: endpoint
                .aliases
                .map(|all| all.into_iter().filter(|a| !is_short_id(a)).collect()),
            ipam_config: endpoint.ipam_config,
            links: endpoint.links,
            driver_opts: endpoint.driver_opts,
            gw_priority: endpoint.gw_priority,
            ..Default::default()
        };
        (network, settings)
    });
    let networks = networks.sorted_by_key(|(network, _)| *network != mode).collect();
    Ok(Recipe { body, networks })
}

/// A container to run beside `template`, so without what only one can have.
pub fn copy(template: ContainerInspectResponse) -> Result<Recipe> {
    let name = template.name.clone().unwrap_or_default();
    let name = names::unmarked(name.trim_start_matches('/'));
    let Recipe { mut body, mut networks } = replica(template)?;
    let host = body.host_config.get_or_insert_default();
    host.port_bindings.get_or_insert_default().retain(|_, bindings| {
        let bindings = bindings.get_or_insert_default();
        bindings.retain(|binding| matches!(binding.host_port.as_deref(), None | Some("" | "0")));
        // The engine would publish a port with an empty list on every interface.
        !bindings.is_empty()
    });
    unshare_anonymous_volumes(host, body.volumes.get_or_insert_default());
    let service = body.labels.as_ref().and_then(|labels| labels.get(COMPOSE_SERVICE));
    for (_, endpoint) in &mut networks {
        endpoint.ipam_config = None;
        if let Some(aliases) = &mut endpoint.aliases {
            aliases.retain(|alias| alias != name || Some(alias) == service);
        }
    }
    Ok(Recipe { body, networks })
}

/// When Compose recreates a container, it hands the old one's anonymous volumes on by their names.
fn unshare_anonymous_volumes(host: &mut HostConfig, anonymous: &mut Vec<String>) {
    for mount in host.mounts.iter_mut().flatten() {
        mount.source.take_if(|source| is_hex(source, 64));
    }
    host.binds.get_or_insert_default().retain(|bind| match bind.split(':').next_tuple() {
        Some((source, target)) if is_hex(source, 64) => {
            anonymous.push(target.into());
            false
        }
        _ => true,
    });
}
