//! One pool's task, which observes its workers and drives them to the desired state.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
    time::Duration,
};

use anyhow::Result;
use async_trait::async_trait;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};

use super::{context::TaskContext, reconcilers::Instructions};
use crate::{
    config::PoolSettings,
    model::{Consumer, DesiredState, ObservedWorkers, QueueActivity, WorkerState, WorkerWarning},
    supervisor::Supervisor,
    workers::{ConsumerLookup, LeaderFence, Reconciler},
};

const CONNECT_RETRY: Duration = Duration::from_secs(1);
/// Which workers are idle is only a hint, and not worth a long wait.
const CONSUMER_LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct ReconcilerTask {
    context: Arc<TaskContext>,
    settings: PoolSettings,
    instructions: watch::Receiver<Instructions>,
    progress: watch::Sender<ReconcilerProgress>,
    /// The desired count for which the queued starts were planned. The fence rejects those starts
    /// once the desired count is lower.
    planned_count: AtomicU32,
}

pub(super) struct ReconcilerProgress {
    /// The last observation that succeeded.
    pub workers: Option<Arc<ObservedWorkers>>,
    /// Whether that was the last one.
    pub sees_workers: bool,
    /// When an observation last had a worker.
    pub had_workers_at: Option<Instant>,
    /// Whether the engine rejected starts when this instance last led. A standby cannot try again.
    pub starts_are_rejected: bool,
    pub error: Option<String>,
    /// When the pass that is under way began.
    pub pass_began_at: Option<Instant>,
    /// When the last pass ended, with or without an error.
    pub pass_ended_at: Instant,
}

impl ReconcilerTask {
    pub fn new(
        context: Arc<TaskContext>,
        settings: PoolSettings,
        instructions: watch::Receiver<Instructions>,
    ) -> (Arc<Self>, watch::Receiver<ReconcilerProgress>) {
        let (progress, progress_receiver) = watch::channel(ReconcilerProgress {
            workers: None,
            sees_workers: false,
            had_workers_at: None,
            starts_are_rejected: false,
            error: None,
            pass_began_at: None,
            pass_ended_at: Instant::now(),
        });
        let planned_count = AtomicU32::new(0);
        let task = Self { context, settings, instructions, progress, planned_count };
        (Arc::new(task), progress_receiver)
    }

    /// After a panic it goes on with a new reconciler, as after a restart of queuepace.
    pub async fn run(self: Arc<Self>, supervisor: Supervisor) {
        supervisor.run(|| self.run_passes()).await;
    }

    async fn run_passes(self: &Arc<Self>) {
        let mut reconciler = self.connect().await;
        let mut updates = self.instructions.clone();
        let mut last_count = None;
        loop {
            self.progress.send_modify(|progress| progress.pass_began_at = Some(Instant::now()));
            let activity_before = updates.borrow_and_update().activity;
            let observed = reconciler.observe().await;
            // The desired state is read after the observation, which may have taken long.
            if updates.borrow_and_update().activity_has_changed(activity_before) {
                updates.mark_changed();
            }
            let desired = self.desired_state(observed.as_ref().ok());
            self.progress.send_modify(|progress| progress.sees_workers = observed.is_ok());
            let outcome = match observed {
                Ok(observed) => self.reconcile(&mut *reconciler, observed, desired).await,
                Err(error) => Err(error),
            };
            self.end_pass(outcome);

            let count = desired.map(|desired| desired.count);
            if count != last_count {
                // Observe again at once, so that the workers that were just requested show.
                last_count = count;
                continue;
            }
            tokio::select! {
                biased;
                () = reconciler.changed() => {}
                Ok(()) = updates.changed() => {}
            }
        }
    }

    /// Tries until the pool's engine can be reached.
    async fn connect(self: &Arc<Self>) -> Box<dyn Reconciler> {
        let engines = &self.context.connections.engines;
        loop {
            match engines.reconciler(&self.settings, self.clone(), self.clone()).await {
                Ok(reconciler) => return reconciler,
                Err(error) => self.end_pass(Err(error)),
            }
            sleep(CONNECT_RETRY).await;
        }
    }

    /// `None` if the workers are only to be observed.
    fn desired_state(&self, observed: Option<&ObservedWorkers>) -> Option<DesiredState> {
        if self.context.election.is_active() {
            return self.instructions.borrow().desired;
        }
        let order = self.order()?;
        let fleet = observed?.fleet();
        // With nothing to drain, a reconciler would stop outdated workers to make room for new
        // ones, which a standby cannot start.
        let has_work = fleet.size() > order.count || fleet.draining > 0 || fleet.size() == 0;
        has_work.then_some(order)
    }

    /// The leader's order, if this instance is a standby and has a current one.
    fn order(&self) -> Option<DesiredState> {
        let order = self.instructions.borrow().order?;
        (order.is_current() && self.context.election.is_standby()).then_some(order.desired)
    }

    async fn reconcile(
        &self,
        reconciler: &mut dyn Reconciler,
        observed: ObservedWorkers,
        desired: Option<DesiredState>,
    ) -> Result<()> {
        self.progress.send_modify(|progress| {
            if !observed.workers.is_empty() {
                progress.had_workers_at = Some(Instant::now());
            }
            if self.context.election.is_active() {
                progress.starts_are_rejected =
                    observed.warnings.iter().any(|it| matches!(it, WorkerWarning::CannotStart(_)));
            }
            progress.workers = Some(Arc::new(observed));
        });
        let Some(desired) = desired else { return Ok(()) };
        self.planned_count.fetch_max(desired.count, SeqCst);
        let outcome = reconciler.reconcile(desired).await;
        // The reconciler has now cancelled any queued start above the desired count.
        self.planned_count.store(desired.count, SeqCst);
        outcome
    }

    fn end_pass(&self, outcome: Result<()>) {
        self.progress.send_modify(|progress| {
            progress.error = outcome.err().map(|error| format!("{error:#}"));
            progress.pass_began_at = None;
            progress.pass_ended_at = Instant::now();
        });
    }

    fn may_have_queued_starts(&self) -> bool {
        let progress = self.progress.borrow();
        let mut workers = progress.workers.iter().flat_map(|observed| &observed.workers);
        progress.starts_are_rejected || workers.any(|it| it.state == WorkerState::Starting)
    }
}

#[async_trait]
impl ConsumerLookup for ReconcilerTask {
    fn activity(&self) -> Option<QueueActivity> {
        self.instructions.borrow().activity
    }

    async fn consumers(&self) -> Option<Vec<Consumer>> {
        let broker = &self.context.connections.brokers[&self.settings.broker];
        timeout(CONSUMER_LOOKUP_TIMEOUT, broker.consumers(&self.settings.queues)).await.ok()?.ok()
    }
}

/// While the engine hangs, the reconciler does not see a pause or a lower count. So the fence also
/// checks that the action is still wanted.
#[async_trait]
impl LeaderFence for ReconcilerTask {
    async fn may_start_or_remove(&self) -> bool {
        if self.order().is_some() {
            // An order plans no start. So this is a removal, unless a start is still queued from
            // when this instance led.
            return !self.may_have_queued_starts();
        }
        let still_wanted = |desired: DesiredState| desired.count >= self.planned_count.load(SeqCst);
        self.context.election.may_start_or_remove().await
            && self.instructions.borrow().desired.is_some_and(still_wanted)
    }

    async fn may_stop_or_rename(&self) -> bool {
        if self.order().is_some() {
            return true;
        }
        self.context.election.may_stop_or_rename().await
            && self.instructions.borrow().desired.is_some()
    }
}
