//! Where events and figures go: the log, the history, webhooks and Prometheus.

pub mod history;
pub mod log;
pub mod prometheus;
mod reporter;
mod webhook;

pub use history::{Arrivals, History};
pub use reporter::Reporter;
pub use webhook::UndeliveredEvents;
