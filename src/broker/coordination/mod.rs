//! Coordination between the instances of a project: the leader lock, and broadcast messages.

mod leader_lock;
mod peers;

pub use leader_lock::{LeaderLock, LockOutcome};
pub use peers::{publish_to_peers, receive_from_peers};
