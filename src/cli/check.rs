//! `queuepace check` tests the settings, the engines, the brokers and the metric queries.

use std::fmt::Display;

use anyhow::{Result, bail};
use chrono::Utc;
use futures_util::{StreamExt, stream};
use itertools::Itertools;
use serde::Serialize;

use super::{client::StateFlags, output::Output, project, spinner::Spinner};
use crate::{
    api::StateDir,
    broker::{Broker, WatchSet},
    config::{
        self, CustomMetric, CustomMetrics, Flags, Invalid, MetricSource, PoolSettings, Settings,
    },
    decide::lint,
    model::{Amount, BrokerSnapshot, Count, QueueReading, Warning, is_pattern},
    sources::Prometheus,
    workers::{Engines, discover_pools},
};

/// How many pools are checked with their engine at a time.
const CONCURRENT_POOL_CHECKS: usize = 16;

#[derive(clap::Args)]
pub struct Args {
    /// Check the settings alone
    #[arg(long)]
    offline: bool,
    #[command(flatten)]
    flags: Flags,
    #[command(flatten)]
    state: StateFlags,
    #[command(flatten)]
    output: Output,
}

#[derive(Default, Serialize)]
struct CheckReport {
    passed: Vec<String>,
    warnings: Vec<String>,
    errors: Vec<String>,
}

pub async fn run(args: Args) -> Result<()> {
    let settings = Spinner::during("reading the settings", async { args.flags.load() }).await?;
    let mut report = CheckReport::default();
    let mut pools = settings.pools.clone();
    if !args.offline {
        let state = args.state.dir();
        pools =
            Spinner::during("asking the engine", report.check_engines(&settings, &state)).await?;
        for (name, broker) in settings.all_brokers() {
            let _wait = Spinner::show(format!("asking the broker at {}", broker.amqp));
            let pools = pools.iter().filter(|pool| pool.broker == name).cloned().collect_vec();
            if let Err(error) = report.check_broker(broker, &pools).await {
                report.errors.push(format!("{error:#}"));
            }
        }
        Spinner::during("asking Prometheus", report.check_queries(&pools)).await;
    }
    report.check_policies(&pools, settings.max_workers);
    let pool_count = Count(pools.len() as u32, "pool");
    report.passed.insert(0, format!("the settings describe {pool_count}"));
    args.output.print(&report, CheckReport::text)?;
    if !report.errors.is_empty() {
        bail!(report.errors.join("\nerror: "));
    }
    Ok(())
}

fn about_pool(pool: &PoolSettings, message: impl Display) -> String {
    format!("pool `{}`: {message:#}", pool.name)
}

impl CheckReport {
    /// Returns all pools, including those that services describe in their labels.
    async fn check_engines(
        &mut self,
        settings: &Settings,
        state: &StateDir,
    ) -> Result<Vec<PoolSettings>> {
        let owner = project::find(settings, state).await?;
        let engines = Engines::new(&owner);
        let discovered = discover_pools(&engines, owner.stack(), settings).await;
        self.errors.extend(discovered.failures);
        if !discovered.problems.is_empty() {
            bail!(Invalid(discovered.problems.join("\nerror: ")));
        }
        let pools = discovered.pools;
        let checks = stream::iter(&pools).map(|pool| engines.check(pool));
        let outcomes: Vec<_> = checks.buffered(CONCURRENT_POOL_CHECKS).collect().await;
        for (pool, outcome) in pools.iter().zip(outcomes) {
            match outcome {
                Ok(warnings) => {
                    self.passed.push(about_pool(pool, "its workers can be started"));
                    self.warnings.extend(warnings.iter().map(|warning| about_pool(pool, warning)));
                }
                Err(error) => self.errors.push(about_pool(pool, error)),
            }
            self.check_usage_metrics(&engines, pool, &pools).await;
        }
        Ok(pools)
    }

