//! One pool's replicas: looks at them, asks the plan, and has the engine do what it says.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, bail};
use async_trait::async_trait;
use tokio::time::Instant;

use super::{Permit, Replicated, Unfit, View, plan::Plan};
use crate::{
    config::PoolSettings,
    model::{DesiredState, ObservedWorkers, WorkerWarning},
    workers::{ConsumerLookup, LeaderFence, Reconciler},
};

/// The least time between two lists of consumers, and between two tries of a write that fails.
const PAUSE: Duration = Duration::from_secs(2);
/// A shorter wait for idle workers is not worth a warning.
const NOTABLE_WAIT: Duration = Duration::from_secs(10);

pub struct ReplicaPool {
    engine: Box<dyn Replicated>,
    fence: Arc<dyn LeaderFence>,
    consumers: Arc<dyn ConsumerLookup>,
    drain_timeout: Duration,
    start_timeout: Duration,
    view: View,
    asked_for_consumers: Option<Instant>,
    failure: Option<(Instant, String)>,
    /// Of the last order, until the next listing: a pool that is only watched has none.
    trouble: Option<Trouble>,
    before: Trouble,
}

#[derive(Clone, Copy, Default)]
struct Trouble {
    /// Since when spare replicas stay, and since when none of those that run takes messages.
    waiting: Option<Instant>,
    useless: Option<Instant>,
    /// Draining ones keep it from growing.
    full: bool,
}

impl ReplicaPool {
    pub fn new(
        engine: Box<dyn Replicated>,
        pool: &PoolSettings,
        fence: Arc<dyn LeaderFence>,
        consumers: Arc<dyn ConsumerLookup>,
    ) -> Self {
        Self {
            engine,
            fence,
            consumers,
            drain_timeout: pool.drain_timeout,
            start_timeout: pool.start_timeout,
            view: View::default(),
            asked_for_consumers: None,
            failure: None,
            trouble: None,
            before: Trouble::default(),
        }
    }
}

#[async_trait]
impl Reconciler for ReplicaPool {
    async fn observe(&mut self) -> Result<ObservedWorkers> {
        self.view = self.engine.look().await.or_else(|error| {
            let Unfit(cause) = error.downcast()?;
            anyhow::Ok(View { obstacle: Some(cause), ..View::default() })
        })?;
        self.before = self.trouble.take().unwrap_or_default();
        let View { grace, grace_key: key, .. } = self.view;
        let lasts = |since: Option<Instant>, time| since.is_some_and(|at| at.elapsed() >= time);
        let (drain_timeout, within) = (self.drain_timeout, self.start_timeout);
        let warnings = [
            lasts(self.before.waiting, NOTABLE_WAIT).then_some(WorkerWarning::WaitsForIdle {
                grace,
                key,
                drain_timeout,
            }),
            lasts(self.before.useless, within).then_some(WorkerWarning::NoneWorks { within }),
            self.before.full.then_some(WorkerWarning::WaitsForDrain),
        ];
        let mut listing = self.view.listing();
        listing.warnings.extend(warnings.into_iter().flatten());
        Ok(listing)
    }

    async fn reconcile(&mut self, order: DesiredState) -> Result<()> {
        if let Some((_, cause)) = self.failure.as_ref().filter(|(at, _)| at.elapsed() < PAUSE) {
            bail!("{cause}");
        }
        let (view, fence) = (&self.view, &*self.fence);
        let plan = Plan { view, order, drain_timeout: self.drain_timeout };
        let due = self.asked_for_consumers.is_none_or(|at| at.elapsed() >= PAUSE);
        let mut consumers = None;
        if plan.surplus() > 0 && !order.idle && (due || plan.grace_suffices()) {
            consumers = self.consumers.consumers().await;
            self.asked_for_consumers = Some(Instant::now());
        }
        let step = plan.step(consumers.as_deref());

        let since =
            |before: Option<Instant>, holds: bool| holds.then(|| before.unwrap_or(Instant::now()));
        let running = view.listing().fleet().running;
        self.trouble = Some(Trouble {
            waiting: since(self.before.waiting, plan.surplus() > 0 && step.count == view.count),
            useless: since(self.before.useless, running > 0 && order.consuming == 0),
            full: plan.may_act() && step.count < order.count.min(order.max),
        });
        if !step.changes(view) {
            return Ok(());
        }
        let rises = step.count > view.count;
        let permit = if rises { Permit::ToStart(fence) } else { Permit::ToStop(fence) };
        let outcome = self.engine.take(view, &step, permit).await;
        self.failure = outcome.as_ref().err().map(|error| (Instant::now(), format!("{error:#}")));
        outcome
    }

    async fn changed(&mut self) {
        self.engine.changed().await;
    }
}
