//! What an engine shows of a pool's workers, and what it is asked to do with them.

use std::{fmt, net::IpAddr};

/// A pool's workers in numbers, in capacity units.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Fleet {
    /// The process is up, whether or not it takes messages yet.
    pub running: u32,
    /// Asked for and not up yet.
    pub starting: u32,
    /// Told to stop, and finishing what they hold.
    pub draining: u32,
    /// How many containers make up `running`.
    pub containers: u32,
}

impl Fleet {
    /// The workers that are meant to stay.
    pub fn size(&self) -> u32 {
        self.running + self.starting
    }
}

/// One look at a pool's workers.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Listing {
    pub workers: Vec<Worker>,
    /// The operator stopped the service or took it down, so nothing is started.
    pub stopped: bool,
    pub warnings: Vec<WorkerWarning>,
}

impl Listing {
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

/// What a pool's workers should become, in capacity units.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Order {
    pub count: u32,
    /// Nothing is started beyond this, draining workers included.
    pub max: u32,
    /// How many of the running workers take messages.
    pub working: u32,
    /// The whole pool is known to hold no message.
    pub idle: bool,
    /// There are no fresh readings: workers may be started, and none is stopped.
    pub blind: bool,
}

/// A consumer of the pool's queues, as the broker saw it some seconds ago.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Consumer {
    pub address: IpAddr,
    pub unacked: Option<u64>,
}

/// Something wrong with a pool's workers.
#[derive(Clone, Debug, PartialEq)]
pub enum WorkerWarning {
    /// The engine cannot be reached or refuses; the text has the cause and the remedy.
    Engine(String),
}

impl fmt::Display for WorkerWarning {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Engine(problem) => f.write_str(problem),
        }
    }
}
