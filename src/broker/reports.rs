//! Workers' own reports of critical time, taken from `amq.topic` through a queue of ours.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use anyhow::{Context, Result};
use futures_util::StreamExt;
use lapin::{
    Channel,
    options::{BasicConsumeOptions, QueueDeclareOptions},
    types::{AMQPValue, FieldTable},
};
use serde::Deserialize;
use tokio::{task::JoinHandle, time::timeout};

use super::{
    Queues,
    amqp::{DEADLINE, Session},
};
use crate::model::Report;

const KEY_PREFIX: &str = "queuepace.report.";
/// The most reports that wait for us, on the broker and again for each queue here.
const MOST_WAITING: u16 = 50_000;
/// A message that claims to have taken longer than 90 days has a wrong timestamp.
const LONGEST_MS: f64 = 90.0 * 86_400_000.0;

type Inbox = Mutex<HashMap<String, Vec<Report>>>;

pub(super) struct Reports {
    inbox: Arc<Inbox>,
    reader: JoinHandle<()>,
    /// Closing it deletes the queue.
    _channel: Channel,
}

/// Milliseconds since 1970.
#[derive(Deserialize)]
struct Times {
    sent: f64,
    started: Option<f64>,
    finished: f64,
}

impl Reports {
    pub async fn open(session: &Session, queues: &Queues) -> Result<Self> {
        let opened = timeout(DEADLINE * 6, Self::subscribe(session, queues)).await;
        opened.map_err(anyhow::Error::from).and_then(|result| Ok(result?)).context(
            "workers' reports of exact critical time cannot be received: give the user `read` \
             on amq.topic, and all three permissions on ^queuepace\\.",
        )
    }

    async fn subscribe(session: &Session, queues: &Queues) -> lapin::Result<Self> {
        let channel = session.connection.create_channel().await?;
        let name = format!("queuepace.reports.{:016x}", rand::random::<u64>());
        let name = name.as_str();
        let ours = QueueDeclareOptions { exclusive: true, auto_delete: true, ..Default::default() };
        let mut limits = FieldTable::default();
        limits.insert("x-max-length".into(), AMQPValue::LongInt(MOST_WAITING.into()));
        limits.insert("x-queue-type".into(), AMQPValue::LongString("classic".into()));
        channel.queue_declare(name.into(), ours, limits).await?;
        let no_ack = BasicConsumeOptions { no_ack: true, ..Default::default() };
        let mut consumer =
            channel.basic_consume(name.into(), "".into(), no_ack, Default::default()).await?;
        let every_key = format!("{KEY_PREFIX}#");
        let (exchange, key) = ("amq.topic".into(), every_key.as_str().into());
        channel
            .queue_bind(name.into(), exchange, key, Default::default(), Default::default())
            .await?;

        let inbox = Arc::new(Inbox::default());
        let (filled, queues) = (inbox.clone(), queues.clone());
        let reader = tokio::spawn(async move {
            while let Some(Ok(delivery)) = consumer.next().await {
                let queue = delivery.routing_key.as_str().strip_prefix(KEY_PREFIX);
                let Some(queue) = queue.filter(|queue| queues.contains(*queue)) else { continue };
                let mut inbox = filled.lock().expect("no holder of the lock panics");
                let reports = inbox.entry(queue.into()).or_default();
                let room = usize::from(MOST_WAITING) - reports.len();
                reports.extend(parse(&delivery.data).take(room));
            }
        });
        Ok(Self { inbox, reader, _channel: channel })
    }

    pub fn take(&self) -> HashMap<String, Vec<Report>> {
        std::mem::take(&mut self.inbox.lock().expect("no holder of the lock panics"))
    }
}

impl Drop for Reports {
    fn drop(&mut self) {
        self.reader.abort();
    }
}

fn parse(body: &[u8]) -> impl Iterator<Item = Report> {
    let times = match body.trim_ascii_start().first() {
        Some(b'[') => serde_json::from_slice::<Vec<Times>>(body),
        _ => serde_json::from_slice(body).map(|one| vec![one]),
    };
    // Two clocks took these times, so a short one can come out below zero.
    let span = |from: f64, to: f64| (to - from < LONGEST_MS).then(|| (to - from).max(0.0) / 1000.0);
    times.unwrap_or_default().into_iter().filter_map(move |times| {
        Some(Report {
            critical_time: span(times.sent, times.finished)?,
            service_time: times.started.and_then(|started| span(started, times.finished)),
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_is_one_object_or_a_list_and_nonsense_is_dropped() {
        let read = |body: &str| Vec::from_iter(parse(body.as_bytes()));
        let one = r#"{"sent": 1799055015000, "started": 1799055016000, "finished": 1799055016500}"#;
        let report = Report { critical_time: 1.5, service_time: Some(0.5) };
        assert_eq!(read(one), [report]);
        assert_eq!(read(&format!(" [{one}, {one}]")), [report, report]);
        assert_eq!(read(r#"{"sent": 1799055015, "finished": 1799055016500}"#), []);
        assert_eq!(read("not json"), []);
    }
}
