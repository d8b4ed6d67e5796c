//! Scenarios for a pool of a Compose service. Each takes the version of Compose: `v1` or `v5`.

use serde_json::{Value, json};

use super::{Compose, Container, Daemon, Queue, Rig};
use super::{docker, eventually, images, ms, output, secs, throughout};

/// Brings up a service `worker` with these further keys, on its own network and the broker's.
pub fn up<'a>(rig: &'a Rig, version: &'a str, queue: &Queue, keys: Value) -> Compose<'a> {
    let mut worker = json!({
        "image": images::worker(),
        "environment": queue.worker_env(),
        "networks": ["default", "broker"],
    });
    worker.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    let networks = json!({ "broker": { "external": true, "name": rig.broker.network } });
    let file = json!({ "services": { "worker": worker }, "networks": networks });
    let compose = rig.compose(version, &file.to_string());
    compose.run("up -d");
    compose
}

/// Starts `queuepace run` with a pool of the service `worker`.
pub fn scale(rig: &Rig, min: u32, max: u32) -> Daemon {
    let service = "compose = { service = 'worker' }";
    rig.run_file(&format!("[pools.orders]\nsla = '60s'\nmin = {min}\nmax = {max}\n{service}"))
}

/// The Compose project's containers, stopped ones included.
pub fn containers(rig: &Rig) -> Vec<Container> {
    Container::all(&[&format!("label=com.docker.compose.project={}", rig.project)])
}

/// The keys for a service that is on the broker's network only, which saves the engine much work.
pub fn on_one_network() -> Value {
    json!({ "networks": ["broker"] })
}

pub fn at_zero_the_service_s_container_is_kept_and_woken_also_after_a_restart(version: &str) {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let keys = json!({ "container_name": rig.project, "restart": "always" });
    let compose = up(&rig, version, &queue, keys);
    let original = containers(&rig);
    let name = || original[0].inspect()["Name"].clone();
    let first = scale(&rig, 0, 0);
    eventually("it is at zero", || compose.running("worker").is_empty());
    compose.run("up -d");
    eventually("it is at zero again", || compose.running("worker").is_empty());
    drop(first);

    let _second = scale(&rig, 0, 1);
    queue.send(1, ms(10));
    // This job keeps the worker, which would be renamed again if it were drained.
    queue.send(1, secs(600));

    eventually("the first job is finished", || !queue.records().is_empty());
    assert_eq!((containers(&rig), name()), (original.clone(), json!(format!("/{}", rig.project))));
}

pub fn a_stopped_service_stays_so_until_it_is_started_and_a_crashed_one_does_not(version: &str) {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let compose = up(&rig, version, &queue, on_one_network());
    let original = compose.running("worker").remove(0);
    let first = scale(&rig, 1, 1);
    first.until_idle();
    docker(&["kill", &original.0]);
    eventually("it runs again", || compose.running("worker") == [original.clone()]);
    drop(first);
    let second = scale(&rig, 3, 3);
    eventually("three work", || queue.consumers() == 3);

    compose.run("stop");

    queue.send(5, ms(10));
    throughout(secs(8), "it stays stopped", || compose.running("worker").is_empty());
    drop(second);
    let _third = scale(&rig, 4, 4);
    throughout(secs(8), "it still stays stopped", || compose.running("worker").is_empty());
    compose.run("start");
    eventually("four work", || queue.consumers() == 4);
    queue.all_done_once();
}

pub fn a_service_s_only_container_is_made_again_after_rm_but_not_after_down(version: &str) {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let compose = up(&rig, version, &queue, json!({ "container_name": rig.project }));
    let first = scale(&rig, 1, 1);
    first.until("it is scaled", |pool| pool.desired == Some(1));
    // queuepace can make the container again only once it has inspected it, which it has done by
    // the time that it has measured a job.
    queue.send(3, secs(1));
    queue.all_done();
    first.until("a job is measured", |pool| pool.p95().is_some());
    let original = containers(&rig);

    docker(&["rm", "--force", &rig.project]);

    queue.send(1, ms(10));
    queue.all_done();
    let again = Container(compose.run("ps -q worker"));
    assert!(!original.contains(&again) && containers(&rig) == [again]);
    drop(first);
    let queuepace = scale(&rig, 0, 1);
    eventually("it is at zero", || compose.running("worker").is_empty());
    compose.run("down");
    queue.send(1, ms(10));
    queuepace.until("it says what is missing", |pool| pool.warns("compose up"));
    throughout(secs(5), "it stays down", || containers(&rig).is_empty());
}

pub fn down_leaves_the_service_at_the_count_it_had(version: &str) {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let compose = up(&rig, version, &queue, on_one_network());
    compose.run("up -d --scale worker=2");
    let look = || containers(&rig).iter().map(|it| it.inspect()["Name"].take()).collect::<Vec<_>>();
    let before = look();

    for count in [4, 0] {
        let queuepace = scale(&rig, count, count);
        eventually("the count is reached", || queue.consumers() == count);
        drop(queuepace);

        output(&mut rig.command("down"));

        assert_eq!((look(), compose.running("worker").len()), (before.clone(), 2));
    }
}
