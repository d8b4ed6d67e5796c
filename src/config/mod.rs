//! Flags, the file and container labels become the same checked settings.
//!
//! Each of the three is first turned into a TOML table with the keys of the file. From there on
//! there is one path: the table is read into the `*Keys` types, and those are checked.

mod broker;
mod file;
mod flags;
mod http;
mod labels;
mod pool;
mod problem;
mod values;
mod workers;

use std::{collections::BTreeMap, path::Path};

use schemars::JsonSchema;
use serde::Deserialize;

pub use broker::{Amqp, Broker, Endpoint, Login};
pub use file::File;
pub use flags::Flags;
pub use http::Http;
pub use labels::pool_from_labels;
pub use pool::{Policy, Pool};
pub use problem::Invalid;
pub use values::Secret;
pub use workers::{Container, Size, Target};

use problem::{Problem, Within};

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// The project, if the user named it.
    pub project: Option<String>,
    /// What to call the project when it has no name and runs outside Compose.
    pub fallback_project: Option<String>,
    pub broker: Broker,
    pub http: Http,
    pub pools: Vec<Pool>,
}

/// The settings file.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct SettingsKeys {
    /// Only this project's containers are touched.
    project: Option<String>,
    #[serde(default)]
    broker: broker::BrokerKeys,
    #[serde(default)]
    http: Http,
    #[serde(default)]
    pools: BTreeMap<String, pool::PoolKeys>,
}

impl Settings {
    /// Relative paths in `table` start from `folder`.
    fn from_table(table: toml::Table, folder: &Path) -> Result<Self, Problem> {
        let keys: SettingsKeys = problem::read(table)?;
        let pools = keys
            .pools
            .into_iter()
            .map(|(name, pool)| pool.check(&name, folder).within(&name).within("pools"));
        if keys.project.as_ref().is_some_and(|name| name.trim().is_empty()) {
            return Err(Problem::at("project", "the name is empty: give one or leave the key out"));
        }
        let settings = Self {
            project: keys.project,
            fallback_project: None,
            pools: pools.collect::<Result<_, _>>()?,
            broker: keys.broker.check().within("broker")?,
            http: keys.http,
        };
        for (index, pool) in settings.pools.iter().enumerate() {
            if let Some(clash) = settings.pools[..index].iter().find_map(|p| pool.clash_with(p)) {
                return Err(Problem::at(&pool.name, clash)).within("pools");
            }
        }
        Ok(settings)
    }
}

#[cfg(test)]
mod tests;
