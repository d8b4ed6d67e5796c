//! Readings become metrics. Nothing here does I/O or reads a clock.
//!
//! A pool's [`QueueObserver`] picks its queues out of each broker snapshot and feeds its
//! [`Estimator`], which produces the pool's [`Metrics`](crate::model::Metrics).

mod arrivals;
mod critical;
mod estimator;
mod flow;
mod histogram;
mod ledger;
mod line;
mod observer;
mod rate;
mod readiness;
mod service;
mod sum;

pub use arrivals::ArrivalAverages;
pub use estimator::{Estimator, EstimatorState};
pub use histogram::LatencyHistogram;
pub use observer::QueueObserver;
