//! The baselines, each with its settings picked in hindsight.

use anyhow::{Context, Result};
use queuepace::{Outcome, smallest_fixed};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::{
    keda::{Keda, Settings},
    scenario::{Draw, MAX_WORKERS},
};

/// A row of `reference.csv`: the baselines' costs and settings on one scenario.
#[derive(Deserialize, Serialize)]
pub struct Reference {
    pub name: String,
    pub fixed: f64,
    pub fixed_workers: u32,
    pub keda: f64,
    pub keda_settings: String,
    pub keda_tuned: f64,
    pub keda_tuned_settings: String,
}

pub fn keda(draw: &Draw, settings: Settings, give_up: bool) -> Outcome {
    let workers = draw.first_workers().max(settings.min);
    draw.run(&mut Keda::new(settings, workers, MAX_WORKERS), workers, give_up)
}

/// Finds each baseline's cheapest run that counts.
pub fn search(draw: &Draw) -> Result<Reference> {
    let (scenario, setup) = (draw.scenario, draw.scenario.setup());
    let impossible = || format!("{}: no baseline keeps the SLA", scenario.name);
    let (workers, fixed) =
        smallest_fixed(&draw.load, setup, scenario.sla()).with_context(impossible)?;
    let cheapest = |candidates: Vec<Settings>| {
        let runs =
            candidates.into_par_iter().map(|settings| (keda(draw, settings, true), settings));
        let costs = runs.filter(|(run, _)| scenario.counts(run)).map(|(run, s)| (run.cost(), s));
        costs.min_by(|a, b| a.0.total_cmp(&b.0)).with_context(impossible)
    };
    let plain = cheapest(Settings::plain(workers))?;
    let pace = f64::from(setup.concurrency) / scenario.service_mean_s;
    let tuned = cheapest([Settings::tuned(workers, pace), vec![plain.1]].concat())?;
    let rounded = |cost: f64| (cost * 1000.0).round() / 1000.0;
    Ok(Reference {
        name: scenario.name.clone(),
        fixed: rounded(fixed.cost()),
        fixed_workers: workers,
        keda: rounded(plain.0),
        keda_settings: plain.1.to_string(),
        keda_tuned: rounded(tuned.0),
        keda_tuned_settings: tuned.1.to_string(),
    })
}
