//! What rules look at besides their own pool's queues. Only what some rule uses is collected.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use itertools::Itertools;

use super::{Shared, gauge::Gauge, pool::Pool};
use crate::{
    config::{self, BrokerName},
    measure::Meter,
    model::BrokerSnapshot,
    model::{Fleet, Metric, Now, ResourceUsage, Sample, Warning},
    sources::{Feed, Feeds},
};

const USAGE_INTERVAL: Duration = Duration::from_secs(2);

pub(super) struct Outside {
    shared: Arc<Shared>,
    pub feeds: Feeds,
    /// By pool, with the settings that each is asked with.
    usage: BTreeMap<String, (config::PoolSettings, Feed<Vec<ResourceUsage>>)>,
    queues: BTreeMap<(BrokerName, String), Gauge>,
}

impl Outside {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self { shared, feeds: Feeds::default(), usage: BTreeMap::new(), queues: BTreeMap::new() }
    }

    pub fn configure(&mut self, pools: &BTreeMap<String, Pool>) {
        let pools = || pools.values().map(|pool| &pool.settings);
        self.feeds.configure(pools().flat_map(|pool| pool.customs.clone()).collect());

        let mut known = std::mem::take(&mut self.queues);
        let watched =
            pools().flat_map(|pool| pool.watched_queues().map(|it| (pool.broker.clone(), it)));
        for queue in watched.unique() {
            let entry = known.remove(&queue).unwrap_or_default();
            self.queues.insert(queue, entry);
        }

        let used = pools()
            .flat_map(|pool| pool.policy.metrics().filter_map(|m| Some(m.usage(&pool.name)?.0)));
        let mut known = std::mem::take(&mut self.usage);
        for pool in used.unique().filter_map(|name| pools().find(|pool| pool.name == name)) {
            let same = known.remove(&pool.name).filter(|(settings, _)| settings == pool);
            let entry = same.unwrap_or_else(|| (pool.clone(), self.follow_usage(pool)));
            self.usage.insert(pool.name.clone(), entry);
        }
    }

    fn follow_usage(&self, pool: &config::PoolSettings) -> Feed<Vec<ResourceUsage>> {
        let (shared, pool) = (self.shared.clone(), Arc::new(pool.clone()));
        Feed::polled(USAGE_INTERVAL, move || {
            let (shared, pool) = (shared.clone(), pool.clone());
            async move { shared.engine.usage(&pool).await.map_err(|error| format!("{error:#}")) }
        })
    }

    pub fn measure(&mut self, now: Now, broker: &BrokerName, round: Option<&BrokerSnapshot>) {
        for ((_, queue), gauge) in self.queues.iter_mut().filter(|((of, _), _)| of == broker) {
            gauge.read_queues(std::slice::from_ref(queue), None, now, round, Fleet::default());
        }
    }

    /// The samples for a pool's rules, and why any is missing.
    pub fn read<'a>(
        &'a self,
        pool: &config::PoolSettings,
        pools: &'a BTreeMap<String, Pool>,
    ) -> (Vec<(Metric, Sample<'a>)>, Vec<Warning>) {
        let (mut samples, mut warnings) = (Vec::new(), Vec::new());
        for metric in pool.policy.metrics() {
            if samples.iter().any(|(known, _)| known == metric) {
                continue;
            }
            let sample = self.sample(pool, metric, pools).unwrap_or_else(|cause| {
                warnings.push(Warning::Metric(format!("metric `{metric}` is missing: {cause}")));
                Sample::Missing
            });
            samples.push((metric.clone(), sample));
        }
        (samples, warnings)
    }

    fn sample<'a>(
        &'a self,
        pool: &config::PoolSettings,
        metric: &Metric,
        pools: &'a BTreeMap<String, Pool>,
    ) -> Result<Sample<'a>, String> {
        let (name, builtin) = match metric {
            Metric::Custom(name, _) => return Ok(Sample::of(self.feeds.latest(name)?)),
            Metric::Queue(queue, builtin) => {
                // A lost broker has a warning of its own.
                let gauge = &self.queues[&(pool.broker.clone(), queue.to_string())];
                return match gauge.fault() {
                    Some(fault) => Err(fault.to_string()),
                    None => Ok(builtin.sample(gauge.fresh().map(Meter::metrics), &[])),
                };
            }
            Metric::Own(builtin) => (pool.name.as_str(), builtin),
            Metric::Pool(name, builtin) => (&**name, builtin),
        };
        let measured = pools.get(name).ok_or("there is no such pool: check the name")?;
        let usage = metric.usage(&pool.name).map_or(Ok(None), |(pool, resource)| {
            let (settings, feed) = &self.usage[pool];
            self.shared
                .engine
                .unsupported_resource(settings, resource)
                .map_or_else(|| feed.latest(), Err)
        })?;
        Ok(builtin.sample(measured.metrics(), &usage.unwrap_or_default()))
    }
}
