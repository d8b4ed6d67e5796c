//! Image references, and the user's credentials for their registries.

use std::time::Duration;

use bollard::auth::DockerCredentials;
use docker_credential::DockerCredential;
use tokio::{task::spawn_blocking, time::timeout};

/// A credential helper may be waiting for a person to unlock it.
const CREDENTIAL_HELPER_DEADLINE: Duration = Duration::from_secs(20);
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

/// A public image needs no credentials, so a failure to find them is not an error.
pub async fn credentials(image: &str) -> Option<DockerCredentials> {
    let server = registry(image).to_owned();
    let mut login = DockerCredentials { serveraddress: Some(server.clone()), ..Default::default() };
    let lookup = spawn_blocking(move || docker_credential::get_credential(&server));
    let Ok(Ok(Ok(credential))) = timeout(CREDENTIAL_HELPER_DEADLINE, lookup).await else {
        return None;
    };
    match credential {
        DockerCredential::IdentityToken(token) => login.identitytoken = Some(token),
        DockerCredential::UsernamePassword(user, password) => {
            login.username = Some(user);
            login.password = Some(password);
        }
    }
    Some(login)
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
