//! Workers as the tasks of a Swarm service.
//!
//! Swarm has no events for tasks, so it is polled: one listing serves all pools.

mod api;
mod engine;
mod survey;

pub use engine::SwarmEngine;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use anyhow::{Result, anyhow};
use async_trait::async_trait;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until};

use super::{
    LabelledService, STACK,
    docker::api::Api,
    replicas::{Permit, Replicated, State, Step, Unfit, View},
    single_flight::{LastChange, SingleFlightCache},
};
use crate::config::ServiceRef;
use survey::{MARK, REPLICAS, text};

/// The time between two listings, while tasks come or go and while they do not.
const BUSY_TICK: Duration = Duration::from_secs(1);
const QUIET_TICK: Duration = Duration::from_secs(3);
/// How soon it is noticed that the engine has joined a swarm.
const JOIN_TICK: Duration = Duration::from_secs(30);
/// How often an update is tried that others keep overtaking.
const TRIES: usize = 3;

pub struct Swarm {
    api: Api,
    /// The services that are followed, for as long as they are.
    names: Mutex<Vec<Weak<str>>>,
    listing: SingleFlightCache<Arc<Listing>>,
    changed: LastChange,
    in_swarm: SingleFlightCache<bool>,
}

struct Listing {
    at: Instant,
    views: BTreeMap<Arc<str>, Result<View, Unfit>>,
}

impl Swarm {
    pub async fn connect() -> Result<Arc<Self>> {
        let (names, listing, changed, in_swarm) = Default::default();
        Ok(Arc::new(Self { api: Api::connect().await?, names, listing, changed, in_swarm }))
    }

    pub fn service(self: &Arc<Self>, name: &str) -> Box<dyn Replicated> {
        let name = Arc::from(name);
        self.names.lock().unwrap().push(Arc::downgrade(&name));
        self.changed.record();
        Box::new(Service { swarm: self.clone(), name, due: Instant::now() })
    }

    /// The stack's services with `queuepace.*` labels. A pool's name is that in the stack file.
    pub async fn labelled(&self, stack: &str) -> Result<Vec<LabelledService>> {
        // A plain engine would log an error for each listing.
        if !self.in_swarm.get(None, JOIN_TICK, || api::in_swarm(&self.api)).await? {
            return Ok(Vec::new());
        }
        let filters = json!({ "label": [format!("{STACK}={stack}")] });
        let services = api::list(&self.api, "services", filters).await?;
        let labelled = services.into_iter().filter_map(|mut service| {
            let labels = serde_json::from_value(service["Spec"]["Labels"].take()).ok()?;
            let full = text(&service["Spec"]["Name"]);
            let name = full.strip_prefix(&format!("{stack}_")).unwrap_or(full);
            LabelledService::new(name, ServiceRef::Swarm(full.into()), labels)
        });
        Ok(labelled.collect())
    }

    async fn list(&self) -> Result<Arc<Listing>> {
        let mut names = Vec::new();
        self.names.lock().unwrap().retain(|name| name.upgrade().map(|it| names.push(it)).is_some());
        let [services, tasks, lost] = self.fetch(&names).await?;
        let view = |name: &str| {
            survey::view(named(&services, name)?, &tasks, &lost).ok_or(Unfit(format!(
                "service `{name}` is global or a job, and has no count to scale: \
                 deploy it with `mode: replicated`"
            )))
        };
        let views = names.iter().map(|name| (name.clone(), view(name))).collect();
        Ok(Arc::new(Listing { views, at: Instant::now() }))
    }

    /// The services, their tasks, and the ids of the nodes that are down.
    async fn fetch(&self, names: &[Arc<str>]) -> Result<[Vec<Value>; 3]> {
        let services = self.services(names).await?;
        // An empty filter would match every task.
        if services.is_empty() {
            return Ok(Default::default());
        }
        let ids = Vec::from_iter(services.iter().map(|service| &service["ID"]));
        let tasks = api::list(&self.api, "tasks", json!({ "service": ids })).await?;
        let nodes = api::list(&self.api, "nodes", json!({})).await?;
        let up = |id: &&Value| {
            nodes.iter().any(|it| it["ID"] == **id && it["Status"]["State"] != "down")
        };
        let lost = tasks.iter().map(|task| &task["NodeID"]).filter(|id| !up(id)).cloned().collect();
        Ok([services, tasks, lost])
    }

    /// With those whose names only begin so. A listing fills in no defaults, as an inspection may.
    async fn services(&self, names: &[Arc<str>]) -> Result<Vec<Value>> {
        let names = Vec::from_iter(names.iter().map(|name| &**name));
        api::list(&self.api, "services", json!({ "name": names })).await
    }
}

fn named<'a>(services: &'a [Value], name: &str) -> Result<&'a Value, Unfit> {
    services.iter().find(|service| service["Spec"]["Name"] == name).ok_or_else(|| {
        Unfit(format!("the swarm has no service `{name}`: deploy it, or take its name from `docker service ls`"))
    })
}

struct Service {
    swarm: Arc<Swarm>,
    name: Arc<str>,
    /// Counted from a listing, so that all pools wake together and share the next.
    due: Instant,
}

#[async_trait]
impl Replicated for Service {
    async fn look(&mut self) -> Result<View> {
        self.due = Instant::now() + QUIET_TICK;
        let Swarm { listing, changed, .. } = &*self.swarm;
        let listing = listing.get(changed.at(), BUSY_TICK, || self.swarm.list()).await?;
        let view = listing.views[&self.name].clone()?;
        let at_rest = view.replicas.len() == view.count as usize
            && view.replicas.iter().all(|replica| replica.state == State::Running);
        self.due = listing.at + if at_rest { QUIET_TICK } else { BUSY_TICK };
        Ok(view)
    }

    async fn take(&mut self, seen: &View, step: &Step, permit: Permit<'_>) -> Result<()> {
        for _ in 0..TRIES {
            let services = self.swarm.services(std::slice::from_ref(&self.name)).await?;
            let mut service = named(&services, &self.name)?.clone();
            let same = survey::view(&service, &[], &[]).is_some_and(|now| {
                (now.count, now.mark, &now.obstacle) == (seen.count, seen.mark, &seen.obstacle)
            });
            let Some(count) = service.pointer_mut(REPLICAS).filter(|_| same) else { break };
            if let Some(obstacle) = &seen.obstacle {
                return Err(anyhow!("{obstacle}"));
            }
            *count = step.count.into();
            let labels = &mut service["Spec"]["Labels"];
            match step.mark {
                Some(mark) => labels[MARK] = json!(mark).to_string().into(),
                None => drop(labels.as_object_mut().map(|labels| labels.remove(MARK))),
            }
            if !permit.holds().await {
                return Ok(());
            }
            if api::update(&self.swarm.api, &service).await? {
                break;
            }
        }
        self.swarm.changed.record();
        self.due = Instant::now() + BUSY_TICK / 4;
        Ok(())
    }

    async fn changed(&mut self) {
        sleep_until(self.due).await;
    }
}
