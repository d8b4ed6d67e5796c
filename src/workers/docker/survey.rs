//! What the engine shows of containers, as the plain values that the planner reads.

use std::{collections::HashMap, time::Duration};

use anyhow::Result;
use bollard::models::{
    ContainerInspectResponse, ContainerStateStatusEnum as Status, ContainerSummary,
    ContainerSummaryStateEnum as Listed,
};
use chrono::{DateTime, TimeDelta, Utc};
use futures_util::future::try_join_all;
use tokio::time::Instant;

use super::{
    Docker,
    events::Trace,
    inventory::Entry,
    names::{self, COMPOSE_HASH, COMPOSE_NUMBER, NUMBER, POOL, Selector, VERSION, WEIGHT},
    plan::{Container, Exit, Phase, Role, Stopper},
};

/// A listing can be ahead of the events by this much.
const EVENT_DELAY: TimeDelta = TimeDelta::seconds(2);
/// For a change that neither an event nor the listing shows.
const MAX_AGE: Duration = Duration::from_mins(5);

/// What was made of a pool's part of a listing.
pub struct Survey {
    at: Instant,
    entries: Vec<Entry>,
    containers: Vec<Container>,
}

impl Docker {
    /// Oldest first.
    pub(super) async fn survey(&self, selector: &Selector) -> Result<Vec<Container>> {
        self.look_at(self.inventory().await?.of(selector)).await
    }

    /// The same, but while the pool is `at_rest` and nothing happens, no container is inspected.
    pub(super) async fn survey_again(
        &self,
        selector: &Selector,
        last: &mut Option<Survey>,
        at_rest: bool,
    ) -> Result<Vec<Container>> {
        let (at, stirred) = (Instant::now(), self.events.stirred(selector));
        let inventory = self.inventory().await?;
        let entries = inventory.of(selector);
        if let Some(last) = last
            && (at_rest && last.entries == entries)
            && (Some(last.at) > stirred && at < last.at + MAX_AGE)
        {
            return Ok(last.containers.clone());
        }
        let containers = self.look_at(entries).await?;
        // One that has ended passes for running while its events are awaited.
        let settled = entries.iter().zip(&containers).all(|(entry, container)| {
            entry.state != Some(Listed::EXITED) || container.phase != Phase::Running
        });
        *last =
            settled.then(|| Survey { at, entries: entries.into(), containers: containers.clone() });
        Ok(containers)
    }

    pub(super) async fn look_at(&self, entries: &[Entry]) -> Result<Vec<Container>> {
        let containers = try_join_all(entries.iter().map(|entry| self.complete(entry))).await?;
        Ok(containers.into_iter().flatten().collect())
    }

    /// Inspects only where the listing is not enough, since that waits for a start under way.
    async fn complete(&self, entry: &Entry) -> Result<Option<Container>> {
        let mut container = entry.container.clone();
        let undisturbed = self.events.trace(&container.id).signals.is_empty()
            && names::unmarked(&container.name) == container.name;
        match entry.state {
            Some(Listed::REMOVING) => return Ok(None),
            Some(Listed::CREATED) if undisturbed => container.phase = Phase::Created,
            Some(Listed::RUNNING) if undisturbed => container.phase = Phase::Running,
            _ => {
                let Some(details) = self.api.inspect(&container.id).await? else { return Ok(None) };
                let now = self.now().await?;
                let trace = self.events.trace(&container.id);
                (container.phase, container.stopper) = judge(details, &trace, now);
            }
        }
        Ok(Some(container))
    }

    /// Renames a container to show that its present or last run is ended by us.
    pub(super) async fn mark(&self, container: &Container) -> Result<()> {
        let details = self.api.inspect(&container.id).await?;
        let Some(started) = details.and_then(|details| details.state?.started_at) else {
            return Ok(());
        };
        self.api.rename(&container.id, &names::marked(&container.name, &started)).await
    }

    pub(super) async fn unmark(&self, container: &Container) -> Result<()> {
        self.api.rename(&container.id, names::unmarked(&container.name)).await
    }
}

/// All that the listing tells, which leaves out the phase and the stopper.
pub fn describe(summary: &ContainerSummary) -> Container {
    let label = |key| summary.labels.as_ref()?.get(key).map(String::as_str);
    let number = |key| label(key)?.parse().ok();
    let networks = summary.network_settings.iter().flat_map(|settings| &settings.networks);
    let endpoints = networks.flat_map(HashMap::values);
    let pinned = summary.ports.iter().flatten().any(|port| port.public_port.is_some())
        || (endpoints.clone().flat_map(|endpoint| &endpoint.ipam_config))
            .any(|fixed| fixed.ipv4_address.is_some() || fixed.ipv6_address.is_some());
    // A legacy link adds a name of the form /OTHER/ALIAS.
    let mut names = summary.names.iter().flatten().map(|name| name.trim_start_matches('/'));
    let mut command = summary.command.as_deref().unwrap_or_default().split(' ');
    Container {
        id: summary.id.clone().unwrap_or_default(),
        name: names.find(|name| !name.contains('/')).unwrap_or_default().into(),
        number: number(NUMBER).or(number(COMPOSE_NUMBER)).unwrap_or(0),
        weight: number(WEIGHT).unwrap_or(1),
        version: match label(COMPOSE_HASH) {
            Some(hash) => names::digest([hash, summary.image_id.as_deref().unwrap_or_default()]),
            None => label(VERSION).unwrap_or_default().into(),
        },
        role: if label(POOL).is_some() { Role::Copy } else { Role::Original { pinned } },
        addresses: endpoints
            .flat_map(|endpoint| [&endpoint.ip_address, &endpoint.global_ipv6_address])
            .filter_map(|address| address.as_ref()?.parse().ok())
            .collect(),
        behind_shell: command.next().is_some_and(|program| program.ends_with("sh"))
            && command.next().is_some_and(|flags| flags.starts_with('-') && flags.ends_with('c')),
        ..Container::default()
    }
}

