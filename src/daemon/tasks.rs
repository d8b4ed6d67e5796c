//! The tasks that run for as long as the daemon does, each under a supervisor.

use tokio_util::task::AbortOnDropHandle;

use crate::supervisor::Supervisor;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Importance {
    /// Scaling does not work without the task.
    Essential,
    Peripheral,
}

/// The tasks end when this is dropped.
#[derive(Default)]
pub(super) struct BackgroundTasks(Vec<SupervisedTask>);

struct SupervisedTask {
    importance: Importance,
    supervisor: Supervisor,
    _task: AbortOnDropHandle<()>,
}

impl BackgroundTasks {
    /// Runs the future that `start` returns, and a new one after each panic.
    pub fn spawn<F>(
        &mut self,
        name: &str,
        importance: Importance,
        start: impl FnMut() -> F + Send + 'static,
    ) where
        F: Future<Output = ()> + Send,
    {
        self.spawn_with(name, importance, |supervisor| async move { supervisor.run(start).await });
    }

    /// For a task that keeps state across its restarts, and so calls its supervisor itself.
    pub fn spawn_with<F>(
        &mut self,
        name: &str,
        importance: Importance,
        task: impl FnOnce(Supervisor) -> F,
    ) where
        F: Future<Output = ()> + Send + 'static,
    {
        let supervisor = Supervisor::new(name);
        let task = AbortOnDropHandle::new(tokio::spawn(task(supervisor.clone())));
        self.0.push(SupervisedTask { importance, supervisor, _task: task });
    }

    pub fn problems(&self) -> impl Iterator<Item = String> {
        self.0.iter().filter_map(|task| task.supervisor.problem())
    }

    pub fn essential_task_is_crash_looping(&self) -> bool {
        let mut essential = self.0.iter().filter(|task| task.importance == Importance::Essential);
        essential.any(|task| task.supervisor.is_crash_looping())
    }
}
