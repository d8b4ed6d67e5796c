//! Containers, an order and what earlier workers taught become actions. No I/O, and no clock.

mod broker_view;
mod grow;
mod member;
mod operator;
mod setbacks;
mod shrink;

use std::{collections::HashMap, mem, time::Duration};

use tokio::time::Instant;

pub use grow::Room;
pub use member::{Container, Exit, Phase, Role, Stopper};
pub use shrink::HANDLER_IS_SET;

use crate::model::{DesiredState, ObservedWorkers, Worker, WorkerState, WorkerWarning};
use member::Member;
use operator::Operator;
use setbacks::Setbacks;

/// A worker that has been at work and up for this long did not crash at its start.
const TRIAL: Duration = Duration::from_secs(3);
/// Compose removes what it has stopped, and fails if someone else was quicker.
const LEFT_TO_COMPOSE: Duration = Duration::from_secs(3);

/// One step. The strings are container ids.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Start a new container of this weight.
    Create(u32),
    /// Start a service's stopped container again.
    Revive(String),
    /// Give up a start that is still queued.
    Cancel(String),
    /// Mark it, and send its stop signal.
    Drain(String),
    Kill(String),
    /// Mark a service's stopped container as one that may be started again.
    Park(String),
    Remove(String),
}

/// What a pool's settings mean to the planner.
#[derive(Clone, Debug)]
pub struct Rules {
    /// The weights of the sizes that can be started: at least one.
    pub weights: Vec<u32>,
    pub drain_timeout: Duration,
    pub start_timeout: Duration,
    /// The workers are a Compose service, in which the operator has a say.
    pub service: bool,
}

/// Call `observe` after each listing, and then `grow`, `shrink` and `tidy` in that order.
pub struct Planner {
    rules: Rules,
    now: Instant,
    /// What new workers would be made from, if that is at hand.
    version: Option<String>,
    /// Oldest first.
    members: Vec<Member>,
    setbacks: Setbacks,
    operator: Operator,
    /// Since when fewer workers take messages than are running.
    short_since: Option<Instant>,
    /// Since when the pool has held no message.
    idle_since: Option<Instant>,
    consumers_each: Option<f64>,
    was_blind: bool,
    /// Why the last `grow` started fewer workers than it should.
    hindrance: Option<WorkerWarning>,
}

impl Planner {
    pub fn new(rules: Rules, now: Instant) -> Self {
        Self {
            setbacks: Setbacks::new(rules.start_timeout),
            rules,
            now,
            version: None,
            members: Vec::new(),
            operator: Operator::default(),
            short_since: None,
            idle_since: None,
            consumers_each: None,
            was_blind: false,
            hindrance: None,
        }
    }

    /// Takes in all of the pool's containers and queued starts, oldest first.
    pub fn observe(&mut self, now: Instant, version: Option<String>, containers: Vec<Container>) {
        self.now = now;
        if version.is_some() && version != self.version {
            self.setbacks.start_afresh(self.rules.start_timeout);
        }
        self.version = version;
        let mut known: HashMap<_, _> =
            mem::take(&mut self.members).into_iter().map(|old| (old.id.clone(), old)).collect();
        for container in containers {
            let before = known.remove(&container.id);
            let outdated = self.version.as_ref().is_some_and(|now| *now != container.version);
            let member = Member::new(now, container, outdated, before.as_ref());
            if before.as_ref().is_none_or(|before| before.phase != member.phase) {
                self.setbacks.learn_from_exit(now, &member, before.is_some());
            }
            self.members.push(member);
        }
        self.setbacks.keep_lessons(|version| {
            self.version.as_ref().is_none_or(|current| current == version)
                || self.members.iter().any(|m| m.version == version && m.is_up())
        });
        if self.rules.service {
            self.operator.observe(now, &self.members);
        }
    }

    /// The engine would not pull, create or start a worker.
    pub fn refused(&mut self, cause: String) {
        self.setbacks.refused(self.now, cause);
    }

