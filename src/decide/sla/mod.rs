//! The SLA controller: the fewest workers that keep the promise.
//!
//! Three questions are asked in turn. Do the messages that wait need more workers to meet their
//! `deadline`s? Is a `reserve` needed, because a start takes longer than a message can wait? And
//! if workers are idle, has the pool worked off its starts (`churn`), so that they may go?
//! docs/how-it-decides.md tells the same for users.

mod budget;
mod churn;
mod controller;
mod deadline;
mod plan;
mod reserve;

pub use controller::{ControllerState, SlaController};
