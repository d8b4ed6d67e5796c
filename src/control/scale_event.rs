//! Follows a change of a pool's worker count until it has an outcome.

use crate::model::{Event, ObservedWorkers, ScaleOutcome, WorkerState};

/// A scale event whose workers are still being started or stopped.
pub(super) struct OpenScaleEvent {
    event: Event,
    /// The names of the workers that were running when it began.
    running_before: Vec<String>,
}

impl OpenScaleEvent {
    pub fn new(event: Event, observed: &ObservedWorkers) -> Self {
        Self { event, running_before: running_names(observed) }
    }

    pub fn is_reached(&self, observed: &ObservedWorkers) -> bool {
        let (Some(from), Some(to)) = (self.event.from, self.event.to) else { return true };
        let fleet = observed.fleet();
        if to > from {
            return fleet.consuming() >= to;
        }
        // Workers of several sizes may add up to a little more than the count.
        let heaviest = observed.workers.iter().map(|worker| worker.weight).max().unwrap_or(1);
        fleet.size() < to + heaviest
    }

    /// The event with its outcome, and with the workers that came and went.
    pub fn close(self, observed: &ObservedWorkers) -> Event {
        let reached = self.is_reached(observed);
        let running_after = running_names(observed);
        Event {
            added: difference(&running_after, &self.running_before),
            removed: difference(&self.running_before, &running_after),
            outcome: Some(if reached { ScaleOutcome::Reached } else { ScaleOutcome::Superseded }),
            ..self.event
        }
    }
}

fn running_names(observed: &ObservedWorkers) -> Vec<String> {
    let running = observed
        .workers
        .iter()
        .filter(|worker| matches!(worker.state, WorkerState::Running | WorkerState::Booting));
    running.map(|worker| worker.name.clone()).collect()
}

fn difference(names: &[String], excluded: &[String]) -> Vec<String> {
    names.iter().filter(|name| !excluded.contains(name)).cloned().collect()
}
