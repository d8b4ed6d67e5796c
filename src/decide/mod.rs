//! Metrics and a policy become a recommendation. Nothing here does I/O or reads a clock.
//!
//! For one pool, the [`Decider`] asks the `calendar` which profile is in force. The profile's SLA
//! (`sla`) and each of its `rules` cast a `vote`, and `combine` turns the votes into one worker
//! count. The `guard` caps an SLA's vote when more workers would not help. Bounds, pauses
//! and overrides are not applied here, but in `control`.

mod calendar;
mod combine;
mod cooldown;
mod decider;
mod guard;
mod input;
mod lint;
mod rules;
mod series;
mod sla;
mod sla_controllers;
mod sliding_window;
mod steady_state;
mod vote;
mod warmup;

pub use combine::Recommendation;
pub use decider::Decider;
pub use guard::ScaleOutGuard;
pub use input::DecisionInput;
pub use lint::lint;
pub use sla::ControllerState;
pub use sla_controllers::ControllerCheckpoint;
pub use steady_state::SteadyState;
pub use warmup::warm_workers;
