//! Synthetic traffic, for simulating without a trace.

use std::{f64::consts::TAU, ops::Range};

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::{Distribution, Poisson};

use super::trace::{Trace, TraceRow, check_run_size};
use crate::model::Seconds;

/// How the surges of a pattern come and go.
struct SurgeShape {
    /// The fraction of the time that is within a surge.
    time_share: f64,
    mean_length: Seconds,
}

const BURSTS: SurgeShape = SurgeShape { time_share: 0.1, mean_length: 20.0 };
const BATCHES: SurgeShape = SurgeShape { time_share: 1.0 / 300.0, mean_length: 2.0 };
/// The fractions of all messages that arrive in surges, and at a constant rate.
const SURGE_SHARE: f64 = 0.8;
const BASELINE_SHARE: f64 = 0.2;
/// The height of a surge, relative to the mean height.
const SURGE_HEIGHT_RANGE: Range<f64> = 0.4..1.6;
/// How far a wave deviates from the mean rate, as a fraction of it.
const WAVE_AMPLITUDE: f64 = 0.85;
const WAVE_PERIOD: Seconds = 1800.0;
const DAILY_PERIOD: Seconds = 86_400.0;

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
        check_run_size(rate * length, length)?;
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let SurgeShape { time_share, mean_length } =
            if self == Self::Batches { BATCHES } else { BURSTS };
        // The probabilities that a surge ends and that one starts, in each second.
        let end_probability = 1.0 / mean_length;
        let start_probability = time_share / (1.0 - time_share) / mean_length;
        // The rate of the current surge, relative to `rate`.
        let mut surge = 0.0;
        let rows = (0..length.ceil() as u64).map(|second| {
            if surge > 0.0 && random.random_bool(end_probability) {
                surge = 0.0;
            } else if surge == 0.0 && random.random_bool(start_probability) {
                surge = random.random_range(SURGE_HEIGHT_RANGE) * SURGE_SHARE / time_share;
            }
            let wave =
                |period: Seconds| 1.0 - WAVE_AMPLITUDE * (TAU * second as f64 / period).cos();
            let level = match self {
                Self::Steady => 1.0,
                Self::Bursts | Self::Batches => BASELINE_SHARE + surge,
                Self::Wave => wave(WAVE_PERIOD),
                Self::Daily => wave(DAILY_PERIOD),
            };
            let count = Poisson::new(rate * level).map_or(0.0, |count| count.sample(&mut random));
            TraceRow { at: second as f64, value: count }
        });
        Ok(Trace::counts(rows.collect()))
    }
}
