//! The AMQP connection, and fresh depth from passive declares.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, anyhow};
use futures_util::future::try_join_all;
use lapin::{
    Channel, Connection, ConnectionProperties, ErrorKind,
    options::QueueDeclareOptions,
    uri::{AMQPAuthority, AMQPQueryString, AMQPScheme, AMQPUri, AMQPUserInfo},
};
use tokio::time::timeout;

use super::QueueFault;
use crate::{config::Amqp, model::Reading};

pub(super) const DEADLINE: Duration = Duration::from_secs(5);
/// A channel answers one request at a time, so a distant broker is asked on several.
const CHANNELS: usize = 32;

pub(super) const ACCESS_REFUSED: u16 = 403;
pub(super) const NOT_FOUND: u16 = 404;
pub(super) const RESOURCE_LOCKED: u16 = 405;
const NOT_ALLOWED: u16 = 530;

type Depth = (String, Result<Reading, QueueFault>);

pub(super) struct Session {
    pub connection: Arc<Connection>,
    address: Amqp,
    channels: Vec<Option<Channel>>,
}

impl Session {
    pub async fn connect(address: &Amqp) -> Result<Self> {
        let uri = AMQPUri {
            scheme: if address.tls { AMQPScheme::AMQPS } else { AMQPScheme::AMQP },
            authority: AMQPAuthority {
                userinfo: AMQPUserInfo {
                    username: address.login.user.clone(),
                    password: address.login.password.expose().into(),
                },
                host: address.host.trim_matches(['[', ']']).into(),
                port: address.port,
            },
            vhost: address.vhost.clone(),
            query: AMQPQueryString {
                heartbeat: address.heartbeat.or(Some(5)),
                ..Default::default()
            },
        };
        let properties = ConnectionProperties::default().with_connection_name("queuepace".into());
        let connection = timeout(DEADLINE, Connection::connect_uri(uri, properties))
            .await
            .map_err(|_| unreachable(address, &"no answer in time"))?
            .map_err(|error| explain(address, &error))?;
        Ok(Self {
            connection: connection.into(),
            address: address.clone(),
            channels: vec![None; CHANNELS],
        })
    }

    pub fn vhost(&self) -> &str {
        &self.address.vhost
    }

    pub async fn depths(&mut self, queues: &[String]) -> Result<Vec<Depth>> {
        let Self { connection, address, channels } = self;
        let lost = |cause: &dyn std::fmt::Display| {
            anyhow!("lost the broker at {address} ({cause}): workers stay while we reconnect")
        };
        if !connection.status().connected() {
            return Err(lost(&"the connection closed"));
        }
        let (connection, vhost) = (&**connection, &address.vhost);
        let lanes =
            channels.iter_mut().enumerate().take(queues.len()).map(|(lane, channel)| async move {
                let mut depths = Vec::new();
                for queue in queues.iter().skip(lane).step_by(CHANNELS) {
                    let depth =
                        timeout(DEADLINE, depth(connection, channel, queue, vhost)).await??;
                    depths.push((queue.clone(), depth));
                }
                anyhow::Ok(depths)
            });
        Ok(try_join_all(lanes).await.map_err(|error| lost(&error))?.concat())
    }
}

async fn depth(
    connection: &Connection,
    kept: &mut Option<Channel>,
    queue: &str,
    vhost: &str,
) -> lapin::Result<Result<Reading, QueueFault>> {
    let channel = match kept.take() {
        Some(channel) => channel,
        None => connection.create_channel().await?,
    };
    let passive = QueueDeclareOptions { passive: true, ..Default::default() };
    let error = match channel.queue_declare(queue.into(), passive, Default::default()).await {
        Ok(queue) => {
            *kept = Some(channel);
            let (ready, consumers) = (queue.message_count().into(), queue.consumer_count());
            return Ok(Ok(Reading { ready, consumers, ..Reading::default() }));
        }
        Err(error) => error,
    };
    // A refusal closes the channel and leaves the connection.
    let queue = queue.to_owned();
    let (reply, remedy) = match refusal(&error) {
        Some((NOT_FOUND, _)) => return Ok(Err(QueueFault::Missing { queue, vhost: vhost.into() })),
        Some((ACCESS_REFUSED, reply)) => (reply, "give the user `configure` permission on it"),
        Some((RESOURCE_LOCKED, reply)) => (reply, "an exclusive queue can have no pool of workers"),
        _ => return Err(error),
    };
    Ok(Err(QueueFault::Refused { queue, reply, remedy }))
}

pub(super) fn refusal(error: &lapin::Error) -> Option<(u16, String)> {
    match error.kind() {
        ErrorKind::ProtocolError(reply) => Some((reply.get_id(), reply.get_message().to_string())),
        _ => None,
    }
}

fn explain(address: &Amqp, error: &lapin::Error) -> anyhow::Error {
    let (user, vhost) = (&address.login.user, &address.vhost);
    match refusal(error) {
        Some((ACCESS_REFUSED, _)) => anyhow!(
            "the broker at {address} refused the login of user `{user}`: check the user and the \
             password in the URL, where % is written as %25 (guest works only on the broker's host)"
        ),
        Some((NOT_ALLOWED, reply)) => anyhow!(
            "the broker at {address} refused vhost `{vhost}` ({reply}): check the vhost at the end \
             of the URL, and that user `{user}` has permissions on it"
        ),
        _ => unreachable(address, error),
    }
}

fn unreachable(address: &Amqp, cause: &dyn std::fmt::Display) -> anyhow::Error {
    let tls =
        if address.tls { ", and that its certificate is trusted (SSL_CERT_FILE)" } else { "" };
    anyhow!(
        "cannot reach the broker at {address} ({cause}): \
         check the host and the port, that RabbitMQ is running{tls}"
    )
}
