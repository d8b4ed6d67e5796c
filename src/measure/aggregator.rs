//! Adds several queues up into one reading. Its counters keep increasing steadily when a queue
//! appears, vanishes or is reset.

use std::collections::HashMap;

use super::counters::CounterTracker;
use crate::model::{Counters, QueueReading, Time};

#[derive(Default)]
pub(super) struct QueueAggregator {
    queues: HashMap<String, AggregatedQueue>,
    total: Counters,
    total_basic_gets: u64,
}

#[derive(Default)]
struct AggregatedQueue {
    counters: CounterTracker,
    last_redelivered: Option<u64>,
    last_basic_gets: Option<u64>,
}

impl QueueAggregator {
    /// `None` if there are no readings.
    pub fn sum(&mut self, now: Time, readings: &[(&str, QueueReading)]) -> Option<QueueReading> {
        let mut previous = std::mem::take(&mut self.queues);
        let mut delivered = 0;
        let mut in_flight = 0;
        for &(name, QueueReading { stats, .. }) in readings {
            let (name, mut queue) = previous
                .remove_entry(name)
                .unwrap_or_else(|| (name.into(), AggregatedQueue::default()));
            let delta =
                queue.counters.read(now, &QueueReading { stats, ..QueueReading::default() });
            delivered += delta.delivered as u64;
            in_flight += delta.in_flight as u64;
            let redelivered = stats.and_then(|stats| Some(stats.counters?.redelivered));
            self.total.redelivered += advance(&mut queue.last_redelivered, redelivered);
            self.total_basic_gets +=
                advance(&mut queue.last_basic_gets, stats.and_then(|stats| stats.basic_gets));
            self.queues.insert(name, queue);
        }
        // The messages in flight of a new queue count as delivered, and those of a queue that has
        // vanished count as finished.
        let total = &mut self.total;
        total.delivered = (total.delivered + delivered).max(total.finished + in_flight);
        total.finished = total.delivered - in_flight;

        // The HTTP APIs list a new queue some seconds after AMQP does. Until then it gets empty
        // statistics, so that those of the other queues are not lost.
        let any_has_stats = readings.iter().any(|(_, reading)| reading.stats.is_some());
        let readings = readings.iter().map(|&(_, mut reading)| {
            if any_has_stats {
                reading.stats.get_or_insert_default();
            }
            reading
        });
        let mut sum = readings.reduce(QueueReading::plus)?;
        if let Some(stats) = &mut sum.stats {
            stats.counters =
                stats.counters.map(|Counters { live, .. }| Counters { live, ..self.total });
            stats.unacked = stats.unacked.map(|_| in_flight);
            stats.basic_gets = Some(self.total_basic_gets);
        }
        Some(sum)
    }
}

/// Stores a counter's `current` value in `last`, and returns how much it has increased.
fn advance(last: &mut Option<u64>, current: Option<u64>) -> u64 {
    match (std::mem::replace(last, current), current) {
        (Some(previous), Some(current)) => current.saturating_sub(previous),
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::QueueStats;

    #[test]
    fn the_counters_keep_increasing_while_queues_appear_vanish_and_reset() {
        let mut aggregator = QueueAggregator::default();
        let mut read = |queues: &[(&str, u64, u64)]| {
            let readings = Vec::from_iter(queues.iter().map(|&(name, delivered, finished)| {
                let counters = Some(Counters { delivered, finished, ..Counters::default() });
                let stats =
                    QueueStats { counters, unacked: Some(delivered - finished), ..<_>::default() };
                (name, QueueReading { stats: Some(stats), ..QueueReading::default() })
            }));
            let counters = aggregator.sum(Time::START, &readings).unwrap().stats.unwrap().counters;
            counters.map(|it| (it.delivered, it.finished)).unwrap()
        };
        assert_eq!(read(&[("a", 100, 100)]), (0, 0));
        assert_eq!(read(&[("a", 110, 108)]), (10, 8));
        assert_eq!(read(&[("a", 110, 108), ("new", 5003, 5000)]), (13, 8));
        assert_eq!(read(&[("new", 5004, 5001)]), (14, 11));
        assert_eq!(read(&[("new", 0, 0)]), (14, 14));
        assert_eq!(read(&[("new", 7, 6)]), (21, 20));
    }
}
