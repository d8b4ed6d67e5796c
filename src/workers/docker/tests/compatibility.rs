//! Containers must get the names and labels that queuepace 0.1 gave them. Otherwise an upgrade
//! would replace every worker, or signal a draining one again.

use std::{collections::HashMap, fs, path::Path};

use itertools::Itertools;
use serde::Deserialize;

use super::harness::{AMPLE_MEMORY, ReconcilerHarness, parse_settings};
use crate::{
    config::Target,
    workers::docker::{
        names::{self, DRAIN_TIMEOUT, GIVEN_FILES, OWNER, StopMark, WEIGHT},
        simulated::SimulatedHost,
    },
};

/// The real engine copied this label from the images. queuepace does not set it.
const IMAGE_LABEL: &str = "packed-from-host";
/// 0.1 did not set these labels, and ignores them.
const NEWER_LABELS: [&str; 3] = [OWNER, DRAIN_TIMEOUT, GIVEN_FILES];

#[derive(Deserialize)]
struct ContainerFixtures {
    containers: Vec<RecordedWorker>,
    compose_original: RecordedContainer,
    draining: RecordedDrain,
}

#[derive(Deserialize)]
struct RecordedWorker {
    settings: String,
    project: String,
    pool: String,
    #[serde(flatten)]
    container: RecordedContainer,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
struct RecordedContainer {
    image_id: String,
    name: String,
    labels: HashMap<String, String>,
}

#[derive(Deserialize)]
struct RecordedDrain {
    name: String,
    started_at: String,
    renamed_to: [String; 2],
}

fn read_fixture(name: &str) -> String {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/0.1");
    fs::read_to_string(folder.join(name)).unwrap()
}

fn fixtures() -> ContainerFixtures {
    let mut fixtures: ContainerFixtures =
        serde_json::from_str(&read_fixture("containers.json")).unwrap();
    for worker in &mut fixtures.containers {
        worker.container.labels.remove(IMAGE_LABEL);
    }
    fixtures.compose_original.labels.remove(IMAGE_LABEL);
    fixtures
}

#[tokio::test(start_paused = true)]
async fn workers_get_the_names_labels_and_versions_that_0_1_gave_them() {
    let ContainerFixtures { containers, compose_original, .. } = fixtures();
    let pools = containers.chunk_by(|a, b| a.pool == b.pool).collect_vec();
    assert_eq!(pools.len(), 14);
    for workers in pools {
        let first = &workers[0];
        let settings = parse_settings(read_fixture(&first.settings));
        let pool = settings.pools.iter().find(|pool| pool.name == first.pool).unwrap();
        let mut expected = workers.iter().map(|worker| worker.container.clone()).collect_vec();

        let host = SimulatedHost::new(AMPLE_MEMORY);
        if let Target::Image(image) = &pool.target {
            host.add_image(&image.image, &first.container.image_id);
        } else {
            host.add_image("service", &compose_original.image_id);
            host.operator_run(&compose_original.name, "service", compose_original.labels.clone());
            expected.insert(0, compose_original.clone());
        }
        let weight = |container: &RecordedContainer| {
            container.labels.get(WEIGHT).map_or(1, |weight| weight.parse().unwrap())
        };
        let mut harness = ReconcilerHarness::for_pool(host, &first.project, pool).await;
        harness.run(expected.iter().map(weight).sum(), 3).await;

        let created = harness.host.containers().into_iter().map(|container| RecordedContainer {
            image_id: container.image_id,
            name: container.name,
            labels: container
                .labels
                .into_iter()
                .filter(|(key, _)| !NEWER_LABELS.contains(&key.as_str()))
                .collect(),
        });
        assert_eq!(created.collect_vec(), expected, "pool {}", first.pool);
    }
}

#[test]
fn a_draining_worker_gets_the_names_that_0_1_gave_it() {
    let RecordedDrain { name, started_at, renamed_to: [pending, confirmed] } = fixtures().draining;
    assert_eq!(names::marked(&name, StopMark::Pending, &started_at), pending);
    assert_eq!(names::confirmed(&pending).as_ref(), Some(&confirmed));
    assert!(names::stop_mark_of_run(&pending, &started_at) == Some(StopMark::Pending));
    assert!(names::stop_mark_of_run(&confirmed, &started_at) == Some(StopMark::Confirmed));
    assert_eq!(names::without_stop_mark(&confirmed), name);
}
