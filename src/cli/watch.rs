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
    spinner::Spinner,
};
use crate::{
    broker::{Broker, QueueSource, WatchSet},
    config::{BrokerFlags, Flags},
    decide::ScaleOutGuard,
    measure::QueueObserver,
    model::{
        BrokerSnapshot, CriticalTimeSource, CriticalTimeStatus, DEFAULT_PERCENTILE, Fleet, Now,
        QueueFault, Rounded, STATS_INTERVAL, Seconds, Sla, Span, Time, Warning, is_pattern,
    },
};

const REDRAW: Duration = Duration::from_secs(1);
/// Rates need counters that have moved: live ones do so at once, and the others within this time.
const LIVE_COUNTER_WAIT: Seconds = 3.0;
const DELAYED_COUNTER_WAIT: Seconds = 2.0 * STATS_INTERVAL + 1.0;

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
struct QueueOverview {
    /// The longest backlog first.
    queues: Vec<QueueRow>,
    warnings: Vec<String>,
}

#[derive(Serialize)]
struct QueueRow {
    name: String,
    backlog: Option<u64>,
    ready: Option<u64>,
    in_flight: Option<f64>,
    consumers: Option<u32>,
    arrival_rate: Option<f64>,
    completion_rate: Option<f64>,
    service_time: Option<Seconds>,
    oldest_age: Option<Seconds>,
    critical_time: CriticalTimeStatus,
    warnings: Vec<String>,
}

#[derive(Default)]
struct WatchedQueue {
    observer: QueueObserver,
    guard: ScaleOutGuard,
    consumers: Option<u32>,
}

pub async fn run(args: Args) -> Result<()> {
    let Args { broker, config, queue, sla, once, output } = args;
    let flags = Flags { broker, config, ..Flags::default() };
    // A file that happens to be here may be about another broker.
    let by_flags = flags.broker.url.is_some() && flags.config.is_none();
    let settings = if by_flags { flags.load_with(None, |_| None) } else { flags.load() }?;
    let mut wait = Some(Spinner::show(format!("watching the broker at {}", settings.broker.amqp)));
    let broker = Broker::new(&settings.broker)?;
    let (_wanted, wanted) = watch::channel(WatchSet::for_display(queue.into_iter().collect()));
    let (send, mut snapshots) = mpsc::channel(1);
    tokio::spawn(async move { broker.poll(wanted, send).await });

    let once = once || output.json || !stdout().is_terminal();
    let (mut queues, mut started, mut drawn) = (BTreeMap::new(), None, None::<Instant>);
    loop {
        let snapshot = match snapshots.recv().await.context("the broker's task has ended")? {
            Ok(snapshot) => snapshot,
            Err(error) if once || started.is_none() => return Err(error),
            Err(error) => {
                draw(&format!("warning: {error:#}"))?;
                continue;
            }
        };
        let observed_for = started.get_or_insert_with(Instant::now).elapsed().as_secs_f64();
        let now = Now { time: Time::START + observed_for, wall: Utc::now() };
        measure(&mut queues, now, &snapshot, sla)?;
        if once && observed_for >= measuring_time(&snapshot) {
            drop(wait);
            return output
                .print(&QueueOverview::of(&queues, &snapshot, sla), |overview| overview.text(sla));
        }
        if !once && drawn.is_none_or(|at| at.elapsed() >= REDRAW) {
            drop(wait.take());
            draw(&QueueOverview::of(&queues, &snapshot, sla).text(sla))?;
            drawn = Some(Instant::now());
        }
    }
}

fn queue_name(name: &str) -> Result<String, &'static str> {
    (1..=255).contains(&name.len()).then(|| name.into()).ok_or("a name has 1 to 255 bytes")
}

fn measure(
    queues: &mut BTreeMap<String, WatchedQueue>,
    now: Now,
    snapshot: &BrokerSnapshot,
    sla: Option<Sla>,
) -> Result<()> {
    queues.retain(|name, _| snapshot.queues.contains_key(name));
    for (name, reading) in &snapshot.queues {
        match reading {
            Err(fault @ QueueFault::Unlisted { .. }) => bail!("{fault}; or name each --queue"),
            Err(QueueFault::Missing { .. }) if is_pattern(name) => continue,
            _ => {}
        }
        let WatchedQueue { observer, guard, consumers } = queues.entry(name.clone()).or_default();
        observer.observe(now, std::slice::from_ref(name), None, Some(snapshot), Fleet::default());
        if let Some(metrics) = observer.metrics() {
            guard.update(now.time, sla, metrics);
        }
        *consumers = reading.as_ref().ok().map(|reading| reading.consumers);
    }
    Ok(())
}

/// How long the queues must be watched before their rates are known.
fn measuring_time(snapshot: &BrokerSnapshot) -> Seconds {
    let stats = snapshot.queues.values().flatten().filter_map(|reading| reading.stats);
    let late =
        stats.into_iter().any(|it| it.unacked.is_none() || it.counters.is_some_and(|it| !it.live));
    if late || snapshot.queues.is_empty() { DELAYED_COUNTER_WAIT } else { LIVE_COUNTER_WAIT }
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

impl QueueOverview {
    fn of(
        queues: &BTreeMap<String, WatchedQueue>,
        snapshot: &BrokerSnapshot,
        sla: Option<Sla>,
    ) -> Self {
        let rows = queues.iter().map(|(name, watched)| QueueRow::of(name, watched, sla));
        Self {
            queues: rows.sorted_by_key(|row| std::cmp::Reverse(row.backlog)).collect(),
            warnings: snapshot.warnings().map(|warning| warning.to_string()).collect(),
        }
    }

    /// Warnings come first, as a terminal may not have room for every queue.
    fn text(&self, sla: Option<Sla>) -> String {
        let own = self.queues.iter().flat_map(|row| {
            row.warnings.iter().map(|warning| format!("{}: warning: {warning}", row.label()))
        });
        let shared = self.warnings.iter().map(|warning| format!("warning: {warning}"));
        let warnings = shared.chain(own).map(|line| line + "\n").collect::<String>();
        let critical =
            format!("CRITICAL p{}", sla.map_or(DEFAULT_PERCENTILE, |sla| sla.percentile()));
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
        format!("{warnings}{gap}{}", table(header, self.queues.iter().map(QueueRow::cells)))
    }
}

impl QueueRow {
    fn of(
        name: &str,
        WatchedQueue { observer, guard, consumers }: &WatchedQueue,
        sla: Option<Sla>,
    ) -> Self {
        let metrics = observer.metrics();
        let critical_time = observer.fresh().map(|estimator| estimator.critical_time_status(sla));
        let critical_time = critical_time.unwrap_or_default();
        let bottlenecks = guard.bottlenecks().iter().copied().map(Warning::Bottleneck);
        let missed = (sla.zip(critical_time.at_sla).filter(|(sla, time)| *time > sla.limit()))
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
            critical_time,
            warnings: observer
                .warnings()
                .chain(bottlenecks)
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
