//! Broadcasts messages between the instances of a project, through a fanout exchange.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use futures_util::TryStreamExt;
use lapin::{
    BasicProperties, Channel, Connection, ExchangeKind,
    options::{BasicConsumeOptions, ExchangeDeclareOptions},
    types::{FieldTable, ShortString},
};
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};

use super::leader_lock::ACCESS_REFUSED_RETRY_DELAY;
use crate::{
    broker::{
        amqp::{ACCESS_REFUSED, REQUEST_TIMEOUT, connect, declare_temporary_queue, reply_code},
        names::{project_scoped_name, unique_queue_name},
    },
    config::BrokerSettings,
};

const RESUBSCRIBE_DELAY: Duration = Duration::from_secs(1);
/// Allows for opening a connection before the message is published.
const PUBLISH_TIMEOUT: Duration = REQUEST_TIMEOUT.saturating_mul(2);
/// How many messages may wait in an instance's queue. Older ones are dropped.
const MAX_QUEUED_MESSAGES: i32 = 16;

/// Forwards the project's broadcasts to `incoming`, and resubscribes after errors. Never returns.
pub async fn receive_from_peers(
    connection: &Connection,
    settings: &BrokerSettings,
    project: &str,
    incoming: &mpsc::Sender<Vec<u8>>,
) {
    // Retries use the same name, because a queue that was declared and could not be consumed from
    // stays until the connection closes.
    let queue = unique_queue_name("peer");
    loop {
        let delay = match consume(connection, &queue, user_id(settings), project, incoming).await {
            Err(error) if reply_code(&error) == Some(ACCESS_REFUSED) => ACCESS_REFUSED_RETRY_DELAY,
            _ => RESUBSCRIBE_DELAY,
        };
        sleep(delay).await;
    }
}

async fn consume(
    connection: &Connection,
    queue: &str,
    expected_user: Option<ShortString>,
    project: &str,
    incoming: &mpsc::Sender<Vec<u8>>,
) -> lapin::Result<()> {
    let channel = connection.create_channel().await?;
    let exchange = ShortString::from(exchange_name(project).as_str());
    let queue = ShortString::from(queue);
    let no_arguments = FieldTable::default;

    let auto_delete = ExchangeDeclareOptions { auto_delete: true, ..Default::default() };
    channel
        .exchange_declare(exchange.clone(), ExchangeKind::Fanout, auto_delete, no_arguments())
        .await?;
    let limits = [("x-max-length", MAX_QUEUED_MESSAGES)];
    declare_temporary_queue(&channel, queue.as_str(), &limits).await?;
    let no_ack = BasicConsumeOptions { no_ack: true, ..Default::default() };
    let mut consumer =
        channel.basic_consume(queue.clone(), "".into(), no_ack, no_arguments()).await?;
    channel.queue_bind(queue, exchange, "".into(), Default::default(), no_arguments()).await?;

    while let Some(delivery) = consumer.try_next().await? {
        if *delivery.properties.user_id() == expected_user {
            drop(incoming.try_send(delivery.data));
        }
    }
    Ok(())
}

/// Broadcasts each `outgoing` message, until the channel is closed.
pub async fn publish_to_peers(
    settings: &BrokerSettings,
    project: &str,
    mut outgoing: mpsc::Receiver<Vec<u8>>,
) {
    let exchange = exchange_name(project);
    let mut publisher = PeerPublisher::default();
    while let Some(message) = outgoing.recv().await {
        // A failed publish is not retried, because the next message repeats the whole state.
        drop(timeout(PUBLISH_TIMEOUT, publisher.publish(settings, &exchange, &message)).await);
    }
}

/// Publishes on a separate connection, which it opens for the first message. During a memory or
/// disk alarm the broker stops reading from a connection that publishes, and the leader lock and
/// the queue readings must keep working.
#[derive(Default)]
struct PeerPublisher {
    connection: Option<Arc<Connection>>,
    channel: Option<Channel>,
}

impl PeerPublisher {
    async fn publish(
        &mut self,
        settings: &BrokerSettings,
        exchange: &str,
        message: &[u8],
    ) -> Result<()> {
        let connection = match &self.connection {
            Some(connection) if connection.status().connected() => connection.clone(),
            _ => {
                *self = Self::default();
                self.connection.insert(connect(&settings.amqp).await?.connection).clone()
            }
        };
        if connection.status().blocked() {
            return Ok(());
        }
        self.channel.take_if(|channel| !channel.status().connected());
        let channel = match &self.channel {
            Some(channel) => channel,
            None => self.channel.insert(connection.create_channel().await?),
        };
        let mut properties = BasicProperties::default();
        if let Some(user) = user_id(settings) {
            properties = properties.with_user_id(user);
        }
        channel
            .basic_publish(exchange.into(), "".into(), Default::default(), message, properties)
            .await?;
        Ok(())
    }
}

fn exchange_name(project: &str) -> String {
    project_scoped_name("peers", project)
}

/// The `user_id` property that messages between instances carry. The broker validates it against
/// the publisher's login, so another user of the vhost cannot forge a message that pauses a pool.
/// With certificate authentication, the user name is not known to the client.
fn user_id(settings: &BrokerSettings) -> Option<ShortString> {
    if settings.amqp.external {
        return None;
    }
    ShortString::try_new(settings.amqp.login.user.as_str()).ok()
}
