//! The `swarm` and `kubernetes` tables of a pool.

use schemars::JsonSchema;
use serde::Deserialize;

use super::service_ref::{Workload, WorkloadKind};
use crate::config::{
    problem::{Problem, Within},
    workers::Target,
};

/// The longest name that Kubernetes allows for an object.
const MAX_OBJECT_NAME_LENGTH: usize = 253;

/// Workers that are the tasks of a Swarm service.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SwarmKeys {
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
pub struct KubernetesKeys {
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
        let name = check_object_name(name).within(kind.key())?;
        let namespace = self.namespace.map(check_object_name).transpose().within("namespace")?;
        Ok(Target::Kubernetes(Workload { kind, name, namespace }))
    }
}

/// Accepts only a name that Kubernetes allows, which is therefore safe in a URL or a selector.
pub fn check_object_name(name: String) -> Result<String, Problem> {
    let is_alphanumeric = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let has_valid_characters = name.chars().all(|c| is_alphanumeric(c) || matches!(c, '-' | '.'));
    let has_valid_ends = name.starts_with(is_alphanumeric) && name.ends_with(is_alphanumeric);
    if has_valid_characters && has_valid_ends && name.len() <= MAX_OBJECT_NAME_LENGTH {
        return Ok(name);
    }
    Err(Problem::new(format!(
        "`{name}` is no name in Kubernetes: use lower-case letters, digits and `-`, \
         as `kubectl get` shows it"
    )))
}
