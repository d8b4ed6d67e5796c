//! The latest responses of the two HTTP APIs, merged for each queue.

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::Result;
use tokio::time::Instant;

use super::queue_info::QueueInfo;
use crate::{
    broker::watch_set::QueueSelector,
    model::{QueueReading, QueueStats},
};

/// A response is stale once the next one is overdue by this much.
const STALE_AFTER: Duration = Duration::from_secs(3);

/// The result of one poll of an API.
pub(super) struct ApiResult<T> {
    requested: QueueSelector,
    /// The data by queue name, or the reason why the request failed.
    queues: Result<HashMap<String, T>>,
    stale_at: Instant,
}

impl<T> ApiResult<T> {
    pub fn new(
        requested: QueueSelector,
        queues: Result<HashMap<String, T>>,
        next_poll_in: Duration,
    ) -> Self {
        Self { requested, queues, stale_at: Instant::now() + next_poll_in + STALE_AFTER }
    }

    fn get(&self, queue: &str) -> Option<&T> {
        self.queues.as_ref().ok()?.get(queue)
    }

    fn get_unless_stale(&self, queue: &str) -> Option<&T> {
        if Instant::now() < self.stale_at { self.get(queue) } else { None }
    }
}

/// Whether the management API has listed the queues, which is needed to resolve patterns.
pub enum PatternListing {
    /// No request for the current patterns has finished yet.
    Pending,
    Available,
    Failed {
        cause: String,
    },
}

/// Cheap to clone, because the responses are shared.
#[derive(Clone, Default)]
pub struct StatsCache {
    management: Option<Arc<ApiResult<QueueInfo>>>,
    last_management_success: Option<Arc<ApiResult<QueueInfo>>>,
    prometheus: Option<Arc<ApiResult<QueueStats>>>,
    /// The broker's memory or disk alarms, such as "disk on rabbit@a".
    pub resource_alarm: Option<String>,
}

impl StatsCache {
    pub(super) fn set_management_result(&mut self, result: ApiResult<QueueInfo>) {
        let result = Arc::new(result);
        if result.queues.is_ok() {
            self.last_management_success = Some(result.clone());
        }
        self.management = Some(result);
    }

    pub(super) fn set_prometheus_result(&mut self, result: ApiResult<QueueStats>) {
        self.prometheus = Some(Arc::new(result));
    }

    /// The statistics of a queue. Where both APIs have a value, that of the Prometheus plugin is
    /// preferred, because it is current.
    pub fn queue_stats(&self, queue: &str) -> Option<QueueStats> {
        let prometheus = self.prometheus_stats(queue);
        let management = self.current_info(queue).map(QueueInfo::stats);
        let stats = match (prometheus, management) {
            (Some(prometheus), Some(management)) => merge_stats(prometheus, management),
            (Some(only), None) | (None, Some(only)) => only,
            (None, None) => return None,
        };
        let auto_delete = self.last_known_info(queue).is_some_and(|info| info.auto_delete);
        Some(QueueStats { auto_delete, ..stats })
    }

    pub(super) fn prometheus_stats(&self, queue: &str) -> Option<QueueStats> {
        self.prometheus.as_ref()?.get_unless_stale(queue).copied()
    }

    /// The management API's description of a queue, unless the last request failed or is stale.
    pub fn current_info(&self, queue: &str) -> Option<&QueueInfo> {
        self.management.as_ref()?.get_unless_stale(queue)
    }

    /// The depth according to the management API, which is several seconds old.
    pub fn management_depth(&self, queue: &str) -> Option<QueueReading> {
        self.current_info(queue)?.depth()
    }

    /// The last description of a queue, however old. Its type and its arguments remain valid while
    /// the API is unavailable, but its statistics do not.
    pub fn last_known_info(&self, queue: &str) -> Option<&QueueInfo> {
        self.last_management_success.as_ref()?.get(queue)
    }

    pub fn last_known_queues(&self) -> impl Iterator<Item = &QueueInfo> {
        let result = self.last_management_success.as_ref();
        let queues = result.and_then(|result| result.queues.as_ref().ok());
        queues.into_iter().flat_map(HashMap::values)
    }

    pub fn is_stream(&self, queue: &str) -> bool {
        self.last_known_info(queue).is_some_and(QueueInfo::is_stream)
    }

    pub fn management_has_ever_responded(&self) -> bool {
        self.last_management_success.is_some()
    }

    /// Whether a request to the management API for exactly these queues has succeeded or failed.
    pub fn has_management_result_for(&self, queues: &QueueSelector) -> bool {
        self.management.as_ref().is_some_and(|result| result.requested == *queues)
    }

    pub fn pattern_listing(&self, queues: &QueueSelector) -> PatternListing {
        for result in [&self.last_management_success, &self.management].into_iter().flatten() {
            if result.requested.patterns == queues.patterns {
                return match &result.queues {
                    Ok(_) => PatternListing::Available,
                    Err(error) => PatternListing::Failed { cause: error.to_string() },
                };
            }
        }
        PatternListing::Pending
    }

    /// The management API's error, if it forces patterns to be resolved from an outdated listing.
    pub fn listing_error(&self) -> Option<String> {
        let listing = self.last_management_success.as_ref()?;
        if listing.requested.patterns.is_empty() {
            return None;
        }
        self.management_error().map(ToString::to_string)
    }

    /// The management API's error, if both APIs are failing.
    pub fn all_apis_error(&self) -> Option<String> {
        let prometheus_failed = self.prometheus.as_ref().is_some_and(|it| it.queues.is_err());
        if !prometheus_failed {
            return None;
        }
        self.management_error().map(ToString::to_string)
    }

    pub(super) fn management_error(&self) -> Option<&anyhow::Error> {
        self.management.as_ref()?.queues.as_ref().err()
    }
}

fn merge_stats(prometheus: QueueStats, management: QueueStats) -> QueueStats {
    // The Prometheus plugin infers the acknowledgement mode from past deliveries. That is used only
    // until the management API lists the consumers, which state their mode.
    let consumers_are_listed = management.prefetch.is_some();
    QueueStats {
        counters: prometheus.counters.or(management.counters),
        unacked: prometheus.unacked.or(management.unacked),
        auto_ack: management.auto_ack || (prometheus.auto_ack && !consumers_are_listed),
        basic_gets: prometheus.basic_gets.or(management.basic_gets),
        epoch: if prometheus.counters.is_some() { prometheus.epoch } else { management.epoch },
        ..management
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn result<T>(queues: Result<HashMap<String, T>>) -> ApiResult<T> {
        ApiResult::new(QueueSelector::default(), queues, Duration::from_secs(5))
    }

    #[test]
    fn how_a_queue_was_declared_outlasts_a_failed_request_and_its_statistics_do_not() {
        let management = r#"{"orders": {"name": "orders", "type": "stream", "auto_delete": true,
                                        "messages_unacknowledged": 3}}"#;
        let prometheus = HashMap::from([("orders".into(), QueueStats::default())]);
        let mut cache = StatsCache::default();
        cache.set_prometheus_result(result(Ok(prometheus)));

        cache.set_management_result(result(Ok(serde_json::from_str(management).unwrap())));
        cache.set_management_result(result(Err(anyhow::anyhow!("timed out"))));

        assert!(cache.is_stream("orders"));
        assert_eq!(
            cache.queue_stats("orders"),
            Some(QueueStats { auto_delete: true, ..QueueStats::default() })
        );
    }
}