    /// A rule of `pool` may refer to the resource usage of any of `all_pools`.
    async fn check_usage_metrics(
        &mut self,
        engines: &Engines,
        pool: &PoolSettings,
        all_pools: &[PoolSettings],
    ) {
        for metric in pool.policy.metrics().unique_by(ToString::to_string) {
            if let Some((name, resource)) = metric.usage(&pool.name)
                && let Some(measured_pool) = all_pools.iter().find(|other| other.name == name)
                && let Err(error) = engines.check_usage(measured_pool, resource).await
            {
                self.errors.push(about_pool(pool, format!("metric `{metric}`: {error:#}")));
            }
        }
    }

    async fn check_broker(
        &mut self,
        broker: &config::BrokerSettings,
        pools: &[PoolSettings],
    ) -> Result<()> {
        let (snapshot, warnings) =
            Broker::new(broker)?.inspect(&WatchSet::for_pools(pools)).await?;
        self.passed.push(format!("the broker at {} accepts the login", broker.amqp));
        self.warnings.extend(warnings);
        if let Some(resource) = &snapshot.alarm {
            self.warnings.push(Warning::Alarm(resource.clone()).to_string());
        }
        self.errors
            .extend(snapshot.timing_warnings.iter().map(|timing| timing.warning.to_string()));
        let consumed_queues = pools.iter().flat_map(|pool| pool.queues.clone());
        let rule_queues = pools.iter().flat_map(PoolSettings::rule_queues);
        for queue in consumed_queues.chain(rule_queues).unique() {
            self.check_queue(&snapshot, queue);
        }
        Ok(())
    }

    /// `queue` is the name of one queue, or a pattern that matches several.
    fn check_queue(&mut self, snapshot: &BrokerSnapshot, queue: String) {
        let mut readings = Vec::new();
        for (_, reading) in snapshot.select(std::slice::from_ref(&queue)) {
            match reading {
                Ok(reading) => readings.push(*reading),
                Err(fault) => self.errors.push(fault.to_string()),
            }
        }
        let subject = if is_pattern(&queue) {
            format!("`{queue}` matches {}, with", Count(readings.len() as u32, "queue"))
        } else {
            format!("queue `{queue}` has")
        };
        if let Some(total) = readings.into_iter().reduce(QueueReading::plus) {
            let consumers = Count(total.consumers, "consumer");
            self.passed.push(format!("{subject} {} ready and {consumers}", total.ready));
        }
    }

    /// A correct query may have no value at the moment, so a failed query is only a warning.
    async fn check_queries(&mut self, pools: &[PoolSettings]) {
        let custom_metrics: CustomMetrics =
            pools.iter().flat_map(|pool| pool.custom_metrics.clone()).collect();
        for (name, CustomMetric { origin, unit }) in custom_metrics {
            let MetricSource::Prometheus(query) = origin else { continue };
            match Prometheus::new(*query).ask().await {
                Ok(value) => {
                    self.passed.push(format!("metric `{name}` is {}", Amount(value, unit)))
                }
                Err(cause) => self.warnings.push(format!("metric `{name}`: {cause}")),
            }
        }
    }

    fn check_policies(&mut self, pools: &[PoolSettings], max_workers: Option<u32>) {
        let mut sum_of_minimums = 0;
        for pool in pools {
            for warning in lint(&pool.policy, Utc::now()) {
                self.warnings.push(about_pool(pool, warning));
            }
            sum_of_minimums += pool.policy.profiles().map(|profile| profile.min).max().unwrap_or(0);
        }
        if let Some(limit) = max_workers
            && limit < sum_of_minimums
        {
            self.warnings.push(format!(
                "the pools' highest minimums add up to {sum_of_minimums}, and are kept even above \
                 limits.max_workers ({limit}): raise it if they can fall together"
            ));
        }
    }

    /// Omits the errors, which are printed when the command fails.
    fn text(&self) -> String {
        let passed = self.passed.iter().map(|line| format!("ok: {line}"));
        let warnings = self.warnings.iter().map(|line| format!("warning: {line}"));
        passed.chain(warnings).collect::<Vec<_>>().join("\n")
    }
}
