//! An autoscaler for RabbitMQ workers.
//!
//! ```text
//! broker ──┐                                    ┌─► workers
//! workers ─┼─► measure ─► decide ─► Decision ───┤
//! sources ─┘   (pure)     (pure)                └─► report
//! ```

pub mod api;
pub mod broker;
pub mod cli;
pub mod config;
pub mod control;
pub mod daemon;
pub mod decide;
pub mod limits;
pub mod measure;
pub mod model;
pub mod net;
pub mod report;
pub mod simulate;
pub mod sources;
#[cfg(test)]
mod testing;
pub mod workers;
