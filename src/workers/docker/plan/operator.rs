//! Whether the operator has stopped a Compose service.

use std::time::Duration;

use tokio::time::Instant;

use super::member::{Member, Phase, Stopper};

/// Compose stops or starts a service's containers within this time of each other. A copy that is
/// younger may have been started too late for Compose to see.
const SWEEP: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Operator {
    holds: bool,
    busy_until: Option<Instant>,
}

impl Operator {
    pub fn observe(&mut self, now: Instant, members: &[Member]) {
        let any = |test: &dyn Fn(&Member) -> bool| members.iter().any(test);
        let by_hand = |member: &Member| member.stopper == Some(Stopper::Operator);

        let started = any(&|member| match member.phase {
            Phase::Created => member.is_original(),
            _ => member.is_active() && (member.is_original() || member.resumed),
        });
        if (self.holds && started) || any(&|member| by_hand(member) && member.since == now) {
            self.busy_until = Some(now + SWEEP);
        }
        self.holds = if started {
            false
        } else if self.holds {
            any(&by_hand) || !any(&Member::is_original)
        } else {
            let spared =
                any(&|member| member.is_active() && !member.stray && member.age(now) >= SWEEP);
            members.is_empty() || (any(&by_hand) && !spared)
        };
    }

    /// The service is stopped or down, and stays so.
    pub fn holds(&self) -> bool {
        self.holds
    }

    /// A container was stopped or started by hand just now, and the others may be about to be.
    pub fn is_busy(&self, now: Instant) -> bool {
        self.busy_until.is_some_and(|until| now < until)
    }
}
