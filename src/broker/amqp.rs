//! The AMQP connection, and fresh depth from passive declares.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Result, anyhow};
use futures_util::{
    FutureExt,
    future::{BoxFuture, try_join_all},
};
use lapin::{Channel, Connection, ErrorKind, options::QueueDeclareOptions};
use tokio::time::{Instant, timeout};

use super::connect::connect;
use crate::model::QueueFault;
use crate::{
    config::{Amqp, Node},
    model::QueueReading,
};

pub(super) const DEADLINE: Duration = Duration::from_secs(5);
/// A declare of a queue whose node is down hangs for a minute. No other queue waits for that.
const PATIENCE: Duration = Duration::from_secs(2);
/// A channel answers one request at a time, so a distant broker is asked on several.
const CHANNELS: usize = 32;
/// How many hanging queues are asked again at once. Each holds a channel meanwhile.
const MOST_RETRIES: usize = 64;
/// A quorum queue without a leader claims to have no message and no consumer. Losing both at once
/// is believed only after this long, by when it has a leader or the management API says not.
const ELECTION: Duration = Duration::from_secs(10);

pub(super) const ACCESS_REFUSED: u16 = 403;
pub(super) const NOT_FOUND: u16 = 404;
pub(super) const RESOURCE_LOCKED: u16 = 405;

type Depth = Result<QueueReading, QueueFault>;
/// With its channel, if that is still open.
type Declare = BoxFuture<'static, lapin::Result<(Depth, Option<Channel>)>>;

pub(super) struct Session {
    pub connection: Arc<Connection>,
    /// The one that answered.
    pub node: Node,
    vhost: Arc<str>,
    channels: Vec<Option<Channel>>,
    /// The queues that did not answer in time, each with its declare if one is under way.
    hanging: Mutex<HashMap<String, Option<Declare>>>,
    /// When each queue last had both messages and consumers, if it did at the last look.
    served: HashMap<String, Instant>,
}

impl Session {
    pub async fn connect(address: &Amqp) -> Result<Self> {
        let (connection, node) = connect(address).await?;
        Ok(Self {
            connection: connection.into(),
            node,
            vhost: address.vhost.as_str().into(),
            channels: vec![None; CHANNELS],
            hanging: Mutex::default(),
            served: HashMap::new(),
        })
    }

    pub fn vhost(&self) -> &str {
        &self.vhost
    }

    pub async fn depths(&mut self, queues: &[String]) -> Result<Vec<(String, Depth)>> {
        let mut depths = self.ask(queues).await.map_err(|cause| {
            anyhow!("lost the broker at {} ({cause}): workers stay while we reconnect", self.node)
        })?;
        self.served.retain(|_, seen| seen.elapsed() < ELECTION);
        for (queue, depth) in &mut depths {
            match depth.as_ref().map(|depth| (depth.ready, depth.consumers)) {
                Ok((1.., 1..)) => drop(self.served.insert(queue.clone(), Instant::now())),
                Ok((0, 0)) if self.served.contains_key(queue) => {
                    *depth = Err(unavailable(queue, "it may be electing a leader"));
                }
                Ok(_) | Err(QueueFault::Missing { .. }) => drop(self.served.remove(queue)),
                Err(_) => {}
            }
        }
        Ok(depths)
    }

