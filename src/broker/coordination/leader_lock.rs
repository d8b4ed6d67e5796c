//! The leader lock is an exclusive queue. Only one connection can declare it, and the broker
//! deletes it when that connection closes.

use std::{sync::Arc, time::Duration};

use lapin::{Channel, Connection};
use tokio::{
    sync::Mutex,
    time::{Instant, timeout},
};

use crate::broker::{
    amqp::{ACCESS_REFUSED, REQUEST_TIMEOUT, RESOURCE_LOCKED, declare_temporary_queue, reply_code},
    names::project_scoped_name,
    stats::ManagementApi,
};

/// The broker logs an error for each request that lacks permission, so retries are infrequent.
pub(super) const ACCESS_REFUSED_RETRY_DELAY: Duration = Duration::from_mins(1);

/// The result of an attempt to acquire the leader lock.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LockOutcome {
    /// This instance holds the lock.
    Acquired,
    /// Another instance holds the lock.
    HeldByOther,
    /// The RabbitMQ user lacks the permission to declare the lock queue.
    Forbidden,
    /// The last attempt to connect to the broker failed.
    Unreachable,
    /// The request failed, and it is not yet known whether the broker is unreachable.
    Unknown,
}

/// Acquires the leader lock on one connection.
pub struct LeaderLock {
    connection: Arc<Connection>,
    state: Mutex<LockClientState>,
}

#[derive(Default)]
struct LockClientState {
    /// `None` unless the last attempt succeeded. A failed declare closes the channel.
    held: Option<HeldLock>,
    access_refused_at: Option<Instant>,
}

struct HeldLock {
    channel: Channel,
    queue: String,
}

impl LeaderLock {
    pub fn new(connection: Arc<Connection>) -> Self {
        Self { connection, state: Mutex::default() }
    }

    /// Acquires the lock, or confirms that this connection still holds it.
    ///
    /// Since RabbitMQ 4.2, an exclusive queue stays locked while its node is down. The lock then
    /// falls back to the next queue in the series `lock`, `lock2`, `lock3` and so on. Every attempt
    /// starts at the first queue, so the holder of a fallback gives way to that of an earlier
    /// queue.
    pub async fn try_acquire(&self, project: &str, management: &ManagementApi) -> LockOutcome {
        let mut queue = project_scoped_name("lock", project);
        for fallback_number in 2.. {
            let outcome = self.declare_lock_queue(&queue).await;
            if outcome != LockOutcome::HeldByOther || !management.is_on_down_node(&queue).await {
                return outcome;
            }
            queue = project_scoped_name(&format!("lock{fallback_number}"), project);
        }
        LockOutcome::Unknown
    }

    /// Deletes the lock queue, if this connection holds it.
    pub async fn release(&self) {
        let mut state = self.state.lock().await;
        if let Some(HeldLock { channel, queue }) = state.held.take() {
            let delete = channel.queue_delete(queue.into(), Default::default());
            drop(timeout(REQUEST_TIMEOUT, delete).await);
        }
    }

    /// The same declare acquires and confirms the lock, so a lock queue that an operator has
    /// deleted is created again.
    async fn declare_lock_queue(&self, queue: &str) -> LockOutcome {
        let mut state = self.state.lock().await;
        if state.access_refused_at.is_some_and(|at| at.elapsed() < ACCESS_REFUSED_RETRY_DELAY) {
            return LockOutcome::Forbidden;
        }
        let open_channel = state.held.take().map(|held| held.channel);
        let declare = async {
            let channel = match open_channel {
                Some(channel) => channel,
                None => self.connection.create_channel().await?,
            };
            declare_temporary_queue(&channel, queue, &[]).await?;
            lapin::Result::Ok(channel)
        };
        match timeout(REQUEST_TIMEOUT, declare).await {
            Ok(Ok(channel)) => {
                state.held = Some(HeldLock { channel, queue: queue.into() });
                LockOutcome::Acquired
            }
            Ok(Err(error)) => match reply_code(&error) {
                Some(RESOURCE_LOCKED) => LockOutcome::HeldByOther,
                Some(ACCESS_REFUSED) => {
                    state.access_refused_at = Some(Instant::now());
                    LockOutcome::Forbidden
                }
                _ => LockOutcome::Unknown,
            },
            Err(_timed_out) => LockOutcome::Unknown,
        }
    }
}
