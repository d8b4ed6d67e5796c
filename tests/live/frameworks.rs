//! The frameworks that people use, and their habits.

use std::fs;
use std::process::Command;

use chrono::{DateTime, FixedOffset, TimeDelta, Utc};
use itertools::Itertools;
use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable};
use reqwest::Method;
use serde_json::json;

use crate::support::*;

const CELERY: &str = "python3 -m celery --app on_celery worker";
const DRAMATIQ: &str = "python3 -m dramatiq on_dramatiq";

/// The programs of `tests/support/python`, which record their jobs in a file.
struct Python(Rig);

impl Python {
    fn run(&self, flags: &str, worker: &str) -> Daemon {
        let Self(rig) = self;
        let mut command = rig.command("run");
        command.args(shell_words::split(flags).unwrap());
        command.args(["--image", images::python(), "--network", &rig.broker.network]);
        command.args([
            format!("--mount={ROOT}/tests/support/python:/programs:ro"),
            format!("--mount={ROOT}/examples/celery:/example:ro"),
            format!("--mount={}:/data", rig.folder().display()),
            format!("--env=AMQP_URL={}", rig.url()),
        ]);
        command.args([
            "--env=PYTHONPATH=/packages:/programs:/example",
            "--env=RECORD_FILE=/data/jobs",
        ]);
        command.arg("--").args(worker.split(' '));
        rig.start(command)
    }

    /// Sends the jobs with these numbers. Each takes `seconds`, and is due in `delay` seconds.
    fn send(&self, program: &str, jobs: std::ops::Range<u32>, seconds: u32, delay: u32) {
        let mut command = Command::new(tool("python"));
        command.args(["-B", &format!("{ROOT}/tests/support/python/{program}.py")]);
        command.args([jobs.start, jobs.len() as u32, seconds, delay].map(|it| it.to_string()));
        command.env("AMQP_URL", self.0.url()).env("PYTHONPATH", format!("{ROOT}/examples/celery"));
        output(&mut command);
    }

    fn has_started(&self, job: u32) -> bool {
        self.0.folder().join(format!("jobs.started-{job}")).exists()
    }

    #[track_caller]
    fn done_once(&self, count: usize) -> Vec<Record> {
        let records = wait_for(&format!("{count} jobs are finished"), || {
            let text = fs::read_to_string(self.0.folder().join("jobs")).ok()?;
            let records = text.lines().map(|line| serde_json::from_str::<Record>(line).ok());
            records.collect::<Option<Vec<_>>>().filter(|records| records.len() >= count)
        });
        assert!(records.len() == count && records.iter().map(|record| record.id).all_unique());
        records
    }
}

fn source(pool: &Pool) -> &str {
    pool.critical_time.as_ref().and_then(|time| time.source.as_deref()).unwrap_or_default()
}

/// Returns how far the p95 that is shown is from that of the jobs' own record.
#[track_caller]
fn error_of_p95(queuepace: &Daemon, records: &[Record], expected_source: &str) -> f64 {
    assert!(records.iter().unique_by(|record| &record.host).count() > 1, "it did not scale out");
    let (pool, truth) = (queuepace.until_idle(), percentile(records, 95));
    println!("p95 shown {:?}, by the jobs {truth}\n{}", pool.p95(), queuepace.log());
    assert_eq!(source(&pool), expected_source);
    (pool.p95().unwrap() / truth - 1.0).abs()
}

#[test]
fn celery_scales_from_zero_drains_cleanly_and_its_p95_is_within_a_fiftieth() {
    let python = Python(Rig::new());
    python.0.queue("celery");
    let queuepace = python.run("--queue celery --sla 30s --max 3 --celery-events", CELERY);
    queuepace.until_idle();

    python.send("on_celery", 0..100, 1, 0);

    let records = python.done_once(100);
    assert!(error_of_p95(&queuepace, &records, "reported") <= 0.02);
    python.0.scale_to_zero(&queuepace, "celery");
    python.done_once(100);
}

