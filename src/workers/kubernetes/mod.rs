//! Workers as the pods of a Deployment or a StatefulSet.
//!
//! A namespace has one watch for each kind of object, however many pools it has. Of a workload
//! only the scale is written, so its mark is kept in a ConfigMap.

mod api;
mod check;
mod engine;
mod mirror;
mod objects;
mod scale;
mod survey;
mod usage;

pub use engine::KubernetesEngine;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use anyhow::Result;
use kube::Client;
use tokio::sync::watch;

use super::LabelledService;
use crate::config::{ServiceRef, Workload, WorkloadKind};
use api::{Api, CONFIG_MAPS, HPAS, Kind, PODS, SCALED_OBJECTS};
use mirror::Mirror;
use objects::{Controller, Entry, Pod};

/// The name of the ConfigMap.
const MARKS: &str = "queuepace-scaled";

pub struct Kubernetes {
    client: Client,
    namespaces: Mutex<HashMap<String, Arc<Namespace>>>,
}

struct Namespace {
    client: Client,
    name: String,
    wake: watch::Sender<()>,
    deployments: Mirror<Controller>,
    stateful_sets: Mirror<Controller>,
    pods: Mirror<Pod>,
    hpas: Mirror<(String, String)>,
    scaled_objects: Mirror<(String, String)>,
    marks: Mirror<HashMap<String, Entry>>,
    usage: usage::Latest,
}

impl Kubernetes {
    pub async fn connect() -> Result<Self> {
        Ok(Self { client: api::connect().await?, namespaces: Mutex::default() })
    }

    /// The namespace's workloads of one kind with `queuepace.*` annotations.
    pub async fn annotated(
        &self,
        namespace: &str,
        kind: WorkloadKind,
    ) -> Result<Vec<LabelledService>> {
        let labelled = |(name, controller): (&String, &Controller)| {
            let workload = Workload { kind, name: name.clone(), namespace: Some(namespace.into()) };
            LabelledService::new(
                name,
                ServiceRef::Kubernetes(workload),
                controller.annotations.clone(),
            )
        };
        let place = self.namespace(Some(namespace));
        place.controllers(kind).read(|all| all.iter().filter_map(labelled).collect()).await
    }

    fn namespace(&self, name: Option<&str>) -> Arc<Namespace> {
        let name = name.unwrap_or(self.client.default_namespace());
        let new = || Arc::new(Namespace::new(self.client.clone(), name));
        self.namespaces.lock().unwrap().entry(name.into()).or_insert_with(new).clone()
    }
}

impl Namespace {
    fn new(client: Client, name: &str) -> Self {
        let wake = watch::Sender::new(());
        let api = |kind: Kind| Api::namespaced_with(client.clone(), name, &kind.resource());
        let controllers = |kind| Mirror::new(api(Kind::of(kind)), objects::controller, &wake);
        Self {
            deployments: controllers(WorkloadKind::Deployment),
            stateful_sets: controllers(WorkloadKind::StatefulSet),
            pods: Mirror::new(api(PODS), objects::pod, &wake),
            hpas: Mirror::new(api(HPAS), objects::rival, &wake),
            scaled_objects: Mirror::new(api(SCALED_OBJECTS), objects::rival, &wake),
            marks: Mirror::new(api(CONFIG_MAPS), objects::entries, &wake).only(MARKS),
            usage: usage::Latest::default(),
            name: name.into(),
            client,
            wake,
        }
    }

    fn api(&self, kind: Kind) -> Api {
        Api::namespaced_with(self.client.clone(), &self.name, &kind.resource())
    }

    fn controllers(&self, kind: WorkloadKind) -> &Mirror<Controller> {
        match kind {
            WorkloadKind::Deployment => &self.deployments,
            WorkloadKind::StatefulSet => &self.stateful_sets,
        }
    }

    /// With their names.
    async fn pods_of(&self, workload: &Workload) -> Result<Vec<(String, Pod)>> {
        let owner = (workload.kind, workload.name.clone());
        let own = |all: &mirror::Objects<Pod>| {
            let own = all.iter().filter(|(_, pod)| pod.owner == owner);
            own.map(|(name, pod)| (name.clone(), pod.clone())).collect()
        };
        self.pods.read(own).await
    }
}
