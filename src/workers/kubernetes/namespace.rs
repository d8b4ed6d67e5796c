//! The cached objects of one namespace, which all of its pools share.

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client, api::ApiResource};
use tokio::sync::watch;

use super::{
    autoscaler::{ScaleTargetRef, hpa_resource, scaled_object_resource},
    pod::{PodObject, PodSummary},
    records::ScaleRecordStore,
    reflector::{ByName, Reflector},
    usage::PodMetricsCache,
    workload::{WorkloadObject, WorkloadSummary, workload_resource},
};
use crate::{
    config::{ServiceRef, Workload, WorkloadKind},
    workers::LabelledService,
};

pub struct NamespaceCache {
    pub client: Client,
    pub name: String,
    pub pods: Reflector<PodSummary>,
    pub records: ScaleRecordStore,
    pub metrics: PodMetricsCache,
    deployments: Reflector<WorkloadSummary>,
    stateful_sets: Reflector<WorkloadSummary>,
    hpas: Reflector<ScaleTargetRef>,
    scaled_objects: Reflector<ScaleTargetRef>,
    on_change: watch::Sender<()>,
}

impl NamespaceCache {
    pub fn new(client: Client, name: &str) -> Self {
        let on_change = watch::Sender::new(());
        let workloads = |kind| {
            let api = Api::namespaced_with(client.clone(), name, &workload_resource(kind));
            Reflector::new(api, &on_change)
        };
        let autoscalers = |resource: ApiResource| {
            Reflector::new(Api::namespaced_with(client.clone(), name, &resource), &on_change)
        };
        let pod_api = Api::namespaced_with(client.clone(), name, &pod_resource());
        Self {
            name: name.into(),
            pods: Reflector::new(pod_api, &on_change),
            records: ScaleRecordStore::new(Api::namespaced(client.clone(), name), &on_change),
            metrics: PodMetricsCache::new(client.clone(), name),
            deployments: workloads(WorkloadKind::Deployment),
            stateful_sets: workloads(WorkloadKind::StatefulSet),
            hpas: autoscalers(hpa_resource()),
            scaled_objects: autoscalers(scaled_object_resource()),
            client,
            on_change,
        }
    }

    /// The receiver is notified whenever a cached object of any kind changes.
    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.on_change.subscribe()
    }

    pub fn pod_api(&self) -> Api<PodObject> {
        Api::namespaced_with(self.client.clone(), &self.name, &pod_resource())
    }

    pub fn workload_api(&self, kind: WorkloadKind) -> Api<WorkloadObject> {
        Api::namespaced_with(self.client.clone(), &self.name, &workload_resource(kind))
    }

    pub fn workloads(&self, kind: WorkloadKind) -> &Reflector<WorkloadSummary> {
        match kind {
            WorkloadKind::Deployment => &self.deployments,
            WorkloadKind::StatefulSet => &self.stateful_sets,
        }
    }

    pub async fn find_workload(&self, workload: &Workload) -> Result<Option<WorkloadSummary>> {
        self.workloads(workload.kind).read(|workloads| workloads.get(&workload.name).cloned()).await
    }

    /// Returns the workloads of one kind that have `queuepace.*` annotations.
    pub async fn annotated_workloads(&self, kind: WorkloadKind) -> Result<Vec<LabelledService>> {
        let to_service = |(name, summary): (&String, &WorkloadSummary)| {
            let workload =
                Workload { kind, name: name.clone(), namespace: Some(self.name.clone()) };
            LabelledService::new(
                name,
                ServiceRef::Kubernetes(workload),
                summary.annotations.clone(),
            )
        };
        self.workloads(kind)
            .read(|workloads| workloads.iter().filter_map(to_service).collect())
            .await
    }

    pub async fn pods_of(&self, workload: &Workload) -> Result<Vec<PodSummary>> {
        let select = |pods: &ByName<PodSummary>| {
            pods.values().filter(|pod| pod.belongs_to(workload)).cloned().collect()
        };
        self.pods.read(select).await
    }

    /// Returns a message about another autoscaler that scales the workload, if there is one.
    pub async fn competing_autoscaler(&self, workload: &Workload) -> Result<Option<String>> {
        let find_name = |targets: &ByName<ScaleTargetRef>| {
            let (name, _) = targets.iter().find(|(_, target)| target.refers_to(workload))?;
            Some(name.clone())
        };
        // A ScaledObject is reported before its HPA, because KEDA would recreate a deleted HPA.
        for (kind, autoscalers) in [("ScaledObject", &self.scaled_objects), ("HPA", &self.hpas)] {
            if let Some(name) = autoscalers.read(find_name).await? {
                return Ok(Some(format!(
                    "the {kind} `{name}` scales {workload} too, so queuepace leaves it alone: \
                     run `kubectl -n {} delete {} {name}`",
                    self.name,
                    kind.to_lowercase(),
                )));
            }
        }
        Ok(None)
    }
}

fn pod_resource() -> ApiResource {
    ApiResource::erase::<Pod>(&())
}
