//! A container as one observation shows it.

use std::{net::IpAddr, time::Duration};

use chrono::{DateTime, Utc};

/// A process that a signal ends exits with this code plus the signal's number.
const SIGNAL_EXIT_BASE: i64 = 128;
/// SIGHUP, SIGINT, SIGQUIT, SIGUSR1, SIGUSR2 and SIGTERM.
const COMMON_STOP_SIGNALS: [i64; 6] = [1, 2, 3, 10, 12, 15];
pub const SIGKILL_EXIT_CODE: i64 = 137;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Container {
    pub id: String,
    pub name: String,
    /// The worker's number in its pool, or the replica's number in its Compose service.
    pub number: u32,
    /// How many units of capacity the worker counts for.
    pub weight: u32,
    /// Differs between containers whose image or settings differ.
    pub version: String,
    pub role: ContainerRole,
    pub phase: ContainerPhase,
    /// The time of the event that began the current or last run, if that event is known.
    pub started_at: Option<DateTime<Utc>>,
    /// The exit code of the run before that one, if its event is known.
    pub previous_exit_code: Option<i64>,
    /// Who stopped, or is stopping, the container's current or last run.
    pub stopped_by: Option<StoppedBy>,
    /// queuepace has marked the container as stopping, but nothing shows yet that the stop signal
    /// was sent.
    pub signal_unconfirmed: bool,
    pub addresses: Vec<IpAddr>,
    /// The container is not part of the pool's Compose service. It was started while the pool had
    /// an image or another service.
    pub from_previous_target: bool,
    /// For a copy that `docker compose up` leaves alone: when its deploy was prepared.
    pub detached_at: Option<DateTime<Utc>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ContainerRole {
    /// Created by queuepace, and removed when it has exited.
    #[default]
    Disposable,
    /// Created by queuepace, but kept because its Compose service has no original left to copy.
    Template,
    /// Created by Compose, and never removed.
    Original {
        /// The container has a published port or a static address, which copies lack.
        has_fixed_address: bool,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ContainerPhase {
    /// The start is waiting in the start queue, and can still be cancelled.
    #[default]
    Queued,
    /// The start can no longer be cancelled.
    Starting,
    /// The container was never started, and this instance is not starting it.
    Created,
    Running,
    /// The container has exited, and its restart policy is about to run it again.
    Restarting(ContainerExit),
    Exited(ContainerExit),
}

/// How a container's run ended.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ContainerExit {
    pub code: i64,
    pub ran_for: Duration,
    pub out_of_memory: bool,
}

impl ContainerExit {
    /// Whether the process was ended by a stop signal that it had no handler for.
    pub fn died_of_stop_signal(&self) -> bool {
        COMMON_STOP_SIGNALS.iter().any(|signal| self.code == SIGNAL_EXIT_BASE + signal)
    }

    /// Whether `docker stop` could have caused this exit.
    pub fn looks_like_a_stop(&self) -> bool {
        let code_fits = matches!(self.code, 0 | SIGKILL_EXIT_CODE) || self.died_of_stop_signal();
        code_fits && !self.out_of_memory
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StoppedBy {
    Queuepace,
    /// A person or another tool, such as Compose.
    Operator,
}
