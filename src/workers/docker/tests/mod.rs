//! The real Docker reconciler on the simulated engine, with a paused clock.

mod compatibility;
mod compose;
mod harness;
mod ownership;
mod reconciler;

pub(super) use harness::parse_settings;
