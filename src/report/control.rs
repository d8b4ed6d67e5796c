//! How an operator takes over a pool.

use std::{fmt, time::Duration};

use chrono::{DateTime, SubsecRound, Utc};
use serde::{Deserialize, Serialize};

use crate::model::{Count, parse_duration};

const LONGEST: Duration = Duration::from_hours(30 * 24);
const MOST_WORKERS: u32 = 100_000;

/// A pause, or an override of the count.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hold {
    /// `None` for a pause.
    pub workers: Option<u32>,
    /// Only a pause may be without an end.
    pub until: Option<DateTime<Utc>>,
    /// The count may pass `max` and `limits.max_workers`.
    pub above_max: bool,
}

/// The body of a request to pause or to scale.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Terms {
    pub workers: Option<u32>,
    #[serde(rename = "for")]
    pub length: Option<String>,
    #[serde(default)]
    pub above_max: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Pause,
    Resume,
    Scale,
}

/// What holds a pool after an action.
#[derive(Debug, Serialize, Deserialize)]
pub struct Receipt {
    pub pool: String,
    pub hold: Option<Hold>,
    /// Why it would not last through a restart.
    pub warning: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Receipts {
    pub pools: Vec<Receipt>,
}

#[derive(Debug, thiserror::Error)]
pub enum Denial {
    #[error("there is no pool `{0}`: `queuepace status` lists them")]
    NoPool(String),
    #[error("{0}")]
    Wrong(String),
}

impl Terms {
    pub fn check(self, action: Action) -> Result<Option<Hold>, String> {
        let length = self.length.as_deref().map(parse_duration).transpose()?;
        match (action, self.workers, length) {
            (Action::Resume, None, None) => return Ok(None),
            (Action::Resume, ..) => return Err("resume takes no `workers` and no `for`".into()),
            (Action::Pause, Some(_), _) => return Err("a pause has no `workers`: use scale".into()),
            (Action::Scale, None, _) | (Action::Scale, _, None) => {
                return Err(r#"give a count and an end, as in {"workers": 5, "for": "1h"}"#.into());
            }
            (_, Some(workers), _) if workers > MOST_WORKERS => {
                return Err(format!("{workers} workers are too many: the most is {MOST_WORKERS}"));
            }
            (.., Some(length)) if !(Duration::from_secs(1)..=LONGEST).contains(&length) => {
                return Err("the time is out of range: give between 1s and 30d".into());
            }
            _ => {}
        }
        let until = length.map(|length| (Utc::now() + length).round_subsecs(0));
        Ok(Some(Hold { workers: self.workers, until, above_max: self.above_max }))
    }
}

impl fmt::Display for Hold {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.workers {
            Some(workers) => write!(f, "held at {}", Count(workers, "worker"))?,
            None => f.write_str("paused")?,
        }
        match self.until {
            Some(until) => write!(f, " until {until}"),
            None => f.write_str(" until resumed"),
        }
    }
}
