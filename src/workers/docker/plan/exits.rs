//! What the exit of a worker says about the pool, and the record of kills and unclean exits.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

use super::{
    container::{ContainerExit, ContainerPhase, SIGKILL_EXIT_CODE, StoppedBy},
    planner::Planner,
    tracked::TrackedContainer,
};
use crate::{
    model::{ExitCause, UncleanExit, WorkerWarning},
    workers::lifecycle::TrackedWorker,
};

/// An exit is reported for this long, so that the control loop is sure to see it.
const REPORT_TIME: Duration = Duration::from_secs(30);
/// A kill is warned of for this long, which is long enough to raise an alert.
const KILL_WARNING_TIME: Duration = Duration::from_mins(10);

#[derive(Default)]
pub struct ExitLog {
    recent: VecDeque<LoggedExit>,
    last_kill: Option<LoggedExit>,
}

#[derive(Clone)]
struct LoggedExit {
    at: Instant,
    exit: UncleanExit,
}

impl ExitLog {
    pub fn record(&mut self, now: Instant, worker: String, cause: ExitCause) {
        let logged =
            LoggedExit { at: now, exit: UncleanExit { id: rand::random(), worker, cause } };
        if matches!(cause, ExitCause::Killed { .. }) {
            self.last_kill = Some(logged.clone());
        }
        self.recent.push_back(logged);
    }

    pub fn expire(&mut self, now: Instant) {
        self.recent.retain(|logged| now - logged.at < REPORT_TIME);
        self.last_kill.take_if(|logged| now - logged.at >= KILL_WARNING_TIME);
    }

    pub fn recent(&self) -> Vec<UncleanExit> {
        self.recent.iter().map(|logged| logged.exit.clone()).collect()
    }

    pub fn warning(&self) -> Option<WorkerWarning> {
        let UncleanExit { worker, cause, .. } = &self.last_kill.as_ref()?.exit;
        let ExitCause::Killed { after } = *cause else { return None };
        Some(WorkerWarning::Killed { worker: worker.clone(), after })
    }
}

impl Planner {
    /// `previous` is the container in the last observation. `stop_time` is the time from its stop
    /// signal to its exit, if the engine's events show both.
    pub(super) fn record_if_exited(
        &mut self,
        container: &TrackedContainer,
        previous: Option<&TrackedContainer>,
        stop_time: Option<Duration>,
    ) {
        let (ContainerPhase::Exited(exit) | ContainerPhase::Restarting(exit)) = container.phase
        else {
            // A restart policy can be so quick that no observation shows the exit.
            let has_restarted = previous.is_some_and(|previous| {
                previous.running_worker().is_some_and(TrackedWorker::has_consumed)
                    && previous.stopped_by.is_none()
                    && previous.has_restarted_in(container)
            });
            match container.previous_exit_code.filter(|_| has_restarted) {
                Some(0) => self.retired += u64::from(container.weight),
                Some(code) => {
                    self.exits.record(self.now, container.name.clone(), ExitCause::Failed { code })
                }
                None => {}
            }
            return;
        };
        if previous.is_some_and(|previous| previous.phase == container.phase) {
            return;
        }
        let was_waiting_for_restart =
            previous.is_some_and(|it| matches!(it.phase, ContainerPhase::Restarting(_)));
        if container.stopped_by.is_none() {
            self.record_unrequested_exit(container, exit, previous.is_some());
        } else if was_waiting_for_restart {
            return;
        }
        // An exit from before the first observation was recorded by an earlier process.
        if previous.is_some()
            && let Some(cause) = self.judge_exit(container, exit, stop_time)
        {
            self.exits.record(self.now, container.name.clone(), cause);
        }
    }

    fn record_unrequested_exit(
        &mut self,
        container: &TrackedContainer,
        exit: ContainerExit,
        was_observed: bool,
    ) {
        if container.outdated {
            return;
        }
        if exit.code != 0 {
            return self.backoff.record_crash(self.now, container, exit, was_observed);
        }
        // The messages that left the queue may all have gone to the previous version.
        if self.outdated_workers_consume && !container.has_consumed() {
            return self.backoff.record_clean_exit(self.now, container, exit, true);
        }
        if self.matcher.activity().is_some() && exit.ran_for < self.backoff.start_timeout() {
            self.on_demand.record_exit(self.now, exit, self.matcher.workers_subscribe());
        }
        // Without the broker, a worker that keeps exiting is slowed down like one that crashes.
        let is_fruitless = self.matcher.activity().is_none()
            || self.on_demand.left_messages_waiting(self.now, exit);
        if was_observed && !is_fruitless {
            self.retired += u64::from(container.weight);
        }
        self.backoff.record_clean_exit(self.now, container, exit, is_fruitless);
    }

    /// Returns `None` for a clean exit.
    fn judge_exit(
        &mut self,
        container: &TrackedContainer,
        exit: ContainerExit,
        stop_time: Option<Duration>,
    ) -> Option<ExitCause> {
        let failed = ExitCause::Failed { code: exit.code };
        match container.stopped_by {
            _ if exit.out_of_memory => Some(ExitCause::OutOfMemory),
            None => (exit.code != 0).then_some(failed),
            Some(_) if self.kills.remove(&container.id) && exit.code == SIGKILL_EXIT_CODE => {
                let after = self.settings.drain_timeout;
                Some(if container.has_consumed() {
                    ExitCause::Killed { after }
                } else {
                    ExitCause::KilledWithoutWork
                })
            }
            Some(_) if exit.code == SIGKILL_EXIT_CODE => Some(ExitCause::KilledByOther),
            Some(StoppedBy::Operator) if exit.code != 0 => {
                (!exit.died_of_stop_signal()).then_some(failed)
            }
            Some(_) => {
                let activity = self.matcher.activity();
                let died = stop_time.is_some_and(|stop_time| {
                    self.stop_behavior.record_exit(self.now, container, exit, stop_time, activity)
                });
                if died {
                    Some(ExitCause::DiedOnSignal)
                } else {
                    (exit.code != 0 && !exit.died_of_stop_signal()).then_some(failed)
                }
            }
        }
    }
}
