//! The part of the Docker Engine API that queuepace uses.

use async_trait::async_trait;
use bollard::{
    auth::DockerCredentials,
    container::PathStatResponse,
    models::{
        ContainerCreateBody, ContainerInspectResponse, ContainerStatsResponse, ContainerSummary,
        EndpointSettings, EventMessage, ImageInspect, SystemInfo,
    },
};
use chrono::{DateTime, Utc};
use futures_util::stream::BoxStream;

use super::registry::RegistryLogin;

pub type DockerResult<T> = Result<T, bollard::errors::Error>;

/// A time on the engine's clock, which may differ from this machine's.
pub type EngineTime = DateTime<Utc>;

/// The statuses with which a proxy before the socket rejects a call that it does not allow.
pub const FORBIDDEN: [u16; 5] = [401, 403, NOT_FOUND, 405, 501];
/// The status of a request for an object that does not exist.
pub const NOT_FOUND: u16 = 404;
/// The status of a request that the container's state or a name in use does not allow.
pub const CONFLICT: u16 = 409;

/// A process in a container.
pub struct ContainerProcess {
    /// The process id on the host.
    pub pid: i64,
    pub parent_pid: i64,
    /// The first word of its command line.
    pub program: String,
    /// Bit `n - 1` is set if the process has a handler for signal `n`.
    pub caught_signals: u64,
    pub blocked_signals: u64,
}

/// Each method is one request, without a deadline. The engine carries out a request that it has
/// received even if the caller stops waiting.
#[async_trait]
pub trait DockerApi: Send + Sync {
    /// Negotiates the API version again, as an upgraded engine may reject the previous one.
    async fn reconnect(&self);

    async fn info(&self) -> DockerResult<SystemInfo>;

    /// The events of containers and images. The engine first replays those that it remembers and
    /// that are later than `after`. Without `until`, the stream then follows new events.
    fn events(
        &self,
        after: Option<EngineTime>,
        until: Option<EngineTime>,
    ) -> BoxStream<'static, DockerResult<EventMessage>>;

    /// Every container, including stopped ones, newest first.
    async fn list_containers(&self) -> DockerResult<Vec<ContainerSummary>>;

    /// Waits if the container is being started.
    async fn inspect_container(&self, id: &str) -> DockerResult<ContainerInspectResponse>;

    /// Returns the new container's id.
    async fn create_container(&self, name: &str, body: ContainerCreateBody)
    -> DockerResult<String>;

    async fn start_container(&self, id: &str) -> DockerResult<()>;

    async fn rename_container(&self, id: &str, name: &str) -> DockerResult<()>;

    /// Sends the container's stop signal, and returns when it has exited. The engine is given no
    /// timeout, because its SIGKILL could not be cancelled for a worker that keeps taking jobs.
    async fn stop_container(&self, id: &str) -> DockerResult<()>;

    /// Sends a signal to PID 1. After that, the restart policy does not restart the container.
    async fn signal_container(&self, id: &str, signal: u8) -> DockerResult<()>;

    /// Starts a command in a running container, and does not wait for it. This takes two requests.
    async fn exec(&self, id: &str, command: Vec<String>) -> DockerResult<()>;

    /// Removes a container that is not running, with its anonymous volumes.
    async fn remove_container(&self, id: &str) -> DockerResult<()>;

    async fn container_processes(&self, id: &str) -> DockerResult<Vec<ContainerProcess>>;

    /// One sample of the container's counters. It can take a second.
    async fn container_stats(&self, id: &str) -> DockerResult<Option<ContainerStatsResponse>>;

    /// The paths that a container has added to its image or changed in it, folders included.
    async fn changed_paths(&self, id: &str) -> DockerResult<Vec<String>>;

    async fn stat_path(&self, id: &str, path: &str) -> DockerResult<PathStatResponse>;

    /// A tar archive of one of a container's files.
    async fn download_archive(&self, id: &str, path: &str) -> DockerResult<Vec<u8>>;

    /// Extracts a tar archive at the root of a container.
    async fn upload_archive(&self, id: &str, tar: Vec<u8>) -> DockerResult<()>;

    /// Succeeds if the network exists.
    async fn inspect_network(&self, network: &str) -> DockerResult<()>;

    async fn connect_network(
        &self,
        network: &str,
        container_id: &str,
        endpoint: EndpointSettings,
    ) -> DockerResult<()>;

    async fn inspect_image(&self, image: &str) -> DockerResult<ImageInspect>;

    /// The same, with the manifests that the containerd image store has for the image.
    async fn inspect_image_with_manifests(&self, image: &str) -> DockerResult<ImageInspect>;

    /// The user's credentials for the image's registry. They come from the user's Docker
    /// configuration, not from the engine.
    async fn registry_login(&self, image: &str) -> RegistryLogin;

    /// Succeeds if the registry would allow a pull.
    async fn inspect_registry_image(
        &self,
        image: &str,
        credentials: Option<DockerCredentials>,
    ) -> DockerResult<()>;

    /// Pulls an image. The stream has an item for each report of progress.
    fn pull_image(
        &self,
        image: &str,
        credentials: Option<DockerCredentials>,
    ) -> BoxStream<'static, DockerResult<()>>;
}
