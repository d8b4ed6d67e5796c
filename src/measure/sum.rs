//! Several queues as one, with counters that run on while queues appear, vanish or reset.

use std::collections::HashMap;

use super::ledger::Ledger;
use crate::model::{Counters, QueueReading, QueueStats, Time};

#[derive(Default)]
pub struct Sum {
    /// By queue, each with its last count of redeliveries and of polls.
    queues: HashMap<String, (Ledger, [Option<u64>; 2])>,
    total: Counters,
    polls: u64,
}

impl Sum {
    pub fn read(&mut self, now: Time, readings: &[(&str, QueueReading)]) -> Option<QueueReading> {
        let mut before = std::mem::take(&mut self.queues);
        let (mut delivered, mut held) = (0, 0);
        for (queue, QueueReading { stats, .. }) in readings {
            let (name, (mut ledger, last)) =
                before.remove_entry(*queue).unwrap_or_else(|| ((*queue).into(), <_>::default()));
            let progress =
                ledger.read(now, &QueueReading { stats: *stats, ..QueueReading::default() });
            delivered += progress.delivered as u64;
            held += progress.in_flight as u64;
            let counts = [
                stats.and_then(|it| Some(it.counters?.redelivered)),
                stats.and_then(|it| it.polls),
            ];
            let totals = [&mut self.total.redelivered, &mut self.polls];
            for (total, (count, last)) in totals.into_iter().zip(counts.into_iter().zip(last)) {
                *total += count.zip(last).map_or(0, |(count, last)| count.saturating_sub(last));
            }
            self.queues.insert(name, (ledger, counts));
        }
        // What a new queue has in flight was delivered, and what a lost one had is finished.
        let total = &mut self.total;
        total.delivered = (total.delivered + delivered).max(total.finished + held);
        total.finished = total.delivered - held;

        // The APIs learn of a new queue some seconds after we do.
        let described = readings.iter().any(|(_, reading)| reading.stats.is_some());
        let stats = |reading: &QueueReading| reading.stats.or(described.then(QueueStats::default));
        let readings = readings.iter().map(|(_, it)| QueueReading { stats: stats(it), ..*it });
        let mut sum = readings.reduce(QueueReading::plus)?;
        if let Some(stats) = &mut sum.stats {
            stats.counters = stats.counters.map(|it| Counters { live: it.live, ..self.total });
            stats.unacked = stats.unacked.map(|_| held);
            stats.polls = Some(self.polls);
        }
        Some(sum)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_counters_run_on_while_queues_appear_vanish_and_reset() {
        let mut sum = Sum::default();
        let mut read = |queues: &[(&str, u64, u64)]| {
            let readings = Vec::from_iter(queues.iter().map(|&(name, delivered, finished)| {
                let counters = Some(Counters { delivered, finished, ..Counters::default() });
                let stats =
                    QueueStats { counters, unacked: Some(delivered - finished), ..<_>::default() };
                (name, QueueReading { stats: Some(stats), ..QueueReading::default() })
            }));
            let counters = sum.read(Time::START, &readings).unwrap().stats.unwrap().counters;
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
