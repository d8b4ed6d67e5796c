//! The Docker Engine API of a real engine, through bollard.

use std::{collections::HashMap, pin::pin, sync::Mutex};

use anyhow::Result;
use async_trait::async_trait;
use backon::{ConstantBuilder, Retryable};
use bollard::{
    auth::DockerCredentials,
    container::PathStatResponse,
    errors::Error,
    exec::StartExecOptions,
    models::{
        ChangeType, ContainerCreateBody, ContainerInspectResponse, ContainerStatsResponse,
        ContainerSummary, EndpointSettings, EventMessage, ExecConfig, ImageInspect,
        NetworkConnectRequest, SystemInfo,
    },
    query_parameters::{
        ContainerArchiveInfoOptions, CreateContainerOptions, CreateImageOptions,
        DownloadFromContainerOptions, EventsOptions, InspectImageOptions, KillContainerOptions,
        ListContainersOptions, RemoveContainerOptions, RenameContainerOptions, StatsOptions,
        StopContainerOptions, TopOptions, UploadToContainerOptions,
    },
};
use chrono::TimeDelta;
use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};

use super::{
    address,
    api::{ContainerProcess, DockerApi, DockerResult, EngineTime},
    registry::{self, RegistryLogin},
    request::call,
};

const EVENT_TYPES: [&str; 2] = ["container", "image"];
const CONTAINER_ACTIONS: [&str; 10] =
    ["create", "start", "kill", "stop", "die", "destroy", "rename", "pause", "unpause", "prune"];
const IMAGE_ACTIONS: [&str; 6] = ["pull", "load", "import", "tag", "untag", "delete"];
/// A Unix time that is before every event that the engine remembers.
const BEFORE_ALL_EVENTS: &str = "1";
/// With this stop timeout, the engine never sends SIGKILL.
const NO_STOP_TIMEOUT: i32 = -1;
const DELETED: ChangeType = ChangeType::_2;

pub struct HttpApi {
    client: Mutex<bollard::Docker>,
}

impl HttpApi {
    /// Finds the engine as the Docker CLI does: by `DOCKER_HOST`, or else by the current context.
    pub async fn connect() -> Result<Self> {
        let client = address::client()?;
        Ok(Self::new(call(client.negotiate_version()).await?))
    }

    pub(super) fn new(client: bollard::Docker) -> Self {
        Self { client: Mutex::new(client) }
    }

    pub fn client(&self) -> bollard::Docker {
        self.client.lock().unwrap().clone()
    }

    /// Negotiates the API version again, as an upgraded engine may reject the previous one.
    pub async fn renegotiate(&self) {
        if let Ok(new) = Self::connect().await {
            *self.client.lock().unwrap() = new.client();
        }
    }
}

#[async_trait]
impl DockerApi for HttpApi {
    async fn reconnect(&self) {
        self.renegotiate().await;
    }

    async fn info(&self) -> DockerResult<SystemInfo> {
        self.client().info().await
    }

