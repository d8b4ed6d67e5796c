//! Reads of given files that fail or take long.

use std::collections::HashMap;

use async_trait::async_trait;
use axum::{Json, Router, extract::Query, http::StatusCode, routing::get};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::json;
use tokio::{
    sync::{Notify, Semaphore},
    time::sleep,
};

use super::*;
use crate::{
    limits::GIVEN_FILES_BYTES,
    workers::{
        LeaderFence,
        docker::{
            http::HttpApi,
            simulated::{SimulatedApi, SimulatedHost},
            spec::ContainerSpec,
            start_queue::StartQueue,
        },
    },
};

const SECRET: &str = "/run/secrets/key";
const CONFIG: &str = "/etc/app.ini";
const HUGE: &str = "/a/huge";
const CREATED: &str = "2027-01-04T09:00:00Z";

/// An engine with one container that has these files. It cannot read `broken` until it is repaired.
async fn engine(files: &[&str], broken: &'static str, repaired: Arc<AtomicBool>) -> DockerClient {
    let changes =
        json!(Vec::from_iter(files.iter().map(|path| json!({ "Path": path, "Kind": 1 }))));
    let archive = async move |Query(query): Query<HashMap<String, String>>| {
        let path = &query["path"];
        if path == broken && !repaired.load(Ordering::Relaxed) {
            return Err(StatusCode::INTERNAL_SERVER_ERROR);
        }
        let size = if path == HUGE { GIVEN_FILES_BYTES } else { 1 };
        let stat = json!({ "name": "file", "size": size, "mode": 0o444, "mtime": CREATED, "linkTarget": "" });
        let mut header = tar::Header::new_gnu();
        header.set_size(1);
        let mut tar = tar::Builder::new(Vec::new());
        tar.append_data(&mut header, "file", &b"x"[..]).unwrap();
        let stat = BASE64_STANDARD.encode(stat.to_string());
        Ok(([("X-Docker-Container-Path-Stat", stat)], tar.into_inner().unwrap()))
    };
    let routes = Router::new()
        .route("/json", get(async || Json(json!({ "Id": "1", "Created": CREATED }))))
        .route("/changes", get(async move || Json(changes.clone())))
        .route("/archive", get(archive));
    let routes =
        Router::new().nest("/{version}/containers/1", routes.clone()).nest("/containers/1", routes);
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, routes).into_future());
    let client = bollard::Docker::connect_with_http(&address, 5, bollard::API_DEFAULT_VERSION);
    DockerClient::new(Arc::new(HttpApi::new(client.unwrap())))
}

fn follow(client: &DockerClient) -> TemplateFiles {
    let mut files = TemplateFiles::default();
    files.follow(client, Some(&Container { id: "1".into(), ..Container::default() }));
    files
}

#[tokio::test]
async fn a_file_that_fails_or_is_too_large_costs_no_other_file() {
    for bad in [HUGE, "/tmp/scratch"] {
        let template =
            follow(&engine(&[bad, CONFIG, SECRET], "/tmp/scratch", Arc::default()).await);
        let mut files = template.files().unwrap();

        assert_eq!(files.archive().await.unwrap().unwrap().paths, [CONFIG, SECRET]);
        assert!(files.warning().unwrap().contains(bad));
    }
}

#[tokio::test]
async fn copies_that_were_made_during_a_failure_are_known_to_lack_files_after_it() {
    for (broken, label) in [(SECRET, None), (CONFIG, Some(json!([SECRET]).to_string()))] {
        let repaired = Arc::<AtomicBool>::default();
        let template = follow(&engine(&[CONFIG, SECRET], broken, repaired.clone()).await);
        let mut files = template.files().unwrap();
        files.archive().await.unwrap();
        assert!(files.warning().is_some() && !files.has_more_than(label.as_deref()));

        repaired.store(true, Ordering::Relaxed);
        while files.warning().is_some() {
            files.outcome.changed().await.unwrap();
        }

        assert!(files.has_more_than(label.as_deref()));
        assert!(!files.has_more_than(Some(&json!([CONFIG, SECRET]).to_string())));
    }
}

struct Leader;

#[async_trait]
impl LeaderFence for Leader {
    async fn may_start_or_remove(&self) -> bool {
        true
    }

    async fn may_stop_or_rename(&self) -> bool {
        true
    }
}

#[tokio::test(start_paused = true)]
async fn a_start_that_waits_for_files_holds_no_slot() {
    let client = DockerClient::new(Arc::new(SimulatedApi::for_operator(&SimulatedHost::new(1))));
    // The engine does not have this container, so its files are never read.
    let template = follow(&client);
    let slots = Arc::new(Semaphore::new(1));
    let mut starts =
        StartQueue::new(client, slots.clone(), Arc::new(Notify::new()), Arc::new(Leader));

    let spec =
        ContainerSpec { body: Default::default(), networks: Vec::new(), files: template.files() };
    starts.create_and_start(Container::default(), spec);
    sleep(Duration::from_secs(10)).await;

    assert!(starts.collect_finished().is_none());
    assert_eq!(slots.available_permits(), 1);
}
