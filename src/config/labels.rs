//! Reads a pool's settings from the labels of a service, or from the annotations of a workload.

use std::{
    collections::{BTreeMap, HashMap},
    path::Path,
};

use bytesize::ByteSize;
use serde::Deserialize;
use serde_json::json;

use super::{
    File, Invalid, PoolSettings, ServiceRef, Workload,
    custom::{self, CustomKeys, CustomMetrics, MetricScope},
    pool::PoolKeys,
    problem::{self, Problem},
};
use crate::limits::LABELS;

/// Returns the pool that a service's labels describe, or `None` if they contain no setting. The
/// pool's rules may use the settings file's `custom_metrics`, and may define more metrics.
pub fn pool_from_labels(
    name: &str,
    service: &ServiceRef,
    labels: &HashMap<String, String>,
    custom_metrics: &CustomMetrics,
) -> Option<Result<PoolSettings, Invalid>> {
    let label_settings = settings_in_labels(labels);
    if label_settings.is_empty() {
        return None;
    }
    let pool = parse_pool(name, service, label_settings, custom_metrics);
    Some(pool.map_err(|Invalid(problem)| Invalid(format!("{service}, {problem}"))))
}

/// Every label or annotation that is meant for queuepace begins with this.
pub const LABEL_PREFIX: &str = "queuepace.";

/// Collects the `queuepace.*` labels that are settings, by their keys without that prefix.
fn settings_in_labels(labels: &HashMap<String, String>) -> toml::Table {
    let mut settings = toml::Table::new();
    for (label, value) in labels {
        let Some(key) = label.strip_prefix(LABEL_PREFIX) else { continue };
        let is_set_by_queuepace = matches!(key, "project" | "pool") || key.starts_with("internal.");
        if is_set_by_queuepace {
            continue;
        }
        let value = match key {
            "queue" => value.split(',').map(str::trim).collect::<Vec<_>>().into(),
            _ => value.as_str().into(),
        };
        settings.insert(key.into(), value);
    }
    settings
}

/// How a service appears in a pool's settings and in messages.
struct LabelSource {
    /// What the service's engine calls a label.
    noun: &'static str,
    /// The key and the content of the table that selects the service in a settings file.
    target_key: &'static str,
    target: serde_json::Value,
}

impl LabelSource {
    fn of(service: &ServiceRef) -> Self {
        match service {
            ServiceRef::Compose(name) => {
                Self { noun: "label", target_key: "compose", target: json!({ "service": name }) }
            }
            ServiceRef::Swarm(name) => {
                Self { noun: "label", target_key: "swarm", target: json!({ "service": name }) }
            }
            ServiceRef::Kubernetes(Workload { kind, name, namespace }) => Self {
                noun: "annotation",
                target_key: "kubernetes",
                target: json!({ kind.key(): name, "namespace": namespace }),
            },
        }
    }
}

/// Builds the table that a settings file would have for the pool, and checks it in the same way.
fn parse_pool(
    name: &str,
    service: &ServiceRef,
    mut label_settings: toml::Table,
    custom_metrics: &CustomMetrics,
) -> Result<PoolSettings, Invalid> {
    let LabelSource { noun, target_key, target } = LabelSource::of(service);
    let total_bytes: usize = label_settings.values().map(|value| value.to_string().len()).sum();
    if total_bytes as u64 > LABELS {
        let limit = ByteSize(LABELS);
        return Err(Invalid(format!("{noun}s: they are over the limit of {limit}: use a file")));
    }
    let target = toml::Value::try_from(target).map_err(|error| Invalid(error.to_string()))?;

    // The label `queuepace.rules` holds TOML text. Any other label overrides a key in that text.
    let rules_text = match label_settings.remove("rules") {
        Some(toml::Value::String(text)) => text,
        _ => String::new(),
    };
    let rules = File::new(Path::new(&format!("{noun} queuepace.rules")), rules_text);
    let mut table = rules.table()?;
    table.extend(label_settings.clone());
    table.insert(target_key.into(), target);

    check_pool(name, table, custom_metrics).map_err(|problem| match problem.path.first() {
        None => Invalid(format!("{noun}s: {}", problem.message)),
        Some(key) if label_settings.contains_key(key) => {
            Invalid(format!("{noun} queuepace.{key}: {}", problem.message))
        }
        Some(_) => rules.explain(&problem),
    })
}

fn check_pool(
    name: &str,
    mut table: toml::Table,
    custom_metrics: &CustomMetrics,
) -> Result<PoolSettings, Problem> {
    #[derive(Deserialize)]
    struct PoolMetricsKeys {
        #[serde(default)]
        metrics: BTreeMap<String, CustomKeys>,
    }
    let metrics_table = table.remove_entry("metrics").into_iter().collect();
    let PoolMetricsKeys { metrics } = problem::read(metrics_table)?;
    let mut custom_metrics = custom_metrics.clone();
    custom_metrics.extend(custom::check(metrics, None)?);
    let names = MetricScope { custom_metrics: &custom_metrics, pools: None };
    problem::read::<PoolKeys>(table)?.check(name, Path::new(""), names)
}
