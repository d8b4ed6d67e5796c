//! A client for RabbitMQ's Prometheus plugin, whose counters are current.
//!
//! A delivery and its ack are counted on the consumer's node, and the gauges are on the node of the
//! queue's leader. A poll therefore fails unless it has scraped every running node.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Mutex,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::join_all;
use itertools::Itertools;

use super::{
    cluster::ClusterMembership,
    http_api::{ApiErrorText, BrokerHttpApi, EndpointError},
    message_stats::MessageStats,
};
use crate::{
    broker::watch_set::QueueSelector,
    config::BrokerSettings,
    model::{Counters, QueueStats},
};

/// An older list of nodes is refreshed from this plugin. That is rarely needed, because the
/// management API refreshes the list more often and at less cost.
const MAX_NODE_LIST_AGE: Duration = Duration::from_secs(15);

const ERROR_TEXT: ApiErrorText = ApiErrorText {
    api_name: "Prometheus plugin",
    unreachable_remedy: "enable the rabbitmq_prometheus plugin, or set prometheus_url",
    unauthorized_remedy: "put its login in prometheus_url",
};

pub struct PrometheusPlugin {
    http: BrokerHttpApi,
    vhost: String,
    cluster: ClusterMembership,
    /// The index of the endpoint at which each node responded in the last poll.
    endpoint_by_node: Mutex<BTreeMap<String, usize>>,
}

struct NodeScrape {
    /// Empty for older plugins, which do not name their node in the detailed metrics.
    node_name: String,
    queues: HashMap<String, ScrapedQueue>,
}

/// The metrics of one queue, on one node or summed over all nodes.
#[derive(Clone, Copy, Default)]
struct ScrapedQueue {
    unacked: Option<u64>,
    head_timestamp: Option<u64>,
    message_stats: MessageStats,
}

impl PrometheusPlugin {
    pub fn new(settings: &BrokerSettings, cluster: ClusterMembership) -> Self {
        Self {
            http: BrokerHttpApi::new(ERROR_TEXT, &settings.amqp.tls, &settings.prometheus),
            vhost: settings.amqp.vhost.clone(),
            cluster,
            endpoint_by_node: Mutex::default(),
        }
    }

    /// Scrapes every running node, and returns the totals by queue name. The head message
    /// timestamps are optional, because their metric family is large.
    pub async fn queues(
        &self,
        selector: &QueueSelector,
        with_timestamps: bool,
    ) -> Result<HashMap<String, QueueStats>> {
        let changes_before = self.cluster.change_count();
        let endpoints = self.endpoints_to_scrape();
        let requests = endpoints.iter().map(|&index| self.scrape(index, selector, with_timestamps));
        let results = join_all(requests).await;

        let mut scrapes = Vec::new();
        let mut endpoint_by_node = BTreeMap::new();
        let mut errors = Vec::new();
        for (endpoint_index, result) in endpoints.into_iter().zip(results) {
            match result {
                Ok(NodeScrape { node_name, queues }) => {
                    // Two endpoints may lead to the same node, which must be counted only once.
                    let is_new_node = endpoint_by_node.insert(node_name, endpoint_index).is_none();
                    if is_new_node {
                        scrapes.push(queues);
                    }
                }
                Err(error) => errors.push(EndpointError { endpoint_index, error }),
            }
        }
        let scraped_nodes: BTreeSet<String> = endpoint_by_node.keys().cloned().collect();
        *self.endpoint_by_node.lock().expect("no holder of the lock panics") = endpoint_by_node;
        if scraped_nodes.is_empty() {
            return Err(self.http.combine_errors(errors));
        }

        let running_nodes = self.running_nodes().await?;
        // The name of a single node is not compared, because older plugins do not give it.
        let is_single_node = scraped_nodes.len() == 1 && running_nodes.len() == 1;
        if scraped_nodes != running_nodes && !is_single_node {
            if !errors.is_empty() || !scraped_nodes.is_subset(&running_nodes) {
                self.cluster.invalidate();
            }
            bail!(
                "each node's Prometheus plugin counts only its own share, and not all of {} are \
                 read: give the address of each in prometheus_url, and not a load balancer's",
                running_nodes.iter().format(", ")
            );
        }
        Ok(sum_over_nodes(scrapes, self.cluster.epoch_since(changes_before)))
    }

