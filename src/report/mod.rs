//! What a running queuepace shows of itself.

mod access;
mod http;
mod status;

pub use access::{Access, StateDir};
pub use http::serve;
pub use status::{PoolStatus, Status};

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
    Push(Push, oneshot::Sender<Result<(), Refusal>>),
}
