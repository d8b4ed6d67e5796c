//! The real Docker reconciler on the simulated engine, with a paused clock.

mod compatibility;
mod harness;
mod reconciler;
