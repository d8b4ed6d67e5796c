//! One pool's part of a tick: measure, request a worker count, and act on the decision.

use std::sync::Arc;

use itertools::Itertools;

use super::{
    BrokerUpdate, DesiredStateUpdate, EngineStatus, PoolCheckpoint, PoolScaler,
    alerts::AlertCondition,
    limits::{self, Constraints, ScaleRequest},
    outputs::OutputBuffer,
    recorder::{HistoryRecorder, PoolSample, SlaMiss},
    rule_metrics::{MeasuredPool, MetricSources},
    scale_event::OpenScaleEvent,
    shared_limit::Claim,
    warnings::ActiveWarnings,
};
use crate::{
    config::{PoolSettings, Profile},
    decide::DecisionInput,
    measure::{Estimator, QueueObserver},
    model::{
        Admission, Alert, CriticalTimeSource, Decision, DesiredState, Event, EventKind, Fleet,
        HistoryRecord, InFlightStats, Limit, Now, ObservedWorkers, Override, Role, ScaleOutcome,
        Seconds, SignalResponse, Warning, WorkerWarning,
    },
};

/// The estimate of critical time is too coarse for an SLA with a lower limit than this.
const ESTIMATE_RESOLUTION: Seconds = 1.0;

/// What applies to all pools of this instance.
#[derive(Clone, Copy)]
pub(super) struct Instance {
    pub dry_run: bool,
    pub decisions_only: bool,
    pub role: Option<Role>,
}

pub(super) struct Pool {
    pub name: Arc<str>,
    pub settings: PoolSettings,
    pub observer: QueueObserver,
    pub recorder: HistoryRecorder,
    pub warnings: ActiveWarnings,
    scaler: PoolScaler,
    engine: EngineStatus,
    /// The totals of `engine.workers`. `None` until the engine has listed the workers.
    fleet: Option<Fleet>,
    /// Why metrics that the rules need are missing in this tick.
    metric_warnings: Vec<Warning>,
    open_scale_event: Option<OpenScaleEvent>,
    signal_response: SignalResponse,
    /// The ids of the observed exits that have had their event.
    recorded_exits: Vec<u64>,
}

impl Pool {
    pub fn new(settings: PoolSettings) -> Self {
        Self {
            name: settings.name.as_str().into(),
            observer: QueueObserver::default(),
            recorder: HistoryRecorder::default(),
            warnings: ActiveWarnings::default(),
            scaler: PoolScaler::new(settings.policy.clone()),
            engine: EngineStatus::default(),
            fleet: None,
            metric_warnings: Vec::new(),
            open_scale_event: None,
            signal_response: SignalResponse::Unknown,
            recorded_exits: Vec::new(),
            settings,
        }
    }

    /// Switches to new settings for the same queues, and keeps what has been learned.
    pub fn reconfigure(&mut self, settings: PoolSettings) {
        if settings != self.settings {
            self.scaler.decider.set_policy(settings.policy.clone());
            self.settings = settings;
        }
    }

    pub fn checkpoint(&self) -> PoolCheckpoint {
        let estimator = self.observer.estimator.checkpoint();
        PoolCheckpoint::new(
            self.settings.queues.clone(),
            estimator,
            self.scaler.decider.checkpoint(),
            self.signal_response,
        )
    }

    pub fn restore(&mut self, checkpoint: PoolCheckpoint) {
        self.signal_response = checkpoint.signal_response;
        if checkpoint.queues == self.settings.queues {
            self.observer.estimator.restore(checkpoint.estimator);
            self.scaler.decider.restore(checkpoint.controllers);
        }
    }

    /// Updates the metrics from what the broker and the engine show.
    pub fn measure(&mut self, now: Now, update: &BrokerUpdate, engine: EngineStatus) {
        if engine.workers.is_some() && self.engine.workers.is_none() {
            // Until the engine has listed them, our workers count as other people's consumers.
            self.observer.estimator.reset();
        }
        let retired = |engine: &EngineStatus| engine.workers.as_ref().map_or(0, |it| it.retired);
        let newly_retired = retired(&engine).saturating_sub(retired(&self.engine));
        self.observer.estimator.record_retired_workers(newly_retired);
        let consumers_per_worker = engine.workers.as_ref().and_then(|it| it.consumers_per_worker);
        self.observer.estimator.set_consumers_per_worker(consumers_per_worker);
        self.fleet = engine.workers.as_deref().map(ObservedWorkers::fleet);
        self.engine = engine;
        self.observer.observe(
            now,
            &self.settings.queues,
            self.settings.timing_source.as_ref(),
            update.snapshot(),
            self.fleet.unwrap_or_default(),
        );
        if self.starts_are_disturbed() {
            self.observer.estimator.discard_start_timings();
        }
    }

