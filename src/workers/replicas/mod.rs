//! What Swarm and Kubernetes share: both are given a count, and start and stop workers themselves.
//!
//! An engine shows a `view`, `plan` turns that and an order into a step, and `pool` has the engine
//! take it.

mod cadvisor;
mod check;
mod plan;
mod pool;
mod view;

use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;

pub use cadvisor::CadvisorQuery;
pub use check::check;
pub use plan::Step;
pub use pool::ReplicaPool;
pub use view::{Mark, Removal, Replica, State, View};

use super::LeaderFence;
use crate::{config::ServiceRef, model::Span};

/// One service or workload.
#[async_trait]
pub trait Replicated: Send {
    async fn look(&mut self) -> Result<View>;

    /// Does nothing if the count is no longer that of `seen`: the next look shows why.
    async fn take(&mut self, seen: &View, step: &Step, permit: Permit<'_>) -> Result<()>;

    /// Returns when it is worth looking again. Safe to cancel.
    async fn changed(&mut self);
}

/// The service is missing, or has no count. The text has the remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unfit(pub String);

/// The leave to write, which is asked for just before each write.
#[derive(Clone, Copy)]
pub enum Permit<'a> {
    ToStart(&'a dyn LeaderFence),
    ToStop(&'a dyn LeaderFence),
    Given,
}

impl Permit<'_> {
    pub async fn holds(self) -> bool {
        match self {
            Self::ToStart(fence) => fence.may_start().await,
            Self::ToStop(fence) => fence.may_stop().await,
            Self::Given => true,
        }
    }
}

/// Gives a service back the count that it had, and returns how many workers that drained.
pub async fn release(
    engine: &mut dyn Replicated,
    service: &ServiceRef,
    drain_timeout: Duration,
    say: fn(String),
) -> Result<u32> {
    let first = match engine.look().await {
        Err(error) if error.is::<Unfit>() => {
            say(format!("there is no {service} to scale"));
            return Ok(0);
        }
        outcome => outcome?,
    };
    let mut view = first.clone();
    while view.mark.is_some() {
        engine.take(&view, &plan::way_out(&view, drain_timeout), Permit::Given).await?;
        engine.changed().await;
        view = engine.look().await?;
    }
    let (count, grace) = (view.count, Span(view.grace.as_secs_f64()));
    match first.mark.map(|mark| mark.had) {
        Some(had) if had < count && view.obstacle.is_none() => say(format!(
            "{service} stays at {count} replicas, as a busy one would be killed after {grace}: \
             scale it back to {had} when it is idle"
        )),
        _ => say(format!("{service} is left at {count}")),
    }
    let drained = first.count.saturating_sub(count);
    if drained > 0 {
        say(format!("waiting for its other workers; in {grace} the cluster kills them"));
        while view.replicas.len() > view.count as usize {
            engine.changed().await;
            view = engine.look().await?;
        }
    }
    Ok(drained)
}

/// Counts the replicas that a service still has, draining ones included.
pub async fn remaining(engine: &mut dyn Replicated) -> Result<u32> {
    let fleet = engine.look().await?.listing().fleet();
    Ok(fleet.size() + fleet.draining)
}

#[cfg(test)]
mod tests;
