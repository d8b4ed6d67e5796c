//! Picks one pool's queues out of each broker snapshot, and feeds the pool's estimator.

use std::mem::discriminant;

use super::{aggregator::QueueAggregator, estimator::Estimator};
use crate::model::{
    BrokerSnapshot, Fleet, Metrics, Now, QueueFault, QueueReading, TimingSource, Warning,
    is_pattern,
};

#[derive(Default)]
pub struct QueueObserver {
    pub estimator: Estimator,
    aggregator: QueueAggregator,
    state: ObserverState,
    /// Why any of the queues could not be read in the last snapshot.
    faults: Vec<QueueFault>,
    timing_warnings: Vec<Warning>,
}

#[derive(Default, PartialEq)]
enum ObserverState {
    /// The broker's snapshots do not include these queues yet.
    #[default]
    Pending,
    Fresh,
    /// One of the queues cannot be read.
    Unreadable,
    BrokerLost,
}

impl QueueObserver {
    /// Takes in a snapshot, or `None` if the broker is lost. `queues` are names and patterns.
    pub fn observe(
        &mut self,
        now: Now,
        queues: &[String],
        timing_source: Option<&TimingSource>,
        snapshot: Option<&BrokerSnapshot>,
        fleet: Fleet,
    ) {
        self.faults.clear();
        self.timing_warnings.clear();
        let Some(snapshot) = snapshot else {
            self.state = ObserverState::BrokerLost;
            return;
        };
        let mut readings = Vec::new();
        for (queue, result) in snapshot.select(queues) {
            match result {
                Ok(reading) => readings.push((queue, *reading)),
                Err(fault) => self.faults.push(fault.clone()),
            }
        }
        self.collect_timing_warnings(snapshot, timing_source, &readings);
        let total = match queues {
            [queue] if !is_pattern(queue) => readings.first().map(|(_, reading)| *reading),
            _ => self.aggregator.sum(now.time, &readings),
        };

        // A missing queue adds nothing to the total of the others. With no reading at all, or with
        // any other fault, the metrics are stale.
        let is_complete = self.faults.iter().all(QueueFault::is_missing);
        self.state = match total {
            Some(total) if is_complete => {
                let reports = readings.iter().filter_map(|(queue, _)| snapshot.reports.get(*queue));
                let reports: Vec<_> = reports.flatten().copied().collect();
                self.estimator.update(now, &total, fleet, &reports);
                ObserverState::Fresh
            }
            _ if self.faults.is_empty() => ObserverState::Pending,
            _ => ObserverState::Unreadable,
        };
    }

    /// Keeps the first warning of each kind that concerns these queues or their timing source.
    fn collect_timing_warnings(
        &mut self,
        snapshot: &BrokerSnapshot,
        timing_source: Option<&TimingSource>,
        readings: &[(&str, QueueReading)],
    ) {
        for candidate in &snapshot.timing_warnings {
            let is_relevant = match &candidate.queue {
                Some(queue) => readings.iter().any(|(ours, _)| ours == queue),
                None => Some(&candidate.source) == timing_source,
            };
            let kind = discriminant(&candidate.warning);
            let is_repeat = self.timing_warnings.iter().any(|known| discriminant(known) == kind);
            if is_relevant && !is_repeat {
                self.timing_warnings.push(candidate.warning.clone());
            }
        }
    }

    /// The estimator, unless its figures are older than the last snapshot.
    pub fn fresh(&self) -> Option<&Estimator> {
        (self.state == ObserverState::Fresh).then_some(&self.estimator)
    }

    /// The metrics, unless they are stale.
    pub fn metrics(&self) -> Option<&Metrics> {
        self.fresh().map(Estimator::metrics)
    }

    pub fn fault(&self) -> Option<&QueueFault> {
        self.faults.first()
    }

    pub fn broker_lost(&self) -> bool {
        self.state == ObserverState::BrokerLost
    }

    /// Whether no snapshot has included these queues yet.
    pub fn is_pending(&self) -> bool {
        self.state == ObserverState::Pending
    }

    pub fn queue_missing(&self) -> bool {
        self.faults.iter().any(QueueFault::is_missing)
    }

    pub fn warnings(&self) -> impl Iterator<Item = Warning> {
        let faults = self.faults.iter().map(|fault| Warning::Broker(fault.to_string()));
        faults.chain(self.timing_warnings.iter().cloned()).chain(self.estimator.warning())
    }
}
