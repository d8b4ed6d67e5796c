//! The broker's Prometheus plugin, whose counters are live.
//!
//! A delivery and its ack are counted on the consumer's node, and the gauges are on the node of the
//! queue's leader. So an answer needs every running node, or there is none.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Mutex,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::join_all;
use itertools::Itertools;

use super::{Queues, api::Api, nodes::Nodes, stats::Deliveries};
use crate::{config, model::QueueStats};

/// The management API tells of the nodes more often than this, and at less cost.
const NODES_LAST: Duration = Duration::from_secs(15);

pub(super) struct Prometheus {
    api: Api,
    vhost: String,
    nodes: Nodes,
    /// The address at which each node answered last.
    places: Mutex<BTreeMap<String, usize>>,
}

/// What one node says of each queue.
type Share = HashMap<String, (QueueStats, Deliveries)>;

impl Prometheus {
    pub fn new(settings: &config::BrokerSettings, nodes: Nodes) -> Self {
        let remedies = [
            "enable the rabbitmq_prometheus plugin, or set prometheus_url",
            "put its login in prometheus_url",
        ];
        let api = Api::new("Prometheus plugin", remedies, &settings.amqp.tls, &settings.prometheus);
        Self { api, vhost: settings.amqp.vhost.clone(), nodes, places: Mutex::default() }
    }

    /// The family with the timestamps is large, so it is fetched only on request.
    pub async fn queues(
        &self,
        names: &Queues,
        timestamps: bool,
    ) -> Result<HashMap<String, QueueStats>> {
        let mut query = vec![
            ("vhost", self.vhost.as_str()),
            ("family", "queue_delivery_metrics"),
            ("family", "queue_coarse_metrics"),
        ];
        query.extend(timestamps.then_some(("family", "queue_metrics")));
        let scrape = async |index| {
            let text = self.api.fetch(index, &["metrics", "detailed"], &query).await?;
            let text = text.context("404 Not Found")?;
            anyhow::Ok((node(&text).unwrap_or_default(), parse(&text, &self.vhost, names)?))
        };
        let (epoch, asked) = (self.nodes.epoch(), self.worth_asking());
        let (mut shares, mut places, mut failures) = (Vec::new(), BTreeMap::new(), Vec::new());
        for (answer, index) in
            join_all(asked.iter().copied().map(scrape)).await.into_iter().zip(asked)
        {
            match answer {
                // Two addresses may lead to one node.
                Ok((node, share)) => {
                    shares.extend(places.insert(node, index).is_none().then_some(share))
                }
                Err(error) => failures.push((index, error)),
            }
        }
        let answered = BTreeSet::from_iter(places.keys().cloned());
        *self.places.lock().expect("no holder of the lock panics") = places;
        if answered.is_empty() {
            return Err(self.api.explain(failures));
        }
        let running = self.running().await?;
        // Older plugins do not name their node here.
        if answered != running && (answered.len(), running.len()) != (1, 1) {
            if !failures.is_empty() || !answered.is_subset(&running) {
                self.nodes.doubt();
            }
            bail!(
                "each node's Prometheus plugin counts only its own share, and not all of {} are \
                 read: give the address of each in prometheus_url, and not a load balancer's",
                running.iter().format(", ")
            );
        }
        Ok(total(shares, epoch()))
    }

    /// A dead node would hold up each answer, so only the running ones are asked if they are known.
    fn worth_asking(&self) -> Vec<usize> {
        let places = self.places.lock().expect("no holder of the lock panics");
        let running = self.nodes.running(NODES_LAST * 2);
        let known = running.and_then(|all| all.iter().map(|it| places.get(it).copied()).collect());
        known.unwrap_or_else(|| (0..self.api.endpoints.len()).collect())
    }

    async fn running(&self) -> Result<BTreeSet<String>> {
        if let Some(running) = self.nodes.running(NODES_LAST) {
            return Ok(running);
        }
        let read = |text: Option<&str>| cluster(text.context("404 Not Found")?);
        let running = self.api.get(&["metrics"], &[], read).await?;
        self.nodes.saw(running.clone(), None);
        Ok(running)
    }
}

