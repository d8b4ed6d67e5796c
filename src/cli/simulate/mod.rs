mod args;
mod recorded;
mod summary;

use std::{fs, ops::ControlFlow, path::Path, thread, time::Instant};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};
use itertools::Itertools;

pub use args::Args;

use super::spinner::{PROGRESS_DELAY, Spinner};
use crate::{
    config::Policy,
    model::{Builtin, Metric, Rounded, Span},
    simulate::{self, Load, Outcome, Plot, QueuepaceScaler, World},
};
use recorded::RecordedPool;
use summary::{RunResult, SimulationSummary};

pub async fn run(args: Args) -> Result<()> {
    let past = match args.traffic.history {
        Some(length) => {
            Some(RecordedPool::fetch(&args.remote.client(None), args.rules.pool(), length).await?)
        }
        None => None,
    };
    let wait = Spinner::show("reading the traffic");
    let (policy, price) = args.rules.policy(past.as_ref())?;
    let setup = args.workers.setup(past.as_ref())?;
    let (load, start) = args.traffic.load(past.as_ref())?;
    drop(wait);
    let sla = policy.default_profile.sla;
    let mut series = args.series.as_deref().map(SeriesFile::create).transpose()?;
    let mut plot = args.plot.as_ref().map(|_| Plot::new(load.length, sla));
    let mut progress = Progress::new(load.length);
    let mut peak = 0;

    let (outcome, fixed) = thread::scope(|scope| {
        let fixed = scope.spawn(|| simulate::smallest_fixed(&load, setup, sla?));
        let workers = args.workers.at_start.unwrap_or(policy.default_profile.min);
        let mut scaler = QueuepaceScaler::new(policy.clone(), start);
        let outcome = simulate::run(&load, setup, workers, sla, &mut scaler, |world, scaler, _| {
            peak = peak.max(world.fleet().size());
            if let Some(plot) = &mut plot {
                plot.record(world);
            }
            if let Some(series) = &mut series {
                series.record(world, scaler);
            }
            progress.show(world);
            ControlFlow::Continue(())
        });
        progress.bar.finish_and_clear();
        let _wait = Spinner::show("searching for the smallest fixed pool");
        (outcome, fixed.join().expect("the search does not panic"))
    });

    if let Some((series, path)) = series.zip(args.series) {
        series.finish().with_context(|| cannot_write(&path))?;
    }
    if let Some((plot, path)) = plot.zip(args.plot) {
        let svg = plot.svg(fixed.as_ref().map(|(workers, _)| *workers))?;
        fs::write(&path, svg).with_context(|| cannot_write(&path))?;
    }
    let summary = SimulationSummary {
        sla: sla.map(|sla| sla.to_string()),
        seconds: load.length,
        warnings: warnings(&policy, &load, &outcome, peak),
        run: RunResult::new(&outcome, peak, sla, price),
        fixed: fixed.map(|(workers, outcome)| RunResult::new(&outcome, workers, sla, price)),
    };
    args.output.print(&summary, SimulationSummary::text)
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

fn warnings(policy: &Policy, load: &Load, outcome: &Outcome, peak: u32) -> Vec<String> {
    let is_external =
        |metric: &&Metric| !matches!(metric, Metric::Own(own) if !matches!(own, Builtin::Usage(_)));
    let external = policy.metrics().filter(is_external).map(Metric::to_string).unique();
    let mut warnings = external
        .map(|name| format!("{name} is not simulated, so it is missing, and nothing scales in"))
        .collect_vec();
    if let Some(sla) = policy.default_profile.sla.filter(|_| !outcome.keeps_sla()) {
        let share_over_limit = load.share_over_limit(sla);
        if share_over_limit > sla.budget() {
            warnings.push(format!(
                "service time alone is over {} for {}% of the messages, so no number of workers \
                 can keep {sla}: raise the limit or make the work faster",
                Span(sla.limit()),
                Rounded(100.0 * share_over_limit),
            ));
        } else if peak >= policy.default_profile.max {
            warnings.push(format!("the pool was at its maximum of {peak}: try a higher --max"));
        } else {
            warnings.push("bursts outran the starts: try --min or --headroom".into());
        }
    }
    warnings
}

/// A bar on the terminal, once a run turns out to be long.
struct Progress {
    bar: ProgressBar,
    started: Instant,
    steps: u64,
}

impl Progress {
    /// Reading the clock in every step would slow the simulation down.
    const STEPS_PER_UPDATE: u64 = 64;

    fn new(length: f64) -> Self {
        let style = ProgressStyle::with_template("simulating {wide_bar} {percent}%");
        let bar = ProgressBar::new(length as u64).with_style(style.expect("a valid template"));
        Self { bar, started: Instant::now(), steps: 0 }
    }

    fn show(&mut self, world: &World) {
        self.steps += 1;
        if self.steps.is_multiple_of(Self::STEPS_PER_UPDATE)
            && self.started.elapsed() > PROGRESS_DELAY
        {
            self.bar.set_position(world.now() as u64);
        }
    }
}

/// Each step as a row of CSV. The first failure is kept until the run has ended.
struct SeriesFile(csv::Result<csv::Writer<fs::File>>);

impl SeriesFile {
    fn create(path: &Path) -> Result<Self> {
        let mut file = csv::Writer::from_path(path).with_context(|| cannot_write(path))?;
        let header = "time_s,sent,finished,backlog,ready,running,starting,draining,desired,\
                      slowest_s,reason";
        file.write_record(header.split(','))?;
        Ok(Self(Ok(file)))
    }

    fn record(&mut self, world: &World, scaler: &QueuepaceScaler) {
        let Ok(file) = &mut self.0 else { return };
        let totals = world.totals();
        let fleet = world.fleet();
        let decision = scaler.decision();
        let slowest = world.finished().iter().map(|(_, time)| *time as f32).reduce(f32::max);
        let queue = (totals.published, totals.acked, totals.ready + totals.unacked, totals.ready);
        let workers = (fleet.running, fleet.starting, fleet.draining, decision.desired);
        let row = (world.now(), queue, workers, slowest, decision.reasons.iter().join("; "));
        if let Err(error) = file.serialize(row) {
            self.0 = Err(error);
        }
    }

    fn finish(self) -> Result<()> {
        Ok(self.0?.flush()?)
    }
}
