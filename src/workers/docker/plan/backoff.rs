//! Exponential backoff for workers that fail to start.

use std::time::Duration;

use tokio::time::Instant;

use super::{container::ContainerExit, tracked::TrackedContainer};
use crate::model::WorkerWarning;

const INITIAL_DELAY: Duration = Duration::from_secs(1);
const MAX_DELAY: Duration = Duration::from_mins(1);
/// A worker may exit 0 without a message because another one was quicker. This many such exits in a
/// row mean that the command does nothing.
const MAX_FRUITLESS_EXITS: u32 = 5;
/// If a worker was never observed running, only the length of its run shows whether it started
/// properly. A run of this length did.
const UNOBSERVED_START_TIME: Duration = Duration::from_secs(10);

pub struct CrashBackoff {
    failure: Option<StartFailure>,
    /// How many workers in a row have exited 0 and left the waiting messages where they were.
    fruitless_exits: u32,
    /// How long a worker may take to start consuming. It doubles whenever a worker exceeds it, so
    /// that a worker that is merely slow starts in the end.
    start_timeout: Duration,
}

struct StartFailure {
    warning: WorkerWarning,
    /// The id of the failed container, which is kept for its logs. `None` if the engine rejected
    /// the start.
    container_id: Option<String>,
    delay: Duration,
    retry_at: Instant,
}

impl CrashBackoff {
    pub fn new(start_timeout: Duration) -> Self {
        Self { failure: None, fruitless_exits: 0, start_timeout }
    }

    pub fn start_timeout(&self) -> Duration {
        self.start_timeout
    }

    /// Records that a worker has passed its probation, or has done its work.
    pub fn record_success(&mut self) {
        self.failure = None;
        self.fruitless_exits = 0;
    }

    /// Records that a worker has failed by itself. `was_observed` is whether the container was in
    /// an observation before its exit.
    pub fn record_crash(
        &mut self,
        now: Instant,
        container: &TrackedContainer,
        exit: ContainerExit,
        was_observed: bool,
    ) {
        let start_time = if was_observed { self.start_timeout } else { UNOBSERVED_START_TIME };
        if !container.passed_probation && exit.ran_for < start_time {
            let ContainerExit { code, out_of_memory, .. } = exit;
            let warning =
                WorkerWarning::Crashed { worker: container.name.clone(), code, out_of_memory };
            self.record_failure(now, Some(container), warning);
        }
    }

    /// Records that a worker has exited with code 0 by itself. `is_fruitless` if it left the
    /// waiting messages where they were.
    pub fn record_clean_exit(
        &mut self,
        now: Instant,
        container: &TrackedContainer,
        exit: ContainerExit,
        is_fruitless: bool,
    ) {
        if !is_fruitless {
            self.record_success();
        } else if self.fruitless_exits + 1 < MAX_FRUITLESS_EXITS {
            self.fruitless_exits += 1;
        } else {
            self.record_crash(now, container, exit, true);
        }
    }

    /// Records that the engine would not pull, create or start a worker.
    pub fn record_rejection(&mut self, now: Instant, cause: String) {
        self.record_failure(now, None, WorkerWarning::CannotStart(cause));
    }

    /// Records that a worker did not start consuming within the start timeout.
    pub fn record_start_timeout(&mut self, now: Instant, container: &TrackedContainer) {
        let worker = container.name.clone();
        let warning = WorkerWarning::NeverConsumed { worker, within: self.start_timeout };
        self.record_failure(now, Some(container), warning);
        self.start_timeout = self.start_timeout.saturating_mul(2);
    }

    fn record_failure(
        &mut self,
        now: Instant,
        container: Option<&TrackedContainer>,
        warning: WorkerWarning,
    ) {
        let delay = match &self.failure {
            // Workers that were started together fail together, and count as one failure.
            Some(last) if now < last.retry_at => return,
            Some(last) => (last.delay * 2).min(MAX_DELAY),
            None => INITIAL_DELAY,
        };
        let container_id = container.map(|container| container.id.clone());
        self.failure = Some(StartFailure { warning, container_id, delay, retry_at: now + delay });
    }

    /// Allows the next start at once, and resets the delay.
    pub fn retry_now(&mut self, now: Instant) {
        if let Some(failure) = &mut self.failure {
            failure.delay = INITIAL_DELAY;
            failure.retry_at = now;
        }
    }

    /// Whether a start has failed, and no worker has started properly since.
    pub fn is_failing(&self) -> bool {
        self.failure.is_some()
    }

    /// Whether the delay after the last failure is still running.
    pub fn is_waiting(&self, now: Instant) -> bool {
        self.failure.as_ref().is_some_and(|failure| now < failure.retry_at)
    }

    /// Whether the last failure was a rejection by the engine.
    pub fn engine_rejects_starts(&self) -> bool {
        self.failure.as_ref().is_some_and(|failure| failure.container_id.is_none())
    }

    /// Whether this is the last container that failed, whose logs the warning points to.
    pub fn is_kept_for_logs(&self, container: &TrackedContainer) -> bool {
        let kept = self.failure.as_ref().and_then(|failure| failure.container_id.as_ref());
        kept == Some(&container.id)
    }

    pub fn warning(&self, containers: &[TrackedContainer]) -> Option<WorkerWarning> {
        let mut warning = self.failure.as_ref()?.warning.clone();
        // Stopping the container has renamed it, and `docker logs` needs its current name.
        if let WorkerWarning::NeverConsumed { worker, .. } = &mut warning
            && let Some(kept) = containers.iter().find(|container| self.is_kept_for_logs(container))
        {
            worker.clone_from(&kept.name);
        }
        Some(warning)
    }
}
