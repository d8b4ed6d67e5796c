//! Workers as copies of a Compose service. The slow tests run the scenarios of
//! `compose_service` with Compose v1 too.

use std::collections::HashSet;
use std::process::Command;

use serde_json::json;

use crate::docker::Tag;
use crate::support::compose_service::{self, containers, on_one_network, scale, up};
use crate::support::*;

#[test]
fn copies_work_with_the_commands_of_compose_v1() {
    copies_work_with_ps_logs_up_and_down_despite_a_name_a_port_and_a_restart_policy("v1");
}

#[test]
fn copies_work_with_the_commands_of_compose_v5() {
    copies_work_with_ps_logs_up_and_down_despite_a_name_a_port_and_a_restart_policy("v5");
}

#[test]
fn a_redeploy_by_compose_v1_cuts_no_job_short() {
    a_redeploy_in_mid_job_cuts_no_job_short_and_copies_share_no_anonymous_volume("v1");
}

#[test]
fn a_redeploy_by_compose_v5_cuts_no_job_short() {
    a_redeploy_in_mid_job_cuts_no_job_short_and_copies_share_no_anonymous_volume("v5");
}

#[test]
fn at_zero_the_service_s_container_is_kept_and_woken_also_after_a_restart() {
    compose_service::at_zero_the_service_s_container_is_kept_and_woken_also_after_a_restart("v5");
}

#[test]
fn a_stopped_service_stays_so_until_it_is_started_and_a_crashed_one_does_not() {
    compose_service::a_stopped_service_stays_so_until_it_is_started_and_a_crashed_one_does_not(
        "v5",
    );
}

#[test]
fn a_service_s_only_container_is_made_again_after_rm_but_not_after_down() {
    compose_service::a_service_s_only_container_is_made_again_after_rm_but_not_after_down("v5");
}

#[test]
fn down_leaves_the_service_at_the_count_it_had() {
    compose_service::down_leaves_the_service_at_the_count_it_had("v5");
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

#[test]
fn a_pool_that_changes_from_an_image_to_a_service_and_back_replaces_its_workers() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let of_image = rig.pool(&queue, "min = 2\nmax = 2", "");
    let first = rig.run_file(&of_image);
    eventually("two work", || queue.consumers() == 2);
    queue.send(2, secs(10));
    drop(first);
    let compose = up(&rig, "v5", &queue, on_one_network());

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
    let compose = up(&rig, "v5", &queue, on_one_network());
    let own = compose.running("worker");
    let _queuepace = scale(&rig, 3, 3);
    eventually("three work", || queue.consumers() == 3);

    rig.write_settings("");

    eventually("the copies are gone", || containers(&rig) == own);
    assert_eq!(compose.running("worker"), own);
}
