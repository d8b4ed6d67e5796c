//! The state of all pools, and the calls that change it.

use std::{collections::BTreeMap, time::Duration};

use itertools::Itertools;

use super::{
    AlertKey, ElectionStatus, Inputs, Outputs, OverrideTable, PoolCheckpoint,
    alerts::{AlertCondition, Alerts},
    broker_health::BrokerHealth,
    limits::{ScaleRequest, apply_limits},
    outputs::OutputBuffer,
    overrides::Overrides,
    pool::{Instance, Pool},
    rule_metrics::{MeasuredPool, MetricSources, RuleQueues},
    shared_limit::SharedLimit,
    status::pool_status,
    unclaimed::UnclaimedCheckpoints,
    warnings::ActiveWarnings,
};
use crate::{
    config::{BrokerName, PoolSettings},
    measure::Estimator,
    model::{
        Admission, Alert, Decision, EventKind, Now, Override, OverrideError, Seconds, Status, Time,
        Warning,
    },
};

/// Alerts look at every pool, so they are evaluated about once a second and not in every tick. This
/// is a little under a second, so that jitter in the ticks does not delay it by one more tick.
const ALERT_INTERVAL: Seconds = 0.9;
const CHECKPOINT_INTERVAL: Seconds = 60.0;

/// The settings that belong to no single pool.
#[derive(Clone, Default)]
pub struct ProjectSettings {
    pub name: String,
    /// Decisions are made and recorded, but nobody acts on them.
    pub dry_run: bool,
    /// The limit that all pools share.
    pub max_workers: Option<u32>,
    /// How long a condition must last before its alert begins.
    pub alert_delay: Duration,
    /// Outputs only the desired states of a tick, and no history, scale events or alerts. That
    /// halves the time of a simulation, which keeps its own record.
    pub decisions_only: bool,
}

/// What an earlier run left behind.
#[derive(Default)]
pub struct SavedState {
    pub overrides: OverrideTable,
    pub firing_alerts: Vec<AlertKey>,
    /// By the name of the pool.
    pub checkpoints: BTreeMap<String, PoolCheckpoint>,
}

pub struct ControlLoop {
    project: ProjectSettings,
    /// Sorted by name.
    pools: Vec<Pool>,
    rule_queues: RuleQueues,
    brokers: BTreeMap<BrokerName, BrokerHealth>,
    election: ElectionStatus,
    overrides: Overrides,
    alerts: Alerts,
    /// The warnings that belong to no pool and no broker.
    warnings: ActiveWarnings,
    unclaimed_checkpoints: UnclaimedCheckpoints,
    last_tick: Now,
    alerts_evaluated_at: Time,
    checkpointed_at: Time,
    output: OutputBuffer,
}

impl ControlLoop {
    /// A loop without pools. [`set_pools`](Self::set_pools) adds them.
    pub fn new(now: Now, project: ProjectSettings, saved: SavedState) -> Self {
        let mut overrides = Overrides::default();
        overrides.merge(now, saved.overrides);
        Self {
            project,
            pools: Vec::new(),
            rule_queues: RuleQueues::default(),
            brokers: BTreeMap::new(),
            election: ElectionStatus::default(),
            overrides,
            alerts: Alerts::new(saved.firing_alerts),
            warnings: ActiveWarnings::default(),
            unclaimed_checkpoints: UnclaimedCheckpoints::new(now.time, saved.checkpoints),
            last_tick: now,
            alerts_evaluated_at: now.time,
            checkpointed_at: now.time,
            output: OutputBuffer::default(),
        }
    }

    pub fn set_project_settings(&mut self, project: ProjectSettings) {
        self.project = project;
    }

    /// A pool that keeps its name and its queues also keeps what it has learned, even if it is
    /// removed for a while.
    pub fn set_pools(&mut self, pools: &[PoolSettings]) {
        let mut previous: BTreeMap<_, _> =
            self.pools.drain(..).map(|pool| (pool.name.clone(), pool)).collect();
        let mut replaced = Vec::new();
        for settings in pools {
            let pool = match previous.remove(settings.name.as_str()) {
                Some(mut pool) if pool.settings.has_same_queues(settings) => {
                    pool.reconfigure(settings.clone());
                    pool
                }
                with_other_queues => {
                    replaced.extend(with_other_queues);
                    let mut pool = Pool::new(settings.clone());
                    if let Some(checkpoint) = self.unclaimed_checkpoints.take(settings) {
                        pool.restore(checkpoint);
                    }
                    pool
                }
            };
            self.pools.push(pool);
        }
        for removed in previous.into_values().chain(replaced) {
            self.output.record(removed.checkpoint_record(self.last_tick));
            self.unclaimed_checkpoints.insert(
                self.last_tick.time,
                &removed.name,
                removed.checkpoint(),
            );
        }
        self.pools.sort_by(|a, b| a.name.cmp(&b.name));
        self.rule_queues.configure(pools);
    }

