//! Workers from an image: how they are started, replaced and stopped.

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};

use serde_json::json;

use crate::support::*;

fn fixed(count: u32) -> String {
    format!("sla = '60s'\nmin = {count}\nmax = {count}")
}

/// A name for an image, which is removed with it. Make it before the rig, so that it goes after
/// the containers.
pub struct Tag(pub String);

impl Tag {
    pub fn new() -> Self {
        let tag = Self(format!("queuepace-test-edition:{:08x}", rand::random::<u32>()));
        docker(&["tag", images::worker(), &tag.0]);
        tag
    }

    /// Moves the name to a new image of the example worker, which has `EDITION=2`.
    pub fn rebuild(&self, rig: &Rig) {
        let base = docker(&["create", "--label", &rig.labels()[0], images::worker()]);
        docker(&["commit", "--change=ENV EDITION=2", &base, &self.0]);
    }
}

impl Drop for Tag {
    fn drop(&mut self) {
        Outcome::of(Command::new("docker").args(["rmi", &self.0]));
    }
}

#[test]
fn a_worker_gets_its_command_environment_networks_mounts_and_limits() {
    let rig = Rig::new();
    let queue = rig.queue("a b/č#1");
    docker(&["network", "create", "--label", &rig.labels()[0], &rig.project]);
    rig.write("worker.env", "FROM_FILE='a b'\n");
    let keys = format!(
        "command = 'worker --prefetch 2'\nenv_file = 'worker.env'\nmounts = './:/conf:ro'\n\
         network = [{:?}, {:?}]\ncpus = 0.5\nmemory = '64m'",
        rig.project, rig.broker.network,
    );
    let _queuepace = rig.run_file(&rig.pool(&queue, &fixed(1), &keys));

    eventually("it works through its second network", || queue.consumers() == 1);

    let worker = &rig.workers()[0];
    let details = worker.inspect();
    assert!(worker.has_env("FROM_FILE=a b"));
    assert_eq!(details["Config"]["Cmd"], json!(["worker", "--prefetch", "2"]));
    assert_eq!(details["Config"]["Labels"]["queuepace.pool"], "a b/č#1");
    assert_eq!(details["Config"]["StopTimeout"], 1800);
    assert_eq!(details["HostConfig"]["NanoCpus"], 500_000_000);
    assert_eq!(details["HostConfig"]["Memory"], 64 << 20);
    assert!(docker(&["exec", &worker.0, "ls", "/conf"]).contains("worker.env"));
}

#[test]
fn a_worker_that_is_killed_retires_or_is_removed_is_replaced() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let _queuepace = rig.run_file(&rig.pool(&queue, &fixed(1), ""));
    eventually("it works", || queue.consumers() == 1);

    for end in [&["kill"][..], &["kill", "--signal=TERM"], &["rm", "--force"]] {
        let worker = rig.workers().remove(0);
        docker(&[end, &[&worker.0]].concat());
        eventually("another one is all there is", || {
            let all = rig.containers();
            all.len() == 1 && all[0] != worker && queue.consumers() == 1
        });
    }
}

#[test]
fn a_crash_at_the_start_is_retried_slowly_and_the_last_container_is_kept_for_its_logs() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    queue.send(500, secs(1));
    let command = "command = ['sh', '-c', 'echo no database; exit 3']";
    let queuepace = rig.run_file(&rig.pool(&queue, "sla = '5s'", command));

    queuepace.until("it warns", |pool| pool.warns("code 3"));
    eventually("the first attempts are cleared away", || rig.containers().len() == 1);
    throughout(secs(8), "one is kept and one is tried", || rig.containers().len() <= 2);

    eventually("the warning names the container with the logs", || {
        let warnings = queuepace.pool().warnings.join(" ");
        let name = warnings.split("docker logs ").nth(1).unwrap().split('`').next().unwrap();
        Container(name.into()).logs().contains("no database")
    });
}

#[test]
fn a_worker_that_never_gets_to_work_is_replaced_and_kept_for_its_logs() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let keys = format!("{}\nstart_timeout = '3s'", fixed(2));
    let queuepace = rig.run_file(&rig.pool(&queue, &keys, "env.AMQP_URL = 'amqp://127.0.0.1:1'"));
    let first = wait_for("both run", || Some(rig.workers()).filter(|all| all.len() == 2));

    queuepace.until("it warns", |pool| pool.warns("took no messages"));

    eventually("one is kept and one is tried", || {
        let running = rig.workers();
        running.len() == 1 && !first.contains(&running[0]) && rig.containers().len() == 2
    });
}

#[test]
fn a_worker_behind_a_shell_gets_its_signal_and_finishes_its_job() {
    behind_a_shell("");
}

#[test]
fn a_worker_behind_a_shell_is_drained_without_an_address_of_its_own_too() {
    behind_a_shell("network = 'host'");
}

