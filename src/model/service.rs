//! How long workers take to process a message, and to start.

use serde::{Deserialize, Serialize};

use super::Seconds;

/// How long messages take inside a worker, as a lognormal distribution.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ServiceModel {
    pub mean: Seconds,
    /// The standard deviation of the logarithm: 0.5 puts one message in 100 at 2.8 times the mean.
    pub spread: f64,
    /// How many messages one worker handles at once.
    pub concurrency: f64,
    /// How many messages one worker holds, started or not. At least `concurrency`.
    pub prefetch: f64,
}

impl ServiceModel {
    /// Messages a second from one busy worker.
    pub fn throughput(&self) -> f64 {
        self.concurrency / self.mean
    }

    /// The same workers, if they also spend `overhead` for each message on something else. That
    /// lowers their throughput, but makes no message take longer.
    pub fn with_overhead(self, overhead: Seconds) -> Self {
        let working_share = 1.0 / (1.0 + overhead * self.throughput());
        Self {
            concurrency: self.concurrency * working_share,
            prefetch: self.prefetch * working_share,
            ..self
        }
    }

    /// How long a message waits at the back of a full prefetch buffer.
    pub fn buffer_wait(&self) -> Seconds {
        (self.prefetch - self.concurrency) / self.throughput()
    }

    /// How long a worker may need for all messages that it holds.
    pub fn longest_hold(&self) -> Seconds {
        /// The quantile of service time that stands for the longest job.
        const LONGEST_QUANTILE: f64 = 0.999;
        self.quantile(LONGEST_QUANTILE) + self.buffer_wait()
    }

    /// The time that this share of messages stays under.
    pub fn quantile(&self, share: f64) -> Seconds {
        // Tukey's approximation of the normal quantile: z = scale * (p^lambda - (1 - p)^lambda).
        const SCALE: f64 = 4.91;
        const LAMBDA: f64 = 0.14;
        let z = SCALE * (share.powf(LAMBDA) - (1.0 - share).powf(LAMBDA));
        self.mean * (self.spread * (z - self.spread / 2.0)).exp()
    }

    /// The share of messages that take longer than `time`.
    pub fn share_over(&self, time: Seconds) -> f64 {
        if time <= 0.0 {
            return 1.0;
        }
        // Page's approximation of the normal tail: 1 / (1 + exp(linear * z + cubic * z^3)).
        const LINEAR: f64 = 1.5976;
        const CUBIC: f64 = 0.070566;
        let z = (time / self.mean).ln() / self.spread + self.spread / 2.0;
        1.0 / (1.0 + (LINEAR * z + CUBIC * z.powi(3)).exp())
    }
}

/// How long workers take from being requested to consuming.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct StartupTime {
    /// The time for the first worker of a batch.
    pub first: Seconds,
    /// The time that each further worker adds, since engines start only so many a second.
    #[serde(rename = "each_more")]
    pub per_additional_worker: Seconds,
}

impl StartupTime {
    /// Assumed until the first start has been timed.
    pub const ASSUMED: Self = Self { first: 1.0, per_additional_worker: 0.0 };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_and_tails_match_the_lognormal_distribution() {
        let service = ServiceModel { mean: 2.0, spread: 0.5, concurrency: 1.0, prefetch: 1.0 };
        for (share, exact) in [(0.5, 1.765), (0.95, 4.017), (0.99, 5.648)] {
            assert!((service.quantile(share) / exact - 1.0).abs() < 0.01);
            assert!((service.share_over(exact) / (1.0 - share) - 1.0).abs() < 0.02);
        }
    }
}
