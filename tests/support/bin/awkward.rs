//! A worker for the example's jobs, with the habits of real workers that the example avoids.

use std::{path::Path, process::exit, time::Duration};

use anyhow::Result;
use chrono::Utc;
use clap::{Parser, ValueEnum};
use futures_util::{FutureExt, StreamExt};
use lapin::{Channel, Connection, message::Delivery, options::BasicRejectOptions};
use serde_json::{Value, json};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::sleep;

const REQUEUE: BasicRejectOptions = BasicRejectOptions { requeue: true };
const SIGTERM_EXIT_CODE: i32 = 143;

#[derive(Parser)]
struct Settings {
    #[arg(long, env)]
    amqp_url: String,
    #[arg(long, env)]
    queue: String,
    #[arg(long, env)]
    record_queue: String,
    #[arg(long, env)]
    hostname: String,
    /// Requeue a job of this length, as long as the file /shared/poison exists
    #[arg(long, env)]
    poison_ms: Option<u64>,
    /// Load for this long before installing the signal handler
    #[arg(long, default_value_t = 0)]
    boot_ms: u64,
    #[arg(long)]
    ack_early: bool,
    #[arg(long, value_enum, default_value_t = OnSignal::Drain)]
    on_signal: OnSignal,
    /// Exit 0 after this many messages
    #[arg(long)]
    limit: Option<u32>,
    /// Poll for one message, and exit 0 after it or if there is none
    #[arg(long)]
    one_shot: bool,
    /// Close the channel after a job of this length, and live on
    #[arg(long)]
    disconnect_ms: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum OnSignal {
    Drain,
    /// Drain, and exit with the signal's code, as a JVM does
    DrainLikeJvm,
    Ignore,
    Die,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let settings = Settings::parse();
    sleep(Duration::from_millis(settings.boot_ms)).await;
    let mut sigterm = signal(SignalKind::terminate())?;
    let on_signal = settings.on_signal;
    let stop = tokio::spawn(async move {
        sigterm.recv().await;
        match on_signal {
            OnSignal::Die => exit(SIGTERM_EXIT_CODE),
            OnSignal::Ignore => std::future::pending().await,
            OnSignal::Drain | OnSignal::DrainLikeJvm => {}
        }
    });

    let connection = Connection::connect(&settings.amqp_url, Default::default()).await?;
    let channel = connection.create_channel().await?;
    if !settings.one_shot {
        consume(&settings, &channel, stop.map(drop)).await?;
    } else if let Some(job) =
        channel.basic_get(settings.queue.as_str().into(), Default::default()).await?
    {
        handle(&settings, &channel, &job.delivery).await?;
    }
    connection.close(200, "done".into()).await?;
    exit(if on_signal == OnSignal::DrainLikeJvm { SIGTERM_EXIT_CODE } else { 0 })
}

async fn consume(
    settings: &Settings,
    channel: &Channel,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    channel.basic_qos(1, Default::default()).await?;
    let queue = settings.queue.as_str().into();
    let mut jobs =
        channel.basic_consume(queue, "".into(), Default::default(), Default::default()).await?;
    let mut stop = std::pin::pin!(stop);
    for _ in 0..settings.limit.unwrap_or(u32::MAX) {
        let job = tokio::select! {
            biased;
            () = &mut stop => break,
            Some(job) = jobs.next() => job?,
        };
        if Some(handle(settings, channel, &job).await?) == settings.disconnect_ms {
            channel.close(200, "lost".into()).await?;
            stop.await;
            break;
        }
    }
    Ok(())
}

/// Returns the job's length in milliseconds.
async fn handle(settings: &Settings, channel: &Channel, job: &Delivery) -> Result<u64> {
    let body: Value = serde_json::from_slice(&job.data)?;
    let work_ms = body["work_ms"].as_u64().unwrap_or(0);
    if Some(work_ms) == settings.poison_ms && Path::new("/shared/poison").exists() {
        sleep(Duration::from_millis(50)).await;
        job.reject(REQUEUE).await?;
        return Ok(work_ms);
    }
    if settings.ack_early {
        job.ack(Default::default()).await?;
    }
    let started = Utc::now().timestamp_millis();
    sleep(Duration::from_millis(work_ms)).await;
    let record = json!({
        "id": body["id"], "sent": body["sent"], "started": started,
        "finished": Utc::now().timestamp_millis(),
        "redelivered": job.redelivered, "host": settings.hostname,
    });
    let (key, record) = (settings.record_queue.as_str().into(), record.to_string());
    channel
        .basic_publish("".into(), key, Default::default(), record.as_bytes(), Default::default())
        .await?;
    if !settings.ack_early {
        job.ack(Default::default()).await?;
    }
    Ok(work_ms)
}
