//! Times and durations.

use std::{ops, time::Duration};

use chrono::{DateTime, Utc};

/// A length of time that is measured or calculated. Settings use `Duration`.
pub type Seconds = f64;

/// A timestamp that makes a message older than this is wrong.
pub const MAX_MESSAGE_AGE: Seconds = 90.0 * 86_400.0;

/// A moment on a monotonic clock, real or simulated.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub struct Time(Seconds);

impl Time {
    pub const START: Time = Time(0.0);
}

impl ops::Add<Seconds> for Time {
    type Output = Time;
    fn add(self, span: Seconds) -> Time {
        Time(self.0 + span)
    }
}

impl ops::Sub for Time {
    type Output = Seconds;
    fn sub(self, earlier: Time) -> Seconds {
        self.0 - earlier.0
    }
}

/// The current time on the monotonic clock and on the wall clock. Only schedules and message
/// timestamps use `wall`.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    pub time: Time,
    pub wall: DateTime<Utc>,
}

/// Converts a Unix timestamp in seconds, milliseconds or a finer unit. Its size shows the unit.
pub fn in_seconds(mut stamp: f64) -> Seconds {
    /// In seconds, this is after the year 5000. In milliseconds, it is in 1973.
    const MAX_SECONDS: f64 = 1e11;
    while stamp > MAX_SECONDS && stamp.is_finite() {
        stamp /= 1000.0;
    }
    stamp
}

/// Reads `5s`, `500 ms`, `1.5s` or `1h 30m`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    // To humantime `M` is months, which nobody means here.
    let plain = text.to_lowercase().replace(char::is_whitespace, " ");
    humantime::parse_duration(&plain).map_err(|_| match text.parse::<f64>() {
        Ok(number) if number > 0.0 => format!("`{text}` has no unit: write {text}s or {text}ms"),
        _ => format!("`{text}` is not a length of time: write it like 500ms, 1.5s, 2m or 1h"),
    })
}
