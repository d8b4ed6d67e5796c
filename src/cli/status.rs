use std::{
    io::{IsTerminal, Write},
    time::Duration,
};

use anyhow::Result;

use super::{
    client::Remote,
    output::{Colour, Output, cell, paint, plain, table},
};
use crate::{
    model::{CriticalTimeSource, Role, Rounded, Span},
    model::{PoolStatus, Status},
};

#[derive(clap::Args)]
pub struct Args {
    /// Show it anew every second; with --json, as one line each
    #[arg(long, short)]
    watch: bool,
    #[command(flatten)]
    remote: Remote,
    #[command(flatten)]
    output: Output,
}

const REFRESH: Duration = Duration::from_secs(1);

pub async fn run(args: Args) -> Result<()> {
    let client = args.remote.client(None);
    let mut status = client.status().await;
    if !args.watch || status.is_err() {
        return args.output.print(&status?, text);
    }
    let clear = if std::io::stdout().is_terminal() { "\x1b[H\x1b[J" } else { "" };
    loop {
        let page = match &status {
            Ok(status) if args.output.json => serde_json::to_string(status)?,
            Err(error) if args.output.json => {
                serde_json::json!({ "error": error.to_string() }).to_string()
            }
            Ok(status) => format!(
                "{clear}{} at {}\n\n{}\n",
                plain(&status.project),
                status.at.format("%T UTC"),
                text(status)
            ),
            Err(error) => format!("{clear}{}", paint(&error.to_string(), Some(Colour::Red))),
        };
        if writeln!(std::io::stdout(), "{page}").is_err() {
            return Ok(());
        }
        tokio::time::sleep(REFRESH).await;
        status = client.status().await;
    }
}

fn text(status: &Status) -> String {
    let header = ["POOL", "WORKERS", "BACKLOG", "IN/S", "OUT/S", "CRITICAL TIME", "SLA", "PROFILE"];
    let table = table(header, status.pools.iter().map(row));
    let colours = [None].into_iter().chain(status.pools.iter().map(colour));
    let mut lines =
        Vec::from_iter(table.lines().zip(colours).map(|(row, colour)| paint(row, colour)));
    lines.push(String::new());
    let mut say = |line: String, colour| lines.push(paint(&plain(&line), colour));
    if status.dry_run {
        say("this is a dry run: no worker is started or stopped".into(), Some(Colour::Yellow));
    }
    if let Some(role @ Role::Standby) = status.role {
        say(role.to_string(), Some(Colour::Yellow));
    }
    for PoolStatus { name, reasons, warnings, alerts, hold, .. } in &status.pools {
        alerts.iter().for_each(|alert| say(format!("{name}: alert: {alert}"), Some(Colour::Red)));
        hold.iter().for_each(|hold| say(format!("{name}: {hold}"), Some(Colour::Yellow)));
        reasons.iter().for_each(|reason| say(format!("{name}: {reason}"), None));
        let own = warnings.iter().filter(|warning| !status.warnings.contains(warning));
        own.for_each(|warning| say(format!("{name}: warning: {warning}"), Some(Colour::Yellow)));
    }
    status.removed.iter().for_each(|name| say(format!("{name}: removed, and being drained"), None));
    for warning in &status.warnings {
        say(format!("warning: {warning}"), Some(Colour::Yellow));
    }
    lines.join("\n")
}

fn colour(pool: &PoolStatus) -> Option<Colour> {
    let late = pool.critical_time.at_sla > pool.sla_limit;
    let amiss = late || !pool.warnings.is_empty() || pool.hold.is_some();
    pool.alerts.first().map(|_| Colour::Red).or(amiss.then_some(Colour::Yellow))
}

fn row(pool: &PoolStatus) -> [String; 8] {
    let mut workers = format!("{}/{}", cell(pool.workers.running), cell(pool.desired));
    if let Some(draining @ 1..) = pool.workers.draining {
        workers += &format!(" +{draining} draining");
    }
    let times = &pool.critical_time;
    let about = if times.source == CriticalTimeSource::Estimate { "~" } else { "" };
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
