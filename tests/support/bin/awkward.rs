//! A worker that handles the example's jobs, but rejects and requeues a poison message.
//!
//! A job is poison if it takes `POISON_MS` and the file `/shared/poison` exists.

use std::{env::var, path::Path, time::Duration};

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
    let poison_ms = var("POISON_MS")?.parse()?;
    loop {
        let job = tokio::select! {
            biased;
            _ = stop.recv() => return Ok(()),
            Some(job) = jobs.next() => job?,
        };
        let body: serde_json::Value = serde_json::from_slice(&job.data)?;
        let work = body["work_ms"].as_u64();
        let is_poison = work == Some(poison_ms) && Path::new("/shared/poison").exists();
        if is_poison {
            sleep(Duration::from_millis(50)).await;
            job.reject(REQUEUE).await?;
            continue;
        }
        sleep(Duration::from_millis(work.unwrap_or(0))).await;
        job.ack(Default::default()).await?;
    }
}
