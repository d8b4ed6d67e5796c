//! Tracking, step rules, schedules and the shared limit move real containers.

use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use chrono::{SubsecRound, Utc};
use itertools::Itertools;
use serde_json::json;

use crate::support::scenarios::count_workers_during;
use crate::support::*;

/// Waits for this many containers, and checks that they stay.
#[track_caller]
fn settles_at(rig: &Rig, count: usize) {
    eventually(&format!("{count} workers run"), || rig.workers().len() == count);
    throughout(secs(15), &format!("{count} workers stay"), || rig.workers().len() == count);
}

/// Pushes a metric with the token of the state folder, or with none, and returns the status code.
fn push(queuepace: &Daemon, rig: Option<&Rig>, name: &str, body: &str) -> u16 {
    let token = rig.map(|rig| std::fs::read_to_string(rig.folder().join("state/token")).unwrap());
    block_on(async {
        let request = http().put(format!("{}/api/v1/metrics/{name}", queuepace.url));
        let request = request.bearer_auth(token.unwrap_or_default()).body(body.to_owned());
        request.send().await.unwrap().status().as_u16()
    })
}

#[test]
fn tracking_backlog_per_worker_goes_from_zero_to_the_quotient_and_back() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let rule = "track = [{ metric = 'backlog_per_worker', target = 10, scale_in_after = '5s' }]";
    let queuepace = rig.run_file(&rig.pool(&queue, rule, ""));
    queuepace.until_idle();

    // The first jobs hold their workers, so that the backlog stands still.
    queue.send(5, secs(50));
    queue.send(40, ms(10));

    settles_at(&rig, 5);
    let reason = "backlog per worker is 9: 5 workers for a target of 10";
    assert_eq!(queuepace.pool().reasons, [reason]);
    queue.all_done_once();
    eventually("the pool is back at zero", || rig.workers().is_empty());
}

#[test]
fn a_step_rule_on_critical_time_adds_workers_until_it_recovers() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let rules = "min = 1\nmax = 30\nstep = [
        { metric = 'critical_time_p95', grain = '5s', steps = [{ when = '>= 4s', change = '+3' }] },
        { metric = 'utilization', grain = '5s', steps = [{ when = '< 5%', change = '-50%' }] }]";
    let queuepace = rig.run_file(&rig.pool(&queue, rules, ""));
    eventually("one worker consumes", || queue.consumers() == 1);

    let counts = count_workers_during(&rig, || queue.send_steadily(2.5, secs(90), secs(1)));

    let settled = counts[counts.len() - 15..].iter().all_equal_value();
    assert!(settled.is_ok_and(|count| (4..=16).contains(count)), "{counts:?}");
    let late = queue.all_done_once().into_iter().filter(|record| record.id >= 185).collect_vec();
    assert!(percentile(&late, 95) < 4.0, "{late:?}");
    assert!(queuepace.log().contains("(>= 4 s): +3 makes 4 workers"));
    eventually("the pool is back at its minimum", || rig.workers().len() == 1);
}

#[test]
fn tracking_cpu_spreads_a_fixed_load_and_gives_the_workers_back() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let load = rig.write("load", "");
    // The first two workers each use all the CPU that they may, for as long as `load` is there.
    let burn = "set -C; for n in 1 2; do true >/shared/$n || continue; \
                while [ -e /shared/load ]; do :; done; break; done & exec worker";
    let docker = format!("cpus = 0.1\nmounts = './:/shared'\ncommand = ['sh', '-c', '{burn}']");
    let rule = "min = 1\ntrack = [{ metric = 'cpu', target = '58%', scale_in_after = '20s' }]";
    let _queuepace = rig.run_file(&rig.pool(&queue, rule, &docker));

    settles_at(&rig, 4);
    std::fs::remove_file(load).unwrap();
    eventually("the pool is back at its minimum", || rig.workers().len() == 1);
}

#[test]
fn the_cpu_that_workers_burn_as_they_start_calls_for_no_more_of_them() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let start = "while :; do :; done & sleep 8; kill $!; exec worker";
    let docker_keys = format!("cpus = 0.1\ncommand = ['sh', '-c', '{start}']");
    let rule = "min = 2\ntrack = [{ metric = 'cpu', target = '15%', window = '2s' }]";
    let queuepace = rig.run_file(&rig.pool(&queue, rule, &docker_keys));
    queuepace.until("the CPU is measured", |pool| pool.reasons.concat().contains("for a target"));

    docker(&["rm", "--force", &rig.workers()[0].0]);

    throughout(secs(20), "two are wanted", || queuepace.pool().desired == Some(2));
}

