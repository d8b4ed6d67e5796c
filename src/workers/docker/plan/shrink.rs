//! Which workers to stop.

use std::time::Duration;

use itertools::Itertools;

use super::{
    Action, Planner,
    broker_view::BrokerView,
    member::{Member, Phase, Role},
};
use crate::model::{Consumer, DesiredState, WorkerWarning};

/// By now the broker, which tells of consumers seconds late, would show that a worker has left.
pub const DEAF_AFTER: Duration = Duration::from_secs(12);
/// A program that is still starting has no signal handler yet, and would miss its only signal.
/// So a worker that is not at work gets it only at this age.
pub const HANDLER_IS_SET: Duration = Duration::from_secs(30);
/// After this long without a message, one is unlikely to have come since the last reading.
const LULL: Duration = Duration::from_secs(5);

impl Planner {
    /// Whether `shrink` may have workers to choose between or to judge.
    pub fn needs_consumers(&self, order: DesiredState) -> bool {
        let lingers = |member: &Member| {
            member.is_draining() && member.age(self.now) >= DEAF_AFTER.min(self.rules.drain_timeout)
        };
        !order.scale_in_blocked
            && (self.units(|member| member.is_serving()) > order.count
                || self.out_of_patience()
                || self.members.iter().any(|m| lingers(m) || (m.outdated && m.is_active())))
    }

    pub fn shrink(
        &mut self,
        mut order: DesiredState,
        consumers: Option<&[Consumer]>,
    ) -> Vec<Action> {
        if self.operator.holds() {
            order.count = 0;
        }
        self.idle_since =
            (order.idle && !order.scale_in_blocked).then(|| self.idle_since.unwrap_or(self.now));
        if order.scale_in_blocked {
            let view = BrokerView::new(None, false, &self.members, &mut self.consumers_each);
            let mut stops = self.stop_the_surplus(order, &view);
            stops.retain(|stop| matches!(stop, Action::Cancel(_)));
            return stops;
        }
        let view = BrokerView::new(consumers, order.idle, &self.members, &mut self.consumers_each);
        self.find_the_deaf(&view);
        let mut actions = self.kill_the_overdue(&view);
        // One reason to stop workers at a time: each changes what the next would see.
        let mut stops = self.stop_the_useless(order, &view);
        if stops.is_empty() {
            stops = self.stop_the_surplus(order, &view);
        }
        if stops.is_empty() {
            stops.extend(self.make_room_at_max(order, &view));
        }
        actions.extend(stops);
        actions
    }

    /// To be subscribed proves nothing by itself: many workers finish their job and only then leave.
    fn find_the_deaf(&mut self, view: &BrokerView) {
        for member in &mut self.members {
            if member.since_signal(self.now) < Some(DEAF_AFTER) {
                continue;
            }
            let subscribed = view.subscribed(member);
            member.deaf = match subscribed {
                Some(true) => member.deaf || member.behind_shell || view.idle(member),
                Some(false) => false,
                None => member.deaf || member.behind_shell,
            };
            member.subscribed = subscribed.unwrap_or(member.subscribed);
            if member.deaf {
                let worker = member.name.clone();
                self.setbacks.learn(member, WorkerWarning::IgnoresSignal { worker });
            }
        }
    }

    fn kill_the_overdue(&mut self, view: &BrokerView) -> Vec<Action> {
        let mut actions = Vec::new();
        for member in self.members.iter().filter(|member| !member.stays()) {
            let judged =
                member.age(self.now) >= DEAF_AFTER || view.subscribed(member) == Some(false);
            if judged && self.may_kill(member, view) {
                actions.push(Action::Kill(member.id.clone()));
                if member.worked() && !member.deaf {
                    let (worker, after) = (member.name.clone(), self.rules.drain_timeout);
                    self.setbacks.learn(member, WorkerWarning::Killed { worker, after });
                }
            }
        }
        actions
    }

    /// What the broker says of one worker is seconds old, and a deaf one goes on taking jobs. So it
    /// is killed only in a lull, unless it stands in the way of a new version.
    fn may_kill(&self, member: &Member, view: &BrokerView) -> bool {
        let lull = self.idle_since.is_some_and(|since| self.now - since >= LULL);
        member.since_signal(self.now) >= Some(self.rules.drain_timeout)
            && (!member.deaf || lull || member.outdated && view.idle(member))
    }

