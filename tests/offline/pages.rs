//! The settings and the links in the README and in every page of the manual.

use std::{
    collections::HashMap,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};
use queuepace::{CustomMetrics, File, Flags, ServiceRef, pool_from_labels};
use serde_json::Value;

use super::{ROOT, read};

#[derive(Default)]
struct Page {
    /// Each with its language.
    blocks: Vec<(String, String)>,
    links: Vec<String>,
    anchors: Vec<String>,
}

impl Page {
    fn read(path: &Path) -> Self {
        let (mut page, mut language, mut text) = (Self::default(), String::new(), String::new());
        for event in Parser::new_ext(&read(path), Options::ENABLE_TABLES) {
            match event {
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push(dest_url.to_string());
                }
                Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(name))) => {
                    (language, text) = (name.to_string(), String::new());
                }
                Event::Start(Tag::Heading { .. }) => text.clear(),
                Event::Text(part) | Event::Code(part) => text += &part,
                Event::End(TagEnd::CodeBlock) => {
                    page.blocks.push((std::mem::take(&mut language), text.clone()));
                }
                Event::End(TagEnd::Heading(_)) => {
                    text.retain(|letter| letter.is_alphanumeric() || " -_".contains(letter));
                    page.anchors.push(text.to_lowercase().replace(' ', "-"));
                }
                _ => {}
            }
        }
        page
    }
}

fn pages() -> impl Iterator<Item = (PathBuf, Page)> {
    let folders = [ROOT.into(), format!("{ROOT}/docs")].map(|it| fs::read_dir(it).unwrap());
    let paths = folders.into_iter().flatten().map(|entry| entry.unwrap().path());
    let paths = paths.filter(|path| path.extension().is_some_and(|it| it == "md"));
    paths.map(|path| (path.clone(), Page::read(&path)))
}

fn examples(language: &str) -> Vec<(PathBuf, String)> {
    let of_page = |(path, page): (PathBuf, Page)| {
        let blocks = page.blocks.into_iter().filter(|block| block.0 == language);
        blocks.map(move |(_, text)| (path.clone(), text))
    };
    pages().flat_map(of_page).collect()
}

/// Adds what an excerpt may leave out: the broker, and a pool's workers and policy.
fn completed(excerpt: &str) -> String {
    let mut file: toml::Table = excerpt.parse().unwrap_or_else(|it| panic!("{excerpt}\n{it}"));
    file.entry("broker").or_insert(toml::toml! { url = "amqp://mq" }.into());
    let pools = file.get_mut("pools").and_then(toml::Value::as_table_mut).into_iter().flatten();
    for pool in pools.filter_map(|(_, pool)| pool.as_table_mut()) {
        let lacks = |keys: [&str; 4]| !keys.iter().any(|key| pool.contains_key(*key));
        let workers = lacks(["docker", "compose", "swarm", "kubernetes"]);
        let policy = lacks(["sla", "track", "step", "profile"]);
        pool.extend(toml::toml! { docker.image = "w" }.into_iter().filter(|_| workers));
        pool.extend(toml::toml! { sla = "5s" }.into_iter().filter(|_| policy));
    }
    file.to_string()
}

#[test]
fn every_toml_example_loads() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let request = "req -x509 -newkey ed25519 -nodes -subj /CN=x -keyout client.key -out client.pem";
    let made = Command::new("openssl").current_dir(folder).args(request.split(' ')).output();
    assert!(made.unwrap().status.success());
    fs::copy(folder.join("client.pem"), folder.join("ca.pem")).unwrap();
    fs::write(folder.join("worker.env"), "MODE=test").unwrap();

    let examples = examples("toml");
    assert!(examples.len() >= 15);
    for (page, excerpt) in examples {
        let text = completed(&excerpt.replace("${file:/run/secrets/", "${"));
        let variable =
            |name: &str| text.contains(name).then(|| "https://example.com/a-secret".into());
        let file = File::new(&folder.join("queuepace.toml"), text.clone());
        if let Err(error) = Flags::default().load_with(Some(&file), variable) {
            panic!("{}: {error}\n{text}", page.display());
        }
    }
}

/// Each mapping that has a key of ours.
fn label_sets(value: &Value) -> Vec<HashMap<String, String>> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    match value {
        Value::Object(map) if map.keys().any(|key| key.starts_with("queuepace.")) => {
            vec![map.iter().map(|(key, value)| (key.clone(), text(value))).collect()]
        }
        Value::Object(map) => map.values().flat_map(label_sets).collect(),
        Value::Array(items) => items.iter().flat_map(label_sets).collect(),
        _ => Vec::new(),
    }
}

#[test]
fn every_example_of_labels_describes_a_pool() {
    let (service, mut pools) = (ServiceRef::Compose("worker".into()), 0);
    for (page, text) in examples("yaml") {
        let place = format!("{}:\n{text}", page.display());
        let yaml = serde_saphyr::from_str(&text).unwrap_or_else(|it| panic!("{place}{it}"));
        let sets = label_sets(&yaml);
        assert_eq!(sets.len(), text.matches("queuepace.sla").count(), "{place}");
        for labels in sets {
            let pool = pool_from_labels("worker", &service, &labels, &CustomMetrics::new());
            assert!(matches!(pool, Some(Ok(_))), "{place}{pool:?}");
            pools += 1;
        }
    }
    assert!(pools >= 8);
}

#[test]
fn every_relative_link_and_anchor_resolves() {
    let mut broken = Vec::new();
    for (path, page) in pages() {
        for link in page.links.iter().filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let has_anchor = || Page::read(&target).anchors.iter().any(|it| it == anchor);
            if !(target.exists() && (anchor.is_empty() || has_anchor())) {
                broken.push(format!("{}: {link}", path.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}