#[test]
fn rules_see_as_much_of_memory_network_and_disk_as_docker_stats_does() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    // Direct I/O, as neither version of cgroups charges the page cache's work to it at once.
    let churn = "while :; do dd if=/dev/zero of=/tmp/f bs=256k count=1 oflag=direct; \
                 dd if=/tmp/f of=/dev/null bs=256k iflag=direct; sleep 0.5; done & exec worker";
    let docker_keys = format!("memory = '64m'\ncommand = ['sh', '-c', '{churn}']");
    let thresholds = [
        ("memory", "0.5%"),
        ("network_in", "100B/s"),
        ("network_out", "100B/s"),
        ("disk_read", "50kB/s"),
        ("disk_write", "50kB/s"),
    ];
    let rules = thresholds.map(|(metric, least)| {
        format!("{{ metric = '{metric}', steps = [{{ when = '> {least}', change = '=2' }}] }}")
    });
    let keys = format!("min = 1\nstep = [{}]", rules.join(", "));
    let queuepace = rig.run_file(&rig.pool(&queue, &keys, &docker_keys));
    eventually("it works", || queue.consumers() > 0);
    let io = docker(&["stats", "--no-stream", "--format", "{{.BlockIO}}", &rig.workers()[0].0]);
    let (words, count) = match io.as_str() {
        "0B / 0B" => ("has no data, so nothing is stopped", 2),
        _ => ("=2 makes 2 workers", 5),
    };

    queuepace.until("the disk rules ask for two, or lack their data", |pool| {
        queue.send(1, ms(1));
        let said = pool.reasons.iter().filter(|reason| reason.ends_with(words));
        pool.desired == Some(2) && said.count() == count
    });
    let log = queuepace.log();
    let rise = log.lines().find(|line| line.ends_with("from=1 to=2")).unwrap();
    assert!(rise.matches("=2 makes 2 workers").count() >= 3, "{rise}");
    eventually("two work", || queue.consumers() == 2);
}

#[test]
fn a_scheduled_minimum_is_at_work_when_it_begins_and_goes_when_it_ends() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    images::worker();
    let start = Utc::now().trunc_subsecs(0) + secs(80);
    let local =
        |time: chrono::DateTime<Utc>| time.with_timezone(&chrono_tz::Asia::Kathmandu).time();
    let (from, to) = (local(start), local(start + secs(25)));
    let keys = format!(
        "sla = '60s'\nprofile = [{{ name = 'rush', from = {from}, to = {to}, \
         timezone = 'Asia/Kathmandu', min = 3, sla = '9s' }}]"
    );
    let queuepace = rig.run_file(&rig.pool(&queue, &keys, ""));
    let before = queuepace.until("it has decided", |pool| pool.desired.is_some());
    assert_eq!((before.desired, &*before.profile), (Some(0), "default"));

    eventually("three workers consume", || queue.consumers() == 3);
    assert!(Utc::now() < start);
    let workers = rig.workers();
    let during = queuepace.until("the profile begins", |pool| pool.profile == "rush");
    assert!(Utc::now() >= start);
    assert_eq!(during.sla.unwrap(), "p95 < 9s");
    throughout(secs(15), "the same three stay", || rig.workers() == workers);
    eventually("the pool is back at zero", || rig.workers().is_empty());
}

#[test]
fn a_premium_pool_takes_workers_from_a_basic_one_only_as_they_exit() {
    let rig = Rig::new();
    let (basic, premium) = (rig.queue("basic"), rig.queue("premium"));
    let rule = "track = [{ metric = 'backlog_per_worker', target = 1, window = '1s' }]";
    let queuepace = rig.run_file(&format!(
        "[limits]\nmax_workers = 4\n{}{}",
        rig.pool(&basic, &format!("min = 1\n{rule}"), ""),
        rig.pool(&premium, &format!("priority = 1\n{rule}"), ""),
    ));
    basic.send(20, secs(30));
    eventually("the basic pool has all four", || basic.consumers() == 4);

    premium.send(20, secs(30));
    queuepace.until_pool("premium", "it waits for room", |pool| {
        pool.reasons.iter().any(|reason| reason.starts_with("3 once draining workers"))
    });
    eventually("the premium pool has three", || {
        assert!(rig.workers().len() <= 4);
        premium.consumers() == 3
    });

    assert_eq!(basic.consumers(), 1);
    assert!(basic.records().iter().all(|record| !record.redelivered));
    assert!(basic.records().len() >= 3, "the drained workers did not finish their jobs");
}

#[test]
fn rules_follow_another_queue_and_another_pool() {
    let rig = Rig::new();
    let (inbox, first, second) = (rig.queue("in.box"), rig.queue("first"), rig.queue("second"));
    let follow =
        |metric| format!("track = [{{ metric = '{metric}', per_worker = true, target = 2 }}]");
    let _queuepace = rig.run_file(
        &(rig.pool(&first, &follow("queues.in.box.ready"), "")
            + &rig.pool(&second, &follow("pools.first.workers"), "")),
    );

    inbox.send(7, ms(1));

    settles_at(&rig, 6);
    assert_eq!((first.consumers(), second.consumers(), inbox.ready()), (4, 2, 7));
}

