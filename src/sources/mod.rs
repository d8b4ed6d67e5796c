//! Metrics from elsewhere: Prometheus queries and pushed values. What goes wrong with one makes it
//! missing, with a cause, and never zero.

mod feed;
mod prometheus;
mod push;

use std::collections::BTreeMap;

pub use feed::{Feed, Latest};
pub use prometheus::Prometheus;
pub use push::{Push, PushError};

use crate::config::{Custom, Customs, MetricSource};

/// The latest value of each custom metric.
#[derive(Default)]
pub struct Feeds {
    feeds: BTreeMap<String, (Custom, Feed<f64>)>,
}

impl Feeds {
    /// Follows these metrics from now on. One that is as it was keeps its value.
    pub fn configure(&mut self, customs: Customs) {
        self.feeds.retain(|name, (known, _)| customs.get(name) == Some(known));
        for (name, custom) in customs {
            self.feeds.entry(name).or_insert_with_key(|name| {
                let feed = Self::start(name, &custom);
                (custom, feed)
            });
        }
    }

    fn start(name: &str, custom: &Custom) -> Feed<f64> {
        match custom.origin.clone() {
            MetricSource::Push { .. } => Feed::pushed(format!(
                "no value has been pushed, or it has expired: send one with PUT /api/v1/metrics/{name}"
            )),
            MetricSource::Prometheus(query) => {
                let (interval, prometheus) = (query.interval, Prometheus::new(*query));
                Feed::polled(interval, move || {
                    let prometheus = prometheus.clone();
                    async move { prometheus.ask().await }
                })
            }
        }
    }

    pub fn latest(&self, name: &str) -> Latest<f64> {
        self.feeds.get(name).map_or(Ok(None), |(_, feed)| feed.latest())
    }

    pub fn push(&mut self, Push { name, value, expires }: Push) -> Result<(), PushError> {
        match self.feeds.get(&name) {
            Some((Custom { origin: MetricSource::Push { expires: usual }, .. }, feed)) => {
                feed.set(value, expires.unwrap_or(*usual));
                Ok(())
            }
            _ => Err(PushError::Unknown(name)),
        }
    }
}