    async fn ask(&mut self, queues: &[String]) -> Result<Vec<(String, Depth)>> {
        let Self { connection, vhost, channels, hanging, .. } = self;
        anyhow::ensure!(connection.status().connected(), "the connection closed");
        let declare = |channel, queue: &String| {
            depth(connection.clone(), channel, queue.clone(), vhost.clone()).boxed()
        };
        let silent = |queue: &String| (queue.clone(), Err(unavailable(queue, "no answer")));
        let hanging = hanging.get_mut().expect("it is never locked");
        hanging.retain(|_, declare| match declare.as_mut().and_then(FutureExt::now_or_never) {
            Some(Ok((Ok(_) | Err(QueueFault::Missing { .. }), _))) => false,
            Some(_) => declare.take().is_some(),
            None => true,
        });
        let (late, prompt): (Vec<_>, Vec<_>) =
            queues.iter().partition(|queue| hanging.contains_key(*queue));
        let mut room = MOST_RETRIES.saturating_sub(hanging.values().flatten().count());
        for &queue in &late {
            if let Some(idle @ None) = hanging.get_mut(queue).filter(|_| room > 0) {
                (*idle, room) = (Some(declare(None, queue)), room - 1);
            }
        }

        let (prompt, declare, connection) = (&prompt, &declare, &**connection);
        let lanes = channels.iter_mut().enumerate().take(prompt.len());
        let lanes = lanes.map(|(lane, channel)| async move {
            let (mut depths, mut overdue) = (Vec::new(), Vec::new());
            for &queue in prompt.iter().skip(lane).step_by(CHANNELS) {
                let mut declare = declare(channel.take(), queue);
                let mut answer = timeout(PATIENCE, &mut declare).await.ok();
                if answer.is_none() {
                    // If the broker itself still answers, it is this queue alone that does not.
                    let fresh = timeout(DEADLINE - PATIENCE, connection.create_channel()).await??;
                    (*channel, answer) = (Some(fresh), (&mut declare).now_or_never());
                }
                match answer.transpose()? {
                    Some((depth, open)) => {
                        *channel = open;
                        depths.push((queue.clone(), depth));
                    }
                    None => overdue.push((queue.clone(), Some(declare))),
                }
            }
            anyhow::Ok((depths, overdue))
        });
        let mut depths = Vec::from_iter(late.into_iter().map(silent));
        for (answered, overdue) in try_join_all(lanes).await? {
            depths.extend(answered.into_iter().chain(overdue.iter().map(|it| silent(&it.0))));
            hanging.extend(overdue);
        }
        Ok(depths)
    }
}

async fn depth(
    connection: Arc<Connection>,
    kept: Option<Channel>,
    queue: String,
    vhost: Arc<str>,
) -> lapin::Result<(Depth, Option<Channel>)> {
    let channel = match kept {
        Some(channel) => channel,
        None => connection.create_channel().await?,
    };
    let passive = QueueDeclareOptions { passive: true, ..Default::default() };
    let error = match channel.queue_declare(queue.as_str().into(), passive, <_>::default()).await {
        Ok(queue) => {
            let (ready, consumers) = (queue.message_count().into(), queue.consumer_count());
            return Ok((
                Ok(QueueReading { ready, consumers, ..QueueReading::default() }),
                Some(channel),
            ));
        }
        Err(error) => error,
    };
    // A refusal closes the channel and leaves the connection.
    let fault = refusal(&error).and_then(|(code, reply)| fault(queue, &vhost, code, reply));
    Ok((Err(fault.ok_or(error)?), None))
}

fn fault(queue: String, vhost: &str, code: u16, reply: String) -> Option<QueueFault> {
    let remedy = match code {
        // The same code also stands for a queue that has crashed, or whose node is down.
        NOT_FOUND if reply.starts_with("NOT_FOUND - no ") => {
            return Some(QueueFault::Missing { queue, vhost: vhost.into() });
        }
        NOT_FOUND => return Some(unavailable(&queue, &reply)),
        ACCESS_REFUSED => {
            "give the user `read` permission on it, or `configure` on RabbitMQ 4.2.6 and 4.3.0"
        }
        RESOURCE_LOCKED => "an exclusive queue can have no pool of workers",
        _ => return None,
    };
    Some(QueueFault::Refused { queue, reply, remedy })
}

/// A queue that is there, and of which nothing can be known just now.
pub(super) fn unavailable(queue: &str, sign: &str) -> QueueFault {
    let remedy = "its node seems to be down, and its workers stay until it is back";
    QueueFault::Refused { queue: queue.into(), reply: sign.into(), remedy }
}

pub(super) fn refusal(error: &lapin::Error) -> Option<(u16, String)> {
    match error.kind() {
        ErrorKind::ProtocolError(reply) => Some((reply.get_id(), reply.get_message().to_string())),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_queue_that_does_not_exist_is_missing() {
        for (reply, missing) in [
            ("no queue 'q' in vhost '/'", true),
            (
                "home node 'rabbit@a' of durable queue 'q' in vhost '/' is down or inaccessible",
                false,
            ),
            ("failed to perform operation on queue 'q' in vhost '/' due to timeout", false),
            ("queue 'q' in vhost '/' process is stopped by supervisor", false),
            ("queue 'q' in vhost '/' has crashed and failed to restart", false),
        ] {
            let fault = fault("q".into(), "/", NOT_FOUND, format!("NOT_FOUND - {reply}")).unwrap();
            assert_eq!(matches!(fault, QueueFault::Missing { .. }), missing, "{reply}");
        }
    }
}
