//! What keeping the SLA costs, in simulation, beside a fixed pool and KEDA.
//! docs/benchmarks.md has the method.

mod baselines;
mod keda;
mod scenario;

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Parser;
use queuepace::{FixedScaler, Outcome, Span};
use rayon::prelude::*;

use baselines::Reference;
use scenario::{Scenario, read_csv};

#[derive(Parser)]
struct Args {
    /// Holds suite.csv and reference.csv
    #[arg(default_value = "benches/suite/generated")]
    folder: PathBuf,
    /// Holds the traces [default: FOLDER/traces]
    #[arg(long)]
    traces: Option<PathBuf>,
    /// Only the scenarios whose name has this in it
    #[arg(long, default_value = "")]
    only: String,
    #[arg(long, default_value_t = 5)]
    seeds: u64,
    /// Search the baselines' settings, and print a reference.csv
    #[arg(long)]
    search: bool,
    /// Run the baselines at the settings of reference.csv, and compare all scalers' tails
    #[arg(long)]
    baselines: bool,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

impl Args {
    fn traces(&self) -> PathBuf {
        self.traces.clone().unwrap_or_else(|| self.folder.join("traces"))
    }
}

fn main() -> Result<()> {
    let args = Args::parse();
    let mut suite: Vec<Scenario> = read_csv(&args.folder.join("suite.csv"))?;
    suite.retain(|scenario| scenario.name.contains(&args.only));
    if args.search {
        let mut output = csv::Writer::from_writer(std::io::stdout());
        for scenario in &suite {
            output.serialize(baselines::search(&scenario.draw(&args.traces(), 1)?)?)?;
            output.flush()?;
        }
        return Ok(());
    }
    let references: Vec<Reference> = read_csv(&args.folder.join("reference.csv"))?;
    let pairs = suite.iter().map(|scenario| {
        let reference = references.iter().find(|reference| reference.name == scenario.name);
        let remedy = || format!("{} is not in reference.csv: add it with --search", scenario.name);
        Ok((scenario, reference.with_context(remedy)?))
    });
    let pairs = pairs.collect::<Result<Vec<_>>>()?;
    if args.baselines { tails(&args, &pairs) } else { costs(&args, &pairs) }
}

fn costs(args: &Args, pairs: &[(&Scenario, &Reference)]) -> Result<()> {
    let runs = pairs.par_iter().map(|(scenario, _)| {
        let seeds = (1..=args.seeds).into_par_iter();
        seeds.map(|seed| Ok(scenario.draw(&args.traces(), seed)?.queuepace())).collect()
    });
    let runs: Vec<Vec<Outcome>> = runs.collect::<Result<_>>()?;
    println!(
        "| Scenario | Runs that count | Most late | Least life | Cost | `fixed` | `keda` \
         | `keda_tuned` | Idle / `keda` | Idle / `keda_tuned` |\n{}|",
        "|---".repeat(10)
    );
    let (mut counting, mut worst, mut plain, mut tuned) = (0, 0f64, Vec::new(), Vec::new());
    for ((scenario, reference), runs) in pairs.iter().zip(&runs) {
        let Reference { name, fixed, keda, keda_tuned, .. } = reference;
        let good = runs.iter().filter(|run| scenario.counts(run)).count();
        let cost = mean(runs.iter().map(Outcome::cost));
        let late = 100.0 * runs.iter().map(Outcome::late_share).fold(0.0, f64::max);
        let life = runs.iter().map(Outcome::mean_worker_lifetime).fold(f64::INFINITY, f64::min);
        let [to_plain, to_tuned] = [keda, keda_tuned].map(|other| (cost - 1.0) / (other - 1.0));
        println!(
            "| {name} | {good} | {late:.2}% of {}% | {life:.0} s | {cost:.3} | {fixed:.3} | {keda:.3} \
             | {keda_tuned:.3} | {to_plain:.2} | {to_tuned:.2} |",
            queuepace::Rounded(100.0 * scenario.sla().budget()),
        );
        (counting, worst) = (counting + good, worst.max(cost / keda));
        // No one scenario may carry a mean.
        plain.push(to_plain.max(0.1));
        tuned.push(to_tuned.max(0.1));
    }
    plain.sort_by(f64::total_cmp);
    let geometric = |ratios: &[f64]| mean(ratios.iter().map(|ratio| ratio.ln())).exp();
    println!("\nRuns that count: {counting} of {}", runs.concat().len());
    println!("Idle against keda, geometric mean: {:.3}", geometric(&plain));
    println!("Idle against keda, median scenario: {:.3}", plain[plain.len() / 2]);
    println!("Cost against keda, worst scenario: {worst:.3}");
    println!("Idle against keda_tuned, geometric mean: {:.3}", geometric(&tuned));
    Ok(())
}

fn tails(args: &Args, pairs: &[(&Scenario, &Reference)]) -> Result<()> {
    println!("Each cell: late share of the worst hour; p99.9; cost over the reference's.\n");
    println!("| Scenario | queuepace | `fixed` | `keda` | `keda_tuned` |\n{}|", "|---".repeat(5));
    for (scenario, reference) in pairs {
        let (plain, tuned) =
            (reference.keda_settings.parse()?, reference.keda_tuned_settings.parse()?);
        let seeds = (1..=args.seeds).into_par_iter().map(|seed| {
            let (draw, workers) = (scenario.draw(&args.traces(), seed)?, reference.fixed_workers);
            let keda = |settings| baselines::keda(&draw, settings, false);
            Ok([
                draw.queuepace(),
                draw.run(&mut FixedScaler(workers), workers, false),
                keda(plain),
                keda(tuned),
            ])
        });
        let seeds: Vec<[Outcome; 4]> = seeds.collect::<Result<_>>()?;
        let costs = [None, Some(reference.fixed), Some(reference.keda), Some(reference.keda_tuned)];
        let cells = costs.iter().enumerate().map(|(scaler, cost)| {
            let of =
                |figure: fn(&Outcome) -> f64| mean(seeds.iter().map(|runs| figure(&runs[scaler])));
            let tail = Span(of(|run| run.percentile(99.9).unwrap_or(f64::NAN)));
            let check =
                cost.map_or(String::new(), |cost| format!("; {:.2}", of(Outcome::cost) / cost));
            format!("{:.1}%; {tail}{check}", 100.0 * of(Outcome::worst_hour))
        });
        println!("| {} | {} |", scenario.name, Vec::from_iter(cells).join(" | "));
    }
    Ok(())
}

fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    values.sum::<f64>() / count
}
