//! What `watch` and `check` show before anything is scaled.

use lapin::options::QueueDeclareOptions;
use serde_json::{Value, json};

use crate::support::*;

fn watch(rig: &Rig, arguments: &[&str]) -> Outcome {
    let mut command = rig.command("watch");
    Outcome::of(command.args(arguments).env("DOCKER_HOST", "unix:///nonexistent"))
}

/// Waits until the queue's row in `watch --json` meets `condition`.
#[track_caller]
fn until_row(rig: &Rig, name: &str, condition: impl Fn(&Value) -> bool) {
    eventually(&format!("watch shows {name} so"), || {
        let outcome = watch(rig, &["--json", "--sla", "p99 < 1s"]);
        let sight: Value = serde_json::from_str(&outcome.stdout).expect(&outcome.stderr);
        sight["queues"].as_array().unwrap().iter().any(|row| row["name"] == name && condition(row))
    });
}

#[test]
fn watch_shows_every_queue_with_its_rates_and_troubles_and_needs_no_docker() {
    let rig = Rig::new();
    let (busy, private) = (rig.queue("busy"), rig.undeclared_queue("private"));
    let exclusive = QueueDeclareOptions { exclusive: true, ..Default::default() };
    block_on(private.channel().queue_declare("private".into(), exclusive, <_>::default())).unwrap();
    private.send(4, ms(1));
    let single = json!({ "durable": true, "arguments": { "x-single-active-consumer": true } });
    rig.broker.put(&format!("queues/{}/single", rig.vhost), single);
    rig.undeclared_queue("single").send(2, ms(1));
    busy.send(2000, ms(100));
    rig.start_worker(&busy, &[]);

    until_row(&rig, "busy", |row| {
        let rate = row["completion_rate"].as_f64().unwrap_or(0.0);
        let missed = row["warnings"].to_string().contains("is missed");
        row["consumers"] == 1 && (5.0..12.0).contains(&rate) && missed
    });
    until_row(&rig, "private", |row| row["backlog"] == 4 && row["consumers"] == 0);
    until_row(&rig, "single", |row| row["warnings"].to_string().contains("single active"));

    let table = watch(&rig, &[]).stdout;
    println!("{table}");
    assert!(table.contains("\nprivate ") && !table.contains("queuepace."), "{table}");
    assert!(!rig.broker.container.logs().contains(&format!("'private' in vhost '{}'", rig.vhost)));
    let blind = watch(&rig, &["--management-url=off"]);
    assert!(blind.code == Some(1) && blind.stderr.contains("--queue"), "{blind:?}");
    assert!(watch(&rig, &["--management-url=off", "--queue=busy"]).stdout.contains("busy "));
}

#[test]
fn check_names_the_permission_the_tag_or_the_plugin_that_is_missing() {
    let rig = Rig::new();
    let (queue, user) = (rig.queue("orders"), &rig.project);
    let check = |tags: &str, [configure, write, read]: [&str; 3], flags: &str| {
        rig.broker.put(&format!("users/{user}"), json!({ "password": PASSWORD, "tags": tags }));
        let permissions = json!({ "configure": configure, "write": write, "read": read });
        rig.broker.put(&format!("permissions/{}/{user}", rig.vhost), permissions);
        let url = rig.url().replacen(USER, user, 1);
        rig.queuepace("check", &rig.flags(&queue, &format!("--sla 5s --broker {url} {flags}")))
    };
    let (all, ours, closed) = (".*", "^(orders|queuepace\\..*)$", "--prometheus-url");
    let no_plugin = format!("{closed} http://{}:1", rig.broker.address);
    for (tags, permissions, flags, code, advice) in [
        ("", [all; 3], "", 0, "give the user the `monitoring` tag"),
        ("management", [all; 3], "", 0, "lacks the `monitoring` tag"),
        ("monitoring", [all; 3], &no_plugin, 0, "enable the rabbitmq_prometheus plugin"),
        ("monitoring", ["orders", all, all], "", 0, "lacks `configure` permission on queues"),
        ("monitoring", [all, "orders", all], "", 0, "lacks `write` permission on queues"),
        ("monitoring", [all, all, ours], "", 0, "`read` permission on the exchange `amq.topic`"),
        ("monitoring", [ours, all, all], "--celery-events", 1, "`configure` permission on the ex"),
        ("monitoring", [all; 3], "--audit-exchange audti", 1, "no exchange `audti`"),
        ("monitoring", [all; 3], "-- celery -A shop worker -B", 0, "run `celery beat` as a serv"),
    ] {
        let outcome = check(tags, permissions, flags);
        assert!(outcome.code == Some(code) && outcome.text().contains(advice), "{outcome:?}");
    }
    let outcome = check("monitoring", [all; 3], "--celery-events");
    assert!(outcome.code == Some(0) && !outcome.text().contains("warning"), "{outcome:?}");
}

#[test]
fn check_warns_of_a_grace_period_that_is_shorter_than_a_job_may_take() {
    let rig = Rig::new();
    let project = format!("--label=com.docker.compose.project={}", rig.project);
    let marks = ["service=worker", "oneoff=False", "container-number=1", "config-hash=1"]
        .map(|label| format!("--label=com.docker.compose.{label}"));
    let options = [&project, "--stop-timeout=30"].into_iter().chain(marks.iter().map(|it| &**it));
    rig.start_worker(&rig.queue("orders"), &Vec::from_iter(options));
    for (sla, warns) in [("--sla=5m", true), ("--sla=5s", false)] {
        let outcome = rig.queuepace("check", &["--queue=orders", "--service=worker", sla]);
        assert_eq!(outcome.code, Some(0), "{outcome:?}");
        assert_eq!(outcome.stdout.contains("raise stop_grace_period"), warns, "{outcome:?}");
    }
}

#[test]
fn a_memory_alarm_is_named_while_it_lasts_and_the_backlog_is_still_seen() {
    let rig = Rig::on(Broker::start());
    let queue = rig.queue("orders");
    queue.send(3, ms(1));
    let limit = |share| {
        docker(&[
            "exec",
            &rig.broker.container.0,
            "rabbitmqctl",
            "set_vm_memory_high_watermark",
            share,
        ])
    };
    limit("0.000001");

    let queuepace = rig.run(&queue, "--sla 1h --max 0");

    queuepace.until("it is named", |pool| pool.warns("alarm (memory") && pool.ready == Some(3.0));
    limit("0.6");
    queuepace.until("it is over", |pool| !pool.warns("alarm") && pool.ready == Some(3.0));
    assert!(!queuepace.log().contains("lost the broker"));
}
