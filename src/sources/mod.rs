//! Metrics from elsewhere: Prometheus queries and pushed values. What goes wrong with one makes it
//! missing, with a cause, and never zero.

mod feed;
mod prometheus;
mod push;

use std::collections::BTreeMap;

pub use feed::{Feed, Latest};
pub use prometheus::Prometheus;
pub use push::{Push, Refusal};

use crate::config::{Custom, Customs, Origin};

/// The latest value of each custom metric.
pub struct Feeds {
    prometheus: Prometheus,
    feeds: BTreeMap<String, (Custom, Feed<f64>)>,
}

impl Feeds {
    pub fn new() -> anyhow::Result<Self> {
        Ok(Self { prometheus: Prometheus::new()?, feeds: BTreeMap::new() })
    }

    /// Follows these metrics from now on. One that is as it was keeps its value.
    pub fn configure(&mut self, customs: Customs) {
        self.feeds.retain(|name, (known, _)| customs.get(name) == Some(known));
        for (name, custom) in customs {
            if !self.feeds.contains_key(&name) {
                let feed = self.start(&name, &custom);
                self.feeds.insert(name, (custom, feed));
            }
        }
    }

    fn start(&self, name: &str, custom: &Custom) -> Feed<f64> {
        match custom.origin.clone() {
            Origin::Push { .. } => Feed::pushed(format!(
                "no value has been pushed, or it has expired: send one with PUT /api/v1/metrics/{name}"
            )),
            Origin::Prometheus(query) => {
                let prometheus = self.prometheus.clone();
                Feed::polled(query.interval, move || {
                    let (prometheus, query) = (prometheus.clone(), query.clone());
                    async move { prometheus.ask(&query).await }
                })
            }
        }
    }

    pub fn latest(&self, name: &str) -> Latest<f64> {
        self.feeds.get(name).map_or(Ok(None), |(_, feed)| feed.latest())
    }

    pub fn push(&mut self, Push { name, value, expires }: Push) -> Result<(), Refusal> {
        match self.feeds.get(&name) {
            Some((Custom { origin: Origin::Push { expires: usual }, .. }, feed)) => {
                feed.set(value, expires.unwrap_or(*usual));
                Ok(())
            }
            _ => Err(Refusal::Unknown(name)),
        }
    }
}
