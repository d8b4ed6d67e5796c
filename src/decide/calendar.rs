//! Which profile is in force, and which come next.

use std::collections::VecDeque;

use chrono::{DateTime, NaiveDateTime, TimeDelta, Utc};
use croner::Cron;

use crate::{
    config::{Policy, Profile, Recurrence, Schedule, moment},
    model::Seconds,
};

type Wall = DateTime<Utc>;

/// A time in which no schedule starts or ends.
#[derive(Clone, Copy)]
pub(super) struct ScheduleInterval {
    pub from: Wall,
    pub until: Wall,
    /// Its place among the policy's scheduled profiles.
    scheduled: Option<usize>,
}

/// The present stretch and those that are about to begin, so that time zones are seldom needed.
#[derive(Default)]
pub(super) struct Calendar(VecDeque<ScheduleInterval>);

impl Calendar {
    /// The profile in force, and the one with the highest minimum of those that begin within
    /// `lead`. One that was announced stays so, even if the lead gets shorter.
    pub fn at<'a>(
        &mut self,
        policy: &'a Policy,
        now: Wall,
        lead: impl FnOnce() -> Seconds,
    ) -> (&'a Profile, Option<&'a Profile>) {
        if policy.scheduled.is_empty() {
            return (&policy.default_profile, None);
        }
        while self.0.pop_front_if(|stretch| stretch.until <= now).is_some() {}
        if self.0.front().is_none_or(|stretch| now < stretch.from) {
            self.0 = [ScheduleInterval::at(policy, now)].into();
        }
        let horizon = now + TimeDelta::seconds(lead().ceil() as i64);
        while let Some(last) = self.0.back().filter(|last| last.until <= horizon) {
            self.0.push_back(ScheduleInterval::at(policy, last.until));
        }
        let coming = self.0.iter().skip(1).map(|stretch| stretch.profile(policy));
        (self.0[0].profile(policy), coming.max_by_key(|profile| profile.min))
    }
}

impl ScheduleInterval {
    pub fn at(policy: &Policy, now: Wall) -> Self {
        let spells =
            Vec::from_iter(policy.scheduled.iter().map(|(when, _)| Occurrence::at(when, now)));
        let latest_start = spells.iter().filter(|s| s.recurs).filter_map(|s| s.start).max();
        let lasts = |spell: &Occurrence| {
            spell.start.is_some() && spell.end.map_or(spell.start == latest_start, |end| now < end)
        };
        let first = |recurs| spells.iter().position(|spell| spell.recurs == recurs && lasts(spell));
        let changes = spells.iter().flat_map(|spell| [spell.end, spell.next]).flatten();
        Self {
            from: now,
            until: changes.filter(|change| *change > now).min().unwrap_or(Wall::MAX_UTC),
            scheduled: first(false).or_else(|| first(true)),
        }
    }

    pub fn profile<'a>(&self, policy: &'a Policy) -> &'a Profile {
        self.scheduled.map_or(&policy.default_profile, |index| &policy.scheduled[index].1)
    }
}

/// The latest time that a schedule started, when that one ends, and when it starts next.
struct Occurrence {
    recurs: bool,
    start: Option<Wall>,
    end: Option<Wall>,
    next: Option<Wall>,
}

impl Occurrence {
    fn at(schedule: &Schedule, now: Wall) -> Self {
        match *schedule {
            Schedule::Dates { start, end } => Self {
                recurs: false,
                start: (start <= now).then_some(start),
                end: Some(end),
                next: Some(start),
            },
            Schedule::Recurring(ref recurrence) => Self::recurring(recurrence, now),
        }
    }

    /// Searches on the face of the clock and only then asks the zone, so that a start and its end
    /// keep their order in an hour that is skipped or repeated.
    fn recurring(Recurrence { start, end, zone }: &Recurrence, now: Wall) -> Self {
        let after = |cron: &Cron, local: NaiveDateTime| {
            Some(cron.find_next_occurrence(&local.and_utc(), false).ok()?.naive_utc())
        };
        let real = |local| moment(local, *zone);
        let local = now.with_timezone(zone).naive_local();
        let last = start.find_previous_occurrence(&local.and_utc(), true);
        let mut last = last.ok().map(|last| last.naive_utc());
        let mut next = after(start, last.unwrap_or(local));
        // In a repeated hour, times that are still to come on the clock have been already.
        while let Some(passed) = next.filter(|next| real(*next) <= now) {
            (last, next) = (next, after(start, passed));
        }
        let end = end.as_ref().zip(last).and_then(|(end, last)| after(end, last));
        Self { recurs: true, start: last.map(real), end: end.map(real), next: next.map(real) }
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;
    use crate::testing::{policy, wall};

    #[test]
    fn a_profile_is_in_force_by_the_clock_on_its_own_wall() {
        // In 2027 Prague skips 02:00 to 03:00 on 28 March, and repeats it on 31 October.
        for (keys, day, expected) in [
            ("from = '08:00', to = '18:00'", "2027-03-27", "07:00-17:00 06:00-16:00"),
            ("days = 'sat', from = '22:00', to = '06:00'", "2027-03-27", "21:00-04:00"),
            ("days = 'sat', from = '22:00', to = '06:00'", "2027-10-30", "20:00-05:00"),
            ("days = 'sun', from = '02:30', to = '04:00'", "2027-03-27", "01:00-02:00"),
            ("days = 'sun', from = '02:15', to = '02:45'", "2027-03-27", ""),
            ("days = 'sun', from = '02:30', to = '03:00'", "2027-10-30", "00:30-02:00"),
            ("days = 'sun', from = '01:00', to = '02:30'", "2027-10-30", "23:00-00:30"),
            ("days = 'Sat-Sun'", "2027-10-29 12:00", "22:00-12:00"),
            ("days = ['fri-mon'], from = '9:00', to = '24:00'", "2027-01-04", "08:00-23:00"),
            ("cron = '0 6 L * *', until = '30 7 * * *'", "2027-02-27", "05:00-06:30"),
            ("start = 2027-01-04T10:00:00, end = '2027-01-04 12:00Z'", "2027-01-04", "09:00-12:00"),
        ] {
            let policy = policy(&format!(
                "profile = [{{ name = 'on', min = 5, timezone = 'europe/prague', {keys} }}]"
            ))
            .unwrap();
            let mut calendar = Calendar::default();
            let quarters = (0..48 * 4).map(|quarter| wall(day) + TimeDelta::minutes(15 * quarter));
            let on = quarters.filter(|now| {
                let cached = calendar.at(&policy, *now, || 0.0).0;
                assert_eq!(
                    cached,
                    ScheduleInterval::at(&policy, *now).profile(&policy),
                    "{keys} at {now}"
                );
                cached.min == 5
            });
            let spells = on.map(|now| (now, now + TimeDelta::minutes(15)));
            let spells =
                spells.coalesce(|a, b| if a.1 == b.0 { Ok((a.0, b.1)) } else { Err((a, b)) });
            let mut spells =
                spells.map(|(from, to)| format!("{}-{}", from.format("%R"), to.format("%R")));
            assert_eq!(spells.join(" "), expected, "{keys}");
        }
    }
}
