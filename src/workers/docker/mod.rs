//! Workers as containers on one Docker engine.
//!
//! For each pool, `survey` turns its part of the one `inventory` into plain values, `plan` turns
//! those and an order into actions, and `pool` carries them out. All that must outlast queuepace is
//! kept on the containers themselves, in their labels and `names`.

mod address;
pub(super) mod api;
mod check;
mod compose;
mod down;
mod drain;
mod engine;
mod events;
mod image;
mod inventory;
mod launch;
mod memory;
mod names;
pub(crate) mod plan;
mod pool;
mod recipe;
mod spare;
mod stats;
mod survey;

use std::sync::Arc;

use anyhow::Result;
use tokio::{sync::Semaphore, time::Instant};

pub use engine::DockerEngine;
pub use pool::DockerPool;

use super::single_flight::SingleFlightCache;
use api::Api;
use events::Events;

/// More at once are no faster in all, and delay the first.
const PARALLEL_STARTS: usize = 4;

/// A connection to the engine, shared by all pools.
#[derive(Clone)]
pub struct Docker {
    api: Api,
    events: Arc<Events>,
    inventory: Arc<SingleFlightCache<Arc<inventory::Inventory>>>,
    images: Arc<image::Images>,
    /// A reading of the engine's clock, and when it was taken.
    clock: Arc<SingleFlightCache<(events::Time, Instant)>>,
    starts: Arc<Semaphore>,
    meters: Arc<stats::Meters>,
    /// The memory of the engine's host, in bytes.
    host_memory: Option<u64>,
}

impl Docker {
    /// Finds the engine as the Docker CLI does: by `DOCKER_HOST`, or else the current context.
    pub async fn connect() -> Result<Self> {
        let api = Api::connect().await?;
        Ok(Self {
            host_memory: api.host_memory().await,
            events: Events::follow(api.clone()),
            inventory: Arc::default(),
            images: Arc::default(),
            clock: Arc::default(),
            starts: Arc::new(Semaphore::new(PARALLEL_STARTS)),
            meters: Arc::default(),
            api,
        })
    }
}
