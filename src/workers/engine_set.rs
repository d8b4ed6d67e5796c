//! What the daemon asks of a project's engines.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use async_trait::async_trait;

use super::{ConsumerLookup, Discovery, LeaderFence, Reconciler};
use crate::{
    config::{PoolSettings, ServiceRef, Settings},
    model::{Resource, ResourceUsage},
};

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
