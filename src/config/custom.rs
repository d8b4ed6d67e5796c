//! Metrics that the user defines, and the names by which rules find any metric.

use std::{collections::BTreeMap, path::Path, time::Duration};

use itertools::Itertools;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    broker::{Endpoint, MAX_AMQP_NAME_BYTES},
    problem::{Problem, Within, closest_match},
    tls::TlsKeys,
    values::{Parse, Period, Secret, Text, one_of},
};
use crate::{
    model::{Builtin, Metric, Unit},
    net::Tls,
};

const DEFAULT_QUERY_INTERVAL: Duration = Duration::from_secs(5);
const DEFAULT_PUSH_EXPIRY: Duration = Duration::from_mins(1);
const MAX_POOLS_IN_ERROR: usize = 20;
const MAX_METRICS_IN_ERROR: usize = 50;

/// The custom metrics, by name.
pub type CustomMetrics = BTreeMap<String, CustomMetric>;

#[derive(Clone, Debug, PartialEq)]
pub struct CustomMetric {
    pub unit: Unit,
    pub origin: MetricSource,
}

#[derive(Clone, Debug, PartialEq)]
pub enum MetricSource {
    Prometheus(Box<Query>),
    Push { expires: Duration },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Query {
    pub server: Endpoint,
    pub token: Option<Secret>,
    pub text: String,
    pub interval: Duration,
    pub tls: Tls,
}

/// A metric from elsewhere, for any rule to use by its name.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct CustomKeys {
    prometheus: Option<QueryKeys>,
    push: Option<PushKeys>,
    /// What its values are in: number, seconds, percent, per_second or bytes_per_second.
    /// Default: number.
    unit: Option<Text<Unit>>,
}

/// Values come from a PromQL query.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct QueryKeys {
    /// The server, such as http://prometheus:9090. It may hold USER:PASSWORD@.
    url: Text<Endpoint>,
    /// It must give one series, or a scalar.
    query: String,
    /// A bearer token for the server.
    token: Option<Secret>,
    /// How often to ask. Default: 5s.
    interval: Option<Text<Period>>,
    #[serde(default)]
    tls: TlsKeys,
}

/// Values are sent with PUT /api/v1/metrics/NAME.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct PushKeys {
    /// How long a value counts, unless it says so itself. Default: 1m.
    expires: Option<Text<Period>>,
}

impl Parse for Unit {
    fn parse(text: &str) -> Result<Self, String> {
        let units = [
            ("number", Self::Number),
            ("seconds", Self::Seconds),
            ("percent", Self::Percent),
            ("per_second", Self::PerSecond),
            ("bytes_per_second", Self::BytesPerSecond),
        ];
        one_of(text, &units)
    }
}

/// Without a `folder`, as in labels, no file may be named.
pub(super) fn check(
    keys: BTreeMap<String, CustomKeys>,
    folder: Option<&Path>,
) -> Result<CustomMetrics, Problem> {
    let each = |(name, keys): (String, CustomKeys)| {
        let custom = keys.check(&name, folder).within(&name).within("metrics")?;
        Ok((name, custom))
    };
    keys.into_iter().map(each).collect()
}

