//! Swarm's part of the Docker API, as raw JSON.
//!
//! A spec must go back exactly as it was read: Swarm restarts every task over a field that a typed
//! model has dropped or filled in.

use anyhow::{Context, Result, anyhow};
use bollard::errors::Error;
use futures_util::TryStreamExt;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use crate::workers::docker::api::{Api, call};

const ON_A_WORKER: &str = "this Docker engine is a worker of its swarm, and only a manager can scale: \
    run queuepace with the constraint node.role == manager, or point DOCKER_HOST at a manager";
const IN_NO_SWARM: &str =
    "this Docker engine is in no swarm: run `docker swarm init`, or point DOCKER_HOST at a manager";

pub async fn in_swarm(api: &Api) -> Result<bool> {
    let info = request(api, "/info".into(), None).await?;
    Ok(info["Swarm"]["LocalNodeState"]
        .as_str()
        .is_some_and(|state| !matches!(state, "" | "inactive")))
}

/// `filters` has a list of values for each key.
pub async fn list(api: &Api, what: &str, filters: Value) -> Result<Vec<Value>> {
    let filters = filters.to_string();
    let path = format!("/{what}?filters={}", utf8_percent_encode(&filters, NON_ALPHANUMERIC));
    let all: Option<_> = serde_json::from_value(request(api, path, None).await?)?;
    Ok(all.unwrap_or_default())
}

/// Returns false if the service has changed since it was read.
pub async fn update(api: &Api, service: &Value) -> Result<bool> {
    let id = service["ID"].as_str().context("Docker shows a service without an id")?;
    let path = format!("/services/{id}/update?version={}", service["Version"]["Index"]);
    match request(api, path, Some(service["Spec"].to_string())).await {
        // The status of this is 500.
        Err(error) if error.to_string().contains("update out of sequence") => Ok(false),
        outcome => outcome.map(|_| true),
    }
}

/// bollard has no raw call. So one that yields plain bytes is redirected, which keeps the
/// connection, its TLS and the API version that was agreed on.
async fn request(api: &Api, path: String, body: Option<String>) -> Result<Value> {
    let client = api.client().with_request_modifier(move |mut request| {
        let uri = request.uri().to_string().replace("/containers/-/export", &path);
        *request.uri_mut() = uri.parse().unwrap_or_default();
        if let Some(body) = &body {
            *request.method_mut() = reqwest::Method::POST;
            *request.body_mut() = bollard::body_full(body.clone().into());
        }
        request
    });
    let bytes = call(async {
        match client.export_container("-").map_ok(Vec::from).try_concat().await {
            Err(Error::DockerResponseServerError { message, .. })
                if message.contains("not a swarm manager") =>
            {
                Ok(Err(anyhow!(if message.contains("Worker nodes") {
                    ON_A_WORKER
                } else {
                    IN_NO_SWARM
                })))
            }
            // Such as the refusal of an API version, by an engine that was upgraded.
            Err(error @ Error::DockerResponseServerError { status_code: 400, .. }) => {
                api.reconnect().await;
                Err(error)
            }
            outcome => outcome.map(Ok),
        }
    });
    serde_json::from_slice(&bytes.await??).context("Docker's answer about the swarm is no JSON")
}
