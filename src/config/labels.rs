//! A pool from the labels of a Compose service.

use std::{
    collections::{BTreeMap, HashMap},
    path::Path,
};

use serde::Deserialize;

use super::{
    File, Invalid, Pool,
    custom::{self, CustomKeys, Customs, Names},
    pool::PoolKeys,
    problem::{self, Problem},
};

/// The pool that a service's labels describe, if they describe one. Its rules may use the
/// file's `customs`, and define more.
pub fn pool_from_labels(
    service: &str,
    labels: &HashMap<String, String>,
    customs: &Customs,
) -> Option<Result<Pool, Invalid>> {
    let keys: toml::Table = (labels.iter())
        .filter_map(|(label, value)| Some((label.strip_prefix("queuepace.")?, value)))
        // These mark containers as ours; they are no settings.
        .filter(|(key, _)| !matches!(*key, "project" | "pool") && !key.starts_with("internal."))
        .map(|(key, value)| match key {
            "queue" => (key.into(), value.split(',').map(str::trim).collect::<Vec<_>>().into()),
            _ => (key.into(), value.as_str().into()),
        })
        .collect();
    let named = |Invalid(problem)| Invalid(format!("service `{service}`, {problem}"));
    (!keys.is_empty()).then(|| pool(service, keys, customs).map_err(named))
}

fn pool(service: &str, mut keys: toml::Table, customs: &Customs) -> Result<Pool, Invalid> {
    let text = keys.remove("rules").and_then(|rules| Some(rules.as_str()?.to_owned()));
    let rules = File::new(Path::new("label queuepace.rules"), text.unwrap_or_default());
    let mut table = rules.table()?;
    table.extend(keys.clone());
    table.insert("compose".into(), toml::toml! { service = service }.into());
    let pool = check(service, table, customs);
    pool.map_err(|problem: Problem| match problem.path.first() {
        None => Invalid(format!("labels: {}", problem.message)),
        Some(key) if keys.contains_key(key) => {
            Invalid(format!("label queuepace.{key}: {}", problem.message))
        }
        Some(_) => rules.explain(&problem),
    })
}

fn check(service: &str, mut table: toml::Table, customs: &Customs) -> Result<Pool, Problem> {
    #[derive(Deserialize)]
    struct Own {
        #[serde(default)]
        metrics: BTreeMap<String, CustomKeys>,
    }
    let own: Own = problem::read(table.remove_entry("metrics").into_iter().collect())?;
    let mut customs = customs.clone();
    customs.extend(custom::check(own.metrics)?);
    let names = Names { customs: &customs, pools: None };
    problem::read::<PoolKeys>(table)?.check(service, Path::new(""), names)
}
