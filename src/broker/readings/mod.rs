//! Polls the queues, and builds a `BrokerSnapshot` from each poll.
//!
//! `poll` runs the loop. It calls `reader`, which chooses the queues to poll, gets their depth
//! from `depth_probe`, and adds the statistics of the HTTP APIs.

mod depth_probe;
mod poll;
mod queue_state;
mod reader;

pub use poll::{poll_queues, read_queues_once};
