//! The management API: a queue's kind, its late statistics, and who holds its messages.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use itertools::Itertools;
use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use serde_json::Value;

use super::{
    Queues,
    api::{Api, is_refusal},
    nodes::Nodes,
    stats::Deliveries,
    wanted::{DEAD, DELAYED},
};
use crate::{
    config,
    limits::LISTED_QUEUES,
    model::{Consumer, QueueReading, QueueStats},
};

/// Up to this many queues are asked for one by one; more are cheaper from the list.
const FEW: usize = 8;
const COLUMNS: &str = "name,type,state,auto_delete,exclusive,arguments,effective_policy_definition,\
    consumers,messages_ready,messages_unacknowledged,head_message_timestamp,message_stats";
/// A broker that collects no statistics still gives the depth if it is asked so.
const TOTALS: (&str, &str) = ("enable_queue_totals", "true");
const PAGE: usize = 500;

#[derive(Clone)]
pub struct Management {
    api: Api,
    vhost: String,
    nodes: Nodes,
}

#[derive(Deserialize)]
pub(super) struct Queue {
    pub name: String,
    #[serde(rename = "type")]
    kind: Option<String>,
    state: Option<String>,
    #[serde(skip)]
    epoch: u32,
    #[serde(default, deserialize_with = "if_known")]
    auto_delete: bool,
    #[serde(default, deserialize_with = "if_known")]
    pub exclusive: bool,
    #[serde(default)]
    arguments: Value,
    #[serde(default)]
    effective_policy_definition: Value,
    #[serde(default, deserialize_with = "if_known")]
    consumers: Option<u32>,
    #[serde(default, deserialize_with = "if_known")]
    messages_ready: Option<u64>,
    #[serde(default, deserialize_with = "if_known")]
    messages_unacknowledged: Option<u64>,
    /// A number, or else null or an empty string.
    #[serde(default)]
    head_message_timestamp: Value,
    #[serde(default, deserialize_with = "if_known")]
    message_stats: Option<Deliveries>,
    #[serde(default, deserialize_with = "if_known")]
    consumer_details: Vec<ConsumerDetails>,
}

#[derive(Deserialize)]
struct ConsumerDetails {
    /// An object, or an empty list for a channel that is too new.
    #[serde(default)]
    channel_details: Value,
    /// 0 for no limit.
    prefetch_count: Option<u32>,
    ack_required: Option<bool>,
    #[serde(default)]
    queue: Value,
}

#[derive(Deserialize)]
struct Health {
    #[serde(default)]
    alarms: Vec<Alarm>,
}

#[derive(Deserialize)]
struct Alarm {
    node: String,
    resource: String,
}

#[derive(Deserialize)]
pub(super) struct Node {
    name: String,
    running: bool,
}

#[derive(Deserialize)]
struct Channel {
    name: String,
    #[serde(default, deserialize_with = "if_known")]
    messages_unacknowledged: Option<u64>,
}

#[derive(Deserialize)]
struct Page {
    items: Vec<Queue>,
    page_count: u32,
}

impl Queue {
    pub fn is_stream(&self) -> bool {
        self.kind.as_deref() == Some("stream")
    }

    /// Whether it has lost its node, or a quorum queue its leader.
    pub fn is_down(&self) -> bool {
        matches!(
            self.state.as_deref(),
            Some("down" | "minority" | "noproc" | "crashed" | "stopped")
        )
    }

    /// Whether its time runs out unless somebody uses it, and we can see it without doing so.
    pub fn may_expire(&self) -> bool {
        let limits = [&self.arguments["x-expires"], &self.effective_policy_definition["expires"]];
        limits.iter().any(|limit| !limit.is_null())
            && self.depth().is_some_and(|depth| depth.consumers == 0)
    }

    /// As it was some seconds ago.
    pub fn depth(&self) -> Option<QueueReading> {
        let (ready, consumers) =
            self.messages_ready.zip(self.consumers).filter(|_| !self.is_down())?;
        Some(QueueReading { ready, consumers, ..QueueReading::default() })
    }

    /// Dramatiq's queues are known by where they send dead messages.
    fn delay_queue(&self) -> Option<String> {
        let dead = self.arguments["x-dead-letter-routing-key"].as_str()?;
        (dead.strip_suffix(DEAD)? == self.name).then(|| format!("{}{DELAYED}", self.name))
    }