#[test]
fn a_celery_task_is_no_backlog_before_its_eta_and_is_in_flight_after_its_early_ack() {
    let python = Python(Rig::new());
    python.0.queue("celery");
    let queuepace = python.run("--queue celery --sla 60s --celery-events", CELERY);
    queuepace.until_idle();

    python.send("on_celery", 0..20, 1, 3600);

    let waits = |pool: &Pool| pool.backlog == Some(0.0) && pool.desired == Some(1);
    queuepace.until("one worker holds them", |pool| waits(pool) && pool.warns("20 tasks"));
    throughout(secs(5), "they are no reason to scale out", || waits(&queuepace.pool()));

    // A worker holds only its prefetch of them, so it takes more workers to reach this one.
    python.send("on_celery", 20..21, 20, 5);
    let runs = |pool: &Pool| pool.in_flight == Some(1.0) && pool.ready == Some(0.0);
    queuepace.until("the task runs", |pool| runs(pool) && pool.warns("20 tasks"));
    throughout(secs(12), "it is in flight", || runs(&queuepace.pool()));
    python.done_once(1);
    queuepace.until("it has ended", |pool| pool.backlog == Some(0.0) && pool.warns("20 tasks"));
}

#[test]
fn celery_without_its_events_scales_out_and_loses_no_task_that_it_has_acked() {
    let python = Python(Rig::new());
    let queue = python.0.queue("celery");
    let queuepace = python.run("--queue celery --sla 20s --max 4", CELERY);
    queuepace.until_idle();

    python.send("on_celery", 0..100, 1, 0);
    let records = python.done_once(100);
    assert!(error_of_p95(&queuepace, &records, "estimate") <= 0.2);

    // The task lasts longer than the 12 s after which a worker may be taken to ignore its signal.
    python.0.ask(&queuepace, "scale celery 1 --for 1h");
    eventually("one worker consumes", || python.0.workers().len() == 1 && queue.consumers() == 1);
    python.send("on_celery", 100..101, 20, 0);
    eventually("the task is taken", || python.has_started(100));
    python.0.scale_to_zero(&queuepace, "celery");

    python.done_once(101);
    assert!(!queuepace.log().contains("ignores its stop signal"));
}

#[test]
fn dramatiq_scales_from_zero_and_back_on_the_estimate() {
    let python = Python(Rig::new());
    // Dramatiq declares its queues as it sends.
    python.send("on_dramatiq", 0..1, 0, 0);
    let queuepace = python.run("--queue default --sla 20s --max 3", DRAMATIQ);
    python.done_once(1);
    eventually("the pool is at zero", || python.0.workers().is_empty());

    python.send("on_dramatiq", 1..500, 2, 0);

    let records = python.done_once(500);
    assert!(error_of_p95(&queuepace, &records, "estimate") <= 0.2);
    python.0.scale_to_zero(&queuepace, "default");
    python.done_once(500);
}

#[test]
fn a_delayed_dramatiq_message_wakes_its_pool_with_or_without_the_apis() {
    let cases = ["", "--management-url off --prometheus-url off"].map(|apis| {
        let python = Python(Rig::new());
        python.send("on_dramatiq", 0..1, 0, 30);
        let queuepace = python.run(&format!("--queue default --sla 20s {apis}"), DRAMATIQ);
        (queuepace, python)
    });
    for (queuepace, python) in &cases {
        python.done_once(1);
        assert_eq!(queuepace.log().matches("from=0 to=1").count(), 1, "{}", queuepace.log());
    }
}

#[test]
fn a_worker_that_polls_is_at_work_though_it_is_no_consumer() {
    let python = Python(Rig::new());
    let queue = python.0.queue("orders");
    let flags = "--queue orders --sla 15s --min 1 --max 4 --start-timeout 20s";
    let queuepace = python.run(flags, "python3 -m on_pika");
    queuepace.until("it is seen at work with no message", |pool| pool.workers.running == 1);

    queue.send(60, secs(1));

    let records = python.done_once(60);
    assert!(error_of_p95(&queuepace, &records, "estimate") <= 0.2);
    assert!(!queuepace.log().contains("took no messages"));
}

#[test]
fn a_worker_that_acks_automatically_is_named_and_loses_nothing_to_scale_in() {
    let python = Python(Rig::new());
    let queue = python.0.queue("orders");
    let queuepace = python.run("--queue orders --sla 20s --max 1", "python3 -m on_pika auto-ack");
    queuepace.until_idle();

    queue.send(30, secs(1));

    queuepace.until("it warns", |pool| pool.warns("automatic acks"));
    // It drops what it has not begun when it is stopped.
    python.done_once(30);
}

