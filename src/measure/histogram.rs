//! A compact histogram of the critical times in one period.

use crate::model::{Cohort, Metrics, Seconds, TOLERANCE};

const MIN_AGE: Seconds = 1e-3;
const MAX_AGE: Seconds = 1e7;
/// A bucket is identified by a float's exponent and the first 7 of its 52 mantissa bits.
const IGNORED_MANTISSA_BITS: u32 = 52 - 7;

/// Buckets are under 1% wide, so the size does not depend on the number of messages. Each bucket
/// has the age of its oldest message.
#[derive(Default)]
pub struct LatencyHistogram {
    buckets: Vec<Cohort>,
    count: f64,
}

/// The leading bits of a float grow like its logarithm, and are cheaper to compute.
fn bucket_index(age: Seconds) -> usize {
    let leading_bits = |age: Seconds| (age.to_bits() >> IGNORED_MANTISSA_BITS) as usize;
    leading_bits(age.clamp(MIN_AGE, MAX_AGE)) - leading_bits(MIN_AGE)
}

impl LatencyHistogram {
    pub fn add(&mut self, cohorts: &[Cohort]) {
        let mut added = 0.0;
        for cohort in cohorts.iter().filter(|cohort| cohort.count > 0.0 && !cohort.age.is_nan()) {
            let index = bucket_index(cohort.age);
            if index >= self.buckets.len() {
                self.buckets.resize(index + 1, Cohort { age: 0.0, count: 0.0 });
            }
            let bucket = &mut self.buckets[index];
            bucket.age = bucket.age.max(cohort.age);
            bucket.count += cohort.count;
            added += cohort.count;
        }
        self.count += added;
    }

    /// Ends the period, and returns its percentile. A message that is still waiting takes at least
    /// its present age, so it can raise the percentile but never lowers it.
    pub fn close(mut self, percentile: f64, metrics: &Metrics) -> Option<Seconds> {
        let of_finished = self.percentile(percentile);
        self.add(&metrics.waiting);
        let Some(of_all) = self.percentile(percentile) else {
            // This is 0 if there is no message at all, or else how long workers have been stuck.
            return metrics.oldest_age;
        };
        Some(of_finished.map_or(of_all, |of_finished| of_finished.max(of_all)))
    }

    fn percentile(&self, percentile: f64) -> Option<Seconds> {
        // This many of the slowest messages lie above the percentile.
        let mut to_skip = self.count * (100.0 - percentile) / 100.0 * (1.0 + TOLERANCE);
        for bucket in self.buckets.iter().rev() {
            to_skip -= bucket.count;
            if to_skip < 0.0 {
                return Some(bucket.age);
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_million_messages_take_few_buckets_and_lose_under_a_percent() {
        let mut times = LatencyHistogram::default();
        for n in 1..=1_000_000 {
            times.add(&[Cohort { age: n as f64 / 1e5, count: 1.0 }]);
        }
        assert!(times.buckets.len() < 2000);
        let p95 = times.close(95.0, &Metrics::default()).unwrap();
        assert!((9.5..9.6).contains(&p95), "{p95}");
    }
}
