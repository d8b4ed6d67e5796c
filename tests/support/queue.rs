//! A queue of jobs, and the workers' own record of what became of them.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread::sleep;
use std::time::{Duration, Instant};

use chrono::Utc;
use itertools::Itertools;
use lapin::options::{BasicGetOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Connection};
use serde::Deserialize;
use serde_json::json;
use tokio::time::timeout;

use super::{block_on, secs, wait_for};

/// How long to wait for a broker that may be down.
const BROKER_TIMEOUT: Duration = secs(10);

/// One finished job, as its worker saw it. Times are milliseconds since 1970.
#[derive(Clone, Debug, Deserialize)]
pub struct Record {
    pub id: u64,
    pub sent: i64,
    pub started: i64,
    pub finished: i64,
    pub redelivered: bool,
    pub host: String,
}

/// A percentile of critical time, in seconds.
pub fn percentile(records: &[Record], percent: usize) -> f64 {
    let times = records.iter().map(|record| record.finished - record.sent).sorted().collect_vec();
    times[(times.len() * percent).div_ceil(100) - 1] as f64 / 1000.0
}

pub struct Queue {
    pub name: String,
    url: String,
    connection: Mutex<Option<(Connection, Channel)>>,
    sent: AtomicU64,
    records: Mutex<Vec<Record>>,
}

impl Queue {
    /// Declares the queue that workers write their record to, but not the queue of jobs.
    pub(super) fn new(url: String, name: &str) -> Self {
        let queue = Self {
            name: name.into(),
            url,
            connection: Mutex::default(),
            sent: AtomicU64::default(),
            records: Mutex::default(),
        };
        queue.declare(&queue.record_queue(), "classic");
        queue
    }

    pub fn declare(&self, name: &str, kind: &str) {
        let mut arguments = FieldTable::default();
        arguments.insert("x-queue-type".into(), AMQPValue::LongString(kind.into()));
        let durable = QueueDeclareOptions::durable();
        block_on(self.channel().queue_declare(name.into(), durable, arguments)).unwrap();
    }

    /// Publishes one message of any kind, on this queue's connection.
    pub fn publish(&self, exchange: &str, key: &str, body: &[u8], properties: BasicProperties) {
        let (channel, options) = (self.channel(), Default::default());
        block_on(channel.basic_publish(exchange.into(), key.into(), options, body, properties))
            .unwrap();
    }

    /// What the example worker needs to serve this queue, as `KEY=VALUE`.
    pub fn worker_env(&self) -> [String; 3] {
        [
            format!("AMQP_URL={}", self.url),
            format!("QUEUE={}", self.name),
            format!("RECORD_QUEUE={}", self.record_queue()),
        ]
    }

    /// Sends `count` jobs at once, that each take `work`.
    pub fn send(&self, count: u64, work: Duration) {
        self.send_stamped(count, work, Utc::now().timestamp() as u64);
    }

    /// Sends jobs with this value as their AMQP timestamp.
    pub fn send_stamped(&self, count: u64, work: Duration, timestamp: u64) {
        block_on(self.send_confirmed(self.channel(), count, work, timestamp)).unwrap();
    }

    /// Sends jobs while the broker may be down. Returns their ids if the broker confirms them.
    pub fn try_send(&self, count: u64, work: Duration) -> Option<Range<u64>> {
        let (channel, now) = (self.try_channel().ok()?, Utc::now().timestamp() as u64);
        block_on(async {
            timeout(BROKER_TIMEOUT, self.send_confirmed(channel, count, work, now)).await
        })
        .ok()?
        .ok()
    }

    async fn send_confirmed(
        &self,
        channel: Channel,
        count: u64,
        work: Duration,
        timestamp: u64,
    ) -> anyhow::Result<Range<u64>> {
        let (first, mut confirms) = (self.sent.fetch_add(count, SeqCst), Vec::new());
        for id in first..first + count {
            let sent = Utc::now().timestamp_millis();
            let job = json!({ "id": id, "sent": sent, "work_ms": work.as_millis() }).to_string();
            let stamped = BasicProperties::default().with_timestamp(timestamp);
            let (key, properties) = (self.name.as_str().into(), stamped.with_delivery_mode(2));
            let options = Default::default();
            confirms.push(
                channel.basic_publish("".into(), key, options, job.as_bytes(), properties).await?,
            );
        }
        for confirm in confirms {
            anyhow::ensure!(!confirm.await?.is_nack(), "the broker refused a job");
        }
        Ok(first..first + count)
    }

    /// Sends `per_second` jobs a second for `time`.
    pub fn send_steadily(&self, per_second: f64, time: Duration, work: Duration) {
        let start = Instant::now();
        for count in 1..=(per_second * time.as_secs_f64()).round() as u32 {
            self.send(1, work);
            let next = Duration::from_secs_f64(f64::from(count) / per_second);
            sleep(next.saturating_sub(start.elapsed()));
        }
    }

    pub fn ready(&self) -> u32 {
        self.declare_passively().message_count()
    }

    pub fn consumers(&self) -> u32 {
        self.declare_passively().consumer_count()
    }

    /// All that the workers have finished so far.
    pub fn records(&self) -> Vec<Record> {
        let (channel, mut records) = (self.channel(), self.records.lock().unwrap());
        let next =
            || channel.basic_get(self.record_queue().into(), BasicGetOptions { no_ack: true });
        while let Some(message) = block_on(next()).unwrap() {
            records.push(serde_json::from_slice(&message.data).unwrap());
        }
        records.clone()
    }

    /// Waits until every job that was sent is finished.
    #[track_caller]
    pub fn all_done(&self) -> Vec<Record> {
        let sent = self.sent.load(SeqCst) as usize;
        wait_for(&format!("all {sent} jobs of {} are finished", self.name), || {
            let records = self.records();
            (records.iter().unique_by(|record| record.id).count() == sent).then_some(records)
        })
    }

    /// Waits until every job is finished, and checks that none was delivered twice.
    #[track_caller]
    pub fn all_done_once(&self) -> Vec<Record> {
        let records = self.all_done();
        let redelivered = records.iter().filter(|record| record.redelivered).collect_vec();
        assert!(redelivered.is_empty(), "delivered more than once: {redelivered:?}");
        assert!(records.iter().map(|record| record.id).all_unique(), "a job was done twice");
        records
    }

    fn record_queue(&self) -> String {
        format!("record of {}", self.name)
    }

    fn declare_passively(&self) -> lapin::Queue {
        let (name, passive) = (self.name.as_str().into(), QueueDeclareOptions::default().passive());
        block_on(self.channel().queue_declare(name, passive, Default::default())).unwrap()
    }

    /// Connects again if the broker was restarted.
    pub fn channel(&self) -> Channel {
        self.try_channel().unwrap()
    }

    fn try_channel(&self) -> anyhow::Result<Channel> {
        let mut current = self.connection.lock().unwrap();
        let connect = async {
            let connection = Connection::connect(&self.url, Default::default()).await?;
            let channel = connection.create_channel().await?;
            channel.confirm_select(Default::default()).await?;
            anyhow::Ok((connection, channel))
        };
        let open = match current.take().filter(|(_, channel)| channel.status().connected()) {
            Some(open) => open,
            None => block_on(async { timeout(3 * BROKER_TIMEOUT, connect).await })??,
        };
        Ok(current.insert(open).1.clone())
    }
}
