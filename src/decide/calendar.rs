//! Works out from a policy's schedules which profile is active, and which begins next.

use std::collections::VecDeque;

use chrono::{DateTime, NaiveDateTime, TimeDelta, Utc};
use croner::Cron;

use crate::{
    config::{Policy, Profile, Recurrence, Schedule, local_to_utc},
    model::Seconds,
};

/// Caches the schedule intervals, because evaluating a schedule in its time zone is slow.
#[derive(Default)]
pub(super) struct Calendar {
    /// The present interval, followed by those that are about to begin.
    intervals: VecDeque<ScheduleInterval>,
}

pub(super) struct ProfileOutlook<'a> {
    pub active: &'a Profile,
    /// Of the profiles that are about to begin, the one with the highest minimum.
    pub upcoming: Option<&'a Profile>,
}

impl Calendar {
    /// A profile is upcoming if it begins within `lead`. It then stays upcoming until it begins,
    /// even if the lead gets shorter.
    pub fn at<'a>(
        &mut self,
        policy: &'a Policy,
        now: DateTime<Utc>,
        lead: impl FnOnce() -> Seconds,
    ) -> ProfileOutlook<'a> {
        if policy.scheduled.is_empty() {
            return ProfileOutlook { active: &policy.default_profile, upcoming: None };
        }
        let intervals = &mut self.intervals;
        while intervals.pop_front_if(|interval| interval.until <= now).is_some() {}
        // The first interval begins in the future if the wall clock was set back.
        if intervals.front().is_none_or(|interval| now < interval.from) {
            *intervals = [ScheduleInterval::at(policy, now)].into();
        }
        let horizon = now + TimeDelta::seconds(lead().ceil() as i64);
        while let Some(last) = intervals.back()
            && last.until <= horizon
        {
            intervals.push_back(ScheduleInterval::at(policy, last.until));
        }
        let later = intervals.iter().skip(1).map(|interval| interval.profile(policy));
        ProfileOutlook {
            active: intervals[0].profile(policy),
            upcoming: later.max_by_key(|profile| profile.min),
        }
    }
}

/// A period in which no schedule starts or ends, so that one profile is active throughout.
#[derive(Clone, Copy)]
pub(super) struct ScheduleInterval {
    from: DateTime<Utc>,
    pub until: DateTime<Utc>,
    /// The index of the active profile in `Policy::scheduled`, or `None` for the default profile.
    profile_index: Option<usize>,
}

impl ScheduleInterval {
    /// The interval from `now` until the next start or end of a schedule.
    pub fn at(policy: &Policy, now: DateTime<Utc>) -> Self {
        let occurrences: Vec<_> =
            policy.scheduled.iter().map(|(schedule, _)| Occurrence::at(schedule, now)).collect();
        let recurring = occurrences.iter().filter(|occurrence| occurrence.recurs);
        let latest_start = recurring.filter_map(|occurrence| occurrence.start).max();
        let is_active = |occurrence: &Occurrence| match occurrence.end {
            _ if occurrence.start.is_none() => false,
            Some(end) => now < end,
            // A schedule without an end lasts until another recurring schedule starts.
            None => occurrence.start == latest_start,
        };
        // Fixed dates take precedence over recurring schedules. Otherwise the first listed wins.
        let first_dated = occurrences.iter().position(|each| !each.recurs && is_active(each));
        let first_recurring = occurrences.iter().position(|each| each.recurs && is_active(each));

        let changes = occurrences.iter().flat_map(|each| [each.end, each.next_start]).flatten();
        let next_change = changes.filter(|change| *change > now).min();
        Self {
            from: now,
            until: next_change.unwrap_or(DateTime::<Utc>::MAX_UTC),
            profile_index: first_dated.or(first_recurring),
        }
    }

    pub fn profile<'a>(&self, policy: &'a Policy) -> &'a Profile {
        let Some(index) = self.profile_index else { return &policy.default_profile };
        let (_, profile) = &policy.scheduled[index];
        profile
    }
}

/// The latest occurrence of a schedule, which may have ended already.
struct Occurrence {
    recurs: bool,
    /// `None` if the schedule has never started.
    start: Option<DateTime<Utc>>,
    end: Option<DateTime<Utc>>,
    next_start: Option<DateTime<Utc>>,
}

impl Occurrence {
    fn at(schedule: &Schedule, now: DateTime<Utc>) -> Self {
        match *schedule {
            Schedule::Dates { start, end } => Self {
                recurs: false,
                start: (start <= now).then_some(start),
                end: Some(end),
                next_start: Some(start),
            },
            Schedule::Recurring(ref recurrence) => Self::recurring(recurrence, now),
        }
    }

    /// Searches in local time and converts to UTC afterwards, so that a start and its end keep
    /// their order in an hour that daylight saving skips or repeats.
    fn recurring(recurrence: &Recurrence, now: DateTime<Utc>) -> Self {
        let to_utc = |local| local_to_utc(local, recurrence.zone);
        let local_now = now.with_timezone(&recurrence.zone).naive_local();
        let mut start = last_match(&recurrence.start, local_now);
        let mut next_start = next_match(&recurrence.start, start.unwrap_or(local_now));
        // In a repeated hour, a later local time may have occurred already.
        while let Some(next) = next_start
            && to_utc(next) <= now
        {
            start = Some(next);
            next_start = next_match(&recurrence.start, next);
        }
        let end = match (&recurrence.end, start) {
            (Some(end), Some(start)) => next_match(end, start),
            _ => None,
        };
        Self {
            recurs: true,
            start: start.map(to_utc),
            end: end.map(to_utc),
            next_start: next_start.map(to_utc),
        }
    }
}

/// The last local time up to and including `local` that matches `cron`.
fn last_match(cron: &Cron, local: NaiveDateTime) -> Option<NaiveDateTime> {
    Some(cron.find_previous_occurrence(&local.and_utc(), true).ok()?.naive_utc())
}

/// The first local time after `local` that matches `cron`.
fn next_match(cron: &Cron, local: NaiveDateTime) -> Option<NaiveDateTime> {
    Some(cron.find_next_occurrence(&local.and_utc(), false).ok()?.naive_utc())
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;
    use crate::testing::{policy, wall};

    #[test]
    fn a_profile_follows_the_local_time_of_its_time_zone() {
        // In 2027 Prague skips 02:00 to 03:00 on 28 March, and repeats it on 31 October.
        for (keys, day, expected) in [
            ("from = '08:00', to = '18:00'", "2027-03-27", "07:00-17:00 06:00-16:00"),
            ("from = 07:59:30, to = 09:00:00", "2027-01-04", "07:00-08:00 07:00-08:00"),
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
                let cached = calendar.at(&policy, *now, || 0.0).active;
                assert_eq!(
                    cached,
                    ScheduleInterval::at(&policy, *now).profile(&policy),
                    "{keys} at {now}"
                );
                cached.min == 5
            });
            let periods = on.map(|now| (now, now + TimeDelta::minutes(15)));
            let periods =
                periods.coalesce(|a, b| if a.1 == b.0 { Ok((a.0, b.1)) } else { Err((a, b)) });
            let mut periods =
                periods.map(|(from, to)| format!("{}-{}", from.format("%R"), to.format("%R")));
            assert_eq!(periods.join(" "), expected, "{keys}");
        }
    }
}
