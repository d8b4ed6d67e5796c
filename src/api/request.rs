//! What the HTTP server asks of the daemon's loop.

use tokio::sync::oneshot;

use super::OverrideResults;
use crate::{
    model::{Admission, Override, OverrideError, Status},
    sources::{Push, PushError},
};

pub enum Request {
    Status {
        reply: oneshot::Sender<Status>,
    },
    /// Whether every task that scaling needs is making progress.
    Health {
        reply: oneshot::Sender<bool>,
    },
    Admission {
        pool: String,
        /// `None` if there is no such pool.
        reply: oneshot::Sender<Option<Admission>>,
    },
    SetOverride {
        /// `None` for all pools.
        pool: Option<String>,
        /// `None` resumes scaling.
        value: Option<Override>,
        reply: oneshot::Sender<Result<OverrideResults, OverrideError>>,
    },
    Push {
        push: Push,
        reply: oneshot::Sender<Result<(), PushError>>,
    },
}
