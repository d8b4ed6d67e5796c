//! The state of a Swarm service or a Kubernetes workload, as plain values.

use std::{iter::repeat_n, mem::discriminant, net::IpAddr, time::Duration};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::model::{ObservedWorkers, Worker, WorkerState, WorkerWarning};

#[derive(Clone, Debug, Default)]
pub struct ObservedReplicas {
    /// The replica count in the service's spec.
    pub count: u32,
    /// Includes placeholders for replicas that the engine has yet to create, so at least `count`
    /// of them are not draining.
    pub replicas: Vec<Replica>,
    /// The shortest time between the stop signal of any replica and its kill.
    pub grace_period: Duration,
    /// The name of the engine's setting for the grace period, for messages.
    pub grace_period_setting: &'static str,
    pub removal_order: RemovalOrder,
    pub record: Option<ScaleRecord>,
    /// Whether a deployment tool set `count` from a manifest, as opposed to an operator who scaled
    /// the service by hand.
    pub count_from_manifest: bool,
    /// Why queuepace must not change the replica count, such as a competing autoscaler.
    pub blocked_by: Option<String>,
}

/// How an engine chooses the replicas to remove. A lower [`Replica::rank`] always goes first.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum RemovalOrder {
    /// The engine chooses among replicas of equal rank.
    #[default]
    Arbitrary,
    /// queuepace can choose among replicas of equal rank.
    Selectable,
    /// The engine waits for each replica to exit before it signals the next.
    Sequential,
}

/// What queuepace stores in the cluster about a service that it manages, for its next run and for
/// other instances.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ScaleRecord {
    /// The replica count before queuepace first scaled the service.
    #[serde(rename = "had")]
    pub original_count: u32,
    /// Whether queuepace set the count to zero. Any other zero means that someone else did.
    #[serde(rename = "parked")]
    pub scaled_to_zero: bool,
}

/// A Swarm task or a Kubernetes pod.
#[derive(Clone, Debug, PartialEq)]
pub struct Replica {
    pub name: String,
    pub state: ReplicaState,
    /// On scale-in, the engine removes the replicas with the lowest rank first.
    pub rank: i64,
    /// The replica has no process and is not about to get one, so it cannot hold a job.
    pub has_no_process: bool,
    pub addresses: Vec<IpAddr>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ReplicaState {
    Starting,
    /// The replica cannot start, and does not count as capacity.
    Stuck(WorkerWarning),
    Running,
    Draining,
}

impl Replica {
    /// Stands for a replica that the engine has yet to create.
    pub fn placeholder(state: ReplicaState, rank: i64) -> Self {
        let name = "not made yet".into();
        Self { name, state, rank, has_no_process: true, addresses: Vec::new() }
    }
}

impl ObservedReplicas {
    /// The replicas that count towards `count`: all that are not draining.
    pub fn active(&self) -> impl Iterator<Item = &Replica> + Clone {
        self.replicas.iter().filter(|replica| replica.state != ReplicaState::Draining)
    }

    pub fn draining_count(&self) -> u32 {
        (self.replicas.len() - self.active().count()) as u32
    }

    /// Adds copies of `placeholder` until `count` replicas are active.
    pub fn fill_with(&mut self, placeholder: Replica) {
        let missing = (self.count as usize).saturating_sub(self.active().count());
        self.replicas.extend(repeat_n(placeholder, missing));
    }

    pub fn stopped_by_operator(&self) -> bool {
        let queuepace_left_replicas = self.record.is_some_and(|record| !record.scaled_to_zero);
        self.count == 0 && queuepace_left_replicas && !self.count_from_manifest
    }

    /// Whether queuepace may change the replica count.
    pub fn may_scale(&self) -> bool {
        !self.stopped_by_operator() && self.blocked_by.is_none()
    }

    /// Stuck replicas become warnings instead of workers, with one warning of each kind.
    pub fn to_workers(&self) -> ObservedWorkers {
        let mut workers = Vec::new();
        let mut warnings = Vec::new();
        for replica in &self.replicas {
            let state = match &replica.state {
                ReplicaState::Starting => WorkerState::Starting,
                ReplicaState::Running => WorkerState::Running,
                ReplicaState::Draining => WorkerState::Draining,
                ReplicaState::Stuck(warning) => {
                    warnings.push(warning.clone());
                    continue;
                }
            };
            workers.push(Worker { name: replica.name.clone(), state, weight: 1 });
        }
        let mut warnings = warnings.into_iter().unique_by(discriminant).collect_vec();
        if let Some(reason) = &self.blocked_by {
            warnings.push(WorkerWarning::Engine(reason.clone()));
        }
        let stopped = self.stopped_by_operator();
        ObservedWorkers {
            workers,
            stopped,
            warnings,
            engine_manages_replicas: true,
            ..ObservedWorkers::default()
        }
    }
}
