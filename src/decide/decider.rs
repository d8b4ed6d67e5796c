//! Recommends one pool's worker count.

use super::{
    calendar::{Calendar, ProfileOutlook},
    combine::{Recommendation, combine},
    guard::ScaleOutGuard,
    input::DecisionInput,
    rules::RuleEvaluator,
    sla_controllers::{ControllerCheckpoint, SlaControllers, SlaTarget},
    vote::{Vote, VoteKind},
};
use crate::{
    config::Policy,
    model::{Reason, Seconds, StartupTime, Time},
};

/// A scheduled minimum is started early by this many start-up times, and this much more.
const LEAD_FACTOR: f64 = 2.0;
const LEAD_MARGIN: Seconds = 10.0;
/// Until a start has been timed, the lead is this long, and this much more for each worker.
const DEFAULT_LEAD: Seconds = 60.0;
const DEFAULT_LEAD_PER_WORKER: Seconds = 1.0;
const MAX_LEAD: Seconds = 3600.0;

pub struct Decider {
    policy: Policy,
    calendar: Calendar,
    sla_controllers: SlaControllers,
    rules: RuleEvaluator,
    /// The last known start-up time, which still counts while the metrics are stale.
    startup: Option<StartupTime>,
}

impl Decider {
    pub fn new(policy: Policy) -> Self {
        let mut rules = RuleEvaluator::default();
        rules.replace_rules(&[], &policy.rules);
        Self {
            policy,
            calendar: Calendar::default(),
            sla_controllers: SlaControllers::default(),
            rules,
            startup: None,
        }
    }

    /// Switches to another policy, and keeps what has been learned.
    pub fn set_policy(&mut self, policy: Policy) {
        self.rules.replace_rules(&self.policy.rules, &policy.rules);
        self.sla_controllers.retain_used(&policy);
        self.calendar = Calendar::default();
        self.policy = policy;
    }

    pub fn checkpoint(&self) -> Vec<ControllerCheckpoint> {
        self.sla_controllers.checkpoint()
    }

    pub fn restore(&mut self, controllers: Vec<ControllerCheckpoint>) {
        self.sla_controllers.restore(controllers);
        self.sla_controllers.retain_used(&self.policy);
    }

    /// The count that the policy asks for. `current` is the count of the last decision.
    pub fn recommend(&mut self, input: &DecisionInput, current: u32) -> Recommendation {
        let policy = &self.policy;
        let now = input.now;
        self.startup = input.metrics.and_then(|metrics| metrics.startup).or(self.startup);
        let ProfileOutlook { active: profile, upcoming } =
            self.calendar.at(policy, now.wall, || schedule_lead(policy, self.startup));
        if input.stopped {
            return Recommendation::new(profile, 0, vec![Reason::Stopped]);
        }

        let mut votes = Vec::with_capacity(1 + profile.rules.len());
        if let Some(metrics) = input.metrics {
            let controllers = &mut self.sla_controllers;
            controllers.update_guard(now.time, policy, profile, metrics);
            for target in SlaTarget::all_of(policy, profile) {
                votes.push(controllers.vote(now.time, target, metrics, current));
            }
        } else {
            let reason =
                if input.queue_missing { Reason::MissingQueue } else { Reason::NoReadings };
            votes.push(Vote::without_count(VoteKind::Missing, reason));
        }
        let pool_context = self.rules.add_votes(policy, profile, input, current, &mut votes);
        Recommendation { upcoming: upcoming.cloned(), ..combine(profile, &votes, pool_context) }
    }

    /// Starts the rules' cooldown if the count has changed.
    pub fn record_count(&mut self, now: Time, from: u32, to: u32) {
        self.rules.cooldown.record_count(now, from, to);
    }

    pub fn guard(&self) -> &ScaleOutGuard {
        &self.sla_controllers.guard
    }

    pub fn guard_mut(&mut self) -> &mut ScaleOutGuard {
        &mut self.sla_controllers.guard
    }
}

/// How long before a scheduled minimum its workers are requested, with a margin in case they take
/// longer than usual to start.
fn schedule_lead(policy: &Policy, startup: Option<StartupTime>) -> Seconds {
    let workers = f64::from(policy.profiles().map(|profile| profile.min).max().unwrap_or(0));
    let lead = match startup {
        Some(startup) => {
            LEAD_MARGIN + LEAD_FACTOR * (startup.first + startup.per_additional_worker * workers)
        }
        None => DEFAULT_LEAD + DEFAULT_LEAD_PER_WORKER * workers,
    };
    lead.min(MAX_LEAD)
}
