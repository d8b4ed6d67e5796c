//! One pool in the running daemon: a round of readings goes in, an order and a status come out.

use std::sync::Arc;

use itertools::Itertools;

use super::{Shared, keeper::Keeper, notices::Notices};
use crate::{
    broker::{QueueFault, Round},
    config,
    decide::{Decider, Situation},
    measure::Meter,
    model::{Decision, Fleet, Metrics, Now, Order, Reading, Source, Warning, WorkerWarning},
    report::PoolStatus,
};

pub(super) struct Pool {
    pub settings: config::Pool,
    keeper: Keeper,
    meter: Meter,
    /// Whether the meter's last reading is of the last round.
    fresh: bool,
    decider: Decider,
    /// Both are `None` until the engine has listed the workers.
    fleet: Option<Fleet>,
    decision: Option<Decision>,
    notices: Notices,
}

impl Pool {
    pub fn new(settings: config::Pool, shared: &Arc<Shared>) -> Self {
        Self {
            keeper: Keeper::spawn(settings.clone(), shared.clone()),
            settings,
            meter: Meter::default(),
            fresh: false,
            decider: Decider::default(),
            fleet: None,
            decision: None,
            notices: Notices::default(),
        }
    }

    /// The pool under new settings, with all that it has learned.
    pub fn with(mut self, settings: config::Pool, shared: &Arc<Shared>) -> Self {
        self.settings.policy = settings.policy.clone();
        if self.settings != settings {
            self.keeper = Keeper::spawn(settings.clone(), shared.clone());
        }
        Self { settings, ..self }
    }

    pub fn step(&mut self, now: Now, round: Option<&Round>) {
        let sight = self.keeper.sight();
        if let Some(listing) = &sight.listing
            && self.fleet.replace(listing.fleet()).is_none()
        {
            // Until now our own workers passed for other people's consumers.
            self.meter = Meter::default();
        }
        let faults = self.measure(now, round);
        if let Some((listing, fleet)) = sight.listing.as_ref().zip(self.fleet) {
            let queue_missing = faults.iter().any(|f| matches!(f, QueueFault::Missing { .. }));
            // Before the broker's first word about the queues, they are not yet known to be unread.
            let awaited = !self.fresh && faults.is_empty() && round.is_some();
            if !awaited {
                self.decide(now, fleet, listing.stopped, queue_missing);
            }
        }

        let policy = &self.settings.policy;
        let coarse = policy.sla.is_some_and(|sla| sla.limit() < 1.0)
            && self.meter.source() == Source::Estimate;
        let of_workers = (sight.listing.into_iter().flat_map(|listing| listing.warnings))
            .chain(sight.problem.map(WorkerWarning::Engine));
        let warnings = (faults.iter().map(|fault| Warning::Broker(fault.to_string())))
            .chain(of_workers.map(Warning::Workers))
            .chain(self.meter.warning())
            .chain(coarse.then_some(Warning::CoarseEstimate))
            .chain(self.metrics().and_then(|metrics| Decider::warning(policy, metrics)));
        let warnings = warnings.collect();
        self.notices.update(Some(&self.settings.name), warnings);
    }

    /// Feeds the meter, and returns what kept any queue from being read.
    fn measure<'a>(&mut self, now: Now, round: Option<&'a Round>) -> Vec<&'a QueueFault> {
        self.fresh = false;
        let Some(round) = round else { return Vec::new() };
        let queues = &self.settings.queues;
        let (readings, faults): (Vec<&Reading>, Vec<_>) = queues
            .iter()
            .filter_map(|q| round.queues.get(q))
            .map(Result::as_ref)
            .partition_result();
        // A missing queue is an empty one. Any other that cannot be read may hold anything.
        let whole = faults.iter().all(|fault| matches!(fault, QueueFault::Missing { .. }));
        if let Some(reading) = readings.into_iter().copied().reduce(Reading::plus).filter(|_| whole)
        {
            let reports = queues.iter().filter_map(|q| round.reports.get(q)).flatten().copied();
            self.meter.read(now, &reading, self.fleet.unwrap_or_default(), &reports.collect_vec());
            self.fresh = true;
        }
        faults
    }

    fn decide(&mut self, now: Now, fleet: Fleet, stopped: bool, queue_missing: bool) {
        let metrics = self.fresh.then(|| self.meter.metrics());
        let situation = Situation { now, fleet, metrics, stopped, queue_missing };
        let decision = self.decider.decide(&self.settings.policy, situation);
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
        self.decision = Some(decision);
    }

    fn metrics(&self) -> Option<&Metrics> {
        self.fresh.then(|| self.meter.metrics())
    }

    pub fn status<'a>(&'a self, shared_warnings: impl Iterator<Item = &'a Warning>) -> PoolStatus {
        let meter = self.fresh.then_some(&self.meter);
        let warnings = shared_warnings.chain(self.notices.all());
        PoolStatus::new(&self.settings, meter, self.fleet, self.decision.as_ref(), warnings)
    }
}
