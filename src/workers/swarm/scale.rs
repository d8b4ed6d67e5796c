//! Reads and writes the replica count of one Swarm service.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, bail};
use async_trait::async_trait;
use tokio::time::{Instant, sleep_until};

use super::{
    cluster::{SwarmCluster, no_such_service},
    objects::SwarmService,
    observe::blocking_update,
};
use crate::workers::replicas::{
    FenceCheck, ObservedReplicas, ReplicaState, ScaleClient, ScaleUpdate,
};

/// The poll interval while tasks are starting or stopping.
const FAST_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// The poll interval while the service has exactly its running tasks.
const SLOW_POLL_INTERVAL: Duration = Duration::from_secs(3);
/// The time between a write and the next poll.
const POLL_DELAY_AFTER_WRITE: Duration = Duration::from_millis(250);
/// How many times an update is attempted when it conflicts with other writers.
const MAX_UPDATE_ATTEMPTS: usize = 3;

pub struct ServiceScaleClient {
    cluster: Arc<SwarmCluster>,
    /// Keeps the service in the cluster's snapshots.
    name: Arc<str>,
    /// Counted from the time of a snapshot, so that all pools wake together and share the next.
    next_poll: Instant,
}

impl ServiceScaleClient {
    pub fn new(cluster: Arc<SwarmCluster>, service: &str) -> Self {
        let name = cluster.subscribe(service);
        Self { cluster, name, next_poll: Instant::now() }
    }
}

#[async_trait]
impl ScaleClient for ServiceScaleClient {
    async fn observe(&mut self) -> Result<ObservedReplicas> {
        // This interval applies if the observation fails.
        self.next_poll = Instant::now() + SLOW_POLL_INTERVAL;
        let snapshot = self.cluster.snapshot(FAST_POLL_INTERVAL).await?;
        let observed = snapshot.services[&self.name].clone()?;
        let is_steady = observed.replicas.len() == observed.count as usize
            && observed.replicas.iter().all(|replica| replica.state == ReplicaState::Running);
        let interval = if is_steady { SLOW_POLL_INTERVAL } else { FAST_POLL_INTERVAL };
        self.next_poll = snapshot.taken_at + interval;
        Ok(observed)
    }

    async fn apply(
        &mut self,
        observed: &ObservedReplicas,
        update: &ScaleUpdate,
        fence: FenceCheck<'_>,
    ) -> Result<()> {
        let api = &self.cluster.api;
        for _ in 0..MAX_UPDATE_ATTEMPTS {
            let current = api.editable_service(&self.name).await?;
            let mut current = current.ok_or_else(|| no_such_service(&self.name))?;
            if has_changed(&current.service, observed) {
                break;
            }
            if let Some(reason) = &observed.blocked_by {
                bail!("{reason}");
            }
            current.set_replica_count(update.count);
            current.set_record(update.record);
            if !fence.passes().await {
                return Ok(());
            }
            if api.update(&current).await? {
                break;
            }
        }
        self.cluster.invalidate_snapshot();
        self.next_poll = Instant::now() + POLL_DELAY_AFTER_WRITE;
        Ok(())
    }

    async fn changed(&mut self) {
        sleep_until(self.next_poll).await;
    }
}

/// Whether the service has changed since `observed`, in a way that affects the plan.
fn has_changed(service: &SwarmService, observed: &ObservedReplicas) -> bool {
    service.spec.replica_count() != Some(observed.count)
        || service.spec.record() != observed.record
        || blocking_update(service) != observed.blocked_by
}
