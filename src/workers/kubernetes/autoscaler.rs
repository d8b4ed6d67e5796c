//! Other autoscalers that may compete with queuepace: HPAs and KEDA's ScaledObjects.

use k8s_openapi::api::autoscaling::v2::HorizontalPodAutoscaler;
use kube::{
    ResourceExt,
    api::{ApiResource, GroupVersionKind, NotUsed, Object},
};
use serde::Deserialize;

use super::reflector::ObjectSummary;
use crate::config::Workload;

const KEDA_PAUSED: &str = "autoscaling.keda.sh/paused";
/// With this annotation, KEDA holds the workload at a fixed count, so it still competes.
const KEDA_PAUSED_REPLICAS: &str = "autoscaling.keda.sh/paused-replicas";

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AutoscalerSpec {
    scale_target_ref: ScaleTargetRef,
}

/// The workload that an HPA or a ScaledObject scales.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct ScaleTargetRef {
    /// A ScaledObject may omit the kind, which then defaults to Deployment.
    kind: Option<String>,
    name: String,
}

impl ScaleTargetRef {
    pub fn refers_to(&self, workload: &Workload) -> bool {
        let kind = self.kind.as_deref().unwrap_or("Deployment");
        kind.eq_ignore_ascii_case(workload.kind.key()) && self.name == workload.name
    }
}

impl ObjectSummary for ScaleTargetRef {
    type Object = Object<Option<AutoscalerSpec>, NotUsed>;

    /// Skips an autoscaler that is paused.
    fn from_object(autoscaler: &Self::Object) -> Option<Self> {
        let annotations = autoscaler.annotations();
        let is_paused = annotations.get(KEDA_PAUSED).is_some_and(|value| value == "true");
        if is_paused && !annotations.contains_key(KEDA_PAUSED_REPLICAS) {
            return None;
        }
        Some(autoscaler.spec.as_ref()?.scale_target_ref.clone())
    }
}

pub fn hpa_resource() -> ApiResource {
    ApiResource::erase::<HorizontalPodAutoscaler>(&())
}

pub fn scaled_object_resource() -> ApiResource {
    let kind = GroupVersionKind::gvk("keda.sh", "v1alpha1", "ScaledObject");
    ApiResource::from_gvk_with_plural(&kind, "scaledobjects")
}
