//! How the workers of each version have reacted to their stop signal.

use std::{mem::discriminant, time::Duration};

use super::{container::ContainerExit, tracked::TrackedContainer};
use crate::model::WorkerWarning;

#[derive(Default)]
pub struct StopBehavior {
    /// At most one problem of each kind for each version.
    problems: Vec<StopProblem>,
}

struct StopProblem {
    version: String,
    warning: WorkerWarning,
}

impl StopBehavior {
    /// Records the exit of a worker that queuepace stopped.
    pub fn record_exit(&mut self, container: &TrackedContainer, exit: ContainerExit) {
        if exit.died_of_stop_signal() && container.has_consumed() {
            let worker = container.name.clone();
            self.record(container, WorkerWarning::DiesOnSignal { worker, code: exit.code });
        } else if exit.code == 0 {
            self.problems.retain(|problem| !problem.is_disproved_by_clean_exit(container));
        }
    }

    pub fn record_ignored_signal(&mut self, container: &TrackedContainer) {
        self.record(container, WorkerWarning::IgnoresSignal { worker: container.name.clone() });
    }

    pub fn record_kill(&mut self, container: &TrackedContainer, drain_timeout: Duration) {
        let worker = container.name.clone();
        self.record(container, WorkerWarning::Killed { worker, after: drain_timeout });
    }

    fn record(&mut self, container: &TrackedContainer, warning: WorkerWarning) {
        let kind = discriminant(&warning);
        if !self.warnings_of(&container.version).any(|known| discriminant(known) == kind) {
            self.problems.push(StopProblem { version: container.version.clone(), warning });
        }
    }

    /// Forgets the problems of the versions that are no longer in use.
    pub fn retain_versions(&mut self, in_use: impl Fn(&str) -> bool) {
        self.problems.retain(|problem| in_use(&problem.version));
    }

    /// Whether a worker of this container's version has died of its stop signal.
    pub fn dies_on_signal(&self, container: &TrackedContainer) -> bool {
        self.warnings_of(&container.version)
            .any(|warning| matches!(warning, WorkerWarning::DiesOnSignal { .. }))
    }

    pub fn warnings(&self) -> impl Iterator<Item = WorkerWarning> {
        self.problems.iter().map(|problem| problem.warning.clone())
    }

    fn warnings_of(&self, version: &str) -> impl Iterator<Item = &WorkerWarning> {
        let of_version = self.problems.iter().filter(move |problem| problem.version == version);
        of_version.map(|problem| &problem.warning)
    }
}

impl StopProblem {
    fn is_disproved_by_clean_exit(&self, container: &TrackedContainer) -> bool {
        match self.warning {
            // The worker that seemed to ignore its signal was only slow to act on it.
            WorkerWarning::IgnoresSignal { .. } => {
                container.ignores_stop_signal && self.version == container.version
            }
            WorkerWarning::Killed { .. } => true,
            _ => false,
        }
    }
}
