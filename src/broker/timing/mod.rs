//! Timing reports: the exact critical time (from sent to finished) and service time (from started
//! to finished) of individual messages.
//!
//! There are three timing sources: reports that workers publish (`worker_reports`), the audit
//! copies of NServiceBus and Rebus (`audit`), and Celery's events (`celery`). `subscription` binds
//! a bounded, temporary queue to a source's exchange, so the user's queues receive the same
//! messages as without it. `collector` consumes that queue, and `report_buffer` validates the
//! times and keeps them for the next snapshot.
//!
//! Every timestamp in this module is in seconds since the Unix epoch.

mod audit;
mod celery;
mod collector;
mod parse;
mod report_buffer;
mod subscription;
mod worker_reports;

pub use collector::TimingCollector;
pub use subscription::{subscribe, subscription_queue_name};
