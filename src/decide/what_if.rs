//! The decision for values that have held for long: every window is full, and nothing waits.

use chrono::{DateTime, Utc};

use super::{
    calendar::Stretch,
    combine::{bound, combine},
    rulebook::load_factor,
    vote::{Say, Standing, Vote},
};
use crate::{
    config::{Policy, Rule, Steps, Track},
    model::{Builtin, Decision, Finding, Metric, Proposal, Reason, Seconds, Sla, TOLERANCE},
};

/// Each of `values` is what a rule finds after aggregation. All other metrics are missing.
pub fn what_if(
    policy: &Policy,
    at: DateTime<Utc>,
    workers: u32,
    values: &[(Metric, f64)],
) -> Decision {
    let profile = Stretch::at(policy, at).profile(policy);
    let given = Given { values, workers };
    let backlog = given.own(Builtin::Backlog).or(given.own(Builtin::Ready));
    let standing = Standing {
        current: workers,
        warm: workers,
        occupied: backlog > Some(0.0),
        dispensable: backlog == Some(0.0) && policy.wakes(profile),
    };
    let of_sla = |sla: Sla, scale_in| match given.needed(sla.limit() * (1.0 - profile.headroom)) {
        Some(proposal) => Vote::of_sla(proposal, scale_in, workers),
        None => Vote::without_count(Say::Missing, Reason::SlaUnknown),
    };
    let rules = policy.rules_of(profile).iter().map(|rule| {
        match (rule, rule.signal().and_then(|signal| given.get(&signal.metric))) {
            (Rule::TrackSla { sla, scale_in }, _) => of_sla(*sla, *scale_in),
            (Rule::Track(rule), Some(level)) => {
                Vote::of_track(rule, level * load_factor(rule, workers), standing)
            }
            (Rule::Steps(rule), Some(level)) => Vote::of_steps(rule, level, standing),
            (Rule::Track(Track { signal, .. }) | Rule::Steps(Steps { signal, .. }), None) => {
                Vote::without_value(signal, Finding::Missing)
            }
        }
    });
    let votes = Vec::from_iter(profile.sla.map(|sla| of_sla(sla, true)).into_iter().chain(rules));
    let mut decision = combine(profile, &votes, standing);
    bound(&mut decision, profile, &votes, []);
    decision
}

struct Given<'a> {
    values: &'a [(Metric, f64)],
    workers: u32,
}

impl Given<'_> {
    fn get(&self, metric: &Metric) -> Option<f64> {
        let set = self.values.iter().rfind(|(known, _)| known == metric);
        set.map(|(_, value)| *value).or_else(|| match metric {
            Metric::Own(Builtin::Workers) => Some(self.workers.into()),
            Metric::Own(Builtin::Backlog) => {
                let each = self.own(Builtin::BacklogPerWorker);
                (each.map(|each| each * f64::from(self.workers.max(1))))
                    .or_else(|| Some(self.own(Builtin::Ready)? + self.own(Builtin::InFlight)?))
            }
            _ => None,
        })
    }

    fn own(&self, builtin: Builtin) -> Option<f64> {
        self.get(&Metric::Own(builtin))
    }

    /// The workers that finish the backlog within `limit` and keep up with the arrivals. The
    /// controller adds a reserve to that, from bursts and start-up times that it has seen.
    fn needed(&self, limit: Seconds) -> Option<Proposal> {
        let (backlog, rate) = (self.own(Builtin::Backlog), self.own(Builtin::ArrivalRate));
        if backlog.or(rate)? == 0.0 && rate.unwrap_or(0.0) == 0.0 {
            return Some(Proposal { count: 0, reason: Reason::NoWork });
        }
        let each = self.own(Builtin::ServiceTime).or_else(|| self.pace(backlog?))?;
        let whole = |workers: f64| (workers * (1.0 - TOLERANCE)).ceil().max(1.0) as u32;
        let (waiting, rate) = (backlog.unwrap_or(0.0), rate.unwrap_or(0.0));
        // A worker finishes whole messages, and more than one worker for each is no use.
        let in_time = (limit / each * (1.0 + TOLERANCE)).floor().max(1.0);
        let (to_clear, to_keep_up) = (whole(waiting / in_time), whole(rate * each));
        Some(if waiting > 0.0 && to_clear >= to_keep_up {
            let reason = Reason::ToClear { waiting, each, workers: to_clear, limit };
            Proposal { count: to_clear, reason }
        } else {
            let reason = Reason::ToKeepUp { rate, each, workers: to_keep_up };
            Proposal { count: to_keep_up, reason }
        })
    }

    /// A worker's time for each message follows from how fast a backlog moves that keeps all busy.
    fn pace(&self, backlog: f64) -> Option<Seconds> {
        let critical_time = self.values.iter().find_map(|(metric, value)| {
            matches!(metric, Metric::Own(Builtin::CriticalTime(_))).then_some(*value)
        });
        let rate = self.own(Builtin::CompletionRate).or_else(|| Some(backlog / critical_time?))?;
        let workers = f64::from(self.workers);
        Some(workers / rate).filter(|each| backlog >= workers && each.is_normal())
    }
}
