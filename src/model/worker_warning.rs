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
        worker: String,
        code: i64,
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
        !matches!(
            self,
            Notice(_)
                | IgnoresSignal { .. }
                | DiesOnSignal { .. }
                | Killed { .. }
                | WaitsForDrain
                | WaitsForIdle { .. }
        )
    }
}

impl fmt::Display for WorkerWarning {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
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
                "worker {worker} ignores its stop signal, so such workers run on until \
                 drain_timeout: handle SIGTERM, and if a shell (`sh -c`) starts the program, \
                 use `exec` or write the command as a list"
            ),
            Self::DiesOnSignal { worker, code } => write!(
                f,
                "worker {worker} died on its stop signal (exit code {code}), so only workers seen \
                 idle are stopped: handle SIGTERM by finishing the messages in hand and exiting 0"
            ),
            Self::Killed { worker, after } => write!(
                f,
                "worker {worker} was killed, as it still ran {} after its stop signal: \
                 have it exit on SIGTERM, or raise drain_timeout above its longest job",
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
