//! Live tests that take too long for every change: `scripts/test --all` runs them.

mod faults_broker;
mod faults_engine;
mod faults_workers;
#[path = "../support/mod.rs"]
mod support;

mod confined;
mod contract;
#[cfg(feature = "kubernetes")]
mod kubernetes;
mod limits;
mod swarm;
mod tls;
mod versions;