    /// Whether the pause after a failure is still running.
    pub fn pausing(&self) -> bool {
        self.setbacks.pausing(self.now)
    }

    /// Whether the last start failed, and no worker has got to work since.
    pub fn failing(&self) -> bool {
        self.setbacks.failing()
    }

    /// Whether nothing is due within the next seconds, unless something happens.
    pub fn at_rest(&self) -> bool {
        let recent = |member: &Member| member.age(self.now) < shrink::DEAF_AFTER + TRIAL;
        !self.failing() && !self.members.iter().any(recent)
    }

    /// When each worker that has got to work is past its `warmup`, by its id.
    pub fn warm_at(&self, warmup: Duration) -> HashMap<String, Instant> {
        let of = |m: &Member| Some((m.id.clone(), m.working_since?.checked_add(warmup)?));
        self.members.iter().filter_map(of).collect()
    }

    pub fn listing(&self) -> ObservedWorkers {
        let workers = self.members.iter().filter_map(|member| {
            let state = match member.phase {
                Phase::Running if member.stays() => WorkerState::Running,
                Phase::Running => WorkerState::Draining,
                Phase::Queued | Phase::Starting if !self.setbacks.engine_refuses() => {
                    WorkerState::Starting
                }
                Phase::Restarting(_) if !self.failing() => WorkerState::Starting,
                _ => return None,
            };
            Some(Worker { name: member.name.clone(), state, weight: member.weight })
        });
        let mut warnings = self.setbacks.warnings(&self.members);
        warnings.extend(self.hindrance.clone());
        ObservedWorkers {
            workers: workers.collect(),
            stopped: self.operator.holds(),
            warnings,
            scaled_by_count: false,
        }
    }

    /// Clears away the containers that have ended, but for the last that failed and those that
    /// `grow` has just revived.
    pub fn tidy(&self, starts: &[Action]) -> Vec<Action> {
        if self.operator.is_busy(self.now) {
            return Vec::new();
        }
        let wait = if self.rules.service { LEFT_TO_COMPOSE } else { Duration::ZERO };
        let ended = (self.members.iter())
            .filter(|member| !member.is_up() && member.age(self.now) >= wait)
            .filter(|member| !self.setbacks.keeps(member))
            .filter(|member| !starts.contains(&Action::Revive(member.id.clone())));
        let held = self.operator.holds();
        ended
            .filter_map(|member| match (member.role, member.stopper) {
                (Role::Copy | Role::Template, Some(Stopper::Us)) if held => {
                    Some(Action::Remove(member.id.clone()))
                }
                _ if held => None,
                (Role::Copy, _) => Some(Action::Remove(member.id.clone())),
                (_, Some(Stopper::Us)) => None,
                _ => (member.phase != Phase::Created).then(|| Action::Park(member.id.clone())),
            })
            .collect()
    }

    /// The capacity of the members that pass `test`.
    fn units(&self, test: impl Fn(&Member) -> bool) -> u32 {
        self.members.iter().filter(|member| test(member)).map(|member| member.weight).sum()
    }

    /// The order tells how many workers take messages, not which: the oldest are likeliest.
    fn note_who_works(&mut self, order: DesiredState) {
        let short = order.consuming < self.units(Member::is_serving);
        self.short_since =
            (short && !order.scale_in_blocked).then(|| self.short_since.unwrap_or(self.now));
        let mut working = if order.scale_in_blocked { 0 } else { order.consuming };
        for member in self.members.iter_mut().filter(|member| member.is_serving()) {
            let Some(rest) = working.checked_sub(member.weight) else { break };
            working = rest;
            let (worked, proven) = (member.worked(), member.proven);
            member.working_since.get_or_insert(self.now);
            member.proven |= member.age(self.now) >= TRIAL;
            if !member.outdated && (worked, proven) != (member.worked(), member.proven) {
                self.setbacks.got_to_work(member);
            }
        }
    }
}

#[cfg(test)]
mod tests;
#[cfg(test)]
pub mod world;
