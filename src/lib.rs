//! An autoscaler for RabbitMQ workers. docs/architecture.md is the guide to this code.
//!
//! ```text
//! broker ──┐             ┌───── control (pure) ──────┐             ┌─► workers
//! workers ─┼─► daemon ─► │ measure ► decide ► limits │ ─► daemon ─►├─► report
//! sources ─┘    (I/O)    └───────────────────────────┘    (I/O)    └─► api
//! ```
//!
//! The library is not a stable interface. It exports only what the program, the benchmarks, the
//! integration tests and the fuzz targets use, so that the compiler reports other unused code.

mod api;
mod broker;
mod cli;
mod config;
mod control;
mod daemon;
mod decide;
mod limits;
mod measure;
mod model;
mod net;
mod report;
mod simulate;
mod sources;
mod supervisor;
#[cfg(test)]
mod testing;
mod workers;

pub use broker::QueueSelector;
pub use cli::main;
pub use config::{CustomMetrics, Date, File, Flags, Policy, Rule, ServiceRef, pool_from_labels};
pub use control::{PoolScaler, what_if};
pub use decide::{DecisionInput, ScaleOutGuard, lint};
pub use limits::REPORT;
pub use measure::Estimator;
pub use model::{
    Cohort, Counters, CriticalTimeSource, Event, EventKind, Fleet, HistoryRecord, MAX_MESSAGE_AGE,
    Metrics, Now, QueueReading, QueueStats, Reason, Rounded, SERIES_STEP, ScaleOutcome, Seconds,
    SeriesPoint, ServiceModel, Sla, SlaReason, Span, Time, TimingReport, Warning, parse_duration,
};
pub use report::history::{Arrivals, EventFilter, HistoryReader, Store};
pub use simulate::{
    Counting, FixedScaler, Load, Message, Outcome, Pattern, QueueTotals, QueuepaceScaler, Replay,
    Scaler, Setup, Trace, World, run as run_simulation, smallest_fixed,
};
