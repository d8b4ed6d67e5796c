//! Decides which engines the settings use, and which Kubernetes namespace is the default.

use crate::config::{Settings, Target};

const POD_NAMESPACE_FILE: &str = "/var/run/secrets/kubernetes.io/serviceaccount/namespace";

impl Settings {
    /// Whether a pool runs on Docker or Swarm. Without any pool, Docker is searched for labelled
    /// services unless the settings name a Kubernetes namespace.
    pub fn uses_docker(&self) -> bool {
        if self.pools.is_empty() {
            return self.namespace.is_none();
        }
        self.pools.iter().any(|pool| !pool.target.is_kubernetes())
    }

    /// Fills in the default namespace of the project and of each workload.
    ///
    /// `pod_namespace` is the namespace of queuepace's own pod. It is ignored if all pools run on
    /// Docker or Swarm, so that queuepace then makes no request to Kubernetes.
    pub(in crate::config) fn apply_default_namespace(&mut self, pod_namespace: Option<String>) {
        let may_use_kubernetes =
            self.pools.is_empty() || self.pools.iter().any(|pool| pool.target.is_kubernetes());
        if may_use_kubernetes && self.namespace.is_none() {
            self.namespace = pod_namespace;
        }
        for pool in &mut self.pools {
            if let Target::Kubernetes(workload) = &mut pool.target
                && workload.namespace.is_none()
            {
                workload.namespace.clone_from(&self.namespace);
            }
        }
    }
}

/// Returns the namespace of the pod that queuepace runs in, if it runs in a pod.
pub fn pod_namespace(variables: impl Fn(&str) -> Option<String>) -> Option<String> {
    // The kubelet sets this variable in every pod.
    variables("KUBERNETES_SERVICE_HOST")?;
    let namespace = std::fs::read_to_string(POD_NAMESPACE_FILE).ok()?;
    Some(namespace.trim().into())
}
