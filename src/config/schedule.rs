//! The schedules of profiles, and the parsing of their times, dates and time zones.

use chrono::{DateTime, NaiveDate, NaiveDateTime, NaiveTime, Timelike, Utc, Weekday};
use chrono_tz::{GapInfo, TZ_VARIANTS, Tz};
use croner::{
    Cron,
    parser::{CronParser, Seconds, Year},
};
use itertools::Itertools;

use super::{
    problem::{Problem, closest_match},
    values::{Parse, Strings},
};

#[derive(Clone, Debug, PartialEq)]
pub enum Schedule {
    /// From `start`, inclusive, to `end`, exclusive.
    Dates {
        start: DateTime<Utc>,
        end: DateTime<Utc>,
    },
    Recurring(Box<Recurrence>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Recurrence {
    pub start: Cron,
    /// Without an end, the profile lasts until another recurrence starts.
    pub end: Option<Cron>,
    pub zone: Tz,
}

/// Converts a local time to UTC. A time that occurs twice means its first occurrence, and a time
/// that daylight saving skips means the end of the gap.
pub fn local_to_utc(local: NaiveDateTime, zone: Tz) -> DateTime<Utc> {
    let first_occurrence = local.and_local_timezone(zone).earliest();
    let end_of_gap = || GapInfo::new(&local, &zone)?.end;
    first_occurrence.or_else(end_of_gap).map_or(local.and_utc(), |time| time.to_utc())
}

/// The keys of a profile that define its schedule.
pub(super) struct ScheduleKeys {
    pub days: Option<Strings>,
    pub from: Option<NaiveTime>,
    pub to: Option<NaiveTime>,
    pub cron: Option<Cron>,
    pub until: Option<Cron>,
    pub start: Option<Date>,
    pub end: Option<Date>,
    pub zone: Tz,
}

impl ScheduleKeys {
    pub fn check(self) -> Result<Schedule, Problem> {
        let Self { days, from, to, cron, until, start, end, zone } = self;
        let weekly = days.is_some() || from.is_some() || to.is_some();
        let recurring = |start, end| Schedule::Recurring(Box::new(Recurrence { start, end, zone }));
        match (weekly, (cron, until), (start, end)) {
            (true, (None, None), (None, None)) => {
                let days = days.map_or(Ok("*".into()), weekdays);
                let days = days.map_err(|message| Problem::at("days", message))?;
                // Without `from` and `to`, the profile lasts from midnight to midnight.
                let to = to.or(from.is_none().then_some(NaiveTime::MIN));
                let from = from.unwrap_or(NaiveTime::MIN);
                Ok(recurring(cron_at(from, &days), to.map(|to| cron_at(to, "*"))))
            }
            (false, (Some(cron), until), (None, None)) => Ok(recurring(cron, until)),
            (false, (None, None), (Some(start), Some(end))) => {
                let start = start.to_utc(zone);
                let end = end.to_utc(zone);
                if start >= end {
                    let remedy = "the end is not after the start: move it later \
                                  (a date alone means 00:00 on that day)";
                    return Err(Problem::at("end", remedy));
                }
                Ok(Schedule::Dates { start, end })
            }
            _ => Err(Problem::new(
                "a profile needs one kind of schedule: `days`, `from` and `to`; \
                 or `cron`, with or without `until`; or both `start` and `end`",
            )),
        }
    }
}

fn cron_at(time: NaiveTime, days: &str) -> Cron {
    let pattern = format!("{} {} {} * * {days}", time.second(), time.minute(), time.hour());
    pattern.parse().expect("a time and weekdays make a cron expression")
}

/// Turns `mon-wed, sat` into cron's `1,2,3,6`.
fn weekdays(days: Strings) -> Result<String, String> {
    let text = Strings::list(Some(days)).join(",");
    let mut numbers = Vec::new();
    for part in text.split(',') {
        let (first, last) = part.split_once(['-', '–']).unwrap_or((part, part));
        let [Ok(first), Ok(last)] = [first, last].map(|day| day.trim().parse::<Weekday>()) else {
            return Err(format!("`{part}` is not a day: write days like mon-fri or sat,sun"));
        };
        let from = first.num_days_from_sunday();
        numbers.extend((0..=last.days_since(first)).map(|later| (from + later) % 7));
    }
    Ok(numbers.iter().join(","))
}

impl Parse for NaiveTime {
    fn parse(text: &str) -> Result<Self, String> {
        let time = if text.trim() == "24:00" { Ok(Self::MIN) } else { text.trim().parse() };
        (time.ok().filter(|time| time.nanosecond() == 0))
            .ok_or_else(|| format!("`{text}` is not a time of day: write it like 08:00 or 18:30"))
    }
}

impl Parse for Cron {
    fn parse(text: &str) -> Result<Self, String> {
        // A sixth field is seconds to some and a year to others.
        let parser = CronParser::builder().seconds(Seconds::Disallowed).year(Year::Disallowed);
        let cron = parser.build().parse(text).map_err(|error| {
            format!(
                "`{text}` is not a cron expression ({error}): write minute, hour, day, month \
                 and weekday, like \"0 8 * * mon-fri\""
            )
        })?;
        let first_occurrence = cron.find_next_occurrence(&DateTime::UNIX_EPOCH, true);
        first_occurrence
            .map(|_| cron)
            .map_err(|_| format!("`{text}` never comes: check its day and month"))
    }
}

impl Parse for Tz {
    fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let names = || TZ_VARIANTS.iter().map(|zone| zone.name());
        let exact = TZ_VARIANTS.iter().find(|zone| zone.name().eq_ignore_ascii_case(text));
        exact.copied().ok_or_else(|| {
            let city = format!("/{}", text.replace(' ', "_").to_lowercase());
            let of_city = names().find(|name| name.to_lowercase().ends_with(&city));
            match of_city.or_else(|| closest_match(text, names()).filter(|_| text.contains('/'))) {
                Some(suggestion) => {
                    format!("unknown time zone `{text}`: did you mean `{suggestion}`?")
                }
                None => format!("unknown time zone `{text}`: use an IANA name, like Europe/Prague"),
            }
        })
    }
}

/// A date and time, which may say its own offset from UTC.
#[derive(Clone, Copy, Debug)]
pub enum Date {
    Local(NaiveDateTime),
    Exact(DateTime<Utc>),
}

impl Date {
    pub fn to_utc(self, zone: Tz) -> DateTime<Utc> {
        match self {
            Self::Local(local) => local_to_utc(local, zone),
            Self::Exact(moment) => moment,
        }
    }
}

impl std::str::FromStr for Date {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let normalized =
            text.trim().to_uppercase().replace(char::is_whitespace, " ").replacen('T', " ", 1);
        let exact = |format| DateTime::parse_from_str(&normalized, format).ok();
        let local = |format| NaiveDateTime::parse_from_str(&normalized, format).ok();
        let day = || Some(normalized.parse::<NaiveDate>().ok()?.into());
        let with_offset = ["%F %T%.f%#z", "%F %R%#z"].into_iter().find_map(exact);
        let date = match with_offset {
            Some(time) => Some(Self::Exact(time.to_utc())),
            None => ["%F %T%.f", "%F %R"].into_iter().find_map(local).or_else(day).map(Self::Local),
        };
        // Without this check, the day in 26-11-27 would be taken for a year.
        let starts_with_full_year = normalized.find('-') == Some("YYYY".len());
        date.filter(|_| starts_with_full_year)
            .ok_or_else(|| format!("`{text}` is not a date: write it like 2027-11-26 08:00"))
    }
}

impl Parse for Date {
    fn parse(text: &str) -> Result<Self, String> {
        text.parse()
    }
}
