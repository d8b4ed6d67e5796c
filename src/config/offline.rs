//! Settings for the commands that connect to nothing, such as `simulate` and `what-if`.

use std::path::Path;

use toml::{Table, Value};

use super::{
    flags::Flags,
    pool::PoolSettings,
    problem::{Invalid, closest_match},
    settings::Settings,
    substitute::SecretFiles,
};

impl Flags {
    /// Loads the policies of the settings file. Addresses and workers are replaced with
    /// placeholders, so that no secret, env file or broker is needed.
    pub fn load_offline(&self) -> Result<Settings, Invalid> {
        let file = self.file()?.ok_or_else(|| {
            Invalid("there is no settings file: write queuepace.toml, or pass --config".into())
        })?;
        let mut table = file.table()?;
        insert_placeholders(&mut table);
        (SecretFiles::default()
            .substitute_in_file(&mut table, file.folder(), &|name| std::env::var(name).ok()))
        .and_then(|()| Settings::from_table(table, Path::new(""), None))
        .map_err(|problem| file.explain(&problem))
    }
}

impl Settings {
    pub fn pool(&self, name: &str) -> Result<&PoolSettings, Invalid> {
        self.pools.iter().find(|pool| pool.name == name).ok_or_else(|| {
            let names = Vec::from_iter(self.pools.iter().map(|pool| pool.name.as_str()));
            Invalid(match closest_match(name, names.iter().copied()) {
                Some(suggestion) => {
                    format!("the file has no pool `{name}`: did you mean `{suggestion}`?")
                }
                None if names.is_empty() => format!("the file has no pool: add [pools.{name}]"),
                None => format!("the file has no pool `{name}`: use one of {}", names.join(", ")),
            })
        })
    }
}

fn insert_placeholders(table: &mut Table) {
    table.retain(|key, _| !matches!(key, "project" | "http" | "alerts"));
    let offline = Value::from(toml::toml! { url = "amqp://offline" });
    if let Some(brokers) = table.get_mut("brokers").and_then(Value::as_table_mut) {
        for (_, broker) in brokers {
            *broker = offline.clone();
        }
    }
    table.insert("broker".into(), offline);
    for docker in nested_tables(table, "pools", "docker") {
        let mut sizes = docker.remove("sizes").unwrap_or(Value::Array(Vec::new()));
        for size in sizes.as_array_mut().into_iter().flatten().filter_map(Value::as_table_mut) {
            size.retain(|key, _| key == "weight");
        }
        *docker = toml::toml! { image = "offline" };
        docker.insert("sizes".into(), sizes);
    }
    for prometheus in nested_tables(table, "metrics", "prometheus") {
        *prometheus = toml::toml! { url = "http://offline" query = "offline" };
    }
}

/// The tables `SECTION.*.KEY`.
fn nested_tables<'a>(table: &'a mut Table, section: &str, key: &str) -> Vec<&'a mut Table> {
    let named = table.get_mut(section).and_then(Value::as_table_mut).into_iter().flatten();
    named.filter_map(|(_, value)| value.get_mut(key)?.as_table_mut()).collect()
}
