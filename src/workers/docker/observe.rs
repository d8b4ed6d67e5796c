//! Combines the list of containers, their details and their events into what the planner reads.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use bollard::models::{
    ContainerInspectResponse, ContainerState, ContainerStateStatusEnum as InspectedState,
    ContainerSummaryStateEnum as ListedState,
};
use chrono::TimeDelta;
use futures_util::future::try_join_all;
use tokio::time::Instant;

use super::{
    api::EngineTime,
    client::DockerClient,
    events::{EventMonitor, RunEvents},
    inventory::{Inventory, ListedContainer},
    names::{self, ContainerSelector, StopMark},
    ownership::Ownership,
    plan::{Container, ContainerExit, ContainerPhase, StoppedBy},
    signal::{SIGCONT, stop_signal},
};
use crate::workers::single_flight::SingleFlightCache;

/// Events and queuepace's own requests outdate the inventory at once. This limit is for changes
/// whose events are missed.
const INVENTORY_MAX_AGE: Duration = Duration::from_secs(2);
/// This limit is for changes that neither an event nor the inventory shows.
const OBSERVATION_MAX_AGE: Duration = Duration::from_mins(5);
/// How much later than the list of containers the events may show a change.
const MAX_EVENT_DELAY: TimeDelta = TimeDelta::seconds(2);

/// Observes containers for all pools, which share one list request.
pub struct ContainerObserver {
    client: DockerClient,
    events: Arc<EventMonitor>,
    ownership: Arc<Ownership>,
    inventory: SingleFlightCache<Arc<Inventory>>,
}

/// A pool's last observation, and the part of the inventory that it was made from.
pub struct CachedObservation {
    observed_at: Instant,
    listed: Vec<ListedContainer>,
    containers: Vec<Container>,
}

impl ContainerObserver {
    pub fn new(client: DockerClient, events: Arc<EventMonitor>, ownership: Arc<Ownership>) -> Self {
        Self { client, events, ownership, inventory: SingleFlightCache::default() }
    }

    /// The inventory is newer than any of queuepace's changes and any event of a pool.
    pub async fn inventory(&self) -> Result<Arc<Inventory>> {
        let list = async || Ok(Arc::new(Inventory::new(&self.client.list().await?)));
        self.inventory.get(self.client.containers_changed.at(), INVENTORY_MAX_AGE, list).await
    }

    /// This setup's containers among the selected ones, oldest first.
    pub async fn observe(&self, selector: &ContainerSelector) -> Result<Vec<Container>> {
        let inventory = self.inventory().await?;
        self.with_states(&self.ownership.select(&inventory, selector)).await
    }

    /// Like `observe`, but inspects no container while the pool is steady and nothing has changed.
    pub async fn observe_cached(
        &self,
        selector: &ContainerSelector,
        cache: &mut Option<CachedObservation>,
        pool_is_steady: bool,
    ) -> Result<Vec<Container>> {
        let now = Instant::now();
        let last_event = self.events.last_event(selector);
        let inventory = self.inventory().await?;
        let listed = self.ownership.select(&inventory, selector);
        if let Some(cached) = cache
            && pool_is_steady
            && cached.listed == listed
            && last_event.is_none_or(|last_event| last_event < cached.observed_at)
            && now < cached.observed_at + OBSERVATION_MAX_AGE
        {
            return Ok(cached.containers.clone());
        }

        let containers = self.with_states(&listed).await?;
        // An exited container is reported as running until its events arrive. That must not last.
        let awaits_events = listed.iter().zip(&containers).any(|(listed, container)| {
            listed.state == Some(ListedState::EXITED) && container.phase == ContainerPhase::Running
        });
        *cache = if awaits_events {
            None
        } else {
            let containers = containers.clone();
            Some(CachedObservation { observed_at: now, listed, containers })
        };
        Ok(containers)
    }