/// The audit copy of a message for `queue` that ends now, after `critical_time`.
fn audit_copy(framework: &str, queue: &str, critical_time: TimeDelta) -> BasicProperties {
    let now = Utc::now();
    let times = [now - critical_time, now - TimeDelta::milliseconds(100), now];
    let (names, write): (_, fn(DateTime<Utc>) -> String) = match framework {
        "NServiceBus." => {
            (["TimeSent", "ProcessingStarted", "ProcessingEnded", "ProcessingEndpoint"], |time| {
                time.format("%Y-%m-%d %H:%M:%S:%6f Z").to_string()
            })
        }
        _ => (["senttime", "audit-handletime", "audit-copytime", "audit-handlequeue"], |time| {
            let local = time.with_timezone(&FixedOffset::east_opt(3600).unwrap());
            local.format("%Y-%m-%dT%H:%M:%S%.6f0%:z").to_string()
        }),
    };
    let mut headers = FieldTable::default();
    for (name, value) in names.into_iter().zip(times.map(write).into_iter().chain([queue.into()])) {
        headers.insert(format!("{framework}{name}").into(), AMQPValue::LongString(value.into()));
    }
    BasicProperties::default().with_headers(headers)
}

#[test]
fn audit_copies_give_the_critical_time_until_they_stop_and_the_audit_queue_keeps_them_all() {
    let rig = Rig::new();
    let [nsb, rebus, audit] = ["nsb", "rebus", "audit"].map(|name| rig.queue(name));
    let queuepace = rig.run_file(
        &(rig.pool(&nsb, "sla = '9s'\nmin = 1\nmax = 2\naudit_exchange = 'audit'", "")
            + &rig.pool(&rebus, "sla = '9s'\naudit_exchange = 'RebusDirect'", "")),
    );
    for (pool, exchange, kind) in [("nsb", "audit", "fanout"), ("rebus", "RebusDirect", "direct")] {
        let warns = |pool: &Pool| pool.warns(&format!("no exchange `{exchange}`"));
        queuepace.until_pool(pool, "the exchange is missed", warns);
        rig.broker.put(&format!("exchanges/{}/{exchange}", rig.vhost), json!({ "type": kind }));
        let binding = format!("bindings/{}/e/{exchange}/q/audit", rig.vhost);
        rig.broker.api(Method::POST, &binding, json!({ "routing_key": "audit" })).unwrap();
        queuepace.until_pool(pool, "it is found", |pool| !warns(pool));
    }

    for tenths in 1..=100 {
        let time = TimeDelta::milliseconds(tenths * 100);
        audit.publish("audit", "", b"{}", audit_copy("NServiceBus.", "nsb", time));
        audit.publish("audit", "", b"{}", audit_copy("NServiceBus.", "other", time * 9));
        audit.publish("RebusDirect", "audit", b"{}", audit_copy("rbs2-", "rebus", time * 2));
    }

    for (name, p95) in [("nsb", 9.5), ("rebus", 19.0)] {
        queuepace.until_pool(name, "the p95 is theirs", |pool| {
            source(pool) == "reported" && pool.p95().is_some_and(|it| (it / p95 - 1.0).abs() < 0.01)
        });
    }
    eventually("the audit queue has every copy", || audit.ready() == 300);

    nsb.send(30, secs(1));
    queuepace.until_pool("nsb", "the backlog counts", |pool| pool.desires_at_least(2));
    queuepace.until_pool("nsb", "the estimate takes over", |pool| source(pool) == "estimate");
}

#[test]
fn bad_reports_are_counted_and_dropped_and_good_ones_still_count() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let queuepace = rig.run(&queue, "--sla 5s");
    let report = |body: &str| {
        queue.publish("amq.topic", "queuepace.report.orders", body.as_bytes(), <_>::default());
    };
    let now = Utc::now().timestamp_millis();
    let ending_at = |at: i64| json!({ "sent": at - 2000, "finished": at }).to_string();
    eventually("reports are taken in", || {
        report(&ending_at(now));
        source(&queuepace.pool()) == "reported"
    });

    report("{");
    report(&format!("[{}]", vec![ending_at(now); 50_000].join(",")));
    report(&ending_at(now + 10 * 365 * 86_400_000));
    report(&json!({ "sent": now + 90_000, "finished": now }).to_string());

    let pool = queuepace.until("it tells", |pool| pool.warns("3 reports") && pool.warns("clock"));
    assert!((1.98..2.02).contains(&pool.p95().unwrap()), "{pool:?}");
}
