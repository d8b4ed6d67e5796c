//! Starts a pool's containers in the background, a few at a time across all pools.

use std::sync::{Arc, Mutex};

use anyhow::Result;
use tokio::sync::{Notify, Semaphore};

use super::{
    background::BackgroundTask,
    client::DockerClient,
    given_files::GivenFiles,
    names::without_stop_mark,
    plan::{Container, ContainerPhase},
    spec::ContainerSpec,
};
use crate::workers::LeaderFence;

pub struct StartQueue {
    client: DockerClient,
    /// Limits the parallel starts of all pools.
    slots: Arc<Semaphore>,
    /// Only the start that holds this lock waits for a slot, so that pools take turns.
    head_of_queue: Arc<tokio::sync::Mutex<()>>,
    wake: Arc<Notify>,
    fence: Arc<dyn LeaderFence>,
    pending: Vec<PendingStart>,
}

struct PendingStart {
    /// Represents the worker in observations until the engine lists its container.
    placeholder: Container,
    progress: StartProgress,
    task: BackgroundTask<Result<()>>,
}

/// The stage of a start, shared by its task and by the reconciler that may cancel it.
#[derive(Clone)]
struct StartProgress(Arc<Mutex<StartStage>>);

#[derive(Clone, Copy, PartialEq)]
enum StartStage {
    Queued,
    Creating,
    Starting,
    Cancelled,
}

impl StartProgress {
    fn stage(&self) -> StartStage {
        *self.0.lock().unwrap()
    }

    /// Moves to the stage `to` and returns true, if the stage is still `from`.
    fn advance(&self, from: StartStage, to: StartStage) -> bool {
        let mut stage = self.0.lock().unwrap();
        if *stage != from {
            return false;
        }
        *stage = to;
        true
    }
}

impl StartQueue {
    pub fn new(
        client: DockerClient,
        slots: Arc<Semaphore>,
        wake: Arc<Notify>,
        fence: Arc<dyn LeaderFence>,
    ) -> Self {
        Self { client, slots, head_of_queue: Arc::default(), wake, fence, pending: Vec::new() }
    }

    /// Queues the creation and the start of a container with the name of `placeholder`.
    pub fn create_and_start(&mut self, placeholder: Container, spec: ContainerSpec) {
        let client = self.client.clone();
        let name = placeholder.name.clone();
        let files = spec.files.clone();
        self.push(placeholder, files, async move { spec.create(&client, &name).await });
    }

    /// Queues the start of a container that exists.
    pub fn start(&mut self, container: Container) {
        let id = container.id.clone();
        self.push(container, None, async { Ok(id) });
    }

    /// `create` returns the id of the container to start.
    fn push(
        &mut self,
        placeholder: Container,
        files: Option<GivenFiles>,
        create: impl Future<Output = Result<String>> + Send + 'static,
    ) {
        let progress = StartProgress(Arc::new(Mutex::new(StartStage::Queued)));
        let start = self.run_start(progress.clone(), create);
        let task = BackgroundTask::spawn(&self.wake, async move {
            // Reading the files may take long, and must not hold a slot that other pools need.
            if let Some(mut files) = files {
                files.archive().await?;
            }
            start.await
        });
        self.pending.push(PendingStart { placeholder, progress, task });
    }

    fn run_start<F: Future<Output = Result<String>>>(
        &self,
        progress: StartProgress,
        create: F,
    ) -> impl Future<Output = Result<()>> + use<F> {
        let client = self.client.clone();
        let slots = self.slots.clone();
        let head_of_queue = self.head_of_queue.clone();
        let fence = self.fence.clone();
        async move {
            let head = head_of_queue.lock().await;
            let _slot = slots.acquire().await?;
            drop(head);
            if !fence.may_start_or_remove().await
                || !progress.advance(StartStage::Queued, StartStage::Creating)
            {
                return Ok(());
            }
            let id = create.await?;
            // The engine may have hung during the creation, and the worker may no longer be needed.
            if !fence.may_start_or_remove().await
                || !progress.advance(StartStage::Creating, StartStage::Starting)
            {
                return Ok(());
            }
            client.start(&id).await
        }
    }

    /// Cancels a start, unless its start request has been sent. A creation that is in progress is
    /// not aborted, so that its container is observed and removed.
    pub fn cancel(&mut self, name: &str) {
        self.pending.retain(|start| {
            if without_stop_mark(&start.placeholder.name) != without_stop_mark(name) {
                return true;
            }
            if start.progress.advance(StartStage::Queued, StartStage::Cancelled) {
                return false;
            }
            start.progress.advance(StartStage::Creating, StartStage::Cancelled);
            true
        });
    }

    /// Forgets the starts that have finished, and returns the first error among them. Call it
    /// before listing the containers, so that each worker is either in the list or still pending.
    pub fn collect_finished(&mut self) -> Option<anyhow::Error> {
        let mut first_error = None;
        self.pending.retain_mut(|start| {
            let Some(result) = start.task.try_result() else { return true };
            if let Err(error) = result {
                first_error.get_or_insert(error);
            }
            false
        });
        first_error
    }

    /// Adds the pending starts to the observed containers.
    pub fn add_pending_to(&self, containers: &mut Vec<Container>) {
        for PendingStart { placeholder, progress, .. } in &self.pending {
            let phase = match progress.stage() {
                StartStage::Queued | StartStage::Creating => ContainerPhase::Queued,
                // A cancelled start is pending only until its request to create the container
                // returns. Like a start that has begun, it cannot be cancelled (again).
                StartStage::Starting | StartStage::Cancelled => ContainerPhase::Starting,
            };
            let name = without_stop_mark(&placeholder.name);
            match containers.iter_mut().find(|listed| without_stop_mark(&listed.name) == name) {
                Some(listed) if listed.phase == ContainerPhase::Running => {}
                Some(listed) => {
                    listed.phase = phase;
                    listed.stopped_by = None;
                }
                None => {
                    containers.push(Container { phase, stopped_by: None, ..placeholder.clone() });
                }
            }
        }
    }
}
