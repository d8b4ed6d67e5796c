//! Takes the place of an engine that is not part of this build.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, anyhow, bail};
use async_trait::async_trait;

use super::{ConsumerLookup, Discovery, Engine, LeaderFence, ProgressFn, Reconciler};
use crate::{
    config::{PoolSettings, ServiceRef, Settings},
    model::{Resource, ResourceUsage},
};

/// Fails whenever the settings ask for Kubernetes, or a pool is routed to it.
pub struct MissingEngine;

const NOT_BUILT: &str =
    "this queuepace was built without Kubernetes: build it with `--features kubernetes`";

#[async_trait]
impl Engine for MissingEngine {
    async fn discover(&self, settings: &Settings) -> Discovery {
        let mut discovery = Discovery::default();
        if settings.namespace.is_some() {
            discovery.failures.push(NOT_BUILT.into());
        }
        discovery
    }

    fn discovery_is_opt_in(&self) -> bool {
        true
    }

    async fn reconciler(
        &self,
        _: &PoolSettings,
        _: Arc<dyn LeaderFence>,
        _: Arc<dyn ConsumerLookup>,
    ) -> Result<Box<dyn Reconciler>> {
        bail!(NOT_BUILT)
    }

    async fn check(&self, _: &PoolSettings) -> Result<Vec<String>> {
        bail!(NOT_BUILT)
    }

    async fn check_usage(&self, _: &PoolSettings, _: Resource) -> Result<()> {
        bail!(NOT_BUILT)
    }

    async fn usage(&self, _: &PoolSettings) -> Result<Vec<ResourceUsage>> {
        bail!(NOT_BUILT)
    }

    async fn release(&self, _: &str, _: Option<&ServiceRef>, _: Duration) -> Result<u32> {
        bail!(NOT_BUILT)
    }

    async fn remaining(&self, _: &str, _: Option<&ServiceRef>) -> Result<u32> {
        bail!(NOT_BUILT)
    }

    async fn down(&self, _: &Settings, pools: &[PoolSettings], _: ProgressFn) -> Vec<Result<u32>> {
        let own_pools = pools.iter().filter(|pool| pool.target.is_kubernetes());
        own_pools.map(|_| Err(anyhow!(NOT_BUILT))).collect()
    }
}