    /// For when a pool turns out to have workers whose consumers were taken for external ones.
    pub fn reattribute_consumers(&mut self, name: &str) {
        if let Some(pool) = self.pools.iter_mut().find(|pool| *pool.name == *name)
            && pool.observer.estimator.metrics().external_workers > 0.0
        {
            pool.observer.estimator.reset();
        }
    }

    /// Takes the pools of one broker from its latest poll to their desired states.
    pub fn tick(&mut self, now: Now, inputs: &Inputs) -> Outputs {
        self.last_tick = now;
        self.update_role(now, inputs.election);
        let health = self.brokers.entry(inputs.broker.clone()).or_default();
        health.update(now, inputs.update, &mut self.output);
        self.expire_overrides(now);

        // All pools are measured before any decides, because a rule may look at another pool.
        self.measure(now, inputs);
        let requests = self.collect_requests(now, inputs);
        let shared_limit = self.shared_limit(inputs);
        let decisions = apply_limits(requests, shared_limit);
        self.apply_decisions(now, inputs.broker, decisions);

        if !self.project.decisions_only {
            self.report(now, inputs);
        }
        self.output.take()
    }

    /// Brings the history, the warnings, the alerts and the checkpoints up to date.
    fn report(&mut self, now: Now, inputs: &Inputs) {
        let instance = self.instance();
        for pool in self.pools.iter_mut().filter(|pool| pool.settings.broker == *inputs.broker) {
            pool.report(now, instance, &mut self.output);
        }
        self.update_warnings(now, inputs.problems);
        if now.time - self.alerts_evaluated_at >= ALERT_INTERVAL {
            self.update_alerts(now);
        }
        if now.time - self.checkpointed_at >= CHECKPOINT_INTERVAL {
            self.record_checkpoints(now);
            self.evict_removed_pools(now);
        }
    }

    fn evict_removed_pools(&mut self, now: Now) {
        self.unclaimed_checkpoints.evict(now.time);
        for name in self.overrides.abandoned(now.time, |name| find(&self.pools, name).is_some()) {
            if self.overrides.get(&name).is_none() {
                self.overrides.remove(&name);
                self.output.mark_state_changed();
            } else if !self.election.is_standby() {
                // A standby leaves this to the leader, which may still have the pool.
                self.overrides.set(now, &name, None);
                let text = "resumed, as the pool has been gone for a week";
                self.output.emit(now, EventKind::Operator, Some(&name), text);
                self.output.mark_state_changed();
            }
        }
    }

    fn update_role(&mut self, now: Now, election: &ElectionStatus) {
        self.output.standby = election.is_standby();
        if let Some(text) = election.describe_change(&self.election) {
            self.output.emit(now, EventKind::Leader, None, text);
        }
        self.election.clone_from(election);
    }

    fn expire_overrides(&mut self, now: Now) {
        for pool in self.overrides.expire(now.time) {
            self.output.emit(now, EventKind::Operator, Some(&pool), "resumed, as the time is up");
            self.output.mark_state_changed();
        }
    }

    fn measure(&mut self, now: Now, inputs: &Inputs) {
        for pool in self.pools.iter_mut().filter(|pool| pool.settings.broker == *inputs.broker) {
            let engine = inputs.engines.get(&*pool.name).cloned().unwrap_or_default();
            pool.measure(now, inputs.update, engine);
        }
        self.rule_queues.observe(now, inputs.broker, inputs.update);
    }

    /// One request for each of the broker's pools that is ready to decide, in name order.
    fn collect_requests(&mut self, now: Now, inputs: &Inputs) -> Vec<ScaleRequest> {
        let instance = self.instance();
        let mut requests = Vec::new();
        for index in 0..self.pools.len() {
            // The split lets one pool change while its rules read the metrics of the others.
            let (earlier, rest) = self.pools.split_at_mut(index);
            let (pool, later) = rest.split_first_mut().expect("the index is in range");
            if pool.settings.broker != *inputs.broker {
                continue;
            }
            let find_pool = |name: &str| {
                let other = find(earlier, name).or_else(|| find(later, name))?;
                Some(MeasuredPool { settings: &other.settings, observer: &other.observer })
            };
            let sources = MetricSources {
                rule_queues: &self.rule_queues,
                non_broker_metrics: inputs.non_broker_metrics,
                find_pool: &find_pool,
            };
            let operator_override = self.overrides.get(&pool.name);
            requests.extend(pool.request(now, index, instance, operator_override, &sources));
        }
        requests
    }

