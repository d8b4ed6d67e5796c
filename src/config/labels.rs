//! A pool from the labels of a service, or from the annotations of a workload.

use std::{
    collections::{BTreeMap, HashMap},
    path::Path,
};

use bytesize::ByteSize;
use serde::Deserialize;
use serde_json::json;

use super::{
    File, Invalid, PoolSettings, ServiceRef,
    custom::{self, CustomKeys, Customs, Names},
    pool::PoolKeys,
    problem::{self, Problem},
};
use crate::limits::LABELS;

/// The pool that a service's labels describe, if they describe one. Its rules may use the
/// file's `customs`, and define more.
pub fn pool_from_labels(
    name: &str,
    service: &ServiceRef,
    labels: &HashMap<String, String>,
    customs: &Customs,
) -> Option<Result<PoolSettings, Invalid>> {
    let keys: toml::Table = (labels.iter())
        .filter_map(|(label, value)| Some((label.strip_prefix("queuepace.")?, value)))
        // These mark containers as ours; they are no settings.
        .filter(|(key, _)| !matches!(*key, "project" | "pool") && !key.starts_with("internal."))
        .map(|(key, value)| match key {
            "queue" => (key.into(), value.split(',').map(str::trim).collect::<Vec<_>>().into()),
            _ => (key.into(), value.as_str().into()),
        })
        .collect();
    let named = |Invalid(problem)| Invalid(format!("{service}, {problem}"));
    (!keys.is_empty()).then(|| pool(name, service, keys, customs).map_err(named))
}

fn pool(
    name: &str,
    service: &ServiceRef,
    mut keys: toml::Table,
    customs: &Customs,
) -> Result<PoolSettings, Invalid> {
    let (label, kind, workers) = match service {
        ServiceRef::Compose(service) => ("label", "compose", json!({ "service": service })),
        ServiceRef::Swarm(service) => ("label", "swarm", json!({ "service": service })),
        ServiceRef::Kubernetes(it) => (
            "annotation",
            "kubernetes",
            json!({ it.kind.key(): it.name, "namespace": it.namespace }),
        ),
    };
    if keys.values().map(|value| value.to_string().len() as u64).sum::<u64>() > LABELS {
        let limit = ByteSize(LABELS);
        return Err(Invalid(format!("{label}s: they are over the limit of {limit}: use a file")));
    }
    let workers = toml::Value::try_from(workers).map_err(|error| Invalid(error.to_string()))?;
    let text = keys.remove("rules").and_then(|rules| Some(rules.as_str()?.to_owned()));
    let rules = File::new(Path::new(&format!("{label} queuepace.rules")), text.unwrap_or_default());
    let mut table = rules.table()?;
    table.extend(keys.clone());
    table.insert(kind.into(), workers);
    let pool = check(name, table, customs);
    pool.map_err(|problem: Problem| match problem.path.first() {
        None => Invalid(format!("{label}s: {}", problem.message)),
        Some(key) if keys.contains_key(key) => {
            Invalid(format!("{label} queuepace.{key}: {}", problem.message))
        }
        Some(_) => rules.explain(&problem),
    })
}

fn check(name: &str, mut table: toml::Table, customs: &Customs) -> Result<PoolSettings, Problem> {
    #[derive(Deserialize)]
    struct Own {
        #[serde(default)]
        metrics: BTreeMap<String, CustomKeys>,
    }
    let own: Own = problem::read(table.remove_entry("metrics").into_iter().collect())?;
    let mut customs = customs.clone();
    customs.extend(custom::check(own.metrics, None)?);
    let names = Names { customs: &customs, pools: None };
    problem::read::<PoolKeys>(table)?.check(name, Path::new(""), names)
}
