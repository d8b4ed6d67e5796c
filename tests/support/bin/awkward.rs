//! A worker whose troubles the example worker cannot be made to have. It reads the same jobs.
//!
//! With `POISON_MS` it rejects and requeues each job of that length for 40 s.
//! With `TOKENS`, it works only
//! while it holds a message of that queue, as if they were the connections of a database.

use std::{env::var, time::Duration};

use futures_util::StreamExt;
use lapin::{Connection, options::BasicRejectOptions};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::sleep;

const REQUEUE: BasicRejectOptions = BasicRejectOptions { requeue: true };

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let mut stop = signal(SignalKind::terminate())?;
    let connection = Connection::connect(&var("AMQP_URL")?, Default::default()).await?;
    let channel = connection.create_channel().await?;
    channel.basic_qos(1, Default::default()).await?;
    let (queue, options) = (var("QUEUE")?.as_str().into(), Default::default());
    let mut jobs = channel.basic_consume(queue, "".into(), options, Default::default()).await?;
    loop {
        let job = tokio::select! {
            biased;
            _ = stop.recv() => return Ok(()),
            Some(job) = jobs.next() => job?,
        };
        let body: serde_json::Value = serde_json::from_slice(&job.data)?;
        let work = body["work_ms"].as_u64();
        let young = body["sent"].as_i64() > Some(chrono::Utc::now().timestamp_millis() - 40_000);
        if young && work.map(|work| work.to_string()) == var("POISON_MS").ok() {
            sleep(Duration::from_millis(10)).await;
            job.reject(REQUEUE).await?;
            continue;
        }
        let mut token = None;
        while let (Ok(tokens), None) = (var("TOKENS"), &token) {
            sleep(Duration::from_millis(20)).await;
            token = channel.basic_get(tokens.as_str().into(), Default::default()).await?;
        }
        sleep(Duration::from_millis(work.unwrap_or(0))).await;
        if let Some(token) = token {
            token.reject(REQUEUE).await?;
        }
        job.ack(Default::default()).await?;
    }
}