#[test]
fn a_label_s_rule_follows_a_pushed_metric_until_it_expires() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let rules = "[metrics.orders_per_hour]\npush = {}\n\
                 [[track]]\nmetric = 'orders_per_hour'\nper_worker = true\ntarget = 100\n";
    let worker = json!({
        "image": images::worker(),
        "environment": queue.worker_env(),
        "labels": { "queuepace.queue": "orders", "queuepace.rules": rules },
    });
    let networks = json!({ "default": { "external": true, "name": rig.broker.network } });
    let file = json!({ "services": { "worker": worker }, "networks": networks });
    let compose = rig.compose("v5", &file.to_string());
    compose.run("up -d");
    let queuepace = rig.start(rig.command("run"));
    queuepace.until_idle();

    assert_eq!(push(&queuepace, None, "orders_per_hour", "900"), 401);
    assert_eq!(push(&queuepace, Some(&rig), "orders", "900"), 404);
    assert_eq!(push(&queuepace, Some(&rig), "orders_per_hour", "NaN"), 400);
    let body = r#"{"value": 250, "expires": "20s"}"#;
    assert_eq!(push(&queuepace, Some(&rig), "orders_per_hour", body), 204);

    eventually("three workers consume", || queue.consumers() == 3);
    queuepace.until("the value expires", |pool| {
        pool.warns("expired") && pool.reasons[0].contains("has no data")
    });
    assert_eq!(compose.running("worker").len(), 3);
}

/// A real Prometheus, on a loopback address of its own, that is killed when this is dropped.
struct Prometheus {
    url: String,
    process: Child,
}

impl Prometheus {
    fn scraping(rig: &Rig, target: std::net::SocketAddr) -> Self {
        let scrape = json!({ "job_name": "web", "static_configs": [{ "targets": [target] }] });
        let config = json!({ "global": { "scrape_interval": "1s" }, "scrape_configs": [scrape] });
        let host = format!("127.9.{}.1:0", rand::random::<u8>());
        let address = std::net::TcpListener::bind(host).unwrap().local_addr().unwrap();
        let process = Command::new(tool("prometheus"))
            .arg("--config.file")
            .arg(rig.write("prometheus.yml", &config.to_string()))
            .arg("--storage.tsdb.path")
            .arg(rig.folder().join("tsdb"))
            .arg(format!("--web.listen-address={address}"))
            .stderr(Stdio::null())
            .spawn();
        Self { url: format!("http://user:{PASSWORD}@{address}"), process: process.unwrap() }
    }
}

impl Drop for Prometheus {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}

#[test]
fn a_prometheus_query_scales_a_pool_and_one_with_no_single_number_is_missing_data() {
    let rig = Rig::new();
    let (queue, other) = (rig.queue("orders"), rig.queue("other"));
    let waiting = Arc::new(AtomicU32::new(15));
    let gauge = waiting.clone();
    let page = async move || {
        let each = gauge.load(SeqCst);
        format!("waiting{{host=\"a\"}} {each}\nwaiting{{host=\"b\"}} {each}\n")
    };
    let web = serve(axum::Router::new().route("/metrics", axum::routing::get(page)));
    let prometheus = Prometheus::scraping(&rig, web);
    let metric = |name: &str, query: &str| {
        let url = &prometheus.url;
        format!(
            "[metrics.{name}]\nprometheus = {{ url = '{url}', query = '{query}', interval = '1s' }}\n"
        )
    };
    let track = |name: &str| {
        format!("{{ metric = '{name}', per_worker = true, target = 10, scale_in_after = '3s' }}")
    };
    let faults = [
        ("none", "no_such_series", "returns nothing"),
        ("many", "waiting", "several series"),
        ("nan", "0/0", "returns NaN"),
        ("range", "waiting[1m]", "no single number"),
        ("typo", "sum(waiting", "parse error"),
    ];
    let broken = faults.iter().map(|(name, ..)| track(name)).join(", ");
    let queuepace = rig.run_file(&format!(
        "{}{}{}{}",
        metric("http_queue", "sum(waiting)"),
        faults.iter().map(|(name, query, _)| metric(name, query)).join(""),
        rig.pool(&queue, &format!("track = [{}]", track("http_queue")), ""),
        rig.pool(&other, &format!("default = 1\ntrack = [{broken}]"), ""),
    ));

    eventually("three and one consume", || (queue.consumers(), other.consumers()) == (3, 1));
    queuepace.until_pool("other", "each fault is named", |pool| {
        faults.iter().all(|(_, _, cause)| pool.warns(cause))
    });
    let check = rig.queuepace("check", &[""; 0]).stdout;
    assert!(check.contains("`http_queue` is 30") && check.contains("several series"), "{check}");
    waiting.store(9, SeqCst);
    eventually("two consume", || queue.consumers() == 2);

    drop(prometheus);
    queuepace.until_pool("orders", "the loss is named", |pool| pool.warns("cannot ask Prometheus"));
    throughout(secs(20), "both workers stay", || queue.consumers() == 2);
}
