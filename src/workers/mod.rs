//! The engines that run workers, behind small traits.

mod discovery;
pub(crate) mod docker;
mod engines;
#[cfg(feature = "kubernetes")]
mod kubernetes;
#[cfg(not(feature = "kubernetes"))]
#[path = "no_kubernetes.rs"]
mod kubernetes;
// Some of it is used by Kubernetes alone.
#[cfg_attr(not(feature = "kubernetes"), allow(dead_code, unused_imports))]
mod replicas;
mod single_flight;
mod swarm;

pub use discovery::{DiscoveredPools, discover_pools};
pub use docker::{Docker, DockerPool};
pub use engines::Engines;

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::Result;
use async_trait::async_trait;

use crate::{
    config::{PoolSettings, ServiceRef, Settings},
    model::{Consumer, DesiredState, ObservedWorkers, Resource, ResourceUsage},
};

/// The label that names a Swarm stack, on its services and their containers.
const STACK: &str = "com.docker.stack.namespace";

/// All that runs one project's workers. Errors name the cause and the remedy.
#[async_trait]
pub trait EngineSet: Send + Sync {
    async fn reconciler(
        &self,
        pool: &PoolSettings,
        fence: Arc<dyn LeaderFence>,
        consumers: Arc<dyn ConsumerLookup>,
    ) -> Result<Box<dyn Reconciler>>;

    /// The services that describe a pool in their labels, on the engines that `settings` call for.
    /// An engine that cannot be asked keeps those that it had.
    async fn labelled(&self, settings: &Settings) -> Discovery;

    /// Why the pool's engine can never measure `resource`, if so.
    fn unsupported_resource(&self, pool: &PoolSettings, resource: Resource) -> Option<String>;

    /// What each running worker of a pool uses of its host.
    async fn usage(&self, pool: &PoolSettings) -> Result<Vec<ResourceUsage>>;

    /// Lets go of a pool whose settings are gone, and returns how many workers were drained.
    async fn release(
        &self,
        pool: &str,
        service: Option<&ServiceRef>,
        drain: Duration,
    ) -> Result<u32>;

    /// The weight of the workers that such a pool still has.
    async fn remaining(&self, pool: &str, service: Option<&ServiceRef>) -> Result<u32>;
}

#[derive(Default)]
pub struct Discovery {
    pub found: Vec<LabelledService>,
    /// Why an engine could not be asked.
    pub failures: Vec<String>,
}

/// A service with `queuepace.*` labels, or a workload with such annotations.
#[derive(Clone)]
pub struct LabelledService {
    /// The name of its pool.
    pub name: String,
    pub service: ServiceRef,
    pub labels: HashMap<String, String>,
}

impl LabelledService {
    /// `None` without such a label.
    fn new(name: &str, service: ServiceRef, labels: HashMap<String, String>) -> Option<Self> {
        let any = labels.keys().any(|key| key.starts_with("queuepace."));
        any.then(|| Self { name: name.into(), service, labels })
    }
}

/// One pool's workers on some engine.
#[async_trait]
pub trait Reconciler: Send {
    /// The workers as they are now, with the starts that are still queued.
    async fn observe(&mut self) -> Result<ObservedWorkers>;

    /// Takes the next steps from the last listing towards `order`, without waiting for a start, a
    /// pull or a drain. It is called after every listing, unless the pool is only watched.
    async fn reconcile(&mut self, order: DesiredState) -> Result<()>;

    /// Returns when it is worth listing again: on an event, or after some seconds without one.
    /// Safe to cancel.
    async fn changed(&mut self);
}

/// Asks the broker for the consumers of a pool's queues. Each call costs a request.
#[async_trait]
pub trait ConsumerLookup: Send + Sync {
    /// The consumers and their unacked counts, for choosing a worker to stop.
    async fn consumers(&self) -> Option<Vec<Consumer>>;
}

/// Confirms with the broker that this instance may still act. Each call costs a request.
#[async_trait]
pub trait LeaderFence: Send + Sync {
    /// Whether this instance may still start a worker, or remove one that has ended. Asked just
    /// before each.
    async fn may_start(&self) -> bool;

    /// The same before any other change: a stop, a kill or a mark.
    async fn may_stop(&self) -> bool;
}
