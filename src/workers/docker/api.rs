//! The calls to the engine, each with a deadline, and with errors fit to show.

use std::{collections::HashMap, io, time::Duration};

use anyhow::{Result, anyhow};
use bollard::{
    errors::Error,
    models::{ContainerInspectResponse, ContainerSummary},
    query_parameters::{
        ListContainersOptions, RemoveContainerOptions, RenameContainerOptions, StopContainerOptions,
    },
};
use tokio::time::timeout;

const DEADLINE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Api {
    pub client: bollard::Docker,
}

impl Api {
    pub async fn connect() -> Result<Self> {
        let client = bollard::Docker::connect_with_defaults().map_err(explain)?;
        Ok(Self { client: call(client.negotiate_version()).await? })
    }

    pub async fn host_memory(&self) -> Option<u64> {
        call(self.client.info()).await.ok()?.mem_total?.try_into().ok()
    }

    /// The containers with all of these `key=value` labels, stopped ones too, oldest first.
    pub async fn list(&self, labels: &[String]) -> Result<Vec<ContainerSummary>> {
        let filters = Some(HashMap::from([("label".into(), labels.to_vec())]));
        let options = ListContainersOptions { all: true, filters, ..Default::default() };
        let mut containers = call(self.client.list_containers(Some(options))).await?;
        containers.reverse();
        Ok(containers)
    }

    pub async fn inspect(&self, id: &str) -> Result<Option<ContainerInspectResponse>> {
        find(self.client.inspect_container(id, None)).await
    }

    pub async fn has_network(&self, name: &str) -> Result<bool> {
        Ok(find(self.client.inspect_network(name, None)).await?.is_some())
    }

    pub async fn start(&self, id: &str) -> Result<()> {
        call(self.client.start_container(id, None)).await.map(drop)
    }

    pub async fn rename(&self, id: &str, name: &str) -> Result<()> {
        let options = RenameContainerOptions { name: name.into() };
        find(self.client.rename_container(id, options)).await.map(drop)
    }

    /// Sends the container's stop signal, and waits a while for its end. The engine is given no
    /// time limit: its SIGKILL could not be called off for a worker that turns out to work on.
    pub async fn signal(&self, id: &str) -> Result<()> {
        let options = StopContainerOptions { t: Some(-1), signal: None };
        let stop = find(self.client.stop_container(id, Some(options)));
        timeout(DEADLINE / 2, stop).await.unwrap_or(Ok(None)).map(drop)
    }

    pub async fn kill(&self, id: &str) -> Result<()> {
        unless_overtaken(self.client.kill_container(id, None)).await
    }

    /// Removes a container that has ended, with its anonymous volumes.
    pub async fn remove(&self, id: &str) -> Result<()> {
        let options = RemoveContainerOptions { v: true, ..Default::default() };
        unless_overtaken(self.client.remove_container(id, Some(options))).await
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
