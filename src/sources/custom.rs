//! The latest value of each custom metric.

use std::collections::BTreeMap;

use super::{Feed, Prometheus, Push, PushError};
use crate::{
    config::{CustomMetric, CustomMetrics, MetricSource},
    model::Latest,
};

/// By the name of the metric.
#[derive(Default)]
pub struct CustomFeeds(BTreeMap<String, CustomFeed>);

struct CustomFeed {
    settings: CustomMetric,
    feed: Feed<f64>,
}

impl CustomFeeds {
    /// Collects these metrics from now on. One whose settings are unchanged keeps its value.
    pub fn configure(&mut self, metrics: CustomMetrics) {
        self.0.retain(|name, known| metrics.get(name) == Some(&known.settings));
        for (name, settings) in metrics {
            self.0.entry(name).or_insert_with_key(|name| CustomFeed {
                feed: start_feed(name, &settings.origin),
                settings,
            });
        }
    }

    pub fn latest(&self) -> BTreeMap<String, Latest<f64>> {
        self.0.iter().map(|(name, metric)| (name.clone(), metric.feed.latest())).collect()
    }

    pub fn push(&mut self, push: Push) -> Result<(), PushError> {
        if let Some(metric) = self.0.get(&push.name)
            && let MetricSource::Push { expires } = metric.settings.origin
        {
            metric.feed.set(push.value, push.expires.unwrap_or(expires));
            return Ok(());
        }
        Err(PushError::Unknown(push.name))
    }
}

fn start_feed(name: &str, source: &MetricSource) -> Feed<f64> {
    match source {
        MetricSource::Push { .. } => Feed::pushed(format!(
            "no value has been pushed, or it has expired: send one with PUT /api/v1/metrics/{name}"
        )),
        MetricSource::Prometheus(query) => {
            let prometheus = Prometheus::new((**query).clone());
            Feed::polled(query.interval, move || {
                let prometheus = prometheus.clone();
                async move { prometheus.ask().await }
            })
        }
    }
}
