//! Services and workloads that the operator has deployed, and that outlive their pool.

mod keys;
mod namespace;
pub(super) mod service_ref;
#[cfg(test)]
mod tests;

pub(super) use keys::{KubernetesKeys, SwarmKeys, check_object_name};
pub(super) use namespace::pod_namespace;
pub use service_ref::{ServiceRef, Workload, WorkloadKind};
