//! The engines that run workers, behind small traits.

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
mod swarm;

pub use docker::{Docker, DockerPool};
pub use engines::Engines;
pub use replicas::unmeasured;

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::Result;
use async_trait::async_trait;

use crate::{
    config::{Deployed, Pool, Settings},
    model::{Consumer, Listing, Order, Usage},
};

/// The label that names a Swarm stack, on its services and their containers.
const STACK: &str = "com.docker.stack.namespace";

/// All that runs one project's workers. Errors name the cause and the remedy.
#[async_trait]
pub trait Engine: Send + Sync {
    async fn workers(&self, pool: &Pool, mandate: Arc<dyn Mandate>) -> Result<Box<dyn Workers>>;

    /// The services that describe a pool in their labels, on the engines that `settings` call for.
    /// An engine that cannot be asked keeps those that it had.
    async fn labelled(&self, settings: &Settings) -> Search;

    /// What each warm worker of a pool uses of its host.
    async fn usage(&self, pool: &Pool) -> Result<Vec<Usage>>;

    /// Lets go of a pool whose settings are gone, and returns how many workers were drained.
    async fn release(&self, pool: &str, service: Option<&Deployed>, drain: Duration)
    -> Result<u32>;

    /// The weight of the workers that such a pool still has.
    async fn remaining(&self, pool: &str, service: Option<&Deployed>) -> Result<u32>;
}

#[derive(Default)]
pub struct Search {
    pub found: Vec<Labelled>,
    /// Why an engine could not be asked.
    pub failures: Vec<String>,
}

/// A service with `queuepace.*` labels, or a workload with such annotations.
#[derive(Clone)]
pub struct Labelled {
    /// The name of its pool.
    pub name: String,
    pub service: Deployed,
    pub labels: HashMap<String, String>,
}

impl Labelled {
    /// `None` without such a label.
    fn new(name: &str, service: Deployed, labels: HashMap<String, String>) -> Option<Self> {
        let any = labels.keys().any(|key| key.starts_with("queuepace."));
        any.then(|| Self { name: name.into(), service, labels })
    }
}

/// One pool's workers on some engine.
#[async_trait]
pub trait Workers: Send {
    /// The workers as they are now, with the starts that are still queued.
    async fn list(&mut self) -> Result<Listing>;

    /// Takes the next steps from the last listing towards `order`, without waiting for a start, a
    /// pull or a drain. It is called after every listing, unless the pool is only watched.
    async fn reach(&mut self, order: Order) -> Result<()>;

    /// Returns when it is worth listing again: on an event, or after some seconds without one.
    /// Safe to cancel.
    async fn changed(&mut self);
}

/// What a pool's workers ask of the broker. Each call costs a request.
#[async_trait]
pub trait Mandate: Send + Sync {
    /// Who holds the pool's messages, for when a worker must be chosen.
    async fn consumers(&self) -> Option<Vec<Consumer>>;

    /// Whether this instance may still start a worker, or remove one that has ended. Asked just
    /// before each.
    async fn may_start(&self) -> bool;

    /// The same before any other change: a stop, a kill or a mark.
    async fn may_stop(&self) -> bool;
}
