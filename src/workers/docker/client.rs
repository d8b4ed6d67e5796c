//! Requests to the engine, with deadlines. The client also records when cached responses expire.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, anyhow};
use bollard::{
    container::PathStatResponse,
    errors::Error,
    models::{
        ContainerCreateBody, ContainerInspectResponse, ContainerStatsResponse, ContainerSummary,
        EndpointSettings, EventMessage, ImageInspect,
    },
};
use chrono::Utc;
use futures_util::{StreamExt, stream::BoxStream};
use tokio::time::{Instant, timeout};

use super::{
    api::{ContainerProcess, DockerApi, DockerResult, EngineTime},
    registry::RegistryLogin,
    request::{call, call_if_allowed, call_if_exists, call_unless_changed, explain},
    signal::SIGKILL,
};
use crate::workers::single_flight::{LastChange, SingleFlightCache};

/// How long a stop request waits for the container to exit. It is shorter than the deadline of a
/// request, so that a long drain is not reported as a timeout.
const STOP_WAIT: Duration = Duration::from_secs(15);
/// A pull may take any time, as long as it reports progress this often.
const PULL_STALL_TIMEOUT: Duration = Duration::from_mins(5);
/// How long a reading of the engine's clock is extrapolated with the local monotonic clock.
const HOST_INFO_MAX_AGE: Duration = Duration::from_mins(1);

#[derive(Clone)]
pub struct DockerClient {
    api: Arc<dyn DockerApi>,
    host: Arc<SingleFlightCache<HostInfo>>,
    /// When a request or an event last changed a container.
    pub containers_changed: LastChange,
    /// When a request or an event last changed an image.
    pub images_changed: LastChange,
}

#[derive(Clone)]
pub struct HostInfo {
    pub engine_id: Option<Arc<str>>,
    /// The total memory, in bytes.
    pub memory: Option<u64>,
    engine_time: EngineTime,
    read_at: Instant,
}

impl DockerClient {
    pub fn new(api: Arc<dyn DockerApi>) -> Self {
        Self {
            api,
            host: Arc::default(),
            containers_changed: LastChange::default(),
            images_changed: LastChange::default(),
        }
    }

    pub async fn reconnect(&self) {
        self.api.reconnect().await;
    }

    /// What the engine shows of its host. A request that fails is repeated after a minute.
    pub async fn host(&self) -> Result<HostInfo> {
        let read = async || {
            // A proxy in front of the socket may reject this request.
            let info = call(self.api.info()).await.unwrap_or_default();
            let engine_time = info.system_time.and_then(|time| time.parse().ok());
            Ok(HostInfo {
                // Docker's id is copied with a host's disk, and before version 23 all engines of
                // one host share it.
                engine_id: info.id.map(|id| {
                    let [host, folder] =
                        [info.name, info.docker_root_dir].map(Option::unwrap_or_default);
                    format!("{id} {host} {folder}").into()
                }),
                memory: info.mem_total.and_then(|bytes| bytes.try_into().ok()),
                engine_time: engine_time.unwrap_or_else(Utc::now),
                read_at: Instant::now(),
            })
        };
        self.host.get(None, HOST_INFO_MAX_AGE, read).await
    }

    pub async fn engine_time(&self) -> Result<EngineTime> {
        let host = self.host().await?;
        Ok(host.engine_time + host.read_at.elapsed())
    }

