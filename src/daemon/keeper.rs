//! The task that keeps one pool's workers at the latest order.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use tokio::{
    sync::watch,
    task::JoinHandle,
    time::{sleep, timeout},
};

use super::Shared;
use crate::{
    config,
    model::{Consumer, Listing, Order},
    workers::{Mandate, Workers},
};

const RETRY: Duration = Duration::from_secs(1);
/// Which workers are idle is only a hint, and not worth a long wait.
const HINT_DEADLINE: Duration = Duration::from_secs(2);

#[derive(Clone, Default)]
pub(super) struct Sight {
    /// The last listing that succeeded.
    pub listing: Option<Listing>,
    pub problem: Option<String>,
}

pub(super) struct Keeper {
    orders: watch::Sender<Option<Order>>,
    sight: watch::Receiver<Sight>,
    task: JoinHandle<()>,
}

impl Keeper {
    pub fn spawn(pool: config::Pool, shared: Arc<Shared>) -> Self {
        let (orders, order) = watch::channel(None);
        let (show, sight) = watch::channel(Sight::default());
        let task = tokio::spawn(async move {
            let mandate = Arc::new(OfPool { shared: shared.clone(), queues: pool.queues.clone() });
            loop {
                match shared.engine.workers(&pool, mandate.clone()).await {
                    Ok(workers) => return keep(workers, &shared, order, show).await,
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
    pub fn order(&self, order: Option<Order>) {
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
    queues: Vec<String>,
}

#[async_trait]
impl Mandate for OfPool {
    async fn consumers(&self) -> Option<Vec<Consumer>> {
        timeout(HINT_DEADLINE, self.shared.management.consumers(&self.queues)).await.ok()?.ok()
    }

    async fn may_start(&self) -> bool {
        !self.shared.dry_run
    }

    async fn may_stop(&self) -> bool {
        !self.shared.dry_run
    }
}

async fn keep(
    mut workers: Box<dyn Workers>,
    shared: &Shared,
    mut orders: watch::Receiver<Option<Order>>,
    sight: watch::Sender<Sight>,
) {
    let mut count = None;
    loop {
        let order = orders.borrow_and_update().filter(|_| !shared.dry_run);
        let outcome = async {
            let listing = workers.list().await?;
            sight.send_modify(|sight| sight.listing = Some(listing));
            let Some(order) = order else { return Ok(()) };
            workers.reach(order).await
        };
        let problem = outcome.await.err().map(|error| format!("{error:#}"));
        sight.send_modify(|sight| sight.problem = problem);
        // A new count is listed again at once, so that the workers it asked for are seen.
        if std::mem::replace(&mut count, order.map(|order| order.count)) == count {
            tokio::select! {
                () = workers.changed() => {}
                Ok(()) = orders.changed() => {}
            }
        }
    }
}