/// Its number on Linux.
fn stop_signal(name: Option<&str>) -> u8 {
    let name = name.unwrap_or_default().to_uppercase();
    match name.trim_start_matches("SIG") {
        "HUP" => 1,
        "INT" => 2,
        "QUIT" => 3,
        "USR1" => 10,
        "USR2" => 12,
        "WINCH" => 28,
        number => number.parse().unwrap_or(15),
    }
}

fn judge(
    details: ContainerInspectResponse,
    trace: &Trace,
    now: DateTime<Utc>,
) -> (Phase, Option<Stopper>) {
    let (name, state) = (details.name.unwrap_or_default(), details.state.unwrap_or_default());
    let signal = stop_signal(details.config.and_then(|config| config.stop_signal).as_deref());
    let time = |text: &Option<String>| text.as_ref()?.parse::<DateTime<Utc>>().ok();
    let (started, finished) = (time(&state.started_at), time(&state.finished_at));
    let exit = Exit {
        code: state.exit_code.unwrap_or(0),
        lived: (finished.zip(started).and_then(|(end, start)| (end - start).to_std().ok()))
            .unwrap_or(Duration::ZERO),
        out_of_memory: state.oom_killed == Some(true),
    };
    let ours = names::marked(&name, state.started_at.as_deref().unwrap_or_default()) == name;
    // Any other signal is a reload or a crash.
    let signalled = trace.signals.get(&signal).copied().max(trace.stopped) > started;
    let (phase, by_hand) = match state.status {
        Some(Status::CREATED) => (Phase::Created, false),
        Some(Status::PAUSED) => (Phase::Running, true),
        Some(Status::RUNNING | Status::STOPPING) => (Phase::Running, signalled),
        Some(Status::RESTARTING) => (Phase::Restarting(exit), false),
        _ if ours || signalled || trace.died > started => (Phase::Exited(exit), signalled),
        // The events that tell why it ended are on their way.
        _ if finished.is_some_and(|at| (now - at).abs() < EVENT_DELAY) => (Phase::Running, false),
        // Nobody saw it end. If it looks like a stop, it is safer to take it for one.
        _ => {
            let stopped = matches!(exit.code, 0 | 137) || exit.by_stop_signal();
            (Phase::Exited(exit), stopped && !exit.out_of_memory)
        }
    };
    (phase, if ours { Some(Stopper::Us) } else { by_hand.then_some(Stopper::Operator) })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const STARTED: &str = "2027-01-04T09:00:00Z";

    fn at(time: &str) -> DateTime<Utc> {
        format!("2027-01-04T{time}:00Z").parse().unwrap()
    }

    fn signalled(signal: u8, time: &str) -> Trace {
        Trace { signals: [(signal, at(time))].into(), stopped: None, died: Some(at("09:10")) }
    }

    /// Of a run from 09:00 to 09:10, whose stop signal is SIGINT.
    fn stopper(name: &str, code: i64, trace: Trace) -> Option<Stopper> {
        let details = json!({
            "Name": name,
            "Config": { "StopSignal": "SIGINT" },
            "State": {
                "Status": "exited", "ExitCode": code, "StartedAt": STARTED, "FinishedAt": at("09:10"),
            },
        });
        judge(serde_json::from_value(details).unwrap(), &trace, at("09:20")).1
    }

    #[test]
    fn only_its_stop_signal_in_its_last_run_makes_an_exit_a_stop_by_hand() {
        assert_eq!(stopper("w", 0, signalled(2, "09:09")), Some(Stopper::Operator));
        assert_eq!(stopper("w", 0, signalled(2, "08:30")), None);
        assert_eq!(stopper("w", 137, signalled(9, "09:09")), None);
    }

    #[test]
    fn without_events_the_exit_code_decides() {
        assert_eq!(stopper("w", 0, Trace::default()), Some(Stopper::Operator));
        assert_eq!(stopper("w", 1, Trace::default()), None);
    }

    #[test]
    fn our_mark_counts_only_for_the_run_that_it_was_made_for() {
        let marked = |run| stopper(&names::marked("w", run), 0, signalled(2, "09:09"));
        assert_eq!(marked(STARTED), Some(Stopper::Us));
        assert_eq!(marked("earlier"), Some(Stopper::Operator));
    }
}
