//! What a running queuepace has recorded and measured of a pool.

use std::time::Duration;

use anyhow::{Context, Result};
use chrono::DateTime;
use itertools::Itertools;

use crate::{
    cli::client::DaemonClient,
    config::{Invalid, Policy},
    model::{PoolStatus, Sla},
    report::Arrivals,
    simulate::Trace,
};

pub struct RecordedPool {
    pub pool: PoolStatus,
    pub trace: Trace,
}

impl RecordedPool {
    pub async fn fetch(
        client: &DaemonClient,
        name: Option<&String>,
        length: Duration,
    ) -> Result<Self> {
        let status = client.status().await?;
        let names = status.pools.iter().map(|pool| &pool.name).join(", ");
        let matching =
            status.pools.into_iter().filter(|pool| name.is_none_or(|it| *it == pool.name));
        let pool = (matching.exactly_one())
            .map_err(|_| Invalid(format!("name the pool to replay, one of: {names}")))?;
        let recorded = client.arrivals(&pool.name, &format!("{}s", length.as_secs())).await?;
        let trace = trace(&recorded.arrivals, status.at.timestamp()).with_context(|| {
            format!(
                "no arrivals of `{}` are recorded in that time: give a longer --history",
                pool.name
            )
        })?;
        Ok(Self { pool, trace })
    }

    /// The SLA and the bounds in force, for a pool that is in no file.
    pub fn policy(&self, sla: Option<Sla>) -> Result<Policy, Invalid> {
        let sla = sla.or_else(|| self.pool.sla.as_ref()?.parse().ok());
        let sla =
            sla.ok_or_else(|| Invalid("the pool has no SLA: pass --sla or --config".into()))?;
        Ok(Policy::of_sla(sla, 0.0, self.pool.min, self.pool.max))
    }

    /// By Little's law, a worker's concurrency is its throughput times the service time.
    pub fn concurrency(&self) -> Option<u16> {
        let concurrent_messages = self.pool.service_time? * self.pool.throughput_per_worker?;
        Some((concurrent_messages.round() as u16).max(1))
    }
}

/// Builds a trace from the first recorded message until `now`. Returns `None` without a message.
fn trace(blocks: &[Arrivals], now: i64) -> Option<Trace> {
    // Each row is a time, and the number of messages from then until the next row.
    let mut rows: Vec<(i64, u64)> = Vec::new();
    let mut add_row = |at: i64, count: u64| match rows.last_mut() {
        Some((last_at, last_count)) if *last_at >= at => *last_count += count,
        _ => rows.push((at, count)),
    };
    let mut end = now;
    for block in blocks {
        for (index, &count) in (0..).zip(&block.counts).filter(|(_, count)| **count > 0) {
            let at = block.at + index * block.step;
            add_row(at, count);
            add_row(at + block.step, 0);
            end = now.max(at + block.step);
        }
    }
    let has_messages = blocks.iter().flat_map(|block| &block.counts).any(|count| *count > 0);
    if !has_messages {
        return None;
    }
    // The last row of a trace lasts as long as the one before it, so two rows mark the end.
    add_row(end, 0);
    add_row(end + 1, 0);
    let (start, _) = rows[0];
    let offsets = rows.into_iter().map(|(at, count)| ((at - start) as f64, count as f64));
    Some(Trace::recorded(DateTime::from_timestamp(start, 0)?, offsets))
}
