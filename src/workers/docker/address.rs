//! Finds the engine's address and the TLS files for it, as the Docker CLI does.

use std::{
    env,
    path::{Path, PathBuf},
};

use anyhow::{Result, anyhow, ensure};
use bollard::{API_DEFAULT_VERSION, Docker, context};

use super::request::explain;
use crate::{
    model::sha256_hex,
    net::{ClientIdentity, Tls},
};

const DEFAULT_HOST: &str = "unix:///var/run/docker.sock";
/// bollard's own timeout. Each request also has a shorter deadline.
const CLIENT_TIMEOUT_SECONDS: u64 = 120;

pub fn client() -> Result<Docker> {
    let host = context::resolve_host(DEFAULT_HOST).map_err(explain)?;
    let scheme = host.split_once("://").map(|(scheme, _)| scheme);
    let tls_required = scheme == Some("https");
    match (scheme, tls_folder(tls_required)) {
        (Some("tcp" | "https"), Some(folder)) => tls_client(&host, &folder),
        (Some("tcp"), None) => {
            // Falling back to plain text would expose the workers' environments.
            ensure!(
                path_from_env("DOCKER_TLS").is_none(),
                "DOCKER_TLS does not check who the engine is: set DOCKER_TLS_VERIFY=1 instead"
            );
            Docker::connect_with_http(&host, CLIENT_TIMEOUT_SECONDS, API_DEFAULT_VERSION)
                .map_err(explain)
        }
        _ => Docker::connect_with_host(&host).map_err(explain),
    }
}

fn tls_client(host: &str, folder: &Path) -> Result<Docker> {
    let ca = folder.join("ca.pem");
    let cert = folder.join("cert.pem");
    let key = folder.join("key.pem");
    let has_identity = cert.exists() || key.exists();
    let identity = has_identity.then(|| ClientIdentity { cert: cert.clone(), key: key.clone() });
    // bollard would silently ignore a certificate that it cannot use.
    let config = Tls { ca: Some(ca.clone()), identity }.config();
    config.map_err(|cause| anyhow!("cannot use TLS to the Docker engine: {cause}"))?;
    Docker::connect_with_ssl(host, &key, &cert, &ca, CLIENT_TIMEOUT_SECONDS, API_DEFAULT_VERSION)
        .map_err(explain)
}

/// The folder with the TLS files, or `None` if TLS is not to be used.
fn tls_folder(tls_required: bool) -> Option<PathBuf> {
    let config_folder = path_from_env("DOCKER_CONFIG")
        .unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".docker"));
    let context = context::current_context_name().filter(|name| name != "default");
    if let Some(context) = context
        && path_from_env("DOCKER_HOST").is_none()
    {
        let folder = config_folder.join("contexts/tls").join(sha256_hex(&context)).join("docker");
        return if tls_required || folder.exists() { Some(folder) } else { None };
    }
    if tls_required || path_from_env("DOCKER_TLS_VERIFY").is_some() {
        return Some(path_from_env("DOCKER_CERT_PATH").unwrap_or(config_folder));
    }
    None
}

/// An empty variable counts as unset.
fn path_from_env(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}
