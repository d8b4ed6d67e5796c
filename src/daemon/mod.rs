//! The I/O around the control loop. No worker count is decided here.
//!
//! Background tasks do all the waiting: one of the `pollers` for each broker, one of the
//! `reconcilers` for each pool, the `election` with its `gossip`, `discovery`, `reload` and the
//! `metric_feeds`. The `event_loop` hands what they report to `crate::control`, and passes its
//! outputs on. It never waits for I/O itself, so a slow call for one pool delays no other.
//!
//! With several instances, `peers` keeps what the others report. From that follow the `handover` of
//! the lead to a standby that is better able to act, and the `migration` of workers between hosts.

mod context;
mod discovery;
mod election;
mod event_loop;
mod gossip;
mod handover;
mod instance_report;
mod metric_feeds;
mod migration;
mod peers;
mod pollers;
mod reconciler_task;
mod reconcilers;
mod reload;
mod remote_workers;
mod removed_pools;
mod startup;
mod state_file;
mod tasks;

pub use context::Connections;
pub use reload::SettingsSource;
pub use startup::{DaemonOptions, run};

#[cfg(test)]
mod host_tests;
#[cfg(test)]
mod tests;
