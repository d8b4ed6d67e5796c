//! Builds the daemon from its stored state, starts its tasks, and supervises its event loop.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use chrono::Utc;
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, timeout},
};

use super::{
    context::{Connections, TaskContext},
    discovery::watch_pools,
    election::Election,
    event_loop::{Daemon, Inbox, KnownFaults, project_settings},
    gossip::{Gossip, GossipTask},
    handover::Handover,
    metric_feeds::MetricFeeds,
    peers::Peers,
    pollers::Pollers,
    reconcilers::Reconcilers,
    reload::SettingsSource,
    removed_pools::RemovedPools,
    state_file::StateFile,
    tasks::{BackgroundTasks, Importance},
};
use crate::{
    api::Request,
    config::Settings,
    control::{ControlLoop, MAX_CHECKPOINT_AGE, PoolCheckpoint, SavedState},
    model::{Now, Time},
    report::{History, Reporter},
    supervisor::Supervisor,
};

/// A history that is locked, or whose disk hangs, delays the start by no more than this.
const CHECKPOINT_LOAD_TIMEOUT: Duration = Duration::from_secs(6);

pub struct DaemonOptions {
    pub settings: Settings,
    /// `None` if the settings are never reloaded.
    pub source: Option<SettingsSource>,
    pub project: String,
    pub dry_run: bool,
    /// The project's part of the state folder.
    pub folder: PathBuf,
    pub history: Arc<History>,
    pub connections: Connections,
}

/// Scales the pools and answers `requests` until it is dropped. That leaves the workers running.
pub async fn run(options: DaemonOptions, requests: mpsc::Receiver<Request>) -> Result<()> {
    let (mut daemon, mut inbox) = start(options, requests).await?;
    let supervisor = daemon.supervisor.clone();
    while supervisor.attempt(daemon.handle_events(&mut inbox)).await.is_none() {
        // An exit frees the leader lock for a standby.
        ensure!(
            !supervisor.is_crash_looping(),
            "the control loop keeps crashing. This is a bug in queuepace: please report it, with \
             the panic message from the log"
        );
        let history = daemon.reporter.history.clone();
        daemon.restart_control_loop(load_checkpoints(&history).await);
    }
    Ok(())
}

async fn start(
    options: DaemonOptions,
    requests: mpsc::Receiver<Request>,
) -> Result<(Daemon, Inbox)> {
    let DaemonOptions { settings, source, project, dry_run, folder, history, connections } =
        options;
    let (state_file, stored) = StateFile::open(folder.join("state.json"))?;
    let saved = SavedState {
        overrides: stored.overrides,
        firing_alerts: stored.firing_alerts,
        checkpoints: load_checkpoints(&history).await,
    };
    let election = Election::new(connections.coordination.clone(), &project);
    let context = Arc::new(TaskContext { project, dry_run, connections, election });
    let start = Now { time: Time::START, wall: (context.connections.wall_clock)() };

    let (poll_sender, polls) = mpsc::channel(1);
    let (peer_sender, peer_updates) = mpsc::channel(1);
    let (pools_sender, pools_updates) = mpsc::channel(1);
    let (reload_sender, reloads) = mpsc::channel(1);
    let (drain_sender, drain_events) = mpsc::unbounded_channel();
    let mut tasks = BackgroundTasks::default();
    let (gossip, gossip_task) = Gossip::new(context.clone(), peer_sender);
    let file = source.as_ref().and_then(SettingsSource::path);
    let settings = Arc::new(settings);
    let mut daemon = Daemon {
        control: ControlLoop::new(start, project_settings(&context, &settings), saved),
        context: context.clone(),
        started_at: Instant::now(),
        settings: watch::Sender::new(settings.clone()),
        pools: Vec::new(),
        supervisor: Supervisor::new("the control loop"),
        pollers: Pollers::start(&context.connections.brokers, poll_sender, &mut tasks),
        tasks,
        reconcilers: Reconcilers::new(context.clone()),
        metric_feeds: MetricFeeds::new(context.clone()),
        removed_pools: RemovedPools::new(context.clone(), file, stored.known_pools, drain_sender),
        peers: Peers::new(gossip.id),
        gossip,
        handover: Handover::default(),
        reporter: Reporter::new(&context.project, history),
        state_file,
        faults: KnownFaults::default(),
    };
    daemon.gossip.share_overrides(daemon.control.overrides());
    daemon.configure_reporter(stored.undelivered);
    daemon.configure_pools(&settings.pools);

    let settings_updates = daemon.settings.subscribe();
    daemon.tasks.spawn("the search for labelled services", Importance::Essential, move || {
        watch_pools(context.clone(), settings_updates.clone(), pools_sender.clone())
    });
    if let Some(source) = source {
        start_reloading(&mut daemon, source, reload_sender);
    }
    if !dry_run {
        join_election(&mut daemon, gossip_task);
    }
    Ok((daemon, Inbox { polls, peer_updates, pools_updates, reloads, drain_events, requests }))
}

fn start_reloading(
    daemon: &mut Daemon,
    mut source: SettingsSource,
    reloads: mpsc::Sender<Result<Settings, String>>,
) {
    let current = daemon.settings.subscribe();
    let task = |supervisor: Supervisor| async move {
        while supervisor.attempt(source.watch(&current, &reloads)).await.is_none() {}
    };
    daemon.tasks.spawn_with("the task that reloads the settings", Importance::Peripheral, task);
}

fn join_election(daemon: &mut Daemon, mut gossip: GossipTask) {
    let task = |supervisor: Supervisor| async move {
        while supervisor.attempt(gossip.run()).await.is_none() {}
    };
    daemon.tasks.spawn_with("the exchange with other instances", Importance::Peripheral, task);

    let context = daemon.context.clone();
    let task =
        |supervisor: Supervisor| async move { supervisor.run(|| context.election.run()).await };
    daemon.tasks.spawn_with("the leader election", Importance::Essential, task);
}

/// If the history cannot be read, the pools learn from scratch.
async fn load_checkpoints(history: &History) -> BTreeMap<String, PoolCheckpoint> {
    let since = (Utc::now() - MAX_CHECKPOINT_AGE).timestamp();
    let read = history.read(move |reader| reader.learned::<serde_json::Value>(since));
    let Ok(Ok(stored)) = timeout(CHECKPOINT_LOAD_TIMEOUT, read).await else {
        return BTreeMap::new();
    };
    let parse = |(pool, json)| Some((pool, PoolCheckpoint::from_json(json)?));
    stored.into_iter().filter_map(parse).collect()
}
