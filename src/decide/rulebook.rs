//! The rules over time: their windows, and what makes them wait.

use super::{
    Situation,
    pace::Pace,
    series::{Level, Series},
    sla,
    vote::{Say, Standing, Vote, resting},
    window::Window,
};
use crate::{
    config::{Agreement, Policy, Profile, Rule, Signal, Steps, Track},
    model::{Delay, Finding, Metric, Metrics, Reason, Sample, Statistic, Time},
};

#[derive(Default)]
pub(super) struct Rulebook {
    /// One for each of the policy's rules.
    memories: Vec<Memory>,
    pub pace: Pace,
}

#[derive(Default)]
struct Memory {
    series: Series,
    /// What a tracking rule asked for in each of the last seconds, and since when it has.
    asked: Window,
    asking: Option<(u64, u64)>,
    sla: Option<Box<sla::Controller>>,
}

impl Rulebook {
    /// Keeps what is known of the rules that both lists have.
    pub fn revise(&mut self, before: &[Rule], rules: &[Rule]) {
        let mut known = Vec::from_iter(before.iter().zip(self.memories.drain(..)));
        let kept = rules.iter().map(|rule| {
            let index = known.iter().position(|(old, _)| *old == rule);
            index.map(|index| known.swap_remove(index).1).unwrap_or_default()
        });
        self.memories = kept.collect();
    }

    /// Adds the votes of a profile's rules. All other rules are fed too, so that their windows are
    /// full when their time comes.
    pub fn vote<'a>(
        &mut self,
        policy: &'a Policy,
        profile: &Profile,
        situation: &Situation,
        current: u32,
        votes: &mut Vec<Vote<'a>>,
    ) -> Standing {
        let (now, metrics) = (situation.now.time, situation.metrics);
        // An SLA that must agree looks after this itself.
        if profile.sla.is_none() || profile.scale_in_when == Agreement::Any {
            votes.extend(metrics.filter(|_| current > profile.min).and_then(caution));
        }
        if policy.rules.is_empty() {
            return Standing { current, warm: current, occupied: false, dispensable: false };
        }
        let working = metrics.map_or(situation.fleet.running, |metrics| metrics.working);
        let warm = self.pace.read(now, working, current, policy.warmup.as_secs_f64());
        let occupied = metrics.is_none_or(|m| {
            m.backlog() > 0 || m.in_flight.is_none() && m.quiet_for < m.quiet_time()
        });
        let wakes = policy.wakes(profile);
        let standing = Standing { current, warm, occupied, dispensable: wakes && !occupied };

        for (index, (rule, memory)) in policy.rules.iter().zip(&mut self.memories).enumerate() {
            let active = profile.rules.contains(&index);
            let mut read = |signal: &Signal, scale| {
                // A start is no load, and the want of a warm worker is no fault of the metric.
                let early = signal.metric.is_own_usage() && warm == 0 && (wakes || current > 0);
                let sample = if early { Sample::Missing } else { situation.sample(&signal.metric) };
                if early {
                    memory.series.excuse();
                }
                match memory.series.read(now, signal, sample, scale) {
                    _ if early && wakes && working == 0 => Err(Finding::NoWorker),
                    Level::Known(level) => Ok(level),
                    Level::Measuring => Err(Finding::Measuring),
                    Level::Missing => Err(Finding::Missing),
                }
            };
            let vote = match rule {
                // Each grain is kept as a load, which stays true when the count changes.
                Rule::Track(rule) => match read(&rule.signal, load_factor(rule, warm)) {
                    Ok(load) => memory.track(now, rule, load, standing),
                    Err(lack) => Vote::without_value(&rule.signal, lack),
                },
                Rule::Steps(rule) => match read(&rule.signal, 1.0) {
                    Ok(level) => memory.steps(now, rule, level, standing, &self.pace),
                    Err(lack) => Vote::without_value(&rule.signal, lack),
                },
                Rule::TrackSla { sla, scale_in } => {
                    let Some(metrics) = metrics.filter(|_| active) else { continue };
                    let controller = memory.sla.get_or_insert_default();
                    let proposal =
                        controller.propose(now, *sla, profile.headroom, metrics, current);
                    votes.push(Vote::of_sla(proposal, *scale_in, current));
                    continue;
                }
            };
            if active {
                votes.push(if self.pace.is_warming() {
                    while_warming(vote, current)
                } else {
                    vote
                });
            }
        }
        standing
    }
}

