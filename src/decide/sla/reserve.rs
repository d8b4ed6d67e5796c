//! When a start takes longer than a message can wait, workers must be there beforehand.

use super::Plan;
use crate::model::Metrics;

#[derive(Default)]
pub(super) struct Reserve {
    rate: f64,
}

impl Reserve {
    pub fn size(&mut self, plan: &Plan, metrics: &Metrics) -> u32 {
        for slice in &metrics.arrivals {
            self.rate += (slice.count - self.rate * slice.span) / 300.0;
        }
        if plan.service.share_over(plan.limit - plan.startup.first) < plan.allowance.max(0.5)
            || plan.service.mean > plan.limit
            || self.rate < 1e-4
        {
            return 0;
        }
        let load = self.rate / plan.service.throughput();
        (load + 2.0 * load.sqrt() - metrics.others).ceil() as u32
    }

    pub fn rate(&self) -> f64 {
        self.rate
    }
}
