//! A Compose service's pool during deploys, on the simulated engine.

use std::collections::HashMap;

use bollard::models::ContainerCreateBody;
use itertools::Itertools;

use super::harness::{AMPLE_MEMORY, ReconcilerHarness, parse_settings};
use crate::{
    config::PoolSettings,
    workers::{
        Engine,
        docker::{
            names::{COMPOSE_HASH, COMPOSE_ONE_OFF, COMPOSE_PROJECT, COMPOSE_SERVICE, POOL},
            simulated::{SimulatedApi, SimulatedHost},
        },
    },
};

const OLD: &str = "sha256:old";
const NEW: &str = "sha256:new";

fn pool() -> PoolSettings {
    let text = "broker.url = 'amqp://broker'
        pools.orders = { sla = '10s', compose.service = 'worker' }";
    parse_settings(text.into()).pools.remove(0)
}

fn service_labels() -> HashMap<String, String> {
    [
        (COMPOSE_PROJECT, "shop"),
        (COMPOSE_SERVICE, "worker"),
        (COMPOSE_ONE_OFF, "False"),
        (COMPOSE_HASH, "1"),
    ]
    .map(|(key, value)| (key.into(), value.into()))
    .into()
}

/// A service with three workers of the old image.
async fn running_service() -> ReconcilerHarness {
    let host = SimulatedHost::new(AMPLE_MEMORY);
    host.add_image("old", OLD);
    host.add_image("new", NEW);
    host.operator_run("shop-worker-1", "old", service_labels());
    let mut harness = ReconcilerHarness::for_pool(host, "shop", &pool()).await;
    harness.run(3, 20).await;
    harness
}

async fn prepare_deploy(harness: &mut ReconcilerHarness, count: u32) {
    let engine = SimulatedApi::for_operator(&harness.host).into_engine("shop");
    let pool = pool();
    let (prepared, ()) = tokio::join!(engine.prepare_deploy(&pool, drop), harness.run(count, 90));
    assert!(prepared.unwrap());
}

/// Stops and removes the containers that Compose can see.
async fn compose_removes(harness: &mut ReconcilerHarness, except: Option<&str>) {
    let compose = SimulatedApi::for_operator(&harness.host);
    let mut visible = harness.host.containers();
    visible.retain(|it| it.labels[COMPOSE_ONE_OFF] == "False" && Some(it.id.as_str()) != except);
    let ids = visible.into_iter().map(|container| container.id).collect_vec();
    tokio::join!(compose.stop_and_remove(&ids), harness.run(3, 2));
}

/// The first phase of `docker compose up` with the new image. Returns the new container's id.
async fn compose_recreates(harness: &mut ReconcilerHarness) -> String {
    let (image, labels) = (Some("new".into()), Some(service_labels()));
    let body = ContainerCreateBody { image, labels, ..Default::default() };
    let id = SimulatedApi::for_operator(&harness.host).create("shop-worker-new", body).await;
    compose_removes(harness, Some(&id)).await;
    id
}

fn running_images(harness: &ReconcilerHarness) -> Vec<String> {
    let containers = harness.host.containers().into_iter();
    containers.filter(|it| it.is_running()).map(|container| container.image_id).collect()
}

#[tokio::test(start_paused = true)]
async fn a_container_that_compose_holds_back_is_neither_started_nor_copied() {
    let mut harness = running_service().await;

    let new = compose_recreates(&mut harness).await;
    harness.run(3, 60).await;
    harness.restart_queuepace().await;
    harness.run(3, 60).await;

    assert_eq!(harness.container_names(), ["shop-worker-new"]);
    assert!(running_images(&harness).is_empty());
    assert!(harness.has_warning("Compose is holding back the new container of `worker`"));

    SimulatedApi::for_operator(&harness.host).start(&new).await;
    harness.run(3, 20).await;
    assert_eq!(running_images(&harness), [NEW; 3]);
    assert_eq!(harness.observed.warnings, []);
}

#[tokio::test(start_paused = true)]
async fn a_prepared_pool_scales_the_old_version_until_compose_starts_the_new_one() {
    let mut harness = running_service().await;

    prepare_deploy(&mut harness, 3).await;
    assert!(harness.has_warning("a deploy of `worker` is prepared"));
    let new = compose_recreates(&mut harness).await;
    assert_eq!(running_images(&harness), [OLD; 3]);

    harness.restart_queuepace().await;
    for count in [5, 0, 2] {
        harness.run(count, 60).await;
        assert_eq!(running_images(&harness), vec![OLD; count as usize]);
    }
    assert!(harness.has_warning("the workers stay on the previous version"));
    prepare_deploy(&mut harness, 2).await;

    SimulatedApi::for_operator(&harness.host).start(&new).await;
    harness.run(3, 90).await;
    assert_eq!(running_images(&harness), [NEW; 3]);
    assert_eq!(harness.host.containers().len(), 3);
    assert_eq!(harness.observed.warnings, []);
    assert!(harness.runs.iter().all(|run| run.signals.len() <= 1 && run.killed_at.is_none()));
}

#[tokio::test(start_paused = true)]
async fn an_up_that_changes_nothing_ends_a_prepared_deploy_too() {
    let mut harness = running_service().await;
    harness.run(0, 20).await;
    prepare_deploy(&mut harness, 0).await;
    harness.run(2, 20).await;

    let original = harness.host.containers().remove(0);
    assert!(!original.is_running() && !original.labels.contains_key(POOL));
    SimulatedApi::for_operator(&harness.host).start(&original.id).await;
    harness.run(2, 90).await;

    let one_off =
        harness.host.containers().into_iter().map(|it| it.labels[COMPOSE_ONE_OFF].clone());
    assert_eq!(one_off.collect_vec(), ["False"; 2]);
}

#[tokio::test(start_paused = true)]
async fn taking_a_prepared_service_down_ends_its_detached_workers() {
    let mut harness = running_service().await;
    prepare_deploy(&mut harness, 3).await;

    compose_removes(&mut harness, None).await;
    harness.run(3, 30).await;

    assert_eq!(harness.container_names(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn preparing_a_deploy_fails_if_nothing_replaces_the_workers() {
    let harness = running_service().await;
    let engine = SimulatedApi::for_operator(&harness.host).into_engine("shop");

    let error = engine.prepare_deploy(&pool(), drop).await.unwrap_err();

    assert!(error.to_string().contains("no worker was replaced"), "{error}");
}