    /// See [`DockerApi::events`]. The stream has no deadline.
    pub fn events(
        &self,
        after: Option<EngineTime>,
        until: Option<EngineTime>,
    ) -> BoxStream<'static, DockerResult<EventMessage>> {
        self.api.events(after, until)
    }

    /// Every container, including stopped ones, newest first.
    pub async fn list(&self) -> Result<Vec<ContainerSummary>> {
        call(self.api.list_containers()).await
    }

    pub async fn inspect(&self, id: &str) -> Result<Option<ContainerInspectResponse>> {
        call_if_exists(self.api.inspect_container(id)).await
    }

    pub async fn stats(&self, id: &str) -> Result<Option<ContainerStatsResponse>> {
        Ok(call_if_exists(self.api.container_stats(id)).await?.flatten())
    }

    pub async fn processes(&self, id: &str) -> Result<Vec<ContainerProcess>> {
        call(self.api.container_processes(id)).await
    }

    /// Starts a command in a container, unless that has exited.
    pub async fn exec(&self, id: &str, command: Vec<String>) -> Result<()> {
        call_unless_changed(self.api.exec(id, command)).await
    }

    /// Returns the new container's id.
    pub async fn create(&self, name: &str, body: ContainerCreateBody) -> Result<String> {
        self.change_container(call(self.api.create_container(name, body))).await
    }

    pub async fn start(&self, id: &str) -> Result<()> {
        self.change_container(call(self.api.start_container(id))).await
    }

    pub async fn rename(&self, id: &str, name: &str) -> Result<()> {
        self.change_container(call_if_exists(self.api.rename_container(id, name))).await.map(drop)
    }

    /// Sends the container's stop signal, and waits a while for it to exit.
    pub async fn stop(&self, id: &str) -> Result<()> {
        match timeout(STOP_WAIT, call_if_exists(self.api.stop_container(id))).await {
            Ok(result) => result.map(drop),
            Err(_still_draining) => Ok(()),
        }
    }

    pub async fn kill(&self, id: &str) -> Result<()> {
        self.signal(id, SIGKILL).await
    }

    /// See [`DockerApi::signal_container`].
    pub async fn signal(&self, id: &str, signal: u8) -> Result<()> {
        self.change_container(call_unless_changed(self.api.signal_container(id, signal))).await
    }

    /// Removes a container that is not running, with its anonymous volumes.
    pub async fn remove(&self, id: &str) -> Result<()> {
        self.change_container(call_unless_changed(self.api.remove_container(id))).await
    }

    /// Makes a request that outdates the cached list of containers. A failed request may too.
    async fn change_container<T>(&self, request: impl Future<Output = T>) -> T {
        let result = request.await;
        self.containers_changed.record();
        result
    }

    /// See [`DockerApi::changed_paths`]. Returns `None` if the request is not allowed.
    pub async fn changed_paths(&self, id: &str) -> Result<Option<Vec<String>>> {
        call_if_allowed(self.api.changed_paths(id)).await
    }

    pub async fn stat_path(&self, id: &str, path: &str) -> Result<Option<PathStatResponse>> {
        call_if_exists(self.api.stat_path(id, path)).await
    }

    pub async fn download_archive(&self, id: &str, path: &str) -> Result<Option<Vec<u8>>> {
        call_if_exists(self.api.download_archive(id, path)).await
    }

    /// Returns whether the request was allowed.
    pub async fn upload_archive(&self, id: &str, tar: Vec<u8>) -> Result<bool> {
        Ok(call_if_allowed(self.api.upload_archive(id, tar)).await?.is_some())
    }

    pub async fn has_network(&self, network: &str) -> Result<bool> {
        Ok(call_if_exists(self.api.inspect_network(network)).await?.is_some())
    }

    pub async fn connect_network(
        &self,
        network: &str,
        container_id: &str,
        endpoint: EndpointSettings,
    ) -> Result<()> {
        call(self.api.connect_network(network, container_id, endpoint)).await
    }

    /// Returns `None` if the engine does not have the image.
    pub async fn image(&self, image: &str) -> Result<Option<ImageInspect>> {
        call_if_exists(self.api.inspect_image(image)).await
    }

    pub async fn image_with_manifests(&self, image: &str) -> Result<Option<ImageInspect>> {
        call_if_exists(self.api.inspect_image_with_manifests(image)).await
    }

    pub async fn pull(&self, image: &str) -> Result<()> {
        let RegistryLogin { credentials, problem } = self.api.registry_login(image).await;
        let mut progress = self.api.pull_image(image, credentials);
        loop {
            let error = match timeout(PULL_STALL_TIMEOUT, progress.next()).await {
                Ok(Some(Ok(()))) => continue,
                Ok(None) => return Ok(()),
                Ok(Some(Err(error))) => error,
                Err(_stalled) => Error::RequestTimeoutError,
            };
            return Err(cannot_pull(image, problem, explain(error)));
        }
    }

    /// Asks the registry whether a pull would succeed.
    pub async fn check_pull(&self, image: &str) -> Result<()> {
        let RegistryLogin { credentials, problem } = self.api.registry_login(image).await;
        let result = call(self.api.inspect_registry_image(image, credentials)).await;
        result.map_err(|error| cannot_pull(image, problem, error))
    }
}

fn cannot_pull(image: &str, login_problem: Option<String>, error: anyhow::Error) -> anyhow::Error {
    let remedy = login_problem.unwrap_or("check its name, build it, or run `docker login`".into());
    anyhow!("the image `{image}` is not on this host and cannot be pulled: {remedy}. {error}")
}
