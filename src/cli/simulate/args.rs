//! What to simulate: the traffic, the workers and the policy.

use std::{path::PathBuf, time::Duration};

use chrono::{DateTime, Utc};
use chrono_tz::Tz;
use clap::value_parser;

use super::recorded::RecordedPool;
use crate::{
    cli::{client::DaemonFlags, output::Output},
    config::{Date, Flags, Headroom, Invalid, Policy, Profile},
    limits::{TRACE, read_text},
    model::{Seconds, Sla, parse_duration},
    simulate::{Counting, Load, Pattern, Replay, Setup, Trace},
};

const DEFAULT_SLA: &str = "p95 < 15s";
const DEFAULT_MAX_WORKERS: u32 = 1000;
const DEFAULT_SERVICE_TIME: Seconds = 1.0;
const DEFAULT_STARTUP_TIME: Seconds = 3.0;
const DEFAULT_PATTERN_LENGTH: Seconds = 3600.0;
const DEFAULT_DAILY_PATTERN_LENGTH: Seconds = 86_400.0;
const MAX_WORKERS: i64 = 100_000;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub traffic: TrafficFlags,
    #[command(flatten)]
    pub workers: WorkerFlags,
    #[command(flatten)]
    pub rules: PolicyFlags,
    #[command(flatten)]
    pub output: Output,
    #[command(flatten)]
    pub remote: DaemonFlags,
    /// Draw arrivals, critical time and workers as an SVG
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    pub plot: Option<PathBuf>,
    /// Write each step as CSV
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    pub series: Option<PathBuf>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Traffic")]
pub struct TrafficFlags {
    /// A CSV with `offset_s,work` or `offset_s,count`, or a list of timestamps
    #[arg(long, value_name = "FILE", conflicts_with_all = ["pattern", "rate"])]
    trace: Option<PathBuf>,
    /// The arrivals that a running queuepace has recorded for the pool, such as 7d
    #[arg(long, value_name = "TIME", conflicts_with_all = ["trace", "pattern", "rate"], value_parser = parse_duration)]
    pub history: Option<Duration>,
    /// Made-up traffic, without a trace
    #[arg(long, default_value = "bursts")]
    pattern: Pattern,
    /// The pattern's messages a second, on average
    #[arg(long, value_name = "N", default_value = "3", value_parser = parse_non_negative)]
    rate: f64,
    /// How many messages each one in the trace stands for
    #[arg(long, value_name = "N", default_value = "1", value_parser = parse_non_negative)]
    scale: f64,
    /// Begin this far into the trace
    #[arg(long, value_name = "TIME", default_value = "0s", value_parser = parse_duration)]
    from: Duration,
    /// How much to play [default: all of a trace, 1h of a pattern, 1d of the daily one]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    duration: Option<Duration>,
    /// The date and time of the start, for schedules [default: the trace's, or now]
    #[arg(long, value_name = "TIME")]
    at: Option<Date>,
    /// How long a message takes, on average [default: as measured with --history, else 1s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    service_time: Option<Duration>,
    /// How much that varies: the sigma of a lognormal, unless the trace has `work`
    #[arg(long, value_name = "SIGMA", default_value = "0.5", value_parser = parse_non_negative)]
    spread: f64,
    /// The same seed gives the same run
    #[arg(long, value_name = "N", default_value = "1")]
    seed: u64,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Workers")]
pub struct WorkerFlags {
    /// How long a worker takes to start [default: as measured with --history, else 3s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    startup: Option<Duration>,
    /// How many the engine starts in a second [default: any number]
    #[arg(long, value_name = "N", value_parser = parse_non_negative)]
    starts_per_second: Option<f64>,
    /// How many messages a worker handles at once [default: as measured with --history, else 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    concurrency: Option<u16>,
    /// How many messages a worker holds, begun or not [default: its concurrency]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    prefetch: Option<u16>,
    /// How many are up at the start [default: the minimum]
    #[arg(long = "workers", value_name = "N", value_parser = value_parser!(u32).range(..=MAX_WORKERS))]
    pub at_start: Option<u32>,
    /// Which statistics the broker has
    #[arg(long, default_value = "management")]
    stats: Counting,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Policy")]
pub struct PolicyFlags {
    /// A pool of the settings file, with its rules and schedules; the flags below change it
    pool: Option<String>,
    #[arg(long = "pool", value_name = "POOL", conflicts_with = "pool", hide = true)]
    pool_flag: Option<String>,
    /// The settings file [default: queuepace.toml]
    #[arg(long, short, value_name = "FILE")]
    config: Option<PathBuf>,
    /// [default: p95 < 15s]
    #[arg(long)]
    sla: Option<Sla>,
    /// Aim this far under the SLA's limit, such as 30%
    #[arg(long, value_name = "PERCENT")]
    headroom: Option<Headroom>,
    /// The fewest workers [default: 0]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(..=MAX_WORKERS))]
    min: Option<u32>,
    /// The most workers [default: 1000]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_WORKERS))]
    max: Option<u32>,
    /// The price of one worker for an hour
    #[arg(long, value_name = "PRICE", value_parser = parse_non_negative)]
    cost_per_hour: Option<f64>,
}

fn parse_non_negative(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0);
    number.ok_or("write a number of 0 or more, such as 2 or 0.5")
}

impl TrafficFlags {
    /// The messages, and the date and time at which they begin.
    pub fn load(&self, past: Option<&RecordedPool>) -> Result<(Load, DateTime<Utc>), Invalid> {
        let from = self.from.as_secs_f64();
        let length = self.duration.map(|length| length.as_secs_f64());
        let trace = match (past, &self.trace) {
            (Some(past), _) => past.trace.clone(),
            (_, Some(path)) => Trace::parse(&read_text(path, TRACE).map_err(Invalid)?)
                .map_err(|cause| Invalid(format!("{}: {cause}", path.display())))?,
            _ => {
                let default_length = match self.pattern {
                    Pattern::Daily => DEFAULT_DAILY_PATTERN_LENGTH,
                    _ => DEFAULT_PATTERN_LENGTH,
                };
                let end = from + length.unwrap_or(default_length);
                self.pattern.trace(self.rate, end, self.seed).map_err(Invalid)?
            }
        };
        let Self { scale, spread, seed, .. } = *self;
        let service_time = (self.service_time.map(|time| time.as_secs_f64()))
            .or(past.and_then(|past| past.pool.service_time))
            .unwrap_or(DEFAULT_SERVICE_TIME);
        let replay = Replay { from, length, scale, service_time, spread, seed };
        let load = trace.replay(&replay).map_err(Invalid)?;
        let recorded = trace.start.map(|start| start + self.from);
        let start = self.at.map(|date| date.to_utc(Tz::UTC)).or(recorded).unwrap_or_else(Utc::now);
        Ok((load, start))
    }
}

impl WorkerFlags {
    pub fn setup(&self, past: Option<&RecordedPool>) -> Result<Setup, Invalid> {
        let concurrency =
            self.concurrency.or(past.and_then(RecordedPool::concurrency)).unwrap_or(1);
        let prefetch = self.prefetch.unwrap_or(concurrency);
        let measured = past.and_then(|past| past.pool.startup_time);
        if prefetch < concurrency {
            return Err(Invalid(format!(
                "a worker cannot handle {concurrency} messages at once when it holds {prefetch}: \
                 raise --prefetch or lower --concurrency"
            )));
        }
        Ok(Setup {
            startup: self
                .startup
                .map(|time| time.as_secs_f64())
                .or(measured)
                .unwrap_or(DEFAULT_STARTUP_TIME),
            start_gap: self.starts_per_second.filter(|rate| *rate > 0.0).map_or(0.0, f64::recip),
            concurrency: concurrency.into(),
            prefetch: prefetch.into(),
            counting: self.stats,
        })
    }
}

impl PolicyFlags {
    pub fn pool(&self) -> Option<&String> {
        self.pool.as_ref().or(self.pool_flag.as_ref())
    }

