//! What a running queuepace shows of itself.

mod access;
mod control;
mod dashboard;
mod event;
pub mod history;
mod http;
mod journal;
mod prometheus;
mod queries;
mod status;
mod webhook;

pub use access::{Access, StateDir, pass};
pub use control::{Action, Denial, Hold, Receipt, Receipts, Terms};
pub use event::{Alert, Event, Kind, Outcome, word};
pub use history::{Arrivals, History, Point, Record, STEP};
pub use http::serve;
pub use journal::Journal;
pub use queries::{Events, PAGE, Recorded, Search, moment};
pub use status::{Container, PoolStatus, Status, Totals, Workers};
pub use webhook::Unsent;

use tokio::sync::oneshot;

use crate::{
    model::Admission,
    sources::{Push, Refusal},
};

/// What the HTTP API asks of the daemon's loop.
pub enum Request {
    Status(oneshot::Sender<Status>),
    /// `None` if there is no such pool.
    Admission(String, oneshot::Sender<Option<Admission>>),
    /// For one pool or else for all. No hold resumes them.
    Hold(Option<String>, Option<Hold>, oneshot::Sender<Result<Receipts, Denial>>),
    Push(Push, oneshot::Sender<Result<(), Refusal>>),
}
