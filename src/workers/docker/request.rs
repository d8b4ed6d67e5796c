//! Gives each request to the engine a deadline, and turns its error into a message for the user.

use std::{io, time::Duration};

use anyhow::{Result, anyhow};
use bollard::errors::Error;
use tokio::time::timeout;

use super::api::{CONFLICT, DockerResult, FORBIDDEN, NOT_FOUND};
use crate::workers::labelled::DOCKER_TIMED_OUT;

const REQUEST_DEADLINE: Duration = Duration::from_secs(30);
/// Where to look when the CA certificate or the client certificate is at fault.
const TLS_FILES: [&str; 2] = [
    "ca.pem in DOCKER_CERT_PATH or the Docker context",
    "cert.pem in DOCKER_CERT_PATH or the Docker context",
];

pub async fn call<T>(request: impl Future<Output = DockerResult<T>>) -> Result<T> {
    with_deadline(request).await.map_err(explain)
}

/// Returns `None` if the object of the request does not exist.
pub async fn call_if_exists<T>(
    request: impl Future<Output = DockerResult<T>>,
) -> Result<Option<T>> {
    match with_deadline(request).await {
        Err(Error::DockerResponseServerError { status_code: NOT_FOUND, .. }) => Ok(None),
        result => result.map(Some).map_err(explain),
    }
}

/// Returns `None` if a proxy before the socket does not allow the request.
pub async fn call_if_allowed<T>(
    request: impl Future<Output = DockerResult<T>>,
) -> Result<Option<T>> {
    match with_deadline(request).await {
        Err(Error::DockerResponseServerError { status_code, .. })
            if FORBIDDEN.contains(&status_code) =>
        {
            Ok(None)
        }
        result => result.map(Some).map_err(explain),
    }
}

/// Also succeeds if the container has changed its state, or was removed, since it was observed.
pub async fn call_unless_changed(request: impl Future<Output = DockerResult<()>>) -> Result<()> {
    match with_deadline(request).await {
        Err(Error::DockerResponseServerError { status_code: NOT_FOUND | CONFLICT, .. }) => Ok(()),
        result => result.map_err(explain),
    }
}

/// bollard's own timeout does not cover the body of a response.
async fn with_deadline<T>(request: impl Future<Output = DockerResult<T>>) -> DockerResult<T> {
    timeout(REQUEST_DEADLINE, Box::pin(request)).await.unwrap_or(Err(Error::RequestTimeoutError))
}

pub fn explain(error: Error) -> anyhow::Error {
    match error {
        Error::DockerResponseServerError { message, .. }
        | Error::DockerStreamError { error: message } => anyhow!("Docker says: {}", message.trim()),
        Error::SocketNotFoundError(path) => anyhow!(
            "there is no Docker socket at {path}: start Docker, set DOCKER_HOST, \
             or mount the socket if queuepace runs in a container"
        ),
        Error::DockerContextNotFoundError { name } => {
            anyhow!("there is no Docker context `{name}`: choose one from `docker context ls`")
        }
        Error::UnsupportedURISchemeError { .. } => anyhow!(
            "the Docker engine's address must begin with unix://, tcp:// or https://: \
             set DOCKER_HOST; for ssh://, forward the socket with `ssh -L`"
        ),
        Error::RequestTimeoutError => {
            anyhow!(DOCKER_TIMED_OUT)
        }
        error => {
            let error = anyhow::Error::from(error);
            if let Some(fault) = crate::net::explain_tls_error(error.as_ref(), TLS_FILES) {
                return anyhow!("cannot talk to the Docker engine, as {fault}");
            }
            let cause = error.root_cause();
            match cause.downcast_ref().map(io::Error::kind) {
                Some(io::ErrorKind::PermissionDenied) => anyhow!(
                    "permission to use the Docker socket is denied: \
                     run queuepace in the socket's group, usually `docker`"
                ),
                _ => anyhow!(
                    "cannot talk to the Docker engine ({cause}): \
                     check that it runs, and DOCKER_HOST or `docker context show`"
                ),
            }
        }
    }
}
