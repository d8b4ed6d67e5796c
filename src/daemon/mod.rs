//! The I/O around the control loop. Nothing is decided here.
//!
//! Background tasks do all the waiting: one of the `pollers` for each broker, one of the
//! `reconcilers` for each pool, the `election` with its `gossip`, `discovery`, `reload` and the
//! `metric_feeds`. The `event_loop` hands what they report to `crate::control`, and passes its
//! outputs on. It never waits for I/O itself, so a slow call for one pool delays no other.

mod context;
mod discovery;
mod election;
mod event_loop;
mod gossip;
mod metric_feeds;
mod pollers;
mod reconcilers;
mod reload;
mod removed_pools;
mod state_file;

pub use context::Connections;
pub use event_loop::{DaemonOptions, run};
pub use reload::SettingsSource;

#[cfg(test)]
mod tests;