    /// The shared limit for this tick. Pools of other brokers keep their last claim. The workers of
    /// pools that are not ready, or are being removed, are reserved.
    fn shared_limit(&self, inputs: &Inputs) -> Option<SharedLimit> {
        let max_workers = self.project.max_workers?;
        let mut limit = SharedLimit { max_workers, reserved: 0, last_claims: Vec::new() };
        for (index, pool) in self.pools.iter().enumerate() {
            let is_ready = pool.is_ready(self.instance());
            if is_ready && pool.settings.broker == *inputs.broker {
                continue;
            }
            match pool.last_claim(index) {
                Some(claim) if is_ready => limit.last_claims.push(claim),
                _ => limit.reserved = limit.reserved.saturating_add(pool.possible_workers()),
            }
        }
        for workers in inputs.removed_pool_workers {
            limit.reserved = limit.reserved.saturating_add(workers.unwrap_or(max_workers));
        }
        Some(limit)
    }

    /// `decisions` are in the order of [`collect_requests`](Self::collect_requests).
    fn apply_decisions(&mut self, now: Now, broker: &BrokerName, decisions: Vec<Decision>) {
        let instance = self.instance();
        let ready = self
            .pools
            .iter_mut()
            .filter(|pool| pool.settings.broker == *broker && pool.is_ready(instance));
        for (pool, decision) in ready.zip_eq(decisions) {
            pool.apply(now, decision, instance, &mut self.output);
        }
    }

    fn update_warnings(&mut self, now: Now, problems: &[Warning]) {
        let mut warnings = problems.to_vec();
        warnings
            .extend(self.election.problems(&self.project.name).into_iter().map(Warning::Instance));
        self.warnings.update(now, None, warnings, &mut self.output);
    }

    fn update_alerts(&mut self, now: Now) {
        self.alerts_evaluated_at = now.time;
        let mut conditions = BTreeMap::new();
        for pool in &self.pools {
            for alert in Alert::ALL {
                let condition = pool.alert_condition(alert);
                if !matches!(condition, AlertCondition::Clear) {
                    conditions.insert((Some(pool.settings.name.clone()), alert), condition);
                }
            }
        }
        if let Some(cause) = self.any_outage() {
            conditions.insert((None, Alert::MetricsLost), AlertCondition::Met(cause.into()));
        }
        let delay = self.project.alert_delay.as_secs_f64();
        self.alerts.update(now, delay, conditions, &mut self.output);
    }

    fn record_checkpoints(&mut self, now: Now) {
        self.checkpointed_at = now.time;
        for pool in &self.pools {
            self.output.record(pool.checkpoint_record(now));
        }
    }

    /// Outputs what every pool has learned, for when queuepace stops.
    pub fn checkpoint(&mut self, now: Now) -> Outputs {
        self.record_checkpoints(now);
        self.output.take()
    }

    /// Outputs an event about something that happened outside the loop.
    pub fn add_event(
        &mut self,
        now: Now,
        kind: EventKind,
        pool: Option<&str>,
        text: &str,
    ) -> Outputs {
        self.output.emit(now, kind, pool, text);
        self.output.take()
    }

    /// Pauses these pools, sets their worker count or, with `None`, resumes them. If that is
    /// rejected for any of the pools, none is changed.
    pub fn set_override(
        &mut self,
        now: Now,
        pools: &[String],
        value: Option<Override>,
    ) -> Result<Outputs, OverrideError> {
        for name in pools {
            self.check_override(name, value)?;
        }
        for name in pools {
            let is_change = value != self.overrides.get(name);
            self.overrides.set(now, name, value);
            if is_change {
                self.announce_override(now, name);
            }
        }
        self.output.mark_state_changed();
        Ok(self.output.take())
    }

    /// Takes over the operator actions that another instance knows and this one does not.
    pub fn merge_overrides(&mut self, now: Now, mut table: OverrideTable) -> Outputs {
        // Otherwise two instances would hand each other the entries that they have evicted.
        table.retain(|name, entry| {
            entry.value.is_some() || self.has_pool(name) || self.overrides().contains_key(name)
        });
        for name in self.overrides.merge(now, table) {
            self.announce_override(now, &name);
            self.output.mark_state_changed();
        }
        self.output.take()
    }

