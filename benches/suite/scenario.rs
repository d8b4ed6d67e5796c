//! A suite's scenarios, and one run of a scaler on one of them.

use std::{fs, ops::ControlFlow, path::Path, time::Duration};

use anyhow::{Context, Result, anyhow};
use clap::ValueEnum;
use queuepace::{
    Counting, Load, Outcome, Pattern, Policy, QueuepaceScaler, Replay, Scaler, Seconds, Setup, Sla,
    Trace, run_simulation,
};
use serde::{Deserialize, de::DeserializeOwned};

pub const MAX_WORKERS: u32 = 500;

/// A row of `suite.csv`.
#[derive(Clone, Deserialize)]
pub struct Scenario {
    pub name: String,
    /// A file among the traces, or a built-in pattern at one message a second.
    trace: String,
    from_s: Seconds,
    to_s: Seconds,
    rate_scale: f64,
    pub service_mean_s: Seconds,
    /// Multiplies service times from the middle on.
    late_slowdown: f64,
    sla_percentile: f64,
    sla_s: Seconds,
    startup_s: Seconds,
    min_life_s: Seconds,
    concurrency: Option<u32>,
    prefetch: Option<u32>,
    starts_per_s: Option<f64>,
}

/// A scenario with its messages drawn.
pub struct Draw<'a> {
    pub scenario: &'a Scenario,
    pub load: Load,
}

pub fn read_csv<T: DeserializeOwned>(path: &Path) -> Result<Vec<T>> {
    let rows = csv::Reader::from_path(path).and_then(|mut file| file.deserialize().collect());
    rows.with_context(|| format!("cannot read {}", path.display()))
}

impl Scenario {
    pub fn sla(&self) -> Sla {
        Sla::new(self.sla_percentile, Duration::from_secs_f64(self.sla_s)).expect("a valid SLA")
    }

    pub fn setup(&self) -> Setup {
        let concurrency = self.concurrency.unwrap_or(1);
        Setup {
            startup: self.startup_s,
            start_gap: self.starts_per_s.map_or(0.0, f64::recip),
            concurrency,
            prefetch: self.prefetch.unwrap_or(concurrency),
            counting: Counting::Management,
        }
    }

    pub fn draw(&self, traces: &Path, seed: u64) -> Result<Draw<'_>> {
        let (trace, scale) = match Pattern::from_str(&self.trace, false) {
            Ok(pattern) => {
                (pattern.trace(self.rate_scale, self.to_s, seed).map_err(anyhow::Error::msg)?, 1.0)
            }
            Err(_) => {
                let path = traces.join(format!("{}.csv", self.trace));
                let named = |cause| anyhow!("{}: {cause}", path.display());
                let text = fs::read_to_string(&path).map_err(|error| named(error.to_string()))?;
                (Trace::parse(&text).map_err(named)?, self.rate_scale)
            }
        };
        let (from, length) = (self.from_s, Some(self.to_s - self.from_s));
        let replay =
            Replay { from, length, scale, service_time: self.service_mean_s, spread: 0.5, seed };
        let mut load = trace.replay(&replay).map_err(anyhow::Error::msg)?;
        for message in load.messages.iter_mut().filter(|message| message.at >= load.length / 2.0) {
            message.work *= self.late_slowdown;
        }
        Ok(Draw { scenario: self, load })
    }

    /// A run counts only if it keeps the SLA, and not by churning.
    pub fn counts(&self, outcome: &Outcome) -> bool {
        outcome.keeps_sla()
            && (outcome.starts == 0 || outcome.mean_worker_lifetime() >= self.min_life_s)
    }
}

impl Draw<'_> {
    /// One more than the first minute's load needs.
    pub fn first_workers(&self) -> u32 {
        self.load.workers_needed(60.0, self.scenario.setup().concurrency).ceil() as u32 + 1
    }

    /// With `give_up`, a run ends as soon as it has lost the SLA.
    pub fn run(&self, scaler: &mut impl Scaler, workers: u32, give_up: bool) -> Outcome {
        let (setup, sla) = (self.scenario.setup(), self.scenario.sla());
        let allowed = sla.budget() * self.load.messages.len() as f64;
        run_simulation(&self.load, setup, workers, Some(sla), scaler, |_, _, outcome| {
            let lost = give_up && outcome.late as f64 > allowed;
            if lost { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })
    }

    /// It is told the SLA and nothing else.
    pub fn queuepace(&self) -> Outcome {
        let policy = Policy::of_sla(self.scenario.sla(), 0.0, 0, MAX_WORKERS);
        self.run(&mut QueuepaceScaler::new(policy, Default::default()), self.first_workers(), false)
    }
}
