//! The recommendation for values that have held for long: every window is full, and nothing waits.

use chrono::{DateTime, Utc};

use super::{
    calendar::ScheduleInterval,
    combine::{Recommendation, combine},
    rules::load_factor,
    vote::{PoolContext, Vote, VoteKind},
};
use crate::{
    config::{Policy, Rule, Steps, Track},
    model::{Builtin, Finding, Metric, Proposal, Reason, Seconds, Sla, TOLERANCE},
};

/// Metric values that a user supposes, for `queuepace what-if`.
pub struct SteadyState<'a> {
    /// What a rule finds after aggregation. All other metrics are missing.
    pub values: &'a [(Metric, f64)],
    /// The worker count at which the metrics have these values.
    pub workers: u32,
}

impl SteadyState<'_> {
    /// The recommendation for a pool that has `count` workers under the same load.
    pub fn recommend(&self, policy: &Policy, at: DateTime<Utc>, count: u32) -> Recommendation {
        let profile = ScheduleInterval::at(policy, at).profile(policy);
        let backlog = self.backlog();
        let context = PoolContext {
            current: count,
            warm: count,
            occupied: backlog > Some(0.0),
            dispensable: backlog == Some(0.0) && policy.wakes(profile),
        };
        let of_sla = |sla: Sla, scale_in| {
            let limit = sla.limit() * (1.0 - profile.headroom);
            match self.needed(limit).or_else(|| self.one_more(sla, limit)) {
                Some(proposal) => Vote::of_sla(proposal, scale_in, count),
                None => Vote::without_count(VoteKind::Missing, Reason::SlaUnknown),
            }
        };
        let share = f64::from(self.workers.max(1)) / f64::from(count.max(1));
        let rules = policy.rules_of(profile).iter().map(|rule| {
            match (rule, rule.signal().and_then(|signal| self.get(&signal.metric))) {
                (Rule::TrackSla { sla, scale_in }, _) => of_sla(*sla, *scale_in),
                (Rule::Track(rule), Some(level)) => {
                    Vote::of_track(rule, level * load_factor(rule, self.workers), context)
                }
                (Rule::Steps(rule), Some(level)) => {
                    let of_each = rule.signal.is_shared() && !rule.signal.per_worker;
                    Vote::of_steps(rule, if of_each { level * share } else { level }, context)
                }
                (Rule::Track(Track { signal, .. }) | Rule::Steps(Steps { signal, .. }), None) => {
                    Vote::without_value(signal, Finding::Missing)
                }
            }
        });
        let of_profile = profile.sla.map(|sla| of_sla(sla, true));
        let votes = Vec::from_iter(of_profile.into_iter().chain(rules));
        combine(profile, &votes, context)
    }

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

    fn backlog(&self) -> Option<f64> {
        self.own(Builtin::Backlog).or(self.own(Builtin::Ready))
    }

    /// For values that show that the pool is too small, but not by how much.
    fn one_more(&self, sla: Sla, limit: Seconds) -> Option<Proposal> {
        let late = self.own(Builtin::CriticalTime(sla.percentile())) > Some(limit);
        let unserved =
            self.workers == 0 && self.backlog().or(self.own(Builtin::ArrivalRate)) > Some(0.0);
        let count = self.workers + 1;
        (late || unserved).then_some(Proposal { count, reason: Reason::SlaMissed(count) })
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
