//! The state of the simulated engine. Every change here takes effect at once.

use std::{
    collections::{HashMap, VecDeque},
    mem,
    net::{IpAddr, Ipv4Addr},
    sync::{Arc, Mutex, MutexGuard},
};

use bollard::{
    errors::Error,
    models::{ContainerCreateBody, EventActor, EventMessage, EventMessageTypeEnum},
};
use chrono::{DateTime, TimeDelta};
use tokio::{sync::Notify, time::Instant};

use super::container::{ProcessTree, RunState, SimulatedContainer};
use crate::workers::docker::{
    api::{CONFLICT, DockerResult, EngineTime, NOT_FOUND},
    names::POOL,
    signal::{SIGCONT, SIGKILL, SIGTERM},
};

/// The engine remembers this many events.
const EVENT_HISTORY: usize = 256;
/// The engine's clock starts far from any real clock, so that a test fails if the two are mixed.
const CLOCK_START: EngineTime = DateTime::from_timestamp_nanos(1_000_000_000_000_000_000);
const NETWORK_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 0);
const SIGKILL_EXIT_CODE: i64 = 137;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EngineHealth {
    Up,
    /// Requests fail and event streams break. The containers keep running.
    Unreachable,
    /// Requests and events wait. They are handled when the engine recovers, even if their callers
    /// have timed out by then.
    Hung,
}

/// What a request did to the main process of a container.
#[derive(Debug)]
pub enum ProcessEvent {
    Started {
        id: String,
        pool: Option<String>,
        address: IpAddr,
        at: Instant,
    },
    /// The process received its stop signal.
    Signalled {
        id: String,
        at: Instant,
    },
    Killed {
        id: String,
        at: Instant,
    },
}

/// A simulated Docker engine. Clones share it.
#[derive(Clone)]
pub struct SimulatedHost {
    state: Arc<Mutex<HostState>>,
    changed: Arc<Notify>,
    /// Held during each start. A real engine gains almost nothing from parallel starts.
    pub(super) start_lock: Arc<tokio::sync::Mutex<()>>,
}

pub(super) struct HostState {
    pub health: EngineHealth,
    pub memory_bytes: i64,
    /// Oldest first.
    pub containers: Vec<SimulatedContainer>,
    /// Image ids by name.
    images: HashMap<String, String>,
    events: VecDeque<RecordedEvent>,
    process_events: Vec<ProcessEvent>,
    containers_created: u32,
    booted_at: Instant,
}

#[derive(Clone)]
pub(super) struct RecordedEvent {
    pub at: EngineTime,
    pub message: EventMessage,
}

impl SimulatedHost {
    /// `memory_bytes` is the host's total memory. It is rounded to an odd number, so that the host
    /// is never mistaken for the machine that runs the test.
    pub fn new(memory_bytes: i64) -> Self {
        let state = HostState {
            health: EngineHealth::Up,
            memory_bytes: memory_bytes | 1,
            containers: Vec::new(),
            images: HashMap::new(),
            events: VecDeque::new(),
            process_events: Vec::new(),
            containers_created: 0,
            booted_at: Instant::now(),
        };
        let state = Arc::new(Mutex::new(state));
        Self { state, changed: Arc::default(), start_lock: Arc::default() }
    }

    pub fn add_image(&self, name: &str, id: &str) {
        self.update(|host| host.images.insert(name.into(), id.into()));
    }

    pub fn set_health(&self, health: EngineHealth) {
        self.update(|host| host.health = health);
    }

    /// Every container, oldest first.
    pub fn containers(&self) -> Vec<SimulatedContainer> {
        self.state().containers.clone()
    }

    pub fn container_name(&self, id: &str) -> Option<String> {
        self.state().container(id).ok().map(|container| container.name.clone())
    }

    /// What has happened to the containers' processes since the last call, in order.
    pub fn take_process_events(&self) -> Vec<ProcessEvent> {
        mem::take(&mut self.state().process_events)
    }

    pub fn set_process_tree(&self, id: &str, process_tree: ProcessTree) {
        let mut host = self.state();
        let index = host.index_of(id).unwrap();
        host.containers[index].process_tree = process_tree;
    }

    /// Ends the run of a container whose process exits by itself.
    pub fn exit(&self, id: &str, code: i64, out_of_memory: bool) {
        self.update(|host| host.end_run(id, code, out_of_memory)).unwrap();
    }

