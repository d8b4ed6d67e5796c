//! A first look at a broker, which starts nothing and takes no message.

use std::{
    collections::BTreeMap,
    io::{IsTerminal, Write, stdout},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use chrono::Utc;
use itertools::Itertools;
use serde::Serialize;
use tokio::{
    sync::{mpsc, watch},
    time::Instant,
};

use super::{
    output::{Output, cell, plain, table},
    wait::Wait,
};
use crate::{
    broker::{Broker, QueueSource, WatchSet},
    config::{BrokerFlags, Flags},
    daemon::Gauge,
    decide::Doctor,
    model::{
        BrokerSnapshot, CriticalTimeSource, Fleet, Now, QueueFault, Rounded, STATS_INTERVAL,
        Seconds, Sla, Span, Time, Warning, is_pattern,
    },
};

const REDRAW: Duration = Duration::from_secs(1);
/// Rates need counters that have moved: live ones do so at once, and the others within this time.
const LIVE_LOOK: Seconds = 3.0;
const LATE_LOOK: Seconds = 2.0 * STATS_INTERVAL + 1.0;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    broker: BrokerFlags,
    /// Take the broker from this settings file [default: queuepace.toml, without --broker]
    #[arg(long, short, value_name = "FILE", env = "QUEUEPACE_CONFIG")]
    config: Option<PathBuf>,
    /// Only this queue; repeat it for several, or use *
    #[arg(long, value_name = "NAME", default_value = "*", value_parser = queue_name)]
    queue: Vec<String>,
    /// Such as "p95 < 5s": warn of what stands in its way
    #[arg(long)]
    sla: Option<Sla>,
    /// Print one table and end, as it does when the output is no terminal
    #[arg(long)]
    once: bool,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Sight {
    /// The longest backlog first.
    queues: Vec<Row>,
    warnings: Vec<String>,
}

#[derive(Serialize)]
struct Row {
    name: String,
    backlog: Option<u64>,
    ready: Option<u64>,
    in_flight: Option<f64>,
    consumers: Option<u32>,
    arrival_rate: Option<f64>,
    completion_rate: Option<f64>,
    service_time: Option<Seconds>,
    oldest_age: Option<Seconds>,
    critical_time: CriticalTime,
    warnings: Vec<String>,
}

#[derive(Serialize)]
struct CriticalTime {
    p50: Option<Seconds>,
    p95: Option<Seconds>,
    p99: Option<Seconds>,
    at_sla: Option<Seconds>,
    source: CriticalTimeSource,
}

#[derive(Default)]
struct Watched {
    gauge: Gauge,
    doctor: Doctor,
    consumers: Option<u32>,
}

pub async fn run(args: Args) -> Result<()> {
    let Args { broker, config, queue, sla, once, output } = args;
    let flags = Flags { broker, config, ..Flags::default() };
    // A file that happens to be here may be about another broker.
    let by_flags = flags.broker.url.is_some() && flags.config.is_none();
    let settings = if by_flags { flags.load_with(None, |_| None) } else { flags.load() }?;
    let mut wait = Some(Wait::show(format!("watching the broker at {}", settings.broker.amqp)));
    let broker = Broker::new(&settings.broker)?;
    let (_wanted, wanted) = watch::channel(WatchSet::for_show(queue.into_iter().collect()));
    let (send, mut rounds) = mpsc::channel(1);
    tokio::spawn(async move { broker.poll(wanted, send).await });

    let once = once || output.json || !stdout().is_terminal();
    let (mut queues, mut started, mut drawn) = (BTreeMap::new(), None, None::<Instant>);
    loop {
        let round = match rounds.recv().await.context("the broker's task has ended")? {
            Ok(round) => round,
            Err(error) if once || started.is_none() => return Err(error),
            Err(error) => {
                draw(&format!("warning: {error:#}"))?;
                continue;
            }
        };
        let watched_for = started.get_or_insert_with(Instant::now).elapsed().as_secs_f64();
        let now = Now { time: Time::START + watched_for, wall: Utc::now() };
        measure(&mut queues, now, &round, sla)?;
        if once && watched_for >= look(&round) {
            drop(wait);
            return output.print(&Sight::of(&queues, &round, sla), |sight| sight.text(sla));
        }
        if !once && drawn.is_none_or(|at| at.elapsed() >= REDRAW) {
            drop(wait.take());
            draw(&Sight::of(&queues, &round, sla).text(sla))?;
            drawn = Some(Instant::now());
        }
    }
}

fn queue_name(name: &str) -> Result<String, &'static str> {
    (1..=255).contains(&name.len()).then(|| name.into()).ok_or("a name has 1 to 255 bytes")
}

fn measure(
    queues: &mut BTreeMap<String, Watched>,
    now: Now,
    round: &BrokerSnapshot,
    sla: Option<Sla>,
) -> Result<()> {
    queues.retain(|name, _| round.queues.contains_key(name));
    for (name, reading) in &round.queues {
        match reading {
            Err(fault @ QueueFault::Unlisted { .. }) => bail!("{fault}; or name each --queue"),
            Err(QueueFault::Missing { .. }) if is_pattern(name) => continue,
            _ => {}
        }
        let Watched { gauge, doctor, consumers } = queues.entry(name.clone()).or_default();
        gauge.read_queues(std::slice::from_ref(name), None, now, Some(round), Fleet::default());
        gauge.fresh().inspect(|meter| doctor.examine(now.time, sla, meter.metrics()));
        *consumers = reading.as_ref().ok().map(|reading| reading.consumers);
    }
    Ok(())
}

