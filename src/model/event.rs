//! The one stream of events behind the log, the history and the alerts.

use std::fmt;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    /// No two events have the same timestamp, so it also identifies the event.
    pub at: DateTime<Utc>,
    /// `None` for what concerns the whole project.
    pub pool: Option<String>,
    pub kind: EventKind,
    /// Which alert began or ended.
    pub alert: Option<Alert>,
    pub from: Option<u32>,
    pub to: Option<u32>,
    pub reasons: Vec<String>,
    /// The containers that came and went before the outcome.
    pub added: Vec<String>,
    pub removed: Vec<String>,
    /// `None` while a change is under way, and if queuepace stopped meanwhile.
    pub outcome: Option<ScaleOutcome>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum EventKind {
    Scale,
    Warning,
    WarningOver,
    Alert,
    AlertOver,
    Operator,
    Profile,
    Settings,
    Leader,
    /// A worker was killed, or exited uncleanly.
    Exit,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ScaleOutcome {
    Reached,
    /// The count changed again first.
    Superseded,
    DryRun,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Alert {
    SlaMissed,
    AtMax,
    MetricsLost,
    WorkersFailing,
}

impl Alert {
    pub const ALL: [Self; 4] =
        [Self::SlaMissed, Self::AtMax, Self::MetricsLost, Self::WorkersFailing];

    pub fn when_over(self) -> &'static str {
        match self {
            Self::SlaMissed => "the SLA holds again",
            Self::AtMax => "no longer held back by the maximum",
            Self::MetricsLost => "metrics are back",
            Self::WorkersFailing => "workers no longer fail",
        }
    }
}

impl fmt::Display for Alert {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::SlaMissed => "the SLA is missed",
            Self::AtMax => "the pool is at its maximum",
            Self::MetricsLost => "metrics are lost",
            Self::WorkersFailing => "workers fail",
        })
    }
}

/// What a variant is called in JSON, which is also its name in the database and in labels.
pub fn variant_name(variant: impl Serialize) -> String {
    serde_json::json!(variant).as_str().unwrap_or_default().into()
}

impl Event {
    pub fn new(
        at: DateTime<Utc>,
        kind: EventKind,
        pool: Option<&str>,
        reason: impl ToString,
    ) -> Self {
        Self {
            at,
            pool: pool.map(Into::into),
            kind,
            alert: None,
            from: None,
            to: None,
            reasons: vec![reason.to_string()],
            added: Vec::new(),
            removed: Vec::new(),
            outcome: None,
        }
    }

    pub fn text(&self) -> String {
        self.reasons.join("; ")
    }
}
