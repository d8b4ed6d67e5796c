//! Feeds the control loop with what the background tasks report, and carries out its outputs.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use chrono::{TimeDelta, Utc};
use tokio::{
    sync::{mpsc, oneshot, watch},
    task::JoinSet,
    time::{Instant, MissedTickBehavior, interval},
};

use super::{
    context::{Connections, TaskContext},
    discovery::{PoolsUpdate, watch_pools},
    election::Election,
    gossip::{Gossip, PeerUpdate},
    metric_feeds::MetricFeeds,
    pollers::{PollResult, Pollers},
    reconcilers::Reconcilers,
    reload::SettingsSource,
    removed_pools::{DrainEvent, RemovedPools},
    state_file::{StateFile, StoredState},
};
use crate::{
    api::{OverrideResult, OverrideResults, Request},
    config::{PoolSettings, Settings},
    control::{
        ControlLoop, ElectionStatus, Inputs, Outputs, PoolCheckpoint, ProjectSettings, SavedState,
    },
    model::{EventKind, Now, Override, OverrideError, Status, Time, Warning},
    report::{History, Reporter, UndeliveredEvents},
};

const HOUSEKEEPING_INTERVAL: Duration = Duration::from_secs(1);
/// How often a failed write of the state file is tried again.
const SAVE_RETRY_INTERVAL: Duration = Duration::from_mins(1);
/// What was learned longer ago may be about other workers and other traffic.
const MAX_CHECKPOINT_AGE: TimeDelta = TimeDelta::days(1);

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

struct Daemon {
    control: ControlLoop,
    context: Arc<TaskContext>,
    started_at: Instant,
    settings: watch::Sender<Arc<Settings>>,
    pollers: Pollers,
    reconcilers: Reconcilers,
    metric_feeds: MetricFeeds,
    removed_pools: RemovedPools,
    gossip: Gossip,
    reporter: Reporter,
    state_file: StateFile,
    /// What is wrong with the services' labels, or with the search for them.
    discovery_problems: Vec<String>,
    /// Why the settings file was last rejected, until it is accepted again.
    reload_error: Option<String>,
    pool_unknown_to_leader: Option<String>,
}

/// Scales the pools and answers `requests` until it is dropped. That leaves the workers running.
pub async fn run(options: DaemonOptions, mut requests: mpsc::Receiver<Request>) -> Result<()> {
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

    let (poll_sender, mut polls) = mpsc::channel(1);
    let (peer_sender, mut peer_updates) = mpsc::channel(1);
    let (pools_sender, mut pools_updates) = mpsc::channel(1);
    let (reload_sender, mut reloads) = mpsc::channel(1);
    let (drain_sender, mut drain_events) = mpsc::unbounded_channel();
    let mut tasks = JoinSet::new();
    let (gossip, gossip_task) = Gossip::new(context.clone(), peer_sender);
    let file = source.as_ref().and_then(SettingsSource::path);
    let settings = Arc::new(settings);
    let mut daemon = Daemon {
        control: ControlLoop::new(start, project_settings(&context, &settings), saved),
        context: context.clone(),
        started_at: Instant::now(),
        settings: watch::Sender::new(settings.clone()),
        pollers: Pollers::start(&context.connections.brokers, poll_sender, &mut tasks),
        reconcilers: Reconcilers::new(context.clone()),
        metric_feeds: MetricFeeds::new(context.clone()),
        removed_pools: RemovedPools::new(context.clone(), file, stored.known_pools, drain_sender),
        gossip,
        reporter: Reporter::new(&context.project, history),
        state_file,
        discovery_problems: Vec::new(),
        reload_error: None,
        pool_unknown_to_leader: None,
    };
    daemon.gossip.share_overrides(daemon.control.overrides());
    daemon.configure_reporter(stored.undelivered);
    daemon.configure_pools(&settings.pools);

    tasks.spawn(watch_pools(context.clone(), daemon.settings.subscribe(), pools_sender));
    if let Some(source) = source {
        tasks.spawn(source.watch(daemon.settings.subscribe(), reload_sender));
    }
    if !dry_run {
        tasks.spawn(gossip_task.run());
        tasks.spawn(async move { context.election.run().await });
    }

    let [mut housekeeping, mut save_retry] =
        [HOUSEKEEPING_INTERVAL, SAVE_RETRY_INTERVAL].map(|period| {
            let mut timer = interval(period);
            timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
            timer
        });
    loop {
        tokio::select! {
            biased;
            // Without one of its tasks the daemon would scale wrongly, and nobody would notice.
            Some(Err(panic)) = tasks.join_next() => return Err(panic).context("a task has failed"),
            Some(update) = peer_updates.recv() => daemon.on_peer_update(update),
            Some(outcome) = reloads.recv() => daemon.on_reload(outcome),
            Some(update) = pools_updates.recv() => daemon.on_pools_update(update),
            Some(DrainEvent { pool, text }) = drain_events.recv() => {
                daemon.add_settings_event(Some(&pool), &text);
            }
            _ = housekeeping.tick() => daemon.housekeeping(),
            _ = save_retry.tick(), if daemon.state_file.problem().is_some() => daemon.save_state(),
            Some(result) = polls.recv() => daemon.on_poll(result),
            Some(request) = requests.recv() => daemon.on_request(request),
        }
    }
}

