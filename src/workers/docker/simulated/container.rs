//! A simulated container, and the forms in which the API shows it.

use std::{collections::HashMap, net::Ipv4Addr};

use bollard::models::{
    ContainerConfig, ContainerInspectResponse, ContainerMemoryStats, ContainerState,
    ContainerStateStatusEnum as InspectedState, ContainerStatsResponse, ContainerSummary,
    ContainerSummaryNetworkSettings, ContainerSummaryStateEnum as ListedState, EndpointSettings,
};
use chrono::SecondsFormat;

use crate::workers::docker::{
    api::{ContainerProcess, EngineTime},
    signal::SIGTERM,
};

/// The memory that every running container uses.
const MEMORY_BYTES: u64 = 40 << 20;
/// How the engine shows a time that has not occurred.
const ZERO_TIME: &str = "0001-01-01T00:00:00Z";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RunState {
    Created,
    /// A start request is in progress. The container is listed as created, and every other request
    /// for it waits.
    Starting,
    Running,
    Exited {
        code: i64,
        out_of_memory: bool,
    },
}

#[derive(Clone)]
pub struct SimulatedContainer {
    pub id: String,
    pub name: String,
    pub image_id: String,
    pub labels: HashMap<String, String>,
    pub address: Ipv4Addr,
    pub state: RunState,
    pub started_at: Option<EngineTime>,
    pub finished_at: Option<EngineTime>,
    /// A stop request is waiting for the current run to end.
    pub stop_requested: bool,
    pub process_tree: ProcessTree,
}

/// The processes in a running container.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ProcessTree {
    /// PID 1 is a shell without a trap, and the worker is its child.
    pub behind_shell: bool,
    /// The worker has no handler for its stop signal, or has none yet.
    pub lacks_handler: bool,
}

impl SimulatedContainer {
    pub fn is_running(&self) -> bool {
        self.state == RunState::Running
    }

    pub fn summary(&self) -> ContainerSummary {
        let state = match self.state {
            RunState::Created | RunState::Starting => ListedState::CREATED,
            RunState::Running => ListedState::RUNNING,
            RunState::Exited { .. } => ListedState::EXITED,
        };
        let ip_address = if self.is_running() { self.address.to_string() } else { String::new() };
        let endpoint = EndpointSettings { ip_address: Some(ip_address), ..Default::default() };
        let networks = Some(HashMap::from([("bridge".into(), endpoint)]));
        ContainerSummary {
            id: Some(self.id.clone()),
            names: Some(vec![format!("/{}", self.name)]),
            image_id: Some(self.image_id.clone()),
            labels: Some(self.labels.clone()),
            state: Some(state),
            network_settings: Some(ContainerSummaryNetworkSettings { networks }),
            ..Default::default()
        }
    }

    pub fn details(&self) -> ContainerInspectResponse {
        let mut state = ContainerState {
            running: Some(self.is_running()),
            started_at: Some(format_time(self.started_at)),
            finished_at: Some(format_time(self.finished_at)),
            ..Default::default()
        };
        state.status = Some(match self.state {
            RunState::Created | RunState::Starting => InspectedState::CREATED,
            RunState::Running => {
                state.pid = Some(self.pid());
                InspectedState::RUNNING
            }
            RunState::Exited { code, out_of_memory } => {
                state.exit_code = Some(code);
                state.oom_killed = Some(out_of_memory);
                InspectedState::EXITED
            }
        });
        let config = ContainerConfig { labels: Some(self.labels.clone()), ..Default::default() };
        ContainerInspectResponse {
            id: Some(self.id.clone()),
            name: Some(format!("/{}", self.name)),
            image: Some(self.image_id.clone()),
            config: Some(config),
            state: Some(state),
            ..Default::default()
        }
    }

    pub fn stats(&self) -> ContainerStatsResponse {
        let usage = if self.is_running() { Some(MEMORY_BYTES) } else { None };
        let memory_stats = Some(ContainerMemoryStats { usage, ..Default::default() });
        ContainerStatsResponse { memory_stats, ..Default::default() }
    }

    pub fn processes(&self) -> Vec<ContainerProcess> {
        let process = |pid, parent_pid, program: &str, has_handler: bool| ContainerProcess {
            pid,
            parent_pid,
            program: program.into(),
            caught_signals: u64::from(has_handler) << (SIGTERM - 1),
            blocked_signals: 0,
        };
        let ProcessTree { behind_shell, lacks_handler } = self.process_tree;
        let main = self.pid();
        if behind_shell {
            vec![process(main, 0, "sh", false), process(-main, main, "worker", !lacks_handler)]
        } else {
            vec![process(main, 0, "worker", !lacks_handler)]
        }
    }

    /// The id of the main process. It only has to be unique, as the address is.
    pub fn pid(&self) -> i64 {
        self.address.to_bits().into()
    }
}

pub fn format_time(time: Option<EngineTime>) -> String {
    match time {
        Some(time) => time.to_rfc3339_opts(SecondsFormat::Nanos, true),
        None => ZERO_TIME.into(),
    }
}
