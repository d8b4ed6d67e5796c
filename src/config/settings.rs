//! The complete settings, and the checks that span several of their tables.

use std::{
    collections::{BTreeMap, HashMap},
    path::{Path, PathBuf},
    time::Duration,
};

use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    alerts::{self, Alerts},
    broker::{self, BrokerName, BrokerSettings},
    custom::{self, CustomMetrics, MetricScope},
    deployed,
    http::Http,
    pool::{self, PoolSettings},
    problem::{self, Problem, Within},
    substitute::SecretFiles,
    values::Text,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// The project, if the user named it.
    pub project: Option<String>,
    /// The project's name if the user gave none and queuepace runs outside Compose.
    pub fallback_project: Option<String>,
    /// The settings file, if there is one.
    pub file: Option<PathBuf>,
    /// The Kubernetes namespace in which to discover annotated workloads.
    pub namespace: Option<String>,
    /// The default broker. It holds the leader lock, and the queues of pools that name no other.
    pub broker: BrokerSettings,
    pub brokers: BTreeMap<String, BrokerSettings>,
    pub http: Http,
    pub pools: Vec<PoolSettings>,
    /// The limit on the total number of workers of all pools.
    pub max_workers: Option<u32>,
    pub custom_metrics: CustomMetrics,
    pub alerts: Alerts,
    /// How long the history is kept.
    pub history_retention: Duration,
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
    // Draft 7 has the widest support in editors.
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

    /// Fails if the pool names a broker that is not configured.
    pub fn check_broker_of(&self, pool: &PoolSettings) -> Result<(), String> {
        let Some(name) = pool.broker.as_ref().filter(|name| !self.brokers.contains_key(*name))
        else {
            return Ok(());
        };
        Err(match problem::closest_match(name, self.brokers.keys().map(String::as_str)) {
            Some(suggestion) => {
                format!("there is no broker `{name}`: did you mean `{suggestion}`?")
            }
            None => "there is no broker of this name: give the NAME of a [brokers.NAME] in the \
                     settings file, or leave the key out to use [broker]"
                .into(),
        })
    }

    /// A reload cannot change the brokers or the HTTP server, so their secrets are read from their
    /// files on each use.
    pub(super) fn with_secret_files(mut self, files: &SecretFiles) -> Self {
        for broker in self.brokers.values_mut().chain([&mut self.broker]) {
            broker.track_secret_files(files);
        }
        self.http.track_secret_files(files);
        self
    }

    /// Relative paths in `table` are resolved against `folder`. `pod_namespace` is the namespace of
    /// the pod that queuepace runs in.
    pub(super) fn from_table(
        table: toml::Table,
        folder: &Path,
        pod_namespace: Option<String>,
    ) -> Result<Self, Problem> {
        let keys: SettingsKeys = problem::read(table)?;
        let custom_metrics = custom::check(keys.metrics, Some(folder))?;
        let pool_names = Vec::from_iter(keys.pools.keys().cloned());
        let names = MetricScope { custom_metrics: &custom_metrics, pools: Some(&pool_names) };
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
            namespace: keys
                .namespace
                .map(deployed::check_object_name)
                .transpose()
                .within("namespace")?,
            project: keys.project,
            fallback_project: None,
            file: None,
            pools: pools.collect::<Result<_, _>>()?,
            broker: keys.broker.check(folder).within("broker")?,
            brokers: brokers.collect::<Result<_, _>>()?,
            http: keys.http,
            max_workers: keys.limits.max_workers.map(|limit| limit.0),
            custom_metrics,
            alerts: keys.alerts.check(folder).within("alerts")?,
            history_retention: keys.history.check().within("history")?,
        };
        settings.apply_default_namespace(pod_namespace);
        settings.check_services_are_distinct()?;
        settings.check_brokers_exist()?;
        settings.check_shared_limit()?;
        Ok(settings)
    }

    /// The pools of one file have distinct names and share their custom metrics, so scaling the
    /// same service is the only possible conflict.
    fn check_services_are_distinct(&self) -> Result<(), Problem> {
        let mut pool_by_service = HashMap::new();
        for pool in &self.pools {
            if let Some(service) = pool.target.service_ref()
                && let Some(other) = pool_by_service.insert(service, pool)
                && let Some(conflict) = pool.conflict_with(other)
            {
                return Err(Problem::at(&pool.name, conflict)).within("pools");
            }
        }
        Ok(())
    }

    fn check_brokers_exist(&self) -> Result<(), Problem> {
        for pool in &self.pools {
            let result = self.check_broker_of(pool).map_err(|cause| Problem::at("broker", cause));
            result.within(&pool.name).within("pools")?;
        }
        Ok(())
    }

    fn check_shared_limit(&self) -> Result<(), Problem> {
        let Some(limit) = self.max_workers else { return Ok(()) };
        let total_min: u64 =
            self.pools.iter().map(|pool| u64::from(pool.policy.default_profile.min)).sum();
        if u64::from(limit) < total_min {
            let remedy = format!(
                "{limit} is below the pools' minimums, which add up to {total_min}: \
                 raise it or lower them"
            );
            return Err(Problem::at("max_workers", remedy)).within("limits");
        }
        Ok(())
    }
}