    /// Ends the override of a removed pool, so that a later pool of that name does not inherit it.
    pub fn forget_override(&mut self, now: Now, pool: &str) -> Outputs {
        if self.overrides.get(pool).is_some() {
            self.overrides.set(now, pool, None);
        }
        self.output.mark_state_changed();
        self.output.take()
    }

    fn check_override(&self, name: &str, value: Option<Override>) -> Result<(), OverrideError> {
        let pool = find(&self.pools, name).ok_or_else(|| OverrideError::NoPool(name.into()))?;
        let max = pool.profile().max.min(self.project.max_workers.unwrap_or(u32::MAX));
        match value {
            Some(Override { workers: Some(count), above_max: false, .. }) if count > max => {
                Err(OverrideError::Invalid(format!(
                    "{count} is above the maximum of {max}: ask for fewer, or add --above-max \
                     (`above_max` in the API)"
                )))
            }
            _ => Ok(()),
        }
    }

    fn announce_override(&mut self, now: Now, name: &str) {
        let value = self.overrides.get(name);
        if let Some(Override { workers: None, .. }) = value
            && let Some(pool) = find(&self.pools, name)
        {
            // A pause takes effect at once, without waiting for the next tick.
            self.output.set_desired_state(pool.update(None));
        }
        let text = value.map_or("resumed".into(), |value| value.to_string());
        self.output.emit(now, EventKind::Operator, Some(name), text);
    }

    pub fn overrides(&self) -> &OverrideTable {
        self.overrides.table()
    }

    pub fn is_paused(&self, pool: &str) -> bool {
        self.overrides.get(pool).is_some_and(|value| value.workers.is_none())
    }

    pub fn firing_alerts(&self) -> Vec<AlertKey> {
        self.alerts.firing().cloned().collect()
    }

    pub fn has_pool(&self, name: &str) -> bool {
        find(&self.pools, name).is_some()
    }

    pub fn pool_names(&self) -> Vec<String> {
        self.pools.iter().map(|pool| pool.settings.name.clone()).collect()
    }

    /// A pool's last decision. `None` before its first, and if there is no such pool.
    pub fn decision(&self, pool: &str) -> Option<&Decision> {
        find(&self.pools, pool)?.decision()
    }

    pub fn estimator(&self, pool: &str) -> Option<&Estimator> {
        Some(&find(&self.pools, pool)?.observer.estimator)
    }

    /// `None` if there is no such pool.
    pub fn admission(&self, pool: &str) -> Option<Admission> {
        find(&self.pools, pool).map(Pool::admission)
    }

    /// `removed` are the pools that have left the settings and are being drained.
    pub fn status(&self, now: Now, removed: Vec<String>) -> Status {
        let pools = self.pools.iter().map(|pool| {
            let broker = self.brokers.get(&pool.settings.broker);
            let broker_warnings = broker.into_iter().flat_map(|broker| broker.warnings.iter());
            pool_status(pool, broker_warnings, self.alerts_of(pool), self.overrides.get(&pool.name))
        });
        let broker_warnings = self.brokers.values().flat_map(|broker| broker.warnings.iter());
        Status {
            project: self.project.name.clone(),
            at: now.wall,
            dry_run: self.project.dry_run,
            role: self.election.role,
            pools: pools.collect(),
            removed,
            warnings: broker_warnings.chain(self.warnings.iter()).map(Warning::to_string).collect(),
        }
    }

    /// A pool's own alerts, and the project's alert for a lost broker unless that is another one.
    fn alerts_of(&self, pool: &Pool) -> Vec<Alert> {
        let own_broker = self.brokers.get(&pool.settings.broker);
        let only_others_lost =
            self.any_outage().is_some() && own_broker.and_then(BrokerHealth::outage).is_none();
        let is_firing = |alert: &Alert| {
            self.alerts.is_firing(Some(&pool.name), *alert)
                || !only_others_lost && self.alerts.is_firing(None, *alert)
        };
        Alert::ALL.into_iter().filter(is_firing).collect()
    }

    /// Why a broker is lost, if any is.
    fn any_outage(&self) -> Option<&str> {
        self.brokers.values().find_map(BrokerHealth::outage)
    }

    fn instance(&self) -> Instance {
        Instance {
            dry_run: self.project.dry_run,
            decisions_only: self.project.decisions_only,
            role: self.election.role,
        }
    }
}

/// `pools` are sorted by name.
fn find<'a>(pools: &'a [Pool], name: &str) -> Option<&'a Pool> {
    let index = pools.binary_search_by(|pool| (*pool.name).cmp(name)).ok()?;
    Some(&pools[index])
}
