//! The calls to the engine, each with a deadline, and with errors fit to show.

use std::{
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Result, anyhow};
use bollard::{
    errors::Error,
    models::{ContainerInspectResponse, ContainerSummary},
    query_parameters::{
        ListContainersOptions, RemoveContainerOptions, RenameContainerOptions,
        StopContainerOptions, TopOptions,
    },
};
use tokio::time::timeout;

use crate::workers::single_flight::LastChange;

const DEADLINE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Api {
    client: Arc<Mutex<bollard::Docker>>,
    /// By a call of ours, or as an event has told.
    pub containers_changed: LastChange,
    pub images_changed: LastChange,
}

impl Api {
    pub async fn connect() -> Result<Self> {
        let client = super::address::client()?;
        Ok(Self::new(call(client.negotiate_version()).await?))
    }

    pub fn new(client: bollard::Docker) -> Self {
        let client = Arc::new(client.into());
        Self { client, containers_changed: <_>::default(), images_changed: <_>::default() }
    }

    pub fn client(&self) -> bollard::Docker {
        self.client.lock().unwrap().clone()
    }

    /// An engine that was upgraded may refuse the API version that was agreed with the old one.
    pub async fn reconnect(&self) {
        if let Ok(new) = Self::connect().await {
            *self.client.lock().unwrap() = new.client();
        }
    }

    pub async fn host_memory(&self) -> Option<u64> {
        call(self.client().info()).await.ok()?.mem_total?.try_into().ok()
    }

    /// Every container, stopped ones too, newest first. No filter can ask for one label or another.
    pub async fn list(&self) -> Result<Vec<ContainerSummary>> {
        let options = ListContainersOptions { all: true, ..Default::default() };
        call(self.client().list_containers(Some(options))).await
    }

    pub async fn inspect(&self, id: &str) -> Result<Option<ContainerInspectResponse>> {
        find(self.client().inspect_container(id, None)).await
    }

    pub async fn has_network(&self, name: &str) -> Result<bool> {
        Ok(find(self.client().inspect_network(name, None)).await?.is_some())
    }

    pub async fn start(&self, id: &str) -> Result<()> {
        self.change(call(self.client().start_container(id, None))).await.map(drop)
    }

    pub async fn rename(&self, id: &str, name: &str) -> Result<()> {
        let options = RenameContainerOptions { name: name.into() };
        self.change(find(self.client().rename_container(id, options))).await.map(drop)
    }

    /// Sends the container's stop signal, and waits a while for its end. The engine is given no
    /// time limit: its SIGKILL could not be called off for a worker that turns out to work on.
    pub async fn signal(&self, id: &str) -> Result<()> {
        let options = StopContainerOptions { t: Some(-1), signal: None };
        let client = self.client();
        let stop = find(client.stop_container(id, Some(options)));
        timeout(DEADLINE / 2, stop).await.unwrap_or(Ok(None)).map(drop)
    }

    /// The processes of a container that have a handler for this signal, by their ids on the host.
    pub async fn catchers(&self, id: &str, signal: u8) -> Result<Vec<i64>> {
        let options = TopOptions { ps_args: "-e -o pid,caught".into() };
        let table = call(self.client().top_processes(id, Some(options))).await?.processes;
        let catchers = table.into_iter().flatten().filter_map(|row| {
            let mask = u64::from_str_radix(row.get(1)?, 16).ok()?;
            (mask.checked_shr(u32::from(signal).checked_sub(1)?)? & 1 == 1)
                .then(|| row[0].parse().ok())?
        });
        Ok(catchers.collect())
    }

    pub async fn kill(&self, id: &str) -> Result<()> {
        self.change(unless_overtaken(self.client().kill_container(id, None))).await
    }

    /// Removes a container that has ended, with its anonymous volumes.
    pub async fn remove(&self, id: &str) -> Result<()> {
        let options = RemoveContainerOptions { v: true, ..Default::default() };
        self.change(unless_overtaken(self.client().remove_container(id, Some(options)))).await
    }

    /// Makes a call that outdates the listing, as it may even if it fails.
    pub async fn change<T>(&self, call: impl Future<Output = T>) -> T {
        let outcome = call.await;
        self.containers_changed.record();
        outcome
    }
}

pub async fn call<T>(request: impl Future<Output = Result<T, Error>>) -> Result<T> {
    in_time(request).await.map_err(explain)
}

/// `None` if the engine does not know the thing.
pub async fn find<T>(request: impl Future<Output = Result<T, Error>>) -> Result<Option<T>> {
    match in_time(request).await {
        Err(Error::DockerResponseServerError { status_code: 404, .. }) => Ok(None),
        result => result.map(Some).map_err(explain),
    }
}

/// It is no error if the container has changed its state or gone since it was listed.
async fn unless_overtaken<T>(request: impl Future<Output = Result<T, Error>>) -> Result<()> {
    match in_time(request).await {
        Err(Error::DockerResponseServerError { status_code: 404 | 409, .. }) => Ok(()),
        result => result.map(drop).map_err(explain),
    }
}

/// The client's own time-out does not cover the body of an answer.
async fn in_time<T>(request: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    timeout(DEADLINE, Box::pin(request)).await.unwrap_or(Err(Error::RequestTimeoutError))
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
            anyhow!("the Docker engine does not answer in time: check it with `docker info`")
        }
        error => {
            let error = anyhow::Error::from(error);
            if let Some(fault) = crate::net::tls_fault(error.as_ref(), super::address::TLS_FILES) {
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
