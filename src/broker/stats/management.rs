//! A client for RabbitMQ's management API: queues, consumers, nodes and resource alarms.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use itertools::Itertools;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use super::{
    cluster::ClusterMembership,
    http_api::{ApiErrorText, BrokerHttpApi, is_unauthorized},
    message_stats::MessageStats,
    queue_info::{ConsumerDetails, QueueInfo, default_if_invalid},
};
use crate::{
    broker::watch_set::QueueSelector, config::BrokerSettings, limits::LISTED_QUEUES,
    model::Consumer,
};

/// Up to this many queues are fetched individually. For more, listing the vhost is cheaper.
const MAX_INDIVIDUAL_REQUESTS: usize = 8;
const QUEUE_COLUMNS: &str = "name,type,state,auto_delete,exclusive,arguments,\
    effective_policy_definition,consumers,messages_ready,messages_unacknowledged,\
    head_message_timestamp,message_stats";
/// With this query parameter, a broker that has statistics disabled still returns the depth.
const ENABLE_QUEUE_TOTALS: (&str, &str) = ("enable_queue_totals", "true");
const PAGE_SIZE: usize = 500;

const ERROR_TEXT: ApiErrorText = ApiErrorText {
    api_name: "management API",
    unreachable_remedy: "enable the rabbitmq_management plugin, or set management_url",
    unauthorized_remedy: "give the user the `monitoring` tag, \
                          or put another login in management_url",
};

pub struct ManagementApi {
    http: BrokerHttpApi,
    vhost: String,
    cluster: ClusterMembership,
}

#[derive(Deserialize)]
struct QueuePage {
    items: Vec<QueueInfo>,
    page_count: u32,
}

#[derive(Deserialize)]
struct AlarmCheck {
    #[serde(default)]
    alarms: Vec<ResourceAlarm>,
}

#[derive(Deserialize)]
struct ResourceAlarm {
    node: String,
    resource: String,
}

#[derive(Deserialize)]
pub struct NodeInfo {
    name: String,
    running: bool,
}

#[derive(Deserialize)]
struct ChannelInfo {
    name: String,
    #[serde(default, deserialize_with = "default_if_invalid")]
    messages_unacknowledged: Option<u64>,
    #[serde(default, deserialize_with = "default_if_invalid")]
    message_stats: Option<MessageStats>,
}

impl ManagementApi {
    pub(super) fn new(settings: &BrokerSettings, cluster: ClusterMembership) -> Self {
        let http = BrokerHttpApi::new(ERROR_TEXT, &settings.amqp.tls, &settings.management);
        Self { http, vhost: settings.amqp.vhost.clone(), cluster }
    }

    /// Fetches the selected queues and their Dramatiq delay queues, by name.
    pub(super) async fn queues(
        &self,
        selector: &QueueSelector,
    ) -> Result<HashMap<String, QueueInfo>> {
        let changes_before = self.cluster.change_count();
        let mut queues;
        if should_fetch_individually(selector) {
            queues = self.get_queues(&selector.names).await?;
            let delay_queues =
                queues.iter().filter_map(QueueInfo::dramatiq_delay_queue).collect_vec();
            queues.extend(self.get_queues(&delay_queues).await?);
        } else {
            queues = self.list_queues().await?;
            queues.retain(|queue| selector.matches_with_delay_queues(&queue.name));
            self.add_consumer_details(&mut queues).await;
        }
        // A node that returns adds its counters to the totals, which must not look like new work.
        if self.cluster.needs_refresh() {
            self.refresh_nodes().await;
        }
        let epoch = self.cluster.epoch_since(changes_before);

        let mut by_name = HashMap::new();
        for mut queue in queues {
            if selector.matches_with_delay_queues(&queue.name) {
                queue.epoch = epoch;
                by_name.insert(queue.name.clone(), queue);
            }
        }
        Ok(by_name)
    }

