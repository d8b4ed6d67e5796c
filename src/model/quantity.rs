//! The values of metrics, as users write them and read them.

use std::fmt;

use bytesize::ByteSize;

use super::{Rounded, Span, parse_duration};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unit {
    Number,
    Seconds,
    Percent,
    PerSecond,
    BytesPerSecond,
}

impl Unit {
    /// Reads a value such as `500ms`, `70%`, `300/min` or `10MB/s`, or says how to write one.
    pub fn parse(self, text: &str) -> Result<f64, &'static str> {
        let text = text.trim();
        let value = match self {
            Self::Number => parse_number(text),
            Self::Seconds => parse_seconds(text),
            Self::Percent => parse_percent(text),
            Self::PerSecond => parse_rate(text, parse_number),
            Self::BytesPerSecond => parse_rate(text, parse_bytes),
        };
        value.filter(|value| *value >= 0.0 || self == Self::Number).ok_or(self.expected_form())
    }

    fn expected_form(self) -> &'static str {
        match self {
            Self::Number => "a plain number, such as 100 or 0.5",
            Self::Seconds => "a length of time, such as 500ms, 2s or 5m",
            Self::Percent => "a percentage, such as 70% or 0.5%",
            Self::PerSecond => "a rate, such as 5/s, 300/min or 1000/h",
            Self::BytesPerSecond => "a rate in bytes, such as 10MB/s",
        }
    }
}

fn parse_number(text: &str) -> Option<f64> {
    text.trim().parse().ok().filter(|value: &f64| value.is_finite())
}

/// Only zero needs no unit.
fn parse_seconds(text: &str) -> Option<f64> {
    let zero = parse_number(text).filter(|value| *value == 0.0);
    zero.or_else(|| Some(parse_duration(text).ok()?.as_secs_f64()))
}

fn parse_percent(text: &str) -> Option<f64> {
    match text.strip_suffix('%') {
        Some(number) => parse_number(number),
        // A bare 0.7 is rejected, because it may be meant as 70%.
        None => parse_number(text).filter(|value| *value == 0.0 || *value >= 1.0),
    }
}

fn parse_rate(text: &str, parse_amount: impl Fn(&str) -> Option<f64>) -> Option<f64> {
    let (count, period) = text.split_once('/').unwrap_or((text, "s"));
    let period = parse_duration(period).or_else(|_| parse_duration(&format!("1{period}"))).ok()?;
    Some(parse_amount(count.trim())? / period.as_secs_f64()).filter(|rate| rate.is_finite())
}

/// Rejects units of bits, such as `Mb`, which `ByteSize` would read as bytes.
fn parse_bytes(text: &str) -> Option<f64> {
    let bits = ["Kb", "Mb", "Gb"].iter().any(|unit| text.ends_with(unit));
    let text = text.replace(char::is_whitespace, " ");
    text.parse::<ByteSize>().ok().filter(|_| !bits).map(|size| size.as_u64() as f64)
}

/// Shows a value with its unit.
pub struct Amount(pub f64, pub Unit);

impl fmt::Display for Amount {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self(value, unit) = *self;
        match unit {
            Unit::Number if value.abs() < 0.1 => write!(f, "{}", (value * 1e6).round() / 1e6),
            Unit::Number => Rounded(value).fmt(f),
            Unit::Seconds => Span(value).fmt(f),
            Unit::Percent => write!(f, "{}%", Rounded(value)),
            Unit::PerSecond if value > 0.0 && value < 1.0 => {
                write!(f, "{}/h", Rounded(value * 3600.0))
            }
            Unit::PerSecond => write!(f, "{}/s", Rounded(value)),
            Unit::BytesPerSecond => write!(f, "{}/s", ByteSize(value as u64).display().si()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Unit::*;

    #[test]
    fn a_value_is_read_only_in_a_unit_that_fits() {
        for (unit, text, value) in [
            (Number, "-1.5e2", Some(-150.0)),
            (Number, "5s", None),
            (Number, "1,000", None),
            (Number, "NaN", None),
            (Seconds, "500 ms", Some(0.5)),
            (Seconds, "0", Some(0.0)),
            (Seconds, "2", None),
            (Percent, "70", Some(70.0)),
            (Percent, "0.7 %", Some(0.7)),
            (Percent, "0.7", None),
            (Percent, "-5%", None),
            (PerSecond, "5", Some(5.0)),
            (PerSecond, "300 / min", Some(5.0)),
            (PerSecond, "30/10s", Some(3.0)),
            (PerSecond, "5/0s", None),
            (BytesPerSecond, "1.5 MB/s", Some(1.5e6)),
            (BytesPerSecond, "2KiB", Some(2048.0)),
            (BytesPerSecond, "10Mb/s", None),
        ] {
            assert_eq!(unit.parse(text).ok(), value, "{text}");
        }
    }
}
