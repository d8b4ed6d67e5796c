//! One pool's decider and its last decision.

use super::limits::{Constraints, ScaleRequest, apply_limits_to_one};
use crate::{
    config::Policy,
    decide::{Decider, DecisionInput},
    model::{Decision, Fleet, Mode, Time},
};

pub struct PoolScaler {
    pub(super) decider: Decider,
    /// The only place where the pool's worker count is kept. `None` before the first decision.
    pub(super) decision: Option<Decision>,
}

impl PoolScaler {
    pub fn new(policy: Policy) -> Self {
        Self { decider: Decider::new(policy), decision: None }
    }

    /// Decides for a pool that has no override and shares no limit with others.
    pub fn decide(&mut self, input: &DecisionInput) -> &Decision {
        let decision = apply_limits_to_one(self.request(input));
        self.commit(input.now.time, input.fleet, decision)
    }

    /// What the pool asks for. [`commit`](Self::commit) must follow, with the decision.
    pub(super) fn request(&mut self, input: &DecisionInput) -> ScaleRequest {
        let current = self.current_count(input.fleet);
        let recommendation = self.decider.recommend(input, current);
        let constraints = Constraints::of(input, recommendation.profile.max, current);
        ScaleRequest { recommendation, constraints }
    }

    pub(super) fn commit(&mut self, now: Time, fleet: Fleet, decision: Decision) -> &Decision {
        if decision.mode != Mode::Stopped {
            self.decider.record_count(now, self.current_count(fleet), decision.desired);
        }
        self.decision.insert(decision)
    }

    /// The count to go on from. At the start, and once an operator starts a stopped service again,
    /// that is the number of workers that exist.
    fn current_count(&self, fleet: Fleet) -> u32 {
        match &self.decision {
            Some(last) if last.mode != Mode::Stopped => last.desired,
            _ => fleet.size(),
        }
    }
}
