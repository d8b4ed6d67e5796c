//! The requests that pause, resume and scale a pool, and their responses.

use std::time::Duration;

use chrono::{SubsecRound, Utc};
use serde::{Deserialize, Serialize};

use crate::model::{Override, parse_duration};

const MIN_DURATION: Duration = Duration::from_secs(1);
const MAX_DURATION: Duration = Duration::from_hours(30 * 24);
const MAX_WORKERS: u32 = 100_000;

/// The body of a request to pause or to scale.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OverrideRequest {
    pub workers: Option<u32>,
    #[serde(rename = "for")]
    pub length: Option<String>,
    #[serde(default)]
    pub above_max: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OverrideAction {
    Pause,
    Resume,
    Scale,
}

/// The override that is in effect for a pool after an action.
#[derive(Debug, Serialize, Deserialize)]
pub struct OverrideResult {
    pub pool: String,
    pub hold: Option<Override>,
    /// Why the override would not survive a restart, if it could not be saved.
    pub warning: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct OverrideResults {
    pub pools: Vec<OverrideResult>,
}

impl OverrideRequest {
    /// Validates the request, and returns the override to set, or `None` to resume scaling.
    pub fn check(self, action: OverrideAction) -> Result<Option<Override>, String> {
        let length = self.length.as_deref().map(parse_duration).transpose()?;
        match (action, self.workers, length) {
            (OverrideAction::Resume, None, None) => return Ok(None),
            (OverrideAction::Resume, ..) => {
                return Err("resume takes no `workers` and no `for`".into());
            }
            (OverrideAction::Pause, Some(_), _) => {
                return Err("a pause has no `workers`: use scale".into());
            }
            (OverrideAction::Scale, None, _) | (OverrideAction::Scale, _, None) => {
                return Err(r#"give a count and an end, as in {"workers": 5, "for": "1h"}"#.into());
            }
            (_, Some(workers), _) if workers > MAX_WORKERS => {
                return Err(format!("{workers} workers are too many: the most is {MAX_WORKERS}"));
            }
            (.., Some(length)) if !(MIN_DURATION..=MAX_DURATION).contains(&length) => {
                return Err("the time is out of range: give between 1s and 30d".into());
            }
            _ => {}
        }
        let until = length.map(|length| (Utc::now() + length).round_subsecs(0));
        Ok(Some(Override { workers: self.workers, until, above_max: self.above_max }))
    }
}
