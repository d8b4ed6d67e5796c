//! Problems with a pool's workers.

use std::{fmt, time::Duration};

use super::Span;

/// Something wrong with a pool's workers. Its value stays the same while its cause lasts.
#[derive(Clone, Debug, PartialEq)]
pub enum WorkerWarning {
    /// The engine cannot be reached or rejects a request; the text has the cause and the remedy.
    Engine(String),
    /// Something that an operator should know and that is no failure, with the remedy.
    Notice(String),
    /// The engine would not pull, create or start a worker, for this reason.
    CannotStart(String),
    Crashed {
        worker: String,
        code: i64,
        out_of_memory: bool,
    },
    NeverConsumed {
        worker: String,
        within: Duration,
    },
    IgnoresSignal {
        worker: String,
    },
    DiesOnSignal {
        code: i64,
    },
    /// The stop signal would end the workers at once.
    NoSignalHandler,
    /// The worker should be stopped, and that would cost a job.
    BlocksStop {
        worker: String,
    },
    /// The engine rejected the call that signals the child of a shell, for this reason.
    CannotExec(String),
    /// A worker on Swarm or Kubernetes has lost its consumer.
    Disconnected {
        worker: String,
    },
    Killed {
        worker: String,
        after: Duration,
    },
    HostMemoryFull,
    WaitsForDrain,
    /// A cluster has no node for a worker, for this reason.
    Unschedulable(String),
    /// A cluster's workers run, and none consumes.
    NoneConsuming {
        within: Duration,
    },
    /// Scale-in waits, because the cluster would kill a busy worker after the grace period that the
    /// setting `key` gives.
    WaitsForIdle {
        grace: Duration,
        key: &'static str,
        drain_timeout: Duration,
    },
    NoService {
        project: String,
        service: String,
    },
}

impl WorkerWarning {
    /// Whether it keeps workers from consuming, and is not only about how they stop.
    pub fn is_failure(&self) -> bool {
        use WorkerWarning::*;
        matches!(
            self,
            Engine(_)
                | CannotStart(_)
                | Crashed { .. }
                | NeverConsumed { .. }
                | HostMemoryFull
                | Unschedulable(_)
                | NoneConsuming { .. }
                | NoService { .. }
        )
    }

    pub fn raises_alert(&self) -> bool {
        self.is_failure() || matches!(self, Self::Killed { .. } | Self::BlocksStop { .. })
    }
}

impl fmt::Display for WorkerWarning {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        const HANDLE_SIGNAL: &str = "handle SIGTERM by finishing the current jobs and exiting 0";
        const RETRY: &str = "one worker at a time is tried, with a growing pause";
        match self {
            Self::Engine(problem) | Self::Notice(problem) => f.write_str(problem),
            Self::CannotStart(cause) => write!(f, "cannot start a worker: {cause}"),
            Self::Crashed { worker, out_of_memory: true, .. } => write!(
                f,
                "worker {worker} ran out of memory at its start: raise its memory limit; {RETRY}"
            ),
            Self::Crashed { worker, code, .. } => write!(
                f,
                "a worker exited with code {code} at its start: see `docker logs {worker}`; {RETRY}"
            ),
            Self::NeverConsumed { worker, within } => write!(
                f,
                "a worker took no messages for {}: see `docker logs {worker}`, check its broker \
                 address, network and queue, or raise start_timeout; {RETRY}",
                Span(within.as_secs_f64()),
            ),
            Self::IgnoresSignal { worker } => write!(
                f,
                "worker {worker} ignores its stop signal, so it runs until it has had no message \
                 for drain_timeout: handle SIGTERM by finishing the current jobs and exiting"
            ),
            Self::DiesOnSignal { code } => write!(
                f,
                "a worker died on its stop signal (exit code {code}), so workers are stopped only \
                 after a time without messages: {HANDLE_SIGNAL}"
            ),
            Self::NoSignalHandler => write!(
                f,
                "the workers have no handler for their stop signal and would die on it, so they \
                 are stopped only after a time without messages: {HANDLE_SIGNAL}"
            ),
            Self::BlocksStop { worker } => write!(
                f,
                "scale-in or a deploy is waiting for worker {worker}, which may be in a job and \
                 cannot be drained: {HANDLE_SIGNAL}"
            ),
            Self::CannotExec(cause) => write!(
                f,
                "the worker runs behind a shell, and cannot be sent its stop signal ({cause}): \
                 allow the exec calls in the socket proxy, or start the worker with `exec`"
            ),
            Self::Disconnected { worker } => write!(
                f,
                "worker {worker} has lost its consumer, so another one runs in its place: see its \
                 log, and make it exit or reconnect when its channel closes"
            ),
            Self::Killed { worker, after } => write!(
                f,
                "worker {worker} was killed, as it still ran {} after its stop signal and its last \
                 message: have it exit on SIGTERM, or raise drain_timeout above its longest job",
                Span(after.as_secs_f64()),
            ),
            Self::HostMemoryFull => f.write_str(
                "another worker would not fit in the host's memory, going by what the others use: \
                 free or add memory, or lower max",
            ),
            Self::WaitsForDrain => f.write_str(
                "more workers are wanted, but draining ones fill the pool up to max: \
                 raise max if this lasts",
            ),
            Self::Unschedulable(cause) => write!(
                f,
                "a worker cannot be placed, and is not counted: {}: add a node, or lower what a \
                 worker asks for, or max",
                cause.trim_end_matches('.'),
            ),
            Self::NoneConsuming { within } => write!(
                f,
                "no worker has taken messages for {}: see their logs, and check their broker \
                 address and queue, or raise start_timeout",
                Span(within.as_secs_f64()),
            ),
            Self::WaitsForIdle { grace, key, drain_timeout } => write!(
                f,
                "scale-in waits until the workers that would go are known to be idle, as the \
                 cluster kills a busy one {} after its stop signal: set {key} and drain_timeout \
                 ({}) to one time above the longest job",
                Span(grace.as_secs_f64()),
                Span(drain_timeout.as_secs_f64()),
            ),
            Self::NoService { project, service } => write!(
                f,
                "the Compose project `{project}` has no container of a service `{service}`: \
                 run `docker compose up -d`, or check the names of the service and the project"
            ),
        }
    }
}

/// A kill, or an exit that may have cut a job short. Each is recorded as an event.
#[derive(Clone, Debug, PartialEq)]
pub struct UncleanExit {
    /// A random number, by which the same exit is recognized in a later observation.
    pub id: u64,
    pub worker: String,
    pub cause: ExitCause,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ExitCause {
    /// queuepace killed the worker, with this drain timeout.
    Killed {
        after: Duration,
    },
    /// queuepace killed a worker that was never seen to consume.
    KilledWithoutWork,
    /// Compose or a person killed it during a stop.
    KilledByOther,
    DiedOnSignal,
    OutOfMemory,
    Failed {
        code: i64,
    },
}

impl fmt::Display for UncleanExit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "worker {} ", self.worker)?;
        match self.cause {
            ExitCause::Killed { after } => {
                write!(f, "was killed after its drain_timeout of {}", Span(after.as_secs_f64()))
            }
            ExitCause::KilledWithoutWork => f.write_str(
                "was killed, as it took no messages and did not exit on its stop signal",
            ),
            ExitCause::KilledByOther => {
                f.write_str("was killed during a stop, but not by queuepace")
            }
            ExitCause::DiedOnSignal => {
                f.write_str("died on its stop signal, and may have been in a job")
            }
            ExitCause::OutOfMemory => f.write_str("ran out of memory"),
            ExitCause::Failed { code } => write!(f, "exited with code {code}"),
        }
    }
}
