//! How to make one container.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use bollard::{
    models::{
        ContainerCreateBody, EndpointSettings, HostConfig, NetworkConnectRequest, NetworkingConfig,
    },
    query_parameters::CreateContainerOptions,
};

use super::{
    api::{Api, call},
    names::{self, COMPOSE_NUMBER, NUMBER, POOL, PROJECT, VERSION, WEIGHT},
};
use crate::config::{ImageSettings, PoolSettings};

/// It holds the worker's environment, so it has no `Debug`.
#[derive(Clone)]
pub struct Recipe {
    pub body: ContainerCreateBody,
    /// The first is the one that the body's network mode names.
    pub networks: Vec<(String, EndpointSettings)>,
}

impl Recipe {
    pub fn from_image(settings: &ImageSettings, weight: u32) -> Self {
        let size = settings.sizes.iter().find(|size| size.weight == weight);
        let env: BTreeMap<_, _> =
            settings.env.iter().chain(size.into_iter().flat_map(|size| &size.env)).collect();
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
                nano_cpus: cpus.map(|cpus| (cpus * 1e9) as i64),
                memory: memory.map(|bytes| bytes as i64),
                ..Default::default()
            }),
            ..Default::default()
        };
        let networks = settings.networks.iter().map(|name| (name.clone(), Default::default()));
        Self { body, networks: networks.collect() }
    }

    /// Changes with the image and with any setting that a container is made from.
    pub fn version(settings: &ImageSettings, image_id: &str) -> String {
        let ImageSettings { image: _, command, env, networks, mounts, cpus, memory, sizes } =
            settings;
        let shape = format!("{:?}", (command, env, networks, mounts, cpus, memory, sizes));
        // `Debug` hides the values of the environment.
        let values = env.values().chain(sizes.iter().flat_map(|size| size.env.values()));
        names::digest([image_id, &shape].into_iter().chain(values.map(|value| value.expose())))
    }

    /// Makes the container worker `number` of a pool.
    pub fn for_worker(
        mut self,
        project: &str,
        pool: &PoolSettings,
        number: u32,
        version: &str,
    ) -> Self {
        let labels = self.body.labels.get_or_insert_default();
        labels.insert(PROJECT.into(), project.into());
        labels.insert(POOL.into(), pool.name.clone());
        labels.insert(NUMBER.into(), number.to_string());
        labels.insert(VERSION.into(), version.into());
        labels.entry(COMPOSE_NUMBER.into()).and_modify(|label| *label = number.to_string());
        // So that a stop by Compose or by hand waits for the job too.
        self.body.stop_timeout = Some(pool.drain_timeout.as_secs_f64().ceil() as i64);
        self
    }

    /// Returns the new container's id.
    pub async fn create(mut self, api: &Api, name: &str) -> Result<String> {
        // Engines before API 1.44 take only one network at creation.
        let mut networks = self.networks.into_iter();
        let first = networks.next().filter(|(_, endpoint)| *endpoint != Default::default());
        let endpoints_config = first.map(|first| HashMap::from([first]));
        self.body.networking_config = Some(NetworkingConfig { endpoints_config });
        let options = CreateContainerOptions { name: Some(name.into()), ..Default::default() };
        let id =
            api.change(call(api.client().create_container(Some(options), self.body))).await?.id;
        for (network, endpoint) in networks {
            let request =
                NetworkConnectRequest { container: id.clone(), endpoint_config: Some(endpoint) };
            call(api.client().connect_network(&network, request)).await?;
        }
        Ok(id)
    }
}