impl CustomKeys {
    fn check(self, name: &str, folder: Option<&Path>) -> Result<CustomMetric, Problem> {
        if Builtin::named(name).is_some() {
            return Err(Problem::new(format!("`{name}` is a built-in metric: use another name")));
        }
        if name.is_empty() || !name.chars().all(|c| c.is_alphanumeric() || "_-".contains(c)) {
            return Err(Problem::new("write a metric's name with letters, digits, `_` and `-`"));
        }
        let origin = match (self.prometheus, self.push) {
            (Some(keys), None) if keys.query.trim().is_empty() => {
                return Err(Problem::at("query", "write a PromQL query")).within("prometheus");
            }
            (Some(keys), None) if folder.is_none() && keys.tls != TlsKeys::default() => {
                let remedy = "only the settings file may name files: define the metric there";
                return Err(Problem::at("tls", remedy)).within("prometheus");
            }
            (Some(keys), None) => MetricSource::Prometheus(Box::new(Query {
                tls: keys
                    .tls
                    .check(folder.unwrap_or(Path::new("")), keys.url.0.is_secure())
                    .within("prometheus")?,
                server: keys.url.0,
                token: keys.token,
                text: keys.query,
                interval: Period::given_or(keys.interval, DEFAULT_QUERY_INTERVAL),
            })),
            (None, Some(keys)) => {
                MetricSource::Push { expires: Period::given_or(keys.expires, DEFAULT_PUSH_EXPIRY) }
            }
            _ => {
                return Err(Problem::new(
                    "a metric needs one source: either prometheus = { url = \"URL\", \
                     query = \"QUERY\" } or push = { expires = \"1m\" }",
                ));
            }
        };
        Ok(CustomMetric { unit: self.unit.map_or(Unit::Number, |unit| unit.0), origin })
    }
}

/// What the rules of a pool may refer to.
#[derive(Clone, Copy)]
pub struct MetricScope<'a> {
    pub custom_metrics: &'a CustomMetrics,
    /// The sorted names of all pools. It is `None` for pools from labels, which come and go, so
    /// that any name is accepted.
    pub pools: Option<&'a [String]>,
}

impl MetricScope<'_> {
    pub fn metric(&self, name: &str) -> Result<Metric, String> {
        let name = name.trim();
        if let Some(custom) = self.custom_metrics.get(name) {
            return Ok(Metric::Custom(name.into(), custom.unit));
        }
        if let Some(rest) = name.strip_prefix("pools.") {
            let (pool, builtin) = split_scoped_metric(rest)?;
            if let Some(pools) = self.pools
                && pools.binary_search_by(|name| name.as_str().cmp(pool)).is_err()
            {
                return Err(format!(
                    "the file has no pool `{pool}`: use one of {}, or write queues.QUEUE.{builtin}",
                    pools.iter().take(MAX_POOLS_IN_ERROR).join(", ")
                ));
            }
            return Ok(Metric::Pool(pool.into(), builtin));
        }
        if let Some(rest) = name.strip_prefix("queues.") {
            return match split_scoped_metric(rest)? {
                (_, usage @ Builtin::Usage(_)) => {
                    Err(format!("a queue has no {usage}: write pools.POOL.{usage}"))
                }
                (queue, _) if queue.len() > MAX_AMQP_NAME_BYTES => {
                    Err("no queue can have so long a name: check it".into())
                }
                (queue, builtin) => Ok(Metric::Queue(queue.into(), builtin)),
            };
        }
        Builtin::named(name)
            .map(Metric::Own)
            .ok_or_else(|| unknown_metric_error(name, self.custom_metrics))
    }
}

/// Splits `POOL.METRIC` or `QUEUE.METRIC`. Either part may itself contain dots.
fn split_scoped_metric(text: &str) -> Result<(&str, Builtin), String> {
    let mut splits = text.rmatch_indices('.').map(|(at, _)| (&text[..at], &text[at + 1..]));
    let found = splits.find_map(|(scope, name)| Some((scope, Builtin::named(name)?)));
    found.filter(|(scope, _)| !scope.is_empty()).ok_or_else(|| match text.rsplit_once('.') {
        Some((scope, name)) if !scope.is_empty() => {
            unknown_metric_error(name, &CustomMetrics::new())
        }
        _ => "name the place and the metric, as in pools.orders.backlog".into(),
    })
}

fn unknown_metric_error(name: &str, custom_metrics: &CustomMetrics) -> String {
    let builtins = Builtin::NAMED.iter().map(|(name, _)| *name);
    let known = builtins.chain(custom_metrics.keys().map(String::as_str));
    match closest_match(name, known.clone()) {
        Some(suggestion) => format!("unknown metric `{name}`: did you mean `{suggestion}`?"),
        None => format!(
            "unknown metric `{name}`: use one of {}, or define it under [metrics]",
            known.take(MAX_METRICS_IN_ERROR).join(", ")
        ),
    }
}
