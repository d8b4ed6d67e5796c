//! Sending a worker its one stop signal, so that a later queuepace can tell whether it was sent.
//!
//! The container is renamed before the signal, and again after it. For one that is found between
//! the two, the engine's events decide.

use std::{collections::HashMap, time::Duration};

use anyhow::Result;
use tokio::{
    task::JoinHandle,
    time::{Instant, sleep},
};
use tracing::warn;

use super::{
    Docker,
    names::{self, Mark},
    plan::{Container, Phase, Role, Stopper},
};
use crate::workers::LeaderFence;

/// Most idle workers have exited by then, and need no second name.
const CONFIRM_AFTER: Duration = Duration::from_millis(250);
/// An engine that answers has by then carried out any call that was given up on.
const DOUBT: Duration = Duration::from_secs(3);

impl Docker {
    /// Renames a container to show that its present or last run is ended by us.
    pub(super) async fn mark(&self, container: &Container, mark: Mark) -> Result<Container> {
        let mut container = container.clone();
        let details = self.api.inspect(&container.id).await?;
        if let Some(started) = details.and_then(|details| details.state?.started_at) {
            container.name = names::marked(&container.name, mark, &started);
            self.api.rename(&container.id, &container.name).await?;
        }
        Ok(container)
    }

    pub(super) async fn unmark(&self, container: &Container) -> Result<()> {
        self.api.rename(&container.id, names::unmarked(&container.name)).await
    }

    /// Signals a container that has its first mark, and gives it the second.
    pub(super) async fn signal(&self, marked: &Container) -> Result<()> {
        let signals = || self.events.trace(&marked.id).signals;
        let before = signals();
        let seen = async {
            sleep(CONFIRM_AFTER).await;
            while signals() == before {
                sleep(CONFIRM_AFTER).await;
            }
        };
        tokio::select! {
            outcome = self.api.signal(&marked.id) => return outcome,
            () = seen => {}
        }
        // It may be ending just now. If not, the next look at it tries again.
        self.confirm(marked).await.ok();
        Ok(())
    }

    async fn confirm(&self, container: &Container) -> Result<()> {
        let Some(name) = names::confirmed(&container.name) else { return Ok(()) };
        self.api.rename(&container.id, &name).await
    }
}

/// One pool's signals, by container id.
#[derive(Default)]
pub struct Drains {
    under_way: HashMap<String, JoinHandle<()>>,
    doubts: HashMap<String, Doubt>,
}

enum Doubt {
    Since(Instant),
    /// All events were read after that, so the next listing knows for sure.
    Settled,
}

impl Drains {
    /// Sends the signal in the background.
    pub fn begin(&mut self, docker: &Docker, marked: Container) {
        let (docker, id) = (docker.clone(), marked.id.clone());
        let task = tokio::spawn(async move {
            if let Err(error) = docker.signal(&marked).await {
                warn!("cannot stop {}: {error}", marked.name);
            }
        });
        self.under_way.insert(id, task);
    }

    /// Makes the names of a listing tell the truth. A worker that never got its signal has its
    /// own name back, and is stopped anew if it is still spare.
    pub async fn tend(
        &mut self,
        docker: &Docker,
        containers: &[Container],
        fence: &dyn LeaderFence,
    ) -> Result<()> {
        let mut doubts = std::mem::take(&mut self.doubts);
        for container in containers.iter().filter(|it| !self.under_way.contains_key(&it.id)) {
            let (running, ours) =
                (container.phase == Phase::Running, container.stopper == Some(Stopper::Us));
            let mut stale = running && !ours && names::unmarked(&container.name) != container.name;
            if container.unsignalled {
                let doubt = match doubts.remove(&container.id) {
                    Some(Doubt::Since(since)) if since.elapsed() >= DOUBT => {
                        docker.catch_up().await.map(|()| Doubt::Settled)?
                    }
                    doubt => {
                        stale = matches!(doubt, Some(Doubt::Settled));
                        doubt.unwrap_or(Doubt::Since(Instant::now()))
                    }
                };
                self.doubts.insert(container.id.clone(), doubt);
            } else if ours
                && (running || container.role != Role::Copy)
                && names::confirmed(&container.name).is_some()
                && fence.may_stop().await
            {
                docker.confirm(container).await?;
            }
            if stale && fence.may_stop().await {
                self.doubts.remove(&container.id);
                docker.unmark(container).await?;
            }
        }
        Ok(())
    }

    /// Comes before a listing, so that this shows what the finished ones have done.
    pub fn reap(&mut self) {
        self.under_way.retain(|_, task| !task.is_finished());
    }
}
