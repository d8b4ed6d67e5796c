//! Everything that the control loop knows of the outside world in one tick.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    config::BrokerName,
    model::{BrokerSnapshot, Latest, ObservedWorkers, Resource, ResourceUsage, Role, Warning},
};

pub struct Inputs<'a> {
    /// The broker that was polled. Only its pools are decided in this tick.
    pub broker: &'a BrokerName,
    pub update: &'a BrokerUpdate,
    /// What the engines show of each pool's workers, by the pool's name.
    pub engines: &'a BTreeMap<String, EngineStatus>,
    pub non_broker_metrics: &'a NonBrokerMetrics,
    pub election: &'a ElectionStatus,
    /// How many workers each removed pool has yet to drain. `None` until they have been counted.
    pub removed_pool_workers: &'a [Option<u32>],
    /// Problems with the labels, the settings file, the state folder and the webhooks.
    pub problems: &'a [Warning],
}

/// The result of polling a broker.
pub enum BrokerUpdate {
    Snapshot(BrokerSnapshot),
    /// The connection failed, for this reason.
    Failed(String),
    /// The poll is overdue.
    Silent,
}

impl BrokerUpdate {
    pub fn snapshot(&self) -> Option<&BrokerSnapshot> {
        match self {
            Self::Snapshot(snapshot) => Some(snapshot),
            Self::Failed(_) | Self::Silent => None,
        }
    }
}

/// What an engine shows of one pool.
#[derive(Clone, Default)]
pub struct EngineStatus {
    /// The last observation that succeeded. `None` before the first.
    pub workers: Option<Arc<ObservedWorkers>>,
    /// Why the last observation or reconciliation failed, if it did.
    pub error: Option<String>,
    /// The engine has not answered a request for several seconds.
    pub unresponsive: bool,
}

/// The values that rules need and that do not come from the broker.
#[derive(Default)]
pub struct NonBrokerMetrics {
    /// Pushed metrics and Prometheus queries, by name.
    pub custom: BTreeMap<String, Latest<f64>>,
    /// By the name of the pool.
    pub usage: BTreeMap<String, PoolUsage>,
}

/// What a pool's workers use of their hosts.
pub struct PoolUsage {
    pub workers: Latest<Vec<ResourceUsage>>,
    /// The resources that the pool's engine cannot measure, each with an explanation.
    pub unsupported: Vec<(Resource, String)>,
}

/// This instance's place among the instances of its project.
#[derive(Clone, Default)]
pub struct ElectionStatus {
    /// `None` in a dry run, and until the broker has first answered or failed to.
    pub role: Option<Role>,
    /// This instance is a standby and has not heard from the leader for some time.
    pub leader_silent: bool,
    /// A pool of this instance that the leader does not have.
    pub pool_unknown_to_leader: Option<String>,
}