/// If the history cannot be read, the pools learn from scratch.
async fn load_checkpoints(history: &History) -> BTreeMap<String, PoolCheckpoint> {
    let since = (Utc::now() - MAX_CHECKPOINT_AGE).timestamp();
    let stored = history.read(move |reader| reader.learned::<serde_json::Value>(since)).await;
    let parse = |(pool, json)| Some((pool, PoolCheckpoint::from_json(json)?));
    stored.unwrap_or_default().into_iter().filter_map(parse).collect()
}

fn project_settings(context: &TaskContext, settings: &Settings) -> ProjectSettings {
    ProjectSettings {
        name: context.project.clone(),
        dry_run: context.dry_run,
        max_workers: settings.max_workers,
        alert_delay: settings.alerts.after,
        decisions_only: false,
    }
}

impl Daemon {
    fn now(&self) -> Now {
        Now {
            time: Time::START + self.started_at.elapsed().as_secs_f64(),
            wall: (self.context.connections.wall_clock)(),
        }
    }

    /// Runs one tick of the control loop.
    fn on_poll(&mut self, PollResult { broker, update }: PollResult) {
        let is_scaled = |pool: &str| self.control.has_pool(pool);
        let inputs = Inputs {
            broker: &broker,
            update: &update,
            engines: &self.reconcilers.statuses(&broker),
            non_broker_metrics: &self.metric_feeds.latest(),
            election: &self.election_status(),
            removed_pool_workers: &self.removed_pools.remaining_workers(is_scaled),
            problems: &self.problems(),
        };
        let outputs = self.control.tick(self.now(), &inputs);
        self.carry_out(outputs);
    }

    fn carry_out(&mut self, outputs: Outputs) {
        for update in &outputs.desired_states {
            self.reconcilers.set_desired_state(update);
        }
        self.reporter.report(&outputs.events, outputs.notify, outputs.records);
        // The state is saved last, so that an alert is never saved as firing without its event
        // being saved as undelivered.
        if outputs.state_changed {
            self.save_state();
        }
        self.gossip.share_overrides(self.control.overrides());
    }

    fn election_status(&self) -> ElectionStatus {
        ElectionStatus {
            role: self.context.election.role(),
            leader_silent: self.context.election.leader_silent(),
            pool_unknown_to_leader: self.pool_unknown_to_leader.clone(),
        }
    }

    fn problems(&self) -> Vec<Warning> {
        // A standby writes no history, so it does not matter whether it could.
        let history =
            self.reporter.history.problem().filter(|_| !self.context.election.is_standby());
        let own = (self.reload_error.clone().into_iter())
            .chain(history)
            .chain(self.reporter.webhook_problems())
            .chain(self.state_file.problem())
            .chain(self.removed_pools.problems());
        let labels = self.discovery_problems.iter().cloned().map(Warning::Labels);
        labels.chain(own.map(Warning::Instance)).collect()
    }

    fn on_request(&mut self, request: Request) {
        match request {
            Request::Status { reply } => {
                let status = self.control.status(self.now(), self.removed_pools.draining());
                // The control loop learns of a new role only in its next tick.
                _ = reply.send(Status { role: self.context.election.role(), ..status });
            }
            Request::Admission { pool, reply } => _ = reply.send(self.control.admission(&pool)),
            Request::SetOverride { pool, value, reply } => self.set_override(pool, value, reply),
            Request::Push { push, reply } => {
                let outcome = self.metric_feeds.custom.push(push.clone());
                if outcome.is_ok() {
                    self.gossip.share_push(push);
                }
                _ = reply.send(outcome);
            }
        }
    }

