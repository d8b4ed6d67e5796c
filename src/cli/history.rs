use anyhow::Result;
use chrono::SecondsFormat;

use super::{
    client::DaemonFlags,
    output::{Output, cell, print, table},
};
use crate::{
    api::{EventQuery, EventsResponse, MAX_EVENTS_PER_PAGE},
    model::{Event, EventKind, variant_name},
};

const DEFAULT_LIMIT: u32 = 100;

#[derive(clap::Args)]
pub struct Args {
    /// Only this pool's events, and those of the whole project
    pool: Option<String>,
    /// From this long ago, such as 2h, or from a time such as 2027-01-04T09:30:00Z
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// Up to this long ago, or up to a time
    #[arg(long, value_name = "TIME")]
    until: Option<String>,
    /// Only events of this kind
    #[arg(long)]
    kind: Option<EventKind>,
    /// Only the newest N [default: 100, or all with --since]
    #[arg(long, short = 'n', value_name = "N")]
    limit: Option<u32>,
    #[command(flatten)]
    remote: DaemonFlags,
    #[command(flatten)]
    output: Output,
    /// Print CSV
    #[arg(long, conflicts_with = "json", help_heading = "Output")]
    csv: bool,
}

pub async fn run(args: Args) -> Result<()> {
    let Args { pool, since, until, kind, .. } = args;
    let mut remaining =
        args.limit.unwrap_or(if since.is_some() { u32::MAX } else { DEFAULT_LIMIT });
    let client = args.remote.client(None);
    // The pages are fetched from the newest to the oldest.
    let mut events = Vec::new();
    let mut query = EventQuery { pool, kind, since, until, limit: None };
    while remaining > 0 {
        query.limit = Some(remaining.min(MAX_EVENTS_PER_PAGE));
        let page = client.events(&query).await?.events;
        remaining = if page.len() < MAX_EVENTS_PER_PAGE as usize {
            0
        } else {
            remaining.saturating_sub(MAX_EVENTS_PER_PAGE)
        };
        query.until = page.first().map(|event| event.at.to_rfc3339());
        events.extend(page.into_iter().rev());
    }
    events.reverse();
    if args.csv {
        return print(csv(&events)?.trim_end());
    }
    args.output.print(&EventsResponse { events }, |EventsResponse { events }| {
        table(["TIME (UTC)", "POOL", "EVENT", "WHY"], events.iter().map(row))
    })
}

fn row(event: &Event) -> [String; 4] {
    let what = match event.from.zip(event.to) {
        Some((from, to)) => format!("{from} → {to}"),
        None => variant_name(event.kind).replace('_', " "),
    };
    [event.at.format("%F %T").to_string(), cell(event.pool.as_ref()), what, event.text()]
}

fn csv(events: &[Event]) -> Result<String> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record("at,pool,kind,alert,from,to,reasons,added,removed,outcome".split(','))?;
    for event in events {
        writer.serialize((
            event.at.to_rfc3339_opts(SecondsFormat::Millis, true),
            event.pool.clone().map(escape_formula),
            (event.kind, event.alert, event.from, event.to),
            [event.text(), event.added.join(" "), event.removed.join(" ")].map(escape_formula),
            event.outcome,
        ))?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}

/// A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first.
fn escape_formula(text: String) -> String {
    let formula = text.trim_start().starts_with(['=', '+', '-', '@']);
    if formula || text.starts_with(['\t', '\r']) { format!("'{text}") } else { text }
}
