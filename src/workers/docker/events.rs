//! Follows the engine's events, for all pools on one stream.
//!
//! Events wake the reconcilers, and show whether a container that exited was stopped or crashed.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use anyhow::Result;
use bollard::models::{EventActor, EventMessage, EventMessageTypeEnum};
use chrono::{DateTime, TimeDelta};
use futures_util::{StreamExt, TryStreamExt};
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    api::EngineTime, client::DockerClient, names::ContainerSelector, request::call, signal::SIGKILL,
};
use crate::supervisor::Supervisor;

/// A stream that hangs looks like one without events, so it is reopened after this much silence.
const STREAM_IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const RECONNECT_DELAY: Duration = Duration::from_secs(1);
/// The events of one `docker` command arrive within this time.
const COMMAND_TIME: TimeDelta = TimeDelta::seconds(10);

pub struct EventMonitor {
    client: DockerClient,
    state: Arc<Mutex<EventState>>,
    _follower: AbortOnDropHandle<()>,
}

/// The events of a container since its last start. Runs are separated by the order of the events
/// and not by their times, because the engine's clock may jump.
#[derive(Clone, Debug, Default)]
pub struct RunEvents {
    pub started_at: Option<EngineTime>,
    /// When each signal was last sent, by its number.
    pub signals: HashMap<u8, EngineTime>,
    /// When a stop request completed.
    pub stopped_at: Option<EngineTime>,
    pub died_at: Option<EngineTime>,
    pub exit_code: Option<i64>,
    /// That of the run before.
    pub previous_exit_code: Option<i64>,
}

struct EventState {
    client: DockerClient,
    subscriptions: BTreeMap<ContainerSelector, EventSubscription>,
    /// By container id.
    runs: HashMap<String, RunEvents>,
    /// The time of the last event that was recorded.
    cursor: Option<EngineTime>,
}

/// A reconciler's interest in the events of its containers.
#[derive(Default)]
struct EventSubscription {
    wake: Weak<Notify>,
    last_event: Option<Instant>,
    last_removal: Option<EngineTime>,
    /// When a prune or `docker rm -f` removed one of the containers.
    last_forced_removal: Option<Instant>,
}

impl EventMonitor {
    /// Follows the events until the monitor is dropped.
    pub fn start(client: DockerClient) -> Self {
        let state = Arc::new(Mutex::new(EventState {
            client: client.clone(),
            subscriptions: BTreeMap::new(),
            runs: HashMap::new(),
            cursor: None,
        }));
        let (task_client, task_state) = (client.clone(), state.clone());
        let follower = tokio::spawn(async move {
            let supervisor = Supervisor::new("the task that follows Docker's events");
            supervisor.run(|| follow(task_client.clone(), task_state.clone())).await;
        });
        Self { client, state, _follower: AbortOnDropHandle::new(follower) }
    }

    /// Returns when every event up to the present has been recorded.
    pub async fn catch_up(&self) -> Result<()> {
        let now = self.client.engine_time().await?;
        let past: Vec<_> = call(self.client.events(None, Some(now)).try_collect()).await?;
        let mut state = self.state.lock().unwrap();
        let cursor = state.cursor;
        for event in past {
            let Some(at) = time_of(&event) else { continue };
            if cursor.is_none_or(|cursor| at > cursor) {
                state.record(event);
            }
        }
        Ok(())
    }

    /// Returns a handle that is notified of each event of the selected containers.
    pub fn subscribe(&self, selector: &ContainerSelector) -> Arc<Notify> {
        let wake = Arc::default();
        let subscription = EventSubscription { wake: Arc::downgrade(&wake), ..Default::default() };
        let subscriptions = &mut self.state.lock().unwrap().subscriptions;
        subscriptions.retain(|_, subscription| subscription.wake.strong_count() > 0);
        subscriptions.insert(selector.clone(), subscription);
        wake
    }

    /// When the last event of the selected containers arrived.
    pub fn last_event(&self, selector: &ContainerSelector) -> Option<Instant> {
        self.state.lock().unwrap().subscriptions.get(selector)?.last_event
    }

    pub fn run_events(&self, container_id: &str) -> RunEvents {
        self.state.lock().unwrap().runs.get(container_id).cloned().unwrap_or_default()
    }

