//! Restarts a long-running task that panics, and remembers that it did.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures_util::FutureExt;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

/// The pause before a restart doubles with each consecutive panic, between these two.
const MIN_RESTART_DELAY: Duration = Duration::from_secs(1);
const MAX_RESTART_DELAY: Duration = Duration::from_secs(30);
/// A task that has not panicked for this long has recovered.
const RECOVERY_TIME: Duration = Duration::from_mins(1);
/// After this many consecutive panics, another restart is unlikely to help.
const CRASH_LOOP_PANICS: u32 = 3;

/// Supervises one task. Clones share its record of panics.
#[derive(Clone)]
pub struct Supervisor {
    /// What messages call the task, such as "the leader election".
    task: Arc<str>,
    panics: watch::Sender<Option<Panics>>,
}

#[derive(Clone, Copy)]
struct Panics {
    consecutive: u32,
    last_at: Instant,
}

/// The payload of a panic that a test causes on purpose. Any other panic is a bug, which a restart
/// must not hide from the tests.
#[cfg(test)]
pub struct InjectedPanic;

impl Supervisor {
    pub fn new(task: impl Into<Arc<str>>) -> Self {
        Self { task: task.into(), panics: watch::Sender::new(None) }
    }

    /// Runs the future that `start` returns, and a new one after each panic.
    pub async fn run<F: Future>(&self, mut start: impl FnMut() -> F) -> F::Output {
        loop {
            if let Some(output) = self.attempt(start()).await {
                return output;
            }
        }
    }

    /// Runs `task` once. If it panics, returns `None` when the time has come to restart it.
    pub async fn attempt<F: Future>(&self, task: F) -> Option<F::Output> {
        match AssertUnwindSafe(task).catch_unwind().await {
            Ok(output) => Some(output),
            #[cfg(test)]
            Err(payload) if !payload.is::<InjectedPanic>() => std::panic::resume_unwind(payload),
            Err(_payload) => {
                sleep(self.record_panic()).await;
                None
            }
        }
    }

    /// Returns the delay before the restart.
    fn record_panic(&self) -> Duration {
        let earlier = self.recent_panics();
        self.panics
            .send_replace(Some(Panics { consecutive: earlier + 1, last_at: Instant::now() }));
        let delay = (MIN_RESTART_DELAY * 2_u32.saturating_pow(earlier)).min(MAX_RESTART_DELAY);
        tracing::error!("{} has crashed, and is restarted in {} s", self.task, delay.as_secs());
        delay
    }

    fn recent_panics(&self) -> u32 {
        let recent = self.panics.borrow().filter(|panics| panics.last_at.elapsed() < RECOVERY_TIME);
        recent.map_or(0, |panics| panics.consecutive)
    }

    /// A warning, from a panic until the task has recovered. The panic's own message is only in
    /// the log.
    pub fn problem(&self) -> Option<String> {
        (self.recent_panics() > 0).then(|| {
            format!(
                "{} has crashed and is restarted. This is a bug in queuepace: please report it, \
                 with the panic message from the log",
                self.task
            )
        })
    }

    pub fn is_crash_looping(&self) -> bool {
        self.recent_panics() >= CRASH_LOOP_PANICS
    }
}

#[cfg(test)]
mod tests {
    use std::panic::panic_any;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_task_is_restarted_with_a_growing_delay_and_reported_until_it_has_recovered() {
        let supervisor = Supervisor::new("the task");
        let began_at = Instant::now();
        let mut starts = Vec::new();
        let task = || {
            starts.push((began_at.elapsed().as_secs(), supervisor.is_crash_looping()));
            let attempt = starts.len();
            async move { if attempt < 8 { panic_any(InjectedPanic) } else { "done" } }
        };

        assert_eq!(supervisor.run(task).await, "done");

        let (seconds, crash_looping): (Vec<_>, Vec<_>) = starts.into_iter().unzip();
        assert_eq!(seconds, [0, 1, 3, 7, 15, 31, 61, 91]);
        assert_eq!(crash_looping[2..4], [false, true]);
        assert!(supervisor.problem().unwrap().starts_with("the task has crashed"));
        sleep(RECOVERY_TIME).await;
        assert_eq!((supervisor.problem(), supervisor.is_crash_looping()), (None, false));
    }
}
