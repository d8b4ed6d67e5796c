//! Workers that the operator has deployed, and that outlast their pool.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Settings, Target,
    problem::{Problem, Within},
};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ServiceRef {
    Compose(String),
    /// By its full name, with that of its stack.
    Swarm(String),
    Kubernetes(Workload),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Workload {
    pub kind: WorkloadKind,
    pub name: String,
    /// `None` for that of the kubeconfig's context.
    pub namespace: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum WorkloadKind {
    Deployment,
    StatefulSet,
}

impl WorkloadKind {
    /// As the settings and `kubectl` write it.
    pub fn key(self) -> &'static str {
        match self {
            Self::Deployment => "deployment",
            Self::StatefulSet => "statefulset",
        }
    }
}

impl Target {
    pub fn service_ref(&self) -> Option<ServiceRef> {
        match self {
            Self::Image(_) => None,
            Self::Compose { service } => Some(ServiceRef::Compose(service.clone())),
            Self::Swarm { service } => Some(ServiceRef::Swarm(service.clone())),
            Self::Kubernetes(workload) => Some(ServiceRef::Kubernetes(workload.clone())),
        }
    }

    /// Whether a reload may give a running pool the target `new`.
    ///
    /// Between an image and a Compose service, the workers are replaced as after a restart. After
    /// any other change of service, nothing would manage the pool's current workers.
    pub fn may_change_to(&self, new: &Target) -> bool {
        let workers_are_replaced = matches!(
            (self, new),
            (Self::Image(_), Self::Compose { .. }) | (Self::Compose { .. }, Self::Image(_))
        );
        workers_are_replaced || self.service_ref() == new.service_ref()
    }

    pub fn is_kubernetes(&self) -> bool {
        matches!(self, Self::Kubernetes(_))
    }

    /// Whether the engine is given a count, and itself starts and stops the workers.
    pub fn is_replicated(&self) -> bool {
        matches!(self, Self::Swarm { .. } | Self::Kubernetes(_))
    }
}

impl ServiceRef {
    pub fn name(&self) -> &str {
        match self {
            Self::Compose(name) | Self::Swarm(name) | Self::Kubernetes(Workload { name, .. }) => {
                name
            }
        }
    }
}

impl Settings {
    /// Whether a pool is on Docker or Swarm, or else nothing points to Kubernetes.
    pub fn uses_docker(&self) -> bool {
        self.pools.iter().any(|pool| !pool.target.is_kubernetes())
            || self.pools.is_empty() && self.namespace.is_none()
    }

    /// Fills in the namespaces. A pod whose pools are all on Docker leaves Kubernetes alone.
    pub(super) fn settle_in(&mut self, home: Option<String>) {
        if self.pools.is_empty() || self.pools.iter().any(|pool| pool.target.is_kubernetes()) {
            self.namespace = self.namespace.take().or(home);
        }
        for pool in &mut self.pools {
            if let Target::Kubernetes(Workload { namespace: unnamed @ None, .. }) = &mut pool.target
            {
                unnamed.clone_from(&self.namespace);
            }
        }
    }
}

/// The namespace of the pod that queuepace runs in, if it runs in one.
pub(super) fn home(variables: impl Fn(&str) -> Option<String>) -> Option<String> {
    variables("KUBERNETES_SERVICE_HOST")?;
    let file = "/var/run/secrets/kubernetes.io/serviceaccount/namespace";
    Some(std::fs::read_to_string(file).ok()?.trim().into())
}

impl fmt::Display for ServiceRef {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Compose(service) | Self::Swarm(service) => write!(f, "service `{service}`"),
            Self::Kubernetes(workload) => workload.fmt(f),
        }
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:?} `{}`", self.kind, self.name)
    }
}

/// Workers that are the tasks of a Swarm service.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct SwarmKeys {
    /// As `docker service ls` shows it, such as "shop_worker".
    service: String,
}

impl SwarmKeys {
    pub fn check(self) -> Result<Target, Problem> {
        let allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_');
        if self.service.is_empty() || !self.service.chars().all(allowed) {
            let remedy = "is no name of a service: take one from `docker service ls`";
            return Err(Problem::at("service", format!("`{}` {remedy}", self.service)));
        }
        Ok(Target::Swarm { service: self.service })
    }
}

/// Workers that are the pods of a Deployment or of a StatefulSet.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct KubernetesKeys {
    deployment: Option<String>,
    statefulset: Option<String>,
    /// Default: the file's `namespace`, or else that of the kubeconfig's context.
    namespace: Option<String>,
}

impl KubernetesKeys {
    pub fn check(self) -> Result<Target, Problem> {
        let (kind, name) = match (self.deployment, self.statefulset) {
            (Some(name), None) => (WorkloadKind::Deployment, name),
            (None, Some(name)) => (WorkloadKind::StatefulSet, name),
            _ => return Err(Problem::new("name either a `deployment` or a `statefulset`")),
        };
        let name = object_name(name).within(kind.key())?;
        let namespace = self.namespace.map(object_name).transpose().within("namespace")?;
        Ok(Target::Kubernetes(Workload { kind, name, namespace }))
    }
}

/// A name that Kubernetes allows, and that is thus safe in a path or a selector.
pub(super) fn object_name(name: String) -> Result<String, Problem> {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let allowed = name.chars().all(|c| plain(c) || matches!(c, '-' | '.'));
    if allowed && name.starts_with(plain) && name.ends_with(plain) && name.len() <= 253 {
        return Ok(name);
    }
    Err(Problem::new(format!(
        "`{name}` is no name in Kubernetes: use lower-case letters, digits and `-`, \
         as `kubectl get` shows it"
    )))
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    fn settings(workers: &str, home: Option<&str>) -> Result<Settings, Problem> {
        let text = format!("broker.url = 'amqp://b'\n[pools.p]\nsla = '5s'\n{workers}");
        Settings::from_table(text.parse().unwrap(), Path::new(""), home.map(Into::into))
    }

    #[test]
    fn a_name_that_is_no_plain_name_is_refused_at_its_place() {
        for (workers, place) in [
            ("kubernetes.deployment = '../secrets'", "pools.p.kubernetes.deployment"),
            ("kubernetes = { statefulset = 'w', namespace = '' }", "pools.p.kubernetes.namespace"),
            ("kubernetes = { statefulset = 'w', deployment = 'w' }", "pools.p.kubernetes"),
            ("swarm.service = 'a b'", "pools.p.swarm.service"),
        ] {
            assert_eq!(settings(workers, None).unwrap_err().path.join("."), place);
        }
    }

    #[test]
    fn in_a_pod_only_the_engines_of_the_pools_are_used() {
        let on_docker = settings("docker.image = 'w'", Some("shop")).unwrap();
        assert!(on_docker.uses_docker() && on_docker.namespace.is_none());
        let in_cluster = settings("kubernetes.deployment = 'w'", Some("shop")).unwrap();
        let Target::Kubernetes(workload) = &in_cluster.pools[0].target else { panic!() };
        assert!(!in_cluster.uses_docker() && workload.namespace.as_deref() == Some("shop"));
    }
}
