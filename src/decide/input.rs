//! What a recommendation is based on.

use crate::model::{Fleet, Metric, Metrics, Now, Sample};

#[derive(Clone, Copy)]
pub struct DecisionInput<'a> {
    pub now: Now,
    pub fleet: Fleet,
    /// `None` while the metrics are stale.
    pub metrics: Option<&'a Metrics>,
    /// The samples that rules need besides `metrics`. A metric that is in neither is missing.
    pub rule_samples: &'a [(Metric, Sample<'a>)],
    /// An operator has stopped the service.
    pub stopped: bool,
    /// One of the pool's queues does not exist.
    pub queue_missing: bool,
}

impl<'a> DecisionInput<'a> {
    /// A healthy pool, with no metrics but those of its queues.
    pub fn new(now: Now, fleet: Fleet, metrics: Option<&'a Metrics>) -> Self {
        Self { now, fleet, metrics, rule_samples: &[], stopped: false, queue_missing: false }
    }

    pub(super) fn sample(&self, metric: &Metric) -> Sample<'a> {
        if let Some((_, sample)) = self.rule_samples.iter().find(|(known, _)| known == metric) {
            return *sample;
        }
        match metric {
            Metric::Own(builtin) => builtin.sample(self.metrics, &[]),
            _ => Sample::Missing,
        }
    }
}
