//! The requests that a person, or a tool such as Compose, sends to the simulated engine.

use std::sync::Arc;

use async_trait::async_trait;
use bollard::models::ContainerCreateBody;
use futures_util::future::join_all;

use super::{DockerRequest, RequestHook, SimulatedApi, SimulatedHost};
use crate::workers::docker::api::DockerApi;

struct NoFaults;

#[async_trait]
impl RequestHook for NoFaults {
    async fn before_request(&self, _request: DockerRequest<'_>) {}
}

impl SimulatedApi {
    /// A connection that loses and delays no request.
    pub fn for_operator(host: &SimulatedHost) -> Self {
        Self::new(host, Arc::new(NoFaults))
    }

    /// Returns the new container's id.
    pub async fn create(&self, name: &str, body: ContainerCreateBody) -> String {
        self.create_container(name, body).await.unwrap()
    }

    pub async fn start(&self, id: &str) {
        self.start_container(id).await.unwrap();
    }

    pub async fn stop_and_remove(&self, ids: &[String]) {
        join_all(ids.iter().map(async |id| {
            self.stop_container(id).await.unwrap();
            self.remove_container(id).await.unwrap();
        }))
        .await;
    }
}
