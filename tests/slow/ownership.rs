//! Setups that have the same name by accident, and setups whose name would change.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use crate::support::*;

/// Another setup's workers would be drained as soon as the broker has been read, well within this.
const WATCH: std::time::Duration = secs(8);

/// Writes `FOLDER/queuepace.toml` under `host`'s folder, for a pool in `vhost`'s vhost.
fn write_settings(
    host: &Rig,
    folder: &str,
    vhost: &Rig,
    queue: &Queue,
    count: u32,
    docker_keys: &str,
) {
    fs::create_dir_all(host.folder().join(folder)).unwrap();
    let pool =
        vhost.pool(queue, &format!("sla = '60s'\nmin = {count}\nmax = {count}"), docker_keys);
    host.write(
        &format!("{folder}/queuepace.toml"),
        &format!("broker.url = {:?}\n{pool}", vhost.url()),
    );
}

/// A command with no project and no broker but those of the settings in `folder`.
fn command(program: &str, host: &Rig, subcommand: &str, folder: &str) -> Command {
    let mut command = Command::new(program);
    command.current_dir(host.folder()).env("QUEUEPACE_STATE_DIR", host.folder().join("state"));
    command.args([subcommand, "--config", &format!("{folder}/queuepace.toml")]);
    command
}

fn run(host: &Rig, folder: &str) -> Daemon {
    host.start(command(images::BINARY, host, "run", folder))
}

#[test]
fn two_setups_in_folders_of_one_name_leave_each_other_s_workers_alone() {
    two_setups_leave_each_other_s_workers_alone(images::BINARY);
}

#[test]
fn the_workers_of_0_1_are_adopted_by_their_own_setup_only() {
    two_setups_leave_each_other_s_workers_alone(&output(&mut Command::new(format!(
        "{ROOT}/scripts/build-0.1"
    ))));
}

/// `first_program` starts the workers of production.
fn two_setups_leave_each_other_s_workers_alone(first_program: &str) {
    let (rig, staging_rig) = (Rig::new(), Rig::new());
    let (prod_queue, staging_queue) = (rig.queue("orders"), staging_rig.queue("orders"));
    let [prod, staging] = ["prod", "staging"].map(|it| format!("{it}/{}", rig.project));
    write_settings(&rig, &prod, &rig, &prod_queue, 2, "");
    write_settings(&rig, &staging, &staging_rig, &staging_queue, 1, "");
    let mut first = rig.start(command(first_program, &rig, "run", &prod));
    eventually("production works", || prod_queue.consumers() == 2);
    let prod_workers = rig.workers();
    first.stop("TERM");

    let staging_daemon = run(&rig, &staging);
    eventually("staging works", || staging_queue.consumers() == 1);
    let prod_daemon = run(&rig, &prod);
    let all = rig.workers();
    throughout(WATCH, "no worker comes or goes", || rig.containers() == all);
    let counts = [&prod_daemon, &staging_daemon].map(|it| it.pool().workers.running);
    assert_eq!((counts, all.len()), ([2, 1], 3));
    assert_eq!(fs::read_dir(rig.folder().join("state/projects")).unwrap().count(), 2);

    drop(staging_daemon);
    output(command(images::BINARY, &rig, "down", &staging).args(["--url", &prod_daemon.url]));
    assert_eq!(rig.containers(), prod_workers);

    // With other settings, only the broker shows whose the workers of 0.1 are.
    drop(prod_daemon);
    write_settings(&rig, &prod, &rig, &prod_queue, 2, "env.EDITION = '2'");
    let _prod_daemon = run(&rig, &prod);
    eventually("production's workers are replaced", || is_replaced(&rig, 2));
}

fn is_replaced(rig: &Rig, count: usize) -> bool {
    let workers = rig.containers();
    workers.len() == count && workers.iter().all(|worker| worker.has_env("EDITION=2"))
}

#[test]
fn a_release_behind_a_link_adopts_and_replaces_the_workers_of_the_last_one() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let current = rig.folder().join("current");
    let [first, second] = ["", "-2"].map(|suffix| format!("releases/{}{suffix}", rig.project));
    remove_at_exit(&format!("queuepace.project={}-2", rig.project));
    write_settings(&rig, &first, &rig, &queue, 2, "");
    write_settings(&rig, &second, &rig, &queue, 2, "env.EDITION = '2'");
    symlink(&first, &current).unwrap();
    let mut queuepace = run(&rig, "current");
    eventually("two work", || queue.consumers() == 2);
    queuepace.stop("TERM");

    fs::remove_file(&current).unwrap();
    symlink(&second, &current).unwrap();
    let queuepace = run(&rig, "current");

    eventually("the workers are replaced", || {
        assert!(queue.consumers() <= 2);
        is_replaced(&rig, 2)
    });
    let events = rig.ask(&queuepace, "history")["events"].take();
    assert!(
        events.as_array().unwrap().iter().any(|it| it["from"] == 0 && it["to"] == 2),
        "{events}"
    );
}

#[test]
fn a_pool_of_flags_keeps_its_workers_when_its_queues_and_then_the_broker_s_address_change() {
    let rig = Rig::new();
    let (orders, _refunds) = (rig.queue("orders"), rig.queue("refunds"));
    let run = |url: &str, first_flags: &[&str], edition: u32| {
        let mut command = rig.command("run");
        command.env_remove("QUEUEPACE_PROJECT").env("QUEUEPACE_BROKER", url).args(first_flags);
        command
            .args(rig.flags(&orders, &format!("--sla 60s --min 2 --max 2 -e EDITION={edition}")));
        let mut queuepace = rig.start(command);
        let label =
            format!("queuepace.project={}", queuepace.status()["project"].as_str().unwrap());
        remove_at_exit(&label);
        eventually("only two workers of this edition consume", || {
            let workers = Container::all(&[&format!("label={label}")]);
            let are_current = workers.iter().all(|it| it.has_env(&format!("EDITION={edition}")));
            are_current && workers.len() == 2 && orders.consumers() == 2
        });
        queuepace.stop("TERM");
        label
    };

    let first = run(&rig.url(), &[], 1);
    assert_eq!(run(&rig.url(), &["--queue", "refunds"], 2), first);
    assert_eq!(run(&other_url(&rig), &["--queue", "refunds"], 3), first);
}

/// The rig's vhost, with the broker's address written as an IPv4-mapped one.
fn other_url(rig: &Rig) -> String {
    let address = rig.broker.address.to_string();
    rig.url().replace(&address, &format!("[::ffff:{address}]"))
}

#[test]
fn a_standby_with_its_own_state_and_address_takes_over_the_leader_s_workers() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let mut leader = rig.run_file(&rig.pool(&queue, "sla = '60s'\nmin = 2\nmax = 3", ""));
    eventually("two work", || queue.consumers() == 2);
    let workers = rig.workers();
    let mut command = rig.command("run");
    command.env("QUEUEPACE_STATE_DIR", rig.folder().join("other-state"));
    command.env("QUEUEPACE_BROKER", other_url(&rig));
    let standby = rig.start(command);
    standby.until_role("standby");

    leader.stop("TERM");

    standby.until_role("leader");
    throughout(WATCH, "no worker comes or goes", || rig.containers() == workers);
    assert_eq!(standby.pool().workers.running, 2);
}