    /// Whether one of the selected containers has just been removed by a prune or by
    /// `docker rm -f`, and not by Compose.
    pub fn was_just_force_removed(&self, selector: &ContainerSelector) -> bool {
        let state = self.state.lock().unwrap();
        let removed_at = state.subscriptions.get(selector).and_then(|it| it.last_forced_removal);
        removed_at.is_some_and(|at| at.elapsed().as_secs_f64() < COMMAND_TIME.as_seconds_f64())
    }
}

async fn follow(client: DockerClient, state: Arc<Mutex<EventState>>) {
    loop {
        let cursor = state.lock().unwrap().cursor;
        let mut stream = client.events(cursor, None);
        while let Ok(next) = timeout(STREAM_IDLE_TIMEOUT, stream.next()).await {
            let Some(Ok(event)) = next else {
                // A restarted engine has forgotten its events, so any image may have changed.
                client.images_changed.record();
                sleep(RECONNECT_DELAY).await;
                client.reconnect().await;
                break;
            };
            state.lock().unwrap().record(event);
        }
    }
}

fn time_of(event: &EventMessage) -> Option<EngineTime> {
    event.time_nano.map(DateTime::from_timestamp_nanos)
}

/// Whether an earlier event can belong to the same command as an event at `at`.
fn is_same_command(earlier: Option<EngineTime>, at: EngineTime) -> bool {
    earlier.is_some_and(|earlier| at - earlier < COMMAND_TIME)
}

impl EventState {
    fn record(&mut self, event: EventMessage) {
        let Some(at) = time_of(&event) else { return };
        let Some(action) = event.action else { return };
        self.cursor = Some(at);
        if event.typ == Some(EventMessageTypeEnum::IMAGE) {
            self.client.images_changed.record();
        } else if action == "prune" {
            self.record_prune(at);
        } else if let Some(EventActor { id: Some(id), attributes: Some(attributes) }) = event.actor
        {
            self.record_container_event(id, &action, &attributes, at);
        }
    }

    /// A prune event names no container. It follows the `destroy` events of those that it removed.
    fn record_prune(&mut self, at: EngineTime) {
        for subscription in self.subscriptions.values_mut() {
            if is_same_command(subscription.last_removal, at) {
                subscription.last_forced_removal = Some(Instant::now());
                subscription.notify(&self.client);
            }
        }
    }

    /// `attributes` has the container's labels and the details of the event.
    fn record_container_event(
        &mut self,
        id: String,
        action: &str,
        attributes: &HashMap<String, String>,
        at: EngineTime,
    ) {
        let mut run = self.runs.remove(&id).unwrap_or_default();
        match action {
            "start" => {
                run = RunEvents {
                    started_at: Some(at),
                    previous_exit_code: run.exit_code,
                    ..RunEvents::default()
                }
            }
            "kill" => {
                if let Some(signal) = attributes.get("signal").and_then(|it| it.parse().ok()) {
                    run.signals.insert(signal, at);
                }
            }
            "stop" => run.stopped_at = Some(at),
            "die" => {
                run.died_at = Some(at);
                run.exit_code = attributes.get("exitCode").and_then(|code| code.parse().ok());
            }
            _ => {}
        }

        let is_removal = action == "destroy";
        let selectors = ContainerSelector::matching(attributes);
        for selector in &selectors {
            let Some(subscription) = self.subscriptions.get_mut(selector) else { continue };
            if is_removal {
                subscription.record_removal(&run, at);
            }
            subscription.notify(&self.client);
        }
        if !is_removal && !selectors.is_empty() {
            self.runs.insert(id, run);
        }
    }
}

impl EventSubscription {
    fn record_removal(&mut self, run: &RunEvents, at: EngineTime) {
        // `docker rm -f` kills a container without stopping it, whereas Compose stops it first.
        let was_killed = is_same_command(run.signals.get(&SIGKILL).copied(), at);
        let was_stopped = is_same_command(run.stopped_at, at);
        self.last_removal = Some(at);
        self.last_forced_removal =
            if was_killed && !was_stopped { Some(Instant::now()) } else { None };
    }

    fn notify(&mut self, client: &DockerClient) {
        client.containers_changed.record();
        self.last_event = Some(Instant::now());
        if let Some(wake) = self.wake.upgrade() {
            wake.notify_one();
        }
    }
}
