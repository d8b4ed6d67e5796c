//! Flags, the file and container labels become the same checked settings.
//!
//! Each of the three is first turned into a TOML table with the keys of the file. From there on
//! there is one path: the table is read into the `*Keys` types, and those are checked.

mod alerts;
mod broker;
mod custom;
mod deployed;
mod file;
mod flags;
mod http;
mod labels;
mod offline;
mod policy;
mod pool;
mod problem;
mod rules;
mod schedule;
mod steps;
mod substitute;
mod tls;
mod values;
mod workers;

use std::{
    collections::{BTreeMap, HashMap},
    path::Path,
    time::Duration,
};

use schemars::JsonSchema;
use serde::Deserialize;

pub use alerts::{Alerts, Form, Webhook};
pub use broker::{Amqp, BrokerSettings, Endpoint, Login, Node};
pub use custom::{Custom, Customs, MetricSource, Names, Query};
pub use deployed::{ServiceRef, Workload, WorkloadKind};
pub use file::File;
pub use flags::{BrokerFlags, Flags};
pub use http::Http;
pub use labels::pool_from_labels;
pub use policy::{Agreement, Headroom, Policy, Profile};
pub use pool::PoolSettings;
pub use problem::Invalid;
pub use rules::{Rule, Signal, Steps, Track};
pub use schedule::{Date, Recurrence, Schedule, moment};
pub use substitute::secret_from_flag;
pub use values::Secret;
pub use workers::{ImageSettings, Size, Target};

use problem::{Problem, Within};
use values::Text;

/// One of `[brokers.NAME]`, or `None` for `[broker]`.
pub type BrokerName = Option<String>;

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// The project, if the user named it.
    pub project: Option<String>,
    /// What to call the project when it has no name and runs outside Compose.
    pub fallback_project: Option<String>,
    /// Where on Kubernetes annotated workloads are looked for, if anywhere.
    pub namespace: Option<String>,
    /// It has the leader lock, and the queues of the pools that name no other.
    pub broker: BrokerSettings,
    pub brokers: BTreeMap<String, BrokerSettings>,
    pub http: Http,
    pub pools: Vec<PoolSettings>,
    /// The most workers of all pools together.
    pub max_workers: Option<u32>,
    pub customs: Customs,
    pub alerts: Alerts,
    /// How long the history is kept.
    pub keep: Duration,
}

/// The settings file.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct SettingsKeys {
    /// Only this project's containers are touched.
    project: Option<String>,
    /// The Kubernetes namespace whose annotated workloads are pools. Default: that of our own pod.
    namespace: Option<String>,
    #[serde(default)]
    broker: broker::BrokerKeys,
    /// Further brokers or vhosts, for pools that name one as their `broker`.
    #[serde(default)]
    brokers: BTreeMap<String, broker::BrokerKeys>,
    #[serde(default)]
    http: Http,
    #[serde(default)]
    pools: BTreeMap<String, pool::PoolKeys>,
    #[serde(default)]
    limits: LimitKeys,
    #[serde(default)]
    metrics: BTreeMap<String, custom::CustomKeys>,
    #[serde(default)]
    alerts: alerts::AlertKeys,
    #[serde(default)]
    history: alerts::HistoryKeys,
}

/// What all pools share.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct LimitKeys {
    /// The most workers of all pools together, draining ones included.
    max_workers: Option<Text<u32>>,
}

/// The JSON Schema of the settings file.
pub fn schema() -> schemars::Schema {
    // Editors know this draft best.
    let generator = schemars::generate::SchemaSettings::draft07().into_generator();
    let mut schema = generator.into_root_schema_for::<SettingsKeys>();
    schema.insert("title".into(), "queuepace.toml".into());
    schema
}

impl Settings {
    pub fn all_brokers(&self) -> impl Iterator<Item = (BrokerName, &BrokerSettings)> {
        let named = self.brokers.iter().map(|(name, broker)| (Some(name.clone()), broker));
        [(None, &self.broker)].into_iter().chain(named)
    }

    pub fn knows_broker_of(&self, pool: &PoolSettings) -> Result<(), String> {
        let Some(name) = pool.broker.as_ref().filter(|it| !self.brokers.contains_key(*it)) else {
            return Ok(());
        };
        Err(match problem::nearest(name, self.brokers.keys().map(String::as_str)) {
            Some(near) => format!("there is no broker `{name}`: did you mean `{near}`?"),
            None => "there is no broker of this name: give the NAME of a [brokers.NAME] in the \
                     settings file, or leave the key out to use [broker]"
                .into(),
        })
    }

    /// Has the secrets that no reload can change follow the files that they came from.
    fn following(mut self, secrets: &substitute::Secrets) -> Self {
        self.brokers.values_mut().chain([&mut self.broker]).for_each(|it| it.follow(secrets));
        self.http.follow(secrets);
        self
    }

    /// Relative paths in `table` start from `folder`. `home` is the namespace of our own pod.
    fn from_table(
        table: toml::Table,
        folder: &Path,
        home: Option<String>,
    ) -> Result<Self, Problem> {
        let keys: SettingsKeys = problem::read(table)?;
        let customs = custom::check(keys.metrics, Some(folder))?;
        let known = Vec::from_iter(keys.pools.keys().cloned());
        let names = Names { customs: &customs, pools: Some(&known) };
        let pools = keys
            .pools
            .into_iter()
            .map(|(name, pool)| pool.check(&name, folder, names).within(&name).within("pools"));
        if keys.project.as_ref().is_some_and(|name| name.trim().is_empty()) {
            return Err(Problem::at("project", "the name is empty: give one or leave the key out"));
        }
        let brokers = keys.brokers.into_iter().map(|(name, broker)| {
            broker.check(folder).within(&name).within("brokers").map(|broker| (name, broker))
        });
        let mut settings = Self {
            namespace: keys.namespace.map(deployed::object_name).transpose().within("namespace")?,
            project: keys.project,
            fallback_project: None,
            pools: pools.collect::<Result<_, _>>()?,
            broker: keys.broker.check(folder).within("broker")?,
            brokers: brokers.collect::<Result<_, _>>()?,
            http: keys.http,
            max_workers: keys.limits.max_workers.map(|limit| limit.0),
            customs,
            alerts: keys.alerts.check(folder).within("alerts")?,
            keep: keys.history.check().within("history")?,
        };
        settings.settle_in(home);
        // The pools of one file can clash in nothing but their service.
        let mut scaled = HashMap::new();
        for pool in &settings.pools {
            let other = pool.target.service_ref().and_then(|it| scaled.insert(it, pool));
            if let Some(clash) = other.and_then(|other| pool.clash_with(other)) {
                return Err(Problem::at(&pool.name, clash)).within("pools");
            }
        }
        for pool in &settings.pools {
            let unknown = settings.knows_broker_of(pool).map_err(|it| Problem::at("broker", it));
            unknown.within(&pool.name).within("pools")?;
        }
        let least: u64 =
            settings.pools.iter().map(|pool| u64::from(pool.policy.default_profile.min)).sum();
        if let Some(limit) = settings.max_workers.filter(|limit| u64::from(*limit) < least) {
            let remedy = format!(
                "{limit} is below the pools' minimums, which add up to {least}: \
                 raise it or lower them"
            );
            return Err(Problem::at("max_workers", remedy)).within("limits");
        }
        Ok(settings)
    }
}

#[cfg(test)]
mod tests;
