//! Combines the votes of the SLA and the rules into one worker count.

use super::vote::{PoolContext, Vote, VoteKind};
use crate::{
    config::{Profile, ScaleInWhen},
    model::Reason,
};

/// The worker count that a pool's policy asks for, before any limit is applied.
#[derive(Clone, Debug)]
pub struct Recommendation {
    pub count: u32,
    pub reasons: Vec<Reason>,
    /// The profile in force.
    pub profile: Profile,
    /// Of the profiles that begin so soon that their workers must be started now, the one with the
    /// highest minimum.
    pub upcoming: Option<Profile>,
    /// The SLA or a rule has no data.
    pub data_missing: bool,
}

impl Recommendation {
    pub(super) fn new(profile: &Profile, count: u32, reasons: Vec<Reason>) -> Self {
        Self { count, reasons, profile: profile.clone(), upcoming: None, data_missing: false }
    }
}

/// Any one vote scales out. Scaling in takes agreement, and stops short of a count at which a vote
/// would scale out again. In both directions the vote that leaves the most workers wins.
pub(super) fn combine(profile: &Profile, votes: &[Vote], context: PoolContext) -> Recommendation {
    let current = context.current;
    let counts = votes.iter().filter_map(|vote| match vote.kind {
        VoteKind::Count(count) => Some(count),
        _ => None,
    });
    let recommend = |count, explains: &dyn Fn(VoteKind) -> bool| Recommendation {
        data_missing: votes.iter().any(|vote| vote.kind == VoteKind::Missing),
        ..Recommendation::new(profile, count, reasons_of(votes, explains))
    };
    if votes.is_empty() {
        // A pool with nothing but a schedule runs its minimum.
        return Recommendation::new(profile, 0, Vec::new());
    }

    let highest = counts.clone().max();
    if let Some(highest) = highest
        && highest > current
    {
        let explains = |kind| kind == VoteKind::Count(highest) || kind == VoteKind::Missing;
        return recommend(highest, &explains);
    }
    let blocks_scale_in = |kind| matches!(kind, VoteKind::Veto | VoteKind::Missing);
    if votes.iter().any(|vote| blocks_scale_in(vote.kind)) {
        return recommend(current, &blocks_scale_in);
    }

    let agreed = match profile.scale_in_when {
        ScaleInWhen::All => highest.filter(|highest| *highest < current),
        ScaleInWhen::Any => counts.filter(|count| *count < current).max(),
    };
    let Some(agreed) = agreed else {
        return recommend(current, &|kind| highest.is_none() || kind == VoteKind::Count(current));
    };
    let mut recommendation = recommend(agreed, &|kind| kind == VoteKind::Count(agreed));
    let mut last_objection = None;
    for workers in agreed.max(profile.min)..current {
        let Some(objection) = votes.iter().find_map(|vote| vote.objection(workers, context)) else {
            break;
        };
        recommendation.count = workers + 1;
        last_objection = Some(objection);
    }
    recommendation.reasons.extend(last_objection);
    recommendation
}

/// The distinct reasons of the votes that explain a count.
fn reasons_of(votes: &[Vote], explains: &dyn Fn(VoteKind) -> bool) -> Vec<Reason> {
    let mut reasons = Vec::new();
    for vote in votes {
        if explains(vote.kind) && !reasons.contains(&vote.reason) {
            reasons.push(vote.reason.clone());
        }
    }
    reasons
}