    fn events(
        &self,
        after: Option<EngineTime>,
        until: Option<EngineTime>,
    ) -> BoxStream<'static, DockerResult<EventMessage>> {
        let actions = CONTAINER_ACTIONS.into_iter().chain(IMAGE_ACTIONS);
        let filters = HashMap::from([
            ("type".into(), EVENT_TYPES.map(String::from).into()),
            ("event".into(), actions.map(String::from).collect()),
        ]);
        // The engine's `since` is inclusive.
        let since = match after {
            Some(after) => unix_time(after + TimeDelta::nanoseconds(1)),
            None => BEFORE_ALL_EVENTS.into(),
        };
        let until = until.map(unix_time);
        let options = EventsOptions { since: Some(since), until, filters: Some(filters) };
        self.client().events(Some(options)).boxed()
    }

    async fn list_containers(&self) -> DockerResult<Vec<ContainerSummary>> {
        // There is no filter, because a filter cannot ask for one label or another.
        let options = ListContainersOptions { all: true, ..Default::default() };
        self.client().list_containers(Some(options)).await
    }

    async fn inspect_container(&self, id: &str) -> DockerResult<ContainerInspectResponse> {
        self.client().inspect_container(id, None).await
    }

    async fn create_container(
        &self,
        name: &str,
        body: ContainerCreateBody,
    ) -> DockerResult<String> {
        let options = CreateContainerOptions { name: Some(name.into()), ..Default::default() };
        Ok(self.client().create_container(Some(options), body).await?.id)
    }

    async fn start_container(&self, id: &str) -> DockerResult<()> {
        self.client().start_container(id, None).await.map(drop)
    }

    async fn rename_container(&self, id: &str, name: &str) -> DockerResult<()> {
        self.client().rename_container(id, RenameContainerOptions { name: name.into() }).await
    }

    async fn stop_container(&self, id: &str) -> DockerResult<()> {
        let options = StopContainerOptions { t: Some(NO_STOP_TIMEOUT), signal: None };
        self.client().stop_container(id, Some(options)).await.map(drop)
    }

    async fn signal_container(&self, id: &str, signal: u8) -> DockerResult<()> {
        let options = KillContainerOptions { signal: signal.to_string() };
        self.client().kill_container(id, Some(options)).await
    }

    async fn exec(&self, id: &str, command: Vec<String>) -> DockerResult<()> {
        let config = ExecConfig { cmd: Some(command), ..Default::default() };
        // Creating it has no effect, so that is safe to repeat.
        let create = || async { self.client().create_exec(id, config.clone()).await };
        let is_transient = |error: &Error| {
            !matches!(error, Error::DockerResponseServerError { status_code: 400..500, .. })
        };
        let exec = create
            .retry(ConstantBuilder::default())
            .sleep(tokio::time::sleep)
            .when(is_transient)
            .await?;
        let options = StartExecOptions { detach: true, ..Default::default() };
        self.client().start_exec(&exec.id, Some(options)).await.map(drop)
    }

    async fn remove_container(&self, id: &str) -> DockerResult<()> {
        let options = RemoveContainerOptions { v: true, ..Default::default() };
        self.client().remove_container(id, Some(options)).await
    }

    async fn container_processes(&self, id: &str) -> DockerResult<Vec<ContainerProcess>> {
        let options = TopOptions { ps_args: "-e -o pid,ppid,caught,blocked,args".into() };
        let rows = self.client().top_processes(id, Some(options)).await?.processes;
        Ok(rows.iter().flatten().filter_map(|row| parse_process(row)).collect())
    }

    async fn container_stats(&self, id: &str) -> DockerResult<Option<ContainerStatsResponse>> {
        let options = StatsOptions { stream: false, one_shot: true };
        pin!(self.client().stats(id, Some(options))).try_next().await
    }

    async fn changed_paths(&self, id: &str) -> DockerResult<Vec<String>> {
        let changes = self.client().container_changes(id).await?.into_iter().flatten();
        Ok(changes.filter(|change| change.kind != DELETED).map(|change| change.path).collect())
    }

    async fn stat_path(&self, id: &str, path: &str) -> DockerResult<PathStatResponse> {
        let options = ContainerArchiveInfoOptions { path: path.into() };
        self.client().get_container_archive_info(id, Some(options)).await
    }

    async fn download_archive(&self, id: &str, path: &str) -> DockerResult<Vec<u8>> {
        let options = DownloadFromContainerOptions { path: path.into() };
        self.client()
            .download_from_container(id, Some(options))
            .map_ok(Vec::from)
            .try_concat()
            .await
    }

    async fn upload_archive(&self, id: &str, tar: Vec<u8>) -> DockerResult<()> {
        let options = UploadToContainerOptions { path: "/".into(), ..Default::default() };
        self.client().upload_to_container(id, Some(options), bollard::body_full(tar.into())).await
    }

    async fn inspect_network(&self, network: &str) -> DockerResult<()> {
        self.client().inspect_network(network, None).await.map(drop)
    }

    async fn connect_network(
        &self,
        network: &str,
        container_id: &str,
        endpoint: EndpointSettings,
    ) -> DockerResult<()> {
        let container = container_id.into();
        let request = NetworkConnectRequest { container, endpoint_config: Some(endpoint) };
        self.client().connect_network(network, request).await
    }

    async fn inspect_image(&self, image: &str) -> DockerResult<ImageInspect> {
        self.client().inspect_image(image, None::<InspectImageOptions>).await
    }

    async fn inspect_image_with_manifests(&self, image: &str) -> DockerResult<ImageInspect> {
        let options = InspectImageOptions { manifests: true, platform: None };
        self.client().inspect_image(image, Some(options)).await
    }

    async fn registry_login(&self, image: &str) -> RegistryLogin {
        registry::login(image).await
    }

    async fn inspect_registry_image(
        &self,
        image: &str,
        credentials: Option<DockerCredentials>,
    ) -> DockerResult<()> {
        let reference = registry::with_tag(image);
        self.client().inspect_registry_image(&reference, credentials).await.map(drop)
    }

    fn pull_image(
        &self,
        image: &str,
        credentials: Option<DockerCredentials>,
    ) -> BoxStream<'static, DockerResult<()>> {
        let from_image = Some(registry::with_tag(image));
        let options = CreateImageOptions { from_image, ..Default::default() };
        self.client().create_image(Some(options), None, credentials).map_ok(drop).boxed()
    }
}

fn unix_time(time: EngineTime) -> String {
    time.format("%s%.9f").to_string()
}

/// Parses a row of the `ps` command in [`HttpApi::container_processes`].
fn parse_process(row: &[String]) -> Option<ContainerProcess> {
    let [pid, parent_pid, caught, blocked, command_line] = row else { return None };
    Some(ContainerProcess {
        pid: pid.parse().ok()?,
        parent_pid: parent_pid.parse().ok()?,
        program: command_line.split(' ').next()?.into(),
        caught_signals: u64::from_str_radix(caught, 16).ok()?,
        blocked_signals: u64::from_str_radix(blocked, 16).ok()?,
    })
}
