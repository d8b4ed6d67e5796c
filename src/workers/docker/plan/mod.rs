//! Decides which containers to start, stop and remove. It does no I/O and reads no clock.

mod backoff;
mod clean_up;
mod consumers;
mod container;
mod grow;
mod planner;
mod service_stop;
mod shrink;
mod stop_behavior;
mod tracked;

pub(super) use container::{Container, ContainerExit, ContainerPhase, ContainerRole, StoppedBy};
pub(super) use grow::MemoryHeadroom;
pub(super) use planner::{ContainerAction, Planner, PlannerSettings};

#[cfg(test)]
mod tests;
