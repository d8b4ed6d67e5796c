use anyhow::Result;
use chrono::SecondsFormat;

use super::{
    client::Remote,
    output::{Output, cell, print, table},
};
use crate::{
    api::{Events, PAGE, Search},
    model::{Event, EventKind, variant_name},
};

const USUAL_LIMIT: u32 = 100;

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
    remote: Remote,
    #[command(flatten)]
    output: Output,
    /// Print CSV
    #[arg(long, conflicts_with = "json", help_heading = "Output")]
    csv: bool,
}

pub async fn run(args: Args) -> Result<()> {
    let Args { pool, since, until, kind, .. } = args;
    let mut left = args.limit.unwrap_or(if since.is_some() { u32::MAX } else { USUAL_LIMIT });
    let (client, mut events) = (args.remote.client(None), Vec::new());
    let mut search = Search { pool, kind, since, until, limit: None };
    while left > 0 {
        search.limit = Some(left.min(PAGE));
        let page = client.events(&search).await?.events;
        left = if page.len() < PAGE as usize { 0 } else { left.saturating_sub(PAGE) };
        search.until = page.first().map(|event| event.at.to_rfc3339());
        events.extend(page.into_iter().rev());
    }
    events.reverse();
    if args.csv {
        return print(csv(&events)?.trim_end());
    }
    args.output.print(&Events { events }, |Events { events }| {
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
    let mut sheet = csv::Writer::from_writer(Vec::new());
    sheet.write_record("at,pool,kind,alert,from,to,reasons,added,removed,outcome".split(','))?;
    for event in events {
        sheet.serialize((
            event.at.to_rfc3339_opts(SecondsFormat::Millis, true),
            event.pool.clone().map(inert),
            (event.kind, event.alert, event.from, event.to),
            [event.text(), event.added.join(" "), event.removed.join(" ")].map(inert),
            event.outcome,
        ))?;
    }
    Ok(String::from_utf8(sheet.into_inner()?)?)
}

/// A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first.
fn inert(text: String) -> String {
    let formula = text.trim_start().starts_with(['=', '+', '-', '@']);
    if formula || text.starts_with(['\t', '\r']) { format!("'{text}") } else { text }
}
