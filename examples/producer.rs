//! Sends jobs for the example workers in a pattern, for a limited time.
//!
//!     cargo run --example producer -- bursts --rate 1 --peak 60 --period 30s --duration 2m

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result};
use chrono::Utc;
use clap::{Parser, ValueEnum};
use futures_util::TryStreamExt;
use humantime::parse_duration;
use itertools::Itertools;
use lapin::options::{BasicConsumeOptions, QueueDeclareOptions};
use lapin::{BasicProperties, Channel, Connection};
use serde::Deserialize;
use serde_json::json;
use tokio::time::{interval, timeout};

const TICK: Duration = Duration::from_millis(10);

#[derive(Parser)]
struct Settings {
    pattern: Pattern,
    #[arg(long, env, default_value = "amqp://localhost", hide_env_values = true)]
    amqp_url: String,
    #[arg(long, env, default_value = "orders")]
    queue: String,
    /// Messages a second, at the quietest
    #[arg(long, default_value_t = 1.0)]
    rate: f64,
    /// Messages a second, in a burst or at the top of a wave
    #[arg(long, default_value_t = 40.0)]
    peak: f64,
    /// The time from one burst or wave to the next
    #[arg(long, default_value = "30s", value_parser = parse_duration)]
    period: Duration,
    /// The length of a burst
    #[arg(long, default_value = "3s", value_parser = parse_duration)]
    burst: Duration,
    /// The time that each message takes a worker
    #[arg(long, default_value = "300ms", value_parser = parse_duration)]
    work: Duration,
    /// Stop sending after this time
    #[arg(long, default_value = "1m", value_parser = parse_duration)]
    duration: Duration,
    /// At the end, read the workers' record from this queue and print a summary
    #[arg(long, env)]
    record_queue: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Pattern {
    /// Always --rate
    Steady,
    /// --rate, and --peak for a --burst in the middle of each --period
    Bursts,
    /// Smoothly from --rate to --peak and back in each --period
    Wave,
}

impl Settings {
    fn rate_at(&self, elapsed: Duration) -> f64 {
        let phase = elapsed.div_duration_f64(self.period).fract();
        let in_burst = (phase - 0.5).abs() < self.burst.div_duration_f64(self.period) / 2.0;
        let height = match self.pattern {
            Pattern::Steady => 0.0,
            Pattern::Bursts => f64::from(in_burst),
            Pattern::Wave => (phase * std::f64::consts::PI).sin().powi(2),
        };
        self.rate + (self.peak - self.rate) * height
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let settings = Settings::parse();
    let connection = Connection::connect(&settings.amqp_url, Default::default())
        .await
        .context("cannot connect to the broker; check AMQP_URL")?;
    let channel = connection.create_channel().await?;
    for queue in std::iter::once(&settings.queue).chain(&settings.record_queue) {
        // A queue that exists with other arguments refuses this, and will do just as well.
        let (durable, once) = (QueueDeclareOptions::durable(), connection.create_channel().await?);
        once.queue_declare(queue.as_str().into(), durable, Default::default()).await.ok();
    }

    let sent = send(&channel, &settings).await?;
    println!("Sent {sent} messages.");
    if let Some(queue) = &settings.record_queue {
        summarize(&channel, queue, sent).await?;
    }
    Ok(connection.close(200, "done".into()).await?)
}

async fn send(channel: &Channel, settings: &Settings) -> Result<usize> {
    let mut ticks = interval(TICK);
    let (mut due, mut sent) = (0.0, 0);
    for elapsed in (0..).map(|tick| TICK * tick).take_while(|time| *time < settings.duration) {
        ticks.tick().await;
        due += settings.rate_at(elapsed) * TICK.as_secs_f64();
        while sent < due.round() as usize {
            let now = Utc::now();
            let work_ms = settings.work.as_millis();
            let job = json!({ "id": sent, "sent": now.timestamp_millis(), "work_ms": work_ms });
            // The timestamp, in seconds, lets queuepace date a backlog that it did not see arrive.
            let properties = BasicProperties::default()
                .with_timestamp(now.timestamp().try_into()?)
                .with_delivery_mode(2);
            let (queue, body) = (settings.queue.as_str().into(), job.to_string());
            channel
                .basic_publish("".into(), queue, Default::default(), body.as_bytes(), properties)
                .await?;
            sent += 1;
        }
    }
    Ok(sent)
}

#[derive(Deserialize)]
struct Record {
    id: u64,
    sent: f64,
    finished: f64,
    host: String,
}

async fn summarize(channel: &Channel, queue: &str, sent: usize) -> Result<()> {
    let options = BasicConsumeOptions { no_ack: true, ..Default::default() };
    let mut messages =
        channel.basic_consume(queue.into(), "".into(), options, Default::default()).await?;
    let (mut records, mut repeats) = (HashMap::new(), 0);
    while records.len() < sent {
        let message = timeout(Duration::from_secs(60), messages.try_next())
            .await
            .with_context(|| format!("{} are unfinished; do workers run?", sent - records.len()))??
            .context("the record queue was deleted")?;
        let record: Record = serde_json::from_slice(&message.data)?;
        repeats += usize::from(records.insert(record.id, record).is_some());
    }

    let workers = records.values().map(|record| &record.host).unique().count();
    println!("{workers} workers finished all of them, {repeats} more than once.");
    let seconds = records.values().map(|record| (record.finished - record.sent) / 1000.0);
    let seconds = seconds.sorted_by(f64::total_cmp).collect_vec();
    for percent in [50, 95, 99] {
        if let Some(time) = seconds.get((seconds.len() * percent).div_ceil(100).saturating_sub(1)) {
            println!("{percent}% were finished within {time:.2} s of being sent.");
        }
    }
    Ok(())
}
