//! The event loop's side of the pools' tasks (`reconciler_task`): starts and instructs them, and
//! reads their progress.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::{sync::watch, time::Instant};
use tokio_util::task::AbortOnDropHandle;

use super::{
    context::TaskContext,
    handover::Ability,
    instance_report::REPORT_LIFETIME,
    reconciler_task::{ReconcilerProgress, ReconcilerTask},
};
use crate::{
    config::{BrokerName, PoolSettings},
    control::EngineStatus,
    model::{DesiredState, ObservedWorkers, QueueActivity},
    supervisor::Supervisor,
};

/// An engine counts as unresponsive once a pass of the reconciler has taken this long.
const SLOW_PASS: Duration = Duration::from_secs(3);
/// Every request to an engine has a deadline, so even with a hung engine a pass ends within this.
const STUCK_AFTER: Duration = Duration::from_mins(5);
/// A pool is still reported for this long after its last worker. The leader then goes on giving it
/// orders, under which a standby removes the containers that have exited.
const REPORT_EMPTY_POOL_FOR: Duration = Duration::from_secs(30);

pub(super) struct Reconcilers {
    context: Arc<TaskContext>,
    /// By the name of the pool.
    tasks: BTreeMap<String, ReconcilerHandle>,
}

/// What a pool's task is told. All of it concerns only the workers on this instance's engine.
#[derive(Clone, Copy, Default)]
pub(super) struct Instructions {
    /// While both this and `order` are `None`, the workers are only observed.
    pub desired: Option<DesiredState>,
    pub order: Option<StandbyOrder>,
    pub activity: Option<QueueActivity>,
}

/// The leader's order to this standby, under which it may stop workers and starts none.
#[derive(Clone, Copy)]
pub(super) struct StandbyOrder {
    pub desired: DesiredState,
    /// When this standby made the report that the order answers.
    pub reported_at: Instant,
}

impl StandbyOrder {
    pub fn is_current(&self) -> bool {
        self.reported_at.elapsed() < REPORT_LIFETIME
    }
}

impl Instructions {
    /// The activity changes with every reading, but it counts as changed only if a consumer has
    /// come or gone, or messages have begun to wait.
    pub fn activity_has_changed(&self, previous: Option<QueueActivity>) -> bool {
        let summary = |it: Option<QueueActivity>| it.map(|it| (it.consumers, it.ready > 0));
        summary(self.activity) != summary(previous)
    }

    fn call_for_a_pass(&self, previous: &Self) -> bool {
        let ordered = |it: &Self| it.order.map(|order| order.desired);
        self.desired != previous.desired
            || ordered(self) != ordered(previous)
            || self.activity_has_changed(previous.activity)
    }
}

struct ReconcilerHandle {
    settings: PoolSettings,
    instructions: watch::Sender<Instructions>,
    progress: watch::Receiver<ReconcilerProgress>,
    supervisor: Supervisor,
    _task: AbortOnDropHandle<()>,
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

    pub fn instruct(&self, pool: &str, instructions: Instructions) {
        let Some(handle) = self.tasks.get(pool) else { return };
        handle.instructions.send_if_modified(|current| {
            let previous = std::mem::replace(current, instructions);
            instructions.call_for_a_pass(&previous)
        });
    }

    /// The last observation of a pool's workers that succeeded.
    pub fn workers(&self, pool: &str) -> Option<Arc<ObservedWorkers>> {
        self.tasks.get(pool)?.progress.borrow().workers.clone()
    }

    /// The current observations of the pools that have workers, or have just had some.
    pub fn workers_to_report(&self) -> impl Iterator<Item = (&str, Arc<ObservedWorkers>)> {
        self.tasks.iter().filter_map(|(pool, handle)| {
            let progress = handle.progress.borrow();
            let has_workers = progress.had_workers_at?.elapsed() < REPORT_EMPTY_POOL_FOR;
            let is_current = handle.ability() != Ability::Unable;
            (has_workers && is_current).then_some((pool.as_str(), progress.workers.clone()?))
        })
    }

    /// How well this instance can act on a pool, going by its engine.
    pub fn ability(&self, pool: &str) -> Ability {
        self.tasks.get(pool).map_or(Ability::Unable, ReconcilerHandle::ability)
    }

    pub fn any_is_stuck(&self) -> bool {
        self.tasks.values().any(ReconcilerHandle::is_stuck)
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
        let instructions = watch::Sender::default();
        let (task, progress) =
            ReconcilerTask::new(context, settings.clone(), instructions.subscribe());
        let supervisor = Supervisor::new("the task that starts and stops the pool's workers");
        let task = AbortOnDropHandle::new(tokio::spawn(task.run(supervisor.clone())));
        Self { settings, instructions, progress, supervisor, _task: task }
    }

    fn status(&self) -> EngineStatus {
        let hang = self.hangs().then(|| {
            "the task that starts and stops the pool's workers is stuck: restart queuepace".into()
        });
        let progress = self.progress.borrow();
        EngineStatus {
            workers: progress.workers.clone(),
            error: self.supervisor.problem().or(hang).or(progress.error.clone()),
            unresponsive: self.pass_is_slow(),
        }
    }

    fn ability(&self) -> Ability {
        let progress = self.progress.borrow();
        if !progress.sees_workers || self.pass_is_slow() || self.is_stuck() {
            Ability::Unable
        } else if progress.starts_are_rejected {
            Ability::Limited
        } else {
            Ability::Full
        }
    }

    fn pass_is_slow(&self) -> bool {
        self.progress.borrow().pass_began_at.is_some_and(|at| at.elapsed() > SLOW_PASS)
    }

    fn hangs(&self) -> bool {
        self.progress.borrow().pass_ended_at.elapsed() >= STUCK_AFTER
    }

    fn is_stuck(&self) -> bool {
        self.hangs() || self.supervisor.is_crash_looping()
    }
}
