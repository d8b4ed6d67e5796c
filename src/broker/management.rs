//! The management API: a queue's kind, its late statistics, and who holds its messages.

use std::{collections::HashMap, time::Duration};

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use super::{
    Queues,
    api::Api,
    nodes::Nodes,
    stats::Deliveries,
    wanted::{DEAD, DELAYED},
};
use crate::{
    config,
    limits::LISTED_QUEUES,
    model::{Consumer, Reading, Stats},
};

/// Up to this many queues are asked for one by one; more are cheaper from the list.
const FEW: usize = 8;
const COLUMNS: &str = "name,type,state,auto_delete,exclusive,arguments,effective_policy_definition,\
    consumers,messages_ready,messages_unacknowledged,head_message_timestamp,message_stats";
/// A broker that collects no statistics still gives the depth if it is asked so.
const TOTALS: (&str, &str) = ("enable_queue_totals", "true");
const PAGE: usize = 500;
/// How often the nodes are looked up while all of them run.
const NODES_LAST: Duration = Duration::from_secs(5);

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
    #[serde(default)]
    auto_delete: bool,
    #[serde(default)]
    pub exclusive: bool,
    #[serde(default)]
    arguments: Value,
    #[serde(default)]
    effective_policy_definition: Value,
    consumers: Option<u32>,
    messages_ready: Option<u64>,
    messages_unacknowledged: Option<u64>,
    /// A number, or else null or an empty string.
    #[serde(default)]
    head_message_timestamp: Value,
    message_stats: Option<Deliveries>,
    #[serde(default)]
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
struct Node {
    name: String,
    running: bool,
}

#[derive(Deserialize)]
struct Channel {
    name: String,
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
    pub fn depth(&self) -> Option<Reading> {
        let (ready, consumers) =
            self.messages_ready.zip(self.consumers).filter(|_| !self.is_down())?;
        Some(Reading { ready, consumers, ..Reading::default() })
    }

    /// Dramatiq's queues are known by where they send dead messages.
    fn delay_queue(&self) -> Option<String> {
        let dead = self.arguments["x-dead-letter-routing-key"].as_str()?;
        (dead.strip_suffix(DEAD)? == self.name).then(|| format!("{}{DELAYED}", self.name))
    }

    pub fn stats(&self) -> Stats {
        Stats {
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
    pub(super) fn new(settings: &config::Broker, nodes: Nodes) -> Self {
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

    pub(super) async fn queues(&self, names: &Queues) -> Result<HashMap<String, Queue>> {
        let epoch = self.nodes.epoch();
        let queues = if are_few(names) {
            let mut queues = self.each(&names.names).await?;
            let delayed = Vec::from_iter(queues.iter().filter_map(Queue::delay_queue));
            queues.extend(self.each(&delayed).await?);
            queues
        } else {
            self.all().await?
        };
        let wanted = queues.into_iter().filter(|queue| names.concern(&queue.name));
        // A node that returns brings its totals back, which must not be taken for new work.
        if self.nodes.is_one_down() || self.nodes.running(NODES_LAST).is_none() {
            self.look_up_nodes().await;
        }
        let epoch = epoch();
        Ok(wanted.map(|queue| (queue.name.clone(), Queue { epoch, ..queue })).collect())
    }

    /// It takes the `monitoring` tag. Without it, the Prometheus plugin tells.
    async fn look_up_nodes(&self) {
        let nodes = self.get::<Vec<Node>>(&["api", "nodes"], &[("columns", "name,running")]).await;
        let Some(nodes) = nodes.ok().flatten().filter(|all| all.iter().any(|it| it.running)) else {
            return;
        };
        let all = Some(nodes.len());
        self.nodes.saw(nodes.into_iter().filter(|it| it.running).map(|it| it.name).collect(), all);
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
        let all: Option<Vec<ConsumerDetails>> =
            self.get(&["api", "consumers", &self.vhost], &[]).await?;
        let mut all = all.unwrap_or_default();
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
