//! Feeds the control loop with what the background tasks report, and carries out its outputs.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use tokio::{
    sync::{mpsc, oneshot, watch},
    time::{Instant, MissedTickBehavior, interval},
};

use super::{
    context::TaskContext,
    discovery::PoolsUpdate,
    gossip::{Gossip, PeerUpdate},
    handover::{Abilities, Ability, Handover},
    metric_feeds::MetricFeeds,
    peers::Peers,
    pollers::{PollResult, Pollers},
    reconcilers::Reconcilers,
    removed_pools::{DrainEvent, RemovedPools},
    state_file::{StateFile, StoredState},
    tasks::BackgroundTasks,
};
use crate::{
    api::{OverrideResult, OverrideResults, Request},
    config::{BrokerName, PoolSettings, Settings},
    control::{
        ControlLoop, ElectionStatus, Inputs, Outputs, PoolCheckpoint, ProjectSettings, SavedState,
    },
    model::{EventKind, Now, Override, OverrideError, Role, Status, Time, Warning},
    report::{Reporter, UndeliveredEvents, log},
    supervisor::Supervisor,
};

const HOUSEKEEPING_INTERVAL: Duration = Duration::from_secs(1);
/// How often a failed write of the state file is tried again.
const SAVE_RETRY_INTERVAL: Duration = Duration::from_mins(1);

pub(super) struct Daemon {
    pub control: ControlLoop,
    pub context: Arc<TaskContext>,
    pub started_at: Instant,
    pub settings: watch::Sender<Arc<Settings>>,
    /// Those of the settings, and those that have been discovered.
    pub pools: Vec<PoolSettings>,
    /// Supervises the event loop itself.
    pub supervisor: Supervisor,
    pub tasks: BackgroundTasks,
    pub pollers: Pollers,
    pub reconcilers: Reconcilers,
    pub metric_feeds: MetricFeeds,
    pub removed_pools: RemovedPools,
    pub gossip: Gossip,
    pub peers: Peers,
    pub handover: Handover,
    pub reporter: Reporter,
    pub state_file: StateFile,
    pub faults: KnownFaults,
}

/// The faults that the background tasks have reported, for as long as they last.
#[derive(Default)]
pub(super) struct KnownFaults {
    /// What is wrong with the services' labels.
    labels: Vec<String>,
    /// Why an engine could not be searched for them.
    discovery: Vec<String>,
    /// Why the settings file was last rejected, until it is accepted again.
    reload: Option<String>,
    pool_unknown_to_leader: Option<String>,
    lost_brokers: BTreeSet<BrokerName>,
}

/// Everything that the event loop waits for.
pub(super) struct Inbox {
    pub polls: mpsc::Receiver<PollResult>,
    pub peer_updates: mpsc::Receiver<PeerUpdate>,
    pub pools_updates: mpsc::Receiver<PoolsUpdate>,
    pub reloads: mpsc::Receiver<Result<Settings, String>>,
    pub drain_events: mpsc::UnboundedReceiver<DrainEvent>,
    pub requests: mpsc::Receiver<Request>,
}

pub(super) fn project_settings(context: &TaskContext, settings: &Settings) -> ProjectSettings {
    ProjectSettings {
        name: context.project.clone(),
        dry_run: context.dry_run,
        max_workers: settings.max_workers,
        alert_delay: settings.alerts.after,
        decisions_only: false,
    }
}

impl Daemon {
    /// Runs until it is dropped.
    pub async fn handle_events(&mut self, inbox: &mut Inbox) {
        let [mut housekeeping, mut save_retry] =
            [HOUSEKEEPING_INTERVAL, SAVE_RETRY_INTERVAL].map(|period| {
                let mut timer = interval(period);
                timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
                timer
            });
        loop {
            tokio::select! {
                biased;
                Some(update) = inbox.peer_updates.recv() => self.on_peer_update(update),
                Some(outcome) = inbox.reloads.recv() => self.on_reload(outcome),
                Some(update) = inbox.pools_updates.recv() => self.on_pools_update(update),
                Some(DrainEvent { pool, text }) = inbox.drain_events.recv() => {
                    self.add_event(EventKind::Settings, Some(&pool), &text);
                }
                _ = housekeeping.tick() => self.housekeeping(),
                _ = save_retry.tick(), if self.state_file.problem().is_some() => self.save_state(),
                Some(result) = inbox.polls.recv() => self.on_poll(result),
                Some(request) = inbox.requests.recv() => self.on_request(request),
            }
        }
    }

    /// Replaces the control loop after a panic, which may have left it half updated.
    pub fn restart_control_loop(&mut self, checkpoints: BTreeMap<String, PoolCheckpoint>) {
        let saved = SavedState {
            overrides: self.control.overrides().clone(),
            firing_alerts: self.control.firing_alerts(),
            checkpoints,
        };
        let project = project_settings(&self.context, &self.settings.borrow());
        self.control = ControlLoop::new(self.now(), project, saved);
        self.control.set_pools(&self.pools);
    }

    fn now(&self) -> Now {
        Now {
            time: Time::START + self.started_at.elapsed().as_secs_f64(),
            wall: (self.context.connections.wall_clock)(),
        }
    }

