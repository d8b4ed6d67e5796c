//! The connection to a swarm, and the one listing of services and tasks that all pools share.

use std::{
    collections::{BTreeMap, HashSet},
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use anyhow::Result;
use tokio::time::Instant;

use super::{api::SwarmApi, observe::observe_service};
use crate::{
    config::ServiceRef,
    workers::{
        LabelledService,
        replicas::{NotScalable, ObservedReplicas},
        single_flight::{LastChange, SingleFlightCache},
    },
};

/// How soon queuepace notices that the Docker engine has joined a swarm.
const MEMBERSHIP_MAX_AGE: Duration = Duration::from_secs(30);

pub struct SwarmCluster {
    pub api: SwarmApi,
    /// The names of the services to list. A name is dropped along with its last subscriber.
    subscriptions: Mutex<Vec<Weak<str>>>,
    snapshot: SingleFlightCache<Arc<SwarmSnapshot>>,
    last_change: LastChange,
    is_in_swarm: SingleFlightCache<bool>,
}

/// The state of every subscribed service at one time.
pub struct SwarmSnapshot {
    pub taken_at: Instant,
    /// By the name of the service.
    pub services: BTreeMap<Arc<str>, Result<ObservedReplicas, NotScalable>>,
}

impl SwarmCluster {
    pub async fn connect() -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            api: SwarmApi::connect().await?,
            subscriptions: Mutex::default(),
            snapshot: SingleFlightCache::default(),
            last_change: LastChange::default(),
            is_in_swarm: SingleFlightCache::default(),
        }))
    }

    /// Includes the service in every later snapshot, for as long as the returned name is kept.
    pub fn subscribe(&self, service: &str) -> Arc<str> {
        let name = Arc::from(service);
        self.subscriptions.lock().unwrap().push(Arc::downgrade(&name));
        self.invalidate_snapshot();
        name
    }

    pub fn invalidate_snapshot(&self) {
        self.last_change.record();
    }

    pub async fn snapshot(&self, max_age: Duration) -> Result<Arc<SwarmSnapshot>> {
        self.snapshot.get(self.last_change.at(), max_age, || self.take_snapshot()).await
    }

    /// Returns the stack's services that have `queuepace.*` labels. Each pool is named as its
    /// service is in the stack file, without the stack's prefix.
    pub async fn labelled_services(&self, stack: &str) -> Result<Vec<LabelledService>> {
        // An engine outside a swarm would log an error for each listing of services.
        if !self.is_in_swarm.get(None, MEMBERSHIP_MAX_AGE, || self.api.is_in_swarm()).await? {
            return Ok(Vec::new());
        }
        let prefix = format!("{stack}_");
        let services = self.api.services_of_stack(stack).await?;
        let labelled = services.into_iter().filter_map(|service| {
            let full_name = &service.spec.name;
            let pool = full_name.strip_prefix(&prefix).unwrap_or(full_name);
            LabelledService::new(pool, ServiceRef::Swarm(full_name.clone()), service.spec.labels?)
        });
        Ok(labelled.collect())
    }

    fn subscribed_names(&self) -> Vec<Arc<str>> {
        let mut subscriptions = self.subscriptions.lock().unwrap();
        subscriptions.retain(|name| name.strong_count() > 0);
        subscriptions.iter().filter_map(Weak::upgrade).collect()
    }

    async fn take_snapshot(&self) -> Result<Arc<SwarmSnapshot>> {
        let names = self.subscribed_names();
        let name_filter = Vec::from_iter(names.iter().map(|name| &**name));
        let listed = self.api.services_by_name(&name_filter).await?;
        let mut tasks = Vec::new();
        let mut live_nodes = HashSet::new();
        if !listed.is_empty() {
            tasks = self.api.tasks_of(&listed).await?;
            let nodes = self.api.nodes().await?;
            live_nodes.extend(nodes.into_iter().filter(|node| !node.is_down()).map(|node| node.id));
        }

        let mut services = BTreeMap::new();
        for name in names {
            let observed = match listed.iter().find(|service| service.spec.name == *name) {
                Some(service) => observe_service(service, &tasks, &live_nodes),
                None => Err(no_such_service(&name)),
            };
            services.insert(name, observed);
        }
        Ok(Arc::new(SwarmSnapshot { taken_at: Instant::now(), services }))
    }
}

pub fn no_such_service(name: &str) -> NotScalable {
    NotScalable(format!(
        "the swarm has no service `{name}`: deploy it, or take its name from `docker service ls`"
    ))
}
