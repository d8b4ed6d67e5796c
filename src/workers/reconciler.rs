//! The interface of one pool's reconciler, and what a reconciler needs from the broker.

use anyhow::Result;
use async_trait::async_trait;

use crate::model::{Consumer, DesiredState, ObservedWorkers, QueueActivity};

/// Brings one pool's workers to their desired state.
#[async_trait]
pub trait Reconciler: Send {
    /// Returns the current workers, including those whose start is still queued.
    async fn observe(&mut self) -> Result<ObservedWorkers>;

    /// Takes the next steps from the last observation towards `desired`, without waiting for a
    /// start, a pull or a drain. It is called after every observation, unless queuepace only
    /// watches the pool.
    async fn reconcile(&mut self, desired: DesiredState) -> Result<()>;

    /// Returns when the workers should be observed again: on an event from the engine, or after a
    /// few seconds without an event. Safe to cancel.
    async fn changed(&mut self);
}

/// What the broker shows of the consumers of a pool's queues.
#[async_trait]
pub trait ConsumerLookup: Send + Sync {
    /// The activity at the last reading, or `None` while the readings are stale.
    fn activity(&self) -> Option<QueueActivity>;

    /// Lists the consumers, if the management API responds. Each call costs a request.
    async fn consumers(&self) -> Option<Vec<Consumer>>;
}

/// Confirms with the broker that this instance may still act. Each call costs a request.
#[async_trait]
pub trait LeaderFence: Send + Sync {
    /// Whether this instance may still start a worker, or remove a worker that has exited. A
    /// reconciler asks just before each such action.
    async fn may_start_or_remove(&self) -> bool;

    /// Whether this instance may still make any other change, such as to stop, kill or rename a
    /// worker. A reconciler asks just before each such action.
    async fn may_stop_or_rename(&self) -> bool;
}