    /// Whether a fault may be delaying starts, which then say nothing about the start-up time.
    fn starts_are_disturbed(&self) -> bool {
        self.observer.metrics().is_none()
            || self.observer.queue_missing()
            || self.engine.error.is_some()
            || self.engine.unresponsive
            || self.observed().is_some_and(|it| it.warnings.iter().any(WorkerWarning::is_failure))
            || self.observed().is_some_and(|observed| observed.start_is_stuck)
            || self.no_worker_consumes()
    }

    /// Gets the policy's recommendation. `None` while too little is known to decide.
    pub fn request(
        &mut self,
        now: Now,
        pool_index: usize,
        instance: Instance,
        operator_override: Option<Override>,
        sources: &MetricSources,
    ) -> Option<ScaleRequest> {
        let is_ready = self.is_ready(instance);
        let rule_samples = sources
            .samples_for(MeasuredPool { settings: &self.settings, observer: &self.observer });
        self.metric_warnings = rule_samples.warnings;
        if !is_ready {
            return None;
        }
        let input = DecisionInput {
            now,
            fleet: self.fleet?,
            metrics: self.observer.metrics(),
            rule_samples: &rule_samples.samples,
            stopped: self.engine.workers.as_ref()?.stopped,
            queue_missing: self.observer.queue_missing(),
        };
        let ScaleRequest { recommendation, constraints } = self.scaler.request(&input);
        let constraints = Constraints {
            standby: instance.role == Some(Role::Standby),
            operator_override,
            broker_lost: self.observer.broker_lost(),
            // The last known value, even if stale: an operator's count must not delete the queue.
            auto_delete: self.observer.estimator.metrics().auto_delete,
            ..self.with_shared_limit_inputs(pool_index, constraints)
        };
        Some(ScaleRequest { recommendation, constraints })
    }

    /// Whether the role, the workers and the queues are all known, or known to be unreadable.
    pub fn is_ready(&self, instance: Instance) -> bool {
        let knows_role = instance.dry_run || instance.role.is_some();
        knows_role && self.fleet.is_some() && !self.observer.is_pending()
    }

    fn with_shared_limit_inputs(&self, pool_index: usize, constraints: Constraints) -> Constraints {
        Constraints {
            pool_index,
            priority: self.settings.priority,
            fleet: self.fleet.unwrap_or_default(),
            last_count_for_engine: self.decision().map_or(0, Decision::count_for_engine),
            metrics_stale: self.observer.metrics().is_none(),
            ..constraints
        }
    }

    /// The pool's claim on the shared limit between its own ticks.
    pub fn last_claim(&self, pool_index: usize) -> Option<Claim> {
        let constraints = self.with_shared_limit_inputs(pool_index, Constraints::default());
        Some(limits::claim(self.decision()?, &constraints))
    }

    /// The most workers that the pool may have, for when it has no claim on the shared limit.
    pub fn possible_workers(&self) -> u32 {
        match self.fleet {
            Some(fleet) => fleet.size() + fleet.draining,
            None => self.settings.policy.default_profile.max,
        }
    }

    /// Stores the decision, and outputs the desired state and the events for it.
    pub fn apply(
        &mut self,
        now: Now,
        decision: Decision,
        instance: Instance,
        output: &mut OutputBuffer,
    ) {
        let fleet = self.fleet.unwrap_or_default();
        if decision.mode.is_passive() {
            output.set_desired_state(self.update(None));
        } else {
            output.set_desired_state(self.update(Some(self.desired_state(&decision, instance))));
            let previous_count = self.decision().map_or(fleet.size(), |last| last.desired);
            if previous_count != decision.desired && !instance.decisions_only {
                self.emit_scale_event(now, previous_count, &decision, instance, output);
            }
        }
        let default_profile = &self.settings.policy.default_profile.name;
        if decision.profile != *self.decision().map_or(default_profile, |last| &last.profile) {
            let text = format!("profile `{}` is now in force", decision.profile);
            output.emit(now, EventKind::Profile, Some(&self.name), text);
        }
        self.scaler.commit(now.time, fleet, decision);
    }

