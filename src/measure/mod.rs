//! Readings become metrics. Nothing here does I/O or reads a clock.
//!
//! A pool's [`QueueObserver`] picks its queues out of each broker snapshot, adds them up
//! (`aggregator`) and feeds the total to its [`Estimator`]. The estimator produces the pool's
//! [`Metrics`](crate::model::Metrics) in these steps:
//!
//! 1. `counters` turns the broker's totals into the deliveries and acks since the last reading;
//! 2. `readiness` works out which workers are consuming, and how long they took to start;
//! 3. `flow` infers when messages arrived and how long they waited, with a model of the queue
//!    (`fifo`), and `service_time` learns how long a worker takes for a message;
//! 4. `arrivals` and `critical_time` derive rates and percentiles from those results.
//!
//! A message's *wait* lasts until a worker starts to process it, and its *service time* from then
//! until it is finished. Its *critical time* is the sum of the two, which is what an SLA limits.

mod aggregator;
mod arrivals;
mod counters;
mod critical_time;
mod estimator;
mod fifo;
mod flow;
mod histogram;
mod observer;
mod rate;
mod readiness;
mod service_time;
mod turnover;

pub use arrivals::ArrivalAverages;
pub use estimator::{Estimator, EstimatorState};
pub use histogram::LatencyHistogram;
pub use observer::QueueObserver;