    pub fn stats(&self) -> QueueStats {
        QueueStats {
            counters: self.message_stats.and_then(|counts| counts.counters(false)),
            unacked: self.messages_unacknowledged,
            head_timestamp: self.head_message_timestamp.as_u64(),
            auto_delete: self.auto_delete,
            single_active: self.arguments["x-single-active-consumer"] == true,
            prefetch: (self.consumer_details.iter())
                .filter_map(|consumer| consumer.prefetch_count)
                .map(|limit| if limit == 0 { u32::MAX } else { limit })
                .max(),
            auto_ack: match &self.consumer_details[..] {
                [] => self.message_stats.is_some_and(Deliveries::auto_ack),
                consumers => consumers.iter().any(|it| it.ack_required == Some(false)),
            },
            polls: self.message_stats.and_then(Deliveries::polls),
            epoch: self.epoch,
        }
    }
}

impl Management {
    pub(super) fn new(settings: &config::BrokerSettings, nodes: Nodes) -> Self {
        let remedies = [
            "enable the rabbitmq_management plugin, or set management_url",
            "give the user the `monitoring` tag, or put another login in management_url",
        ];
        let api = Api::new("management API", remedies, &settings.amqp.tls, &settings.management);
        Self { api, vhost: settings.amqp.vhost.clone(), nodes }
    }

    async fn get<T: DeserializeOwned>(
        &self,
        path: &[&str],
        query: &[(&str, &str)],
    ) -> Result<Option<T>> {
        // The parser's own error may quote the answer.
        let parse = |body: &str| serde_json::from_str(body).ok().context("this is not its answer");
        self.api.get(path, query, |body| body.map(parse).transpose()).await
    }

