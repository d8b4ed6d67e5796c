//! Subscribes to a timing source, by binding a temporary queue to its exchange.

use std::time::Duration;

use anyhow::{Result, anyhow};
use lapin::{
    Channel, Connection, Consumer, ExchangeKind, options::ExchangeDeclareOptions,
    types::ShortString,
};
use tokio::time::timeout;

use super::{celery, worker_reports};
use crate::{
    broker::{
        amqp::{ACCESS_REFUSED, ErrorReply, NOT_FOUND, declare_temporary_queue, reply_code},
        names::unique_queue_name,
    },
    model::TimingSource,
};

/// Bounds what the temporary queue may hold on the broker. The TTL is in milliseconds.
const QUEUE_LIMITS: [(&str, i32); 3] =
    [("x-max-length", 50_000), ("x-max-length-bytes", 32 * 1024 * 1024), ("x-message-ttl", 60_000)];
/// Subscribing takes several requests.
const SUBSCRIBE_TIMEOUT: Duration = Duration::from_secs(30);
const DEFAULT_PREFETCH: u16 = 1000;
/// Audit copies include the message body, so fewer are prefetched.
const AUDIT_PREFETCH: u16 = 200;

pub fn prefetch_count(source: &TimingSource) -> u16 {
    match source {
        TimingSource::Audit { .. } => AUDIT_PREFETCH,
        TimingSource::Reports | TimingSource::Celery => DEFAULT_PREFETCH,
    }
}

/// Where a timing source publishes its messages.
struct SourceBinding<'a> {
    /// What error messages call the source.
    description: &'static str,
    exchange: &'a str,
    routing_keys: Vec<&'a str>,
}

impl<'a> SourceBinding<'a> {
    fn of(source: &'a TimingSource) -> Self {
        match source {
            TimingSource::Reports => Self {
                description: "workers' reports",
                exchange: worker_reports::EXCHANGE,
                routing_keys: vec![worker_reports::BINDING_KEY],
            },
            TimingSource::Audit { exchange, key } => {
                Self { description: "audit copies", exchange, routing_keys: vec![key] }
            }
            TimingSource::Celery => Self {
                description: "Celery's events",
                exchange: celery::EXCHANGE,
                routing_keys: celery::BINDING_KEYS.into(),
            },
        }
    }
}

/// A name for the queue of a subscription. Retries must use the same one, because a queue that was
/// declared and could not be consumed from stays until the connection closes.
pub fn subscription_queue_name() -> String {
    unique_queue_name("tap")
}

/// The subscription lasts until the channel is dropped. An error names the permission or the
/// exchange that is missing.
pub async fn subscribe(
    connection: &Connection,
    source: &TimingSource,
    queue: &str,
) -> Result<(Channel, Consumer)> {
    let binding = SourceBinding::of(source);
    let prefetch = prefetch_count(source);
    let subscribing = async {
        match bind_and_consume(connection, queue, &binding, prefetch).await {
            Err(error)
                if *source == TimingSource::Celery && reply_code(&error) == Some(NOT_FOUND) =>
            {
                declare_celery_exchange(connection).await?;
                // The broker is still deleting the queue of the first attempt.
                bind_and_consume(connection, &subscription_queue_name(), &binding, prefetch).await
            }
            result => result,
        }
    };
    let remedy = match timeout(SUBSCRIBE_TIMEOUT, subscribing).await {
        Ok(Ok(subscription)) => return Ok(subscription),
        Ok(Err(error)) => remedy_for(&error, binding.exchange),
        Err(_) => "the broker did not answer in time".into(),
    };
    let description = binding.description;
    Err(anyhow!("{description}, which give the exact critical time, cannot be received: {remedy}"))
}

/// Celery declares its exchange with the same options, but only when it sends its first event,
/// which would then be missed.
async fn declare_celery_exchange(connection: &Connection) -> lapin::Result<()> {
    let durable = ExchangeDeclareOptions { durable: true, ..Default::default() };
    let channel = connection.create_channel().await?;
    channel
        .exchange_declare(celery::EXCHANGE.into(), ExchangeKind::Topic, durable, Default::default())
        .await
}

async fn bind_and_consume(
    connection: &Connection,
    queue: &str,
    binding: &SourceBinding<'_>,
    prefetch: u16,
) -> lapin::Result<(Channel, Consumer)> {
    let channel = connection.create_channel().await?;
    let queue = ShortString::from(queue);
    declare_temporary_queue(&channel, queue.as_str(), &QUEUE_LIMITS).await?;
    channel.basic_qos(prefetch, Default::default()).await?;
    let consumer = channel
        .basic_consume(queue.clone(), "".into(), Default::default(), Default::default())
        .await?;
    for &key in &binding.routing_keys {
        let exchange = binding.exchange.into();
        channel
            .queue_bind(queue.clone(), exchange, key.into(), Default::default(), Default::default())
            .await?;
    }
    Ok((channel, consumer))
}

fn remedy_for(error: &lapin::Error, exchange: &str) -> String {
    match ErrorReply::from_error(error) {
        Some(ErrorReply { code: NOT_FOUND, .. }) => {
            format!("there is no exchange `{exchange}`: check its name")
        }
        // The text is like "ACCESS_REFUSED - read access to exchange 'audit' in vhost ...".
        Some(ErrorReply { code: ACCESS_REFUSED, text }) => {
            let permission = ["configure", "write", "read"]
                .into_iter()
                .find(|permission| text.contains(&format!("- {permission} access to ")));
            match permission {
                Some(permission) if text.contains(" access to queue ") => format!(
                    "the user lacks `{permission}` permission on queues that match ^queuepace\\., \
                     and needs all three there"
                ),
                Some(permission) if text.contains(" access to exchange ") => {
                    format!("give the user `{permission}` permission on the exchange `{exchange}`")
                }
                _ => format!("widen the user's permissions ({text})"),
            }
        }
        _ => error.to_string(),
    }
}
