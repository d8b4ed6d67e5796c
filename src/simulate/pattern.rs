//! Made-up traffic, for a first look without a trace.

use std::f64::consts::TAU;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::{Distribution, Poisson};

use super::{
    Trace,
    trace::{Row, within_limits},
};
use crate::model::Seconds;

/// Each has about the same number of messages in the long run.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Pattern {
    /// Random arrivals at one rate
    Steady,
    /// A trickle, with bursts of about 20 s every few minutes
    Bursts,
    /// A trickle, with a large batch dumped on it about every ten minutes
    Batches,
    /// Rises and falls every 30 minutes
    Wave,
    /// Rises and falls every 24 hours
    Daily,
}

impl Pattern {
    /// `rate` is in messages a second, on average.
    pub fn trace(self, rate: f64, length: Seconds, seed: u64) -> Result<Trace, String> {
        within_limits(rate * length, length)?;
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        // A surge's share of the time, its mean length, and its present height over the mean rate.
        let (share, span) = if self == Self::Batches { (1.0 / 300.0, 2.0) } else { (0.1, 20.0) };
        let mut surge = 0.0;
        let rows = (0..length.ceil() as u64).map(|second| {
            if surge > 0.0 && random.random_bool(1.0 / span) {
                surge = 0.0;
            } else if surge == 0.0 && random.random_bool(share / (1.0 - share) / span) {
                surge = random.random_range(0.4..1.6) * 0.8 / share;
            }
            let wave = |period: Seconds| 1.0 - 0.85 * (TAU * second as f64 / period).cos();
            let level = match self {
                Self::Steady => 1.0,
                Self::Bursts | Self::Batches => 0.2 + surge,
                Self::Wave => wave(1800.0),
                Self::Daily => wave(86_400.0),
            };
            let count = Poisson::new(rate * level).map_or(0.0, |count| count.sample(&mut random));
            Row { at: second as f64, value: count }
        });
        Ok(Trace::counts(rows.collect()))
    }
}