fn behind_a_shell(network: &str) {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let docker_keys = format!("command = ['sh', '-c', 'worker; exit']\n{network}");
    let queuepace = rig.run_file(&rig.pool(&queue, &fixed(1), &docker_keys));
    queue.send(1, secs(5));
    eventually("the job has begun", || queue.consumers() == 1 && queue.ready() == 0);

    rig.scale_to_zero(&queuepace, "orders");

    assert!(!queue.all_done_once()[0].redelivered);
    assert_eq!(queuepace.pool().warnings, [""; 0]);
}

#[test]
fn a_worker_that_dies_on_its_signal_is_named_and_busy_ones_are_then_spared() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let command = "command = ['sh', '-c', 'trap \"exit 143\" TERM; worker & wait']";
    let first = rig.run_file(&rig.pool(&queue, &fixed(3), command));
    eventually("all work", || queue.consumers() == 3);
    queue.send(2, secs(30));
    first.until("two jobs are in hand", |pool| pool.in_flight == Some(2.0));
    std::thread::sleep(secs(6));
    drop(first);

    let keys = "sla = '10m'\nmax = 2\ndrain_timeout = '35s'";
    let queuepace = rig.run_file(&rig.pool(&queue, keys, command));

    queuepace.until("it warns", |pool| pool.warns("exit code 143"));
    rig.ask(&queuepace, "scale orders 0 --for 30m");
    assert!(queue.all_done_once().iter().all(|record| !record.redelivered));
    assert_eq!(rig.workers().len(), 2, "either may have acked a job before doing it");
}

#[test]
fn a_drain_outlasts_a_restart_with_one_signal_and_ends_at_the_timeout() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let script = "trap \"echo signal; kill \\$!\" TERM; worker & while :; do sleep 0.1; done";
    let pool = |count| {
        let keys = format!("{}\ndrain_timeout = '20s'", fixed(count));
        rig.pool(&queue, &keys, &format!("command = ['sh', '-c', '{script}']"))
    };
    let first = rig.run_file(&pool(1));
    eventually("it works", || queue.consumers() == 1);
    let worker = rig.workers().remove(0);
    drop(first);
    let second = rig.run_file(&pool(0));
    eventually("it has its signal", || worker.logs().contains("signal"));
    drop(second);

    let third = rig.run_file(&pool(1));

    third.until("it is known as draining", |pool| pool.workers.draining == 1);
    throughout(secs(10), "it runs on alone", || rig.workers() == [worker.clone()]);
    assert_eq!(worker.logs().matches("signal").count(), 1);
    eventually("it is replaced", || !rig.containers().contains(&worker) && queue.consumers() == 1);
}

#[test]
fn a_new_image_and_new_settings_replace_busy_workers_one_by_one_at_max() {
    let tag = Tag::new();
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let pool =
        |mode| rig.pool(&queue, &fixed(3), &format!("image = {:?}\nenv.MODE = {mode}", tag.0));
    let all_have = |variable| {
        let workers = rig.workers();
        assert!(workers.len() <= 3 && queue.consumers() >= 2, "{workers:?}");
        workers.iter().filter(|worker| worker.has_env(variable)).count() == 3
    };
    let first = rig.run_file(&pool(1));
    eventually("all work", || queue.consumers() == 3);
    queue.send(60, secs(1));

    tag.rebuild(&rig);
    eventually("all run the new image", || all_have("EDITION=2"));
    drop(first);
    let _second = rig.run_file(&pool(2));
    eventually("all have the new settings", || all_have("MODE=2"));

    queue.all_done_once();
}

#[test]
fn sizes_make_up_the_count_each_with_its_own_settings() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let sizes = "memory = '32m'\n\
                 sizes = [{ weight = 1 }, { weight = 4, memory = '64m', env.CONCURRENCY = 4 }]";
    let queuepace = rig.run_file(&rig.pool(&queue, &fixed(5), sizes));

    queuepace.until("five units run", |pool| pool.workers.running == 5);

    let size = |worker: &Container| {
        (worker.inspect()["HostConfig"]["Memory"].as_u64(), worker.has_env("CONCURRENCY=4"))
    };
    let mut sizes: Vec<_> = rig.workers().iter().map(size).collect();
    sizes.sort();
    assert_eq!(sizes, [(Some(32 << 20), false), (Some(64 << 20), true)]);
}

#[test]
fn down_waits_for_jobs_and_removes_only_its_own_project_s_containers() {
    let (rig, other) = (Rig::new(), Rig::new());
    let (queue, other_queue) = (rig.queue("orders"), other.queue("orders"));
    let daemons =
        [rig.run(&queue, "--sla 60s --min 2"), other.run(&other_queue, "--sla 5s --min 1")];
    eventually("all work", || queue.consumers() == 2 && other_queue.consumers() == 1);
    drop(daemons);
    queue.send(1, secs(20));

    let down = rig.queuepace("down", &rig.flags(&rig.queue("renamed"), "--sla 60s"));

    assert_eq!(down.code, Some(0), "{down:?}");
    assert_eq!((queue.records().len(), rig.containers().len(), other.workers().len()), (1, 0, 1));
}

