use std::path::PathBuf;

use anyhow::Result;
use chrono::Utc;
use chrono_tz::Tz;
use itertools::Itertools;
use serde::Serialize;

use super::{output::Output, spinner::Spinner};
use crate::{
    config::{Date, Flags, Invalid, MetricScope},
    control::what_if,
    model::{Count, Metric},
};

#[derive(clap::Args)]
pub struct Args {
    /// A pool of the settings file
    pool: String,
    /// How many workers it has
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(..=1_000_000))]
    workers: u32,
    /// A value that has held for long, such as cpu=70% or backlog=1500; the rest are missing
    #[arg(long, value_name = "METRIC=VALUE", num_args = 1..)]
    set: Vec<String>,
    /// The time for schedules, such as 2027-11-26T08:00+01:00; UTC without an offset [default: now]
    #[arg(long, value_name = "TIME")]
    at: Option<Date>,
    /// The settings file [default: queuepace.toml]
    #[arg(long, short, value_name = "FILE", env = "QUEUEPACE_CONFIG")]
    config: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct WhatIfOutput {
    desired: u32,
    profile: String,
    reasons: Vec<String>,
}

pub fn run(args: Args) -> Result<()> {
    let wait = Spinner::show("reading the settings");
    let settings = Flags { config: args.config, ..Flags::default() }.load_offline()?;
    let pool = settings.pool(&args.pool)?;
    let pools = settings.pools.iter().map(|pool| pool.name.clone()).collect_vec();
    let scope = MetricScope { custom_metrics: &settings.custom_metrics, pools: Some(&pools) };
    let values = (args.set.iter())
        .map(|text| value(text, scope).map_err(|cause| Invalid(format!("--set {text}: {cause}"))));
    let values: Vec<_> = values.try_collect()?;
    let at = args.at.map_or_else(Utc::now, |date| date.to_utc(Tz::UTC));
    let decision = what_if(&pool.policy, at, args.workers, &values);
    drop(wait);
    let answer = WhatIfOutput {
        desired: decision.desired,
        profile: decision.profile.to_string(),
        reasons: decision.reasons.iter().map(ToString::to_string).collect(),
    };
    args.output.print(&answer, |WhatIfOutput { desired, profile, reasons }| {
        let (to, from) = (Count(*desired, "worker"), args.workers);
        format!("{to} (from {from}, under profile `{profile}`)\n  {}", reasons.join("\n  "))
    })
}

fn value(text: &str, scope: MetricScope) -> Result<(Metric, f64), String> {
    let (name, value) = text.rsplit_once('=').ok_or("write METRIC=VALUE, such as backlog=100")?;
    let metric = scope.metric(name)?;
    match metric.unit().parse(value) {
        Ok(value) if value < 0.0 && !matches!(metric, Metric::Custom(..)) => {
            Err(format!("{metric} is never below zero"))
        }
        Ok(value) => Ok((metric, value)),
        Err(form) => Err(format!("`{value}` does not fit {metric}: write {form}")),
    }
}
