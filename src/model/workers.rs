//! What an engine shows of a pool's workers, and what it is asked to do with them.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Metrics, STATS_INTERVAL, Seconds, UncleanExit, WorkerWarning};

/// How many workers a pool has in each state.
///
/// Like every worker count, these are in capacity units: a worker counts for its `weight`, which is
/// 1 unless the pool has several sizes of worker.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Fleet {
    /// The process is up, whether or not it consumes yet.
    pub running: u32,
    /// The part of `running` that is known not to consume yet.
    pub booting: u32,
    /// Requested, but the process is not up yet.
    pub starting: u32,
    /// Up, and not expected to take messages: sent their stop signal, or without a consumer.
    pub draining: u32,
    /// How many containers make up `running`.
    pub containers: u32,
}

impl Fleet {
    /// The workers that are not draining.
    pub fn size(&self) -> u32 {
        self.running + self.starting
    }

    pub fn consuming(&self) -> u32 {
        self.running - self.booting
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
    /// How many consumers each worker opens, if the broker's list of consumers has shown that.
    pub consumers_per_worker: Option<u32>,
    /// A worker is still booting, long after workers that were started later have begun to consume.
    pub start_is_stuck: bool,
    /// How many workers have exited cleanly by themselves so far, as those do that end after some
    /// number of messages.
    pub retired: u64,
    /// The kills and unclean exits of the last seconds.
    pub unclean_exits: Vec<UncleanExit>,
    pub signal_response: SignalResponse,
    /// The id of the Docker engine that the workers run on. `None` on Swarm and Kubernetes, where
    /// all instances see the same workers, and if the engine does not show its id.
    pub engine_id: Option<Arc<str>>,
}

impl ObservedWorkers {
    pub fn fleet(&self) -> Fleet {
        let mut fleet = Fleet::default();
        for worker in &self.workers {
            match worker.state {
                WorkerState::Starting => fleet.starting += worker.weight,
                WorkerState::Draining | WorkerState::Disconnected => {
                    fleet.draining += worker.weight
                }
                WorkerState::Booting => {
                    fleet.booting += worker.weight;
                    fleet.running += worker.weight;
                    fleet.containers += 1;
                }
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
    /// It has no process yet.
    Starting,
    /// The process is up, and does not consume yet.
    Booting,
    /// It consumes.
    Running,
    /// It has lost its consumer, or has not got one within the start timeout.
    Disconnected,
    Draining,
}

/// What a pool's workers do on their stop signal. A pool's checkpoint stores it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SignalResponse {
    #[default]
    Unknown,
    /// They do not abandon their jobs.
    Drains,
    /// They exit at once with this code, even in mid-job.
    Dies { code: i64 },
}

/// What the control loop asks of a pool's reconciler, with the facts from the broker that it needs
/// to get there safely.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct DesiredState {
    pub count: u32,
    /// No start begins once the workers, draining ones included, reach this. With several sizes,
    /// the last start may pass it by less than its weight.
    pub max: u32,
    /// The lower bound in force.
    pub min: u32,
    /// What has been learned so far, by any reconciler of the pool.
    pub signal_response: SignalResponse,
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
    pub fn of(metrics: &Metrics) -> Self {
        Self {
            unacked: metrics
                .in_flight
                .filter(|_| metrics.stats_are_complete())
                .map(|it| it.ceil() as u64),
            longest: metrics.service.map(|service| service.longest_hold()),
            stalled: metrics.stalled_for >= 2.0 * STATS_INTERVAL,
            quiet_for: metrics.quiet_for,
        }
    }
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
