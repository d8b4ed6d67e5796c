//! The Swarm endpoints of the Docker API.
//!
//! They bypass bollard's models, because a service's spec must be posted back as raw JSON.

use anyhow::{Context, Result, anyhow, ensure};
use bollard::errors::Error;
use futures_util::TryStreamExt;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};
use serde_json::{Value, json};

use super::objects::{EditableService, SwarmNode, SwarmService, SwarmTask};
use crate::workers::{
    docker::{HttpApi, call},
    labelled::STACK_LABEL,
};

const NOT_A_MANAGER: &str = "this Docker engine is a worker of its swarm, and only a manager can \
    scale: run queuepace with the constraint node.role == manager, or point DOCKER_HOST at a manager";
const NOT_IN_A_SWARM: &str =
    "this Docker engine is in no swarm: run `docker swarm init`, or point DOCKER_HOST at a manager";

pub struct SwarmApi {
    docker: HttpApi,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SystemInfo {
    swarm: Option<SwarmInfo>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SwarmInfo {
    local_node_state: Option<String>,
}

impl SwarmApi {
    pub async fn connect() -> Result<Self> {
        Ok(Self { docker: HttpApi::connect().await? })
    }

    pub async fn is_in_swarm(&self) -> Result<bool> {
        let info: SystemInfo = self.request("/info".into(), None).await?;
        let node_state = info.swarm.and_then(|swarm| swarm.local_node_state);
        Ok(!matches!(node_state.as_deref(), None | Some("" | "inactive")))
    }

    pub async fn services_of_stack(&self, stack: &str) -> Result<Vec<SwarmService>> {
        self.list("services", json!({ "label": [format!("{STACK_LABEL}={stack}")] })).await
    }

    /// The filter matches by prefix, so the result may include other services.
    pub async fn services_by_name(&self, names: &[&str]) -> Result<Vec<SwarmService>> {
        self.list("services", json!({ "name": names })).await
    }

    /// Reads the service from a listing, which fills in no defaults. An inspection may do so.
    pub async fn editable_service(&self, name: &str) -> Result<Option<EditableService>> {
        let matches: Vec<EditableService> =
            self.list("services", json!({ "name": [name] })).await?;
        Ok(matches.into_iter().find(|editable| editable.service.spec.name == name))
    }

    /// `services` must not be empty, because an empty filter matches every task.
    pub async fn tasks_of(&self, services: &[SwarmService]) -> Result<Vec<SwarmTask>> {
        let ids = Vec::from_iter(services.iter().map(|service| &service.id));
        self.list("tasks", json!({ "service": ids })).await
    }

    pub async fn nodes(&self) -> Result<Vec<SwarmNode>> {
        self.list("nodes", json!({})).await
    }

    /// Posts the edited spec. Returns false if the service has changed since it was read.
    pub async fn update(&self, edited: &EditableService) -> Result<bool> {
        let SwarmService { id, version, .. } = &edited.service;
        ensure!(!id.is_empty(), "Docker shows a service without an id");
        let path = format!("/services/{id}/update?version={}", version.index);
        match self.request::<IgnoredAny>(path, Some(edited.raw_spec.to_string())).await {
            Ok(_) => Ok(true),
            // Swarm reports a version conflict with status 500, so only the text identifies it.
            Err(error) if error.to_string().contains("update out of sequence") => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// `filters` maps each key to a list of values.
    async fn list<T: DeserializeOwned>(&self, collection: &str, filters: Value) -> Result<Vec<T>> {
        let filters = filters.to_string();
        let filters = utf8_percent_encode(&filters, NON_ALPHANUMERIC);
        let items: Option<Vec<T>> =
            self.request(format!("/{collection}?filters={filters}"), None).await?;
        Ok(items.unwrap_or_default())
    }

    /// Sends a GET request, or a POST request if there is a body.
    async fn request<T: DeserializeOwned>(&self, path: String, body: Option<String>) -> Result<T> {
        let bytes = self.request_bytes(path, body).await?;
        serde_json::from_slice(&bytes).context("Docker's answer about the swarm is no JSON")
    }

    /// bollard has no raw requests. So this function redirects a container export, which returns
    /// plain bytes. That reuses bollard's connection, TLS settings and negotiated API version.
    async fn request_bytes(&self, path: String, body: Option<String>) -> Result<Vec<u8>> {
        let client = self.docker.client().with_request_modifier(move |mut request| {
            let uri = request.uri().to_string().replace("/containers/-/export", &path);
            *request.uri_mut() = uri.parse().unwrap_or_default();
            if let Some(body) = &body {
                *request.method_mut() = reqwest::Method::POST;
                *request.body_mut() = bollard::body_full(body.clone().into());
            }
            request
        });
        // The inner result carries the errors that are explained here instead of by `call`.
        let response = call(async {
            match client.export_container("-").map_ok(Vec::from).try_concat().await {
                Ok(bytes) => Ok(Ok(bytes)),
                Err(Error::DockerResponseServerError { message, .. })
                    if message.contains("not a swarm manager") =>
                {
                    let is_worker_node = message.contains("Worker nodes");
                    Ok(Err(anyhow!(if is_worker_node { NOT_A_MANAGER } else { NOT_IN_A_SWARM })))
                }
                // An engine that was upgraded may reject the negotiated API version in this way.
                Err(error @ Error::DockerResponseServerError { status_code: 400, .. }) => {
                    self.docker.renegotiate().await;
                    Err(error)
                }
                Err(error) => Err(error),
            }
        });
        response.await?
    }
}
