//! Exact times, copied from an exchange into a queue of our own. That queue is bounded and goes
//! away with us, and the user's queues get all that they would without it.

mod audit;
mod celery;
mod inbox;
mod reports;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use anyhow::{Result, anyhow};
use chrono::Utc;
use futures_util::StreamExt;
use lapin::{
    Channel, Connection, Consumer, ExchangeKind,
    message::Delivery,
    options::{BasicAckOptions, ExchangeDeclareOptions},
};
use tokio::{
    task::JoinHandle,
    time::{sleep, timeout},
};

use super::{
    Queues,
    amqp::{ACCESS_REFUSED, DEADLINE, NOT_FOUND, refusal},
    lock::declare_own,
    wanted::OURS,
};
use crate::model::{BrokerSnapshot, TimingSource, TimingWarning, Warning};
use inbox::Inbox;

/// What may wait for us on the broker: messages, bytes, and for how many milliseconds.
const LIMITS: [(&str, i32); 3] =
    [("x-max-length", 50_000), ("x-max-length-bytes", 32 << 20), ("x-message-ttl", 60_000)];
const RETRY: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Taps(BTreeMap<TimingSource, Listener>);

struct Listener {
    heard: Arc<Mutex<Heard>>,
    task: JoinHandle<()>,
}

#[derive(Default)]
struct Heard {
    inbox: Inbox,
    tasks: celery::Tasks,
    /// Why the tap is not open.
    problem: Option<String>,
}

impl Taps {
    /// A tap that is open already stays so, with all that it knows.
    pub fn configure(
        &mut self,
        connection: &Arc<Connection>,
        wanted: &BTreeMap<TimingSource, Queues>,
    ) {
        self.0.retain(|tap, _| wanted.contains_key(tap));
        for (tap, queues) in wanted {
            let listener = self.0.entry(tap.clone()).or_insert_with(|| {
                let heard = Arc::default();
                let task =
                    tokio::spawn(listen(connection.clone(), tap.clone(), Arc::clone(&heard)));
                Listener { heard, task }
            });
            lock(&listener.heard).inbox.queues = queues.clone();
        }
    }

