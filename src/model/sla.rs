//! An SLA, such as `p95 < 5s`.

use std::{fmt, str::FromStr, time::Duration};

use super::{Seconds, parse_duration};

/// The percentile of an SLA that is written as just a limit, and the one shown without an SLA.
pub const DEFAULT_PERCENTILE: f64 = 95.0;

/// A target for critical time: this percentile of messages is finished within this limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sla {
    percentile: f64,
    limit: Duration,
}

impl Sla {
    pub fn new(percentile: f64, limit: Duration) -> Result<Self, String> {
        if !(percentile > 0.0 && percentile < 100.0) {
            return Err(format!(
                "the percentile must be above 0 and below 100, as in p95 or p99.9, not p{percentile}"
            ));
        }
        if limit.is_zero() {
            return Err("the limit must be above zero".into());
        }
        Ok(Self { percentile, limit })
    }

    pub fn percentile(&self) -> f64 {
        self.percentile
    }

    pub fn limit(&self) -> Seconds {
        self.limit.as_secs_f64()
    }

    /// The share of messages that may be late.
    pub fn budget(&self) -> f64 {
        (100.0 - self.percentile) / 100.0
    }
}

impl FromStr for Sla {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let malformed = || format!("`{text}` is not an SLA: write it like \"p95 < 5s\"");
        let lower = text.trim().to_lowercase();
        let (percentile, limit) = match lower.split_once(['<', '≤']) {
            Some((left, right)) => {
                let number = left.strip_prefix('p').and_then(|p| p.trim().parse().ok());
                (number.ok_or_else(malformed)?, right.trim_start_matches('='))
            }
            None if lower.starts_with(|c: char| c.is_ascii_digit()) => {
                (DEFAULT_PERCENTILE, lower.as_str())
            }
            None => return Err(malformed()),
        };
        Self::new(percentile, parse_duration(limit)?)
    }
}

impl fmt::Display for Sla {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "p{} < {}s", self.percentile, self.limit())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_as_people_write_it() {
        for (text, percentile, limit) in [
            ("5s", 95.0, 5.0),
            ("500 ms", 95.0, 0.5),
            ("P99 <= 2m", 99.0, 120.0),
            ("p99.9<1.5s", 99.9, 1.5),
            (" p50 ≤ 1M 30S ", 50.0, 90.0),
        ] {
            let sla: Sla = text.parse().unwrap();
            assert_eq!((sla.percentile(), sla.limit()), (percentile, limit), "{text}");
            assert_eq!(sla.to_string().parse(), Ok(sla));
        }
    }

    #[test]
    fn a_mistake_is_named_with_its_remedy() {
        for (text, remedy) in [
            ("p95<5", "write 5s or 5ms"),
            ("p95 > 5s", "p95 < 5s"),
            ("p100 < 5s", "below 100"),
            ("pNaN < 5s", "below 100"),
            ("p95 < 0s", "above zero"),
            ("p95 < 1,5s", "1.5s"),
            ("", "p95 < 5s"),
        ] {
            let error = text.parse::<Sla>().unwrap_err();
            assert!(error.contains(remedy), "{text}: {error}");
        }
    }
}
