//! What only a service's Compose files show, because it leaves no trace on the container.

use std::{
    collections::{BTreeSet, HashMap},
    path::Path,
};

use serde_json::Value;

use super::names::{COMPOSE_FILES, COMPOSE_FOLDER};
use crate::limits::{SETTINGS_FILE, read_text};

const HOOK_KEYS: [&str; 3] = ["pre_start", "post_start", "pre_stop"];
/// Each kind of file, and the folder of those whose target is not an absolute path.
const FILE_KINDS: [(&str, &str); 2] = [("secrets", "/run/secrets"), ("configs", "/")];
/// A secret or a config with one of these keys is written into the container.
const INLINE_SOURCE_KEYS: [&str; 2] = ["environment", "content"];

pub struct ComposeFiles(Vec<Value>);

impl ComposeFiles {
    /// Reads the files that a container's labels name. Those that cannot be read are left out, as
    /// they usually are when queuepace runs in a container.
    pub fn of_container(labels: &HashMap<String, String>) -> Self {
        let label = |key| labels.get(key).map_or("", String::as_str);
        let folder = Path::new(label(COMPOSE_FOLDER));
        let paths = label(COMPOSE_FILES).split(',').map(|file| folder.join(file));
        let texts =
            paths.filter(|path| path.is_file()).flat_map(|it| read_text(&it, SETTINGS_FILE));
        Self(texts.flat_map(|text| serde_saphyr::from_str(&text)).collect())
    }

    /// The keys of the service's lifecycle hooks.
    pub fn hooks(&self, service: &str) -> Vec<&'static str> {
        HOOK_KEYS.into_iter().filter(|key| self.items(service, key).next().is_some()).collect()
    }

    /// The paths of the files that Compose writes into the service's containers.
    pub fn given_paths(&self, service: &str) -> BTreeSet<String> {
        let mut paths = BTreeSet::new();
        for (kind, folder) in FILE_KINDS {
            for item in self.items(service, kind) {
                let Some(source) = item.as_str().or(item["source"].as_str()) else { continue };
                let target = item["target"].as_str().unwrap_or(source);
                let is_inline = self.0.iter().any(|file| {
                    INLINE_SOURCE_KEYS.iter().any(|key| file[kind][source][key].is_string())
                });
                // A target with a variable is known only to Compose.
                if is_inline && !target.contains('$') {
                    paths.insert(Path::new(folder).join(target).display().to_string());
                }
            }
        }
        paths
    }

    /// The items of one of the service's lists, in all files.
    fn items(&self, service: &str, key: &str) -> impl Iterator<Item = &Value> {
        self.0.iter().filter_map(move |file| file["services"][service][key].as_array()).flatten()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hooks_and_given_files_are_found_through_anchors_and_override_files() {
        let base = "
x-common: &common
  post_start: [{ command: warm-up }]
  secrets: [key, mounted, { source: key, target: /etc/key }]
services:
  worker: { <<: *common, configs: [app] }
  web: { pre_stop: [{ command: flush }] }
secrets: { key: { environment: KEY }, mounted: { file: ./key } }";
        let extra =
            "configs: { app: { content: text } }\nservices: { worker: { ports: !reset [] } }";
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("base.yml"), base).unwrap();
        std::fs::write(folder.path().join("extra.yml"), extra).unwrap();
        let files = ComposeFiles::of_container(&HashMap::from([
            (COMPOSE_FOLDER.into(), folder.path().display().to_string()),
            (COMPOSE_FILES.into(), "base.yml,missing.yml,extra.yml".into()),
        ]));

        assert_eq!(files.hooks("worker"), ["post_start"]);
        let paths = Vec::from_iter(files.given_paths("worker"));
        assert_eq!(paths, ["/app", "/etc/key", "/run/secrets/key"]);
    }
}
