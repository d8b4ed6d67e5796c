//! Recognizes workers that exit when there is nothing to do, such as those that take one message
//! and end. Replacing those while the queue is empty would start containers without end.

use std::time::Duration;

use tokio::time::Instant;

use super::{container::ContainerExit, tracked::TrackedContainer};
use crate::{
    model::QueueActivity,
    workers::lifecycle::{Lifecycle, READING_AGE},
};

/// A worker that keeps running in an idle pool for this long waits for messages.
const WAITING_TIME: Duration = Duration::from_secs(10);
const RETRY_TIME: Duration = Duration::from_mins(1);

#[derive(Default)]
pub struct OnDemandDetector {
    /// When a worker last exited for lack of work.
    idle_exit_at: Option<Instant>,
    last_exit_had_work: bool,
    /// When a message last left the queue.
    last_progress_at: Option<Instant>,
    last_ready: u64,
    idle_since: Option<Instant>,
}

impl OnDemandDetector {
    /// Whether workers are to be started only for messages that are ready.
    pub fn is_on_demand(&self, now: Instant, workers_subscribe: bool, is_below_min: bool) -> bool {
        let Some(exited_at) = self.idle_exit_at else { return false };
        if is_below_min && self.last_exit_had_work {
            return false;
        }
        // Subscribers usually wait for messages, and `min` asks for workers that do. So in those
        // cases another worker is started after a while, to see whether it stays.
        let expires = workers_subscribe || is_below_min;
        !expires || now - exited_at < RETRY_TIME
    }

    pub fn reset(&mut self) {
        self.idle_exit_at = None;
    }

    pub fn observe(&mut self, now: Instant, activity: Option<QueueActivity>) {
        let Some(activity) = activity else { return };
        let counted =
            activity.delivered_ago.and_then(|ago| now.checked_sub(Duration::from_secs_f64(ago)));
        let depth_fell = activity.ready < self.last_ready;
        self.last_progress_at = self.last_progress_at.max(counted).max(depth_fell.then_some(now));
        self.last_ready = activity.ready;
        self.idle_since = if activity.idle { self.idle_since.or(Some(now)) } else { None };
    }

    /// Ends the on-demand mode if a worker turns out to wait for messages after all.
    pub fn observe_workers(&mut self, now: Instant, containers: &[TrackedContainer]) {
        let pool_has_idled = self.idle_since.is_some_and(|since| now - since >= WAITING_TIME);
        let has_waited = |it: &TrackedContainer| {
            !it.outdated && it.is_in(Lifecycle::Consuming) && it.time_in_state(now) >= WAITING_TIME
        };
        if pool_has_idled && containers.iter().any(has_waited) {
            self.reset();
        }
    }

    /// Records that a worker has exited with code 0 by itself, soon after its start. A subscriber
    /// that had work, or has waited for some, has reached a limit on its messages or its time.
    pub fn record_exit(&mut self, now: Instant, exit: ContainerExit, workers_subscribe: bool) {
        let has_reached_limit = workers_subscribe
            && (self.saw_progress_during(now, exit) || exit.ran_for >= WAITING_TIME);
        if !has_reached_limit {
            self.idle_exit_at = Some(now);
            self.last_exit_had_work = self.saw_progress_during(now, exit);
        }
    }

    /// Whether a run that has just ended took no message, although some were waiting.
    pub fn left_messages_waiting(&self, now: Instant, exit: ContainerExit) -> bool {
        self.last_ready > 0 && !self.saw_progress_during(now, exit)
    }

    fn saw_progress_during(&self, now: Instant, exit: ContainerExit) -> bool {
        self.last_progress_at.is_some_and(|at| now - at <= exit.ran_for + READING_AGE)
    }
}
