//! One task for each pool, which observes its workers and drives them to the desired state.

use std::{
    collections::BTreeMap,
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
use tokio_util::task::AbortOnDropHandle;

use super::context::TaskContext;
use crate::{
    config::{BrokerName, PoolSettings},
    control::{DesiredStateUpdate, EngineStatus},
    model::{Consumer, DesiredState, ObservedWorkers, QueueActivity},
    workers::{ConsumerLookup, LeaderFence, Reconciler},
};

const CONNECT_RETRY: Duration = Duration::from_secs(1);
/// Which workers are idle is only a hint, and not worth a long wait.
const CONSUMER_LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);
/// An engine counts as unresponsive once a pass of the reconciler has taken this long.
const SLOW_PASS: Duration = Duration::from_secs(3);

pub(super) struct Reconcilers {
    context: Arc<TaskContext>,
    /// By the name of the pool.
    tasks: BTreeMap<String, ReconcilerHandle>,
}

struct ReconcilerHandle {
    settings: PoolSettings,
    /// While this is `None`, the workers are only observed.
    desired: watch::Sender<Option<DesiredState>>,
    activity: watch::Sender<Option<QueueActivity>>,
    progress: watch::Receiver<ReconcilerProgress>,
    _task: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct ReconcilerProgress {
    /// The last observation that succeeded.
    workers: Option<Arc<ObservedWorkers>>,
    error: Option<String>,
    /// When the pass that is under way began.
    pass_began_at: Option<Instant>,
}

impl Reconcilers {
    pub fn new(context: Arc<TaskContext>) -> Self {
        Self { context, tasks: BTreeMap::new() }
    }

    /// A task keeps running, with its memory of failed starts, unless a setting that it reads has
    /// changed. Returns the names of the pools that are gone.
    pub fn configure(&mut self, pools: &[PoolSettings]) -> Vec<String> {
        let mut previous = std::mem::take(&mut self.tasks);
        for pool in pools {
            let known = previous.remove(&pool.name).filter(|it| it.settings.has_same_queues(pool));
            if known.is_none() {
                tracing::info!(pool = pool.name, queues = ?pool.queues, "scaling");
            }
            let handle = match known {
                Some(handle) if has_same_workers(&handle.settings, pool) => handle,
                _ => ReconcilerHandle::spawn(pool.clone(), self.context.clone()),
            };
            self.tasks.insert(pool.name.clone(), handle);
        }
        previous.into_keys().collect()
    }

    pub fn set_desired_state(&self, update: &DesiredStateUpdate) {
        let Some(handle) = self.tasks.get(&*update.pool) else { return };
        // The activity changes with every reading, but the task is woken only if a consumer has
        // come or gone, or messages have begun to wait.
        handle.activity.send_if_modified(|activity| {
            let summary = |it: Option<QueueActivity>| it.map(|it| (it.consumers, it.ready > 0));
            let previous = std::mem::replace(activity, update.activity);
            summary(previous) != summary(update.activity)
        });
        if *handle.desired.borrow() != update.desired {
            handle.desired.send_replace(update.desired);
        }
    }

    /// What the engines show of the pools of one broker, by the name of the pool.
    pub fn statuses(&self, broker: &BrokerName) -> BTreeMap<String, EngineStatus> {
        let of_broker = self.tasks.iter().filter(|(_, handle)| handle.settings.broker == *broker);
        of_broker.map(|(name, handle)| (name.clone(), handle.status())).collect()
    }
}

fn has_same_workers(old: &PoolSettings, new: &PoolSettings) -> bool {
    old.target == new.target
        && old.drain_timeout == new.drain_timeout
        && old.start_timeout == new.start_timeout
}

impl ReconcilerHandle {
    fn spawn(settings: PoolSettings, context: Arc<TaskContext>) -> Self {
        let desired = watch::Sender::new(None);
        let activity = watch::Sender::new(None);
        let (progress_sender, progress) = watch::channel(ReconcilerProgress::default());
        let task = Arc::new(ReconcilerTask {
            context,
            settings: settings.clone(),
            desired: desired.subscribe(),
            activity: activity.subscribe(),
            progress: progress_sender,
            planned_count: AtomicU32::new(0),
        });
        Self {
            settings,
            desired,
            activity,
            progress,
            _task: AbortOnDropHandle::new(tokio::spawn(task.run())),
        }
    }