    /// The update for the pool's reconciler.
    pub fn update(&self, desired: Option<DesiredState>) -> DesiredStateUpdate {
        let activity = self.observer.fresh().map(Estimator::activity);
        DesiredStateUpdate { pool: self.name.clone(), desired, activity }
    }

    fn desired_state(&self, decision: &Decision, instance: Instance) -> DesiredState {
        let metrics = self.observer.metrics();
        let fleet = self.fleet.unwrap_or_default();
        // Without the lock, another instance may be the leader by now, and may know better.
        let may_have_lost_lead = instance.role == Some(Role::CutOff);
        let needs_in_flight_stats =
            self.engine_manages_replicas() && decision.desired < fleet.size();
        DesiredState {
            count: decision.count_for_engine(),
            max: decision.max,
            min: decision.min,
            signal_response: self.signal_response,
            idle: metrics.is_some_and(|metrics| metrics.is_idle()),
            scale_in_blocked: may_have_lost_lead || metrics.is_none(),
            in_flight: metrics.filter(|_| needs_in_flight_stats).map(InFlightStats::of),
        }
    }

    fn emit_scale_event(
        &mut self,
        now: Now,
        from: u32,
        decision: &Decision,
        instance: Instance,
        output: &mut OutputBuffer,
    ) {
        self.close_scale_event(output);
        if decision.desired > from {
            self.recorder.totals.scaled_out += 1;
        } else {
            self.recorder.totals.scaled_in += 1;
        }
        let mut event = Event {
            from: Some(from),
            to: Some(decision.desired),
            reasons: decision.reasons.iter().map(ToString::to_string).collect(),
            ..output.new_event(now, EventKind::Scale, Some(&self.name), "")
        };
        if instance.dry_run {
            event.outcome = Some(ScaleOutcome::DryRun);
        } else if let Some(observed) = &self.engine.workers {
            self.open_scale_event = Some(OpenScaleEvent::new(event.clone(), observed));
        }
        output.emit_event(event);
    }

    /// Records the outcome of the last scale event, if it has none yet.
    fn close_scale_event(&mut self, output: &mut OutputBuffer) {
        if let Some(observed) = &self.engine.workers
            && let Some(open) = self.open_scale_event.take()
        {
            output.record(HistoryRecord::Event(Box::new(open.close(observed))));
        }
    }

    /// Updates the history and the warnings, whether or not there was a decision.
    pub fn report(&mut self, now: Now, instance: Instance, output: &mut OutputBuffer) {
        if let (Some(open), Some(observed)) = (&self.open_scale_event, self.observed())
            && open.is_reached(observed)
        {
            self.close_scale_event(output);
        }
        self.record_exits(now, output);
        let sample = PoolSample {
            metrics: self.observer.metrics(),
            fleet: self.fleet,
            decision: self.scaler.decision.as_ref(),
        };
        self.recorder.add(now, &self.name, sample, output);
        let warnings = self.current_warnings(instance);
        self.warnings.update(now, Some(&self.name), warnings, output);
    }

    /// Emits an event for each new unclean exit, and saves at once what the exits have shown.
    fn record_exits(&mut self, now: Now, output: &mut OutputBuffer) {
        let Some(observed) = self.engine.workers.clone() else { return };
        for exit in &observed.unclean_exits {
            if !self.recorded_exits.contains(&exit.id) {
                output.emit(now, EventKind::Exit, Some(&self.name), exit);
            }
        }
        self.recorded_exits = observed.unclean_exits.iter().map(|exit| exit.id).collect();

        if ![SignalResponse::Unknown, self.signal_response].contains(&observed.signal_response) {
            self.signal_response = observed.signal_response;
            output.record(self.checkpoint_record(now));
        }
    }

    pub fn checkpoint_record(&self, now: Now) -> HistoryRecord {
        let json = self.checkpoint().to_json();
        HistoryRecord::Learned { pool: self.settings.name.clone(), at: now.wall.timestamp(), json }
    }

