//! What Swarm and Kubernetes share: both take a replica count, and start and stop the workers
//! themselves.
//!
//! Each of them implements [`ScaleClient`]. The [`ReplicaReconciler`] reads [`ObservedReplicas`]
//! from the client, has the planner compute a [`ScaleUpdate`], and applies it through the client.

mod cadvisor;
mod check;
mod client;
mod consumers;
mod observed;
mod planner;
mod reconciler;
mod release;
#[cfg(test)]
mod tests;

pub use cadvisor::CadvisorQuery;
pub use check::check;
pub use client::{FenceCheck, NotScalable, ScaleClient};
pub use observed::{ObservedReplicas, RemovalOrder, Replica, ReplicaState, ScaleRecord};
pub use planner::ScaleUpdate;
pub use reconciler::ReplicaReconciler;
pub use release::{release, remaining};
