//! What the daemon's tasks share.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Result;
use chrono::{DateTime, Utc};

use super::election::Election;
use crate::{
    broker::{Broker, Coordination, QueueSource},
    config::{BrokerName, Settings},
    workers::{Engines, Owner},
};

/// The daemon's clients for the brokers and the engines. The fault simulation supplies its own.
pub struct Connections {
    pub(super) brokers: BTreeMap<BrokerName, Arc<dyn QueueSource>>,
    /// The default broker, which holds the leader lock.
    pub(super) coordination: Arc<dyn Coordination>,
    pub(super) engines: Arc<Engines>,
    pub(super) wall_clock: Box<dyn Fn() -> DateTime<Utc> + Send + Sync>,
}

impl Connections {
    /// Nothing is connected to before it is needed.
    pub fn new(settings: &Settings, owner: &Owner) -> Result<Self> {
        let default_broker = Arc::new(Broker::new(&settings.broker)?);
        let mut brokers = BTreeMap::<_, Arc<dyn QueueSource>>::new();
        for (name, broker) in settings.all_brokers() {
            let source = match name {
                None => default_broker.clone(),
                Some(_) => Arc::new(Broker::new(broker)?),
            };
            brokers.insert(name, source);
        }
        Ok(Self {
            brokers,
            coordination: default_broker,
            engines: Arc::new(Engines::new(owner)),
            wall_clock: Box::new(Utc::now),
        })
    }
}

pub(super) struct TaskContext {
    pub project: String,
    pub dry_run: bool,
    pub connections: Connections,
    /// A dry run takes no part in the election, and so never has a role.
    pub election: Election,
}
