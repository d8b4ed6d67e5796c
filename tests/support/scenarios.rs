//! Loads and measurements that the tests judge and the benchmarks report.

use std::net::IpAddr;
use std::thread::{scope, sleep};
use std::time::Duration;

use chrono::DateTime;
use reqwest::Method;
use serde_json::Value;

use super::{Container, Daemon, Queue, Rig, eventually, ms, percentile, secs, serve};

/// A job every two seconds, and after the first ten seconds `bursts` of `size` jobs, 30 s apart.
pub fn trickle_with_bursts(queue: &Queue, bursts: u32, size: u64, work: Duration) {
    queue.send_steadily(0.5, secs(10), work);
    for _ in 0..bursts {
        queue.send(size, work);
        queue.send_steadily(0.5, secs(30), work);
    }
}

/// Runs `load`, and returns how many workers were running at each second of it.
pub fn count_workers_during(rig: &Rig, load: impl FnOnce() + Send) -> Vec<usize> {
    scope(|scope| {
        let (load, mut counts) = (scope.spawn(load), vec![]);
        while !load.is_finished() {
            counts.push(rig.workers().len());
            sleep(secs(1));
        }
        counts
    })
}

/// Starts `queuepace run` through a relay that has only these `PORT:BROKER_PORT` open.
pub fn run_through_relay(rig: &Rig, queue: &Queue, flags: &str, ports: &[&str]) -> Daemon {
    let url = rig.url_at("amqp", rig.broker.relay(ms(0), ports));
    rig.run(queue, &format!("{flags} --broker {url}"))
}

/// A relay that is as far away as a managed broker in another region.
pub fn distant_relay(rig: &Rig, ports: &[&str]) -> IpAddr {
    rig.broker.relay(ms(80), ports)
}

/// Starts `queuepace run` with `amqps` to `address`. It trusts the shared broker's authority.
pub fn run_over_tls(rig: &Rig, queue: &Queue, flags: &str, address: IpAddr) -> Daemon {
    let mut command = rig.command("run");
    command.args(rig.flags(queue, flags)).env("QUEUEPACE_BROKER", rig.url_at("amqps", address));
    command.env("SSL_CERT_FILE", rig.write("ca.pem", rig.broker.ca_certificate.as_ref().unwrap()));
    rig.start(command)
}

/// The `docker` key for an image in a registry on loopback that has no images.
pub fn missing_image() -> String {
    format!("image = '{}/acme/no-such-image'", serve(axum::Router::new()))
}

/// Starts `queuepace run` with `pool` and four pools that cannot work, each with jobs waiting.
/// Returns when all four have a warning.
pub fn run_beside_faulty_pools(rig: &Rig, pool: &str) -> Daemon {
    let faulty = [
        (rig.queue("a-image"), missing_image()),
        (rig.queue("b-network"), "network = 'no-such-net'".into()),
        (rig.queue("c-crash"), "command = ['sh', '-c', 'exit 3']".into()),
        (rig.queue_of_type("d-stream", "stream"), String::new()),
    ];
    let mut pools = pool.to_owned();
    for (queue, docker_keys) in &faulty {
        queue.send(5, ms(10));
        pools += &rig.pool(queue, "sla = '5s'", docker_keys);
    }
    let queuepace = rig.run_file(&pools);
    for (queue, _) in &faulty {
        queuepace.until_pool(&queue.name, "it warns", |pool| !pool.warnings.is_empty());
    }
    queuepace
}

/// A pool with a pattern counts one message in each of `queues` queues, the messages of a queue
/// that appears later, and no longer those of a queue that is deleted.
pub fn assert_a_pattern_counts(rig: &Rig, queues: u32) {
    let other = rig.queue("ordersX");
    other.send(5, ms(1));
    for name in (0..queues).map(|number| format!("orders.{number}")) {
        other.declare(&name, "classic");
        other.publish("", &name, b"{}", <_>::default());
    }
    let later = rig.undeclared_queue("orders.later");
    let queuepace = rig.run_file(&rig.pool(&later, "queue = 'orders.*'\nsla = '1h'\nmax = 0", ""));
    let until_backlog =
        |what, count: u32| queuepace.until(what, |pool| pool.backlog == Some(count.into()));
    until_backlog("all queues are counted", queues);

    rig.queue("orders.later").send(3, ms(1));
    until_backlog("the new queue is counted", queues + 3);

    rig.broker.api(Method::DELETE, &format!("queues/{}/orders.0", rig.vhost), Value::Null).unwrap();
    let pool = until_backlog("the deleted queue is not counted", queues + 2);
    assert!(!pool.warns("exist"), "{pool:?}");
}

/// Seconds from a message for a pool at zero to each step of its first worker.
#[derive(Debug)]
pub struct WakeUp {
    pub created: f64,
    pub running: f64,
    pub working: f64,
}

pub fn wake_up() -> WakeUp {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let queuepace = rig.run(&queue, "--sla 5s");
    queuepace.until_idle();
    // At any point between two of queuepace's polls.
    sleep(ms(rand::random_range(2000..3000)));
    assert_eq!(rig.workers(), []);

    queue.send(1, secs(1));

    let record = queue.all_done_once().remove(0);
    let container = Container(record.host).inspect();
    let since_sent = |time: i64| (time - record.sent) as f64 / 1000.0;
    let at = |field: &str| {
        let time = container.pointer(field).and_then(|time| time.as_str()).unwrap();
        since_sent(DateTime::parse_from_rfc3339(time).unwrap().timestamp_millis())
    };
    let working = since_sent(record.started);
    WakeUp { created: at("/Created"), running: at("/State/StartedAt"), working }
}

/// The p95 of critical time in seconds, as queuepace shows it and by the workers' record.
#[derive(Debug)]
pub struct Accuracy {
    pub shown: f64,
    pub source: String,
    pub truth: f64,
}

impl Accuracy {
    pub fn error(&self) -> f64 {
        self.shown / self.truth - 1.0
    }
}

/// Four workers get three bursts of jobs of mixed length, each some eight seconds of work.
pub fn accuracy(kind: &str, flags: &str) -> Accuracy {
    let rig = Rig::new();
    let queue = rig.queue_of_type("orders", kind);
    let queuepace = rig.run(&queue, &format!("--sla 30s --min 4 --max 4 {flags}"));
    eventually("four workers consume", || queue.consumers() == 4);
    queuepace.until_idle();

    for _ in 0..3 {
        queue.send_steadily(4.0, secs(3), ms(300));
        for work in [100, 200, 250, 350, 600].repeat(20) {
            queue.send(1, ms(work));
        }
        queue.send_steadily(4.0, secs(12), ms(300));
    }
    let truth = percentile(&queue.all_done_once(), 95);

    queuepace.until_idle();
    // The management API's counters can be ten seconds old.
    sleep(secs(10));
    let shown = queuepace.pool().critical_time.expect("no critical time");
    Accuracy { shown: shown.p95.expect("no p95"), source: shown.source.unwrap(), truth }
}
