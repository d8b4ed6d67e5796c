//! Collects the custom metrics and the resource usage that some rule needs.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use itertools::Itertools;

use super::context::TaskContext;
use crate::{
    config::PoolSettings,
    control::{NonBrokerMetrics, PoolUsage},
    model::{Resource, ResourceUsage},
    sources::{CustomFeeds, Feed},
};

const USAGE_INTERVAL: Duration = Duration::from_secs(2);

pub(super) struct MetricFeeds {
    context: Arc<TaskContext>,
    pub custom: CustomFeeds,
    /// By the name of the pool that is measured.
    usage: BTreeMap<String, UsageFeed>,
}

struct UsageFeed {
    pool: PoolSettings,
    feed: Feed<Vec<ResourceUsage>>,
    unsupported: Vec<(Resource, String)>,
}

impl MetricFeeds {
    pub fn new(context: Arc<TaskContext>) -> Self {
        Self { context, custom: CustomFeeds::default(), usage: BTreeMap::new() }
    }

    pub fn configure(&mut self, pools: &[PoolSettings]) {
        self.custom.configure(pools.iter().flat_map(|pool| pool.custom_metrics.clone()).collect());

        let resources_by_pool = pools
            .iter()
            .flat_map(|pool| pool.policy.metrics().filter_map(|metric| metric.usage(&pool.name)))
            .into_group_map();
        let mut previous = std::mem::take(&mut self.usage);
        for pool in pools {
            let Some(resources) = resources_by_pool.get(pool.name.as_str()) else { continue };
            let feed = match previous.remove(&pool.name) {
                Some(known) if known.pool == *pool => known.feed,
                _ => self.poll_usage(pool),
            };
            let engines = &self.context.connections.engines;
            let unsupported = resources.iter().filter_map(|&resource| {
                Some((resource, engines.unsupported_resource(pool, resource)?))
            });
            let usage = UsageFeed { pool: pool.clone(), feed, unsupported: unsupported.collect() };
            self.usage.insert(pool.name.clone(), usage);
        }
    }

    fn poll_usage(&self, pool: &PoolSettings) -> Feed<Vec<ResourceUsage>> {
        let engines = self.context.connections.engines.clone();
        let pool = Arc::new(pool.clone());
        Feed::polled(USAGE_INTERVAL, move || {
            let engines = engines.clone();
            let pool = pool.clone();
            async move { engines.usage(&pool).await.map_err(|error| format!("{error:#}")) }
        })
    }

    pub fn latest(&self) -> NonBrokerMetrics {
        let usage = self.usage.iter().map(|(name, usage)| (name.clone(), usage.latest()));
        NonBrokerMetrics { custom: self.custom.latest(), usage: usage.collect() }
    }
}

impl UsageFeed {
    fn latest(&self) -> PoolUsage {
        let mut workers = self.feed.latest();
        // A worker's warm-up goes on between two samples.
        for worker in workers.iter_mut().flatten().flatten() {
            worker.consuming_for = worker.consuming_for.map(|time| time + self.feed.age());
        }
        PoolUsage { workers, unsupported: self.unsupported.clone() }
    }
}
