use crate::model::{Cohort, Metrics, Seconds, TOLERANCE};

const SHORTEST: Seconds = 1e-3;
const LONGEST: Seconds = 1e7;

/// The critical times of one grain, in buckets under 1% wide, so that more messages take no more
/// room. Each bucket has the age of its oldest message.
#[derive(Default)]
pub struct LatencyHistogram {
    buckets: Vec<Cohort>,
    count: f64,
}

/// The exponent and the first seven bits of a float rise as its logarithm does, and cost nothing.
fn bucket(age: Seconds) -> usize {
    let leading = |age: Seconds| (age.to_bits() >> 45) as usize;
    leading(age.clamp(SHORTEST, LONGEST)) - leading(SHORTEST)
}

impl LatencyHistogram {
    pub fn add(&mut self, cohorts: &[Cohort]) {
        let mut added = 0.0;
        for &Cohort { age, count } in cohorts.iter().filter(|it| it.count > 0.0 && !it.age.is_nan())
        {
            let index = bucket(age);
            if index >= self.buckets.len() {
                self.buckets.resize(index + 1, Cohort { age: 0.0, count: 0.0 });
            }
            let bucket = &mut self.buckets[index];
            *bucket = Cohort { age: bucket.age.max(age), count: bucket.count + count };
            added += count;
        }
        self.count += added;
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
        let mut slower = self.count * (100.0 - percentile) / 100.0 * (1.0 + TOLERANCE);
        let reached = self.buckets.iter().rfind(|bucket| {
            slower -= bucket.count;
            slower < 0.0
        });
        reached.map(|bucket| bucket.age)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_million_messages_take_few_buckets_and_lose_under_a_percent() {
        let mut times = LatencyHistogram::default();
        (1..=1_000_000).for_each(|n| times.add(&[Cohort { age: n as f64 / 1e5, count: 1.0 }]));
        assert!(times.buckets.len() < 2000);
        let p95 = times.close(95.0, &Metrics::default()).unwrap();
        assert!((9.5..9.6).contains(&p95), "{p95}");
    }
}
