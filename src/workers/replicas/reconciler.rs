//! The reconciler of a pool on Swarm or Kubernetes: it observes, plans and applies.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, bail};
use async_trait::async_trait;
use tokio::time::{Instant, timeout};

use super::{
    FenceCheck, NotScalable, ObservedReplicas, ScaleClient, consumers::ReplicaTracker,
    planner::ScalePlanner,
};
use crate::{
    config::PoolSettings,
    model::{DesiredState, ObservedWorkers, WorkerWarning},
    workers::{
        ConsumerLookup, LeaderFence, Reconciler,
        lifecycle::{ConsumerFeed, Lifecycle},
    },
};

/// The shortest time between two consumer lookups while scale-in waits for idle workers.
const CONSUMER_LOOKUP_INTERVAL: Duration = Duration::from_secs(2);
/// The time before a failed write is retried.
const WRITE_RETRY_DELAY: Duration = Duration::from_secs(2);
/// The longest time between two observations after the number of consumers has changed.
const CHANGING_RESYNC_INTERVAL: Duration = Duration::from_secs(1);
/// How long scale-in must have waited for idle workers before the pool shows a warning.
const SCALE_IN_WARNING_DELAY: Duration = Duration::from_secs(10);

pub struct ReplicaReconciler {
    client: Box<dyn ScaleClient>,
    fence: Arc<dyn LeaderFence>,
    consumers: Arc<dyn ConsumerLookup>,
    consumer_feed: ConsumerFeed,
    tracker: ReplicaTracker,
    drain_timeout: Duration,
    observed: ObservedReplicas,
    last_consumer_lookup: Option<Instant>,
    failed_write: Option<FailedWrite>,
    /// Set by `reconcile`. Each `observe` moves it to `previous_delays`, so the warnings end when
    /// queuepace only watches the pool.
    delays: ScalingDelays,
    previous_delays: ScalingDelays,
}

struct FailedWrite {
    at: Instant,
    error: String,
}

/// What kept one reconciliation from reaching the desired count.
#[derive(Clone, Copy, Default)]
struct ScalingDelays {
    /// Since when there have been surplus replicas, none of which is safe to stop.
    scale_in_waiting_since: Option<Instant>,
    /// Draining replicas fill the pool up to its `max`.
    scale_out_waits_for_drain: bool,
}

impl ReplicaReconciler {
    pub fn new(
        client: Box<dyn ScaleClient>,
        pool: &PoolSettings,
        fence: Arc<dyn LeaderFence>,
        consumers: Arc<dyn ConsumerLookup>,
    ) -> Self {
        Self {
            client,
            fence,
            consumer_feed: ConsumerFeed::new(consumers.clone()),
            consumers,
            tracker: ReplicaTracker::default(),
            drain_timeout: pool.drain_timeout,
            observed: ObservedReplicas::default(),
            last_consumer_lookup: None,
            failed_write: None,
            delays: ScalingDelays::default(),
            previous_delays: ScalingDelays::default(),
        }
    }

    fn delay_warnings(&self) -> Vec<WorkerWarning> {
        let mut warnings = Vec::new();
        if let Some(since) = self.previous_delays.scale_in_waiting_since
            && since.elapsed() >= SCALE_IN_WARNING_DELAY
        {
            warnings.push(WorkerWarning::WaitsForIdle {
                grace: self.observed.grace_period,
                key: self.observed.grace_period_setting,
                drain_timeout: self.drain_timeout,
            });
        }
        if self.previous_delays.scale_out_waits_for_drain {
            warnings.push(WorkerWarning::WaitsForDrain);
        }
        warnings
    }

    fn should_look_up_consumers(&self, planner: &ScalePlanner) -> bool {
        if planner.surplus() == 0 || planner.desired.idle {
            return false;
        }
        let lookup_is_due =
            self.last_consumer_lookup.is_none_or(|at| at.elapsed() >= CONSUMER_LOOKUP_INTERVAL);
        // With a sufficient grace period, replicas are removed at once, so this is the only chance
        // to prefer the idle ones.
        lookup_is_due || planner.grace_period_suffices()
    }

    fn delays_after(&self, planner: &ScalePlanner, planned_count: u32) -> ScalingDelays {
        let mut delays = ScalingDelays::default();
        if planner.surplus() > 0 && planned_count == self.observed.count {
            let since = self.previous_delays.scale_in_waiting_since.unwrap_or_else(Instant::now);
            delays.scale_in_waiting_since = Some(since);
        }
        let allowed_count = planner.desired.count.min(planner.desired.max);
        delays.scale_out_waits_for_drain =
            self.observed.may_scale() && planned_count < allowed_count;
        delays
    }
}

#[async_trait]
impl Reconciler for ReplicaReconciler {
    async fn observe(&mut self) -> Result<ObservedWorkers> {
        self.observed = match self.client.observe().await {
            Ok(observed) => observed,
            Err(error) => {
                // A service that cannot be scaled has no workers. Other errors leave them unknown.
                let NotScalable(reason) = error.downcast()?;
                ObservedReplicas { blocked_by: Some(reason), ..ObservedReplicas::default() }
            }
        };
        self.previous_delays = std::mem::take(&mut self.delays);
        let now = Instant::now();
        let list = self.consumer_feed.take_list();
        self.tracker.update(now, &self.observed, self.consumers.activity(), list.as_deref());
        if let Some(interval) = self.tracker.list_interval(now) {
            self.consumer_feed.request_every(interval);
        }
        let mut workers = self.observed.to_workers();
        self.tracker.annotate(&mut workers);
        workers.warnings.extend(self.delay_warnings());
        Ok(workers)
    }

    async fn reconcile(&mut self, desired: DesiredState) -> Result<()> {
        if let Some(failed_write) = &self.failed_write
            && failed_write.at.elapsed() < WRITE_RETRY_DELAY
        {
            bail!("{}", failed_write.error);
        }
        let observed = &self.observed;
        let disconnected = &self.tracker.names_in(Lifecycle::Disconnected);
        let consuming = self.tracker.names_in(Lifecycle::Consuming).len() as u32;
        let mut planner =
            ScalePlanner { observed, desired, drain_timeout: self.drain_timeout, disconnected };
        planner.replace_disconnected(consuming);
        let mut consumers = Vec::new();
        if self.should_look_up_consumers(&planner) {
            consumers = self.consumers.consumers().await.unwrap_or_default();
            self.last_consumer_lookup = Some(Instant::now());
        }
        let update = planner.plan(&consumers);
        self.delays = self.delays_after(&planner, update.count);
        if !update.differs_from(observed) {
            return Ok(());
        }

        let fence = if update.count > observed.count {
            FenceCheck::MayStart(&*self.fence)
        } else {
            FenceCheck::MayStop(&*self.fence)
        };
        let outcome = self.client.apply(observed, &update, fence).await;
        self.failed_write = match &outcome {
            Ok(()) => None,
            Err(error) => Some(FailedWrite { at: Instant::now(), error: format!("{error:#}") }),
        };
        outcome
    }

    async fn changed(&mut self) {
        if self.tracker.is_steady(Instant::now()) {
            self.client.changed().await;
        } else {
            timeout(CHANGING_RESYNC_INTERVAL, self.client.changed()).await.ok();
        }
    }
}