/// Holds the pool while the broker may be hiding work in progress.
fn caution<'a>(metrics: &Metrics) -> Option<Vote<'a>> {
    let withheld = metrics.unacked_withheld && metrics.quiet_for < metrics.quiet_time();
    (withheld || !metrics.is_settled()).then(|| Vote::without_count(Say::Veto, Reason::Unseen))
}

/// What turns a tracked value into the load of the whole pool.
pub(super) fn load_factor(rule: &Track, warm: u32) -> f64 {
    if rule.signal.per_worker { 1.0 } else { warm.max(1).into() }
}

fn while_warming(mut vote: Vote, current: u32) -> Vote {
    match vote.say {
        Say::Count(count) if count < current => vote.hold(Say::Veto, Delay::Warming),
        Say::Count(count) if count > current => {}
        Say::Missing => {}
        _ => vote.say = Say::Veto,
    }
    vote
}

impl Memory {
    fn track<'a>(&mut self, now: Time, rule: &Track, load: f64, standing: Standing) -> Vote<'a> {
        let mut vote = Vote::of_track(rule, load, standing);
        let Say::Count(wanted) = vote.say else { return vote };
        let (second, after) = ((now - Time::START) as u64, rule.scale_in_after.as_secs());
        // What was needed while nothing was measured is unknown, so the wait begins anew.
        let unbroken = self.asking.filter(|(_, last)| second - last <= after / 2 + 1);
        let since = unbroken.map_or(second, |(since, _)| since);
        if self.asking.replace((since, second)) != Some((since, second)) {
            self.asked.push(second, wanted.into());
            self.asked.forget_before(second.saturating_sub(after));
        }
        let most = self.asked.summary().filter(|_| second - since >= after);
        let kept =
            most.map_or(u32::MAX, |all| all.get(Statistic::Max) as u32).min(standing.current);
        if kept > wanted {
            vote.hold(Say::Count(kept), Delay::SlowIn { after: after as f64 });
        }
        vote
    }

    fn steps<'a>(
        &self,
        now: Time,
        rule: &'a Steps,
        level: f64,
        standing: Standing,
        pace: &Pace,
    ) -> Vote<'a> {
        let mut vote = Vote::of_steps(rule, level, standing);
        let current = standing.current;
        let left = pace.cooling(now, rule.cooldown.as_secs_f64());
        let delay = match vote.say {
            Say::Count(count) if count == current => return vote,
            Say::Count(_) if left > 0.0 => Delay::Cooldown { left },
            Say::Count(_) if self.series.closed_at() <= pace.changed_at => Delay::NextGrain,
            Say::Count(count) if count < current && !self.series.is_whole(&rule.signal) => {
                Delay::WholeWindow
            }
            _ => return vote,
        };
        // A rule that waits to add workers does not agree to fewer either.
        let adds = matches!(vote.say, Say::Count(count) if count > current);
        vote.hold(if adds { Say::Count(current) } else { resting(rule, current) }, delay);
        vote
    }
}

impl<'a> Situation<'a> {
    fn sample(&self, metric: &Metric) -> Sample<'a> {
        match (self.outside.iter().find(|(known, _)| known == metric), metric) {
            (Some((_, sample)), _) => *sample,
            (None, Metric::Own(builtin)) => builtin.sample(self.metrics, &[]),
            (None, _) => Sample::Missing,
        }
    }
}