    fn status(&self) -> EngineStatus {
        let progress = self.progress.borrow();
        EngineStatus {
            workers: progress.workers.clone(),
            error: progress.error.clone(),
            unresponsive: progress.pass_began_at.is_some_and(|at| at.elapsed() > SLOW_PASS),
        }
    }
}

struct ReconcilerTask {
    context: Arc<TaskContext>,
    settings: PoolSettings,
    desired: watch::Receiver<Option<DesiredState>>,
    activity: watch::Receiver<Option<QueueActivity>>,
    progress: watch::Sender<ReconcilerProgress>,
    /// The desired count for which the queued starts were planned. The fence rejects those starts
    /// once the desired count is lower.
    planned_count: AtomicU32,
}

impl ReconcilerTask {
    async fn run(self: Arc<Self>) {
        let mut reconciler = self.connect().await;
        let mut desired_updates = self.desired.clone();
        let mut activity_updates = self.activity.clone();
        let mut last_count = None;
        loop {
            activity_updates.mark_unchanged();
            self.progress.send_modify(|progress| progress.pass_began_at = Some(Instant::now()));
            let observed = reconciler.observe().await;
            // The desired state is read after the observation, which may have taken long.
            let desired = *desired_updates.borrow_and_update();
            let desired = desired.filter(|_| self.context.election.is_active());
            let outcome = match observed {
                Ok(observed) => self.reconcile(&mut *reconciler, observed, desired).await,
                Err(error) => Err(error),
            };
            self.progress.send_modify(|progress| {
                progress.error = outcome.err().map(|error| format!("{error:#}"));
                progress.pass_began_at = None;
            });

            let count = desired.map(|desired| desired.count);
            if count != last_count {
                // Observe again at once, so that the workers that were just requested show.
                last_count = count;
                continue;
            }
            tokio::select! {
                biased;
                () = reconciler.changed() => {}
                Ok(()) = desired_updates.changed() => {}
                Ok(()) = activity_updates.changed() => {}
            }
        }
    }

    /// Tries until the pool's engine can be reached.
    async fn connect(self: &Arc<Self>) -> Box<dyn Reconciler> {
        let engines = &self.context.connections.engines;
        loop {
            match engines.reconciler(&self.settings, self.clone(), self.clone()).await {
                Ok(reconciler) => return reconciler,
                Err(error) => {
                    self.progress
                        .send_modify(|progress| progress.error = Some(format!("{error:#}")));
                }
            }
            sleep(CONNECT_RETRY).await;
        }
    }

    async fn reconcile(
        &self,
        reconciler: &mut dyn Reconciler,
        observed: ObservedWorkers,
        desired: Option<DesiredState>,
    ) -> Result<()> {
        self.progress.send_modify(|progress| progress.workers = Some(Arc::new(observed)));
        let Some(desired) = desired else { return Ok(()) };
        self.planned_count.fetch_max(desired.count, SeqCst);
        let outcome = reconciler.reconcile(desired).await;
        // The reconciler has now cancelled any queued start above the desired count.
        self.planned_count.store(desired.count, SeqCst);
        outcome
    }
}

#[async_trait]
impl ConsumerLookup for ReconcilerTask {
    fn activity(&self) -> Option<QueueActivity> {
        *self.activity.borrow()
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
        let still_wanted = |desired: DesiredState| desired.count >= self.planned_count.load(SeqCst);
        self.context.election.may_start_or_remove().await
            && self.desired.borrow().is_some_and(still_wanted)
    }

    async fn may_stop_or_rename(&self) -> bool {
        self.context.election.may_stop_or_rename().await && self.desired.borrow().is_some()
    }
}
