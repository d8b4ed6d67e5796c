//! The error budget: the share of messages that the SLA's percentile allows to be late.

use serde::{Deserialize, Serialize};

use crate::model::{Cohort, Seconds};

/// Only about the last hour counts, so that a good day cannot make up for a missed burst.
const TIME_CONSTANT: Seconds = 3600.0;
/// The share of the budget that the controller aims to spend. The rest is a safety margin.
const TARGET_SPEND: f64 = 0.6;
/// Spending a third of the budget more divides the allowed share of late messages by e.
const GAIN: f64 = 3.0;
/// The history starts with a budget of this many late messages, spent at the target, so that the
/// first real messages do not swing the margin.
const PRIOR_BUDGET: f64 = 2.0;
const MAX_LATE_SHARE: f64 = 0.5;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct ErrorBudget {
    /// Decaying counts of the late messages and of all messages.
    late: f64,
    all: f64,
}

/// How close to the limit to plan, given what is left of the budget.
#[derive(Clone, Copy)]
pub(super) struct SafetyMargin {
    /// The share of late messages to plan for.
    pub allowed_late_share: f64,
    /// The factor by which to lengthen the expected delay of a scale-out. It rises from 1 as more
    /// of the budget is spent than the target.
    pub delay_factor: f64,
}

impl ErrorBudget {
    pub fn record(&mut self, span: Seconds, finished: &[Cohort], limit: Seconds) {
        let decay = (1.0 - span / TIME_CONSTANT).max(0.0);
        self.late *= decay;
        self.all *= decay;
        for cohort in finished {
            self.all += cohort.count;
            self.late += if cohort.age > limit { cohort.count } else { 0.0 };
        }
    }

    /// `budget` is the share of messages that may be late.
    pub fn margin(&self, budget: f64) -> SafetyMargin {
        let spent = (self.late + PRIOR_BUDGET * TARGET_SPEND) / (self.all * budget + PRIOR_BUDGET);
        let leniency = (GAIN * (TARGET_SPEND - spent).max(-1.0)).exp();
        SafetyMargin {
            allowed_late_share: (budget * leniency / 2.0).min(MAX_LATE_SHARE),
            delay_factor: leniency.recip().sqrt().max(1.0),
        }
    }
}