    /// Replies only once the override is on the disk, or has failed to get there.
    fn set_override(
        &mut self,
        pool: Option<String>,
        value: Option<Override>,
        reply: oneshot::Sender<Result<OverrideResults, OverrideError>>,
    ) {
        let pools = pool.map_or_else(|| self.control.pool_names(), |pool| vec![pool]);
        match self.control.set_override(self.now(), &pools, value) {
            Ok(outputs) => self.carry_out(Outputs { state_changed: false, ..outputs }),
            Err(error) => {
                _ = reply.send(Err(error));
                return;
            }
        }
        let leader_warning = self.election_status().silent_leader_warning();
        self.state_file.save(self.stored_state(), move |save_problem| {
            let warning = leader_warning.or(save_problem);
            let receipt = |pool| OverrideResult { pool, hold: value, warning: warning.clone() };
            _ = reply.send(Ok(OverrideResults { pools: pools.into_iter().map(receipt).collect() }));
        });
    }

    fn on_peer_update(&mut self, update: PeerUpdate) {
        match update {
            PeerUpdate::Overrides(table) => {
                let outputs = self.control.merge_overrides(self.now(), table);
                self.carry_out(outputs);
            }
            PeerUpdate::Push(push) => _ = self.metric_feeds.custom.push(push),
            PeerUpdate::PoolUnknownToLeader(pool) => self.pool_unknown_to_leader = pool,
        }
    }

    /// The new pools follow from the discovery task, which adds those of labels.
    fn on_reload(&mut self, outcome: Result<Settings, String>) {
        match outcome {
            Ok(settings) => {
                self.reload_error = None;
                self.control.set_project_settings(project_settings(&self.context, &settings));
                self.settings.send_replace(Arc::new(settings));
                self.configure_reporter(self.reporter.undelivered());
                self.add_settings_event(None, "the settings are reloaded");
            }
            Err(cause) => self.reload_error = Some(format!("the old settings stay: {cause}")),
        }
    }

    fn on_pools_update(&mut self, PoolsUpdate { settings, discovered }: PoolsUpdate) {
        if self.removed_pools.has_settings_file() {
            self.removed_pools.update(&settings.pools, &discovered.pools);
            self.save_state();
        }
        self.configure_pools(&discovered.pools);
        self.discovery_problems = [discovered.problems, discovered.failures].concat();
    }

    fn configure_pools(&mut self, pools: &[PoolSettings]) {
        self.control.set_pools(pools);
        for name in self.reconcilers.configure(pools) {
            if !self.removed_pools.known().contains_key(&name) {
                tracing::info!(pool = name, "no longer scaled, as its labels are gone or wrong");
            }
        }
        self.gossip.share_pools(self.control.pool_names());
        self.metric_feeds.configure(pools);
        self.pollers.configure(pools);
    }

    fn configure_reporter(&mut self, undelivered: UndeliveredEvents) {
        let settings = self.settings.borrow();
        self.reporter.history.set_retention(settings.history_retention);
        // A dry run must not page anyone.
        let webhooks = if self.context.dry_run { &[][..] } else { &settings.alerts.webhooks };
        self.reporter.set_webhooks(webhooks, undelivered);
    }

    fn add_settings_event(&mut self, pool: Option<&str>, text: &str) {
        let outputs = self.control.add_event(self.now(), EventKind::Settings, pool, text);
        self.carry_out(outputs);
    }

    fn housekeeping(&mut self) {
        for pool in self.removed_pools.take_drained() {
            let outputs = self.control.forget_override(self.now(), &pool);
            self.carry_out(outputs);
        }
        if self.has_unsaved_events() {
            self.save_state();
        }
    }

    fn has_unsaved_events(&self) -> bool {
        !self.state_file.has_saved(&self.reporter.undelivered())
    }

    fn stored_state(&self) -> StoredState {
        StoredState {
            overrides: self.control.overrides().clone(),
            known_pools: self.removed_pools.known().clone(),
            firing_alerts: self.control.firing_alerts(),
            undelivered: self.reporter.undelivered(),
        }
    }

    fn save_state(&self) {
        self.state_file.save(self.stored_state(), drop);
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if self.has_unsaved_events() {
            self.state_file.save_blocking(self.stored_state());
        }
        let outputs = self.control.checkpoint(self.now());
        self.carry_out(outputs);
    }
}
