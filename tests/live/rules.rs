//! Rules get their metrics from Docker, the broker, Prometheus and the API, and move real containers.

use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use itertools::Itertools;
use serde_json::json;

use crate::support::*;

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
fn usage_is_in_percent_of_the_limits_and_in_bytes_a_second() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    // A rule asks for two workers while its metric is in the range, and for three above it.
    let in_range = |metric: &str, low: &str, high: &str| {
        format!(
            "{{ metric = '{metric}', grain = '4s', steps = [{{ when = '>= {low}', change = '=2' }}, \
             {{ when = '>= {high}', change = '=3' }}] }}"
        )
    };
    let rules = [
        in_range("cpu", "50%", "130%"),
        in_range("memory", "0.5%", "90%"),
        in_range("network_in", "200B/s", "100kB/s"),
        in_range("network_out", "200B/s", "100kB/s"),
    ];
    let keys = format!("min = 1\nmax = 1\nwarmup = '1s'\nstep = [{}]", rules.join(", "));
    let busy_loop =
        "cpus = 0.1\nmemory = '64m'\ncommand = ['sh', '-c', 'worker & while :; do :; done']";
    let queuepace = rig.run_file(&rig.pool(&queue, &keys, busy_loop));

    queuepace.until("every metric is in its range", |pool| {
        queue.send(1, ms(1));
        let in_range = pool.reasons.iter().filter(|reason| reason.ends_with("=2 makes 2 workers"));
        in_range.count() == rules.len()
    });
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
fn rules_follow_another_queue_and_another_pool() {
    let rig = Rig::new();
    let (inbox, first, second) = (rig.queue("in.box"), rig.queue("first"), rig.queue("second"));
    let follow =
        |metric| format!("track = [{{ metric = '{metric}', per_worker = true, target = 2 }}]");
    let _queuepace = rig.run_file(
        &(rig.pool(&first, &follow("queues.in.box.ready"), "")
            + &rig.pool(&second, &follow("pools.first.workers"), "")),
    );

    inbox.send(5, ms(1));

    eventually("three and two consume", || (first.consumers(), second.consumers()) == (3, 2));
    assert_eq!((rig.workers().len(), inbox.ready()), (5, 5));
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
        format!(
            "{{ metric = '{name}', per_worker = true, target = 10, window = '1s', scale_in_after = '2s' }}"
        )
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
    throughout(secs(5), "both workers stay", || queue.consumers() == 2);
}
