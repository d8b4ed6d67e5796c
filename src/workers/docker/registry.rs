//! Image references, and the user's credentials for their registries.

use std::{env, fs, path::PathBuf, time::Duration};

use bollard::auth::DockerCredentials;
use docker_credential::{CredentialRetrievalError, DockerCredential};
use serde_json::Value;
use tokio::{task::spawn_blocking, time::timeout};

/// A credential helper may be waiting for a person to unlock it.
const CREDENTIAL_HELPER_DEADLINE: Duration = Duration::from_secs(20);
/// What a credential helper prints if the user has not logged in to the registry.
const NOT_LOGGED_IN: &str = "credentials not found";
const DOCKER_HUB: &str = "https://index.docker.io/v1/";

/// Adds `:latest` to a reference that has no tag, for which the engine would pull every tag.
pub fn with_tag(image: &str) -> String {
    let name = image.rsplit('/').next().unwrap_or(image);
    if name.contains([':', '@']) { image.into() } else { format!("{image}:latest") }
}

/// The key under which `docker login` stores the credentials for this image.
fn registry(image: &str) -> &str {
    match image.split_once('/') {
        Some(("docker.io" | "index.docker.io", _)) => DOCKER_HUB,
        Some((host, _)) if host.contains(['.', ':']) || host == "localhost" => host,
        _ => DOCKER_HUB,
    }
}

/// The outcome of looking for the user's credentials. A public image needs none, so a `problem`
/// matters only if the pull fails.
#[derive(Default)]
pub struct RegistryLogin {
    pub credentials: Option<DockerCredentials>,
    /// Why the credentials that the user may have could not be read, with the remedy.
    pub problem: Option<String>,
}

pub async fn login(image: &str) -> RegistryLogin {
    let server = registry(image).to_owned();
    let lookup = spawn_blocking(move || look_up(&server));
    match timeout(CREDENTIAL_HELPER_DEADLINE, lookup).await {
        Ok(Ok(login)) => login,
        _ => RegistryLogin {
            credentials: None,
            problem: Some(helper_problem("the credential helper", "does not respond")),
        },
    }
}

fn look_up(server: &str) -> RegistryLogin {
    let mut credentials =
        DockerCredentials { serveraddress: Some(server.into()), ..Default::default() };
    match docker_credential::get_credential(server) {
        Ok(DockerCredential::IdentityToken(token)) => credentials.identitytoken = Some(token),
        Ok(DockerCredential::UsernamePassword(user, password)) => {
            credentials.username = Some(user);
            credentials.password = Some(password);
        }
        Err(error) => return RegistryLogin { credentials: None, problem: explain(server, &error) },
    }
    RegistryLogin { credentials: Some(credentials), problem: None }
}

/// `None` if the user has simply not logged in. A helper's output may hold a secret, so it is not
/// shown.
fn explain(server: &str, error: &CredentialRetrievalError) -> Option<String> {
    use CredentialRetrievalError::*;
    let path = config_path();
    let helper = || {
        let config: Value = serde_json::from_slice(&fs::read(&path).ok()?).ok()?;
        let name = config["credHelpers"][server].as_str().or(config["credsStore"].as_str())?;
        Some(format!("the credential helper `docker-credential-{name}`"))
    };
    let symptom = match error {
        NoCredentialConfigured | ConfigNotFound => return None,
        // The library reports a missing file as one that it cannot read.
        ConfigReadError if path.try_exists().is_ok_and(|exists| !exists) => return None,
        HelperFailure { stdout, .. } if stdout.contains(NOT_LOGGED_IN) => return None,
        HelperCommunicationError => "cannot be run (the image of queuepace contains no helper)",
        HelperFailure { .. } | MalformedHelperResponse => "fails",
        ConfigReadError | CredentialDecodingError | CredentialMismatchError => {
            return Some(format!(
                "the registry's login in {} cannot be read: check the file and its owner, or run \
                 `docker login` again",
                path.display()
            ));
        }
    };
    Some(helper_problem(&helper().unwrap_or("the credential helper".into()), symptom))
}

fn helper_problem(helper: &str, symptom: &str) -> String {
    format!(
        "{helper} {symptom}, so the registry got no login: run `docker pull` on the host, or point \
         DOCKER_CONFIG at a config.json that has the login under `auths` and names no helper"
    )
}

fn config_path() -> PathBuf {
    let default = || env::home_dir().unwrap_or_default().join(".docker");
    env::var_os("DOCKER_CONFIG").map_or_else(default, PathBuf::from).join("config.json")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reference_gives_its_registry_and_one_tag() {
        for (image, server, reference) in [
            ("worker", DOCKER_HUB, "worker:latest"),
            ("acme/worker:2", DOCKER_HUB, "acme/worker:2"),
            ("docker.io/acme/worker@sha256:ab", DOCKER_HUB, "docker.io/acme/worker@sha256:ab"),
            ("localhost:5000/worker", "localhost:5000", "localhost:5000/worker:latest"),
            ("registry.example/a/b:c", "registry.example", "registry.example/a/b:c"),
        ] {
            assert_eq!((registry(image), with_tag(image).as_str()), (server, reference));
        }
    }
}
