use std::collections::BTreeMap;

use crate::model::{Cohort, Metrics, Seconds};

/// The critical times of one grain, in buckets 1% wide, so that more messages take no more room.
/// Each bucket has the age of its oldest message.
#[derive(Default)]
pub(super) struct Times(BTreeMap<i32, Cohort>);

impl Times {
    pub fn add(&mut self, cohorts: &[Cohort]) {
        for &Cohort { age, count } in cohorts.iter().filter(|cohort| cohort.count > 0.0) {
            let key = (age.clamp(1e-3, 1e7).ln() * 100.0).floor() as i32;
            let bucket = self.0.entry(key).or_insert(Cohort { age, count: 0.0 });
            *bucket = Cohort { age: bucket.age.max(age), count: bucket.count + count };
        }
    }

    /// Ends the grain. What is unfinished takes at least its age, so it can raise the percentile
    /// and never lowers it.
    pub fn close(mut self, percentile: f64, metrics: &Metrics) -> Option<Seconds> {
        let finished = self.percentile(percentile);
        self.add(&metrics.waiting);
        match (finished, self.percentile(percentile)) {
            (Some(finished), Some(all)) => Some(finished.max(all)),
            (_, Some(waiting)) => Some(waiting),
            // With no message at all this is 0; with stuck workers, how long they have been so.
            (_, None) => metrics.oldest_age,
        }
    }

    fn percentile(&self, percentile: f64) -> Option<Seconds> {
        let mut left = self.0.values().map(|bucket| bucket.count).sum::<f64>() * percentile / 100.0;
        let reached = self.0.values().find(|bucket| {
            left -= bucket.count;
            left <= 1e-9
        });
        reached.map(|bucket| bucket.age)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_million_messages_take_a_few_hundred_buckets_and_lose_under_a_percent() {
        let mut times = Times::default();
        (1..=1_000_000).for_each(|n| times.add(&[Cohort { age: n as f64 / 1e5, count: 1.0 }]));
        assert!(times.0.len() < 1000);
        let p95 = times.close(95.0, &Metrics::default()).unwrap();
        assert!((9.5..9.6).contains(&p95), "{p95}");
    }
}
