//! Deploys of a Compose service whose workers queuepace scales.

use std::collections::HashSet;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::compose_service::{containers, on_one_network, scale, up};
use crate::support::*;

/// Writes a Compose file whose worker has `EDITION` set, and waits for this migration.
fn application<'a>(
    rig: &'a Rig,
    version: &str,
    queue: &Queue,
    edition: u32,
    migration: &str,
) -> Compose<'a> {
    let mut environment = queue.worker_env().to_vec();
    environment.push(format!("EDITION={edition}"));
    let migrate = json!({
        "image": images::python(),
        "entrypoint": ["python3", "-c", format!("import time; {migration}")],
        "network_mode": "none",
    });
    let worker = json!({
        "image": images::worker(),
        "environment": environment,
        "networks": ["broker"],
        "restart": "unless-stopped",
        "stop_grace_period": "2m",
        "depends_on": { "migrate": { "condition": "service_completed_successfully" } },
    });
    let networks = json!({ "broker": { "external": true, "name": rig.broker.network } });
    let file =
        json!({ "services": { "migrate": migrate, "worker": worker }, "networks": networks });
    rig.compose(version, &file.to_string())
}

const SUCCEEDS: &str = "time.sleep(1)";
const FAILS: &str = "time.sleep(6); raise SystemExit(1)";

fn running_of_edition(compose: &Compose, edition: u32) -> usize {
    let workers = compose.running("worker");
    workers.iter().filter(|worker| worker.has_env(&format!("EDITION={edition}"))).count()
}

fn prepare_deploy(rig: &Rig, queuepace: &Daemon) {
    assert_eq!(rig.ask(queuepace, "prepare-deploy")["prepared"], json!(["orders"]));
}

/// Runs a command, and fails if the queue is ever without a consumer meanwhile.
fn without_a_gap(queue: &Queue, command: &mut Command) -> bool {
    let mut child = command.spawn().unwrap();
    loop {
        throughout(ms(200), "a worker consumes", || queue.consumers() > 0);
        if let Some(status) = child.try_wait().unwrap() {
            return status.success();
        }
    }
}

#[test]
fn no_worker_of_a_version_whose_migration_fails_is_started() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let compose = application(&rig, "v5", &queue, 1, SUCCEEDS);
    compose.run("up -d");
    let queuepace = scale(&rig, 3, 3);
    eventually("three work", || queue.consumers() == 3);
    let timeouts = compose
        .running("worker")
        .into_iter()
        .map(|it| it.inspect()["Config"]["StopTimeout"].take());
    assert_eq!(Vec::from_iter(timeouts), [120, 120, 120]);

    application(&rig, "v5", &queue, 2, FAILS);
    assert!(!compose.command("up -d").status().unwrap().success());

    queue.send(5, ms(10));
    queuepace.until("it says why", |pool| pool.warns("Compose is holding back"));
    throughout(secs(5), "the new version does not run", || running_of_edition(&compose, 2) == 0);
    assert!(queue.records().is_empty());

    application(&rig, "v5", &queue, 2, SUCCEEDS).run("up -d");
    eventually("three of the new version work", || running_of_edition(&compose, 2) == 3);
    queue.all_done_once();
}

#[test]
fn a_prepared_deploy_by_compose_v1_has_no_gap() {
    a_prepared_deploy_has_no_gap_even_if_its_migration_fails_at_first("v1");
}

#[test]
fn a_prepared_deploy_by_compose_v5_has_no_gap() {
    a_prepared_deploy_has_no_gap_even_if_its_migration_fails_at_first("v5");
}

fn a_prepared_deploy_has_no_gap_even_if_its_migration_fails_at_first(version: &str) {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let compose = application(&rig, version, &queue, 1, SUCCEEDS);
    compose.run("up -d");
    let queuepace = scale(&rig, 2, 3);
    eventually("two work", || queue.consumers() == 2);
    queue.send(4, secs(4));

    assert!(without_a_gap(&queue, rig.command("prepare-deploy").args(["--url", &queuepace.url])));
    application(&rig, version, &queue, 2, FAILS);
    assert!(!without_a_gap(&queue, &mut compose.command("up -d --remove-orphans")));

    rig.ask(&queuepace, "scale orders 3 --for 1h");
    eventually("the old version still scales", || running_of_edition(&compose, 1) == 3);
    assert_eq!(running_of_edition(&compose, 2), 0);

    queue.send(6, secs(4));
    prepare_deploy(&rig, &queuepace);
    application(&rig, version, &queue, 2, SUCCEEDS);
    assert!(without_a_gap(&queue, &mut compose.command("up -d")));
    eventually("only the new version is left", || {
        assert!(queue.consumers() > 0);
        (running_of_edition(&compose, 1), running_of_edition(&compose, 2)) == (0, 3)
    });
    queue.all_done_once();
    queuepace.until("the deploy is over", |pool| !pool.warns("`worker`"));
    eventually("Compose sees all", || compose.run("ps -q worker").lines().count() == 3);

    prepare_deploy(&rig, &queuepace);
    compose.run("down");
    eventually("no container is left", || containers(&rig).is_empty());
}

