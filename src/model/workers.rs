//! What an engine shows of a pool's workers, and what it is asked to do with them.

use std::{fmt, net::IpAddr, time::Duration};

use super::{Metrics, STATS_INTERVAL, Seconds, Span};

/// How many workers a pool has in each state.
///
/// Like every worker count, these are in capacity units: a worker counts for its `weight`, which is
/// 1 unless the pool has several sizes of worker.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Fleet {
    /// The process is up, whether or not it consumes yet.
    pub running: u32,
    /// Requested, but the process is not up yet.
    pub starting: u32,
    /// Sent their stop signal, and finishing the messages that they hold.
    pub draining: u32,
    /// How many containers make up `running`.
    pub containers: u32,
}

impl Fleet {
    /// The workers that are not draining.
    pub fn size(&self) -> u32 {
        self.running + self.starting
    }
}

/// A pool's workers as the engine lists them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ObservedWorkers {
    pub workers: Vec<Worker>,
    /// The operator stopped the service or took it down, so nothing is started.
    pub stopped: bool,
    pub warnings: Vec<WorkerWarning>,
    /// The engine is given only a replica count. It kills a stopped worker after a grace period,
    /// so it needs [`DesiredState::in_flight`], and it replaces no worker that fails to consume.
    pub engine_manages_replicas: bool,
}

impl ObservedWorkers {
    pub fn fleet(&self) -> Fleet {
        let mut fleet = Fleet::default();
        for worker in &self.workers {
            match worker.state {
                WorkerState::Starting => fleet.starting += worker.weight,
                WorkerState::Draining => fleet.draining += worker.weight,
                WorkerState::Running => {
                    fleet.running += worker.weight;
                    fleet.containers += 1;
                }
            }
        }
        fleet
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Worker {
    pub name: String,
    pub state: WorkerState,
    pub weight: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WorkerState {
    Starting,
    Running,
    Draining,
}

/// What the control loop asks of a pool's reconciler, with the facts from the broker that it needs
/// to get there safely.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct DesiredState {
    pub count: u32,
    /// Nothing is started beyond this, draining workers included.
    pub max: u32,
    /// How many of the running workers consume, going by the broker's consumer count.
    pub consuming: u32,
    /// The whole pool is known to hold no message.
    pub idle: bool,
    /// The metrics are stale or the leader lock is out of reach: workers may be started, and none
    /// may be stopped.
    pub scale_in_blocked: bool,
    /// Set during a scale-in on Swarm or Kubernetes.
    pub in_flight: Option<InFlightStats>,
}

/// What is known of the jobs that a worker may hold when it is stopped.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct InFlightStats {
    /// How many messages the workers hold now, if that can be seen.
    pub unacked: Option<u64>,
    /// How long a worker may need for all that it holds, going by the jobs that have finished.
    pub longest: Option<Seconds>,
    /// No job has finished for so long that the broker's list of consumers has caught up.
    pub stalled: bool,
    /// How long no message has been seen, ready or in a worker.
    pub quiet_for: Seconds,
}

impl InFlightStats {
    /// The quantile of service time that stands for the longest job.
    const LONGEST_QUANTILE: f64 = 0.999;

    pub fn of(metrics: &Metrics) -> Self {
        Self {
            unacked: metrics
                .in_flight
                .filter(|_| metrics.stats_are_complete())
                .map(|it| it.ceil() as u64),
            longest: metrics
                .service
                .map(|service| service.quantile(Self::LONGEST_QUANTILE) + service.buffer_wait()),
            stalled: metrics.stalled_for >= 2.0 * STATS_INTERVAL,
            quiet_for: metrics.quiet_for,
        }
    }
}

/// A consumer of the pool's queues, as the broker saw it some seconds ago.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Consumer {
    pub address: IpAddr,
    pub unacked: Option<u64>,
}

/// What one worker uses of its host.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ResourceUsage {
    /// How long the worker has been consuming or, where the engine cannot tell that, running.
    /// `None` if it has not begun. Rules leave out workers that are still warming up.
    pub consuming_for: Option<Duration>,
    /// In percent of its limit, or else of one core.
    pub cpu: Option<f64>,
    /// In percent of its limit, or else of the host's memory.
    pub memory: Option<f64>,
    /// In bytes a second, as are the next three.
    pub network_in: Option<f64>,
    pub network_out: Option<f64>,
    pub disk_read: Option<f64>,
    pub disk_write: Option<f64>,
}

/// Something wrong with a pool's workers. Its value stays the same while its cause lasts.
#[derive(Clone, Debug, PartialEq)]
pub enum WorkerWarning {
    /// The engine cannot be reached or rejects a request; the text has the cause and the remedy.
    Engine(String),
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
            IgnoresSignal { .. }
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
            Self::Engine(problem) => f.write_str(problem),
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
