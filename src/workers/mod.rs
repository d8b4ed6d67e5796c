//! The engines that run workers, behind small traits.

mod docker;
mod engines;

pub use docker::{Docker, DockerPool};
pub use engines::Engines;

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::Result;
use async_trait::async_trait;

use crate::{
    config::Pool,
    model::{Consumer, Listing, Order, Usage},
};

/// All that runs one project's workers. Errors name the cause and the remedy.
#[async_trait]
pub trait Engine: Send + Sync {
    async fn workers(&self, pool: &Pool, mandate: Arc<dyn Mandate>) -> Result<Box<dyn Workers>>;

    /// The services that describe a pool in their labels, each with those labels.
    async fn labelled(&self) -> Result<Vec<(String, HashMap<String, String>)>>;

    /// What each warm worker of a pool uses of its host.
    async fn usage(&self, pool: &str) -> Result<Vec<Usage>>;

    /// Lets go of a pool whose settings are gone, and returns how many workers were drained.
    async fn release(&self, pool: &str, service: Option<&str>, drain: Duration) -> Result<u32>;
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

    /// Whether this instance may still start a worker. Asked just before each start.
    async fn may_start(&self) -> bool;

    /// The same before any other change: a stop, a kill, a removal or a mark.
    async fn may_stop(&self) -> bool;
}
