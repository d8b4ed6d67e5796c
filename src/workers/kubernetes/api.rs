//! The calls to the API server, each with a deadline, and with errors fit to show.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use kube::{
    Client, Config, Error,
    api::{ApiResource, DynamicObject, GroupVersionKind},
};
use tokio::{task::spawn_blocking, time::timeout};

use crate::config::WorkloadKind;

pub const DEADLINE: Duration = Duration::from_secs(15);
pub const TOO_SLOW: &str =
    "Kubernetes does not answer in time: check it with `kubectl get --raw /readyz`";
pub const GRANT: &str = "grant it, as the Role in examples/kubernetes/queuepace.yaml does";

/// Objects are read as plain JSON. That keeps the program small, and works with any version.
pub type Api = kube::Api<DynamicObject>;

/// A kind of object: its group, version, name and plural.
#[derive(Clone, Copy)]
pub struct Kind(pub &'static str, pub &'static str, pub &'static str, pub &'static str);

pub const PODS: Kind = Kind("", "v1", "Pod", "pods");
pub const EVENTS: Kind = Kind("", "v1", "Event", "events");
pub const CONFIG_MAPS: Kind = Kind("", "v1", "ConfigMap", "configmaps");
pub const HPAS: Kind =
    Kind("autoscaling", "v2", "HorizontalPodAutoscaler", "horizontalpodautoscalers");
pub const SCALED_OBJECTS: Kind = Kind("keda.sh", "v1alpha1", "ScaledObject", "scaledobjects");
pub const POD_METRICS: Kind = Kind("metrics.k8s.io", "v1beta1", "PodMetrics", "pods");
pub const REVIEWS: Kind =
    Kind("authorization.k8s.io", "v1", "SelfSubjectAccessReview", "selfsubjectaccessreviews");

impl Kind {
    pub fn of(kind: WorkloadKind) -> Self {
        match kind {
            WorkloadKind::Deployment => Self("apps", "v1", "Deployment", "deployments"),
            WorkloadKind::StatefulSet => Self("apps", "v1", "StatefulSet", "statefulsets"),
        }
    }

    pub fn resource(self) -> ApiResource {
        ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(self.0, self.1, self.2), self.3)
    }

    /// An object to create, with `data` beside its metadata.
    pub fn object(self, name: &str, data: serde_json::Value) -> DynamicObject {
        DynamicObject::new(name, &self.resource()).data(data)
    }
}

/// Finds the cluster as `kubectl` does. The causes are left out, as they may quote a token.
pub async fn connect() -> Result<Client> {
    let config = Config::infer().await.ok().context(
        "there is no usable kubeconfig, and no service account of a pod: set KUBECONFIG and try \
         it with `kubectl get pods`, or let the pod mount its token",
    )?;
    // It may run a program that fetches the credentials.
    call(async {
        spawn_blocking(|| Client::try_from(config)).await.map_err(|it| Error::Service(it.into()))?
    })
    .await
}

pub async fn call<T>(request: impl Future<Output = Result<T, Error>>) -> Result<T> {
    timeout(DEADLINE, Box::pin(request)).await.ok().context(TOO_SLOW)?.map_err(explain)
}

/// `None` if the object is gone, or has changed since it was read.
pub async fn unless_overtaken<T>(
    request: impl Future<Output = Result<T, Error>>,
) -> Result<Option<T>> {
    call(async {
        match request.await {
            Err(Error::Api(status)) if matches!(status.code, 404 | 409) => Ok(None),
            outcome => outcome.map(Some),
        }
    })
    .await
}

pub fn explain(error: Error) -> anyhow::Error {
    const NO_LOGIN: &str = "the kubeconfig's credentials cannot be had: \
                            `kubectl get pods` shows why; log in again";
    match error {
        Error::Api(status) if status.code == 401 => anyhow!(
            "Kubernetes refuses the credentials, which may have expired: \
             renew the kubeconfig's token or certificate, and restart queuepace"
        ),
        Error::Api(status) if status.code == 403 && status.message.contains(" cannot ") => {
            anyhow!("Kubernetes says: {}: {GRANT}", status.message)
        }
        Error::Api(status) => anyhow!("Kubernetes says: {}", status.message.trim()),
        Error::Auth(_) => anyhow!(NO_LOGIN),
        Error::Service(cause) if cause.is::<kube::client::AuthError>() => anyhow!(NO_LOGIN),
        error => anyhow!(
            "cannot talk to Kubernetes ({}): check that it runs, and KUBECONFIG or \
             `kubectl config current-context`",
            anyhow::Error::from(error).root_cause()
        ),
    }
}

pub fn text(value: &serde_json::Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn items(value: &serde_json::Value) -> impl Iterator<Item = &serde_json::Value> + Clone {
    value.as_array().into_iter().flatten()
}
