//! Copies the containers of Compose services.

use anyhow::{Context, Result};
use bollard::models::{
    ContainerCreateBody, ContainerInspectResponse, EndpointSettings, HostConfig,
};
use itertools::Itertools;

use super::{
    names::{self, COMPOSE_SERVICE, is_full_id, is_short_id},
    spec::{ContainerSpec, NetworkEndpoint},
};

/// The spec of a container that takes the place of `template`, which has been removed.
pub fn replacement_spec(template: ContainerInspectResponse) -> Result<ContainerSpec> {
    // The two types have the same JSON keys.
    let mut body: ContainerCreateBody = serde_json::to_value(template.config)
        .and_then(serde_json::from_value)
        .ok()
        .context("Docker shows no settings for the service's container")?;
    let host_config = template.host_config.unwrap_or_default();
    let network_mode = host_config.network_mode.clone().unwrap_or_default();
    body.host_config = Some(host_config);
    // The tag may have moved to an image that the service was not deployed with.
    body.image = template.image;

    // The engine uses a container's short id as its default host name, and as an alias.
    let template_id = template.id.unwrap_or_default();
    let is_template_id = |name: &String| is_short_id(name) && template_id.starts_with(name);
    let shares_host_name = network_mode.starts_with("container:");
    if shares_host_name || body.hostname.as_ref().is_some_and(is_template_id) {
        body.hostname = None;
    }

    let mut networks = Vec::new();
    let attached = template.network_settings.and_then(|settings| settings.networks);
    for (network, mut original) in attached.unwrap_or_default() {
        if let Some(aliases) = &mut original.aliases {
            aliases.retain(|alias| !is_template_id(alias));
        }
        let endpoint = EndpointSettings {
            aliases: original.aliases,
            ipam_config: original.ipam_config,
            links: original.links,
            driver_opts: original.driver_opts,
            gw_priority: original.gw_priority,
            ..Default::default()
        };
        networks.push(NetworkEndpoint { network, endpoint });
    }
    // The network that the network mode names comes first.
    networks.sort_by_key(|attachment| attachment.network != network_mode);
    Ok(ContainerSpec { body, networks, files: None })
}

/// The spec of a container that runs beside `template`. It lacks what only one container can have:
/// fixed host ports, static addresses, the template's name and its anonymous volumes.
pub fn copy_spec(template: ContainerInspectResponse) -> Result<ContainerSpec> {
    let template_name = template.name.clone().unwrap_or_default();
    let template_name = names::without_stop_mark(template_name.trim_start_matches('/'));
    let ContainerSpec { mut body, mut networks, files } = replacement_spec(template)?;
    let host_config = body.host_config.get_or_insert_default();
    remove_fixed_host_ports(host_config);
    unshare_anonymous_volumes(host_config, body.volumes.get_or_insert_default());
    let service = body.labels.as_ref().and_then(|labels| labels.get(COMPOSE_SERVICE));
    for NetworkEndpoint { endpoint, .. } in &mut networks {
        endpoint.ipam_config = None;
        if let Some(aliases) = &mut endpoint.aliases {
            aliases.retain(|alias| alias != template_name || Some(alias) == service);
        }
    }
    Ok(ContainerSpec { body, networks, files })
}

fn remove_fixed_host_ports(host_config: &mut HostConfig) {
    host_config.port_bindings.get_or_insert_default().retain(|_, bindings| {
        let bindings = bindings.get_or_insert_default();
        bindings.retain(|binding| matches!(binding.host_port.as_deref(), None | Some("" | "0")));
        // The engine would publish a port with an empty list on every interface.
        !bindings.is_empty()
    });
}

/// When Compose recreates a container, it passes the old container's anonymous volumes on by name.
/// Without those names, each copy gets volumes of its own.
fn unshare_anonymous_volumes(host_config: &mut HostConfig, anonymous_volumes: &mut Vec<String>) {
    for mount in host_config.mounts.iter_mut().flatten() {
        if mount.source.as_deref().is_some_and(is_full_id) {
            mount.source = None;
        }
    }
    host_config.binds.get_or_insert_default().retain(|bind| match bind.split(':').next_tuple() {
        Some((source, target)) if is_full_id(source) => {
            anonymous_volumes.push(target.into());
            false
        }
        _ => true,
    });
}