    /// Fills in the state of each listed container, and leaves out those that are being removed.
    pub async fn with_states(&self, listed: &[ListedContainer]) -> Result<Vec<Container>> {
        let containers = try_join_all(listed.iter().map(|listed| self.with_state(listed))).await?;
        Ok(containers.into_iter().flatten().collect())
    }

    /// Inspects a container only if the list is not enough, because inspecting waits for a start
    /// that is in progress.
    async fn with_state(&self, listed: &ListedContainer) -> Result<Option<Container>> {
        let mut container = listed.container.clone();
        let events = self.events.run_events(&container.id);
        container.started_at = events.started_at;
        container.previous_exit_code = events.previous_exit_code;
        // The list can show a container as running for a moment after the event of its exit.
        let may_be_stopping = !events.signals.is_empty()
            || events.died_at.is_some()
            || names::stop_mark(&container.name).is_some();
        match listed.state {
            Some(ListedState::REMOVING) => return Ok(None),
            Some(ListedState::CREATED) if !may_be_stopping => {
                container.phase = ContainerPhase::Created;
            }
            Some(ListedState::RUNNING) if !may_be_stopping => {
                container.phase = ContainerPhase::Running;
            }
            _ => {
                let Some(details) = self.client.inspect(&container.id).await? else {
                    return Ok(None);
                };
                let now = self.client.engine_time().await?;
                let events = self.events.run_events(&container.id);
                set_state(&mut container, details, &events, now);
            }
        }
        Ok(Some(container))
    }
}

/// Sets a container's phase, and who stopped it, from its details and its events.
fn set_state(
    container: &mut Container,
    details: ContainerInspectResponse,
    events: &RunEvents,
    now: EngineTime,
) {
    let name = details.name.unwrap_or_default();
    let state = details.state.unwrap_or_default();
    let mark = names::stop_mark_of_run(&name, state.started_at.as_deref().unwrap_or_default());
    let has_exited = state.running != Some(true);
    let finished_at = parse_time(state.finished_at.as_deref());

    let exit_has_event = has_exited
        && events.died_at.is_some_and(|died_at| finished_at.is_none_or(|end| died_at >= end));
    // Events that end in an earlier exit are those of the previous run: the start event of the
    // current run has not arrived yet.
    let events_are_current = exit_has_event || events.died_at.is_none();
    // Any other signal than the stop signal is a reload or a crash, except that queuepace sends
    // SIGCONT in its place if it would end a shell.
    let has_stop_event = events.signals.contains_key(&stop_signal(details.config.as_ref()))
        || (mark.is_some() && events.signals.contains_key(&SIGCONT))
        || (has_exited && events.stopped_at.is_some());
    let was_signalled = has_stop_event && events_are_current;
    let just_exited = finished_at.is_some_and(|end| (now - end).abs() < MAX_EVENT_DELAY);

    let mut was_stopped = false;
    container.phase = match state.status {
        Some(InspectedState::CREATED) => ContainerPhase::Created,
        Some(InspectedState::PAUSED) => {
            was_stopped = true;
            ContainerPhase::Running
        }
        Some(InspectedState::RUNNING | InspectedState::STOPPING) => {
            was_stopped = was_signalled;
            ContainerPhase::Running
        }
        Some(InspectedState::RESTARTING) => ContainerPhase::Restarting(exit_of(&state)),
        _ if mark.is_some() || was_signalled || exit_has_event => {
            was_stopped = was_signalled;
            ContainerPhase::Exited(exit_of(&state))
        }
        // The events that show why the container exited have not arrived yet.
        _ if just_exited => ContainerPhase::Running,
        // The events are lost. If the exit looks like a stop, it is safer to treat it as one.
        _ => {
            let exit = exit_of(&state);
            was_stopped = exit.looks_like_a_stop();
            ContainerPhase::Exited(exit)
        }
    };
    container.stopped_by = match mark {
        Some(_) => Some(StoppedBy::Queuepace),
        None if was_stopped => Some(StoppedBy::Operator),
        None => None,
    };
    container.signal_unconfirmed = mark == Some(StopMark::Pending) && !has_exited && !was_signalled;
    // The container may have been renamed since it was listed.
    container.name = name.trim_start_matches('/').into();
}

