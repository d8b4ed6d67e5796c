//! A simulated Docker engine for tests on tokio's paused clock.
//!
//! [`SimulatedHost`] is the engine with its containers and events. It does not simulate the
//! programs in the containers: a test reads their [`ProcessEvent`]s, and decides when they exit.
//! Each simulated queuepace process reaches the host through a [`SimulatedApi`] of its own, whose
//! [`RequestHook`] lets the test check, delay or drop its requests.
//!
//! The status codes, events and latencies are those of Docker 20.10 with a bridge network. Restart
//! policies, paused containers, networks and registries are not simulated.

mod api;
mod container;
mod host;
mod operator;

pub use api::{DockerRequest, RequestHook, SimulatedApi};
pub use container::ProcessTree;
pub use host::{EngineHealth, ProcessEvent, SimulatedHost};
