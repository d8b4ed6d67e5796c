//! The settings from which one container is created.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use bollard::models::{ContainerCreateBody, EndpointSettings, HostConfig, NetworkingConfig};

use super::{
    client::DockerClient,
    given_files::GivenFiles,
    names::{
        COMPOSE_NUMBER, DRAIN_TIMEOUT, GIVEN_FILES, NUMBER, OWNER, POOL, PROJECT, VERSION, WEIGHT,
    },
};
use crate::{
    config::{ImageSettings, PoolSettings},
    workers::Identity,
};

pub const NANO_CPUS_PER_CORE: f64 = 1e9;

/// It does not implement `Debug`, because it holds the worker's environment.
#[derive(Clone)]
pub struct ContainerSpec {
    pub body: ContainerCreateBody,
    /// The first is the network that the body's network mode names.
    pub networks: Vec<NetworkEndpoint>,
    /// The files that Compose wrote into the container that this one is copied from.
    pub files: Option<GivenFiles>,
}

#[derive(Clone)]
pub struct NetworkEndpoint {
    pub network: String,
    pub endpoint: EndpointSettings,
}

impl ContainerSpec {
    /// The spec of a worker with this weight. The settings of its size override the pool's.
    pub fn from_image(settings: &ImageSettings, weight: u32) -> Self {
        let size = settings.sizes.iter().find(|size| size.weight == weight);
        let mut env = BTreeMap::from_iter(&settings.env);
        if let Some(size) = size {
            env.extend(&size.env);
        }
        let cpus = size.and_then(|size| size.cpus).or(settings.cpus);
        let memory = size.and_then(|size| size.memory).or(settings.memory);
        let body = ContainerCreateBody {
            image: Some(settings.image.clone()),
            cmd: Some(settings.command.clone()).filter(|command| !command.is_empty()),
            env: Some(env.iter().map(|(key, value)| format!("{key}={}", value.expose())).collect()),
            labels: Some(HashMap::from([(WEIGHT.into(), weight.to_string())])),
            host_config: Some(HostConfig {
                network_mode: settings.networks.first().cloned(),
                binds: Some(settings.mounts.clone()),
                nano_cpus: cpus.map(|cpus| (cpus * NANO_CPUS_PER_CORE) as i64),
                memory: memory.map(|bytes| bytes as i64),
                ..Default::default()
            }),
            ..Default::default()
        };
        let networks = settings.networks.iter().map(|network| NetworkEndpoint {
            network: network.clone(),
            endpoint: EndpointSettings::default(),
        });
        Self { body, networks: networks.collect(), files: None }
    }

    /// Labels the container as the worker `number` of a pool.
    pub fn for_worker(
        mut self,
        owner: &Identity,
        pool: &PoolSettings,
        number: u32,
        version: &str,
    ) -> Self {
        let labels = self.body.labels.get_or_insert_default();
        labels.insert(OWNER.into(), serde_json::json!(owner).to_string());
        labels.insert(PROJECT.into(), owner.project.clone());
        labels.insert(POOL.into(), pool.name.clone());
        labels.insert(NUMBER.into(), number.to_string());
        labels.insert(VERSION.into(), version.into());
        if let Some(compose_number) = labels.get_mut(COMPOSE_NUMBER) {
            *compose_number = number.to_string();
        }
        let drain_seconds = pool.drain_timeout.as_secs_f64().ceil() as i64;
        labels.insert(DRAIN_TIMEOUT.into(), drain_seconds.to_string());
        // With this timeout, a stop by Compose or by the operator also waits for the worker's job.
        // A service's `stop_grace_period` is the operator's own choice of it.
        self.body.stop_timeout.get_or_insert(drain_seconds);
        self
    }

    /// Creates the container, connects it to its networks, writes its files, and returns its id.
    pub async fn create(mut self, client: &DockerClient, name: &str) -> Result<String> {
        let archive = match &mut self.files {
            Some(files) => files.archive().await?,
            None => None,
        };
        let labels = self.body.labels.get_or_insert_default();
        match &archive {
            Some(archive) => {
                labels.insert(GIVEN_FILES.into(), serde_json::to_string(&archive.paths)?)
            }
            // A template that is itself a copy has passed its label on.
            None => labels.remove(GIVEN_FILES),
        };
        // Engines before API 1.44 accept only one network at creation.
        let mut networks = self.networks.into_iter();
        let first = networks.next().filter(|first| first.endpoint != EndpointSettings::default());
        let endpoints_config = first.map(|first| HashMap::from([(first.network, first.endpoint)]));
        self.body.networking_config = Some(NetworkingConfig { endpoints_config });
        let id = client.create(name, self.body).await?;
        for NetworkEndpoint { network, endpoint } in networks {
            client.connect_network(&network, &id, endpoint).await?;
        }
        if let (Some(files), Some(archive)) = (&self.files, &archive) {
            files.write(client, &id, archive).await?;
        }
        Ok(id)
    }
}
