//! The one place where the votes of the SLA and the rules become a count.

use super::vote::{Say, Standing, Vote};
use crate::{
    config::{Agreement, Profile},
    model::{Decision, Reason},
};

/// Any vote scales out. Scaling in takes agreement, and a count at which no vote would turn round.
/// Either way the vote that leaves the most workers wins. The bounds are not yet applied.
pub(super) fn combine(profile: &Profile, votes: &[Vote], standing: Standing) -> Decision {
    let current = standing.current;
    let counts = votes.iter().filter_map(|vote| match vote.say {
        Say::Count(count) => Some(count),
        _ => None,
    });
    let decide = |desired, chosen: &dyn Fn(Say) -> bool| {
        let mut reasons = Vec::new();
        for vote in votes.iter().filter(|vote| chosen(vote.say)) {
            if !reasons.contains(&vote.reason) {
                reasons.push(vote.reason.clone());
            }
        }
        let (name, sla) = (profile.name.clone(), profile.sla);
        Decision { desired, min: 0, max: profile.max, profile: name, sla, reasons }
    };
    let most = counts.clone().max();
    if let Some(most) = most.filter(|most| *most > current) {
        return decide(most, &|say| say == Say::Count(most) || say == Say::Missing);
    }
    if votes.iter().any(|vote| matches!(vote.say, Say::Veto | Say::Missing)) {
        return decide(current, &|say| matches!(say, Say::Veto | Say::Missing));
    }
    let agreed = match profile.scale_in_when {
        // With nothing but a schedule, the pool runs its minimum.
        _ if votes.is_empty() => return decide(0, &|_| false),
        Agreement::All => most.filter(|most| *most < current),
        Agreement::Any => counts.filter(|count| *count < current).max(),
    };
    let Some(agreed) = agreed else {
        return decide(current, &|say| most.is_none() || say == Say::Count(current));
    };
    let mut decision = decide(agreed, &|say| say == Say::Count(agreed));
    let objection = |workers| votes.iter().find_map(|vote| vote.objection(workers, standing));
    let objections = (agreed.max(profile.min)..current).map_while(|n| Some((n, objection(n)?)));
    if let Some((too_few, reason)) = objections.last() {
        decision.desired = too_few + 1;
        decision.reasons.push(reason);
    }
    decision
}

/// Brings a decision within its profile's bounds, and above any further floors.
pub(super) fn bound(
    decision: &mut Decision,
    profile: &Profile,
    votes: &[Vote],
    floors: impl IntoIterator<Item = (u32, Reason)>,
) {
    let missing = votes.iter().any(|vote| vote.say == Say::Missing);
    let Decision { desired, min, max, reasons, .. } = decision;
    let mut raise = |floor: u32, reason| {
        if *desired < floor || reasons.is_empty() && floor > 0 {
            *desired = floor.max(*desired);
            reasons.retain(|given| *given != reason);
            reasons.push(reason);
        }
    };
    for (floor, reason) in [(profile.min, Reason::Min(profile.min))].into_iter().chain(floors) {
        *min = floor.min(*max).max(*min);
        raise(floor, reason);
    }
    if missing {
        raise(profile.default, Reason::Default(profile.default));
    }
    if *desired > *max {
        reasons.push(Reason::Max { max: *max, wanted: *desired });
        *desired = *max;
    }
    if reasons.is_empty() {
        reasons.push(Reason::Min(profile.min));
    }
}
