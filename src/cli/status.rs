use anyhow::Result;

use super::{
    client::Remote,
    output::{Output, cell, table},
};
use crate::{
    model::{Rounded, Source, Span},
    report::{PoolStatus, Status},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    remote: Remote,
    #[command(flatten)]
    output: Output,
}

pub async fn run(args: Args) -> Result<()> {
    args.output.print(&args.remote.client(None).status().await?, text)
}

fn text(status: &Status) -> String {
    let header = ["POOL", "WORKERS", "BACKLOG", "IN/S", "OUT/S", "CRITICAL TIME", "SLA", "PROFILE"];
    let mut lines = vec![table(header, status.pools.iter().map(row)), String::new()];
    for PoolStatus { name, reasons, warnings, .. } in &status.pools {
        lines.extend(reasons.iter().map(|reason| format!("{name}: {reason}")));
        let own = warnings.iter().filter(|warning| !status.warnings.contains(warning));
        lines.extend(own.map(|warning| format!("{name}: warning: {warning}")));
    }
    lines.extend(status.warnings.iter().map(|warning| format!("warning: {warning}")));
    lines.join("\n")
}

fn row(pool: &PoolStatus) -> [String; 8] {
    let mut workers = format!("{}/{}", cell(pool.workers.running), cell(pool.desired));
    if let Some(draining @ 1..) = pool.workers.draining {
        workers += &format!(" +{draining} draining");
    }
    let times = &pool.critical_time;
    let about = if times.source == Source::Estimate { "~" } else { "" };
    let critical_time = times.at_sla.or(times.p95).map(|time| format!("{about}{}", Span(time)));
    [
        pool.name.clone(),
        workers,
        cell(pool.backlog),
        cell(pool.arrival_rate.map(Rounded)),
        cell(pool.completion_rate.map(Rounded)),
        cell(critical_time),
        cell(pool.sla.as_ref()),
        pool.profile.clone(),
    ]
}