#[test]
fn a_deploy_cannot_be_prepared_without_a_leader() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let _compose = up(&rig, "v5", &queue, on_one_network());
    rig.write_settings("[pools.orders]\nsla = '60s'\ncompose.service = 'worker'");

    let outcome = rig.queuepace("prepare-deploy", &["worker"]);

    assert!(outcome.stderr.contains("start `queuepace run`"), "{outcome:?}");
    assert_eq!(containers(&rig).len(), 1);
}

/// Prints the owner, mode and content of each file under /run/secrets and /etc/app.
const LIST_FILES: &str = "
import glob, os
for path in sorted(glob.glob('/run/secrets/*') + glob.glob('/etc/app/*')):
    stat = os.stat(path)
    print(path, stat.st_uid, stat.st_gid, oct(stat.st_mode), open(path).read())";
/// Writes a file of its own, and consumes until its stop signal.
const THEN_CONSUME: &str = "
import signal, sys
sys.path.append('/packages')
import pika
open('/etc/app/pid', 'w').write('1')
sys.stdout.flush()
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
channel = pika.BlockingConnection(pika.URLParameters(os.environ['AMQP_URL'])).channel()
channel.basic_consume(os.environ['QUEUE'], print)
channel.start_consuming()";
const SECRET: &str = "a-secret-from-the-environment";

#[test]
fn copies_have_the_files_that_compose_wrote_into_the_service_s_container() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    rig.write("mounted", "from a file");
    let worker = json!({
        "image": images::python(),
        "entrypoint": ["python3", "-Wignore", "-c", format!("{LIST_FILES}{THEN_CONSUME}")],
        "environment": queue.worker_env(),
        "networks": ["broker"],
        "stop_grace_period": "2m",
        "secrets": ["mounted", { "source": "key", "uid": "1234", "gid": "56", "mode": 0o400 }],
        "configs": [{ "source": "app", "target": "/etc/app/app.ini" }],
        "post_start": [{ "command": ["python3", "-c", "pass"] }],
    });
    let file = json!({
        "services": { "worker": worker },
        "networks": { "broker": { "external": true, "name": rig.broker.network } },
        "secrets": { "key": { "environment": "KEY" }, "mounted": { "file": "mounted" } },
        "configs": { "app": { "content": "debug = no" } },
    });
    let compose = rig.compose("v5", &file.to_string());
    output(compose.command("up -d").env("KEY", SECRET));
    let original = compose.running("worker").remove(0);
    let given =
        wait_for("the files are listed", || Some(original.logs()).filter(|it| !it.is_empty()));
    assert!(given.contains(&format!("/run/secrets/key 1234 56 0o100400 {SECRET}")), "{given}");
    assert!(given.contains("debug = no") && !given.contains("pid"), "{given}");
    let all_have_the_files = |count: usize| {
        let workers = compose.running("worker");
        let listings: HashSet<_> = workers.iter().map(Container::logs).collect();
        workers.len() == count && listings == HashSet::from([given.clone()])
    };

    let queuepace = scale(&rig, 2, 3);
    eventually("the copy has the files", || all_have_the_files(2));

    docker(&["rm", "--force", &original.0]);
    eventually("the restored container has them", || all_have_the_files(2));
    let log = queuepace.log();
    drop(queuepace);
    let queuepace = scale(&rig, 3, 3);
    eventually("a copy of the restored container has them", || all_have_the_files(3));

    let check: Value = serde_json::from_str(&rig.queuepace("check", &["--json"]).stdout).unwrap();
    let warnings = check["warnings"].to_string();
    assert!(warnings.contains("`post_start` hook") && !warnings.contains("copies lack"), "{check}");
    let state =
        Outcome::of(Command::new("grep").args(["-rl", SECRET]).arg(rig.folder().join("state")));
    assert!(state.stdout.is_empty() && !(log + &queuepace.log()).contains(SECRET));
}
