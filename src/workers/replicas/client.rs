//! The interface for reading and writing the replica count of one service.

use anyhow::Result;
use async_trait::async_trait;

use super::{ObservedReplicas, ScaleUpdate};
use crate::workers::LeaderFence;

/// Scales one Swarm service or Kubernetes workload.
#[async_trait]
pub trait ScaleClient: Send {
    /// Fails with [`NotScalable`] if the service is missing or has no replica count.
    async fn observe(&mut self) -> Result<ObservedReplicas>;

    /// Writes `update`, unless the replica count has changed since `observed` was read. A skipped
    /// update is not an error, because the next observation shows the change.
    async fn apply(
        &mut self,
        observed: &ObservedReplicas,
        update: &ScaleUpdate,
        fence: FenceCheck<'_>,
    ) -> Result<()>;

    /// Returns when the service should be observed again. Safe to cancel.
    async fn changed(&mut self);
}

/// The service is missing, or has no replica count. The text includes the remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct NotScalable(pub String);

/// The check of leadership that a client makes just before each write.
#[derive(Clone, Copy)]
pub enum FenceCheck<'a> {
    MayStart(&'a dyn LeaderFence),
    MayStop(&'a dyn LeaderFence),
    /// For the release of a service, which is not fenced.
    Skip,
}

impl FenceCheck<'_> {
    pub async fn passes(self) -> bool {
        match self {
            Self::MayStart(fence) => fence.may_start_or_remove().await,
            Self::MayStop(fence) => fence.may_stop_or_rename().await,
            Self::Skip => true,
        }
    }
}
