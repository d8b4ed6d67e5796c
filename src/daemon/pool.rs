//! One pool in the running daemon: a round of readings goes in, an order and a status come out.

use std::{cell::RefCell, sync::Arc};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{
    Shared,
    alarms::Sign,
    change::Change,
    gauge::Gauge,
    holds::{impose, stand_still, stands_still},
    keeper::{Keeper, Sight},
    notices::Notices,
    tally::Tally,
};
use crate::{
    config,
    decide::{Claim, Decider, Experience, Situation},
    measure::{Learned, Meter},
    model::BrokerSnapshot,
    model::{
        Admission, CriticalTimeSource, Decision, DesiredState, Fleet, JobStats, Metric, Metrics,
        Now, Reason, Role, Sample, Warning, WorkerWarning,
    },
    model::{Alert, Event, EventKind, HistoryRecord, Override, PoolStatus, ScaleOutcome},
};

pub(super) struct Pool {
    pub settings: config::PoolSettings,
    shared: Arc<Shared>,
    keeper: Keeper,
    gauge: Gauge,
    sight: Sight,
    /// In a cell, as it works while the metrics of all pools are on loan to it.
    decider: RefCell<Decider>,
    /// `None` until the engine has listed the workers.
    decision: Option<Decision>,
    /// The count in the last order, which without a broker is below the decision.
    ordered: u32,
    /// What it last asked for, before a shared limit was applied.
    pub wish: Option<Decision>,
    notices: Notices,
    tally: Tally,
    /// The last change of the count, until it has an outcome.
    change: Option<Change>,
}

/// What a pool has learned, and of which queues.
#[derive(Serialize, Deserialize)]
pub(super) struct Knowledge {
    queues: Vec<String>,
    meter: Learned,
    decider: Experience,
}

impl Pool {
    pub fn new(settings: config::PoolSettings, shared: &Arc<Shared>) -> Self {
        Self {
            keeper: Keeper::spawn(settings.clone(), shared.clone()),
            decider: Decider::new(settings.policy.clone()).into(),
            settings,
            gauge: Gauge::default(),
            sight: Sight::default(),
            decision: None,
            ordered: 0,
            wish: None,
            notices: Notices::default(),
            shared: shared.clone(),
            tally: Tally::default(),
            change: None,
        }
    }

    pub fn knowledge(&self) -> Knowledge {
        let (meter, decider) = (self.gauge.meter.learned(), self.decider.borrow().experience());
        Knowledge { queues: self.settings.queues.clone(), meter, decider }
    }

    pub fn recall(&mut self, knowledge: Knowledge) {
        if knowledge.queues == self.settings.queues {
            self.gauge.meter.recall(knowledge.meter);
            self.decider.get_mut().recall(knowledge.decider);
        }
    }

    /// The pool under new settings, with all that it has learned.
    pub fn with(mut self, settings: config::PoolSettings, shared: &Arc<Shared>) -> Self {
        self.decider.get_mut().revise(settings.policy.clone());
        // The keeper stays, with its memory of failures, unless something changes that it reads.
        let warmup = self.settings.policy.warmup;
        self.settings.policy = config::Policy { warmup, ..settings.policy.clone() };
        self.settings.customs = settings.customs.clone();
        self.settings.priority = settings.priority;
        self.settings.cost_per_hour = settings.cost_per_hour;
        if self.settings != settings {
            self.keeper = Keeper::spawn(settings.clone(), shared.clone());
        }
        Self { settings, ..self }
    }

    pub fn measure(&mut self, now: Now, round: Option<&BrokerSnapshot>) {
        let sight = self.keeper.sight();
        if sight.listing.is_some() && self.sight.listing.is_none() {
            // Until now our own workers passed for other people's consumers.
            self.gauge.meter.restart();
        }
        self.sight = sight;
        self.gauge.read(&self.settings, now, round, self.fleet().unwrap_or_default());
        if self.gauge.fresh().is_none() || self.gauge.queue_missing() || self.sight.is_troubled() {
            self.gauge.meter.held_up();
        }
    }

    /// Whether enough is known for a decision.
    fn is_ready(&self) -> bool {
        let knows_its_role = self.shared.dry_run || self.shared.election.role().is_some();
        knows_its_role && self.sight.listing.is_some() && !self.gauge.is_awaited()
    }