    /// Fetches each queue with a request of its own. Queues that do not exist are omitted.
    async fn get_queues<'a>(
        &self,
        names: impl IntoIterator<Item = &'a String>,
    ) -> Result<Vec<QueueInfo>> {
        let get_queue = async |name: &str| {
            self.get_json(&["api", "queues", &self.vhost, name], &[ENABLE_QUEUE_TOTALS]).await
        };
        let mut requests = Vec::new();
        for name in names {
            requests.push(get_queue(name));
        }
        Ok(try_join_all(requests).await?.into_iter().flatten().collect())
    }

    async fn list_queues(&self) -> Result<Vec<QueueInfo>> {
        let mut queues = Vec::new();
        for page_number in 1u32.. {
            ensure!(
                page_number as usize * PAGE_SIZE <= LISTED_QUEUES,
                "the vhost has over {LISTED_QUEUES} queues, which are too many to list"
            );
            let query = [
                ("page", &*page_number.to_string()),
                ("page_size", &PAGE_SIZE.to_string()),
                ("columns", QUEUE_COLUMNS),
                ENABLE_QUEUE_TOTALS,
            ];
            let page = self.get_json::<QueuePage>(&["api", "queues", &self.vhost], &query).await?;
            let Some(page) = page else { break };
            queues.extend(page.items);
            if page_number >= page.page_count {
                break;
            }
        }
        Ok(queues)
    }

    /// The listing of queues omits their consumers, so these are listed separately. An error is
    /// ignored, because a broker that has statistics disabled does not list consumers.
    async fn add_consumer_details(&self, queues: &mut [QueueInfo]) {
        if queues.iter().all(|queue| queue.consumers.unwrap_or(0) == 0) {
            return;
        }
        let columns = ("columns", "queue.name,prefetch_count,ack_required");
        let consumers = self.list_consumers(&[columns]).await.unwrap_or_default();
        let mut by_queue = consumers
            .into_iter()
            .filter_map(|consumer| Some((consumer.queue_name()?.to_owned(), consumer)))
            .into_group_map();
        for queue in queues {
            queue.consumer_details = by_queue.remove(&queue.name).unwrap_or_default();
        }
    }

    async fn list_consumers(&self, query: &[(&str, &str)]) -> Result<Vec<ConsumerDetails>> {
        Ok(self.get_json(&["api", "consumers", &self.vhost], query).await?.unwrap_or_default())
    }

    /// Lists the consumers of these queues, each with its IP address and its unacked messages.
    pub async fn consumers(&self, queues: &[String]) -> Result<Vec<Consumer>> {
        let selector = queues.iter().cloned().collect();
        let (consumers, channels) =
            tokio::try_join!(self.consumer_details(&selector), self.channels_by_name())?;
        let consumers = consumers.iter().filter_map(|consumer| {
            let channel_name = consumer.channel_details["name"].as_str()?;
            let address = consumer.channel_details["peer_host"].as_str()?.parse().ok()?;
            let channel = channels.get(channel_name);
            // An auto-ack consumer never has unacked messages, however busy it is.
            let unacked = channel.and_then(|it| it.messages_unacknowledged);
            let unacked = unacked.filter(|_| !consumer.is_auto_ack());
            let counters = channel.and_then(|it| it.message_stats?.counters());
            Some(Consumer { address, unacked, counters })
        });
        Ok(consumers.collect())
    }

    async fn consumer_details(&self, selector: &QueueSelector) -> Result<Vec<ConsumerDetails>> {
        if should_fetch_individually(selector) {
            let queues = self.get_queues(&selector.names).await?;
            return Ok(queues.into_iter().flat_map(|queue| queue.consumer_details).collect());
        }
        let mut consumers = self.list_consumers(&[]).await?;
        consumers
            .retain(|consumer| consumer.queue_name().is_some_and(|name| selector.matches(name)));
        Ok(consumers)
    }

    async fn channels_by_name(&self) -> Result<HashMap<String, ChannelInfo>> {
        let path = ["api", "vhosts", &self.vhost, "channels"];
        let query = [("columns", "name,messages_unacknowledged,message_stats")];
        let channels: Vec<ChannelInfo> = self.get_json(&path, &query).await?.unwrap_or_default();
        Ok(channels.into_iter().map(|channel| (channel.name.clone(), channel)).collect())
    }

    /// Updates the cluster membership, and returns the nodes, or none if the request fails. The
    /// request needs the `monitoring` tag. Without it, the Prometheus plugin provides the nodes.
    pub async fn refresh_nodes(&self) -> Vec<NodeInfo> {
        let query = [("columns", "name,running")];
        match self.get_json::<Vec<NodeInfo>>(&["api", "nodes"], &query).await {
            Ok(Some(nodes)) if nodes.iter().any(|node| node.running) => {
                let running =
                    nodes.iter().filter(|node| node.running).map(|node| node.name.clone());
                self.cluster.update(running.collect(), Some(nodes.len()));
                return nodes;
            }
            Err(error) if is_unauthorized(&error) => self.cluster.record_unauthorized(),
            _ => self.cluster.record_failed_refresh(),
        }
        Vec::new()
    }

    /// Whether the queue's node is certainly down. That needs a majority of running nodes: in a
    /// network partition, a minority reports the nodes on the other side as down.
    pub async fn is_on_down_node(&self, queue: &str) -> bool {
        if !self.cluster.has_down_node() {
            return false;
        }
        let path = ["api", "queues", &self.vhost, queue];
        let query = [("disable_stats", "true")];
        let Ok(Some(queue)) = self.get_json::<Value>(&path, &query).await else { return false };
        let (running, down): (Vec<_>, Vec<_>) =
            self.refresh_nodes().await.into_iter().partition(|node| node.running);
        running.len() > down.len() && down.iter().any(|node| queue["node"] == node.name)
    }

    /// Describes the memory and disk alarms that are in effect, such as "disk on rabbit@a".
    pub(super) async fn resource_alarm(&self) -> Result<Option<String>> {
        let path = ["api", "health", "checks", "alarms"];
        let check: Option<AlarmCheck> = self.get_json(&path, &[]).await?;
        let alarms = check.map(|check| check.alarms).unwrap_or_default();
        if alarms.is_empty() {
            return Ok(None);
        }
        let describe = |alarm: &ResourceAlarm| format!("{} on {}", alarm.resource, alarm.node);
        Ok(Some(alarms.iter().map(describe).join(", ")))
    }

    /// Whether the user may see the channels of other users.
    pub(super) async fn can_see_all_channels(&self) -> Result<bool> {
        let user: Option<Value> = self.get_json(&["api", "whoami"], &[]).await?;
        let tags = user.unwrap_or_default()["tags"].to_string();
        Ok(tags.contains("monitoring") || tags.contains("administrator"))
    }

    /// Returns `None` if the resource does not exist.
    async fn get_json<T: DeserializeOwned>(
        &self,
        path: &[&str],
        query: &[(&str, &str)],
    ) -> Result<Option<T>> {
        // The parser's error is discarded, because it may quote the response.
        let parse = |body: &str| serde_json::from_str(body).ok().context("this is not its answer");
        self.http.get(path, query, |body| body.map(parse).transpose()).await
    }
}

fn should_fetch_individually(selector: &QueueSelector) -> bool {
    selector.patterns.is_empty() && selector.names.len() <= MAX_INDIVIDUAL_REQUESTS
}