    fn current_warnings(&mut self, instance: Instance) -> Vec<Warning> {
        let mut warnings: Vec<_> = self.observer.warnings().collect();
        if let Some(observed) = self.observed() {
            warnings.extend(observed.warnings.iter().cloned().map(Warning::Workers));
        }
        let is_scaling =
            !instance.dry_run && self.decision().is_some_and(|it| !it.mode.is_passive());
        if is_scaling && self.no_worker_consumes() {
            let within = self.settings.start_timeout;
            warnings.push(Warning::Workers(WorkerWarning::NoneConsuming { within }));
        }
        if let Some(error) = &self.engine.error {
            warnings.push(Warning::Workers(WorkerWarning::Engine(error.clone())));
        }
        warnings.append(&mut self.metric_warnings);
        let Some(decision) = &self.scaler.decision else { return warnings };
        if decision.sla.is_some_and(|sla| sla.limit() < ESTIMATE_RESOLUTION)
            && self.observer.estimator.source() == CriticalTimeSource::Estimate
        {
            warnings.push(Warning::CoarseEstimate);
        }
        if let Some(metrics) = self.observer.metrics() {
            warnings.extend(self.scaler.decider.guard_mut().warnings(decision, metrics));
        }
        warnings
    }

    /// Whether Swarm or Kubernetes workers have run for `start_timeout` without any of them
    /// consuming. On Docker, the reconciler replaces such a worker and warns of it by name.
    fn no_worker_consumes(&self) -> bool {
        let waited = self.observer.metrics().and_then(|metrics| metrics.none_consuming_for);
        self.engine_manages_replicas()
            && waited.is_some_and(|waited| waited >= self.settings.start_timeout.as_secs_f64())
    }

    pub fn alert_condition(&self, alert: Alert) -> AlertCondition {
        let evidence = match (alert, self.decision(), self.observer.metrics()) {
            (Alert::WorkersFailing, ..) => self.first_warning(
                |warning| matches!(warning, Warning::Workers(warning) if warning.raises_alert()),
            ),
            // A lost broker has one alert for the whole project.
            (Alert::MetricsLost, ..) if self.observer.broker_lost() => {
                return AlertCondition::Unknown;
            }
            (Alert::MetricsLost, ..) => self.first_warning(|warning| {
                matches!(warning, Warning::Broker(_) | Warning::Metric(_))
            }),
            (_, None, _) | (_, _, None) => return AlertCondition::Unknown,
            (Alert::SlaMissed, Some(decision), Some(metrics)) => decision.sla.and_then(|sla| {
                let SlaMiss { late, total } = self.recorder.sla_miss(sla, metrics)?;
                Some(format!("{late:.0} of {total:.0} messages in five minutes are late for {sla}"))
            }),
            (Alert::AtMax, Some(decision), _) => {
                if decision.is_limited_by(Limit::Max) || decision.is_limited_by(Limit::Shared) {
                    Some(decision.reasons.iter().join("; "))
                } else {
                    // The recommendation can dip to the maximum while the pool stays far behind.
                    self.first_warning(|warning| matches!(warning, Warning::Overload(_)))
                }
            }
        };
        evidence.map_or(AlertCondition::Clear, AlertCondition::Met)
    }

    fn first_warning(&self, matches: fn(&Warning) -> bool) -> Option<String> {
        self.warnings.iter().find(|warning| matches(warning)).map(Warning::to_string)
    }

    /// While the decision or the metrics are unknown, producers are not asked to wait.
    pub fn admission(&self) -> Admission {
        match (self.decision(), self.observer.metrics()) {
            (Some(decision), Some(metrics)) => {
                self.scaler.decider.guard().admission(decision, metrics)
            }
            _ => Admission::Open,
        }
    }

    pub fn decision(&self) -> Option<&Decision> {
        self.scaler.decision.as_ref()
    }

    /// The profile of the last decision, or else the default one.
    pub fn profile(&self) -> &Profile {
        let policy = &self.settings.policy;
        let name = self.decision().map(|decision| &decision.profile);
        let profile = policy.profiles().find(|profile| Some(&profile.name) == name);
        profile.unwrap_or(&policy.default_profile)
    }

    pub fn observed(&self) -> Option<&ObservedWorkers> {
        self.engine.workers.as_deref()
    }

    pub fn fleet(&self) -> Option<Fleet> {
        self.fleet
    }

    fn engine_manages_replicas(&self) -> bool {
        self.observed().is_some_and(|observed| observed.engine_manages_replicas)
    }
}
