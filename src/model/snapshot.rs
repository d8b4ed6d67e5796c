//! The result of one poll of a broker.

use std::collections::HashMap;

use super::{QueueReading, TimingReport, TimingSource, Warning, is_pattern, matches_pattern};

/// The state of every watched queue of one vhost.
#[derive(Default)]
pub struct BrokerSnapshot {
    pub queues: HashMap<String, Result<QueueReading, QueueFault>>,
    /// The timing reports that arrived since the previous snapshot, by queue.
    pub reports: HashMap<String, Vec<TimingReport>>,
    pub timing_warnings: Vec<TimingWarning>,
    /// Why the queues cannot be listed, which keeps patterns from matching new ones.
    pub listing_error: Option<String>,
    /// Why no HTTP API answers, if none does. Only queue depths are known then.
    pub all_apis_error: Option<String>,
    /// The resource that the broker is short of, and the node, while it blocks publishers.
    pub alarm: Option<String>,
}

/// A problem with a source of timing reports.
#[derive(Clone)]
pub struct TimingWarning {
    pub source: TimingSource,
    /// `None` if the problem concerns every queue that uses the source.
    pub queue: Option<String>,
    pub warning: Warning,
}

/// Why a queue has no reading.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum QueueFault {
    #[error(
        "queue `{queue}` does not exist on vhost `{vhost}`: check the name, \
         unless the worker declares it"
    )]
    Missing { queue: String, vhost: String },
    #[error(
        "queue `{0}` is a stream, whose length is its whole log and no backlog: \
         use a classic or quorum queue"
    )]
    Stream(String),
    /// The queue is not known to be missing, but access is refused or it is unavailable. `reply` is
    /// the broker's, or else says what happened instead.
    #[error("the broker refuses to show queue `{queue}` ({reply}): {remedy}")]
    Refused { queue: String, reply: String, remedy: &'static str },
    #[error("only the management API can tell which queues match `{pattern}`: {cause}")]
    Unlisted { pattern: String, cause: String },
}

impl QueueFault {
    pub fn is_missing(&self) -> bool {
        matches!(self, Self::Missing { .. })
    }
}

impl BrokerSnapshot {
    /// The queues that these names and patterns select, each once and sorted by name.
    pub fn select<'a>(
        &'a self,
        selectors: &[String],
    ) -> Vec<(&'a str, &'a Result<QueueReading, QueueFault>)> {
        let mut found: Vec<_> =
            selectors.iter().filter_map(|name| self.queues.get_key_value(name)).collect();
        for pattern in selectors.iter().filter(|selector| is_pattern(selector)) {
            found.extend(self.queues.iter().filter(|(name, reading)| {
                let exists = matches!(reading, Ok(_) | Err(QueueFault::Refused { .. }));
                exists && matches_pattern(pattern, name)
            }));
        }
        found.sort_unstable_by_key(|(name, _)| *name);
        found.dedup_by_key(|(name, _)| *name);
        found.into_iter().map(|(name, reading)| (name.as_str(), reading)).collect()
    }

    /// The warnings that concern every pool on this broker.
    pub fn warnings(&self) -> impl Iterator<Item = Warning> + use<> {
        let no_api = self.all_apis_error.clone().map(Warning::DepthOnly);
        let not_listed = self.listing_error.as_ref().map(|cause| {
            Warning::Broker(format!("new queues that match a pattern are not found: {cause}"))
        });
        let alarm = self.alarm.clone().map(Warning::Alarm);
        [no_api, not_listed, alarm].into_iter().flatten()
    }
}
