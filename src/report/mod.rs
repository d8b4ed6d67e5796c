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
pub use control::{Action, Denial, Hold, Receipt, Terms};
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
    /// `None` resumes the pool.
    Hold(String, Option<Hold>, oneshot::Sender<Result<Receipt, Denial>>),
    Push(Push, oneshot::Sender<Result<(), Refusal>>),
}
