//! The control loop on simulated time.

mod alerts;
mod bottlenecks;
mod checkpoints;
mod driver;
mod operators;
mod policy;
mod removed_pools;
mod rules;
mod scaling;
mod simulation;