fn exit_of(state: &ContainerState) -> ContainerExit {
    let started_at = parse_time(state.started_at.as_deref());
    let finished_at = parse_time(state.finished_at.as_deref());
    let ran_for = match (started_at, finished_at) {
        (Some(start), Some(end)) => (end - start).to_std().unwrap_or_default(),
        _ => Duration::ZERO,
    };
    ContainerExit {
        code: state.exit_code.unwrap_or(0),
        ran_for,
        out_of_memory: state.oom_killed == Some(true),
    }
}

fn parse_time(text: Option<&str>) -> Option<EngineTime> {
    text?.parse().ok()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const STARTED: &str = "2027-01-04T09:00:00Z";

    fn at(time: &str) -> EngineTime {
        format!("2027-01-04T{time}:00Z").parse().unwrap()
    }

    fn signalled(signal: u8, time: &str) -> RunEvents {
        RunEvents {
            signals: [(signal, at(time))].into(),
            died_at: Some(at("09:10")),
            ..RunEvents::default()
        }
    }

    /// Who stopped a run from 09:00 to 09:10 whose stop signal is SIGINT.
    fn stopped_by(name: &str, code: i64, events: RunEvents) -> Option<StoppedBy> {
        let details = json!({
            "Name": name,
            "Config": { "StopSignal": "SIGINT" },
            "State": {
                "Status": "exited", "ExitCode": code, "StartedAt": STARTED, "FinishedAt": at("09:10"),
            },
        });
        observed(details, events).stopped_by
    }

    fn observed(details: serde_json::Value, events: RunEvents) -> Container {
        let mut container = Container::default();
        set_state(&mut container, serde_json::from_value(details).unwrap(), &events, at("09:20"));
        container
    }

    #[test]
    fn only_its_stop_signal_in_its_last_run_makes_an_exit_a_stop_by_the_operator() {
        assert_eq!(stopped_by("w", 0, signalled(2, "09:09")), Some(StoppedBy::Operator));
        assert_eq!(
            stopped_by("w", 1, RunEvents { died_at: Some(at("08:31")), ..signalled(2, "08:30") }),
            None
        );
        assert_eq!(stopped_by("w", 137, signalled(9, "09:09")), None);
    }

    #[test]
    fn the_pending_mark_needs_an_event_to_prove_the_signal_even_if_the_clock_was_set_back() {
        let signal_unconfirmed = |mark, events| {
            let state = json!({ "Status": "running", "Running": true, "StartedAt": STARTED });
            observed(json!({ "Name": names::marked("w", mark, STARTED), "State": state }), events)
                .signal_unconfirmed
        };
        assert!(!signal_unconfirmed(StopMark::Confirmed, RunEvents::default()));
        assert!(signal_unconfirmed(StopMark::Pending, RunEvents::default()));
        assert!(
            signal_unconfirmed(StopMark::Pending, signalled(15, "08:30")),
            "that was the run before"
        );
        assert!(!signal_unconfirmed(
            StopMark::Pending,
            RunEvents { died_at: None, ..signalled(15, "08:30") }
        ));
    }

    #[test]
    fn without_events_the_exit_code_decides() {
        assert_eq!(stopped_by("w", 0, RunEvents::default()), Some(StoppedBy::Operator));
        assert_eq!(stopped_by("w", 1, RunEvents::default()), None);
    }

    #[test]
    fn a_mark_counts_only_for_the_run_that_it_was_made_for() {
        let marked = |run| {
            stopped_by(&names::marked("w", StopMark::Confirmed, run), 0, signalled(2, "09:09"))
        };
        assert_eq!(marked(STARTED), Some(StoppedBy::Queuepace));
        assert_eq!(marked("earlier"), Some(StoppedBy::Operator));
    }
}
