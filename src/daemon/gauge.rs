//! Reads one pool's queues out of each round, and feeds its meter.

use itertools::Itertools;

use crate::{
    broker::{QueueFault, Queues, Round},
    config,
    measure::Meter,
    model::{Fleet, Now, Reading, Warning},
};

#[derive(Default)]
pub(super) struct Gauge {
    pub meter: Meter,
    state: State,
    /// What kept any of the queues from being read in the last round.
    faults: Vec<QueueFault>,
}

#[derive(Default, PartialEq)]
enum State {
    /// Before the broker's first word about the queues, they are not yet known to be unread.
    #[default]
    Awaited,
    Fresh,
    Unread,
}

/// What the broker must watch for these pools, and for the other queues that rules look at.
pub(super) fn watched<'a>(
    pools: impl Iterator<Item = &'a config::Pool>,
    others: impl Iterator<Item = &'a String>,
) -> Queues {
    pools.flat_map(|pool| &pool.queues).chain(others).cloned().collect()
}

impl Gauge {
    pub fn read(&mut self, pool: &config::Pool, now: Now, round: Option<&Round>, fleet: Fleet) {
        let Some(round) = round else {
            (self.state, self.faults) = (State::Unread, Vec::new());
            return;
        };
        let results = pool.queues.iter().filter_map(|queue| round.queues.get(queue)).cloned();
        let readings: Vec<Reading>;
        (readings, self.faults) = results.partition_result();
        // A missing queue is an empty one. Any other that cannot be read may hold anything.
        let whole = self.faults.iter().all(|fault| matches!(fault, QueueFault::Missing { .. }));
        self.state = match readings.into_iter().reduce(Reading::plus).filter(|_| whole) {
            Some(reading) => {
                let reports = pool.queues.iter().filter_map(|queue| round.reports.get(queue));
                self.meter.read(now, &reading, fleet, &reports.flatten().copied().collect_vec());
                State::Fresh
            }
            None if self.faults.is_empty() => State::Awaited,
            None => State::Unread,
        };
    }

    /// The meter, if its last reading is of the last round.
    pub fn fresh(&self) -> Option<&Meter> {
        (self.state == State::Fresh).then_some(&self.meter)
    }

    pub fn is_awaited(&self) -> bool {
        self.state == State::Awaited
    }

    pub fn queue_missing(&self) -> bool {
        self.faults.iter().any(|fault| matches!(fault, QueueFault::Missing { .. }))
    }

    pub fn warnings(&self) -> impl Iterator<Item = Warning> {
        self.faults
            .iter()
            .map(|fault| Warning::Broker(fault.to_string()))
            .chain(self.meter.warning())
    }
}
