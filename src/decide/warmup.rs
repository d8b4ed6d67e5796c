//! Warm-up: rules count a worker only once it has been consuming for the pool's `warmup`, so that
//! the load of starting is not taken for a reason to start more.

use std::{collections::VecDeque, time::Duration};

use crate::model::{ResourceUsage, Seconds, Time};

fn is_warm(consuming_for: Seconds, warmup: Duration) -> bool {
    consuming_for >= warmup.as_secs_f64()
}

/// The resource usage that rules see: that of the warm workers, or of all while none is warm.
/// Workers that were running before queuepace started all appear to be warming up.
pub fn warm_workers(workers: &[ResourceUsage], warmup: Duration) -> Vec<ResourceUsage> {
    let has_warmed_up = |worker: &&ResourceUsage| {
        worker.consuming_for.is_some_and(|time| is_warm(time.as_secs_f64(), warmup))
    };
    let warm: Vec<_> = workers.iter().filter(has_warmed_up).copied().collect();
    if warm.is_empty() { workers.to_vec() } else { warm }
}

/// Counts the warm workers of a pool, given only how many are consuming.
#[derive(Default)]
pub(super) struct WarmupTracker {
    /// `None` before the first update, in which all consuming workers count as warm.
    warm: Option<u32>,
    /// The increases that are still warming up, oldest first.
    increases: VecDeque<Increase>,
}

/// At least this many workers have been consuming since this time.
struct Increase {
    since: Time,
    workers: u32,
}

impl WarmupTracker {
    /// Returns the number of warm workers.
    pub fn update(&mut self, now: Time, consuming: u32, warmup: Duration) -> u32 {
        let mut warm = self.warm.map_or(consuming, |warm| warm.min(consuming));
        for increase in &mut self.increases {
            increase.workers = increase.workers.min(consuming);
        }
        let known = self.increases.back().map_or(warm, |increase| increase.workers);
        if consuming > known {
            self.increases.push_back(Increase { since: now, workers: consuming });
        }
        while let Some(increase) =
            self.increases.pop_front_if(|increase| is_warm(now - increase.since, warmup))
        {
            warm = increase.workers;
        }
        self.warm = Some(warm);
        warm
    }

    pub fn is_warming(&self) -> bool {
        !self.increases.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn usage_is_that_of_warm_workers_or_of_all_while_none_is_warm() {
        let worker = |seconds: Option<u64>| ResourceUsage {
            consuming_for: seconds.map(Duration::from_secs),
            ..ResourceUsage::default()
        };
        let workers = [worker(None), worker(Some(9)), worker(Some(10))];
        assert_eq!(warm_workers(&workers, Duration::from_secs(10)), [worker(Some(10))]);
        assert_eq!(warm_workers(&workers, Duration::from_secs(11)), workers);
    }
}
