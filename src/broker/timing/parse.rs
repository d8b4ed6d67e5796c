//! Parsing that the timing sources have in common.

use chrono::{DateTime, TimeZone};
use serde::Deserialize;

pub const MAX_BODY_BYTES: usize = crate::limits::REPORT as usize;
pub const MILLIS_PER_SECOND: f64 = 1e3;
const MICROS_PER_SECOND: f64 = 1e6;

/// Parses a JSON object, or an array of objects. The error is the cause to show in a warning.
pub fn parse_one_or_many<'a, T: Deserialize<'a>>(body: &'a [u8]) -> Result<Vec<T>, &'static str> {
    if body.len() > MAX_BODY_BYTES {
        return Err("was larger than 1 MiB");
    }
    let items = if body.trim_ascii_start().starts_with(b"[") {
        serde_json::from_slice(body)
    } else {
        serde_json::from_slice(body).map(|item| vec![item])
    };
    items.map_err(|_| "was not JSON of the expected form")
}

pub fn parse_rfc3339(text: &str) -> Option<f64> {
    DateTime::parse_from_rfc3339(text).ok().map(unix_seconds)
}

pub fn unix_seconds(time: DateTime<impl TimeZone>) -> f64 {
    time.timestamp_micros() as f64 / MICROS_PER_SECOND
}
