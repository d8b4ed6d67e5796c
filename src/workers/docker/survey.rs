//! What the engine shows of containers, as the plain values that the planner reads.

use std::{collections::HashMap, time::Duration};

use anyhow::Result;
use bollard::models::{
    ContainerConfig, ContainerInspectResponse, ContainerStateStatusEnum as Status,
    ContainerSummary, ContainerSummaryStateEnum as Listed,
};
use chrono::TimeDelta;
use futures_util::future::try_join_all;
use tokio::time::Instant;

use super::{
    Docker,
    events::{Time, Trace},
    inventory::Entry,
    names::{self, COMPOSE_HASH, COMPOSE_NUMBER, Mark, NUMBER, POOL, Selector, VERSION, WEIGHT},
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
                judge(&mut container, details, &trace, now);
            }
        }
        Ok(Some(container))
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
            .flat_map(|fixed| fixed.ipv4_address.iter().chain(&fixed.ipv6_address))
            .any(|address| !address.is_empty());
    // A legacy link adds a name of the form /OTHER/ALIAS.
    let mut names = summary.names.iter().flatten().map(|name| name.trim_start_matches('/'));
    let mut command = summary.command.as_deref().unwrap_or_default().split(' ');
    Container {
        id: summary.id.clone().unwrap_or_default(),
        name: names.find(|name| !name.contains('/')).unwrap_or_default().into(),
        number: number(NUMBER).or(number(COMPOSE_NUMBER)).unwrap_or(0),
        weight: number(WEIGHT).unwrap_or(1),
        version: label(VERSION).map(String::from).unwrap_or_else(|| {
            names::digest([label(COMPOSE_HASH), summary.image_id.as_deref()].into_iter().flatten())
        }),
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
pub fn stop_signal(config: Option<&ContainerConfig>) -> u8 {
    const NAMES: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM \
        STKFLT CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";
    let name = config.and_then(|it| it.stop_signal.as_deref()).unwrap_or_default().to_uppercase();
    let name = name.trim_start_matches("SIG");
    let real_time = |(prefix, base): (_, u8)| {
        base.checked_add_signed(name.strip_prefix(prefix)?.parse().unwrap_or(0))
    };
    (NAMES.split(' ').zip(1..).find_map(|(known, number)| (known == name).then_some(number)))
        .or([("RTMIN", 34), ("RTMAX", 64)].into_iter().find_map(real_time))
        .unwrap_or(name.parse().unwrap_or(15))
}

/// Fills in what the listing does not tell.
fn judge(container: &mut Container, details: ContainerInspectResponse, trace: &Trace, now: Time) {
    let (name, state) = (details.name.unwrap_or_default(), details.state.unwrap_or_default());
    let signal = stop_signal(details.config.as_ref());
    let time = |text: &Option<String>| text.as_ref()?.parse::<Time>().ok();
    let (started, finished) = (time(&state.started_at), time(&state.finished_at));
    let exit = Exit {
        code: state.exit_code.unwrap_or(0),
        lived: (finished.zip(started).and_then(|(end, start)| (end - start).to_std().ok()))
            .unwrap_or(Duration::ZERO),
        out_of_memory: state.oom_killed == Some(true),
    };
    let run = state.started_at.as_deref().unwrap_or_default();
    let ours = Mark::ALL.iter().any(|&mark| names::marked(&name, mark, run) == name);
    // A trace that ends in an earlier death is of the run before, and the start is on its way.
    let ended = state.running != Some(true);
    let died = ended && trace.died.is_some() && trace.died >= finished;
    // Any other signal is a reload or a crash.
    let signalled = (trace.signals.contains_key(&signal) || ended && trace.stopped.is_some())
        && (died || trace.died.is_none());
    let (phase, by_hand) = match state.status {
        Some(Status::CREATED) => (Phase::Created, false),
        Some(Status::PAUSED) => (Phase::Running, true),
        Some(Status::RUNNING | Status::STOPPING) => (Phase::Running, signalled),
        Some(Status::RESTARTING) => (Phase::Restarting(exit), false),
        _ if ours || signalled || died => (Phase::Exited(exit), signalled),
        // The events that tell why it ended are on their way.
        _ if finished.is_some_and(|at| (now - at).abs() < EVENT_DELAY) => (Phase::Running, false),
        // Nobody saw it end. If it looks like a stop, it is safer to take it for one.
        _ => {
            let stopped = matches!(exit.code, 0 | 137) || exit.by_stop_signal();
            (Phase::Exited(exit), stopped && !exit.out_of_memory)
        }
    };
    container.phase = phase;
    container.stopper = if ours { Some(Stopper::Us) } else { by_hand.then_some(Stopper::Operator) };
    container.unsignalled = ours && !ended && !signalled && names::confirmed(&name).is_some();
    // It may have been renamed since the listing.
    container.name = name.trim_start_matches('/').into();
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const STARTED: &str = "2027-01-04T09:00:00Z";

    fn at(time: &str) -> Time {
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
        judged(details, trace).stopper
    }

    fn judged(details: serde_json::Value, trace: Trace) -> Container {
        let mut container = Container::default();
        judge(&mut container, serde_json::from_value(details).unwrap(), &trace, at("09:20"));
        container
    }

    #[test]
    fn only_its_stop_signal_in_its_last_run_makes_an_exit_a_stop_by_hand() {
        assert_eq!(stopper("w", 0, signalled(2, "09:09")), Some(Stopper::Operator));
        assert_eq!(
            stopper("w", 1, Trace { died: Some(at("08:31")), ..signalled(2, "08:30") }),
            None
        );
        assert_eq!(stopper("w", 137, signalled(9, "09:09")), None);
    }

    #[test]
    fn the_first_mark_needs_an_event_to_prove_the_signal_even_if_the_clock_was_set_back() {
        let unsignalled = |mark, trace| {
            let state = json!({ "Status": "running", "Running": true, "StartedAt": STARTED });
            judged(json!({ "Name": names::marked("w", mark, STARTED), "State": state }), trace)
                .unsignalled
        };
        assert!(!unsignalled(Mark::Drain, Trace::default()));
        assert!(unsignalled(Mark::Stop, Trace::default()));
        assert!(unsignalled(Mark::Stop, signalled(15, "08:30")), "that was the run before");
        assert!(!unsignalled(Mark::Stop, Trace { died: None, ..signalled(15, "08:30") }));
    }

    #[test]
    fn a_stop_signal_is_known_by_any_of_its_names() {
        let names = ["", "SIGQUIT", "usr2", "SIGPWR", "9", "SIGRTMIN+3", "RTMAX-1", "SIGRTMIN"];
        let numbers = names.map(|name| {
            stop_signal(Some(&ContainerConfig { stop_signal: Some(name.into()), ..<_>::default() }))
        });
        assert_eq!(numbers, [15, 3, 12, 30, 9, 37, 63, 34]);
    }

    #[test]
    fn without_events_the_exit_code_decides() {
        assert_eq!(stopper("w", 0, Trace::default()), Some(Stopper::Operator));
        assert_eq!(stopper("w", 1, Trace::default()), None);
    }

    #[test]
    fn our_mark_counts_only_for_the_run_that_it_was_made_for() {
        let marked = |run| stopper(&names::marked("w", Mark::Drain, run), 0, signalled(2, "09:09"));
        assert_eq!(marked(STARTED), Some(Stopper::Us));
        assert_eq!(marked("earlier"), Some(Stopper::Operator));
    }
}
