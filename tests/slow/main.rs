//! Live tests that take too long for every change: `scripts/test --all` runs them.

#[path = "../support/mod.rs"]
mod support;

mod alone;
mod celery_application;
mod cluster;
mod compose_deploys;
mod compose_v1;
mod confined;
mod contract;
mod faults_broker;
mod faults_daemon;
mod faults_engine;
mod faults_leader;
mod faults_workers;
#[cfg(feature = "kubernetes")]
mod kubernetes;
mod leftovers;
mod lifecycle;
mod limits;
mod ownership;
mod swarm;
mod tls;
mod upgrade;
mod versions;
