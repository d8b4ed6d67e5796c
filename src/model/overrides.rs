//! An operator's manual control of a pool.

use std::fmt;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::Count;

/// A pause, or a fixed worker count. The API and the state file call it a `hold`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Override {
    /// `None` for a pause.
    pub workers: Option<u32>,
    /// Only a pause may be without an end.
    pub until: Option<DateTime<Utc>>,
    /// The count may exceed `max` and `limits.max_workers`.
    pub above_max: bool,
}

/// Why an override is rejected.
#[derive(Debug, thiserror::Error)]
pub enum OverrideError {
    #[error("there is no pool `{0}`: `queuepace status` lists them")]
    NoPool(String),
    #[error("{0}")]
    Invalid(String),
}

impl fmt::Display for Override {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.workers {
            Some(workers) => write!(f, "held at {}", Count(workers, "worker"))?,
            None => f.write_str("paused")?,
        }
        match self.until {
            Some(until) => write!(f, " until {until}"),
            None => f.write_str(" until resumed"),
        }
    }
}
