//! Follows a change of a pool's count to its outcome.

use crate::{
    model::{Event, ScaleOutcome},
    model::{ObservedWorkers, WorkerState},
};

pub(super) struct Change {
    event: Event,
    /// The containers that were meant to stay when it began.
    before: Vec<String>,
}

impl Change {
    pub fn begin(event: Event, listing: &ObservedWorkers) -> Self {
        Self { event, before: running(listing) }
    }

    /// The event with its outcome, unless workers are still on their way and it is not `cut_short`.
    pub fn end(&self, listing: &ObservedWorkers, cut_short: bool) -> Option<Event> {
        let (fleet, (from, to)) = (listing.fleet(), self.event.from.zip(self.event.to)?);
        // Workers of several sizes may add up to a little more than the count.
        let slack = listing.workers.iter().map(|worker| worker.weight).max().unwrap_or(1);
        let reached = if to > from { fleet.running >= to } else { fleet.size() < to + slack };
        if !reached && !cut_short {
            return None;
        }
        let after = running(listing);
        let only_in = |these: &[String], those: &[String]| {
            these.iter().filter(|name| !those.contains(name)).cloned().collect()
        };
        Some(Event {
            added: only_in(&after, &self.before),
            removed: only_in(&self.before, &after),
            outcome: Some(if reached { ScaleOutcome::Reached } else { ScaleOutcome::Superseded }),
            ..self.event.clone()
        })
    }
}

fn running(listing: &ObservedWorkers) -> Vec<String> {
    let running = listing.workers.iter().filter(|worker| worker.state == WorkerState::Running);
    running.map(|worker| worker.name.clone()).collect()
}
