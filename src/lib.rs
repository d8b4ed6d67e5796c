//! An autoscaler for RabbitMQ workers.
//!
//! ```text
//! broker ──┐                                    ┌─► workers
//! workers ─┼─► measure ─► decide ─► Decision ───┤
//! sources ─┘   (pure)     (pure)                └─► report
//! ```

pub mod config;
pub mod decide;
pub mod measure;
pub mod model;
pub mod workers;
