//! Hands a service back to the operator, when its pool is removed or on `queuepace down`.

use std::time::Duration;

use anyhow::Result;

use super::{FenceCheck, NotScalable, ScaleClient, ScaleUpdate};
use crate::{config::ServiceRef, model::Span, workers::ProgressFn};

/// Restores the service's original replica count if that is safe, and waits for the surplus
/// replicas to exit. Returns how many workers were drained.
pub async fn release(
    client: &mut dyn ScaleClient,
    service: &ServiceRef,
    drain_timeout: Duration,
    progress: ProgressFn,
) -> Result<u32> {
    let initial = match client.observe().await {
        Ok(observed) => observed,
        Err(error) if error.is::<NotScalable>() => {
            progress(format!("there is no {service} to scale"));
            return Ok(0);
        }
        Err(error) => return Err(error),
    };
    // An update is skipped after a concurrent change, so repeat it until the record is gone.
    let mut observed = initial.clone();
    while observed.record.is_some() {
        let update = ScaleUpdate::for_release(&observed, drain_timeout);
        client.apply(&observed, &update, FenceCheck::Skip).await?;
        client.changed().await;
        observed = client.observe().await?;
    }

    let count = observed.count;
    let grace_period = Span(observed.grace_period.as_secs_f64());
    match initial.record.map(|record| record.original_count) {
        Some(original_count) if original_count < count && observed.blocked_by.is_none() => {
            progress(format!(
                "{service} stays at {count} replicas, as a busy one would be killed after \
                 {grace_period}: scale it back to {original_count} when it is idle"
            ));
        }
        _ => progress(format!("{service} is left at {count}")),
    }

    let drained = initial.count.saturating_sub(count);
    if drained > 0 {
        progress(format!(
            "waiting for its other workers; in {grace_period} the cluster kills them"
        ));
        while observed.replicas.len() > observed.count as usize {
            client.changed().await;
            observed = client.observe().await?;
        }
    }
    Ok(drained)
}

/// Counts the workers that a service still has, including those that are draining.
pub async fn remaining(client: &mut dyn ScaleClient) -> Result<u32> {
    let fleet = client.observe().await?.to_workers().fleet();
    Ok(fleet.size() + fleet.draining)
}
