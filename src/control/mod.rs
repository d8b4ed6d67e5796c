//! The control loop of all pools. It does no I/O and reads no clock, so the daemon, `simulate`
//! and the tests run the same loop. `what_if` applies the same rules and limits just once.
//!
//! [`ControlLoop::tick`] takes the time and [`Inputs`], and returns [`Outputs`]. For each `pool` of
//! the broker that was polled, a tick:
//!
//! 1. measures the queues (`crate::measure`);
//! 2. gets the policy's recommendation (`scaler`, `crate::decide`);
//! 3. turns that into a decision, with all `limits`, `overrides` and this instance's `role`;
//! 4. outputs the desired state of the workers, with events, `warnings`, `alerts` and the records
//!    for the history (`recorder`, `checkpoint`).

mod alerts;
mod broker_health;
mod checkpoint;
mod control_loop;
mod inputs;
mod limits;
mod outputs;
mod overrides;
mod pool;
mod recorder;
mod role;
mod rule_metrics;
mod scale_event;
mod scaler;
mod shared_limit;
mod status;
mod unclaimed;
mod warnings;
mod what_if;

pub use alerts::AlertKey;
pub use checkpoint::PoolCheckpoint;
pub use control_loop::{ControlLoop, ProjectSettings, SavedState};
pub use inputs::{BrokerUpdate, ElectionStatus, EngineStatus, Inputs, NonBrokerMetrics, PoolUsage};
pub use outputs::{DesiredStateUpdate, Outputs};
pub use overrides::OverrideTable;
pub use scaler::PoolScaler;
pub use unclaimed::MAX_CHECKPOINT_AGE;
pub use what_if::what_if;

#[cfg(test)]
mod tests;
