//! The broker's Prometheus plugin, whose counters are live.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};

use super::{Queues, api::Api, stats::Deliveries};
use crate::{config, model::Stats};

pub(super) struct Prometheus {
    api: Api,
    vhost: String,
}

impl Prometheus {
    pub fn new(settings: &config::Broker, client: reqwest::Client) -> Self {
        let remedies = [
            "enable the rabbitmq_prometheus plugin, or set prometheus_url",
            "put its login in prometheus_url",
        ];
        let api = Api::new("Prometheus plugin", remedies, client, &settings.prometheus);
        Self { api, vhost: settings.amqp.vhost.clone() }
    }

    /// The family with the timestamps is large, so it is fetched only on request.
    pub async fn queues(&self, names: &Queues, timestamps: bool) -> Result<HashMap<String, Stats>> {
        let mut query = vec![
            ("vhost", self.vhost.as_str()),
            ("family", "queue_delivery_metrics"),
            ("family", "queue_coarse_metrics"),
        ];
        query.extend(timestamps.then_some(("family", "queue_metrics")));
        let read = |body: Option<&str>| parse(body.context("404 Not Found")?, &self.vhost, names);
        self.api.get(&["metrics", "detailed"], &query, read).await
    }
}

fn parse(text: &str, vhost: &str, names: &Queues) -> Result<HashMap<String, Stats>> {
    ensure!(text.contains("# TYPE "), "the answer is not Prometheus text");
    let mut queues: HashMap<String, (Stats, Deliveries)> = HashMap::new();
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
    let stats = |(stats, counts): (Stats, Deliveries)| Stats {
        counters: counts.counters(true),
        polls: counts.polls(),
        auto_ack: counts.auto_ack(),
        ..stats
    };
    Ok(queues.into_iter().map(|(name, queue)| (name, stats(queue))).collect())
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
        let queues = parse(text, "/", &Queues::from_iter([name.into()])).unwrap();
        assert_eq!(queues[name], Stats { counters, unacked: Some(2), ..Stats::default() });
        assert!(parse("<html>", "/", &Queues::default()).is_err());
    }
}
