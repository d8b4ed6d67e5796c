//! A connection to one engine, and the state that all pools on it share.

use std::{fs, sync::Arc};

use anyhow::Result;
use tokio::sync::Semaphore;

use super::{
    api::DockerApi,
    client::DockerClient,
    events::EventMonitor,
    http::HttpApi,
    image::SharedImages,
    names::{COMPOSE_PROJECT, is_full_id},
    observe::ContainerObserver,
    ownership::{FoundOwner, Ownership, find_owners, has_workers_of_0_1},
    usage::UsageSampler,
};
use crate::{config::PoolSettings, model::ResourceUsage, workers::Owner};

/// More starts at once take as long in total, and delay the first container.
const MAX_PARALLEL_STARTS: usize = 4;

/// A connection to a Docker engine. Clones share it.
#[derive(Clone)]
pub struct Docker {
    pub(super) client: DockerClient,
    pub(super) events: Arc<EventMonitor>,
    pub(super) observer: Arc<ContainerObserver>,
    pub(super) ownership: Arc<Ownership>,
    pub(super) images: Arc<SharedImages>,
    pub(super) start_slots: Arc<Semaphore>,
    pub(super) usage_sampler: Arc<UsageSampler>,
}

impl Docker {
    /// Finds the engine as the Docker CLI does: by `DOCKER_HOST`, or else by the current context.
    pub async fn connect(owner: Owner) -> Result<Self> {
        Ok(Self::with_api(Arc::new(HttpApi::connect().await?), owner))
    }

    pub(super) fn with_api(api: Arc<dyn DockerApi>, owner: Owner) -> Self {
        let ownership = Arc::new(Ownership::new(owner));
        let client = DockerClient::new(api);
        let events = Arc::new(EventMonitor::start(client.clone()));
        Self {
            observer: Arc::new(ContainerObserver::new(
                client.clone(),
                events.clone(),
                ownership.clone(),
            )),
            ownership,
            client,
            events,
            images: Arc::default(),
            start_slots: Arc::new(Semaphore::new(MAX_PARALLEL_STARTS)),
            usage_sampler: Arc::default(),
        }
    }

    /// The resource usage of each running worker of a pool. Rates cover the time since the last
    /// call. A Compose service's own containers are included once the pool has a reconciler.
    /// The call can take a second.
    pub async fn usage(&self, project: &str, pool: &str) -> Result<Vec<ResourceUsage>> {
        self.usage_sampler.sample(&self.client, &self.observer, project, pool).await
    }

    /// The setups that have containers on the engine. `pools` are those of this instance.
    pub async fn find_owners(&self, pools: &[PoolSettings]) -> Result<Vec<FoundOwner>> {
        Ok(find_owners(&*self.observer.inventory().await?, pools))
    }

    /// Whether 0.1 left workers in the project that were made from the settings of one of `pools`.
    pub async fn has_workers_of_0_1(&self, project: &str, pools: &[PoolSettings]) -> Result<bool> {
        Ok(has_workers_of_0_1(&*self.observer.inventory().await?, project, pools))
    }

    /// The Compose project or the Swarm stack of the container that queuepace runs in.
    pub async fn own_project(&self) -> Option<String> {
        let details = self.client.inspect(&own_container_id()?).await.ok()??;
        let mut labels = details.config?.labels?;
        labels.remove(crate::workers::STACK_LABEL).or(labels.remove(COMPOSE_PROJECT))
    }
}

/// The host name can be set to anything, but `/etc/hostname` is mounted from a folder that is
/// named after the container's id.
fn own_container_id() -> Option<String> {
    let mounts = fs::read_to_string("/proc/self/mountinfo").ok()?;
    let mount = mounts.lines().find(|line| line.contains(" /etc/hostname "))?;
    mount.split('/').rfind(|part| is_full_id(part)).map(String::from)
}
