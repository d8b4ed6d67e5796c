//! The result of a simulation, compared with that of a fixed number of workers.

use serde::Serialize;

use crate::{
    cli::output::{cell, table},
    model::{Rounded, Seconds, Sla, Span},
    simulate::Outcome,
};

const SECONDS_PER_HOUR: f64 = 3600.0;
/// Avoids a division by zero for a run that had no workers.
const MIN_WORKER_SECONDS: Seconds = 1e-9;

#[derive(Serialize)]
pub struct SimulationSummary {
    pub sla: Option<String>,
    pub seconds: Seconds,
    #[serde(flatten)]
    pub run: RunResult,
    /// The smallest fixed pool that keeps the SLA.
    pub fixed: Option<RunResult>,
    pub warnings: Vec<String>,
}

#[derive(Serialize)]
pub struct RunResult {
    messages: u64,
    late: Option<u64>,
    sla_kept: Option<bool>,
    worker_seconds: Seconds,
    busy_seconds: Seconds,
    cost: Option<f64>,
    starts: u64,
    peak_workers: u32,
    critical_time: CriticalTimePercentiles,
}

#[derive(Serialize)]
struct CriticalTimePercentiles {
    p50: Option<Seconds>,
    p95: Option<Seconds>,
    p99: Option<Seconds>,
}

impl RunResult {
    pub fn new(outcome: &Outcome, peak_workers: u32, sla: Option<Sla>, price: Option<f64>) -> Self {
        let [p50, p95, p99] = [50.0, 95.0, 99.0].map(|percentile| outcome.percentile(percentile));
        Self {
            messages: outcome.messages,
            late: sla.map(|_| outcome.late),
            sla_kept: sla.map(|_| outcome.keeps_sla()),
            worker_seconds: outcome.worker_seconds,
            busy_seconds: outcome.busy_seconds,
            cost: price.map(|price| price * outcome.worker_seconds / SECONDS_PER_HOUR),
            starts: outcome.starts,
            peak_workers,
            critical_time: CriticalTimePercentiles { p50, p95, p99 },
        }
    }

    fn row(&self, name: &str) -> [String; 10] {
        let CriticalTimePercentiles { p50, p95, p99 } = self.critical_time;
        let percent = |share: f64| format!("{}%", Rounded(100.0 * share));
        [
            name.into(),
            cell(p50.map(Span)),
            cell(p95.map(Span)),
            cell(p99.map(Span)),
            cell(self.late.map(|late| percent(late as f64 / self.messages as f64))),
            Rounded(self.worker_seconds / SECONDS_PER_HOUR).to_string(),
            percent(self.busy_seconds / self.worker_seconds.max(MIN_WORKER_SECONDS)),
            cell(self.cost.map(|cost| format!("{cost:.2}"))),
            self.starts.to_string(),
            self.peak_workers.to_string(),
        ]
    }
}

impl SimulationSummary {
    pub fn text(&self) -> String {
        let mut title =
            format!("Simulated {} messages over {}", self.run.messages, Span(self.seconds));
        if let Some((sla, kept)) = self.sla.as_ref().zip(self.run.sla_kept) {
            title += &format!(": {sla} is {}", if kept { "kept" } else { "MISSED" });
        }
        let header =
            ["", "P50", "P95", "P99", "LATE", "WORKER-HOURS", "BUSY", "COST", "STARTS", "PEAK"];
        let fixed = self.fixed.iter().map(|run| run.row("smallest fixed pool"));
        let rows = [self.run.row("queuepace")].into_iter().chain(fixed);
        let warnings = self.warnings.iter().map(|warning| format!("\nwarning: {warning}"));
        format!("{title}\n\n{}{}", table(header, rows), String::from_iter(warnings))
    }
}
