//! A simulated queue and workers around the daemon's own control loop.

mod load;
mod outcome;
mod pattern;
mod plot;
mod run;
mod scaler;
mod trace;
mod trace_file;
mod world;

pub use load::{Load, Message, TICK};
pub use outcome::Outcome;
pub use pattern::Pattern;
pub use plot::Plot;
pub use run::{run, smallest_fixed};
#[cfg(test)]
pub(crate) use scaler::unnamed_workers;
pub use scaler::{FixedScaler, QueuepaceScaler, Scaler};
pub use trace::{Replay, Trace};
pub use world::{Counting, QueueTotals, Setup, World};
