//! Which workers to start.

use std::time::Duration;

use super::{
    Action, Planner,
    member::{Member, Phase, Role, Stopper},
};
use crate::{
    model::{DesiredState, WorkerWarning},
    workers::docker::names::is_hex,
};

/// A younger worker may not have taken its memory yet.
const GROWING: Duration = Duration::from_secs(10);

/// Memory, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Room {
    /// What the host can spare.
    pub free: u64,
    /// What one unit of capacity was measured to use.
    pub each: u64,
}

impl Planner {
    pub fn grow(&mut self, order: DesiredState, room: Option<Room>) -> Vec<Action> {
        self.note_who_works(order);
        // Workers that crash without their broker should not keep the queue waiting once it is back.
        if std::mem::replace(&mut self.was_blind, order.scale_in_blocked) && !order.scale_in_blocked
        {
            self.setbacks.end_pause(self.now);
        }
        self.hindrance = None;
        if self.pausing() || self.operator.holds() || self.operator.is_busy(self.now) {
            let queued = self.members.iter().filter(|member| member.phase == Phase::Queued);
            return queued.map(|member| Action::Cancel(member.id.clone())).collect();
        }
        if self.version.is_none() || (self.failing() && self.units(Member::on_trial) > 0) {
            return Vec::new();
        }
        let missing = order.count.saturating_sub(self.units(Member::stays));
        let mut wanted = missing.max(self.replacements(order));
        // The engine may still be starting these for a call that we gave up on, or for an earlier
        // queuepace. Only their removal shows that it is not.
        let unsure = self.units(|m| m.role == Role::Copy && m.phase == Phase::Created);
        let mut below_max = order.max.saturating_sub(self.units(Member::is_up) + unsure);
        let mut fitting = room.map_or(u32::MAX, |room| self.units_that_fit(room));
        let mut spares = self.members.iter().filter(|member| can_revive(member));
        let mut actions = Vec::new();
        while wanted > 0 && below_max > 0 && (actions.is_empty() || !self.failing()) {
            let Some(weight) = self.size_for(wanted.min(below_max), fitting) else {
                self.hindrance = Some(WorkerWarning::NoMemory);
                break;
            };
            let spare = spares.next().map(|spare| Action::Revive(spare.id.clone()));
            actions.push(spare.unwrap_or(Action::Create(weight)));
            wanted = wanted.saturating_sub(weight);
            below_max = below_max.saturating_sub(weight);
            fitting -= weight;
        }
        if missing > 0 && wanted > 0 && below_max + unsure == 0 && order.count <= order.max {
            self.hindrance = Some(WorkerWarning::WaitsForDrain);
        }
        actions
    }

    /// How much to start beyond the order so that outdated workers can go: a quarter at a time,
    /// once the last step has proven itself and those that it replaces have been told to stop.
    pub(super) fn replacements(&self, order: DesiredState) -> u32 {
        let staying =
            self.units(|member| member.stays() && (member.is_active() || !member.outdated));
        let one_can_go =
            |old: &Member| old.outdated && old.is_active() && staying - old.weight >= order.count;
        if order.scale_in_blocked
            || self.units(Member::on_trial) > 0
            || self.members.iter().any(one_can_go)
        {
            return 0;
        }
        let current = self.units(|member| member.stays() && !member.outdated);
        order.count.saturating_sub(current).min(order.count.div_ceil(4))
    }

    fn units_that_fit(&self, room: Room) -> u32 {
        let growing = self.units(|member| member.is_active() && member.age(self.now) < GROWING);
        let units = room.free / room.each.max(1);
        u32::try_from(units).unwrap_or(u32::MAX).saturating_sub(growing)
    }

    /// The largest size that is no more than `wanted`, or else the smallest.
    fn size_for(&self, wanted: u32, fitting: u32) -> Option<u32> {
        let sizes = self.rules.weights.iter().copied().filter(|weight| *weight <= fitting);
        sizes.clone().filter(|weight| *weight <= wanted).max().or(sizes.min())
    }
}

fn can_revive(member: &Member) -> bool {
    // In a redeploy Compose makes the new container under a name that begins with the old one's
    // id. It starts it when the old one has let go of its port.
    let in_redeploy = member.name.split_once('_').is_some_and(|(id, _)| is_hex(id, 12));
    member.role != Role::Copy
        && !member.is_up()
        && !member.outdated
        && !in_redeploy
        && member.stopper != Some(Stopper::Operator)
}
