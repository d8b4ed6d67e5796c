//! Leader and standby.

use std::fmt;

use serde::{Deserialize, Serialize};

/// An instance's role among the instances of its project.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Leader,
    Standby,
    /// The broker's user lacks the permission for the lock, so the instance acts without it.
    Alone,
    /// The instance cannot reach the broker that has the lock, and was not a standby before that.
    CutOff,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Leader => "this instance leads",
            Self::Standby => "this instance stands by, and takes over when the leader ends",
            Self::Alone => {
                "this instance acts without the leader lock, so run no second one, or give the \
                 user all three permissions on ^queuepace\\."
            }
            Self::CutOff => "the leader lock is out of reach, so no worker is stopped",
        })
    }
}
