//! Numbers as they appear in sentences.

use std::fmt;

use itertools::Itertools;
use sha2::{Digest, Sha256};

use super::Seconds;

/// Shows a length of time to a person: `80 ms`, `4.2 s`, `12 min`.
pub struct Span(pub Seconds);

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.0 {
            s if s > 0.0 && s < 1.0 => write!(f, "{} ms", Rounded(s * 1000.0)),
            s if s < 120.0 => write!(f, "{} s", Rounded(s)),
            s if s < 7200.0 => write!(f, "{} min", Rounded(s / 60.0)),
            s => write!(f, "{} h", Rounded(s / 3600.0)),
        }
    }
}

/// Shows a measured number with no more digits than a person needs: `0.05`, `4.2`, `310`.
pub struct Rounded(pub f64);

impl fmt::Display for Rounded {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let scale = match self.0.abs() {
            size if size < 1.0 => 100.0,
            size if size < 100.0 => 10.0,
            _ => 1.0,
        };
        write!(f, "{}", (self.0 * scale).round() / scale)
    }
}

/// Shows a count with its noun: `1 worker`, `3 workers`.
pub struct Count(pub u32, pub &'static str);

impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}{}", self.0, self.1, if self.0 == 1 { "" } else { "s" })
    }
}

/// A name's SHA-256 in hex, for where the name itself would not fit.
pub fn sha256_hex(name: &str) -> String {
    format!("{:02x}", Sha256::digest(name).iter().format(""))
}
