//! Workers that ack early, start slowly, mishandle their stop signal or exit by themselves.

use std::thread::sleep;

use itertools::Itertools;
use serde_json::json;

use crate::support::*;

/// A pool of `test-awkward` with these arguments. Workers of another `edition` are outdated.
fn pool(rig: &Rig, queue: &Queue, keys: &str, arguments: &str, edition: u32) -> String {
    rig.pool(queue, keys, &format!("command = 'test-awkward {arguments}'\nenv.EDITION = {edition}"))
}

/// The texts of the events of this kind in the history.
fn events(rig: &Rig, queuepace: &Daemon, kind: &str) -> Vec<String> {
    let answer = rig.ask(queuepace, &format!("history --kind {kind}"));
    let events = answer["events"].as_array().unwrap();
    events.iter().map(|event| event["reasons"].to_string()).collect()
}

#[test]
fn a_worker_that_acks_early_and_ignores_its_signal_is_killed_only_after_its_last_job() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let keys = "sla = '60s'\nmax = 1\ndrain_timeout = '16s'";
    let pool = pool(&rig, &queue, keys, "--ack-early --on-signal ignore", 1);
    let queuepace = rig.run_file(&format!("[alerts]\nafter = '1s'\n{pool}"));
    queue.send(1, secs(8));
    eventually("it consumes", || queue.consumers() == 1);
    rig.ask(&queuepace, "scale orders 0 --for 30m");

    for _ in 0..5 {
        sleep(secs(10));
        queue.send(1, secs(8));
    }

    assert!(queuepace.pool().warns("is waiting for worker"), "{:?}", queuepace.pool());
    assert!(queue.all_done_once().iter().map(|record| &record.host).all_equal());
    eventually("the kill is in the history", || {
        events(&rig, &queuepace, "exit").concat().contains("was killed")
    });
    assert_eq!(rig.workers(), []);
    queuepace.until("it is an alert", |pool| pool.warns("was killed"));
    assert_eq!(queuepace.status()["pools"][0]["alerts"], json!(["workers_failing"]));
}

#[test]
fn workers_that_ack_early_and_die_on_their_signal_lose_no_second_job_to_deploys_and_restarts() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let keys = "sla = '60s'\nmin = 2\nmax = 6\ndrain_timeout = '15s'";
    let edition = |number| pool(&rig, &queue, keys, "--ack-early --on-signal die", number);
    let mut queuepace = rig.run_file(&edition(1));
    eventually("two consume", || queue.consumers() == 2);

    let mut sent = 0;
    for number in 2..=4 {
        queue.send_steadily(0.5, secs(6), secs(3));
        assert_eq!(queuepace.stop("TERM"), Some(0));
        queuepace = rig.run_file(&edition(number));
        queue.send_steadily(0.5, secs(20), secs(3));
        sent += 13;
    }

    assert!(queuepace.pool().warns("died on its stop signal"), "{:?}", queuepace.pool());
    eventually("only the last edition runs", || {
        rig.workers()
            .iter()
            .all(|worker| worker.try_inspect().is_some() && worker.has_env("EDITION=4"))
    });
    let finished = queue.records().iter().map(|record| record.id).unique().count();
    assert!(finished + 1 >= sent, "{finished} of {sent} jobs were finished");
}

#[test]
fn a_drain_that_ends_with_exit_code_143_is_clean() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let queuepace =
        rig.run_file(&pool(&rig, &queue, "sla = '60s'\nmin = 3", "--on-signal drain-like-jvm", 1));
    eventually("all consume", || queue.consumers() == 3);
    queue.send(6, secs(2));
    queue.all_done();
    queuepace.until("jobs are measured", |pool| {
        pool.service_time.is_some() && pool.backlog == Some(0.0)
    });
    queue.send(2, secs(6));

    rig.scale_to_zero(&queuepace, "orders");

    queue.all_done_once();
    throughout(secs(8), "nothing is reported", || queuepace.pool().warnings.is_empty());
    assert_eq!(events(&rig, &queuepace, "exit"), [""; 0]);
}

