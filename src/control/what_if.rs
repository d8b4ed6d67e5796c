//! The decision for metric values that a user supposes.

use chrono::{DateTime, Utc};

use super::limits::{Constraints, ScaleRequest, apply_limits_to_one};
use crate::{
    config::Policy,
    decide::SteadyState,
    model::{Decision, Metric, Reason},
};

/// Each of `values` is what a rule finds after aggregation. All other metrics are missing.
///
/// Tracking and an SLA reach their count at once. A step is taken only once, because the values are
/// those of `workers` workers. The reasons say where further steps would lead.
pub fn what_if(
    policy: &Policy,
    at: DateTime<Utc>,
    workers: u32,
    values: &[(Metric, f64)],
) -> Decision {
    let state = SteadyState { values, workers };
    let decide_from = |count| {
        let recommendation = state.recommend(policy, at, count);
        apply_limits_to_one(ScaleRequest { recommendation, constraints: Constraints::default() })
    };
    let mut decision = decide_from(workers);
    let direction = decision.desired.cmp(&workers);
    let mut last = decision.desired;
    while let next = decide_from(last).desired
        && next != last
        && next.cmp(&last) == direction
    {
        last = next;
    }
    if last != decision.desired {
        decision.reasons.push(Reason::FurtherSteps(last));
    }
    decision
}