    async fn each<'a>(&self, names: impl IntoIterator<Item = &'a String>) -> Result<Vec<Queue>> {
        let one =
            async |name: &str| self.get(&["api", "queues", &self.vhost, name], &[TOTALS]).await;
        let mut requests = Vec::new();
        for name in names {
            requests.push(one(name));
        }
        Ok(try_join_all(requests).await?.into_iter().flatten().collect())
    }

    async fn all(&self) -> Result<Vec<Queue>> {
        let mut queues = Vec::new();
        for number in 1.. {
            ensure!(
                number as usize * PAGE <= LISTED_QUEUES,
                "the vhost has over {LISTED_QUEUES} queues, which are too many to list"
            );
            let (page, size) = (number.to_string(), PAGE.to_string());
            let query = [("page", &*page), ("page_size", &size), ("columns", COLUMNS), TOTALS];
            let page: Option<Page> = self.get(&["api", "queues", &self.vhost], &query).await?;
            let Some(page) = page else { break };
            queues.extend(page.items);
            if number >= page.page_count {
                break;
            }
        }
        Ok(queues)
    }

    /// The list of queues leaves them out. A broker that keeps no statistics does not tell.
    async fn add_consumers(&self, queues: &mut [Queue]) {
        if queues.iter().all(|queue| queue.consumers.unwrap_or(0) == 0) {
            return;
        }
        let all =
            self.all_consumers(&[("columns", "queue.name,prefetch_count,ack_required")]).await;
        let mut by_queue = (all.into_iter().flatten())
            .into_group_map_by(|consumer| consumer.queue["name"].as_str().map(String::from));
        for queue in queues {
            queue.consumer_details = by_queue.remove(&Some(queue.name.clone())).unwrap_or_default();
        }
    }

    async fn all_consumers(&self, query: &[(&str, &str)]) -> Result<Vec<ConsumerDetails>> {
        Ok(self.get(&["api", "consumers", &self.vhost], query).await?.unwrap_or_default())
    }

    pub(super) async fn queues(&self, names: &Queues) -> Result<HashMap<String, Queue>> {
        let epoch = self.nodes.epoch();
        let queues = if are_few(names) {
            let mut queues = self.each(&names.names).await?;
            let delayed = Vec::from_iter(queues.iter().filter_map(Queue::delay_queue));
            queues.extend(self.each(&delayed).await?);
            queues
        } else {
            let mut queues = self.all().await?;
            queues.retain(|queue| names.concern(&queue.name));
            self.add_consumers(&mut queues).await;
            queues
        };
        let wanted = queues.into_iter().filter(|queue| names.concern(&queue.name));
        // A node that returns brings its totals back, which must not be taken for new work.
        if self.nodes.are_due() {
            self.look_up_nodes().await;
        }
        let epoch = epoch();
        Ok(wanted.map(|queue| (queue.name.clone(), Queue { epoch, ..queue })).collect())
    }

    /// It takes the `monitoring` tag. Without it, the Prometheus plugin tells.
    pub(super) async fn look_up_nodes(&self) -> Vec<Node> {
        match self.get::<Vec<Node>>(&["api", "nodes"], &[("columns", "name,running")]).await {
            Ok(Some(nodes)) if nodes.iter().any(|node| node.running) => {
                let running = nodes.iter().filter(|it| it.running).map(|it| it.name.clone());
                self.nodes.saw(running.collect(), Some(nodes.len()));
                return nodes;
            }
            Err(error) if is_refusal(&error) => self.nodes.refused(),
            _ => self.nodes.missed(),
        }
        Vec::new()
    }

    /// Whether it is sure that the queue's node is down. A minority may be what is cut off itself.
    pub(super) async fn is_stranded(&self, queue: &str) -> bool {
        if !self.nodes.one_is_down() {
            return false;
        }
        let path = ["api", "queues", &self.vhost, queue];
        let Ok(Some(queue)) = self.get::<Value>(&path, &[("disable_stats", "true")]).await else {
            return false;
        };
        let (up, down): (Vec<_>, Vec<_>) =
            self.look_up_nodes().await.into_iter().partition(|node| node.running);
        up.len() > down.len() && down.iter().any(|node| queue["node"] == node.name)
    }

    /// What the broker is short of and where, such as "disk on rabbit@a", while it has an alarm.
    pub(super) async fn alarm(&self) -> Result<Option<String>> {
        let health: Option<Health> = self.get(&["api", "health", "checks", "alarms"], &[]).await?;
        let alarms = health.into_iter().flat_map(|health| health.alarms);
        let alarms = alarms.map(|Alarm { node, resource }| format!("{resource} on {node}"));
        Ok(alarms.reduce(|all, next| format!("{all}, {next}")))
    }

    /// Whether the user may see other users' channels.
    pub(super) async fn sees_all(&self) -> Result<bool> {
        let user: Option<Value> = self.get(&["api", "whoami"], &[]).await?;
        let tags = user.unwrap_or_default()["tags"].to_string();
        Ok(tags.contains("monitoring") || tags.contains("administrator"))
    }

    async fn consumer_details(&self, names: &Queues) -> Result<Vec<ConsumerDetails>> {
        if are_few(names) {
            let queues = self.each(&names.names).await?;
            return Ok(queues.into_iter().flat_map(|queue| queue.consumer_details).collect());
        }
        let mut all = self.all_consumers(&[]).await?;
        all.retain(|consumer| consumer.queue["name"].as_str().is_some_and(|it| names.contains(it)));
        Ok(all)
    }

    /// Where the consumers of these queues connect from, and what each holds.
    pub async fn consumers(&self, names: &[String]) -> Result<Vec<Consumer>> {
        let (path, names) =
            (["api", "vhosts", &self.vhost, "channels"], names.iter().cloned().collect());
        let channels =
            self.get::<Vec<Channel>>(&path, &[("columns", "name,messages_unacknowledged")]);
        let (consumers, channels) = tokio::try_join!(self.consumer_details(&names), channels)?;
        let held: HashMap<_, _> = (channels.into_iter().flatten())
            .map(|channel| (channel.name, channel.messages_unacknowledged))
            .collect();
        let consumers = consumers.iter().filter_map(|consumer| {
            let channel = &consumer.channel_details;
            let unacked = held.get(channel["name"].as_str()?).copied().flatten();
            Some(Consumer {
                address: channel["peer_host"].as_str()?.parse().ok()?,
                // One that never acks shows none, however busy it is.
                unacked: unacked.filter(|_| consumer.ack_required != Some(false)),
            })
        });
        Ok(consumers.collect())
    }
}

fn are_few(queues: &Queues) -> bool {
    queues.patterns.is_empty() && queues.names.len() <= FEW
}

/// For what it does not know of a queue, the API writes null, "" or [], whatever the type.
fn if_known<'de, D: Deserializer<'de>, T: DeserializeOwned + Default>(
    field: D,
) -> Result<T, D::Error> {
    Ok(T::deserialize(Value::deserialize(field)?).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_without_a_value_is_unknown_and_spoils_no_other() {
        let text = r#"{"name": "q", "exclusive": null, "consumers": "", "message_stats": [],
                       "messages_ready": 1, "messages_unacknowledged": 2}"#;
        let queue: Queue = serde_json::from_str(text).unwrap();
        assert_eq!((queue.exclusive, queue.depth()), (false, None));
        assert_eq!(queue.stats(), QueueStats { unacked: Some(2), ..QueueStats::default() });
    }
}
