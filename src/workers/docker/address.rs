//! Finds the engine, and the files for TLS to it, as the Docker CLI does.

use std::{env, path::PathBuf};

use anyhow::{Result, anyhow, ensure};
use bollard::{API_DEFAULT_VERSION, Docker, context};

use super::api::explain;
use crate::{model::sha256_hex, net::Tls};

pub const TLS_FILES: [&str; 2] = [
    "ca.pem in DOCKER_CERT_PATH or the Docker context",
    "cert.pem in DOCKER_CERT_PATH or the Docker context",
];
const USUAL: &str = "unix:///var/run/docker.sock";
/// The client's own, in seconds. Each call has a shorter deadline.
const TIMEOUT: u64 = 120;

pub fn client() -> Result<Docker> {
    let host = context::resolve_host(USUAL).map_err(explain)?;
    let scheme = host.split_once("://").map(|(scheme, _)| scheme);
    let client = match (scheme, tls_folder(scheme == Some("https"))) {
        (Some("tcp" | "https"), Some(folder)) => {
            let [ca, cert, key] = ["ca.pem", "cert.pem", "key.pem"].map(|name| folder.join(name));
            let identity = (cert.exists() || key.exists()).then(|| (cert.clone(), key.clone()));
            // The client would go on without a certificate that it cannot use, and not say so.
            let usable = Tls { ca: Some(ca.clone()), identity }.config();
            usable.map_err(|cause| anyhow!("cannot use TLS to the Docker engine: {cause}"))?;
            Docker::connect_with_ssl(&host, &key, &cert, &ca, TIMEOUT, API_DEFAULT_VERSION)
        }
        (Some("tcp"), None) => {
            // To go on in plain text would show the workers' environments.
            ensure!(
                variable("DOCKER_TLS").is_none(),
                "DOCKER_TLS does not check who the engine is: set DOCKER_TLS_VERIFY=1 instead"
            );
            Docker::connect_with_http(&host, TIMEOUT, API_DEFAULT_VERSION)
        }
        _ => Docker::connect_with_host(&host),
    };
    client.map_err(explain)
}

fn tls_folder(required: bool) -> Option<PathBuf> {
    let home = || env::home_dir().unwrap_or_default().join(".docker");
    let config = variable("DOCKER_CONFIG").unwrap_or_else(home);
    let context = context::current_context_name().filter(|name| name != "default");
    match context.filter(|_| variable("DOCKER_HOST").is_none()) {
        Some(name) => {
            let id = sha256_hex(&name);
            let folder = config.join("contexts/tls").join(id).join("docker");
            Some(folder).filter(|folder| required || folder.exists())
        }
        None => (required || variable("DOCKER_TLS_VERIFY").is_some())
            .then(|| variable("DOCKER_CERT_PATH").unwrap_or(config)),
    }
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}
