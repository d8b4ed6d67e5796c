//! Decides which containers to start, stop and remove. It does no I/O and reads no clock.

mod backoff;
mod clean_up;
mod consumers;
mod container;
mod exits;
mod grow;
mod on_demand;
mod planner;
mod service_stop;
mod shrink;
mod stop_behavior;
mod tracked;

pub(super) use container::{Container, ContainerExit, ContainerPhase, ContainerRole, StoppedBy};
pub(super) use grow::MemoryHeadroom;
pub(super) use planner::{ContainerAction, Observation, Planner, PlannerSettings};

#[cfg(test)]
mod tests;