    /// The policy, and the price of a worker-hour.
    pub fn policy(&self, past: Option<&RecordedPool>) -> Result<(Policy, Option<f64>), Invalid> {
        let name = past.map(|past| &past.pool.name).or(self.pool());
        let flags = Flags { config: self.config.clone(), ..Flags::default() };
        let (mut policy, price) = if let Some(past) = past
            && flags.file()?.is_none()
        {
            (past.policy(self.sla)?, past.pool.cost_per_hour)
        } else if name.is_some() || self.config.is_some() {
            let settings = flags.load_offline()?;
            let pool = match (name, &settings.pools[..]) {
                (Some(name), _) => settings.pool(name)?,
                (None, [only]) => only,
                (None, _) => return Err(Invalid("name a pool of the file: simulate POOL".into())),
            };
            (pool.policy.clone(), pool.cost_per_hour)
        } else {
            (
                Policy::of_sla(DEFAULT_SLA.parse().map_err(Invalid)?, 0.0, 0, DEFAULT_MAX_WORKERS),
                None,
            )
        };
        let profile = &mut policy.default_profile;
        profile.sla = self.sla.or(profile.sla);
        profile.headroom = self.headroom.map_or(profile.headroom, |share| share.0);
        profile.min = self.min.unwrap_or(profile.min);
        profile.max = self.max.unwrap_or(profile.max);
        let Profile { min, max, .. } = *profile;
        if min > max {
            return Err(Invalid(format!(
                "min ({min}) is above max ({max}): lower it or raise --max"
            )));
        }
        Ok((policy, self.cost_per_hour.or(price)))
    }
}
