//! Shares a common limit out among pools.

use std::cmp::Reverse;

use itertools::Itertools;

use crate::model::{Decision, Fleet, Reason};

pub struct Claim<'a> {
    pub priority: i32,
    /// What the pool asks for, and then what it gets.
    pub decision: &'a mut Decision,
    pub fleet: Fleet,
    /// The count that it was last given. The engine may not show all of those yet.
    pub ordered: u32,
    /// It has no fresh readings, so none of its workers can be stopped.
    pub blind: bool,
}

/// Every pool keeps its minimum. The rest goes to the higher priority first, and in even parts
/// within one. Draining workers count: their room is handed on only when they have exited.
/// So do the `unclaimed` workers of pools that cannot decide yet, or are being removed.
pub fn share(limit: u32, unclaimed: u32, claims: &mut [Claim]) {
    let staying = |claim: &Claim| claim.fleet.size().max(claim.ordered);
    let wanted = claims.iter().map(|claim| claim.decision.desired).collect_vec();
    let kept = claims.iter().map(|claim| match claim.blind {
        true => claim.decision.min.max(staying(claim).min(claim.decision.desired)),
        false => claim.decision.min,
    });
    let mut due = kept.collect_vec();
    fill(limit.saturating_sub(due.iter().sum()), claims, &mut due, &wanted);

    let at_once = |(claim, due): (&Claim, &u32)| staying(claim).min(*due).max(claim.decision.min);
    let mut given = claims.iter().zip(&due).map(at_once).collect_vec();
    let taken = (claims.iter().zip(&given))
        .map(|(claim, given)| staying(claim).max(*given) + claim.fleet.draining);
    fill(limit.saturating_sub(taken.sum()).saturating_sub(unclaimed), claims, &mut given, &due);

    for ((claim, due), given) in claims.iter_mut().zip(due).zip(given) {
        let Decision { desired, reasons, .. } = &mut *claim.decision;
        if due < *desired {
            reasons.push(Reason::Shared { limit, wanted: *desired });
        }
        if given < due {
            reasons.push(Reason::AwaitsRoom { limit, due });
        }
        *desired = given;
    }
}

/// Raises `counts` towards `wanted`, by `free` in all.
fn fill(mut free: u32, claims: &[Claim], counts: &mut [u32], wanted: &[u32]) {
    let short = (0..claims.len()).filter(|&i| counts[i] < wanted[i]);
    // An odd worker stays with the pool that has it, or it would be passed to and fro.
    let order = short.sorted_by_key(|&i| Reverse((claims[i].priority, claims[i].ordered)));
    for tier in order.collect_vec().chunk_by(|&a, &b| claims[a].priority == claims[b].priority) {
        let raised = |level: u32, i: usize| level.clamp(counts[i], wanted[i]) - counts[i];
        let cost = |level| tier.iter().map(|&i| u64::from(raised(level, i))).sum::<u64>();
        // The highest level to which all of the tier can be raised, found bit by bit.
        let level = (0..31).rev().fold(0, |level, bit| {
            if cost(level | 1 << bit) <= free.into() { level | 1 << bit } else { level }
        });
        free -= cost(level) as u32;
        for &i in tier {
            counts[i] = level.clamp(counts[i], wanted[i]);
            let odd = u32::from(free > 0 && counts[i] == level && level < wanted[i]);
            counts[i] += odd;
            free -= odd;
        }
    }
}
