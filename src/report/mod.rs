//! Where events and figures go: the log, the history, webhooks and Prometheus.

pub mod history;
mod journal;
pub mod prometheus;
mod webhook;

pub use history::{Arrivals, History};
pub use journal::Journal;
pub use webhook::Unsent;
