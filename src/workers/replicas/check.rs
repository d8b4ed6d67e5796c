//! What `queuepace check` tests for a pool on either kind of cluster.

use anyhow::{Result, bail};

use super::{ObservedReplicas, ScaleClient};
use crate::{config::PoolSettings, model::Span};

/// Fails if the service cannot be scaled, and otherwise returns warnings.
pub async fn check(client: &mut dyn ScaleClient, pool: &PoolSettings) -> Result<Vec<String>> {
    let observed = client.observe().await?;
    if let Some(reason) = &observed.blocked_by {
        bail!("{reason}");
    }
    let mut warnings = Vec::new();
    if observed.grace_period < pool.drain_timeout {
        warnings.push(short_grace_period_warning(&observed, pool));
    }
    warnings.extend(observed.to_workers().warnings.iter().map(ToString::to_string));
    Ok(warnings)
}

/// No job has been measured yet, but the SLA and `drain_timeout` say how long a job may take.
fn short_grace_period_warning(observed: &ObservedReplicas, pool: &PoolSettings) -> String {
    let grace_seconds = observed.grace_period.as_secs_f64();
    let drain_timeout = Span(pool.drain_timeout.as_secs_f64());
    let allowed_job_time = match pool.policy.sla_limits().reduce(f64::max) {
        Some(limit) if grace_seconds < limit => format!("the SLA allows a job {}", Span(limit)),
        _ => format!("drain_timeout allows a job {drain_timeout}"),
    };
    format!(
        "a worker is killed {} after its stop signal, and {allowed_job_time}, so scale-in may wait \
         for idle workers and a redeploy may cut a job short: set {} and drain_timeout \
         ({drain_timeout}) to one time above the longest job",
        Span(grace_seconds),
        observed.grace_period_setting,
    )
}
