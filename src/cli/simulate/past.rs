//! What a running queuepace has recorded and measured of a pool.

use std::time::Duration;

use anyhow::{Context, Result};
use chrono::DateTime;
use itertools::Itertools;

use crate::{
    cli::client::Client,
    config::{Invalid, Policy},
    model::PoolStatus,
    model::Sla,
    report::Arrivals,
    simulate::Trace,
};

pub struct Past {
    pub pool: PoolStatus,
    pub trace: Trace,
}

impl Past {
    pub async fn fetch(client: &Client, name: Option<&String>, length: Duration) -> Result<Self> {
        let status = client.status().await?;
        let names = status.pools.iter().map(|pool| &pool.name).join(", ");
        let meant = status.pools.into_iter().filter(|pool| name.is_none_or(|it| *it == pool.name));
        let pool = (meant.exactly_one())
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

    pub fn concurrency(&self) -> Option<u16> {
        let at_once = self.pool.service_time? * self.pool.throughput_per_worker?;
        Some((at_once.round() as u16).max(1))
    }
}

/// From the first message up to `now`. A quiet stretch is one row.
fn trace(blocks: &[Arrivals], now: i64) -> Option<Trace> {
    let steps = blocks.iter().flat_map(|block| {
        let times = (0..).map(|index| block.at + index * block.step);
        times.zip(&block.counts).map(|(at, count)| (at, at + block.step, *count))
    });
    let busy = steps.filter(|(.., count)| *count > 0).collect_vec();
    let (start, last) = (busy.first()?.0, busy.last()?.1);
    // The last row lasts as long as the one before it, so two rows mark the end.
    let end = [(now.max(last), 0), (now.max(last) + 1, 0)];
    let rows = (busy.iter().flat_map(|&(at, until, count)| [(at, count), (until, 0)]).chain(end))
        .coalesce(|a, b| if a.0 >= b.0 { Ok((a.0, a.1 + b.1)) } else { Err((a, b)) })
        .map(|(at, count)| ((at - start) as f64, count as f64));
    Some(Trace::recorded(DateTime::from_timestamp(start, 0)?, rows))
}
