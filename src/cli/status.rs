use std::{
    io::{IsTerminal, Write},
    time::Duration,
};

use anyhow::Result;

use super::{
    client::DaemonFlags,
    output::{Colour, Output, cell, paint, plain, table},
};
use crate::model::{CriticalTimeSource, PoolStatus, Role, Rounded, Span, Status};

#[derive(clap::Args)]
pub struct Args {
    /// Show it anew every second; with --json, as one line each
    #[arg(long, short)]
    watch: bool,
    #[command(flatten)]
    remote: DaemonFlags,
    #[command(flatten)]
    output: Output,
}

/// The ANSI codes that move the cursor to the top left corner and erase the screen.
const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";
const REFRESH_INTERVAL: Duration = Duration::from_secs(1);

pub async fn run(args: Args) -> Result<()> {
    let client = args.remote.client(None);
    let mut status = client.status().await;
    if !args.watch || status.is_err() {
        return args.output.print(&status?, text);
    }
    let clear = if std::io::stdout().is_terminal() { CLEAR_SCREEN } else { "" };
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
        tokio::time::sleep(REFRESH_INTERVAL).await;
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
    let mut add_line = |line: String, colour| lines.push(paint(&plain(&line), colour));
    if status.dry_run {
        add_line("this is a dry run: no worker is started or stopped".into(), Some(Colour::Yellow));
    }
    if let Some(role @ Role::Standby) = status.role {
        add_line(role.to_string(), Some(Colour::Yellow));
    }
    for PoolStatus { name, reasons, warnings, alerts, hold, .. } in &status.pools {
        for alert in alerts {
            add_line(format!("{name}: alert: {alert}"), Some(Colour::Red));
        }
        if let Some(hold) = hold {
            add_line(format!("{name}: {hold}"), Some(Colour::Yellow));
        }
        for reason in reasons {
            add_line(format!("{name}: {reason}"), None);
        }
        // The project's warnings are shown once, below.
        for warning in warnings.iter().filter(|warning| !status.warnings.contains(warning)) {
            add_line(format!("{name}: warning: {warning}"), Some(Colour::Yellow));
        }
    }
    for name in &status.removed {
        add_line(format!("{name}: removed, and being drained"), None);
    }
    for warning in &status.warnings {
        add_line(format!("warning: {warning}"), Some(Colour::Yellow));
    }
    lines.join("\n")
}

fn colour(pool: &PoolStatus) -> Option<Colour> {
    let is_late = pool
        .critical_time
        .at_sla
        .is_some_and(|time| pool.sla_limit.is_none_or(|limit| time > limit));
    if !pool.alerts.is_empty() {
        Some(Colour::Red)
    } else if is_late || !pool.warnings.is_empty() || pool.hold.is_some() {
        Some(Colour::Yellow)
    } else {
        None
    }
}

fn row(pool: &PoolStatus) -> [String; 8] {
    let mut workers = format!("{}/{}", cell(pool.workers.running), cell(pool.desired));
    if let Some(draining @ 1..) = pool.workers.draining {
        workers += &format!(" +{draining} draining");
    }
    let times = &pool.critical_time;
    let estimate_mark = if times.source == CriticalTimeSource::Estimate { "~" } else { "" };
    let critical_time =
        times.at_sla.or(times.p95).map(|time| format!("{estimate_mark}{}", Span(time)));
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