#[test]
fn down_sends_no_second_signal_and_says_beforehand_whom_it_will_kill() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let signals = rig.write("signals", "");
    let script = "trap \"cat /etc/hostname >>/shared/signals\" TERM; \
                  worker & while :; do sleep 0.1; done";
    let keys = format!("{}\ndrain_timeout = '5s'", fixed(3));
    let docker_keys = format!("mounts = './:/shared'\ncommand = ['sh', '-c', '{script}']");
    let queuepace = rig.run_file(&rig.pool(&queue, &keys, &docker_keys));
    eventually("all work", || queue.consumers() == 3);
    drop(queuepace);
    let workers = rig.workers();
    docker(&["pause", &workers[0].0]);
    docker(&["kill", "--signal=TERM", &workers[1].0]);

    let down = rig.queuepace("down", &[""; 0]);

    let signals = std::fs::read_to_string(signals).unwrap();
    assert!(workers.iter().all(|it| signals.matches(&it.0[..12]).count() == 1), "{signals}");
    let (before, _) = down.stderr.split_once("killing").unwrap();
    assert_eq!(before.matches("in 5 s (drain_timeout) it is killed").count(), 3, "{down:?}");
    assert_eq!((down.code, rig.containers().len()), (Some(0), 0), "{down:?}");
}

/// A proxy through which the engine claims that its host has only this many bytes of memory.
fn engine_with_memory(rig: &Rig, bytes: u64) -> Proxy {
    let real = format!("\"MemTotal\":{}", docker(&["info", "--format", "{{.MemTotal}}"]));
    let claimed = format!("{:<1$}", format!("\"MemTotal\":{bytes}"), real.len());
    let engine = Proxy::of_engine(rig);
    engine.fail_at("/info", Fault::Rewrite(real, claimed));
    engine
}

#[test]
fn no_worker_is_started_that_would_not_fit_in_the_host_s_memory() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    // Each holds 40 MiB, so a host of 100 MiB has room for two.
    let hold = "dd if=/dev/zero of=/dev/shm/held bs=1M count=40; exec worker";
    let keys = "min = 1\ntrack = [{ metric = 'backlog_per_worker', target = 1 }]";
    rig.write_settings(&rig.pool(&queue, keys, &format!("command = ['sh', '-c', '{hold}']")));
    let engine = engine_with_memory(&rig, 100 << 20);
    let queuepace = rig.run_through(&engine);
    eventually("one works", || queue.consumers() == 1);
    throughout(secs(3), "it is measured", || rig.workers().len() == 1);

    queue.send(8, secs(300));

    queuepace.until("it warns", |pool| pool.warns("would not fit") && pool.workers.running == 2);
    throughout(secs(8), "two are all that run", || rig.workers().len() == 2);
}

/// A registry on loopback that lets in only `puller` with `registry-password`.
struct Registry {
    address: String,
    process: Child,
}

impl Registry {
    fn start(rig: &Rig) -> Self {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        rig.write("users", "puller:$2b$04$ycFNQZI1C6R1eJo2WnJcdO2twihsQKidztDiK.9YGK.NhRaW31tUe\n");
        let settings = json!({
            "version": "0.1",
            "http": { "addr": address },
            "storage": { "filesystem": { "rootdirectory": rig.folder().join("registry") } },
            "auth": { "htpasswd": { "realm": "test", "path": rig.folder().join("users") } },
        });
        let mut command = Command::new(tool("docker-registry"));
        command.arg("serve").arg(rig.write("registry.yml", &settings.to_string()));
        let process = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        eventually("the registry listens", || std::net::TcpStream::connect(&address).is_ok());
        Self { address, process }
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}

#[test]
fn a_missing_image_is_pulled_once_the_user_has_logged_in() {
    let rig = Rig::new();
    let (queue, registry) = (rig.queue("orders"), Registry::start(&rig));
    let tag = Tag(format!("{}/acme/worker", registry.address));
    let logged_in = |folder: &str, arguments: &[&str]| {
        output(
            Command::new("docker").arg("--config").arg(rig.folder().join(folder)).args(arguments),
        )
    };
    let login = ["login", "--username=puller", "--password=registry-password", &registry.address];
    docker(&["tag", images::worker(), &tag.0]);
    logged_in("publisher", &login);
    logged_in("publisher", &["push", &tag.0]);
    docker(&["rmi", &tag.0]);
    rig.write_settings(&rig.pool(&queue, &fixed(2), &format!("image = {:?}", tag.0)));
    let command = |name| {
        let mut command = rig.command(name);
        command.env("DOCKER_CONFIG", rig.folder().join("user"));
        command
    };
    let queuepace = rig.start(command("run"));
    let pool = queuepace.until("it warns", |pool| pool.warns("docker login"));
    assert_eq!(pool.workers.starting, 0);

    logged_in("user", &login);

    let check = Outcome::of(&mut command("check"));
    assert_eq!(check.code, Some(0), "{check:?}");
    eventually("both work", || queue.consumers() == 2);
    assert!(!queuepace.log().contains("registry-password"));
}
