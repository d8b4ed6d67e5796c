//! Learns whether a pool's workers finish their jobs after their stop signal.
//!
//! The exit code alone does not tell: a JVM that drains in a shutdown hook exits with 143, and so
//! does a worker that is cut off in mid-job. A worker has died on its signal only if it exited at
//! once, and a message may have been lost or was redelivered.

use std::time::Duration;

use tokio::time::Instant;

use super::{container::ContainerExit, tracked::TrackedContainer};
use crate::{
    model::{QueueActivity, Seconds, SignalResponse},
    workers::{docker::signal_route::SignalRoute, lifecycle::CONSUMER_LIST_LAG},
};

/// A worker that exits within this time of its signal has not waited for a job.
const IMMEDIATE_EXIT_TIME: Duration = Duration::from_millis(500);
/// A worker that still runs this long after its signal is waiting for something.
const GRACEFUL_EXIT_TIME: Duration = Duration::from_secs(2);
/// The child of a shell gets its signal up to this much later than the engine's event shows.
const EXEC_TIME: Duration = Duration::from_millis(750);
/// Jobs that are shorter on average may well have been finished before an immediate exit.
const MIN_INTERRUPTIBLE_JOB: Seconds = 1.0;
/// The broker's counters show a redelivery within this time.
const REDELIVERY_LAG: Duration = Duration::from_secs(7);

pub struct StopBehavior {
    drain_timeout: Duration,
    response: SignalResponse,
    /// A worker of this version has drained properly, whatever those of other versions did.
    graceful_version: Option<String>,
    suspect: Option<SuspectExit>,
    /// The last suspect exit was followed by a redelivery too.
    last_suspect_redelivered: bool,
}

/// An immediate exit that has cut a job short if a message is redelivered.
struct SuspectExit {
    at: Instant,
    worker: String,
    code: i64,
    /// The redelivered messages may be ones that it had not begun.
    may_have_buffered: bool,
}

impl StopBehavior {
    pub fn new(drain_timeout: Duration) -> Self {
        let response = SignalResponse::Unknown;
        Self {
            drain_timeout,
            response,
            graceful_version: None,
            suspect: None,
            last_suspect_redelivered: false,
        }
    }

    pub fn response(&self) -> SignalResponse {
        self.response
    }

    /// Takes over what was learned before a restart or a change of the settings.
    pub fn restore(&mut self, response: SignalResponse) {
        if self.response == SignalResponse::Unknown {
            self.response = response;
        }
    }

    /// The time after which a job is certainly over.
    pub fn longest_job(&self, activity: Option<QueueActivity>) -> Duration {
        let measured = activity.and_then(|activity| activity.job_times);
        let measured = measured.and_then(|times| Duration::try_from_secs_f64(times.longest).ok());
        measured.map_or(self.drain_timeout, |it| it.max(CONSUMER_LIST_LAG).min(self.drain_timeout))
    }

    /// Judges the exit of a worker that got its signal `stop_time` earlier. Returns whether it
    /// died on its signal, if that is known at once.
    pub fn record_exit(
        &mut self,
        now: Instant,
        container: &TrackedContainer,
        exit: ContainerExit,
        stop_time: Duration,
        activity: Option<QueueActivity>,
    ) -> bool {
        if !container.has_consumed() {
            return false;
        }
        let stop_time = match container.signal_route() {
            Some(SignalRoute::BehindShell(_)) => stop_time.saturating_sub(EXEC_TIME),
            _ => stop_time,
        };
        if exit.code == 0 || (exit.died_of_stop_signal() && stop_time >= GRACEFUL_EXIT_TIME) {
            self.graceful_version = Some(container.version.clone());
            self.record_survival();
            return false;
        }
        // Without the broker's counters, every worker would seem to be in a job for ever.
        let deliveries_are_visible =
            activity.is_some_and(|it| it.delivered_ago.is_some() || it.no_delivery_for > 0.0);
        let may_have_cut_job = deliveries_are_visible
            && !self.is_graceful(container)
            && container.may_have_begun_job_within(self.longest_job(activity));
        if !may_have_cut_job {
            return false;
        }
        match activity.and_then(|activity| activity.job_times) {
            _ if stop_time >= IMMEDIATE_EXIT_TIME => {
                self.last_suspect_redelivered = false;
                self.record_survival();
            }
            // The workers ack before they work, so the broker cannot show the loss.
            None => {
                self.response = SignalResponse::Dies { code: exit.code };
                return true;
            }
            Some(times) if times.mean < MIN_INTERRUPTIBLE_JOB => self.record_survival(),
            Some(times) => {
                let worker = container.name.clone();
                self.suspect = Some(SuspectExit {
                    at: now,
                    worker,
                    code: exit.code,
                    may_have_buffered: times.are_buffered,
                });
            }
        }
        false
    }

    /// Returns the name of a worker that now turns out to have died on its signal.
    pub fn update(
        &mut self,
        now: Instant,
        containers: &[TrackedContainer],
        activity: Option<QueueActivity>,
    ) -> Option<String> {
        if containers.iter().any(|it| it.has_consumed() && it.has_drained_for(GRACEFUL_EXIT_TIME)) {
            self.record_survival();
        }
        let mut up =
            containers.iter().filter(|it| it.counts_towards_max() || !it.outdated).peekable();
        if up.peek().is_some() && up.all(|container| self.is_graceful(container)) {
            self.response = SignalResponse::Drains;
        }

        let suspect = self.suspect.take()?;
        let waited = now - suspect.at;
        let redelivered_ago = activity.and_then(|activity| activity.redelivered_ago);
        if redelivered_ago.is_some_and(|ago| ago <= (waited + IMMEDIATE_EXIT_TIME).as_secs_f64()) {
            let is_repeated = std::mem::replace(&mut self.last_suspect_redelivered, true);
            if suspect.may_have_buffered && !is_repeated {
                return None;
            }
            self.response = SignalResponse::Dies { code: suspect.code };
            return Some(suspect.worker);
        }
        if waited < REDELIVERY_LAG {
            self.suspect = Some(suspect);
        } else {
            self.record_survival();
        }
        None
    }

    fn record_survival(&mut self) {
        self.restore(SignalResponse::Drains);
    }

    fn is_graceful(&self, container: &TrackedContainer) -> bool {
        self.graceful_version.as_ref() == Some(&container.version)
    }

    /// Whether the stop signal would end this worker in mid-job.
    pub fn dies_on_signal(&self, container: &TrackedContainer) -> bool {
        let others_died =
            matches!(self.response, SignalResponse::Dies { .. }) || self.suspect.is_some();
        container.signal_route() == Some(&SignalRoute::Fatal)
            || (others_died && !self.is_graceful(container))
    }
}
