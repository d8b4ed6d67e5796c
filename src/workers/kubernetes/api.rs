//! Calls to the API server, each with a timeout and with errors that suit a user.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use kube::{Client, Config, Error, api::PatchParams, core::Status};
use reqwest::StatusCode;
use tokio::{task::spawn_blocking, time::timeout};

pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
pub const REQUEST_TIMED_OUT: &str =
    "Kubernetes does not answer in time: check it with `kubectl get --raw /readyz`";
/// The remedy for a missing permission.
pub const GRANT_ADVICE: &str = "grant it, as the Role in examples/kubernetes/queuepace.yaml does";
/// The name of queuepace as a field manager and as the source of Events.
pub const COMPONENT_NAME: &str = "queuepace";

/// Finds the cluster as `kubectl` does. Errors omit their causes, which may quote a token.
pub async fn connect() -> Result<Client> {
    let config = Config::infer().await.ok().context(
        "there is no usable kubeconfig, and no service account of a pod: set KUBECONFIG and try \
         it with `kubectl get pods`, or let the pod mount its token",
    )?;
    // Creating the client blocks if the kubeconfig runs a program to fetch the credentials.
    let creation = spawn_blocking(|| Client::try_from(config));
    call(async { creation.await.map_err(|panic| Error::Service(panic.into()))? }).await
}

pub async fn call<T>(request: impl Future<Output = Result<T, Error>>) -> Result<T> {
    let response = timeout(REQUEST_TIMEOUT, Box::pin(request)).await;
    response.ok().context(REQUEST_TIMED_OUT)?.map_err(explain)
}

/// Like [`call`], but returns `None` if the server responds with one of the `tolerated` statuses.
pub async fn call_tolerating<T>(
    tolerated: &[StatusCode],
    request: impl Future<Output = Result<T, Error>>,
) -> Result<Option<T>> {
    call(async {
        match request.await {
            Ok(response) => Ok(Some(response)),
            Err(Error::Api(status)) if tolerated.iter().any(|code| *code == status.code) => {
                Ok(None)
            }
            Err(error) => Err(error),
        }
    })
    .await
}

/// Like [`call`], but returns `None` if the object is missing or has changed since it was read.
pub async fn call_unless_stale<T>(
    request: impl Future<Output = Result<T, Error>>,
) -> Result<Option<T>> {
    call_tolerating(&[StatusCode::NOT_FOUND, StatusCode::CONFLICT], request).await
}

pub fn patch_params() -> PatchParams {
    PatchParams { field_manager: Some(COMPONENT_NAME.into()), ..PatchParams::default() }
}

/// Rewrites an error of the client so that it names the cause and the remedy.
pub fn explain(error: Error) -> anyhow::Error {
    const NO_CREDENTIALS: &str = "the kubeconfig's credentials cannot be had: \
                                  `kubectl get pods` shows why; log in again";
    match error {
        Error::Api(status) if status.code == StatusCode::UNAUTHORIZED => anyhow!(
            "Kubernetes refuses the credentials, which may have expired: \
             renew the kubeconfig's token or certificate, and restart queuepace"
        ),
        Error::Api(status) if is_missing_permission(&status) => {
            anyhow!("Kubernetes says: {}: {GRANT_ADVICE}", status.message)
        }
        Error::Api(status) => anyhow!("Kubernetes says: {}", status.message.trim()),
        Error::Auth(_) => anyhow!(NO_CREDENTIALS),
        Error::Service(cause) if cause.is::<kube::client::AuthError>() => anyhow!(NO_CREDENTIALS),
        error => anyhow!(
            "cannot talk to Kubernetes ({}): check that it runs, and KUBECONFIG or \
             `kubectl config current-context`",
            anyhow::Error::from(error).root_cause()
        ),
    }
}

/// Status 403 has other causes too. The authorizer's message reads `User "x" cannot patch ...`.
fn is_missing_permission(status: &Status) -> bool {
    status.code == StatusCode::FORBIDDEN && status.message.contains(" cannot ")
}
