//! What a cluster shows of a service, as plain values.

use std::{net::IpAddr, time::Duration};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::model::{ObservedWorkers, Worker, WorkerState, WorkerWarning};

#[derive(Clone, Debug, Default)]
pub struct View {
    /// The replicas that are asked for.
    pub count: u32,
    /// At least `count` that are not draining, as those yet to be made are among them.
    pub replicas: Vec<Replica>,
    /// How soon after its stop signal any of them may be killed, and the key that sets that.
    pub grace: Duration,
    pub grace_key: &'static str,
    pub removal: Removal,
    pub mark: Option<Mark>,
    /// The count comes from a manifest, and not from an operator's hand.
    pub deployed: bool,
    /// Why the count must be left alone.
    pub obstacle: Option<String>,
}

/// How an engine takes replicas away. The lowest rank always goes first.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Removal {
    /// Within a rank it chooses by itself.
    #[default]
    Arbitrary,
    /// Within a rank it can be told which.
    Steered,
    /// It waits for each to end before it signals the next.
    Serial,
}

/// What queuepace leaves with a service, for its next run and for other instances.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mark {
    /// The count that the service had before queuepace scaled it.
    pub had: u32,
    /// It was queuepace that took it to zero.
    pub parked: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Replica {
    pub name: String,
    pub state: State,
    pub rank: i64,
    /// It has no process and is not about to get one, so it can hold no job.
    pub empty: bool,
    pub addresses: Vec<IpAddr>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum State {
    Starting,
    /// It is no help, for this reason.
    Stuck(WorkerWarning),
    Running,
    Draining,
}

impl Replica {
    /// One that the engine has yet to make.
    pub fn awaited(state: State, rank: i64, empty: bool) -> Self {
        Self { name: "not made yet".into(), state, rank, empty, addresses: Vec::new() }
    }
}

impl View {
    /// The replicas that count towards `count`.
    pub fn staying(&self) -> impl Iterator<Item = &Replica> + Clone {
        self.replicas.iter().filter(|replica| replica.state != State::Draining)
    }

    pub fn draining(&self) -> u32 {
        (self.replicas.len() - self.staying().count()) as u32
    }

    /// Makes up the count with copies of `awaited`.
    pub fn fill(&mut self, awaited: Replica) {
        let missing = (self.count as usize).saturating_sub(self.staying().count());
        self.replicas.extend(std::iter::repeat_n(awaited, missing));
    }

    /// Whether the operator has scaled it to zero.
    pub fn stopped(&self) -> bool {
        self.count == 0 && !self.deployed && self.mark.is_some_and(|mark| !mark.parked)
    }

    pub fn listing(&self) -> ObservedWorkers {
        let (mut workers, mut stuck) = (Vec::new(), Vec::new());
        for Replica { name, state, .. } in &self.replicas {
            let mut add = |state| workers.push(Worker { name: name.clone(), state, weight: 1 });
            match state {
                State::Starting => add(WorkerState::Starting),
                State::Running => add(WorkerState::Running),
                State::Draining => add(WorkerState::Draining),
                State::Stuck(warning) => stuck.push(warning.clone()),
            }
        }
        let warnings = (stuck.into_iter().unique_by(std::mem::discriminant))
            .chain(self.obstacle.clone().map(WorkerWarning::Engine));
        ObservedWorkers {
            workers,
            stopped: self.stopped(),
            warnings: warnings.collect(),
            scaled_by_count: true,
        }
    }
}
