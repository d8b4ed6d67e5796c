use anyhow::{Result, bail};
use chrono::Utc;
use futures_util::{StreamExt, stream};
use itertools::Itertools;
use serde::Serialize;

use super::{output::Output, project, wait::Wait};
use crate::{
    broker::{Broker, WatchSet},
    config::{self, Custom, Customs, Flags, Invalid, MetricSource, PoolSettings, Settings},
    decide::lint,
    model::{Amount, Count, QueueReading, Warning, is_pattern},
    sources::Prometheus,
    workers::Engines,
    workers::discover_pools,
};

/// How many pools are checked with their engine at a time.
const AT_ONCE: usize = 16;

#[derive(clap::Args)]
pub struct Args {
    /// Check the settings alone
    #[arg(long)]
    offline: bool,
    #[command(flatten)]
    flags: Flags,
    #[command(flatten)]
    output: Output,
}

#[derive(Default, Serialize)]
struct Findings {
    passed: Vec<String>,
    warnings: Vec<String>,
    errors: Vec<String>,
}

pub async fn run(args: Args) -> Result<()> {
    let settings = Wait::during("reading the settings", async { args.flags.load() }).await?;
    let mut findings = Findings::default();
    let mut pools = settings.pools.clone();
    if !args.offline {
        let wait = Wait::show("asking the engine");
        let project = project::name(&settings).await?;
        if let Err(error) = findings.engine(&project, &settings, &mut pools).await {
            if error.is::<Invalid>() {
                return Err(error);
            }
            findings.errors.push(format!("{error:#}"));
        }
        drop(wait);
        for (name, broker) in settings.all_brokers() {
            let _wait = Wait::show(format!("asking the broker at {}", broker.amqp));
            let pools = pools.iter().filter(|pool| pool.broker == name).cloned().collect_vec();
            if let Err(error) = findings.broker(broker, &pools).await {
                findings.errors.push(format!("{error:#}"));
            }
        }
        if let Err(error) = Wait::during("asking Prometheus", findings.queries(&pools)).await {
            findings.errors.push(format!("{error:#}"));
        }
    }
    findings.policies(&pools, settings.max_workers);
    findings
        .passed
        .insert(0, format!("the settings describe {}", Count(pools.len() as u32, "pool")));
    args.output.print(&findings, Findings::text)?;
    if !findings.errors.is_empty() {
        bail!(findings.errors.join("\nerror: "));
    }
    Ok(())
}

impl Findings {
    /// Also adds the pools that labels describe.
    async fn engine(
        &mut self,
        project: &str,
        settings: &Settings,
        pools: &mut Vec<PoolSettings>,
    ) -> Result<()> {
        let engines = Engines::new(project);
        let found = discover_pools(&engines, project, settings).await;
        self.errors.extend(found.failures);
        if !found.problems.is_empty() {
            bail!(Invalid(found.problems.join("\nerror: ")));
        }
        *pools = found.pools;
        let checks = stream::iter(&*pools).map(|pool| engines.check(pool)).buffered(AT_ONCE);
        for (pool, outcome) in pools.iter().zip(checks.collect::<Vec<_>>().await) {
            let named = |text: &dyn std::fmt::Display| format!("pool `{}`: {text:#}", pool.name);
            match outcome {
                Ok(notes) => {
                    self.passed.push(named(&"its workers can be started"));
                    self.warnings.extend(notes.iter().map(|note| named(note)));
                }
                Err(error) => self.errors.push(named(&error)),
            }
            for metric in pool.policy.metrics().unique_by(ToString::to_string) {
                if let Some((name, resource)) = metric.usage(&pool.name)
                    && let Some(user) = pools.iter().find(|pool| pool.name == name)
                    && let Err(error) = engines.check_usage(user, resource).await
                {
                    self.errors.push(named(&format!("metric `{metric}`: {error:#}")));
                }
            }
        }
        Ok(())
    }

    async fn broker(
        &mut self,
        broker: &config::BrokerSettings,
        pools: &[PoolSettings],
    ) -> Result<()> {
        let (round, notes) = Broker::new(broker)?.inspect(&WatchSet::for_pools(pools)).await?;
        self.passed.push(format!("the broker at {} accepts the login", broker.amqp));
        self.warnings.extend(notes);
        self.warnings.extend(round.alarm.clone().map(|it| Warning::Alarm(it).to_string()));
        self.errors.extend(round.timing_warnings.iter().map(|notice| notice.warning.to_string()));
        let own = pools.iter().flat_map(|pool| pool.queues.clone());
        for queue in own.chain(pools.iter().flat_map(PoolSettings::watched_queues)).unique() {
            let found = round.select(std::slice::from_ref(&queue)).into_iter();
            let (readings, faults): (Vec<_>, Vec<_>) =
                found.map(|(_, reading)| reading.clone()).partition_result();
            self.errors.extend(faults.iter().map(ToString::to_string));
            let subject = match is_pattern(&queue) {
                true => {
                    format!("`{queue}` matches {}, with", Count(readings.len() as u32, "queue"))
                }
                false => format!("queue `{queue}` has"),
            };
            let Some(all) = readings.into_iter().reduce(QueueReading::plus) else { continue };
            let consumers = Count(all.consumers, "consumer");
            self.passed.push(format!("{subject} {} ready and {consumers}", all.ready));
        }
        Ok(())
    }

    /// A query may rightly have no value just now, so that is no error.
    async fn queries(&mut self, pools: &[PoolSettings]) -> Result<()> {
        let customs: Customs = pools.iter().flat_map(|pool| pool.customs.clone()).collect();
        for (name, Custom { origin, unit }) in customs {
            let MetricSource::Prometheus(query) = origin else { continue };
            match Prometheus::new(*query).ask().await {
                Ok(value) => {
                    self.passed.push(format!("metric `{name}` is {}", Amount(value, unit)))
                }
                Err(cause) => self.warnings.push(format!("metric `{name}`: {cause}")),
            }
        }
        Ok(())
    }

    fn policies(&mut self, pools: &[PoolSettings], limit: Option<u32>) {
        for pool in pools {
            let advice = lint(&pool.policy, Utc::now()).into_iter();
            self.warnings.extend(advice.map(|text| format!("pool `{}`: {text}", pool.name)));
        }
        let highest = |pool: &PoolSettings| pool.policy.profiles().map(|profile| profile.min).max();
        let least: u32 = pools.iter().filter_map(highest).sum();
        if let Some(limit) = limit.filter(|limit| *limit < least) {
            self.warnings.push(format!(
                "the pools' highest minimums add up to {least}, and are kept even above \
                 limits.max_workers ({limit}): raise it if they can fall together"
            ));
        }
    }

    /// Errors are left to the exit.
    fn text(&self) -> String {
        let passed = self.passed.iter().map(|line| format!("ok: {line}"));
        let warnings = self.warnings.iter().map(|line| format!("warning: {line}"));
        passed.chain(warnings).collect::<Vec<_>>().join("\n")
    }
}
