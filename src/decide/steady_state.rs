//! The recommendation for metric values that have been constant for a long time, so that every
//! window is full and no warm-up, cooldown or delay applies.

use chrono::{DateTime, Utc};

use super::{
    calendar::ScheduleInterval,
    combine::{Recommendation, combine},
    rules::load_factor,
    vote::{PoolContext, Vote, VoteKind},
};
use crate::{
    config::{Policy, Profile, Rule},
    model::{Builtin, Metric, Proposal, Reason, RuleOutcome, Seconds, Sla, TOLERANCE},
};

/// Hypothetical metric values, which a user gives to `queuepace what-if`.
pub struct SteadyState<'a> {
    /// The value of each metric after aggregation. All other metrics are missing.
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
            may_have_messages: backlog.is_some_and(|backlog| backlog > 0.0),
            can_scale_to_zero: backlog == Some(0.0) && policy.scales_from_zero(profile),
        };
        let mut votes = Vec::new();
        if let Some(sla) = profile.sla {
            votes.push(self.sla_vote(sla, profile, true, count));
        }
        for rule in policy.rules_of(profile) {
            votes.push(self.rule_vote(rule, profile, context));
        }
        combine(profile, &votes, context)
    }

    fn rule_vote<'r>(&self, rule: &'r Rule, profile: &Profile, context: PoolContext) -> Vote<'r> {
        match rule {
            Rule::TrackSla { sla, scale_in } => {
                self.sla_vote(*sla, profile, *scale_in, context.current)
            }
            Rule::Track(rule) => match self.value(&rule.signal.metric) {
                Some(value) => {
                    Vote::of_track(rule, value * load_factor(rule, self.workers), context)
                }
                None => Vote::without_value(&rule.signal, RuleOutcome::Missing),
            },
            Rule::Steps(rule) => {
                let Some(mut value) = self.value(&rule.signal.metric) else {
                    return Vote::without_value(&rule.signal, RuleOutcome::Missing);
                };
                // A metric of each worker, such as CPU, changes with the count. `Vote::of_steps`
                // divides a total by the count itself.
                if rule.signal.is_shared() && !rule.signal.per_worker {
                    value *= f64::from(self.workers.max(1)) / f64::from(context.current.max(1));
                }
                Vote::of_steps(rule, value, context)
            }
        }
    }

    fn sla_vote(
        &self,
        sla: Sla,
        profile: &Profile,
        may_scale_in: bool,
        count: u32,
    ) -> Vote<'static> {
        let limit = sla.limit() * (1.0 - profile.headroom);
        match self.workers_needed(limit).or_else(|| self.one_more_if_too_few(sla, limit)) {
            Some(proposal) => Vote::of_proposal(proposal, may_scale_in, count),
            None => Vote::without_count(VoteKind::Missing, Reason::SlaUnknown),
        }
    }

    /// The value that was given last for a metric, or else one that follows from other values.
    fn value(&self, metric: &Metric) -> Option<f64> {
        if let Some((_, value)) = self.values.iter().rfind(|(given, _)| given == metric) {
            return Some(*value);
        }
        match metric {
            Metric::Own(Builtin::Workers) => Some(self.workers.into()),
            Metric::Own(Builtin::Backlog) => match self.builtin(Builtin::BacklogPerWorker) {
                Some(per_worker) => Some(per_worker * f64::from(self.workers.max(1))),
                None => Some(self.builtin(Builtin::Ready)? + self.builtin(Builtin::InFlight)?),
            },
            _ => None,
        }
    }

    fn builtin(&self, builtin: Builtin) -> Option<f64> {
        self.value(&Metric::Own(builtin))
    }

    fn backlog(&self) -> Option<f64> {
        self.builtin(Builtin::Backlog).or(self.builtin(Builtin::Ready))
    }

    /// Proposes one more worker if the values show that the pool is too small, but not by how much.
    fn one_more_if_too_few(&self, sla: Sla, limit: Seconds) -> Option<Proposal> {
        let critical_time = self.builtin(Builtin::CriticalTime(sla.percentile()));
        let misses_sla = critical_time.is_some_and(|time| time > limit);
        let demand = self.backlog().or(self.builtin(Builtin::ArrivalRate));
        let needs_first_worker = self.workers == 0 && demand.is_some_and(|demand| demand > 0.0);
        let count = self.workers + 1;
        (misses_sla || needs_first_worker)
            .then_some(Proposal { count, reason: Reason::SlaMissed(count) })
    }

    /// The workers that finish the backlog within `limit` and keep up with the arrivals. The live
    /// controller adds a reserve to that, from the bursts and start-up times that it has seen.
    fn workers_needed(&self, limit: Seconds) -> Option<Proposal> {
        let backlog = self.builtin(Builtin::Backlog);
        let arrival_rate = self.builtin(Builtin::ArrivalRate);
        if backlog.is_none() && arrival_rate.is_none() {
            return None;
        }
        let waiting = backlog.unwrap_or(0.0);
        let rate = arrival_rate.unwrap_or(0.0);
        if waiting == 0.0 && rate == 0.0 {
            return Some(Proposal { count: 0, reason: Reason::NoWork });
        }
        let service_time = match self.builtin(Builtin::ServiceTime) {
            Some(service_time) => service_time,
            None => self.infer_service_time(backlog?)?,
        };
        // A worker finishes only whole messages, and no message needs more than one worker.
        let messages_per_worker = (limit / service_time * (1.0 + TOLERANCE)).floor().max(1.0);
        let to_clear = whole_workers(waiting / messages_per_worker);
        let to_keep_up = whole_workers(rate * service_time);
        Some(if waiting > 0.0 && to_clear >= to_keep_up {
            let reason = Reason::ToClear {
                waiting,
                time_per_message: service_time,
                workers: to_clear,
                limit,
            };
            Proposal { count: to_clear, reason }
        } else {
            let reason =
                Reason::ToKeepUp { rate, time_per_message: service_time, workers: to_keep_up };
            Proposal { count: to_keep_up, reason }
        })
    }

    /// While a backlog keeps all workers busy, the service time is their number divided by the
    /// completion rate. By Little's law, that rate is the backlog divided by the critical time.
    fn infer_service_time(&self, backlog: f64) -> Option<Seconds> {
        let critical_time = self.values.iter().find_map(|(metric, value)| {
            matches!(metric, Metric::Own(Builtin::CriticalTime(_))).then_some(*value)
        });
        let completion_rate = match self.builtin(Builtin::CompletionRate) {
            Some(rate) => rate,
            None => backlog / critical_time?,
        };
        let workers = f64::from(self.workers);
        let service_time = workers / completion_rate;
        (backlog >= workers && service_time.is_normal()).then_some(service_time)
    }
}

/// Rounds up to at least one worker.
fn whole_workers(workers: f64) -> u32 {
    (workers * (1.0 - TOLERANCE)).ceil().max(1.0) as u32
}
