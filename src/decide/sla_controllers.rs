//! The SLA controllers of one pool. The `sla` setting and a `track` rule on critical time both get
//! their controller here, so both are guarded and both are saved in the checkpoint.

use serde::{Deserialize, Serialize};

use super::{
    guard::ScaleOutGuard,
    sla::{ControllerState, SlaController},
    vote::Vote,
};
use crate::{
    config::{Policy, Profile, Rule},
    model::{Metrics, Seconds, Sla, Time},
};

/// An SLA that a profile asks for.
#[derive(Clone, Copy)]
pub(super) struct SlaTarget {
    sla: Sla,
    /// The fraction of the SLA's limit that is kept as a margin.
    headroom: f64,
    /// `None` for the `sla` setting.
    rule: Option<TrackedSla>,
}

/// Identifies a `track` rule on critical time.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct TrackedSla {
    percentile: f64,
    limit: Seconds,
    scale_in: bool,
}

/// What one controller has learned.
#[derive(Serialize, Deserialize)]
pub struct ControllerCheckpoint {
    /// `None` for the controller of the `sla` setting, which all profiles share.
    pub rule: Option<TrackedSla>,
    pub state: ControllerState,
}

#[derive(Default)]
pub(super) struct SlaControllers {
    controllers: Vec<KeyedController>,
    /// A bottleneck belongs to the pool, so one guard serves all of its controllers.
    pub guard: ScaleOutGuard,
}

struct KeyedController {
    rule: Option<TrackedSla>,
    controller: SlaController,
}

impl SlaTarget {
    /// The profile's `sla` setting, and then each distinct `track` rule on critical time.
    pub fn all_of(policy: &Policy, profile: &Profile) -> impl Iterator<Item = Self> {
        let headroom = profile.headroom;
        let from_setting = profile.sla.map(|sla| Self { sla, headroom, rule: None });
        let rules = policy.rules_of(profile);
        let from_rules = rules.iter().enumerate().filter_map(move |(index, rule)| match *rule {
            Rule::TrackSla { sla, scale_in } if !rules[..index].contains(rule) => {
                let rule =
                    TrackedSla { percentile: sla.percentile(), limit: sla.limit(), scale_in };
                Some(Self { sla, headroom, rule: Some(rule) })
            }
            _ => None,
        });
        from_setting.into_iter().chain(from_rules)
    }
}

impl SlaControllers {
    /// Looks for bottlenecks, measured against the `sla` setting or else the strictest rule.
    pub fn update_guard(
        &mut self,
        now: Time,
        policy: &Policy,
        profile: &Profile,
        metrics: &Metrics,
    ) {
        let strictest = || {
            let slas = SlaTarget::all_of(policy, profile).map(|target| target.sla);
            slas.min_by(|a, b| a.limit().total_cmp(&b.limit()))
        };
        self.guard.update(now, profile.sla.or_else(strictest), metrics);
    }

    pub fn vote(
        &mut self,
        now: Time,
        target: SlaTarget,
        metrics: &Metrics,
        current: u32,
    ) -> Vote<'static> {
        let controller = self.controller_of(target.rule);
        let proposal = controller.propose(now, target.sla, target.headroom, metrics, current);
        let may_scale_in = target.rule.is_none_or(|rule| rule.scale_in);
        Vote::of_proposal(self.guard.cap_proposal(proposal, current), may_scale_in, current)
    }

    /// Drops the controllers of rules that `policy` does not have.
    pub fn retain_used(&mut self, policy: &Policy) {
        let targets = policy.profiles().flat_map(|profile| SlaTarget::all_of(policy, profile));
        let used: Vec<_> = targets.map(|target| target.rule).collect();
        self.controllers.retain(|entry| entry.rule.is_none() || used.contains(&entry.rule));
    }

    pub fn checkpoint(&self) -> Vec<ControllerCheckpoint> {
        let save = |entry: &KeyedController| ControllerCheckpoint {
            rule: entry.rule,
            state: entry.controller.state.clone(),
        };
        self.controllers.iter().map(save).collect()
    }

    pub fn restore(&mut self, checkpoints: Vec<ControllerCheckpoint>) {
        for checkpoint in checkpoints {
            self.controller_of(checkpoint.rule).state = checkpoint.state;
        }
    }

    fn controller_of(&mut self, rule: Option<TrackedSla>) -> &mut SlaController {
        let known = self.controllers.iter().position(|entry| entry.rule == rule);
        let index = known.unwrap_or_else(|| {
            self.controllers.push(KeyedController { rule, controller: SlaController::default() });
            self.controllers.len() - 1
        });
        &mut self.controllers[index].controller
    }
}
