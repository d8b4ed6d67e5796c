//! Living with a running queuepace: restarts, status, logs and secrets.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::Value;

use crate::support::*;

#[test]
fn workers_outlive_a_stop_or_a_kill_and_are_adopted_at_the_next_start() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let flags = "--sla 5s --max 3";
    queue.send(900, secs(1));
    let mut queuepace = rig.run(&queue, flags);
    eventually("three workers consume", || queue.consumers() == 3);
    let workers = rig.workers();

    for (signal, code) in [("TERM", Some(0)), ("KILL", None)] {
        assert_eq!(queuepace.stop(signal), code);
        throughout(secs(2), "the workers go on alone", || rig.workers() == workers);
        queuepace = rig.run(&queue, flags);
        queuepace.until("they are adopted", |pool| pool.workers.running == 3);
        throughout(secs(3), "none is added or replaced", || rig.workers() == workers);
    }

    rig.scale_to_zero(&queuepace, "orders");
    let done = queue.records();
    assert!(done.iter().all(|job| !job.redelivered), "{done:?}");
    assert_eq!(done.len() + queue.ready() as usize, 900, "a job was lost or done twice");
}

#[test]
fn a_job_that_began_just_before_a_restart_keeps_its_worker() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let mut before = rig.run(&queue, "--sla 20m --min 1");
    before.until("a worker runs", |pool| pool.workers.running == 1 && pool.in_flight.is_some());
    eventually("it consumes", || queue.consumers() == 1);
    before.stop("TERM");

    // For some seconds the broker's APIs go on saying that nothing is unacknowledged.
    queue.send(1, secs(600));
    let _queuepace = rig.run(&queue, "--sla 20m --min 0");

    throughout(secs(15), "the worker is not stopped", || queue.consumers() == 1);
}

#[test]
fn status_shows_the_pool_as_a_table_and_as_json() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    queue.send(17, secs(600));
    let queuepace = rig.run(&queue, "--sla 'p95 < 5s' --max 2");
    queuepace.until("two workers have a job each", |pool| {
        pool.in_flight == Some(2.0) && pool.workers.starting == 0
    });
    let status =
        |flags: &[&str]| output(rig.command("status").args(["--url", &queuepace.url]).args(flags));

    let table = status(&[]);
    assert!(table.lines().any(|row| row.contains("orders") && row.contains("17")), "{table}");

    let json: Value = serde_json::from_str(&status(&["--json"])).unwrap();
    let pool: Pool = serde_json::from_value(json["pools"][0].clone()).unwrap();
    assert_eq!((pool.desired, pool.workers.running), (Some(2), 2), "{json}");
    assert_eq!((pool.backlog, pool.ready), (Some(17.0), Some(15.0)), "{json}");
    assert!(!pool.reasons.is_empty(), "{json}");
    assert!(queuepace.get("/healthz").is_some());

    let mut watch = rig.command("status");
    let watch = watch.args(["--watch", "--url", &queuepace.url]).stdout(Stdio::piped()).spawn();
    let mut watch = watch.unwrap();
    let lines = BufReader::new(watch.stdout.take().unwrap()).lines().map(Result::unwrap);
    let plain = lines.inspect(|line| assert!(!line.contains('\x1b'), "colour in a pipe: {line}"));
    assert_eq!(plain.filter(|line| line.starts_with("POOL")).take(2).count(), 2);
    assert!(watch.wait().unwrap().success());
}

#[test]
fn json_logs_give_each_change_with_its_pool_and_reason() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    queue.send(1, ms(10));
    let queuepace = rig.run(&queue, "--sla 5s --log-format json");
    queue.all_done_once();

    let log = queuepace.log();

    for line in log.lines() {
        assert!(serde_json::from_str::<Value>(line).is_ok_and(|line| line.is_object()), "{line}");
    }
    assert!(log.lines().any(|line| line.contains("orders") && line.contains("waiting")), "{log}");
}

#[test]
fn no_output_shows_the_password_or_a_worker_s_environment() {
    const SECRET: &str = "a-key-of-the-application";
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let flags = rig.flags(&queue, &format!("--sla 5s --env API_KEY={SECRET}"));
    let mut verbose = rig.command("run");
    verbose
        .args(&flags)
        .envs([("RUST_LOG", "trace"), ("QUEUEPACE_LOG", "trace")])
        .env("ONLY_FOR_QUEUEPACE", "1");
    let queuepace = rig.start(verbose);
    queue.send(1, secs(600));
    queuepace.until("the job is in flight", |pool| pool.in_flight == Some(1.0));

    let worker = rig.workers()[0].inspect()["Config"].take();
    let env = worker["Env"].to_string();
    assert!(env.contains(SECRET) && !env.contains("QUEUEPACE"), "{env}");
    for shown in [
        queuepace.log(),
        queuepace.get("/api/v1/pools").unwrap(),
        worker["Labels"].to_string(),
        rig.queuepace("status", &["--url", &queuepace.url]).text(),
        rig.queuepace("check", &flags).text(),
        rig.queuepace("check", &[&flags[..], &["--json".into()]].concat()).text(),
        rig.queuepace("run", &["--help"]).text(),
    ] {
        let leak = shown.lines().find(|line| line.contains(SECRET) || line.contains(PASSWORD));
        assert_eq!(leak, None);
    }
}
