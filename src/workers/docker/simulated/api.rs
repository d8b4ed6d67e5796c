//! One process's connection to the simulated engine. It adds the time that requests take.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use bollard::{
    auth::DockerCredentials,
    container::PathStatResponse,
    errors::Error,
    models::{
        ContainerCreateBody, ContainerInspectResponse, ContainerStatsResponse, ContainerSummary,
        EndpointSettings, EventMessage, ImageInspect, SystemInfo,
    },
};
use futures_util::{
    FutureExt, StreamExt, TryFutureExt,
    stream::{self, BoxStream},
};
use tokio::time::sleep;

use super::{
    container::{RunState, SimulatedContainer, format_time},
    host::{EngineHealth, HostState, RecordedEvent, SimulatedHost, server_error},
};
use crate::workers::Owner;
use crate::workers::docker::{
    api::{ContainerProcess, DockerApi, DockerResult, EngineTime, NOT_FOUND},
    connection::Docker,
    engine::DockerEngine,
    registry::RegistryLogin,
    request::call,
    signal::{SIGCONT, SIGKILL},
};

const READ_TIME: Duration = Duration::from_millis(2);
/// The time until a change takes effect. A start then takes `START_TIME` more.
const CHANGE_TIME: Duration = Duration::from_millis(9);
const START_TIME: Duration = Duration::from_millis(258);
/// A single request for statistics is fast, but each further one in a row takes this long.
const STATS_TIME: Duration = Duration::from_secs(1);
const EVENT_DELAY: Duration = Duration::from_millis(1);

/// A request, as a [`RequestHook`] sees it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DockerRequest<'a> {
    Inspect {
        id: &'a str,
    },
    /// Any other request that changes no container.
    Read,
    Create {
        name: &'a str,
    },
    Start {
        id: &'a str,
    },
    Rename {
        id: &'a str,
        name: &'a str,
    },
    Stop {
        id: &'a str,
    },
    Exec {
        id: &'a str,
    },
    Kill {
        id: &'a str,
    },
    Remove {
        id: &'a str,
    },
}

/// Stands between a process and the engine. A method that never returns loses the request or the
/// response, as the death of the process would.
#[async_trait]
pub trait RequestHook: Send + Sync {
    /// Runs before the engine receives a request.
    async fn before_request(&self, request: DockerRequest<'_>);

    /// Runs before the process receives a response or an event.
    async fn before_response(&self) {}
}

#[derive(Clone)]
pub struct SimulatedApi {
    host: SimulatedHost,
    hook: Arc<dyn RequestHook>,
}

impl SimulatedApi {
    pub fn new(host: &SimulatedHost, hook: Arc<dyn RequestHook>) -> Self {
        Self { host: host.clone(), hook }
    }

    /// The real Docker engine of queuepace, on this connection.
    pub fn into_engine(self, project: &str) -> DockerEngine {
        self.into_engine_of(Owner::named(project))
    }

    pub fn into_engine_of(self, owner: Owner) -> DockerEngine {
        let project = owner.project().to_owned();
        let connect = move || self.clone().connect(owner.clone()).boxed();
        DockerEngine::with_connect(&project, Box::new(connect))
    }

    async fn connect(self, owner: Owner) -> anyhow::Result<Docker> {
        // This stands for the negotiation of the API version, which fails without an engine.
        call(self.info()).await?;
        Ok(Docker::with_api(Arc::new(self), owner))
    }

    async fn send(&self, request: DockerRequest<'_>) -> DockerResult<()> {
        self.hook.before_request(request).await;
        ensure_reachable(&self.host.state())
    }

    /// The response shows the state from before the time that the request takes.
    async fn read<T>(&self, read: impl FnOnce(&HostState) -> DockerResult<T>) -> DockerResult<T> {
        self.read_when(DockerRequest::Read, |_| true, READ_TIME, read).await
    }

    async fn read_container<T>(
        &self,
        request: DockerRequest<'_>,
        id: &str,
        duration: Duration,
        read: impl FnOnce(&SimulatedContainer) -> T,
    ) -> DockerResult<T> {
        let is_unlocked = |host: &HostState| !host.is_in_state(id, RunState::Starting);
        self.read_when(request, is_unlocked, duration, |host| host.container(id).map(read)).await
    }

    async fn read_when<T>(
        &self,
        request: DockerRequest<'_>,
        condition: impl Fn(&HostState) -> bool,
        duration: Duration,
        read: impl FnOnce(&HostState) -> DockerResult<T>,
    ) -> DockerResult<T> {
        self.send(request).await?;
        self.host.wait_until(condition).await;
        let response = read(&self.host.state());
        sleep(duration).await;
        self.hook.before_response().await;
        response
    }

