//! The engines that run workers: Docker, Swarm and Kubernetes.
//!
//! Each implements [`Engine`], and gives every pool a [`Reconciler`]. [`Engines`] routes each call
//! to the engine of its pool.

mod discovery;
pub(crate) mod docker;
mod engine;
mod engines;
mod fingerprint;
#[cfg(feature = "kubernetes")]
mod kubernetes;
mod labelled;
mod lifecycle;
#[cfg(any(test, not(feature = "kubernetes")))]
mod missing;
mod owner;
mod reconciler;
// Only Kubernetes uses some parts of this module.
#[cfg_attr(not(feature = "kubernetes"), allow(dead_code, unused_imports))]
mod replicas;
mod single_flight;
mod swarm;

pub use discovery::{DiscoveredPools, discover_pools};
pub use docker::{Docker, DockerEngine, FoundOwner};
pub use engine::{ConsumerList, Engine, ProgressFn};
pub use engines::Engines;
pub use fingerprint::Fingerprint;
use labelled::STACK_LABEL;
pub use labelled::{Discovery, LabelledService};
pub use owner::{FormerNames, Identity, Owner};
pub use reconciler::{ConsumerLookup, LeaderFence, Reconciler};
