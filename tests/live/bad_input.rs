//! A mistake that only the broker or the engine can reveal gets one message that names it.

use std::process::Command;

use itertools::Itertools;

use crate::support::scenarios::{missing_image, run_beside_faulty_pools};
use crate::support::*;

/// `check` fails, with a line that has all of `words`. `run` logs such a line once, shows it as a
/// warning, and goes on.
#[track_caller]
fn assert_explained(rig: &Rig, pools: &str, prepare: impl Fn(&mut Command), words: &[&str]) {
    rig.write("queuepace.toml", &format!("[broker]\nurl = '${{BROKER}}'\n{pools}"));
    let command = |subcommand| {
        let mut command = rig.command(subcommand);
        prepare(command.env_remove("QUEUEPACE_BROKER").env("BROKER", rig.url()));
        command
    };
    let explains = |line: &&str| words.iter().all(|word| line.to_lowercase().contains(word));
    let count = |text: &str| text.lines().filter(explains).count();

    let outcome = Outcome::of(&mut command("check"));
    assert_eq!((outcome.code, count(&outcome.text())), (Some(1), 1), "{words:?} in {outcome:?}");
    assert!(!outcome.text().contains(PASSWORD), "{outcome:?}");

    let queuepace = rig.start(command("run"));
    queuepace.until("it warns", |pool| count(&pool.warnings.join("\n")) == 1);
    let logged = || queuepace.log().lines().filter(|l| l.contains("WARN") && explains(l)).count();
    throughout(secs(4), "it is logged once", || logged() == 1);
    assert!(queuepace.get("/api/v1/pools").is_some(), "it gave up");
}

/// A pool with one job waiting.
fn pool(rig: &Rig, docker_keys: &str) -> String {
    let queue = rig.queue("orders");
    queue.send(1, ms(10));
    rig.pool(&queue, "sla = '5s'", docker_keys)
}

#[track_caller]
fn assert_url_explained(rig: &Rig, url: &str, words: &[&str]) {
    assert_explained(rig, &pool(rig, ""), |command| _ = command.env("BROKER", url), words);
    assert_eq!(rig.workers(), []);
}

#[test]
fn check_passes_good_settings_and_starts_nothing() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    queue.send(1, ms(10));

    let outcome = rig.queuepace("check", &rig.flags(&queue, "--sla 5s"));

    assert_eq!(outcome.code, Some(0), "{outcome:?}");
    assert_eq!((rig.workers(), queue.ready()), (vec![], 1));
}

#[test]
fn an_unreachable_broker_is_named_with_its_address() {
    let rig = Rig::new();
    let address = rig.broker.relay(ms(0), &["1:1"]);
    assert_url_explained(&rig, &rig.url_at("amqp", address), &[&format!("{address}:5672")]);
}

#[test]
fn a_wrong_password_is_named_and_not_shown() {
    let rig = Rig::new();
    let url = rig.url().replace(PASSWORD, &format!("{PASSWORD}-mistyped"));
    assert_url_explained(&rig, &url, &["password", USER]);
}

#[test]
fn a_wrong_vhost_is_named() {
    let rig = Rig::new();
    assert_url_explained(&rig, &(rig.url() + "-mistyped"), &["vhost", "-mistyped"]);
}

#[test]
fn a_wrong_queue_is_named_and_not_created() {
    let rig = Rig::new();
    let queue = rig.undeclared_queue("odrers");
    let pool = rig.pool(&queue, "sla = '5s'", "env = { QUEUE = 'orders' }");
    assert_explained(&rig, &pool, |_| {}, &["odrers", "not exist"]);
}

#[test]
fn a_stream_is_refused() {
    let rig = Rig::new();
    let queue = rig.queue_of_type("events", "stream");
    queue.send(30, ms(10));
    assert_explained(&rig, &rig.pool(&queue, "sla = '5s'", ""), |_| {}, &["events", "stream"]);
    assert_eq!(rig.workers(), []);
}

#[test]
fn an_unreachable_engine_is_named_with_its_socket() {
    let rig = Rig::new();
    let socket = format!("unix://{}/no-engine.sock", rig.folder().display());
    let prepare = |command: &mut Command| _ = command.env("DOCKER_HOST", &socket);
    assert_explained(&rig, &pool(&rig, ""), prepare, &["docker", "no-engine.sock"]);
}

#[test]
fn a_wrong_image_is_named() {
    let rig = Rig::new();
    assert_explained(&rig, &pool(&rig, &missing_image()), |_| {}, &["image", "acme/no-such-image"]);
}

#[test]
fn a_wrong_network_is_named() {
    let rig = Rig::new();
    let pool = pool(&rig, "network = 'no-such-net'");
    assert_explained(&rig, &pool, |_| {}, &["network", "no-such-net"]);
}

#[test]
fn faults_in_other_pools_leave_a_good_pool_running() {
    let rig = Rig::new();
    let good = rig.queue("good");
    let queuepace = run_beside_faulty_pools(&rig, &rig.pool(&good, "sla = '20s'", ""));

    good.send(20, secs(2));

    assert!(!good.all_done_once().iter().map(|job| &job.host).all_equal(), "it did not scale out");
    let pool = queuepace.until_pool("good", "it is idle", |pool| pool.backlog == Some(0.0));
    assert!(pool.warnings.is_empty(), "{pool:?}");
}

#[test]
fn a_credential_helper_that_cannot_run_is_named_when_a_pull_fails() {
    let rig = Rig::new();
    rig.write("config.json", r#"{"credsStore": "not-installed"}"#);
    let prepare = |command: &mut Command| _ = command.env("DOCKER_CONFIG", rig.folder());
    let words = ["`docker-credential-not-installed` cannot be run", "docker pull"];
    assert_explained(&rig, &pool(&rig, &missing_image()), prepare, &words);
}
