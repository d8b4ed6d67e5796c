//! The percentile as a budget of late messages.

use crate::model::{Cohort, Seconds};

/// A good day must not pay for a dropped burst, so only the last hour counts.
const MEMORY: Seconds = 3600.0;
/// The share of the budget that the controller aims to spend.
const AIM: f64 = 0.6;

#[derive(Default)]
pub(super) struct Budget {
    late: f64,
    all: f64,
}

impl Budget {
    pub fn record(&mut self, span: Seconds, finished: &[Cohort], limit: Seconds) {
        let keep = (1.0 - span / MEMORY).max(0.0);
        (self.late, self.all) = (self.late * keep, self.all * keep);
        for cohort in finished {
            self.all += cohort.count;
            self.late += if cohort.age > limit { cohort.count } else { 0.0 };
        }
    }

    /// The share of late messages to plan for: more while the budget is unspent, less as it goes.
    pub fn allowance(&self, budget: f64) -> f64 {
        // A few imagined messages at the aim keep the first real ones from swinging it.
        let spent = (self.late + 2.0 * AIM) / (self.all * budget + 2.0);
        (budget * (3.0 * (AIM - spent)).max(-3.0).exp() * 0.5).min(0.5)
    }
}