fn total(shares: Vec<Share>, epoch: u32) -> HashMap<String, QueueStats> {
    let sum = |a: Option<u64>, b| a.into_iter().chain(b).reduce(u64::saturating_add);
    let merged = shares.into_iter().flatten().into_grouping_map().reduce(|(a, x), _, (b, y)| {
        // After a change of leader the old one shows its last gauges for a moment.
        let gauges = QueueStats {
            unacked: a.unacked.max(b.unacked),
            head_timestamp: a.head_timestamp.max(b.head_timestamp),
            ..a
        };
        let counts = Deliveries {
            deliver: sum(x.deliver, y.deliver),
            deliver_no_ack: sum(x.deliver_no_ack, y.deliver_no_ack),
            get: sum(x.get, y.get),
            get_no_ack: sum(x.get_no_ack, y.get_no_ack),
            get_empty: sum(x.get_empty, y.get_empty),
            redeliver: sum(x.redeliver, y.redeliver),
            ack: sum(x.ack, y.ack),
        };
        (gauges, counts)
    });
    let stats = |(stats, counts): (QueueStats, Deliveries)| QueueStats {
        counters: counts.counters(true),
        polls: counts.polls(),
        auto_ack: counts.auto_ack(),
        epoch,
        ..stats
    };
    merged.into_iter().map(|(name, queue)| (name, stats(queue))).collect()
}

/// The values of a label in the series of a metric.
fn labelled(text: &str, metric: &str, name: &str) -> impl Iterator<Item = String> {
    text.lines().filter_map(move |line| label(line.strip_prefix(metric)?.strip_prefix('{')?, name))
}

fn node(text: &str) -> Option<String> {
    labelled(text, "rabbitmq_identity_info", "rabbitmq_node").next()
}

/// The node that gave these metrics, and those that it is connected to.
fn cluster(text: &str) -> Result<BTreeSet<String>> {
    const PEERS: &str = "erlang_vm_dist_node_state";
    let own = node(text).filter(|_| text.contains(PEERS));
    let own = own.context("it does not tell of the cluster's nodes")?;
    let peers = labelled(text, PEERS, "peer").filter(|peer| !peer.starts_with("rabbitmqcli"));
    Ok(peers.chain([own]).collect())
}

fn parse(text: &str, vhost: &str, names: &Queues) -> Result<Share> {
    ensure!(text.contains("# TYPE "), "the answer is not Prometheus text");
    let mut queues = Share::new();
    for line in text.lines() {
        let Some((metric, labels, value)) = sample(line) else { continue };
        let queue = label(labels, "queue").filter(|queue| names.concern(queue));
        let Some(queue) = queue.filter(|_| label(labels, "vhost").as_deref() == Some(vhost)) else {
            continue;
        };
        let (stats, counts) = queues.entry(queue).or_default();
        let field = match metric {
            "messages_unacked" => &mut stats.unacked,
            "head_message_timestamp" => &mut stats.head_timestamp,
            "messages_delivered_ack_total" => &mut counts.deliver,
            "messages_delivered_total" => &mut counts.deliver_no_ack,
            "get_ack_total" => &mut counts.get,
            "get_total" => &mut counts.get_no_ack,
            "get_empty_total" => &mut counts.get_empty,
            "messages_redelivered_total" => &mut counts.redeliver,
            "messages_acked_total" => &mut counts.ack,
            _ => continue,
        };
        *field = Some(value);
    }
    Ok(queues)
}

fn sample(line: &str) -> Option<(&str, &str, u64)> {
    let (metric, rest) = line.strip_prefix("rabbitmq_detailed_queue_")?.split_once('{')?;
    let (labels, value) = rest.rsplit_once("} ")?;
    let value = value.parse::<f64>().ok().filter(|value| value.is_finite())?;
    Some((metric, labels, value as u64))
}

fn label(mut labels: &str, wanted: &str) -> Option<String> {
    loop {
        let (name, rest) = labels.trim_start_matches(',').split_once("=\"")?;
        let (mut value, mut characters) = (String::new(), rest.chars());
        loop {
            value.push(match characters.next()? {
                '"' => break,
                '\\' => characters.next().map(|c| if c == 'n' { '\n' } else { c })?,
                plain => plain,
            });
        }
        if name == wanted {
            return Some(value);
        }
        labels = characters.as_str();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Counters;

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
        let queues = total(vec![parse(text, "/", &Queues::from_iter([name.into()])).unwrap()], 0);
        assert_eq!(
            queues[name],
            QueueStats { counters, unacked: Some(2), ..QueueStats::default() }
        );
        assert!(parse("<html>", "/", &Queues::default()).is_err());
    }

    #[test]
    fn a_cluster_is_the_node_and_its_peers_and_is_unknown_without_them() {
        let own = "rabbitmq_identity_info{rabbitmq_node=\"rabbit@a\",rabbitmq_cluster=\"c\"} 1\n";
        let peers = r#"erlang_vm_dist_node_state{peer="rabbit@b"} 3
erlang_vm_dist_node_state{peer="rabbitmqcli-7-rabbit@a"} 3"#;
        assert_eq!(
            cluster(&format!("{own}{peers}")).unwrap().iter().join(" "),
            "rabbit@a rabbit@b"
        );
        assert!(cluster(own).is_err());
    }
}
