//! Polls the two HTTP APIs in separate loops, so that a slow API does not delay the other.

use std::{collections::HashMap, time::Duration};

use tokio::{sync::watch, time::timeout};

use super::{
    cache::{ApiResult, StatsCache},
    cluster::ClusterMembership,
    management::ManagementApi,
    prometheus::PrometheusPlugin,
    queue_info::QueueInfo,
};
use crate::{
    broker::watch_set::{QueueSelector, WatchSet},
    config::BrokerSettings,
};

const PROMETHEUS_INTERVAL: Duration = Duration::from_millis(500);
const MANAGEMENT_INTERVAL: Duration = Duration::from_secs(1);
/// The interval for resource alarms, for an API that is failing, and for the management API when
/// its statistics are not needed. No interval is longer.
const SLOW_INTERVAL: Duration = Duration::from_secs(5);
/// An API's interval grows by its base value for each this many queues in the response.
const QUEUES_PER_INTERVAL_STEP: usize = 250;

pub struct StatsPoller {
    management: ManagementApi,
    prometheus: PrometheusPlugin,
}

impl StatsPoller {
    pub fn new(settings: &BrokerSettings) -> Self {
        let cluster = ClusterMembership::default();
        Self {
            management: ManagementApi::new(settings, cluster.clone()),
            prometheus: PrometheusPlugin::new(settings, cluster),
        }
    }

    pub fn management(&self) -> &ManagementApi {
        &self.management
    }

    /// Keeps `cache` up to date, until the sender of `watch_set` is dropped.
    pub async fn run(
        &self,
        watch_set: watch::Receiver<WatchSet>,
        cache: watch::Sender<StatsCache>,
    ) {
        tokio::join!(
            repeat_poll(watch_set.clone(), |queues| self.poll_management(queues, &cache)),
            repeat_poll(watch_set.clone(), |_| self.poll_alarms(&cache)),
            repeat_poll(watch_set, |queues| self.poll_prometheus(queues, &cache)),
        );
    }

    async fn poll_management(
        &self,
        selector: QueueSelector,
        cache: &watch::Sender<StatsCache>,
    ) -> Duration {
        let response = self.management.queues(&selector).await;
        let interval = match &response {
            Ok(queues) if needs_management_stats(&selector, queues, &cache.borrow()) => {
                scaled_interval(MANAGEMENT_INTERVAL, queues.len())
            }
            _ => SLOW_INTERVAL,
        };
        let result = ApiResult::new(selector, response, interval);
        cache.send_modify(|cache| cache.set_management_result(result));
        interval
    }

    async fn poll_alarms(&self, cache: &watch::Sender<StatsCache>) -> Duration {
        let alarm = self.management.resource_alarm().await.ok().flatten();
        cache.send_modify(|cache| cache.resource_alarm = alarm);
        SLOW_INTERVAL
    }

    async fn poll_prometheus(
        &self,
        selector: QueueSelector,
        cache: &watch::Sender<StatsCache>,
    ) -> Duration {
        // The head message timestamps normally come from the management API.
        let with_timestamps = cache.borrow().management_error().is_some();
        let response = self.prometheus.queues(&selector, with_timestamps).await;
        let interval = match &response {
            Ok(queues) => scaled_interval(PROMETHEUS_INTERVAL, queues.len()),
            Err(_) => SLOW_INTERVAL,
        };
        let result = ApiResult::new(selector, response, interval);
        cache.send_modify(|cache| cache.set_prometheus_result(result));
        interval
    }

    /// Polls both APIs once. Also returns a note for the user on each missing API or permission,
    /// which says what it would provide.
    pub async fn fetch_once(&self, selector: &QueueSelector) -> (StatsCache, Vec<String>) {
        let with_timestamps = true;
        let (management, prometheus, alarm) = tokio::join!(
            self.management.queues(selector),
            self.prometheus.queues(selector, with_timestamps),
            self.management.resource_alarm(),
        );
        let mut notes = Vec::new();
        if let Err(error) = &management {
            notes.push(format!(
                "{error}. It shows which workers are idle, each queue's kind, and which queues \
                 match a pattern"
            ));
        }
        if let Err(error) = &prometheus {
            notes.push(format!(
                "{error}. It has live counters, where the management API's are 5 s late"
            ));
        }
        if let Ok(false) = self.management.can_see_all_channels().await {
            notes.push(
                "the user lacks the `monitoring` tag, which shows whether workers that log in as \
                 another user are idle"
                    .into(),
            );
        }
        let mut cache = StatsCache::default();
        cache.set_prometheus_result(ApiResult::new(selector.clone(), prometheus, SLOW_INTERVAL));
        cache.set_management_result(ApiResult::new(selector.clone(), management, SLOW_INTERVAL));
        cache.resource_alarm = alarm.ok().flatten();
        (cache, notes)
    }
}

/// Whether the management API must be polled frequently. It must if a queue has yet to appear, has
/// no counters from the Prometheus plugin, or is expiring, in which case only this API may read it.
fn needs_management_stats(
    selector: &QueueSelector,
    queues: &HashMap<String, QueueInfo>,
    cache: &StatsCache,
) -> bool {
    let has_prometheus_counters =
        |name: &str| cache.prometheus_stats(name).is_some_and(|stats| stats.counters.is_some());
    queues.len() < selector.names.len()
        || queues.iter().any(|(name, info)| !has_prometheus_counters(name) || info.is_expiring())
}

/// Larger responses cost the broker more, so they are requested less often.
fn scaled_interval(base: Duration, queue_count: usize) -> Duration {
    let steps = 1 + queue_count / QUEUES_PER_INTERVAL_STEP;
    (base * steps as u32).min(SLOW_INTERVAL)
}

/// Calls `poll` again after the interval that it returns, or at once when the watch set changes.
async fn repeat_poll<F: Future<Output = Duration>>(
    mut watch_set: watch::Receiver<WatchSet>,
    poll: impl Fn(QueueSelector) -> F,
) {
    loop {
        let selector = watch_set.borrow_and_update().queues.clone();
        let interval = poll(selector).await;
        if let Ok(Err(_sender_dropped)) = timeout(interval, watch_set.changed()).await {
            return;
        }
    }
}
