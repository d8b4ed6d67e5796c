//! The percentile as a budget of late messages.

use serde::{Deserialize, Serialize};

use crate::model::{Cohort, Seconds};

/// A good day must not pay for a dropped burst, so only the last hour counts.
const MEMORY: Seconds = 3600.0;
/// The share of the budget that the controller aims to spend. The rest is for surprises.
const AIM: f64 = 0.6;
/// How hard the margin is steered: spending a third of the budget more narrows it by a factor e.
const GAIN: f64 = 3.0;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Budget {
    late: f64,
    all: f64,
}

/// How close to the limit to plan, given what is left of the budget.
#[derive(Clone, Copy)]
pub(super) struct Margin {
    /// The share of late messages to plan for.
    pub allowance: f64,
    /// From 1 up, as more is spent than aimed: plans have been too hopeful by about this much.
    pub caution: f64,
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

    /// `budget` is the share of messages that may be late.
    pub fn margin(&self, budget: f64) -> Margin {
        // A few imagined messages at the aim keep the first real ones from swinging it.
        let spent = (self.late + 2.0 * AIM) / (self.all * budget + 2.0);
        let ease = (GAIN * (AIM - spent).max(-1.0)).exp();
        Margin { allowance: (budget * ease / 2.0).min(0.5), caution: ease.recip().sqrt().max(1.0) }
    }
}
