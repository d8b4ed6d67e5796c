//! A container as the engine shows it, and what is remembered of it.

use std::{net::IpAddr, ops::Deref, time::Duration};

use tokio::time::Instant;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Container {
    pub id: String,
    pub name: String,
    pub number: u32,
    pub weight: u32,
    /// Differs between containers whose image or settings differ.
    pub version: String,
    pub role: Role,
    pub phase: Phase,
    /// Who told its present or last run to stop.
    pub stopper: Option<Stopper>,
    /// We have marked it as stopped by us, but nothing shows yet that the signal was sent.
    pub unsignalled: bool,
    pub addresses: Vec<IpAddr>,
    /// Its command is `sh -c`, which seldom passes a signal on.
    pub behind_shell: bool,
    /// It is no part of the pool's service, but left from when the pool had other workers.
    pub stray: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Role {
    /// Made by us, and removed when it has ended.
    #[default]
    Copy,
    /// A copy that is kept, because the service has no original left to copy from.
    Template,
    /// Made by Compose, and never removed. A pinned one has a port or address that copies lack.
    Original { pinned: bool },
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Phase {
    /// Waits for its turn to start, and can still be called off.
    #[default]
    Queued,
    Starting,
    /// Made and never started, and no start of ours is under way.
    Created,
    Running,
    /// Ended, and Docker is about to run it again.
    Restarting(Exit),
    Exited(Exit),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Exit {
    pub code: i64,
    pub lived: Duration,
    pub out_of_memory: bool,
}

impl Exit {
    /// Ended by a signal other than SIGKILL.
    pub fn by_stop_signal(&self) -> bool {
        matches!(self.code, 129..=131 | 138 | 140 | 143)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stopper {
    Us,
    Operator,
}

#[derive(Clone, Debug)]
pub struct Member {
    container: Container,
    /// When its phase or its stopper last changed, or its signal was seen.
    pub since: Instant,
    pub outdated: bool,
    /// When it was first seen taking messages.
    pub working_since: Option<Instant>,
    /// It has worked, and outlived its trial.
    pub proven: bool,
    /// It runs again after the operator stopped it.
    pub resumed: bool,
    /// It did not act on its stop signal.
    pub deaf: bool,
    /// It was seen subscribed long after its stop signal.
    pub subscribed: bool,
}

impl Deref for Member {
    type Target = Container;

    fn deref(&self) -> &Container {
        &self.container
    }
}

impl Member {
    pub fn new(now: Instant, container: Container, outdated: bool, before: Option<&Self>) -> Self {
        let state = |it: &Container| (it.phase, it.stopper, it.unsignalled);
        match before {
            Some(before) if state(before) == state(&container) => {
                Self { container, outdated, ..*before }
            }
            Some(before) if before.phase == Phase::Running && before.same_run(&container) => {
                Self { container, outdated, since: now, ..*before }
            }
            _ => Self {
                resumed: before.is_some_and(|before| before.stopper == Some(Stopper::Operator)),
                container,
                since: now,
                outdated,
                working_since: None,
                proven: false,
                deaf: false,
                subscribed: false,
            },
        }
    }

    /// A stop is never taken back, so a container that has lost its stopper was started anew.
    fn same_run(&self, later: &Container) -> bool {
        self.stopper.is_none() || later.stopper.is_some()
    }

    pub fn age(&self, now: Instant) -> Duration {
        now.saturating_duration_since(self.since)
    }

    pub fn worked(&self) -> bool {
        self.working_since.is_some()
    }

    /// It runs or is about to, so it counts towards `max`.
    pub fn is_up(&self) -> bool {
        !matches!(self.phase, Phase::Created | Phase::Exited(_))
    }

    /// It is up, and nobody has told it to stop.
    pub fn is_active(&self) -> bool {
        self.is_up() && self.stopper.is_none()
    }

    /// It counts towards the order.
    pub fn stays(&self) -> bool {
        self.is_active() || (self.is_draining() && self.deaf && self.subscribed)
    }

    /// It stays, and its process is up.
    pub fn is_serving(&self) -> bool {
        self.stays() && self.phase == Phase::Running
    }

    /// It runs on after our stop signal.
    pub fn is_draining(&self) -> bool {
        self.phase == Phase::Running && self.stopper == Some(Stopper::Us)
    }

    /// How long it has run on after our stop signal.
    pub fn since_signal(&self, now: Instant) -> Option<Duration> {
        (self.is_draining() && !self.unsignalled).then(|| self.age(now))
    }

    /// It is of the current version, and has yet to show that it works.
    pub fn on_trial(&self) -> bool {
        self.is_active() && !self.outdated && !self.proven
    }

    pub fn is_original(&self) -> bool {
        matches!(self.role, Role::Original { .. })
    }
}