    /// Runs one tick of the control loop.
    fn on_poll(&mut self, PollResult { broker, update }: PollResult) {
        if update.snapshot().is_some() {
            self.faults.lost_brokers.remove(&broker);
        } else {
            self.faults.lost_brokers.insert(broker.clone());
        }
        let mut engines = self.reconcilers.statuses(&broker);
        for pool in self.peers.add_remote_workers(&mut engines) {
            self.control.reattribute_consumers(&pool);
        }
        let is_scaled = |pool: &str| self.control.has_pool(pool);
        let inputs = Inputs {
            broker: &broker,
            update: &update,
            engines: &engines,
            non_broker_metrics: &self.metric_feeds.latest(),
            election: &self.election_status(),
            removed_pool_workers: &self.removed_pools.remaining_workers(is_scaled),
            problems: &self.problems(),
        };
        let outputs = self.control.tick(self.now(), &inputs);
        self.carry_out(outputs);
        // Once for all brokers is enough.
        if broker.is_none() {
            self.share_report();
        }
    }

    fn carry_out(&mut self, outputs: Outputs) {
        for update in &outputs.desired_states {
            let local = self.reconcilers.workers(&update.pool);
            let is_paused = self.control.is_paused(&update.pool);
            let instructions = self.peers.instructions(update, local.as_deref(), is_paused);
            self.reconcilers.instruct(&update.pool, instructions);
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
            pool_unknown_to_leader: self.faults.pool_unknown_to_leader.clone(),
        }
    }

    fn problems(&self) -> Vec<Warning> {
        // A standby writes no history, so it does not matter whether it could.
        let history =
            self.reporter.history.problem().filter(|_| !self.context.election.is_standby());
        let own = (self.faults.reload.clone().into_iter())
            .chain(history)
            .chain(self.reporter.webhook_problems())
            .chain(self.state_file.problem())
            .chain(self.state_file.load_warning())
            .chain(log::problem())
            .chain(self.supervisor.problem())
            .chain(self.tasks.problems())
            .chain(self.removed_pools.problems());
        let labels = self.faults.labels.iter().chain(&self.faults.discovery).cloned();
        labels.map(Warning::Labels).chain(own.map(Warning::Instance)).collect()
    }

    fn on_request(&mut self, request: Request) {
        match request {
            Request::Status { reply } => {
                let status = self.control.status(self.now(), self.removed_pools.draining());
                // The control loop learns of a new role only in its next tick.
                _ = reply.send(Status { role: self.context.election.role(), ..status });
            }
            Request::Health { reply } => {
                let is_stuck =
                    self.tasks.essential_task_is_crash_looping() || self.reconcilers.any_is_stuck();
                _ = reply.send(!is_stuck);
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
            PeerUpdate::PoolUnknownToLeader(pool) => self.faults.pool_unknown_to_leader = pool,
            PeerUpdate::Report(report) => self.peers.receive(report),
        }
    }

    fn abilities(&self) -> Abilities {
        // The default broker has the leader lock.
        let cannot_lead = self.faults.lost_brokers.contains(&None)
            || self.tasks.essential_task_is_crash_looping();
        let ability = |pool: &PoolSettings| {
            let on_engine = self.reconcilers.ability(&pool.name);
            if cannot_lead {
                Ability::Unable
            } else if self.faults.lost_brokers.contains(&pool.broker) {
                on_engine.min(Ability::Limited)
            } else {
                on_engine
            }
        };
        self.pools.iter().map(|pool| (pool.name.clone(), ability(pool))).collect()
    }

    fn share_report(&self) {
        let is_needed = match self.context.election.role() {
            Some(Role::Standby) => true,
            Some(Role::Leader) => self.peers.any(),
            _ => false,
        };
        let report = is_needed.then(|| self.peers.own_report(&self.reconcilers, self.abilities()));
        self.gossip.share_report(report);
    }

    fn give_way_to_better_standby(&mut self) {
        let election = &self.context.election;
        let mut better = Vec::new();
        if self.peers.any() {
            better =
                self.peers.better_standbys(&self.abilities(), !self.faults.discovery.is_empty());
        }
        election.set_outranked(!better.is_empty());
        let is_leader = election.role() == Some(Role::Leader);
        if self.handover.is_due(if is_leader { &better } else { &[] }) {
            election.request_step_down();
            let text = "this instance steps down, as it cannot scale a pool that a standby can";
            self.add_event(EventKind::Leader, None, text);
        }
    }

    /// The new pools follow from the discovery task, which adds those of labels.
    fn on_reload(&mut self, outcome: Result<Settings, String>) {
        match outcome {
            Ok(settings) => {
                self.faults.reload = None;
                self.control.set_project_settings(project_settings(&self.context, &settings));
                self.settings.send_replace(Arc::new(settings));
                self.configure_reporter(self.reporter.undelivered());
                self.add_event(EventKind::Settings, None, "the settings are reloaded");
            }
            Err(cause) => self.faults.reload = Some(format!("the old settings stay: {cause}")),
        }
    }

    fn on_pools_update(&mut self, PoolsUpdate { settings, discovered }: PoolsUpdate) {
        if self.removed_pools.has_settings_file() {
            self.removed_pools.update(&settings.pools, &discovered.pools);
            self.save_state();
        }
        self.configure_pools(&discovered.pools);
        self.faults.labels = discovered.problems;
        self.faults.discovery = discovered.failures;
    }

    pub fn configure_pools(&mut self, pools: &[PoolSettings]) {
        self.pools = pools.into();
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

    pub fn configure_reporter(&mut self, undelivered: UndeliveredEvents) {
        let settings = self.settings.borrow();
        self.reporter.history.set_retention(settings.history_retention);
        // A dry run must not page anyone.
        let webhooks = if self.context.dry_run { &[][..] } else { &settings.alerts.webhooks };
        self.reporter.set_webhooks(webhooks, undelivered);
    }

    fn add_event(&mut self, kind: EventKind, pool: Option<&str>, text: &str) {
        let outputs = self.control.add_event(self.now(), kind, pool, text);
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
        self.peers.evict(|pool| self.control.has_pool(pool));
        self.give_way_to_better_standby();
        self.share_report();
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
