//! The interface that Docker, Swarm and Kubernetes each implement.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use async_trait::async_trait;
use futures_util::future::BoxFuture;

use super::{ConsumerLookup, Discovery, LeaderFence, Reconciler};
use crate::{
    config::{PoolSettings, ServiceRef, Settings},
    model::{Consumer, Resource, ResourceUsage},
};

/// Receives each line of progress that a drain has for the user.
pub type ProgressFn = fn(String);

/// Lists the consumers of a pool's queues, if the broker can. It costs a request only if awaited.
pub type ConsumerList<'a> = BoxFuture<'a, Option<Vec<Consumer>>>;

/// A system that runs the workers of one project.
///
/// An engine connects on first use, so a project needs only the engines that its pools use. Errors
/// name the cause and the remedy.
#[async_trait]
pub trait Engine: Send + Sync {
    /// Finds the services that describe a pool in their labels, if `settings` call for this engine.
    async fn discover(&self, settings: &Settings) -> Discovery;

    /// Whether [`Engine::discover`] searches only when the settings name a place to search.
    fn discovery_is_opt_in(&self) -> bool;

    async fn reconciler(
        &self,
        pool: &PoolSettings,
        fence: Arc<dyn LeaderFence>,
        consumers: Arc<dyn ConsumerLookup>,
    ) -> Result<Box<dyn Reconciler>>;

    /// Fails if the pool's workers could not be started, and otherwise returns warnings. Changes
    /// nothing.
    async fn check(&self, pool: &PoolSettings) -> Result<Vec<String>>;

    /// Makes a pool's workers outlast the next deploy of its service. Returns whether they needed
    /// that, which they do not on an engine that has rolling updates of its own.
    async fn prepare_deploy(&self, _pool: &PoolSettings, _progress: ProgressFn) -> Result<bool> {
        Ok(false)
    }

    /// Explains why this engine can never measure `resource`. Returns `None` if it can.
    fn unsupported_resource(&self, _pool: &PoolSettings, _resource: Resource) -> Option<String> {
        None
    }

    /// Fails if a resource that the engine supports cannot be measured for this pool.
    async fn check_usage(&self, _pool: &PoolSettings, _resource: Resource) -> Result<()> {
        Ok(())
    }

    /// Returns the resource usage of each running worker of the pool.
    async fn usage(&self, pool: &PoolSettings) -> Result<Vec<ResourceUsage>>;

    /// Stops managing a pool that was removed from the settings, and undoes its scaling. Returns
    /// how many workers were drained.
    async fn release(
        &self,
        pool: &str,
        service: Option<&ServiceRef>,
        drain_timeout: Duration,
    ) -> Result<u32>;

    /// Returns the total weight of the workers that a removed pool still has.
    async fn remaining(&self, pool: &str, service: Option<&ServiceRef>) -> Result<u32>;

    /// Finds out which of a pool's workers are this setup's, where their labels leave that open.
    /// A reconciler does this itself.
    async fn adopt(&self, _pool: &PoolSettings, _consumers: ConsumerList<'_>) -> Result<()> {
        Ok(())
    }

    /// Releases everything that the project has on this engine. `pools` holds the pools of all
    /// engines.
    ///
    /// Parts of the project may fail independently, so each part has a result of its own: the
    /// number of workers that were drained.
    async fn down(
        &self,
        settings: &Settings,
        pools: &[PoolSettings],
        progress: ProgressFn,
    ) -> Vec<Result<u32>>;
}
