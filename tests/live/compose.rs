//! Workers as copies of a Compose service. Each test runs with both generations of Compose.

use std::collections::HashSet;
use std::process::Command;

use serde_json::{Value, json};

use crate::docker::Tag;
use crate::support::*;

macro_rules! with_v1_and_v5 {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            fn v1() {
                super::$test("v1");
            }

            #[test]
            fn v5() {
                super::$test("v5");
            }
        }
    )*};
}

with_v1_and_v5!(
    copies_work_with_ps_logs_up_and_down_despite_a_name_a_port_and_a_restart_policy,
    at_zero_the_service_s_container_is_kept_and_woken_also_after_a_restart,
    a_stopped_service_stays_so_until_it_is_started_and_a_crashed_one_does_not,
    a_redeploy_in_mid_job_cuts_no_job_short_and_copies_share_no_anonymous_volume,
    a_service_s_only_container_is_made_again_after_rm_but_not_after_down,
    down_leaves_the_service_at_the_count_it_had,
);

/// Brings up a service `worker` with these further keys, on its own network and the broker's.
fn up<'a>(rig: &'a Rig, version: &'a str, queue: &Queue, keys: Value) -> Compose<'a> {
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

fn scale(rig: &Rig, min: u32, max: u32) -> Daemon {
    let service = "compose = { service = 'worker' }";
    rig.run_file(&format!("[pools.orders]\nsla = '60s'\nmin = {min}\nmax = {max}\n{service}"))
}

/// With the stopped ones.
fn containers(rig: &Rig) -> Vec<Container> {
    Container::all(&[&format!("label=com.docker.compose.project={}", rig.project)])
}

fn copies_work_with_ps_logs_up_and_down_despite_a_name_a_port_and_a_restart_policy(version: &str) {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let keys = json!({
        "container_name": rig.project,
        "ports": [format!("{port}:80")],
        "restart": "always",
        "labels": { "queuepace.queue": "orders", "queuepace.sla": "60s", "queuepace.min": "3" },
    });
    let compose = up(&rig, version, &queue, keys);
    let original = compose.running("worker").remove(0);
    let queuepace = rig.start(rig.command("run"));
    eventually("three work", || queue.consumers() == 3);

    assert!(rig.workers().iter().all(|copy| docker(&["port", &copy.0]).is_empty()));
    assert_eq!(compose.run("ps -q worker").lines().count(), 3);
    assert_eq!(compose.run("logs --no-color").matches("working on orders").count(), 3);
    compose.run("up -d");
    eventually("the pool is refilled", || queue.consumers() == 3 && containers(&rig).len() == 3);
    assert!(compose.running("worker").contains(&original));
    assert_eq!(queuepace.pool().warnings, [""; 0]);

    compose.run("down");
    throughout(secs(8), "the service stays down", || containers(&rig).is_empty());
    compose.run("up -d");
    eventually("three work again", || queue.consumers() == 3);
}

fn at_zero_the_service_s_container_is_kept_and_woken_also_after_a_restart(version: &str) {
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
    queue.send(1, secs(3));

    queue.all_done_once();
    assert_eq!((containers(&rig), name()), (original.clone(), json!(format!("/{}", rig.project))));
}

fn a_stopped_service_stays_so_until_it_is_started_and_a_crashed_one_does_not(version: &str) {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let compose = up(&rig, version, &queue, json!({}));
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

fn a_redeploy_in_mid_job_cuts_no_job_short_and_copies_share_no_anonymous_volume(version: &str) {
    let (tag, mut volumes) = (Tag::new(), Volumes::default());
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let mut keys = json!({ "image": tag.0, "volumes": ["/scratch"] });
    if version == "v1" {
        // It never looks at a container's own stop timeout.
        keys["stop_grace_period"] = json!("40s");
    }
    let compose = up(&rig, version, &queue, keys);
    eventually("the service's own container works", || queue.consumers() == 1);
    let queuepace = scale(&rig, 3, 3);
    eventually("three work", || queue.consumers() == 3);
    volumes.note(&containers(&rig));
    // Consumers take turns: the copies get the jobs that outlast Compose's usual 10 s.
    queue.send(1, ms(500));
    queue.send(2, secs(20));

    tag.rebuild(&rig);
    compose.run("up -d");

    queue.all_done_once();
    eventually("three of the new image work, and no others", || {
        let new = Container::running(&[&format!("ancestor={}", tag.0)]);
        new.len() == 3 && containers(&rig) == new
    });
    let workers = containers(&rig);
    assert!(workers.iter().all(|worker| worker.has_env("EDITION=2")));
    let in_use = volumes.note(&workers);
    assert_eq!(in_use.len(), 3);

    drop(queuepace);
    output(&mut rig.command("down"));
    let all = docker(&["volume", "ls", "--quiet"]);
    assert_eq!(in_use.iter().filter(|volume| all.contains(*volume)).count(), 1);
}

/// Anonymous volumes, which are removed with this. They have no label, and Compose leaves them
/// behind. Make it before the rig, so that they go after the containers.
#[derive(Default)]
struct Volumes(Vec<String>);

impl Volumes {
    fn note(&mut self, containers: &[Container]) -> HashSet<String> {
        let name = |it: &Container| it.inspect()["Mounts"][0]["Name"].as_str().unwrap().to_owned();
        let names = HashSet::from_iter(containers.iter().map(name));
        self.0.extend(names.iter().cloned());
        names
    }
}

impl Drop for Volumes {
    fn drop(&mut self) {
        Outcome::of(Command::new("docker").args(["volume", "rm", "--force"]).args(&self.0));
    }
}

fn a_service_s_only_container_is_made_again_after_rm_but_not_after_down(version: &str) {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let compose = up(&rig, version, &queue, json!({ "container_name": rig.project }));
    let first = scale(&rig, 1, 1);
    first.until("it is scaled", |pool| pool.desired == Some(1));
    // queuepace can make the container again only after it has inspected it, which nothing shows.
    // That is done by the time that it has the lock and has measured a job.
    first.until_role("leader");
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

fn down_leaves_the_service_at_the_count_it_had(version: &str) {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let compose = up(&rig, version, &queue, json!({}));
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

#[test]
fn a_pool_that_changes_from_an_image_to_a_service_and_back_replaces_its_workers() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let of_image = rig.pool(&queue, "min = 2\nmax = 2", "");
    let first = rig.run_file(&of_image);
    eventually("two work", || queue.consumers() == 2);
    queue.send(2, secs(10));
    drop(first);
    let compose = up(&rig, "v5", &queue, json!({}));

    let _second = scale(&rig, 3, 3);
    eventually("the service's three are all there is", || {
        (compose.running("worker").len(), rig.workers().len(), queue.consumers()) == (3, 2, 3)
    });
    // The first change came with a restart, and this one comes with a reload.
    rig.write_settings(&of_image);

    eventually("the service is left with its own container", || {
        (compose.running("worker").len(), rig.workers().len(), queue.consumers()) == (1, 2, 3)
    });
    queue.all_done_once();
}

#[test]
fn a_service_whose_pool_is_removed_is_left_with_its_own_container() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let compose = up(&rig, "v5", &queue, json!({}));
    let own = compose.running("worker");
    let _queuepace = scale(&rig, 3, 3);
    eventually("three work", || queue.consumers() == 3);

    rig.write_settings("");

    eventually("the copies are gone", || containers(&rig) == own);
    assert_eq!(compose.running("worker"), own);
}
