//! One pool in the running daemon: a round of readings goes in, an order and a status come out.

use std::{cell::RefCell, sync::Arc};

use itertools::Itertools;

use super::{
    Shared,
    gauge::Gauge,
    keeper::{Keeper, Sight},
    notices::Notices,
};
use crate::{
    broker::Round,
    config,
    decide::{Claim, Decider, Situation},
    measure::Meter,
    model::{
        Admission, Decision, Fleet, Metric, Metrics, Now, Order, Sample, Source, Warning,
        WorkerWarning,
    },
    report::PoolStatus,
};

pub(super) struct Pool {
    pub settings: config::Pool,
    keeper: Keeper,
    gauge: Gauge,
    sight: Sight,
    /// In a cell, as it works while the metrics of all pools are on loan to it.
    decider: RefCell<Decider>,
    /// `None` until the engine has listed the workers.
    decision: Option<Decision>,
    notices: Notices,
}

impl Pool {
    pub fn new(settings: config::Pool, shared: &Arc<Shared>) -> Self {
        Self {
            keeper: Keeper::spawn(settings.clone(), shared.clone()),
            decider: Decider::new(settings.policy.clone()).into(),
            settings,
            gauge: Gauge::default(),
            sight: Sight::default(),
            decision: None,
            notices: Notices::default(),
        }
    }

    /// The pool under new settings, with all that it has learned.
    pub fn with(mut self, settings: config::Pool, shared: &Arc<Shared>) -> Self {
        self.decider.get_mut().revise(settings.policy.clone());
        self.settings.policy = settings.policy.clone();
        self.settings.customs = settings.customs.clone();
        self.settings.priority = settings.priority;
        if self.settings != settings {
            self.keeper = Keeper::spawn(settings.clone(), shared.clone());
        }
        Self { settings, ..self }
    }

    pub fn measure(&mut self, now: Now, round: Option<&Round>) {
        let sight = self.keeper.sight();
        if sight.listing.is_some() && self.sight.listing.is_none() {
            // Until now our own workers passed for other people's consumers.
            self.gauge.meter.restart();
        }
        self.sight = sight;
        self.gauge.read(&self.settings, now, round, self.fleet().unwrap_or_default());
    }

    /// Whether enough is known for a decision.
    pub fn is_ready(&self) -> bool {
        self.sight.listing.is_some() && !self.gauge.is_awaited()
    }

    pub fn propose(&self, now: Now, outside: &[(Metric, Sample)]) -> Option<Decision> {
        let listing = self.sight.listing.as_ref().filter(|_| self.is_ready())?;
        Some(self.decider.borrow_mut().propose(Situation {
            outside,
            stopped: listing.stopped,
            queue_missing: self.gauge.queue_missing(),
            ..Situation::new(now, listing.fleet(), self.metrics())
        }))
    }

    pub fn claim<'a>(&self, decision: &'a mut Decision) -> Claim<'a> {
        Claim {
            priority: self.settings.priority,
            decision,
            fleet: self.fleet().unwrap_or_default(),
            ordered: self.decision.as_ref().map_or(0, |last| last.desired),
            blind: self.gauge.fresh().is_none(),
        }
    }

    /// The most of a shared limit that its workers may be taking up.
    pub fn may_hold(&self) -> u32 {
        self.fleet().map_or(self.settings.policy.usual.max, |fleet| fleet.size() + fleet.draining)
    }

    /// `of_metrics` says why those that its rules need are missing.
    pub fn act(&mut self, now: Now, decision: Option<Decision>, of_metrics: Vec<Warning>) {
        if let Some((decision, fleet)) = decision.zip(self.fleet()) {
            self.decider.get_mut().commit(now.time, decision.desired);
            self.order(decision, fleet);
        }
        let sla = self.decision.as_ref().and_then(|decision| decision.sla);
        let decider = self.decider.borrow();
        let coarse = sla.is_some_and(|sla| sla.limit() < 1.0)
            && self.gauge.meter.source() == Source::Estimate;
        let of_workers = (self.sight.listing.iter().flat_map(|listing| listing.warnings.clone()))
            .chain(self.sight.problem.clone().map(WorkerWarning::Engine));
        let warnings = self
            .gauge
            .warnings()
            .chain(of_workers.map(Warning::Workers))
            .chain(of_metrics)
            .chain(coarse.then_some(Warning::CoarseEstimate))
            .chain(
                self.decision
                    .iter()
                    .zip(self.metrics())
                    .flat_map(|(decision, metrics)| decider.warnings(decision, metrics)),
            );
        let warnings = warnings.collect();
        self.notices.update(Some(&self.settings.name), warnings);
    }

    fn order(&mut self, decision: Decision, fleet: Fleet) {
        let metrics = self.metrics();
        self.keeper.order(Order {
            count: decision.desired,
            max: decision.max,
            working: metrics.map_or(fleet.running, |metrics| metrics.working),
            idle: metrics.is_some_and(|metrics| metrics.is_idle()),
            blind: metrics.is_none(),
        });
        let (from, to) =
            (self.decision.as_ref().map_or(fleet.size(), |d| d.desired), decision.desired);
        if from != to {
            let reasons = decision.reasons.iter().join("; ");
            tracing::info!(pool = self.settings.name, from, to, "{reasons}");
        }
        let before =
            self.decision.as_ref().map_or(&self.settings.policy.usual.name, |d| &d.profile);
        if *before != decision.profile {
            tracing::info!(pool = self.settings.name, profile = &*decision.profile, "now in force");
        }
        self.decision = Some(decision);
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
        PoolStatus::new(&self.settings, meter, self.fleet(), self.decision.as_ref(), warnings)
    }
}