    async fn scrape(
        &self,
        endpoint_index: usize,
        selector: &QueueSelector,
        with_timestamps: bool,
    ) -> Result<NodeScrape> {
        let mut query = vec![
            ("vhost", self.vhost.as_str()),
            ("family", "queue_delivery_metrics"),
            ("family", "queue_coarse_metrics"),
        ];
        if with_timestamps {
            query.push(("family", "queue_metrics"));
        }
        let text = self.http.get_from(endpoint_index, &["metrics", "detailed"], &query).await?;
        let text = text.context("404 Not Found")?;
        Ok(NodeScrape {
            node_name: parse_node_name(&text).unwrap_or_default(),
            queues: parse_queues(&text, &self.vhost, selector)?,
        })
    }

    /// A node that is down would delay every poll. So if the endpoints of all running nodes are
    /// known, only those are scraped.
    fn endpoints_to_scrape(&self) -> Vec<usize> {
        let all_endpoints = || (0..self.http.endpoint_count()).collect();
        // The list is refreshed only after a scrape, so it may be older than usual here.
        let Some(running_nodes) = self.cluster.running_nodes(MAX_NODE_LIST_AGE * 2) else {
            return all_endpoints();
        };
        let endpoint_by_node = self.endpoint_by_node.lock().expect("no holder of the lock panics");
        let known_endpoints: Option<Vec<usize>> =
            running_nodes.iter().map(|node| endpoint_by_node.get(node).copied()).collect();
        known_endpoints.unwrap_or_else(all_endpoints)
    }

    async fn running_nodes(&self) -> Result<BTreeSet<String>> {
        if let Some(running) = self.cluster.running_nodes(MAX_NODE_LIST_AGE) {
            return Ok(running);
        }
        let parse = |text: Option<&str>| parse_running_nodes(text.context("404 Not Found")?);
        let running = self.http.get(&["metrics"], &[], parse).await?;
        self.cluster.update(running.clone(), None);
        Ok(running)
    }
}

impl ScrapedQueue {
    fn add(&mut self, other: Self) {
        // Gauges are not summed: after a change of leader, the old leader still shows its last
        // values for a moment.
        let largest = |values: [Option<u64>; 2]| values.into_iter().flatten().max();
        self.unacked = largest([self.unacked, other.unacked]);
        self.head_timestamp = largest([self.head_timestamp, other.head_timestamp]);
        self.message_stats = self.message_stats.plus(other.message_stats);
    }

    fn stats(self, epoch: u32) -> QueueStats {
        let counters = self.message_stats.counters();
        QueueStats {
            counters: counters.map(|counters| Counters { live: true, ..counters }),
            unacked: self.unacked,
            head_timestamp: self.head_timestamp,
            basic_gets: self.message_stats.basic_get_count(),
            auto_ack: self.message_stats.is_mostly_auto_ack(),
            epoch,
            ..QueueStats::default()
        }
    }
}

fn sum_over_nodes(
    scrapes: Vec<HashMap<String, ScrapedQueue>>,
    epoch: u32,
) -> HashMap<String, QueueStats> {
    let mut totals: HashMap<String, ScrapedQueue> = HashMap::new();
    for (name, queue) in scrapes.into_iter().flatten() {
        totals.entry(name).or_default().add(queue);
    }
    totals.into_iter().map(|(name, total)| (name, total.stats(epoch))).collect()
}

fn parse_node_name(text: &str) -> Option<String> {
    label_values(text, "rabbitmq_identity_info", "rabbitmq_node").next()
}

/// Returns the node that served these metrics, and the nodes that it is connected to.
fn parse_running_nodes(text: &str) -> Result<BTreeSet<String>> {
    const PEER_METRIC: &str = "erlang_vm_dist_node_state";
    let own_name = parse_node_name(text).filter(|_| text.contains(PEER_METRIC));
    let own_name = own_name.context("it does not tell of the cluster's nodes")?;
    // The command-line tools connect as Erlang nodes too.
    let peers =
        label_values(text, PEER_METRIC, "peer").filter(|peer| !peer.starts_with("rabbitmqcli"));
    Ok(peers.chain([own_name]).collect())
}

