//! The task that keeps one pool's workers at the latest order.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
    time::Duration,
};

use async_trait::async_trait;
use tokio::{
    sync::watch,
    task::JoinHandle,
    time::{Instant, sleep, timeout},
};

use super::Shared;
use crate::{
    broker::QueueSource,
    config,
    model::{Consumer, DesiredState, ObservedWorkers, WorkerWarning},
    workers::{ConsumerLookup, LeaderFence, Reconciler},
};

const RETRY: Duration = Duration::from_secs(1);
/// Which workers are idle is only a hint, and not worth a long wait.
const HINT_DEADLINE: Duration = Duration::from_secs(2);
const HANGING: Duration = Duration::from_secs(3);

#[derive(Clone, Default)]
pub(super) struct Sight {
    /// The last listing that succeeded.
    pub listing: Option<ObservedWorkers>,
    pub problem: Option<String>,
    /// Since when the engine has been at our requests, while it is.
    asked: Option<Instant>,
}

impl Sight {
    /// Whether starts fail, or wait for an engine that hangs.
    pub fn is_troubled(&self) -> bool {
        let mut warnings = self.listing.iter().flat_map(|listing| &listing.warnings);
        self.problem.is_some()
            || warnings.any(WorkerWarning::is_failure)
            || self.asked.is_some_and(|asked| asked.elapsed() > HANGING)
    }
}

pub(super) struct Keeper {
    orders: watch::Sender<Option<DesiredState>>,
    sight: watch::Receiver<Sight>,
    task: JoinHandle<()>,
}

impl Keeper {
    pub fn spawn(pool: config::PoolSettings, shared: Arc<Shared>) -> Self {
        let (orders, order) = watch::channel(None);
        let (show, sight) = watch::channel(Sight::default());
        let task = tokio::spawn(async move {
            let (queues, orders, planned) = (pool.queues.clone(), order.clone(), <_>::default());
            let link = shared.links[&pool.broker].clone();
            let fence = Arc::new(OfPool { shared: shared.clone(), link, queues, orders, planned });
            loop {
                match shared.engine.reconciler(&pool, fence.clone(), fence.clone()).await {
                    Ok(workers) => return keep(workers, &fence, order, show).await,
                    Err(error) => {
                        show.send_modify(|sight| sight.problem = Some(format!("{error:#}")))
                    }
                }
                sleep(RETRY).await;
            }
        });
        Self { orders, sight, task }
    }

    /// Without an order the workers are only listed.
    pub fn order(&self, order: Option<DesiredState>) {
        self.orders.send_if_modified(|last| std::mem::replace(last, order) != order);
    }

    pub fn sight(&self) -> Sight {
        self.sight.borrow().clone()
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        self.task.abort();
    }
}

struct OfPool {
    shared: Arc<Shared>,
    link: Arc<dyn QueueSource>,
    queues: Vec<String>,
    orders: watch::Receiver<Option<DesiredState>>,
    /// The highest count that a queued start may have been planned for.
    planned: AtomicU32,
}

#[async_trait]
impl ConsumerLookup for OfPool {
    async fn consumers(&self) -> Option<Vec<Consumer>> {
        timeout(HINT_DEADLINE, self.link.consumers(&self.queues)).await.ok()?.ok()
    }
}

#[async_trait]
impl LeaderFence for OfPool {
    async fn may_start(&self) -> bool {
        // While the engine hangs, the workers do not hear of a pause or of a lower count.
        let current = |order: DesiredState| order.count >= self.planned.load(SeqCst);
        self.shared.election.may_start().await && self.orders.borrow().is_some_and(current)
    }

    async fn may_stop(&self) -> bool {
        self.shared.election.may_stop().await && self.orders.borrow().is_some()
    }
}

async fn keep(
    mut workers: Box<dyn Reconciler>,
    pool: &OfPool,
    mut orders: watch::Receiver<Option<DesiredState>>,
    sight: watch::Sender<Sight>,
) {
    let mut count = None;
    loop {
        sight.send_modify(|sight| sight.asked = Some(Instant::now()));
        let listing = workers.observe().await;
        // Read after the listing, which may have taken long.
        let order = orders.borrow_and_update().filter(|_| pool.shared.acts());
        let outcome = async {
            let listing = listing?;
            sight.send_modify(|sight| sight.listing = Some(listing));
            let Some(order) = order else { return Ok(()) };
            pool.planned.fetch_max(order.count, SeqCst);
            let reached = workers.reconcile(order).await;
            pool.planned.store(order.count, SeqCst);
            reached
        };
        let problem = outcome.await.err().map(|error| format!("{error:#}"));
        sight.send_modify(|sight| (sight.problem, sight.asked) = (problem, None));
        // A new count is listed again at once, so that the workers it asked for are seen.
        if std::mem::replace(&mut count, order.map(|order| order.count)) == count {
            tokio::select! {
                biased;
                () = workers.changed() => {}
                Ok(()) = orders.changed() => {}
            }
        }
    }
}
