//! How the instances of a project talk to each other: through a fanout exchange of their own.

use std::time::Duration;

use anyhow::Result;
use futures_util::TryStreamExt;
use lapin::{
    BasicProperties, Channel, Connection, ExchangeKind,
    options::{BasicConsumeOptions, ExchangeDeclareOptions},
    types::ShortString,
};
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};

use super::{
    amqp::{ACCESS_REFUSED, DEADLINE, Session, refusal},
    lock::{REFUSAL_LASTS, declare_own, name},
    wanted::OURS,
};
use crate::config;

const RETRY: Duration = Duration::from_secs(1);

/// Passes on what is said, until it is dropped.
pub(super) async fn listen(
    connection: &Connection,
    broker: &config::BrokerSettings,
    project: &str,
    heard: &mpsc::Sender<Vec<u8>>,
) {
    loop {
        let refused = subscribe(connection, user(broker), project, heard)
            .await
            .err()
            .and_then(|it| refusal(&it));
        sleep(if matches!(refused, Some((ACCESS_REFUSED, _))) { REFUSAL_LASTS } else { RETRY })
            .await;
    }
}

async fn subscribe(
    connection: &Connection,
    us: Option<ShortString>,
    project: &str,
    heard: &mpsc::Sender<Vec<u8>>,
) -> lapin::Result<()> {
    let (channel, exchange) = (connection.create_channel().await?, name("peers", project));
    let queue = format!("{OURS}peer.{:016x}", rand::random::<u64>());
    let passing = ExchangeDeclareOptions { auto_delete: true, ..Default::default() };
    let (exchange, none) = (|| exchange.as_str().into(), Default::default);
    channel.exchange_declare(exchange(), ExchangeKind::Fanout, passing, none()).await?;
    declare_own(&channel, &queue, &[("x-max-length", 16)]).await?;
    let queue = || queue.as_str().into();
    let options = BasicConsumeOptions { no_ack: true, ..Default::default() };
    let mut words = channel.basic_consume(queue(), "".into(), options, none()).await?;
    channel.queue_bind(queue(), exchange(), "".into(), Default::default(), none()).await?;
    while let Some(word) = words.try_next().await? {
        if *word.properties.user_id() == us {
            drop(heard.try_send(word.data));
        }
    }
    Ok(())
}

/// Publishes on a connection of its own, opened at the first word: in an alarm the broker stops
/// reading from one that publishes, and the lock and the depths must go on.
pub(super) async fn tell(
    broker: &config::BrokerSettings,
    project: &str,
    mut said: mpsc::Receiver<Vec<u8>>,
) {
    let (exchange, mut kept) = (name("peers", project), None);
    while let Some(word) = said.recv().await {
        // The next word says it all again.
        drop(timeout(2 * DEADLINE, publish(broker, &mut kept, &exchange, &word)).await);
    }
}

async fn publish(
    broker: &config::BrokerSettings,
    kept: &mut Option<(Session, Option<Channel>)>,
    exchange: &str,
    word: &[u8],
) -> Result<()> {
    kept.take_if(|(session, _)| !session.connection.status().connected());
    let (Session { connection, .. }, channel) = match kept {
        Some(kept) => kept,
        None => kept.insert((Session::connect(&broker.amqp).await?, None)),
    };
    if connection.status().blocked() {
        return Ok(());
    }
    channel.take_if(|channel| !channel.status().connected());
    let channel = match channel {
        Some(channel) => channel,
        None => channel.insert(connection.create_channel().await?),
    };
    let signed =
        user(broker).into_iter().fold(BasicProperties::default(), BasicProperties::with_user_id);
    channel.basic_publish(exchange.into(), "".into(), Default::default(), word, signed).await?;
    Ok(())
}

/// The broker vouches for the name on a word, so that no other user of the vhost can pause our
/// pools. After a login by certificate we do not know our name.
fn user(broker: &config::BrokerSettings) -> Option<ShortString> {
    let name = Some(broker.amqp.login.user.as_str()).filter(|_| !broker.amqp.external)?;
    ShortString::try_new(name).ok()
}