    /// Does what `docker run` does when the operator runs it.
    pub fn operator_run(&self, name: &str, image: &str, labels: HashMap<String, String>) {
        let image = Some(image.into());
        let body = ContainerCreateBody { image, labels: Some(labels), ..Default::default() };
        let id = self.update(|host| host.create(name, body)).unwrap();
        self.update(|host| host.begin_run(&id)).unwrap();
    }

    /// Does what `docker kill` does when the operator runs it. There is no [`ProcessEvent`].
    pub fn operator_kill(&self, id: &str) {
        self.update(|host| host.send_sigkill(id)).unwrap();
    }

    /// Does what `docker rm` does when the operator runs it.
    pub fn operator_remove(&self, id: &str) {
        self.update(|host| host.remove(id)).unwrap();
    }

    pub(super) fn state(&self) -> MutexGuard<'_, HostState> {
        self.state.lock().unwrap()
    }

    /// Changes the state, and wakes the callers of `wait_until`.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut HostState) -> T) -> T {
        let result = change(&mut self.state());
        self.changed.notify_waiters();
        result
    }

    /// Waits until the engine is not hung and `condition` holds.
    pub(super) async fn wait_until(&self, condition: impl Fn(&HostState) -> bool) {
        let is_met = |host: &HostState| host.health != EngineHealth::Hung && condition(host);
        loop {
            let changed = self.changed.notified();
            if is_met(&self.state()) {
                return;
            }
            changed.await;
        }
    }
}

pub(super) fn server_error(status_code: u16, message: String) -> Error {
    Error::DockerResponseServerError { status_code, message }
}

impl HostState {
    pub fn now(&self) -> EngineTime {
        CLOCK_START + self.booted_at.elapsed()
    }

    /// Finds an image by its name or its id.
    pub fn image_id(&self, image: &str) -> DockerResult<String> {
        let id = self.images.get(image).or_else(|| self.images.values().find(|id| *id == image));
        id.cloned().ok_or_else(|| server_error(NOT_FOUND, format!("No such image: {image}")))
    }

    pub fn container(&self, id: &str) -> DockerResult<&SimulatedContainer> {
        Ok(&self.containers[self.index_of(id)?])
    }

    /// Whether the container exists and is in this state.
    pub fn is_in_state(&self, id: &str, state: RunState) -> bool {
        self.container(id).is_ok_and(|container| container.state == state)
    }

    fn index_of(&self, id: &str) -> DockerResult<usize> {
        let index = self.containers.iter().position(|container| container.id == id);
        index.ok_or_else(|| server_error(NOT_FOUND, format!("No such container: {id}")))
    }

    /// The oldest event that the engine remembers, and that is later than `after`.
    pub fn next_event(&self, after: Option<EngineTime>) -> Option<&RecordedEvent> {
        let is_past = |event: &RecordedEvent| after.is_some_and(|after| event.at <= after);
        self.events.get(self.events.partition_point(is_past))
    }

    pub fn create(&mut self, name: &str, body: ContainerCreateBody) -> DockerResult<String> {
        let image_id = self.image_id(&body.image.unwrap_or_default())?;
        self.ensure_name_is_free(name)?;
        self.containers_created += 1;
        let id = self.containers_created.to_string();
        self.containers.push(SimulatedContainer {
            id: id.clone(),
            name: name.into(),
            image_id,
            labels: body.labels.unwrap_or_default(),
            address: Ipv4Addr::from_bits(NETWORK_ADDRESS.to_bits() + self.containers_created),
            state: RunState::Created,
            started_at: None,
            finished_at: None,
            stop_requested: false,
            process_tree: ProcessTree::default(),
        });
        self.emit(self.containers.len() - 1, "create", None);
        Ok(id)
    }

    /// Moves a container to [`RunState::Starting`]. Returns false if it is already running.
    pub fn begin_start(&mut self, id: &str) -> DockerResult<bool> {
        let index = self.index_of(id)?;
        if self.containers[index].is_running() {
            return Ok(false);
        }
        self.containers[index].state = RunState::Starting;
        Ok(true)
    }

    pub fn begin_run(&mut self, id: &str) -> DockerResult<()> {
        let index = self.index_of(id)?;
        let now = self.now();
        let container = &mut self.containers[index];
        container.state = RunState::Running;
        container.started_at = Some(now);
        self.process_events.push(ProcessEvent::Started {
            id: id.into(),
            pool: container.labels.get(POOL).cloned(),
            address: container.address.into(),
            at: Instant::now(),
        });
        self.emit(index, "start", None);
        Ok(())
    }

