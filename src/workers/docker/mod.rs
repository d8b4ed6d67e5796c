//! Workers as containers on one Docker engine.
//!
//! For each pool, `survey` turns the engine's listing into plain values, `plan` turns those and an
//! order into actions, and `pool` carries them out. All that must outlast queuepace is kept on the
//! containers themselves, in their labels and `names`.

pub(super) mod api;
mod check;
mod compose;
mod down;
mod events;
mod image;
mod launch;
mod memory;
mod names;
mod plan;
mod pool;
mod recipe;
mod spare;
mod stats;
mod survey;

use std::sync::Arc;

use anyhow::Result;
use tokio::sync::Semaphore;

pub use pool::DockerPool;

use api::Api;
use events::Events;

/// More at once are no faster in all, and delay the first.
const PARALLEL_STARTS: usize = 4;

/// A connection to the engine, shared by all pools.
#[derive(Clone)]
pub struct Docker {
    api: Api,
    events: Arc<Events>,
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
            starts: Arc::new(Semaphore::new(PARALLEL_STARTS)),
            meters: Arc::default(),
            api,
        })
    }
}
