//! Reads the depth of queues: their numbers of ready messages and of consumers.
//!
//! The depth comes from a passive `queue.declare`, which changes nothing and, unlike the HTTP APIs,
//! returns current numbers.

use std::{collections::HashMap, time::Duration};

use anyhow::{Result, anyhow, ensure};
use futures_util::{
    FutureExt,
    future::{BoxFuture, try_join_all},
};
use lapin::{Channel, options::QueueDeclareOptions, types::ShortString};
use tokio::time::{Instant, timeout};

use crate::{
    broker::amqp::{
        ACCESS_REFUSED, AmqpConnection, ErrorReply, NOT_FOUND, REQUEST_TIMEOUT, RESOURCE_LOCKED,
    },
    model::{QueueFault, QueueReading},
};

/// A declare of a queue whose node is down hangs for a minute. After this timeout the queue counts
/// as unresponsive, and the poll continues without it.
const DECLARE_TIMEOUT: Duration = Duration::from_secs(2);
/// A channel handles one request at a time, so several are used to hide the network latency.
const CHANNEL_COUNT: usize = 32;
/// How many declares of unresponsive queues may be pending at once. Each occupies a channel.
const MAX_PENDING_RETRIES: usize = 64;
/// A quorum queue without a leader reports no messages and no consumers. If a queue loses both at
/// once, that is not trusted for this long. By then the queue has elected a leader, or the
/// management API reports that it is down.
const LEADER_ELECTION_TIME: Duration = Duration::from_secs(10);

/// The reading of one queue, or the reason why it has none.
pub type ReadingResult = Result<QueueReading, QueueFault>;

type PendingDeclare = BoxFuture<'static, lapin::Result<DeclareResponse>>;

struct DeclareResponse {
    depth: ReadingResult,
    /// The channel, for reuse. The broker closes it when it rejects the declare.
    channel: Option<Channel>,
}

/// Reads queue depths on one connection.
pub struct DepthProbe {
    amqp: AmqpConnection,
    /// Each channel is opened on first use.
    channels: Vec<Option<Channel>>,
    /// The queues whose declare timed out, each with its pending declare, if it has one. They are
    /// retried in the background, so that they do not delay later polls.
    unresponsive: HashMap<String, Option<PendingDeclare>>,
    /// The queues whose last trusted depth had both messages and consumers, and when it was read.
    recently_active: HashMap<String, Instant>,
}

impl DepthProbe {
    pub fn new(amqp: AmqpConnection) -> Self {
        Self {
            amqp,
            channels: vec![None; CHANNEL_COUNT],
            unresponsive: HashMap::new(),
            recently_active: HashMap::new(),
        }
    }

    pub fn vhost(&self) -> &str {
        &self.amqp.vhost
    }

    /// Returns a reading for each queue, in which only `ready` and `consumers` are set. Fails only
    /// if the connection does.
    pub async fn read_depths(
        &mut self,
        queues: &[String],
    ) -> Result<HashMap<String, ReadingResult>> {
        let mut depths = self.declare_all(queues).await.map_err(|cause| {
            let node = &self.amqp.node;
            anyhow!("lost the broker at {node} ({cause}): workers stay while we reconnect")
        })?;
        self.detect_leader_elections(&mut depths);
        Ok(depths)
    }

    async fn declare_all(&mut self, queues: &[String]) -> Result<HashMap<String, ReadingResult>> {
        ensure!(self.amqp.connection.status().connected(), "the connection closed");
        self.collect_finished_retries();
        let (unresponsive, responsive): (Vec<&String>, Vec<&String>) =
            queues.iter().partition(|queue| self.unresponsive.contains_key(*queue));
        self.start_retries(&unresponsive);

        // The responsive queues are distributed round-robin over the channels.
        let mut batches = Vec::new();
        for (index, channel) in self.channels.iter_mut().enumerate().take(responsive.len()) {
            let batch = responsive.iter().copied().skip(index).step_by(CHANNEL_COUNT).collect();
            batches.push(declare_batch(&self.amqp, channel, batch));
        }
        let batches = try_join_all(batches).await?;

        let no_response = |queue: &str| Err(unavailable_fault(queue, "no answer"));
        let mut depths = HashMap::new();
        for queue in unresponsive {
            depths.insert(queue.clone(), no_response(queue));
        }
        for batch in batches {
            depths.extend(batch.depths);
            for (queue, declare) in batch.timed_out {
                depths.insert(queue.clone(), no_response(&queue));
                self.unresponsive.insert(queue, Some(declare));
            }
        }
        Ok(depths)
    }

    /// Checks the pending declares without waiting. A queue is responsive again once the broker
    /// has returned its depth or has said that it does not exist.
    fn collect_finished_retries(&mut self) {
        self.unresponsive.retain(|_, pending| {
            let Some(result) = pending.as_mut().and_then(FutureExt::now_or_never) else {
                return true;
            };
            *pending = None;
            let depth = result.map(|response| response.depth);
            let recovered = matches!(depth, Ok(Ok(_) | Err(QueueFault::Missing { .. })));
            !recovered
        });
    }

