//! Tracks which replicas consume.

use std::time::Duration;

use tokio::time::Instant;

use super::{ObservedReplicas, ReplicaState};
use crate::{
    model::{Consumer, ObservedWorkers, QueueActivity, WorkerWarning},
    workers::lifecycle::{ConsumerMatcher, Lifecycle, TrackedWorker, any_start_is_stuck},
};

#[derive(Default)]
pub struct ReplicaTracker {
    matcher: ConsumerMatcher,
    /// The replicas that have a process, in the order in which they were first seen.
    replicas: Vec<TrackedReplica>,
    has_observed: bool,
}

struct TrackedReplica {
    name: String,
    worker: TrackedWorker,
}

impl ReplicaTracker {
    /// `list` is set if a new list of consumers has arrived.
    pub fn update(
        &mut self,
        now: Instant,
        observed: &ObservedReplicas,
        activity: Option<QueueActivity>,
        list: Option<&[Consumer]>,
    ) {
        let with_process = observed.replicas.iter().filter(|replica| {
            matches!(replica.state, ReplicaState::Running | ReplicaState::Draining)
        });
        self.replicas.retain(|known| with_process.clone().any(|it| it.name == known.name));
        for replica in with_process {
            let position = self.replicas.iter().position(|known| known.name == replica.name);
            let index = position.unwrap_or_else(|| {
                let worker = if self.has_observed {
                    TrackedWorker::new(now)
                } else {
                    TrackedWorker::adopted(now)
                };
                self.replicas.push(TrackedReplica { name: replica.name.clone(), worker });
                self.replicas.len() - 1
            });
            let worker = &mut self.replicas[index].worker;
            worker.addresses.clone_from(&replica.addresses);
            if replica.state == ReplicaState::Draining {
                worker.record_signal(now);
            }
        }
        self.has_observed = true;
        let mut workers: Vec<_> = self.replicas.iter_mut().map(|it| &mut it.worker).collect();
        self.matcher.update(now, &mut workers, activity, list);
    }

    pub fn list_interval(&self, now: Instant) -> Option<Duration> {
        self.matcher.list_interval(now, self.replicas.iter().map(|replica| &replica.worker))
    }

    pub fn is_steady(&self, now: Instant) -> bool {
        self.matcher.is_steady(now)
    }

    pub fn names_in(&self, state: Lifecycle) -> Vec<String> {
        let in_state = self.replicas.iter().filter(|replica| replica.worker.state() == state);
        in_state.map(|replica| replica.name.clone()).collect()
    }

    /// Sets the state of each running worker. The cluster kills a draining one whatever it does.
    pub fn annotate(&self, observed: &mut ObservedWorkers) {
        for replica in self.replicas.iter().filter(|replica| !replica.worker.is_signalled()) {
            if let Some(worker) = observed.workers.iter_mut().find(|it| it.name == replica.name) {
                worker.state = replica.worker.reported_state();
            }
        }
        observed.consumers_per_worker = self.matcher.consumers_per_worker();
        observed.start_is_stuck = any_start_is_stuck(self.replicas.iter().map(|it| &it.worker));
        let disconnected = self.names_in(Lifecycle::Disconnected).into_iter().next();
        observed.warnings.extend(disconnected.map(|worker| WorkerWarning::Disconnected { worker }));
    }
}
