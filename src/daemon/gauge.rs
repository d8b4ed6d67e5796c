//! Reads one pool's queues out of each round, and feeds its meter.

use itertools::Itertools;

use crate::{
    config,
    measure::{Meter, Sum},
    model::{BrokerSnapshot, Fleet, Now, QueueFault, TimingSource, Warning, is_pattern},
};

#[derive(Default)]
pub struct Gauge {
    pub meter: Meter,
    sum: Sum,
    state: State,
    /// What kept any of the queues from being read in the last round.
    faults: Vec<QueueFault>,
    /// What else the last round had to say of them.
    notices: Vec<Warning>,
}

#[derive(Default, PartialEq)]
enum State {
    /// Before the broker's first word about the queues, they are not yet known to be unread.
    #[default]
    Awaited,
    Fresh,
    Unread,
}

impl Gauge {
    pub fn read(
        &mut self,
        pool: &config::PoolSettings,
        now: Now,
        round: Option<&BrokerSnapshot>,
        fleet: Fleet,
    ) {
        self.read_queues(&pool.queues, pool.tap.as_ref(), now, round, fleet);
    }

    pub fn read_queues(
        &mut self,
        queues: &[String],
        tap: Option<&TimingSource>,
        now: Now,
        round: Option<&BrokerSnapshot>,
        fleet: Fleet,
    ) {
        let Some(round) = round else {
            (self.state, self.faults, self.notices) = (State::Unread, Vec::new(), Vec::new());
            return;
        };
        let results = (round.select(queues).into_iter())
            .map(|(queue, result)| result.clone().map(|reading| (queue, reading)));
        let readings: Vec<_>;
        (readings, self.faults) = results.partition_result();
        let reading = match queues {
            [queue] if !is_pattern(queue) => readings.first().map(|(_, reading)| *reading),
            _ => self.sum.read(now.time, &readings),
        };

        let notices = round.timing_warnings.iter().filter(|notice| match &notice.queue {
            Some(queue) => readings.iter().any(|(ours, _)| ours == queue),
            None => Some(&notice.source) == tap,
        });
        let notices = notices.map(|notice| notice.warning.clone());
        self.notices = notices.unique_by(std::mem::discriminant).collect();

        // A missing queue is an empty one. Any other that cannot be read may hold anything.
        let whole = self.faults.iter().all(|fault| matches!(fault, QueueFault::Missing { .. }));
        self.state = match reading.filter(|_| whole) {
            Some(reading) => {
                let reports = readings.iter().filter_map(|(queue, _)| round.reports.get(*queue));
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

    pub fn fault(&self) -> Option<&QueueFault> {
        self.faults.first()
    }

    /// Whether the last round is missing altogether.
    pub fn is_lost(&self) -> bool {
        self.state == State::Unread && self.faults.is_empty()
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
            .chain(self.notices.iter().cloned())
            .chain(self.meter.warning())
    }
}