    /// Runs `handler` in a task of its own, which continues if the caller stops waiting.
    async fn change<T: Send + 'static>(
        &self,
        request: DockerRequest<'_>,
        handler: impl Future<Output = DockerResult<T>> + Send + 'static,
    ) -> DockerResult<T> {
        self.send(request).await?;
        let task = tokio::spawn(async move {
            sleep(CHANGE_TIME).await;
            handler.await
        });
        let response = task.await.unwrap();
        self.hook.before_response().await;
        response
    }

    /// A handler that applies `change` to a container once no start of it is in progress.
    fn container_handler<T, F: FnOnce(&mut HostState, &str) -> DockerResult<T>>(
        &self,
        id: &str,
        change: F,
    ) -> impl Future<Output = DockerResult<T>> + use<T, F> {
        let host = self.host.clone();
        let id = id.to_owned();
        async move {
            host.wait_until(|host| !host.is_in_state(&id, RunState::Starting)).await;
            host.update(|host| change(host, &id))
        }
    }

    /// Returns the first event after `after`, or `None` when there is no more before `until`.
    async fn next_event(
        &self,
        after: Option<EngineTime>,
        until: Option<EngineTime>,
    ) -> DockerResult<Option<RecordedEvent>> {
        let can_respond = |host: &HostState| {
            until.is_some() || host.health != EngineHealth::Up || host.next_event(after).is_some()
        };
        if !can_respond(&self.host.state()) {
            self.host.wait_until(can_respond).await;
            sleep(EVENT_DELAY).await;
        }
        self.host.wait_until(can_respond).await;
        ensure_reachable(&self.host.state())?;
        let event = self.host.state().next_event(after).cloned();
        self.hook.before_response().await;
        Ok(event.filter(|event| until.is_none_or(|until| event.at <= until)))
    }
}

fn ensure_reachable(host: &HostState) -> DockerResult<()> {
    match host.health {
        EngineHealth::Unreachable => Err(Error::SocketNotFoundError("/simulated.sock".into())),
        EngineHealth::Up | EngineHealth::Hung => Ok(()),
    }
}

fn no_file(path: &str) -> Error {
    server_error(NOT_FOUND, format!("Could not find the file {path}"))
}

fn no_registry(image: &str) -> Error {
    server_error(NOT_FOUND, format!("pull access denied for {image}"))
}

#[async_trait]
impl DockerApi for SimulatedApi {
    /// The simulated engine accepts every API version.
    async fn reconnect(&self) {}

    async fn info(&self) -> DockerResult<SystemInfo> {
        let info = |host: &HostState| SystemInfo {
            mem_total: Some(host.memory_bytes),
            system_time: Some(format_time(Some(host.now()))),
            ..Default::default()
        };
        self.read(|host| Ok(info(host))).await
    }