#[test]
fn workers_that_are_loading_show_as_starting_and_do_not_miss_their_signal() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let queuepace =
        rig.run_file(&pool(&rig, &queue, "sla = '10m'\nmin = 2\nmax = 5", "--boot-ms 10000", 1));
    eventually("two consume", || queue.consumers() == 2);
    queue.send(2, secs(20));
    rig.ask(&queuepace, "scale orders 5 --for 30m");
    eventually("five run", || rig.workers().len() == 5);
    let workers = queuepace.pool().workers;
    assert_eq!((workers.running, workers.starting), (2, 3));

    rig.ask(&queuepace, "scale orders 1 --for 30m");

    queue.all_done_once();
    sleep(secs(5));
    assert_eq!((rig.workers().len(), queuepace.pool().warnings), (1, vec![]));
}

#[test]
fn a_worker_whose_channel_is_closed_is_replaced_within_the_sla() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let queuepace =
        rig.run_file(&pool(&rig, &queue, "sla = '10s'\nmin = 1", "--disconnect-ms 13", 1));
    eventually("it consumes", || queue.consumers() == 1);
    let first = rig.workers().remove(0);
    queue.send_steadily(1.0, secs(15), ms(100));

    queue.send(1, ms(13));
    queue.send_steadily(1.0, secs(15), ms(100));

    let slowest = percentile(&queue.all_done(), 100);
    println!("the slowest message took {slowest} s");
    assert!(slowest < 10.0, "a message took {slowest} s");
    eventually("it is gone", || !rig.containers().contains(&first));
    assert_eq!(events(&rig, &queuepace, "exit"), [""; 0]);
}

#[test]
fn workers_that_take_one_message_are_not_started_for_an_empty_queue() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let queuepace = rig.run_file(&pool(&rig, &queue, "sla = '20s'", "--one-shot", 1));
    queuepace.until_idle();
    let starts_since = |since: &str| {
        let filter = format!("--filter=label=queuepace.project={}", rig.project);
        let until = chrono::Utc::now().to_rfc3339();
        docker(&["events", "--since", since, "--until", &until, &filter, "--filter=event=start"])
            .lines()
            .count()
    };

    for _ in 0..2 {
        queue.send(6, secs(1));
        let slowest = percentile(&queue.all_done_once(), 100);
        assert!(slowest < 20.0, "a message took {slowest} s");
        sleep(secs(2));
        let since = chrono::Utc::now().to_rfc3339();
        sleep(secs(25));
        assert_eq!((starts_since(&since), queuepace.pool().warnings), (0, vec![]));
    }
}

#[test]
fn workers_that_exit_after_ten_messages_keep_the_sla_under_a_restart_policy() {
    let _alone = run_alone();
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let keys = json!({ "command": "test-awkward --limit 10", "restart": "unless-stopped", "networks": ["broker"] });
    let _compose = compose_service::up(&rig, "v5", &queue, keys);
    let queuepace =
        rig.run_file("[pools.orders]\nsla = '10s'\nmax = 6\ncompose.service = 'worker'");

    queue.send_steadily(4.0, secs(60), ms(100));

    let p95 = percentile(&queue.all_done(), 95);
    println!("p95 {p95} s\n{}", queuepace.log());
    assert!(p95 < 10.0, "p95 was {p95} s");
    assert_eq!(queuepace.pool().warnings, [""; 0]);
}

#[test]
fn a_worker_behind_a_shell_and_an_init_process_drains_and_is_not_restarted() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let keys = json!({
        "command": ["sh", "-c", "worker; echo ended"],
        "init": true,
        "restart": "unless-stopped",
        "networks": ["broker"],
    });
    let compose = compose_service::up(&rig, "v5", &queue, keys);
    let queuepace = compose_service::scale(&rig, 2, 2);
    eventually("two consume", || queue.consumers() == 2);
    queue.send(2, secs(8));

    rig.ask(&queuepace, "scale orders 0 --for 30m");

    queue.all_done_once();
    eventually("both have exited", || compose.running("worker").is_empty());
    throughout(secs(5), "they stay down", || compose.running("worker").is_empty());
    assert!(queue.records().iter().all(|record| !record.redelivered));
    assert_eq!(queuepace.pool().warnings, [""; 0]);
}