fn parse_queues(
    text: &str,
    vhost: &str,
    selector: &QueueSelector,
) -> Result<HashMap<String, ScrapedQueue>> {
    ensure!(text.contains("# TYPE "), "the answer is not Prometheus text");
    let mut queues: HashMap<String, ScrapedQueue> = HashMap::new();
    for sample in text.lines().filter_map(QueueSample::parse) {
        let Some(name) = label_value(sample.labels, "queue") else { continue };
        if !selector.matches_with_delay_queues(&name)
            || label_value(sample.labels, "vhost").as_deref() != Some(vhost)
        {
            continue;
        }
        let queue = queues.entry(name).or_default();
        let field = match sample.metric {
            "messages_unacked" => &mut queue.unacked,
            "head_message_timestamp" => &mut queue.head_timestamp,
            "messages_delivered_ack_total" => &mut queue.message_stats.deliver,
            "messages_delivered_total" => &mut queue.message_stats.deliver_no_ack,
            "get_ack_total" => &mut queue.message_stats.get,
            "get_total" => &mut queue.message_stats.get_no_ack,
            "get_empty_total" => &mut queue.message_stats.get_empty,
            "messages_redelivered_total" => &mut queue.message_stats.redeliver,
            "messages_acked_total" => &mut queue.message_stats.ack,
            _ => continue,
        };
        *field = Some(sample.value);
    }
    Ok(queues)
}

/// A line of the form `rabbitmq_detailed_queue_<metric>{<labels>} <value>`.
struct QueueSample<'a> {
    metric: &'a str,
    labels: &'a str,
    value: u64,
}

impl<'a> QueueSample<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let (metric, rest) = line.strip_prefix("rabbitmq_detailed_queue_")?.split_once('{')?;
        let (labels, value) = rest.rsplit_once("} ")?;
        let value = value.parse::<f64>().ok().filter(|value| value.is_finite())?;
        Some(Self { metric, labels, value: value as u64 })
    }
}

/// The value of `label` in each series of `metric`.
fn label_values(text: &str, metric: &str, label: &str) -> impl Iterator<Item = String> {
    text.lines()
        .filter_map(move |line| label_value(line.strip_prefix(metric)?.strip_prefix('{')?, label))
}

/// Finds `label` in a list such as `vhost="/",queue="orders"`, and unescapes its value.
fn label_value(mut labels: &str, label: &str) -> Option<String> {
    loop {
        let (name, rest) = labels.trim_start_matches(',').split_once("=\"")?;
        let mut characters = rest.chars();
        let mut value = String::new();
        loop {
            match characters.next()? {
                '"' => break,
                '\\' => match characters.next()? {
                    'n' => value.push('\n'),
                    escaped => value.push(escaped),
                },
                character => value.push(character),
            }
        }
        if name == label {
            return Some(value);
        }
        labels = characters.as_str();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_queue_is_found_by_its_escaped_name_and_its_vhost() {
        let text = r#"# TYPE rabbitmq_detailed_queue_messages_unacked gauge
rabbitmq_detailed_queue_messages_unacked{vhost="/",queue="a\"} 1,b\\"} 2
rabbitmq_detailed_queue_messages_unacked{vhost="other",queue="a\"} 1,b\\"} 9
rabbitmq_detailed_queue_head_message_timestamp{vhost="/",queue="a\"} 1,b\\"} NaN
rabbitmq_detailed_queue_messages_delivered_ack_total{queue="a\"} 1,b\\",vhost="/"} 8
rabbitmq_detailed_queue_messages_redelivered_total{vhost="/",queue="a\"} 1,b\\"} 1
rabbitmq_detailed_queue_messages_acked_total{vhost="/",queue="a\"} 1,b\\"} 5"#;
        let name = r#"a"} 1,b\"#;
        let counters = Some(Counters { delivered: 7, finished: 5, redelivered: 1, live: true });
        let queues = sum_over_nodes(
            vec![parse_queues(text, "/", &QueueSelector::from_iter([name.into()])).unwrap()],
            0,
        );
        assert_eq!(
            queues[name],
            QueueStats { counters, unacked: Some(2), ..QueueStats::default() }
        );
        assert!(parse_queues("<html>", "/", &QueueSelector::default()).is_err());
    }

    #[test]
    fn a_cluster_is_the_node_and_its_peers_and_is_unknown_without_them() {
        let own = "rabbitmq_identity_info{rabbitmq_node=\"rabbit@a\",rabbitmq_cluster=\"c\"} 1\n";
        let peers = r#"erlang_vm_dist_node_state{peer="rabbit@b"} 3
erlang_vm_dist_node_state{peer="rabbitmqcli-7-rabbit@a"} 3"#;
        assert_eq!(
            parse_running_nodes(&format!("{own}{peers}")).unwrap().iter().join(" "),
            "rabbit@a rabbit@b"
        );
        assert!(parse_running_nodes(own).is_err());
    }
}