    fn events(
        &self,
        after: Option<EngineTime>,
        until: Option<EngineTime>,
    ) -> BoxStream<'static, DockerResult<EventMessage>> {
        let api = self.clone();
        let open = async move {
            api.send(DockerRequest::Read).await?;
            Ok(stream::try_unfold(after, move |after| {
                let api = api.clone();
                async move {
                    let event = api.next_event(after, until).await?;
                    Ok(event.map(|event| (event.message, Some(event.at))))
                }
            }))
        };
        open.try_flatten_stream().boxed()
    }

    async fn list_containers(&self) -> DockerResult<Vec<ContainerSummary>> {
        self.read(|host| Ok(host.containers.iter().rev().map(|it| it.summary()).collect())).await
    }

    async fn inspect_container(&self, id: &str) -> DockerResult<ContainerInspectResponse> {
        self.read_container(
            DockerRequest::Inspect { id },
            id,
            READ_TIME,
            SimulatedContainer::details,
        )
        .await
    }

    async fn create_container(
        &self,
        name: &str,
        body: ContainerCreateBody,
    ) -> DockerResult<String> {
        let host = self.host.clone();
        let new_name = name.to_owned();
        let handler = async move {
            host.wait_until(|_| true).await;
            host.update(|host| host.create(&new_name, body))
        };
        self.change(DockerRequest::Create { name }, handler).await
    }

    async fn start_container(&self, id: &str) -> DockerResult<()> {
        let begin_start = self.container_handler(id, HostState::begin_start);
        let host = self.host.clone();
        let container_id = id.to_owned();
        let handler = async move {
            if !begin_start.await? {
                return Ok(());
            }
            let _turn = host.start_lock.lock().await;
            sleep(START_TIME).await;
            host.wait_until(|_| true).await;
            host.update(|host| host.begin_run(&container_id))
        };
        self.change(DockerRequest::Start { id }, handler).await
    }

    async fn rename_container(&self, id: &str, name: &str) -> DockerResult<()> {
        let new_name = name.to_owned();
        let handler = self.container_handler(id, move |host, id| host.rename(id, &new_name));
        self.change(DockerRequest::Rename { id, name }, handler).await
    }

    async fn stop_container(&self, id: &str) -> DockerResult<()> {
        let handler = self.container_handler(id, HostState::send_stop_signal);
        self.change(DockerRequest::Stop { id }, handler).await?;
        self.host.wait_until(|host| !host.is_in_state(id, RunState::Running)).await;
        self.hook.before_response().await;
        Ok(())
    }

    async fn signal_container(&self, id: &str, signal: u8) -> DockerResult<()> {
        if signal == SIGKILL {
            let handler = self.container_handler(id, HostState::kill);
            return self.change(DockerRequest::Kill { id }, handler).await;
        }
        assert_eq!(signal, SIGCONT, "no other signal is simulated");
        let handler = self.container_handler(id, HostState::send_sigcont);
        self.change(DockerRequest::Stop { id }, handler).await
    }

    /// Every command is taken for the one that signals a shell's child.
    async fn exec(&self, id: &str, _command: Vec<String>) -> DockerResult<()> {
        let handler = self.container_handler(id, HostState::signal_child);
        self.change(DockerRequest::Exec { id }, handler).await
    }

    async fn remove_container(&self, id: &str) -> DockerResult<()> {
        let handler = self.container_handler(id, HostState::remove);
        self.change(DockerRequest::Remove { id }, handler).await
    }

    async fn container_processes(&self, id: &str) -> DockerResult<Vec<ContainerProcess>> {
        self.read_container(DockerRequest::Read, id, READ_TIME, SimulatedContainer::processes).await
    }

    async fn container_stats(&self, id: &str) -> DockerResult<Option<ContainerStatsResponse>> {
        self.read_container(DockerRequest::Read, id, STATS_TIME, SimulatedContainer::stats)
            .await
            .map(Some)
    }

    /// A container has no files.
    async fn changed_paths(&self, id: &str) -> DockerResult<Vec<String>> {
        self.read_container(DockerRequest::Read, id, READ_TIME, |_| Vec::new()).await
    }

    async fn stat_path(&self, _id: &str, path: &str) -> DockerResult<PathStatResponse> {
        self.read(|_| Err(no_file(path))).await
    }

    async fn download_archive(&self, _id: &str, path: &str) -> DockerResult<Vec<u8>> {
        self.read(|_| Err(no_file(path))).await
    }

    async fn upload_archive(&self, id: &str, _tar: Vec<u8>) -> DockerResult<()> {
        self.read_container(DockerRequest::Read, id, CHANGE_TIME, |_| ()).await
    }

    /// Every network exists.
    async fn inspect_network(&self, _network: &str) -> DockerResult<()> {
        self.read(|_| Ok(())).await
    }

    /// A container has one address, whichever networks it is connected to.
    async fn connect_network(
        &self,
        _network: &str,
        container_id: &str,
        _endpoint: EndpointSettings,
    ) -> DockerResult<()> {
        self.read_container(DockerRequest::Read, container_id, CHANGE_TIME, |_| ()).await
    }

    async fn inspect_image(&self, image: &str) -> DockerResult<ImageInspect> {
        let id = self.read(|host| host.image_id(image)).await?;
        Ok(ImageInspect { id: Some(id), ..Default::default() })
    }

    async fn inspect_image_with_manifests(&self, image: &str) -> DockerResult<ImageInspect> {
        self.inspect_image(image).await
    }

    async fn registry_login(&self, _image: &str) -> RegistryLogin {
        RegistryLogin::default()
    }

    async fn inspect_registry_image(
        &self,
        image: &str,
        _credentials: Option<DockerCredentials>,
    ) -> DockerResult<()> {
        self.read(|_| Err(no_registry(image))).await
    }

    fn pull_image(
        &self,
        image: &str,
        _credentials: Option<DockerCredentials>,
    ) -> BoxStream<'static, DockerResult<()>> {
        stream::iter([Err(no_registry(image))]).boxed()
    }
}