    pub fn propose(
        &self,
        now: Now,
        outside: &[(Metric, Sample)],
        hold: Option<Override>,
    ) -> Option<Decision> {
        let listing = self.sight.listing.as_ref().filter(|_| self.is_ready())?;
        let mut decision = self.decider.borrow_mut().propose(Situation {
            outside,
            stopped: listing.stopped,
            queue_missing: self.gauge.queue_missing(),
            ..Situation::new(now, listing.fleet(), self.metrics())
        });
        if self.shared.stands_by() {
            stand_still(&mut decision, listing.fleet(), |wanted| Reason::Standby { wanted });
        } else if let Some(hold) = hold {
            impose(hold, &mut decision, listing.fleet(), self.gauge.meter.metrics().auto_delete);
        }
        Some(decision)
    }

    /// Stops acting at once, without waiting for the next round.
    pub fn pause(&self) {
        self.keeper.order(None);
    }

    /// Takes note of the wish, for the rounds of other brokers.
    pub fn claim<'a>(&mut self, wish: &'a mut Option<Decision>) -> Option<Claim<'a>> {
        self.wish.clone_from(wish);
        Some(Claim {
            priority: self.settings.priority,
            decision: wish.as_mut()?,
            fleet: self.fleet().unwrap_or_default(),
            ordered: self.ordered,
            blind: self.gauge.fresh().is_none(),
        })
    }

    /// The most of a shared limit that its workers may be taking up.
    pub fn may_hold(&self) -> u32 {
        self.fleet()
            .map_or(self.settings.policy.default_profile.max, |fleet| fleet.size() + fleet.draining)
    }

    /// `of_metrics` says why those that its rules need are missing.
    pub fn act(&mut self, now: Now, decision: Option<Decision>, of_metrics: Vec<Warning>) {
        if let Some((decision, fleet)) = decision.zip(self.fleet()) {
            self.decider.get_mut().commit(now.time, decision.desired);
            self.order(decision, fleet);
        }
        self.record(now);
        let sla = self.decision.as_ref().and_then(|decision| decision.sla);
        let known = self.decision.as_ref().zip(self.gauge.fresh());
        let decider = self.decider.get_mut();
        let troubles = known.map(|(decision, meter)| decider.warnings(decision, meter.metrics()));
        let coarse = sla.is_some_and(|sla| sla.limit() < 1.0)
            && self.gauge.meter.source() == CriticalTimeSource::Estimate;
        let of_workers = (self.sight.listing.iter().flat_map(|listing| listing.warnings.clone()))
            .chain(self.sight.problem.clone().map(WorkerWarning::Engine));
        let warnings = self
            .gauge
            .warnings()
            .chain(of_workers.map(Warning::Workers))
            .chain(of_metrics)
            .chain(coarse.then_some(Warning::CoarseEstimate))
            .chain(troubles.into_iter().flatten());
        let warnings = warnings.collect();
        self.notices.update(&self.shared.journal, Some(&self.settings.name), warnings);
    }

    fn order(&mut self, decision: Decision, fleet: Fleet) {
        let metrics = self.metrics();
        let first = decision.reasons.first();
        let paused = stands_still(&decision);
        // Another instance may have the lock by now, and know better.
        let cut_off = self.shared.election.role() == Some(Role::CutOff);
        let in_the_dark = self.gauge.is_lost() && !matches!(first, Some(Reason::Override { .. }));
        let floor = || decision.min.max(self.profile(&decision).default);
        let spare = self.settings.target.is_replicated() && decision.desired < fleet.size();
        let order = DesiredState {
            count: if in_the_dark { decision.desired.min(floor()) } else { decision.desired },
            max: decision.max,
            consuming: metrics.map_or(fleet.running, |metrics| metrics.working),
            idle: metrics.is_some_and(|metrics| metrics.is_idle()),
            scale_in_blocked: cut_off || metrics.is_none(),
            jobs: metrics.filter(|_| spare).map(JobStats::of),
        };
        self.ordered = order.count;
        self.keeper.order((!paused).then_some(order));
        let from = self.decision.as_ref().map_or(fleet.size(), |last| last.desired);
        if from != decision.desired && !paused {
            self.announce(from, &decision);
        }
        let before = self
            .decision
            .as_ref()
            .map_or(&self.settings.policy.default_profile.name, |d| &d.profile);
        if *before != decision.profile {
            let text = format!("profile `{}` is now in force", decision.profile);
            self.shared.journal.record(Event::new(
                EventKind::Profile,
                Some(&self.settings.name),
                text,
            ));
        }
        self.decision = Some(decision);
    }

    fn announce(&mut self, from: u32, decision: &Decision) {
        self.follow_change(true);
        let totals = &mut self.tally.totals;
        *if decision.desired > from { &mut totals.scaled_out } else { &mut totals.scaled_in } += 1;
        let reasons = decision.reasons.iter().map(Reason::to_string).collect();
        let mut event = Event::scale(&self.settings.name, from, decision.desired, reasons);
        match &self.sight.listing {
            Some(listing) if !self.shared.dry_run => {
                self.change = Some(Change::begin(event.clone(), listing));
            }
            _ => event.outcome = Some(ScaleOutcome::DryRun),
        }
        self.shared.journal.record(event);
    }

    fn follow_change(&mut self, cut_short: bool) {
        let under_way = self.change.as_ref().zip(self.sight.listing.as_ref());
        if let Some(event) = under_way.and_then(|(change, now)| change.end(now, cut_short)) {
            self.shared.journal.store(HistoryRecord::Event(event.into()));
            self.change = None;
        }
    }

    fn record(&mut self, now: Now) {
        self.follow_change(false);
        let (metrics, fleet) = (self.gauge.fresh().map(Meter::metrics), self.fleet());
        let records =
            self.tally.add(&self.settings.name, now, metrics, fleet, self.decision.as_ref());
        records.into_iter().for_each(|record| self.shared.journal.store(record));
    }

    /// A lost broker has one alert for all pools.
    pub fn sign(&self, alert: Alert, broker_lost: bool) -> Sign {
        let warned = |is: fn(&Warning) -> bool| {
            self.notices.all().find(|warning| is(warning)).map(Warning::to_string)
        };
        let trouble = match (alert, self.decision.as_ref().zip(self.metrics())) {
            (Alert::WorkersFailing, _) => warned(
                |warning| matches!(warning, Warning::Workers(warning) if warning.is_failure()),
            ),
            (Alert::MetricsLost, _) if broker_lost => return Sign::Unknown,
            (Alert::MetricsLost, _) => {
                warned(|warning| matches!(warning, Warning::Broker(_) | Warning::Metric(_)))
            }
            (_, None) => return Sign::Unknown,
            (Alert::SlaMissed, Some((decision, metrics))) => decision.sla.and_then(|sla| {
                let (late, all) = self.tally.missed(sla, metrics)?;
                Some(format!("{late:.0} of {all:.0} messages in five minutes are late for {sla}"))
            }),
            (Alert::AtMax, Some((decision, _))) => (decision.reasons.iter())
                .any(|reason| matches!(reason, Reason::Max { .. } | Reason::Shared { .. }))
                .then(|| decision.reasons.iter().join("; "))
                // The wish can dip to the maximum for a moment while the pool stays far behind.
                .or_else(|| warned(|warning| matches!(warning, Warning::Overload(_)))),
        };
        trouble.map_or(Sign::Fine, Sign::Trouble)
    }

    /// The maximum in force.
    pub fn max(&self) -> u32 {
        let usual = &self.settings.policy.default_profile;
        self.decision.as_ref().map_or(usual, |last| self.profile(last)).max
    }

    fn profile(&self, decision: &Decision) -> &config::Profile {
        let policy = &self.settings.policy;
        policy.profiles().find(|it| it.name == decision.profile).unwrap_or(&policy.default_profile)
    }

    fn fleet(&self) -> Option<Fleet> {
        self.sight.listing.as_ref().map(|listing| listing.fleet())
    }

    pub fn metrics(&self) -> Option<&Metrics> {
        self.gauge.fresh().map(Meter::metrics)
    }

    /// What is unknown turns no message away.
    pub fn admission(&self) -> Admission {
        let known = self.decision.as_ref().zip(self.metrics());
        known.map_or(Admission::Open, |(decision, metrics)| {
            self.decider.borrow().admission(decision, metrics)
        })
    }

    pub fn status<'a>(&'a self, shared_warnings: impl Iterator<Item = &'a Warning>) -> PoolStatus {
        let meter = self.gauge.fresh();
        let warnings = shared_warnings.chain(self.notices.all());
        let workers = self.sight.listing.iter().flat_map(|listing| &listing.workers);
        let status =
            PoolStatus::new(&self.settings, meter, self.fleet(), self.decision.as_ref(), warnings);
        let still = self.decision.as_ref().filter(|decision| stands_still(decision));
        PoolStatus {
            min: still.map_or(status.min, |decision| self.profile(decision).min),
            containers: workers.map(Into::into).collect(),
            totals: self.tally.totals,
            ..status
        }
    }
}