/// How long it takes to see what can be seen.
fn look(round: &BrokerSnapshot) -> Seconds {
    let stats = round.queues.values().flatten().filter_map(|reading| reading.stats);
    let late =
        stats.into_iter().any(|it| it.unacked.is_none() || it.counters.is_some_and(|it| !it.live));
    if late || round.queues.is_empty() { LATE_LOOK } else { LIVE_LOOK }
}

/// Replaces what the terminal shows with as much of `text` as fits.
fn draw(text: &str) -> Result<()> {
    let (width, height) = terminal_size::terminal_size()
        .map_or((80, 24), |(width, height)| (usize::from(width.0), usize::from(height.0)));
    let mut used = 0;
    let mut lines = text.lines().take_while(|line| {
        used += line.chars().count().div_ceil(width).max(1);
        used < height
    });
    Ok(writeln!(stdout(), "\x1b[H\x1b[J{}", lines.join("\n"))?)
}

impl Sight {
    fn of(queues: &BTreeMap<String, Watched>, round: &BrokerSnapshot, sla: Option<Sla>) -> Self {
        let rows = queues.iter().map(|(name, watched)| Row::of(name, watched, sla));
        Self {
            queues: rows.sorted_by_key(|row| std::cmp::Reverse(row.backlog)).collect(),
            warnings: round.warnings().map(|warning| warning.to_string()).collect(),
        }
    }

    /// Warnings come first, as a terminal may not have room for every queue.
    fn text(&self, sla: Option<Sla>) -> String {
        let own = self.queues.iter().flat_map(|row| {
            row.warnings.iter().map(|warning| format!("{}: warning: {warning}", row.label()))
        });
        let shared = self.warnings.iter().map(|warning| format!("warning: {warning}"));
        let warnings = shared.chain(own).map(|line| line + "\n").collect::<String>();
        let critical = format!("CRITICAL p{}", sla.map_or(95.0, |sla| sla.percentile()));
        let header = [
            "QUEUE",
            "BACKLOG",
            "UNACKED",
            "CONSUMERS",
            "IN/S",
            "OUT/S",
            "OLDEST",
            &critical,
            "WARNINGS",
        ];
        let gap = if warnings.is_empty() { "" } else { "\n" };
        format!("{warnings}{gap}{}", table(header, self.queues.iter().map(Row::cells)))
    }
}

impl Row {
    fn of(name: &str, Watched { gauge, doctor, consumers }: &Watched, sla: Option<Sla>) -> Self {
        let metrics = gauge.fresh().map(|meter| meter.metrics());
        let percentiles = [50.0, 95.0, 99.0, sla.map_or(95.0, |sla| sla.percentile())];
        let [p50, p95, p99, at_sla] =
            gauge.fresh().map_or([None; 4], |meter| meter.critical_time(percentiles));
        let (at_sla, source) = (sla.and(at_sla), gauge.meter.source());
        let troubles = doctor.troubles().iter().copied().map(Warning::Bottleneck);
        let missed = (sla.zip(at_sla).filter(|(sla, time)| *time > sla.limit()))
            .map(|(sla, time)| format!("{sla} is missed by {}", Span(time - sla.limit())));
        Self {
            name: name.into(),
            backlog: metrics.map(|metrics| metrics.backlog()),
            ready: metrics.map(|metrics| metrics.ready),
            in_flight: metrics.and_then(|metrics| metrics.in_flight.map(f64::round)),
            consumers: *consumers,
            arrival_rate: metrics.and_then(|metrics| metrics.arrival_rate),
            completion_rate: metrics.and_then(|metrics| metrics.completion_rate),
            service_time: metrics.and_then(|metrics| Some(metrics.service?.mean)),
            oldest_age: metrics.and_then(|metrics| metrics.oldest_age),
            critical_time: CriticalTime { p50, p95, p99, at_sla, source },
            warnings: gauge
                .warnings()
                .chain(troubles)
                .map(|it| it.to_string())
                .chain(missed)
                .collect(),
        }
    }

    /// Whoever can declare a queue chooses its name, which must not steer the terminal.
    fn label(&self) -> String {
        plain(&self.name)
    }

    fn cells(&self) -> [String; 9] {
        let times = &self.critical_time;
        let about = if times.source == CriticalTimeSource::Estimate { "~" } else { "" };
        [
            self.label(),
            cell(self.backlog),
            cell(self.in_flight),
            cell(self.consumers),
            cell(self.arrival_rate.map(Rounded)),
            cell(self.completion_rate.map(Rounded)),
            cell(self.oldest_age.map(Span)),
            cell(times.at_sla.or(times.p95).map(|time| format!("{about}{}", Span(time)))),
            cell(Some(self.warnings.len()).filter(|count| *count > 0)),
        ]
    }
}