    fn start_retries(&mut self, queues: &[&String]) {
        let mut pending_count = self.unresponsive.values().flatten().count();
        for &queue in queues {
            if pending_count >= MAX_PENDING_RETRIES {
                break;
            }
            if let Some(pending) = self.unresponsive.get_mut(queue)
                && pending.is_none()
            {
                *pending = Some(passive_declare(self.amqp.clone(), None, queue.clone()).boxed());
                pending_count += 1;
            }
        }
    }

    /// Replaces a depth that suddenly shows no messages and no consumers with a fault. See
    /// [`LEADER_ELECTION_TIME`].
    fn detect_leader_elections(&mut self, depths: &mut HashMap<String, ReadingResult>) {
        self.recently_active.retain(|_, read_at| read_at.elapsed() < LEADER_ELECTION_TIME);
        for (queue, depth) in depths {
            match depth {
                Ok(QueueReading { ready: 1.., consumers: 1.., .. }) => {
                    self.recently_active.insert(queue.clone(), Instant::now());
                }
                Ok(QueueReading { ready: 0, consumers: 0, .. })
                    if self.recently_active.contains_key(queue) =>
                {
                    *depth = Err(unavailable_fault(queue, "it may be electing a leader"));
                }
                Ok(_) | Err(QueueFault::Missing { .. }) => {
                    self.recently_active.remove(queue);
                }
                Err(_) => {}
            }
        }
    }
}

#[derive(Default)]
struct DeclareBatch {
    depths: HashMap<String, ReadingResult>,
    timed_out: HashMap<String, PendingDeclare>,
}

/// Declares the queues one after another on `channel`, and replaces the channel when necessary.
async fn declare_batch(
    amqp: &AmqpConnection,
    channel: &mut Option<Channel>,
    queues: Vec<&String>,
) -> Result<DeclareBatch> {
    let mut batch = DeclareBatch::default();
    for queue in queues {
        let mut declare = passive_declare(amqp.clone(), channel.take(), queue.clone()).boxed();
        let mut response = timeout(DECLARE_TIMEOUT, &mut declare).await.ok();
        if response.is_none() {
            // If a new channel opens, the connection works and only this queue is unresponsive.
            let time_left = REQUEST_TIMEOUT - DECLARE_TIMEOUT;
            *channel = Some(timeout(time_left, amqp.connection.create_channel()).await??);
            response = (&mut declare).now_or_never();
        }
        match response.transpose()? {
            Some(response) => {
                *channel = response.channel;
                batch.depths.insert(queue.clone(), response.depth);
            }
            None => {
                batch.timed_out.insert(queue.clone(), declare);
            }
        }
    }
    Ok(batch)
}

async fn passive_declare(
    amqp: AmqpConnection,
    open_channel: Option<Channel>,
    queue: String,
) -> lapin::Result<DeclareResponse> {
    // No queue has a name that AMQP cannot carry, such as the delay queue of a very long name.
    let Ok(name) = ShortString::try_new(queue.as_str()) else {
        let missing = QueueFault::Missing { queue, vhost: amqp.vhost.to_string() };
        return Ok(DeclareResponse { depth: Err(missing), channel: open_channel });
    };
    let channel = match open_channel {
        Some(channel) => channel,
        None => amqp.connection.create_channel().await?,
    };
    let passive = QueueDeclareOptions { passive: true, ..Default::default() };
    match channel.queue_declare(name, passive, Default::default()).await {
        Ok(declared) => {
            let reading = QueueReading {
                ready: declared.message_count().into(),
                consumers: declared.consumer_count(),
                ..QueueReading::default()
            };
            Ok(DeclareResponse { depth: Ok(reading), channel: Some(channel) })
        }
        Err(error) => {
            let reply = ErrorReply::from_error(&error);
            match reply.and_then(|reply| fault_from_reply(queue, &amqp.vhost, reply)) {
                // A rejected declare closes the channel, but the connection stays open.
                Some(fault) => Ok(DeclareResponse { depth: Err(fault), channel: None }),
                None => Err(error),
            }
        }
    }
}

/// Returns `None` if the reply is not specific to the queue.
fn fault_from_reply(queue: String, vhost: &str, reply: ErrorReply) -> Option<QueueFault> {
    let remedy = match reply.code {
        NOT_FOUND if reply.text.starts_with("NOT_FOUND - no ") => {
            return Some(QueueFault::Missing { queue, vhost: vhost.into() });
        }
        // The broker uses the same code for a queue that has crashed, or whose node is down.
        NOT_FOUND => return Some(unavailable_fault(&queue, &reply.text)),
        ACCESS_REFUSED => {
            "give the user `read` permission on it, or `configure` on RabbitMQ 4.2.6 and 4.3.0"
        }
        RESOURCE_LOCKED => "an exclusive queue can have no pool of workers",
        _ => return None,
    };
    Some(QueueFault::Refused { queue, reply: reply.text, remedy })
}

/// The fault of a queue that exists, but cannot be read at the moment.
pub fn unavailable_fault(queue: &str, symptom: &str) -> QueueFault {
    let remedy = "its node seems to be down, and its workers stay until it is back";
    QueueFault::Refused { queue: queue.into(), reply: symptom.into(), remedy }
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
            let error = ErrorReply { code: NOT_FOUND, text: format!("NOT_FOUND - {reply}") };
            let fault = fault_from_reply("q".into(), "/", error).unwrap();
            assert_eq!(matches!(fault, QueueFault::Missing { .. }), missing, "{reply}");
        }
    }
}
