//! A pool's starts, which run in the background and queue for the engine.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use anyhow::Result;
use futures_util::FutureExt;
use tokio::{
    sync::{Mutex, Notify, Semaphore, oneshot},
    task::AbortHandle,
};

use super::{
    api::Api,
    names::unmarked,
    plan::{Container, Phase},
};
use crate::workers::LeaderFence;

/// Work in the background that wakes its pool when it ends, and is given up when dropped.
pub struct Job<T> {
    outcome: oneshot::Receiver<T>,
    task: AbortHandle,
}

impl<T: Send + 'static> Job<T> {
    pub fn spawn(wake: &Arc<Notify>, work: impl Future<Output = T> + Send + 'static) -> Self {
        let ((sender, outcome), wake) = (oneshot::channel(), wake.clone());
        let task = tokio::spawn(work.map(move |outcome| {
            sender.send(outcome).ok();
            wake.notify_one();
        }));
        Self { outcome, task: task.abort_handle() }
    }

    /// Takes the outcome of a job that has ended, and frees its slot.
    pub fn reap(slot: &mut Option<Self>) -> Option<T> {
        let outcome = slot.as_mut()?.outcome.try_recv().ok()?;
        *slot = None;
        Some(outcome)
    }
}

impl<T> Drop for Job<T> {
    fn drop(&mut self) {
        self.task.abort();
    }
}

pub struct Launches {
    turns: Arc<Semaphore>,
    /// Only the start at its head waits for a turn, so pools take turns with each other.
    line: Arc<Mutex<()>>,
    wake: Arc<Notify>,
    fence: Arc<dyn LeaderFence>,
    under_way: Vec<Launch>,
}

struct Launch {
    container: Container,
    /// Each is set by whichever comes first: that step, or the call to give the launch up.
    begun: Arc<AtomicBool>,
    decided: Arc<AtomicBool>,
    job: Option<Job<Result<()>>>,
}

impl Launches {
    pub fn new(turns: Arc<Semaphore>, wake: Arc<Notify>, fence: Arc<dyn LeaderFence>) -> Self {
        Self { turns, line: Arc::default(), wake, fence, under_way: Vec::new() }
    }

    /// When its turn comes, starts the container whose id `create` returns. Until then,
    /// `container` stands for the worker.
    pub fn queue(
        &mut self,
        api: Api,
        container: Container,
        create: impl Future<Output = Result<String>> + Send + 'static,
    ) {
        let (turns, line, fence) = (self.turns.clone(), self.line.clone(), self.fence.clone());
        let [begun, decided] = <[Arc<AtomicBool>; 2]>::default();
        let mut launch =
            Launch { container, begun: begun.clone(), decided: decided.clone(), job: None };
        launch.job = Some(Job::spawn(&self.wake, async move {
            let head = line.lock().await;
            let _turn = turns.acquire().await?;
            drop(head);
            if !fence.may_start().await || begun.swap(true, SeqCst) {
                return Ok(());
            }
            let id = create.await?;
            // The engine may have hung meanwhile, for longer than the order has lasted.
            let wanted = fence.may_start().await && !decided.swap(true, SeqCst);
            if wanted { api.start(&id).await } else { Ok(()) }
        }));
        self.under_way.push(launch);
    }

    /// Does nothing if the engine has been told to start it. A creation runs to its end, so that
    /// the container is seen and cleared away.
    pub fn cancel(&mut self, name: &str) {
        self.under_way.retain(|launch| {
            unmarked(&launch.container.name) != unmarked(name) || {
                launch.decided.store(true, SeqCst);
                launch.begun.swap(true, SeqCst)
            }
        });
    }

    /// Forgets the starts that have ended, and returns the error of one that failed. It comes
    /// before a listing, so that each worker is in that listing or still under way.
    pub fn reap(&mut self) -> Option<anyhow::Error> {
        let outcomes = self.under_way.iter_mut().filter_map(|launch| Job::reap(&mut launch.job));
        let error = outcomes.fold(Ok(()), Result::and).err();
        self.under_way.retain(|launch| launch.job.is_some());
        error
    }

    /// Adds the starts under way to a listing.
    pub fn add_to(&self, containers: &mut Vec<Container>) {
        for Launch { container, decided, .. } in &self.under_way {
            let phase = if decided.load(SeqCst) { Phase::Starting } else { Phase::Queued };
            let name = unmarked(&container.name);
            match containers.iter_mut().find(|listed| unmarked(&listed.name) == name) {
                Some(listed) if listed.phase == Phase::Running => {}
                Some(listed) => (listed.phase, listed.stopper) = (phase, None),
                None => containers.push(Container { phase, stopper: None, ..container.clone() }),
            }
        }
    }
}
