//! What the daemon needs from a broker. Tests implement these traits with a simulated broker.

use anyhow::Result;
use async_trait::async_trait;
use tokio::sync::{mpsc, watch};

use super::{coordination::LockOutcome, watch_set::WatchSet};
use crate::model::{BrokerSnapshot, Consumer};

/// Reads the queues of one vhost.
#[async_trait]
pub trait QueueSource: Send + Sync {
    /// Polls the queues in `watch_set` and sends a snapshot after each poll, until `snapshots` is
    /// closed. When the connection fails, it sends the error and reconnects.
    async fn poll(
        &self,
        watch_set: watch::Receiver<WatchSet>,
        snapshots: mpsc::Sender<Result<BrokerSnapshot>>,
    );

    /// Lists the consumers of these queues, each with its IP address and its unacked messages.
    async fn consumers(&self, queues: &[String]) -> Result<Vec<Consumer>>;
}

/// Lets the instances of a project elect a leader and exchange messages.
#[async_trait]
pub trait Coordination: Send + Sync {
    /// Acquires or confirms the project's leader lock, on the connection that
    /// [`QueueSource::poll`] maintains.
    async fn try_lock(&self, project: &str) -> LockOutcome;

    /// Gives up the leader lock. If that fails, this instance still holds it.
    async fn release_lock(&self);

    /// Broadcasts each `outgoing` message to all instances of the project, this one included, and
    /// forwards their broadcasts to `incoming`. Delivery is not guaranteed.
    async fn gossip(
        &self,
        project: &str,
        outgoing: mpsc::Receiver<Vec<u8>>,
        incoming: mpsc::Sender<Vec<u8>>,
    );
}
