//! Runs workers as the tasks of a Swarm service.
//!
//! Swarm has no events for tasks, so it is polled. `cluster` makes one listing for all pools,
//! `observe` turns that listing into each service's replicas, and `scale` writes the replica count.

mod api;
mod cluster;
mod engine;
mod objects;
mod observe;
mod scale;

pub use engine::SwarmEngine;
