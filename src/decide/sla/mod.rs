//! The SLA controller: the fewest workers that meet the SLA.
//!
//! Three questions are asked in turn. Do the messages that wait need more workers to meet their
//! `deadline`s? Is a `reserve` needed, because a start takes longer than a message can wait? And
//! if workers are idle, have they run long enough to justify their starts (`churn`)? The error
//! `budget` sets the safety margin for all three. docs/how-it-decides.md explains this for users.

mod budget;
mod churn;
mod controller;
mod deadline;
mod parameters;
mod reserve;

pub use controller::ControllerState;
pub(super) use controller::SlaController;
