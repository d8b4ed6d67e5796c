//! Collects the samples that a pool's rules need: of its own queues, other queues, other pools,
//! resource usage and custom metrics.

use std::{collections::BTreeMap, slice};

use super::{BrokerUpdate, NonBrokerMetrics};
use crate::{
    config::{BrokerName, PoolSettings},
    decide::warm_workers,
    measure::QueueObserver,
    model::{Fleet, Metric, Now, Resource, ResourceUsage, Sample, Warning},
};

/// The queues that rules name directly, by broker and then by name.
#[derive(Default)]
pub(super) struct RuleQueues(BTreeMap<BrokerName, BTreeMap<String, QueueObserver>>);

impl RuleQueues {
    /// A queue that was watched before keeps its observer.
    pub fn configure(&mut self, pools: &[PoolSettings]) {
        let mut previous = std::mem::take(&mut self.0);
        for pool in pools {
            for queue in pool.rule_queues() {
                let observers = self.0.entry(pool.broker.clone()).or_default();
                observers.entry(queue).or_insert_with_key(|queue| {
                    let known = previous.get_mut(&pool.broker).and_then(|old| old.remove(queue));
                    known.unwrap_or_default()
                });
            }
        }
    }

    pub fn observe(&mut self, now: Now, broker: &BrokerName, update: &BrokerUpdate) {
        for (queue, observer) in self.0.get_mut(broker).into_iter().flatten() {
            observer.observe(
                now,
                slice::from_ref(queue),
                None,
                update.snapshot(),
                Fleet::default(),
            );
        }
    }
}

/// A pool as the rules of any pool see it.
#[derive(Clone, Copy)]
pub(super) struct MeasuredPool<'a> {
    pub settings: &'a PoolSettings,
    pub observer: &'a QueueObserver,
}

/// Where the samples come from.
pub(super) struct MetricSources<'a> {
    pub rule_queues: &'a RuleQueues,
    pub non_broker_metrics: &'a NonBrokerMetrics,
    /// Finds another pool by its name.
    pub find_pool: &'a dyn Fn(&str) -> Option<MeasuredPool<'a>>,
}

#[derive(Default)]
pub(super) struct RuleSamples<'a> {
    pub samples: Vec<(Metric, Sample<'a>)>,
    /// One for each metric that is missing for a known reason.
    pub warnings: Vec<Warning>,
}

impl<'a> MetricSources<'a> {
    pub fn samples_for<'b>(&self, pool: MeasuredPool<'b>) -> RuleSamples<'b>
    where
        'a: 'b,
    {
        let mut result = RuleSamples::default();
        for metric in pool.settings.policy.metrics() {
            if result.samples.iter().any(|(known, _)| known == metric) {
                continue;
            }
            let sample = self.sample(pool, metric).unwrap_or_else(|cause| {
                let text = format!("metric `{metric}` is missing: {cause}");
                result.warnings.push(Warning::Metric(text));
                Sample::Missing
            });
            result.samples.push((metric.clone(), sample));
        }
        result
    }

    fn sample<'b>(&self, own: MeasuredPool<'b>, metric: &Metric) -> Result<Sample<'b>, String>
    where
        'a: 'b,
    {
        let (pool, builtin) = match metric {
            Metric::Custom(name, _) => {
                let latest =
                    self.non_broker_metrics.custom.get(&**name).cloned().unwrap_or(Ok(None));
                return Ok(Sample::of(latest?));
            }
            Metric::Queue(queue, builtin) => {
                let observer = &self.rule_queues.0[&own.settings.broker][&**queue];
                // A lost broker is no fault of the queue, and has a warning of its own.
                return match observer.fault() {
                    Some(fault) => Err(fault.to_string()),
                    None => Ok(builtin.sample(observer.metrics(), &[])),
                };
            }
            Metric::Own(builtin) => (own, builtin),
            Metric::Pool(name, builtin) if **name == own.settings.name => (own, builtin),
            Metric::Pool(name, builtin) => {
                ((self.find_pool)(name).ok_or("there is no such pool: check the name")?, builtin)
            }
        };
        let usage = match metric.usage(&own.settings.name) {
            Some((_, resource)) => self.warm_usage(pool.settings, resource)?,
            None => Vec::new(),
        };
        Ok(builtin.sample(pool.observer.metrics(), &usage))
    }

    fn warm_usage(
        &self,
        pool: &PoolSettings,
        resource: Resource,
    ) -> Result<Vec<ResourceUsage>, String> {
        let Some(usage) = self.non_broker_metrics.usage.get(&pool.name) else {
            return Ok(Vec::new());
        };
        if let Some((_, cause)) = usage.unsupported.iter().find(|(kind, _)| *kind == resource) {
            return Err(cause.clone());
        }
        let workers = usage.workers.as_ref().map_err(String::clone)?;
        Ok(warm_workers(workers.as_deref().unwrap_or_default(), pool.policy.warmup))
    }
}