    pub fn rename(&mut self, id: &str, name: &str) -> DockerResult<()> {
        let index = self.index_of(id)?;
        self.ensure_name_is_free(name)?;
        self.containers[index].name = name.into();
        self.emit(index, "rename", None);
        Ok(())
    }

    /// Each call signals a running container again. It does nothing to any other container.
    pub fn send_stop_signal(&mut self, id: &str) -> DockerResult<()> {
        let index = self.index_of(id)?;
        if self.containers[index].is_running() {
            self.containers[index].stop_requested = true;
            if !self.containers[index].process_tree.behind_shell {
                self.signal_worker(id);
            }
            self.emit(index, "kill", Some(SIGTERM));
        }
        Ok(())
    }

    pub fn send_sigcont(&mut self, id: &str) -> DockerResult<()> {
        let index = self.index_of_running(id)?;
        self.emit(index, "kill", Some(SIGCONT));
        Ok(())
    }

    pub fn signal_child(&mut self, id: &str) -> DockerResult<()> {
        self.index_of_running(id)?;
        self.signal_worker(id);
        Ok(())
    }

    fn signal_worker(&mut self, id: &str) {
        self.process_events.push(ProcessEvent::Signalled { id: id.into(), at: Instant::now() });
    }

    fn index_of_running(&self, id: &str) -> DockerResult<usize> {
        let index = self.index_of(id)?;
        if !self.containers[index].is_running() {
            return Err(server_error(CONFLICT, format!("Container {id} is not running")));
        }
        Ok(index)
    }

    pub fn kill(&mut self, id: &str) -> DockerResult<()> {
        self.send_sigkill(id)?;
        self.process_events.push(ProcessEvent::Killed { id: id.into(), at: Instant::now() });
        Ok(())
    }

    fn send_sigkill(&mut self, id: &str) -> DockerResult<()> {
        let index = self.index_of_running(id)?;
        self.emit(index, "kill", Some(SIGKILL));
        self.end_run(id, SIGKILL_EXIT_CODE, false)
    }

    fn end_run(&mut self, id: &str, code: i64, out_of_memory: bool) -> DockerResult<()> {
        let index = self.index_of(id)?;
        let now = self.now();
        let container = &mut self.containers[index];
        assert!(container.is_running(), "only a running container can exit");
        container.state = RunState::Exited { code, out_of_memory };
        container.finished_at = Some(now);
        let stop_requested = mem::take(&mut container.stop_requested);
        self.emit(index, "die", None);
        if stop_requested {
            self.emit(index, "stop", None);
        }
        Ok(())
    }

    pub fn remove(&mut self, id: &str) -> DockerResult<()> {
        let index = self.index_of(id)?;
        if self.containers[index].is_running() {
            let message = format!("You cannot remove a running container {id}");
            return Err(server_error(CONFLICT, message));
        }
        self.emit(index, "destroy", None);
        self.containers.remove(index);
        Ok(())
    }

    fn ensure_name_is_free(&self, name: &str) -> DockerResult<()> {
        if self.containers.iter().any(|container| container.name == name) {
            let message = format!("The container name \"/{name}\" is already in use");
            return Err(server_error(CONFLICT, message));
        }
        Ok(())
    }

    /// Records an event of the container at `index`.
    fn emit(&mut self, index: usize, action: &str, signal: Option<u8>) {
        // The paused clock does not advance between two events, but a real one does.
        let mut at = self.now();
        if let Some(last) = self.events.back() {
            at = at.max(last.at + TimeDelta::nanoseconds(1));
        }
        let container = &self.containers[index];
        let mut attributes = container.labels.clone();
        if let Some(signal) = signal {
            attributes.insert("signal".into(), signal.to_string());
        }
        let message = EventMessage {
            typ: Some(EventMessageTypeEnum::CONTAINER),
            action: Some(action.into()),
            actor: Some(EventActor {
                id: Some(container.id.clone()),
                attributes: Some(attributes),
            }),
            time_nano: at.timestamp_nanos_opt(),
            ..Default::default()
        };
        if self.events.len() == EVENT_HISTORY {
            self.events.pop_front();
        }
        self.events.push_back(RecordedEvent { at, message });
    }
}
