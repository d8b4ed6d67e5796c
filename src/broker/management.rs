//! The management API: a queue's kind, its late statistics, and who holds its messages.

use std::collections::HashMap;

use anyhow::Result;
use futures_util::future::try_join_all;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use super::{Queues, api::Api, stats::Deliveries};
use crate::{
    config,
    model::{Consumer, Stats},
};

/// Up to this many queues are asked for one by one; more are cheaper from the list.
const FEW: usize = 8;
const COLUMNS: &str =
    "name,type,auto_delete,arguments,messages_unacknowledged,head_message_timestamp,message_stats";

#[derive(Clone)]
pub struct Management {
    api: Api,
    vhost: String,
}

#[derive(Deserialize)]
pub(super) struct Queue {
    name: String,
    #[serde(rename = "type")]
    kind: Option<String>,
    #[serde(default)]
    auto_delete: bool,
    #[serde(default)]
    arguments: Value,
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
        }
    }
}

impl Management {
    pub(super) fn new(settings: &config::Broker, client: reqwest::Client) -> Self {
        let remedy = "enable the rabbitmq_management plugin and give the user the `monitoring` \
                      tag, or set management_url";
        let api = Api::new("management API", remedy, client, &settings.management);
        Self { api, vhost: settings.amqp.vhost.clone() }
    }

    async fn get<T: DeserializeOwned>(
        &self,
        path: &[&str],
        query: &[(&str, &str)],
    ) -> Result<Option<T>> {
        self.api.get(path, query, |body| Ok(body.map(serde_json::from_str).transpose()?)).await
    }

    async fn each<'a>(&self, names: impl IntoIterator<Item = &'a String>) -> Result<Vec<Queue>> {
        let one = async |name: &str| self.get(&["api", "queues", &self.vhost, name], &[]).await;
        let mut requests = Vec::new();
        for name in names {
            requests.push(one(name));
        }
        Ok(try_join_all(requests).await?.into_iter().flatten().collect())
    }

    async fn all(&self) -> Result<Vec<Queue>> {
        let mut queues = Vec::new();
        for number in 1.. {
            let query =
                [("page", &*number.to_string()), ("page_size", "500"), ("columns", COLUMNS)];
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
        let queues = if names.len() <= FEW { self.each(names).await? } else { self.all().await? };
        let wanted = queues.into_iter().filter(|queue| names.contains(&queue.name));
        Ok(wanted.map(|queue| (queue.name.clone(), queue)).collect())
    }

    /// What the broker is short of and where, such as "disk on rabbit@a", while it has an alarm.
    pub(super) async fn alarm(&self) -> Result<Option<String>> {
        let health: Option<Health> = self.get(&["api", "health", "checks", "alarms"], &[]).await?;
        let alarms = health.into_iter().flat_map(|health| health.alarms);
        let alarms = alarms.map(|Alarm { node, resource }| format!("{resource} on {node}"));
        Ok(alarms.reduce(|all, next| format!("{all}, {next}")))
    }

    /// Where the consumers of these queues connect from, and what each holds.
    pub async fn consumers(&self, names: &[String]) -> Result<Vec<Consumer>> {
        let path = ["api", "vhosts", &self.vhost, "channels"];
        let channels =
            self.get::<Vec<Channel>>(&path, &[("columns", "name,messages_unacknowledged")]);
        let (queues, channels) = tokio::try_join!(self.each(names), channels)?;
        let held: HashMap<_, _> = (channels.into_iter().flatten())
            .map(|channel| (channel.name, channel.messages_unacknowledged))
            .collect();
        let consumers =
            queues.iter().flat_map(|queue| &queue.consumer_details).filter_map(|consumer| {
                let channel = &consumer.channel_details;
                Some(Consumer {
                    address: channel["peer_host"].as_str()?.parse().ok()?,
                    unacked: held.get(channel["name"].as_str()?).copied().flatten(),
                })
            });
        Ok(consumers.collect())
    }
}
