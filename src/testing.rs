//! Helpers that the unit tests of several modules share.

use std::path::Path;

use chrono::{DateTime, Utc};

use crate::config::{Date, File, Flags, Invalid, Policy, Settings};

/// The settings of a file with a broker and then this text.
pub fn settings(text: &str) -> Result<Settings, Invalid> {
    let file = File::new(Path::new("queuepace.toml"), format!("broker.url = 'amqp://mq'\n{text}"));
    Flags::default().load_with(Some(&file), |_| None)
}

/// The policy of a pool with these keys, and a high maximum unless they set one.
pub fn policy(keys: &str) -> Result<Policy, Invalid> {
    let has_max = keys.lines().any(|line| line.trim().starts_with("max ="));
    let max = if has_max { "" } else { "max = 999" };
    let mut settings = settings(&format!("[pools.p]\ndocker.image = 'w'\n{max}\n{keys}"))?;
    Ok(settings.pools.remove(0).policy)
}

/// A date and time, in UTC unless it has an offset.
pub fn wall(text: &str) -> DateTime<Utc> {
    text.parse::<Date>().unwrap().to_utc(chrono_tz::UTC)
}
