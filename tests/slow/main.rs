//! Live tests that take too long for every change: `scripts/test --all` runs them.

#[path = "../support/mod.rs"]
mod support;

mod contract;
#[cfg(feature = "kubernetes")]
mod kubernetes;
mod swarm;