    fn out_of_patience(&self) -> bool {
        self.short_since.is_some_and(|since| self.now - since >= self.setbacks.patience)
    }

    /// Those that never got to work, and all but one of those that Docker restarts in vain.
    fn stop_the_useless(&mut self, order: DesiredState, view: &BrokerView) -> Vec<Action> {
        let looping = (self.members.iter())
            .filter(|member| self.failing() && member.on_trial())
            .skip(1)
            .filter(|member| matches!(member.phase, Phase::Restarting(exit) if exit.code != 0));
        let mut useless = looping.collect_vec();
        if self.out_of_patience() {
            let had_time = |member: &Member| {
                member.is_serving() && member.age(self.now) >= self.setbacks.patience
            };
            let mut short: u32 = (self.units(|m| had_time(m) || (m.is_serving() && m.worked())))
                .saturating_sub(order.consuming);
            let suspects = (self.members.iter().rev())
                .filter(|m| had_time(m) && m.is_active() && !view.has_consumer(m))
                .take_while(|member| {
                    let needed = short > 0;
                    short = short.saturating_sub(member.weight);
                    needed
                });
            let suspects = suspects.collect_vec();
            if let Some(member) = suspects.iter().find(|member| !member.outdated) {
                self.setbacks.never_worked(self.now, member);
            }
            self.short_since.take_if(|_| !suspects.is_empty());
            useless.extend(suspects);
        }
        useless.into_iter().map(|member| Action::Drain(member.id.clone())).collect()
    }

    /// A current worker goes only if enough current ones are left; an outdated one as soon as
    /// enough are left that are not on trial.
    fn stop_the_surplus(&self, order: DesiredState, view: &BrokerView) -> Vec<Action> {
        let mut current = self.units(|member| member.stays() && !member.outdated);
        let mut reliable = self.units(|member| member.stays() && !member.on_trial());
        let mut actions = Vec::new();
        for member in self.first_to_go(view) {
            let peers = if member.outdated { reliable } else { current };
            if peers - member.weight < order.count {
                continue;
            }
            current -= if member.outdated { 0 } else { member.weight };
            reliable -= if member.on_trial() { 0 } else { member.weight };
            actions.extend(self.dismiss(member, view));
        }
        actions
    }

    /// With no room for a replacement beside it, an outdated worker goes first, one at a time.
    fn make_room_at_max(&self, order: DesiredState, view: &BrokerView) -> Option<Action> {
        let up = self.units(Member::is_up);
        let full = up >= order.max && up == self.units(Member::stays);
        let due = full && !self.failing() && self.replacements(order) > 0;
        let mut outdated = self.first_to_go(view).filter(|member| due && member.outdated);
        outdated.find_map(|member| self.dismiss(member, view))
    }

    /// The workers that can be stopped without harm, the least useful and the newest first.
    fn first_to_go(&self, view: &BrokerView) -> impl Iterator<Item = &Member> {
        let holds_nothing = |m: &Member| !m.is_serving() || !m.worked() || view.idle(m);
        (self.members.iter().rev())
            .filter(|m| m.stays() && (holds_nothing(m) || !self.setbacks.dies_on_signal(m)))
            .sorted_by_key(|member| {
                (
                    member.phase != Phase::Queued,
                    !member.is_draining(),
                    member.role == Role::Original { pinned: true },
                    member.phase == Phase::Running,
                    member.worked() || view.has_consumer(member),
                    !view.idle(member),
                    member.is_original(),
                )
            })
    }

    /// `None` for a worker that is to go, but not yet.
    fn dismiss(&self, member: &Member, view: &BrokerView) -> Option<Action> {
        let id = member.id.clone();
        let listens = member.worked()
            || view.has_consumer(member)
            || member.age(self.now) >= HANDLER_IS_SET
            || self.operator.holds();
        match member.phase {
            _ if member.is_draining() => self.may_kill(member, view).then_some(Action::Kill(id)),
            Phase::Queued => Some(Action::Cancel(id)),
            Phase::Restarting(_) => Some(Action::Drain(id)),
            Phase::Running if listens => Some(Action::Drain(id)),
            _ => None,
        }
    }
}