    /// Adds all that has been heard since the last round.
    pub fn fill(&self, round: &mut BrokerSnapshot) {
        let now = clock();
        for (tap, listener) in &self.0 {
            let Heard { inbox, tasks, problem } = &mut *lock(&listener.heard);
            for (queue, reports) in inbox.take() {
                round.reports.entry(queue).or_default().extend(reports);
            }
            for (queue, held) in tasks.held(now) {
                let reading = round.queues.get_mut(queue).filter(|_| inbox.queues.contains(queue));
                if let Some(Ok(reading)) = reading {
                    held.amend(reading);
                }
            }
            let closed = problem.clone().map(|problem| (None, Warning::Broker(problem)));
            for (queue, warning) in inbox.warnings(now).chain(closed) {
                round.timing_warnings.push(TimingWarning { source: tap.clone(), queue, warning });
            }
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Heard {
    fn read(&mut self, tap: &TimingSource, delivery: &Delivery) {
        let (inbox, now) = (&mut self.inbox, clock());
        match tap {
            TimingSource::Reports => {
                reports::read(delivery.routing_key.as_str(), &delivery.data, now, inbox)
            }
            TimingSource::Audit { .. } => {
                audit::read(delivery.properties.headers().as_ref(), now, inbox)
            }
            TimingSource::Celery => self.tasks.read(&delivery.data, now, inbox),
        }
    }
}

fn lock(heard: &Mutex<Heard>) -> MutexGuard<'_, Heard> {
    heard.lock().expect("no holder of the lock panics")
}

/// Seconds since 1970, as are all times in this folder.
fn clock() -> f64 {
    inbox::seconds(Utc::now())
}

async fn listen(connection: Arc<Connection>, tap: TimingSource, heard: Arc<Mutex<Heard>>) {
    loop {
        match open(&connection, &tap).await {
            // Closing the channel deletes the queue.
            Ok((_channel, consumer)) => {
                lock(&heard).problem = None;
                drop(consume(consumer, &tap, &heard).await);
                lock(&heard).tasks = celery::Tasks::default();
            }
            // Nobody asked for these, and `check` says what keeps them away.
            Err(_) if tap == TimingSource::Reports => return,
            Err(error) => lock(&heard).problem = Some(error.to_string()),
        }
        sleep(RETRY).await;
    }
}

/// Acks bound what is on its way to us. One covers many messages, but never waits long, as the
/// broker closes a channel that holds a message for too long.
async fn consume(
    consumer: Consumer,
    tap: &TimingSource,
    heard: &Mutex<Heard>,
) -> lapin::Result<()> {
    let mut batches = consumer.ready_chunks(prefetch(tap).into());
    let (mut last, mut unacked) = (None, 0);
    loop {
        match timeout(RETRY, batches.next()).await {
            Ok(None) => return Ok(()),
            Ok(Some(batch)) => {
                let mut heard = lock(heard);
                for delivery in batch {
                    let delivery = delivery?;
                    heard.read(tap, &delivery);
                    (last, unacked) = (Some(delivery.acker), unacked + 1);
                }
                if unacked < prefetch(tap) / 4 {
                    continue;
                }
            }
            Err(_quiet) => {}
        }
        if let Some(last) = last.take() {
            last.ack(BasicAckOptions { multiple: true }).await?;
        }
        unacked = 0;
    }
}

fn prefetch(tap: &TimingSource) -> u16 {
    // Audit copies carry whole bodies.
    if matches!(tap, TimingSource::Audit { .. }) { 200 } else { 1000 }
}

/// The error names the very permission or exchange that is missing.
pub(super) async fn open(
    connection: &Connection,
    tap: &TimingSource,
) -> Result<(Channel, Consumer)> {
    let (what, exchange, keys) = match tap {
        TimingSource::Reports => ("workers' reports", "amq.topic", vec![reports::EVERY_KEY]),
        TimingSource::Audit { exchange, key } => {
            ("audit copies", exchange.as_str(), vec![key.as_str()])
        }
        TimingSource::Celery => ("Celery's events", celery::EXCHANGE, celery::KEYS.into()),
    };
    let opening = async {
        let opened = subscribe(connection, exchange, &keys, prefetch(tap)).await;
        let absent = |error| refusal(error).is_some_and(|(code, _)| code == NOT_FOUND);
        if *tap != TimingSource::Celery || !opened.as_ref().is_err_and(absent) {
            return opened;
        }
        // Celery would declare it just so, but with its first event, which we would then miss.
        let durable = ExchangeDeclareOptions { durable: true, ..Default::default() };
        let channel = connection.create_channel().await?;
        channel
            .exchange_declare(exchange.into(), ExchangeKind::Topic, durable, Default::default())
            .await?;
        subscribe(connection, exchange, &keys, prefetch(tap)).await
    };
    let remedy = match timeout(DEADLINE * 6, opening).await {
        Ok(Ok(opened)) => return Ok(opened),
        Ok(Err(error)) => remedy(&error, exchange),
        Err(_) => "the broker did not answer in time".into(),
    };
    Err(anyhow!("{what}, which give the exact critical time, cannot be received: {remedy}"))
}

async fn subscribe(
    connection: &Connection,
    exchange: &str,
    keys: &[&str],
    prefetch: u16,
) -> lapin::Result<(Channel, Consumer)> {
    let channel = connection.create_channel().await?;
    let name = format!("{OURS}tap.{:016x}", rand::random::<u64>());
    declare_own(&channel, &name, &LIMITS).await?;
    let name = || name.as_str().into();
    channel.basic_qos(prefetch, Default::default()).await?;
    let consumer =
        channel.basic_consume(name(), "".into(), Default::default(), Default::default()).await?;
    for &key in keys {
        let (exchange, key) = (exchange.into(), key.into());
        channel.queue_bind(name(), exchange, key, Default::default(), Default::default()).await?;
    }
    Ok((channel, consumer))
}

fn remedy(error: &lapin::Error, exchange: &str) -> String {
    match refusal(error) {
        Some((NOT_FOUND, _)) => format!("there is no exchange `{exchange}`: check its name"),
        // It reads like "ACCESS_REFUSED - read access to exchange 'audit' in vhost ...".
        Some((ACCESS_REFUSED, reply)) => {
            let permission = ["configure", "write", "read"]
                .into_iter()
                .find(|permission| reply.contains(&format!("- {permission} access to ")));
            match permission {
                Some(permission) if reply.contains(" access to queue ") => format!(
                    "the user lacks `{permission}` permission on queues that match ^queuepace\\., \
                     and needs all three there"
                ),
                Some(permission) if reply.contains(" access to exchange ") => {
                    format!("give the user `{permission}` permission on the exchange `{exchange}`")
                }
                _ => format!("widen the user's permissions ({reply})"),
            }
        }
        _ => error.to_string(),
    }
}
