//! When a profile is in force, as it is written.

use chrono::{DateTime, NaiveDate, NaiveDateTime, NaiveTime, Timelike, Utc, Weekday};
use chrono_tz::{GapInfo, TZ_VARIANTS, Tz};
use croner::{
    Cron,
    parser::{CronParser, Seconds, Year},
};
use itertools::Itertools;

use super::{
    problem::{Problem, nearest},
    values::{Parse, Strings},
};

#[derive(Clone, Debug, PartialEq)]
pub enum Schedule {
    /// From `start` up to, and without, `end`.
    Dates {
        start: DateTime<Utc>,
        end: DateTime<Utc>,
    },
    Recurring(Box<Recurrence>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Recurrence {
    pub start: Cron,
    /// Without one, it lasts until another recurrence starts.
    pub end: Option<Cron>,
    pub zone: Tz,
}

/// The moment at which the clocks of a zone first show a time, or jump over it.
pub fn moment(local: NaiveDateTime, zone: Tz) -> DateTime<Utc> {
    let shown = local.and_local_timezone(zone).earliest();
    shown.or_else(|| GapInfo::new(&local, &zone)?.end).map_or(local.and_utc(), |at| at.to_utc())
}

/// The keys of a profile that say when.
pub(super) struct When {
    pub days: Option<Strings>,
    pub from: Option<NaiveTime>,
    pub to: Option<NaiveTime>,
    pub cron: Option<Cron>,
    pub until: Option<Cron>,
    pub start: Option<Date>,
    pub end: Option<Date>,
    pub zone: Tz,
}

impl When {
    pub fn check(self) -> Result<Schedule, Problem> {
        let Self { days, from, to, cron, until, start, end, zone } = self;
        let weekly = days.is_some() || from.is_some() || to.is_some();
        let recurring = |start, end| Schedule::Recurring(Box::new(Recurrence { start, end, zone }));
        match (weekly, (cron, until), (start, end)) {
            (true, (None, None), (None, None)) => {
                let days = days.map_or(Ok("*".into()), weekdays);
                let days = days.map_err(|message| Problem::at("days", message))?;
                // Days alone are whole days.
                let to = to.or(from.is_none().then_some(NaiveTime::MIN));
                let from = from.unwrap_or(NaiveTime::MIN);
                Ok(recurring(at(from, &days), to.map(|to| at(to, "*"))))
            }
            (false, (Some(cron), until), (None, None)) => Ok(recurring(cron, until)),
            (false, (None, None), (Some(start), Some(end))) => {
                let (start, end) = (start.moment(zone), end.moment(zone));
                let remedy = "the end is not after the start: move it later \
                              (a date alone means 00:00 on that day)";
                (start < end)
                    .then_some(Schedule::Dates { start, end })
                    .ok_or_else(|| Problem::at("end", remedy))
            }
            _ => Err(Problem::new(
                "a profile needs one kind of schedule: `days`, `from` and `to`; \
                 or `cron`, with or without `until`; or both `start` and `end`",
            )),
        }
    }
}

fn at(time: NaiveTime, days: &str) -> Cron {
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
        let ever = cron.find_next_occurrence(&DateTime::UNIX_EPOCH, true);
        ever.map(|_| cron).map_err(|_| format!("`{text}` never comes: check its day and month"))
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
            match of_city.or_else(|| nearest(text, names()).filter(|_| text.contains('/'))) {
                Some(near) => format!("unknown time zone `{text}`: did you mean `{near}`?"),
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
    pub fn moment(self, zone: Tz) -> DateTime<Utc> {
        match self {
            Self::Local(local) => moment(local, zone),
            Self::Exact(moment) => moment,
        }
    }
}

impl std::str::FromStr for Date {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let plain =
            text.trim().to_uppercase().replace(char::is_whitespace, " ").replacen('T', " ", 1);
        let exact = |form| DateTime::parse_from_str(&plain, form).ok();
        let local = |form| NaiveDateTime::parse_from_str(&plain, form).ok();
        let day = || Some(plain.parse::<NaiveDate>().ok()?.into());
        (["%F %T%.f%#z", "%F %R%#z"].into_iter().find_map(exact))
            .map(|moment| Self::Exact(moment.to_utc()))
            .or_else(|| {
                ["%F %T%.f", "%F %R"].into_iter().find_map(local).or_else(day).map(Self::Local)
            })
            // A short year is the day of a date that is written the other way round.
            .filter(|_| plain.find('-') == Some(4))
            .ok_or_else(|| format!("`{text}` is not a date: write it like 2027-11-26 08:00"))
    }
}

impl Parse for Date {
    fn parse(text: &str) -> Result<Self, String> {
        text.parse()
    }
}
