//! The Compose files that a new user starts from, with the images of this build in place of theirs.

use std::fs::read_to_string;

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn the_readme_s_lines_add_queuepace_to_a_compose_file() {
    let readme = read_to_string(format!("{ROOT}/README.md")).expect("no README.md");
    let block = readme.split("```yaml\n").nth(1).and_then(|rest| rest.split("```").next());
    let lines = block.expect("the README has no yaml block");
    let their_url = lines.split([' ', '\n', '"', '=']).find(|word| word.starts_with("amqp://"));
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let compose = rig.compose("v5", &lines.replace(their_url.expect("no broker"), &rig.url()));
    // The rest of the user's file. JSON is YAML too.
    let rest = json!({
        "services": {
            "worker": { "image": images::worker(), "environment": queue.worker_env(), "labels": { "queuepace.max": "3" } },
            "queuepace": { "image": images::queuepace() },
        },
        "networks": { "default": { "name": rig.broker.network, "external": true } },
    });
    rig.write("docker-compose.override.yml", &rest.to_string());

    compose.run("up --detach --no-build");
    queue.send(30, secs(1));

    eventually("the service grows", || compose.running("worker").len() >= 3);
    queue.all_done_once();
    assert!(compose.run("exec -T queuepace queuepace status").contains("worker"));
    compose.run("exec -T queuepace queuepace scale worker 1 --for 1h");
    eventually("the service shrinks", || compose.running("worker").len() <= 1);
}

#[test]
fn the_project_s_compose_file_scales_its_workers_for_its_producer() {
    let rig = Rig::new();
    let compose = rig.compose("v1", &read_to_string(format!("{ROOT}/docker-compose.yml")).unwrap());
    // A low maximum saves starting containers, which is the main cost of the live tests.
    let images = json!({ "services": {
        "rabbitmq": { "environment": [ERLANG_FLAGS] },
        "queuepace": { "image": images::queuepace() },
        "worker": { "image": images::worker(), "labels": { "queuepace.max": "5" } },
        "producer": { "image": images::worker() },
    }});
    rig.write("docker-compose.override.yml", &images.to_string());

    compose.run("up --detach --no-build");

    eventually("the service grows", || compose.running("worker").len() >= 3);
    eventually("the producer ends", || compose.running("producer").is_empty());
    let summary = compose.run("logs --no-color producer");
    assert!(summary.contains("finished all of them, 0 more than once"), "{summary}");
    let status = compose.run("exec -T queuepace queuepace status --json");
    let pool = &serde_json::from_str::<Value>(&status).unwrap()["pools"][0];
    assert_eq!(pool["critical_time"]["source"], "reported", "{status}");

    let address = docker(&["port", &compose.running("queuepace")[0].0, "7467"]);
    assert!(address.starts_with("127.0.0.1:"), "{address}");
    let link = compose.run("exec -T queuepace queuepace dashboard");
    let token = link.strip_prefix("http://127.0.0.1:7467/#token=").unwrap();
    let read = |token| {
        rig.queuepace("history", &["--url", &format!("http://{address}"), "--token", token])
    };
    assert_eq!((read(token).code, read("wrong").code), (Some(0), Some(1)));
}
