//! References to deployed services. They are stored in `state.json`, so their serialized form must
//! stay the same.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ServiceRef {
    Compose(String),
    /// The full name of the service, including the prefix of its stack.
    Swarm(String),
    Kubernetes(Workload),
}

/// A Deployment or a StatefulSet.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Workload {
    pub kind: WorkloadKind,
    pub name: String,
    /// `None` selects the namespace of the kubeconfig's context.
    pub namespace: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum WorkloadKind {
    Deployment,
    StatefulSet,
}

impl WorkloadKind {
    /// The name of the kind in the settings and on the command line of `kubectl`.
    pub fn key(self) -> &'static str {
        match self {
            Self::Deployment => "deployment",
            Self::StatefulSet => "statefulset",
        }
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
