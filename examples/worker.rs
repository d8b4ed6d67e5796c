//! A worker that is safe to scale: on SIGTERM it takes no more messages, finishes those that it
//! holds, and exits. Its "work" is to sleep for the `work_ms` of each message.
//!
//!     AMQP_URL=amqp://localhost QUEUE=orders cargo run --example worker

use std::time::Duration;

use anyhow::{Result, bail};
use chrono::Utc;
use clap::{Parser, builder::FalseyValueParser};
use futures_util::{FutureExt, TryStreamExt};
use lapin::{
    BasicProperties, Channel, Connection, Consumer, message::Delivery, options::QueueDeclareOptions,
};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::sleep;

#[derive(Parser)]
struct Settings {
    #[arg(long, env, default_value = "amqp://localhost", hide_env_values = true)]
    amqp_url: String,
    #[arg(long, env, default_value = "orders")]
    queue: String,
    /// Messages held at once. Keep it low: a new worker cannot help with what another one holds
    #[arg(long, env, default_value_t = 1)]
    prefetch: u16,
    /// Messages worked on at once
    #[arg(long, env, default_value_t = 1)]
    concurrency: usize,
    /// Tell queuepace the exact times of each message, in place of its estimate
    #[arg(long, env, value_parser = FalseyValueParser::new())]
    report: bool,
    /// Write a record of each finished message to this queue
    #[arg(long, env)]
    record_queue: Option<String>,
    /// This worker's name in the record
    #[arg(long, env, default_value = "worker")]
    hostname: String,
}

#[derive(Deserialize)]
struct Job {
    id: u64,
    /// Milliseconds since 1970.
    sent: i64,
    work_ms: u64,
}

struct Worker<'a> {
    settings: &'a Settings,
    connection: Connection,
    jobs: Channel,
    /// A refused publish closes its channel, so reports must not share one with the jobs.
    reports: Channel,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let settings = Settings::parse();
    // As PID 1 in a container, a program that has no handler never sees the signal.
    let mut sigterm = signal(SignalKind::terminate())?;
    let stop = sigterm.recv().map(drop).shared();

    loop {
        let session = async {
            tokio::select! {
                worker = Worker::connect(&settings) => worker?.work_until(stop.clone()).await,
                () = stop.clone() => Ok(()),
            }
        };
        let Err(error) = session.await else { return Ok(()) };
        eprintln!("{error}; trying again in 1 s");
        tokio::select! {
            () = sleep(Duration::from_secs(1)) => {}
            () = stop.clone() => return Ok(()),
        }
    }
}

impl<'a> Worker<'a> {
    async fn connect(settings: &'a Settings) -> Result<Self> {
        let connection = Connection::connect(&settings.amqp_url, Default::default()).await?;
        let jobs = connection.create_channel().await?;
        let reports = connection.create_channel().await?;
        jobs.basic_qos(settings.prefetch, Default::default()).await?;
        Ok(Self { settings, connection, jobs, reports })
    }

    async fn work_until(&self, stop: impl Future<Output = ()>) -> Result<()> {
        let consumer = self.subscribe().await?;
        let tag = consumer.tag();
        eprintln!("working on {}", self.settings.queue);
        let mut work = std::pin::pin!(
            consumer
                .map_err(anyhow::Error::from)
                .try_for_each_concurrent(self.settings.concurrency, |message| self.handle(message))
        );
        tokio::select! {
            result = &mut work => {
                result?;
                bail!("the broker ended the subscription");
            }
            () = stop => eprintln!("stopping: finishing the messages in hand"),
        }
        // After the cancel the broker sends no more, and the stream ends behind what it has sent.
        let cancel = self.jobs.basic_cancel(tag, Default::default());
        let (cancelled, finished) = tokio::join!(cancel, work);
        cancelled?;
        finished?;
        // A clean close makes sure that the last acknowledgements have reached the broker.
        Ok(self.connection.close(200, "stopped".into()).await?)
    }

    /// Declares the queue only if it is missing, so that it may be of any type.
    async fn subscribe(&self) -> Result<Consumer> {
        let queue = || self.settings.queue.as_str().into();
        let probe = self.connection.create_channel().await?;
        let passive = QueueDeclareOptions::default().passive();
        if probe.queue_declare(queue(), passive, Default::default()).await.is_err() {
            let durable = QueueDeclareOptions::durable();
            self.jobs.queue_declare(queue(), durable, Default::default()).await?;
        }
        let (options, arguments) = Default::default();
        Ok(self.jobs.basic_consume(queue(), "".into(), options, arguments).await?)
    }

    async fn handle(&self, message: Delivery) -> Result<()> {
        let Ok(job) = serde_json::from_slice::<Job>(&message.data) else {
            eprintln!("rejected a message that is not {{id, sent, work_ms}}");
            message.reject(Default::default()).await?;
            return Ok(());
        };
        let started = Utc::now().timestamp_millis();
        sleep(Duration::from_millis(job.work_ms)).await;
        let finished = Utc::now().timestamp_millis();

        if let Some(queue) = &self.settings.record_queue {
            let record = json!({
                "id": job.id, "sent": job.sent, "started": started, "finished": finished,
                "redelivered": message.redelivered, "host": self.settings.hostname,
            });
            publish(&self.jobs, "", queue, &record).await?;
        }
        // Acknowledge after the work: if this worker dies first, another one gets the message.
        message.ack(Default::default()).await?;

        if self.settings.report {
            let key = format!("queuepace.report.{}", self.settings.queue);
            let report = json!({ "sent": job.sent, "started": started, "finished": finished });
            if let Err(error) = publish(&self.reports, "amq.topic", &key, &report).await {
                eprintln!("the work is done, but its report was not sent: {error}");
            }
        }
        Ok(())
    }
}

async fn publish(channel: &Channel, exchange: &str, key: &str, body: &Value) -> Result<()> {
    let body = body.to_string();
    let persistent = BasicProperties::default().with_delivery_mode(2);
    channel
        .basic_publish(exchange.into(), key.into(), Default::default(), body.as_bytes(), persistent)
        .await?;
    Ok(())
}
