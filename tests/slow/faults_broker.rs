//! The broker, its queue and its HTTP APIs fail while a pool is at work.

use std::thread::sleep;

use reqwest::Method;
use serde_json::{Value, json};

use crate::support::*;

const MAX: usize = 4;

/// Checks that the outage is shown and that no worker is stopped in it.
fn holds_its_workers(queuepace: &Daemon, checker: &Checker) {
    queuepace.until("it warns", |pool| pool.backlog.is_none() && pool.warns("broker"));
    // A stop that was decided just before may still be under way.
    sleep(secs(2));
    let workers = checker.unsignalled();
    assert!(!workers.is_empty());
    throughout(secs(8), "no worker is stopped", || checker.unsignalled().starts_with(&workers));
}

fn sees_again(queuepace: &Daemon) {
    queuepace.until("it sees again", |pool| pool.backlog.is_some() && !pool.warns("cannot"));
}

#[test]
fn the_broker_is_restarted_and_then_frozen() {
    let rig = Rig::on(Broker::start());
    let queue = rig.queue("orders");
    let checker = Checker::start(&rig, &queue, MAX);
    let queuepace = rig.run_file(&rig.pool(&queue, &format!("sla = '5s'\nmax = {MAX}"), ""));
    checker.allow_redeliveries();

    checker.under_load(|| {
        rig.broker.stop();
        holds_its_workers(&queuepace, &checker);
        rig.broker.start_again();
        sees_again(&queuepace);
    });
    checker.under_load(|| {
        docker(&["pause", &rig.broker.container.0]);
        holds_its_workers(&queuepace, &checker);
        docker(&["unpause", &rig.broker.container.0]);
        sees_again(&queuepace);
    });

    checker.finish();
}

/// A queuepace that reaches AMQP, the management API and the Prometheus plugin through proxies.
fn run_behind_proxies(rig: &Rig, queue: &Queue, keys: &str) -> (Daemon, [Proxy; 3]) {
    let proxies = [5672, 15672, 15692].map(|port| Proxy::of((rig.broker.address, port)));
    let [amqp, management, prometheus] = proxies.each_ref().map(|proxy| &proxy.address);
    rig.write_settings(&rig.pool(queue, keys, ""));
    let mut command = rig.command("run");
    command.env("QUEUEPACE_BROKER", rig.url().replace(&rig.broker.address.to_string(), amqp));
    command.arg(format!("--management-url=http://{management}"));
    command.arg(format!("--prometheus-url=http://{prometheus}"));
    (rig.start(command), proxies)
}

#[test]
fn the_broker_is_cut_off_without_a_reset() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let checker = Checker::start(&rig, &queue, MAX);
    let (queuepace, proxies) = run_behind_proxies(&rig, &queue, &Checker::keys(MAX));

    checker.under_load(|| {
        proxies.iter().for_each(|proxy| proxy.fail(Fault::Silence));
        holds_its_workers(&queuepace, &checker);
        proxies.iter().for_each(Proxy::clear_fault);
        sees_again(&queuepace);
    });

    checker.finish();
}

#[test]
fn the_queue_is_purged_and_then_deleted_and_declared_again() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let checker = Checker::start(&rig, &queue, MAX);
    let queuepace = rig.run_file(&rig.pool(&queue, &format!("sla = '5s'\nmax = {MAX}"), ""));
    let with_a_backlog = |lose: &dyn Fn()| {
        checker.send(200, secs(1));
        queuepace
            .until("the backlog is seen", |pool| pool.backlog.is_some_and(|value| value > 100.0));
        lose();
        checker.forget_sent_jobs();
        queuepace.until("the backlog is gone", |pool| pool.backlog.is_some_and(|it| it < 20.0));
    };

    checker.under_load(|| {
        let (channel, name) = (queue.channel(), || queue.name.as_str().into());
        with_a_backlog(&|| _ = block_on(channel.queue_purge(name(), <_>::default())).unwrap());
        with_a_backlog(&|| {
            block_on(channel.queue_delete(name(), <_>::default())).unwrap();
            queue.declare(&queue.name, "classic");
        });
        sleep(secs(5));
    });

    checker.finish();
    assert!(queuepace.pool().oldest_age.is_some_and(|age| age < 5.0), "a lost job still waits");
}

/// Has the APIs at these places among the proxies fail in every way, one way after the other.
fn each_way(apis: &[usize]) {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let checker = Checker::start(&rig, &queue, MAX);
    let (queuepace, proxies) = run_behind_proxies(&rig, &queue, &Checker::keys(MAX));
    let absurd = format!(
        r#"{{"name":"orders","vhost":{:?},"messages_unacknowledged":-1,"consumers":1e99}}"#,
        rig.vhost
    );
    let nonsense = ["<html>Sign in</html>", "{}", "[]", &absurd].map(|it| Fault::Answer(it.into()));

    checker.under_load(|| {
        for fault in [Fault::Gone, Fault::Slow(secs(20))].into_iter().chain(nonsense) {
            apis.iter().for_each(|&api| proxies[api].fail(fault.clone()));
            throughout(secs(6), &format!("depth is still read, with {fault:?}"), || {
                queuepace.pool().ready.is_some_and(|ready| ready < 100.0)
            });
            checker.send(3 * MAX as u64, ms(900));
            eventually("it scales out meanwhile", || checker.running().len() == MAX);
        }
        proxies.iter().for_each(Proxy::clear_fault);
    });

    checker.finish();
    queuepace.until("no warning is left", |pool| pool.warnings.is_empty());
}

#[test]
fn the_management_api_is_down_slow_and_talks_nonsense() {
    each_way(&[1]);
}

#[test]
fn the_prometheus_plugin_is_down_slow_and_talks_nonsense() {
    each_way(&[2]);
}

#[test]
fn both_apis_are_down_slow_and_talk_nonsense() {
    each_way(&[1, 2]);
}

#[test]
fn reports_are_picked_up_once_their_permission_is_granted() {
    let rig = Rig::new();
    let (queue, user) = (rig.queue("orders"), &rig.project);
    rig.broker.put(&format!("users/{user}"), json!({ "password": PASSWORD, "tags": "monitoring" }));
    let grant_read = |pattern: &str| {
        let permissions = json!({ "configure": ".*", "write": ".*", "read": pattern });
        rig.broker.put(&format!("permissions/{}/{user}", rig.escaped_vhost()), permissions);
    };
    grant_read("^orders$");
    let url = rig.url().replacen(USER, user, 1);
    let queuepace = rig.run(&queue, &format!("--sla 5s --broker {url}"));
    eventually("the log says why", || queuepace.log().contains("cannot be received"));
    sleep(secs(7));

    grant_read(".*");

    eventually("reports are taken in", || {
        let now = chrono::Utc::now().timestamp_millis();
        let report = json!({ "sent": now - 2000, "finished": now }).to_string();
        queue.publish("amq.topic", "queuepace.report.orders", report.as_bytes(), <_>::default());
        queuepace.pool().critical_time.unwrap().source.as_deref() == Some("reported")
    });
    let path = format!("queues/{}", rig.escaped_vhost());
    let queues = rig.broker.api(Method::GET, &path, Value::Null).unwrap();
    let names = queues.as_array().unwrap().iter().map(|queue| queue["name"].as_str().unwrap());
    assert_eq!(names.filter(|name| name.starts_with("queuepace.tap.")).count(), 1, "{queues}");
}

#[test]
fn a_queue_whose_name_leaves_no_room_for_a_delay_queue_is_scaled() {
    let rig = Rig::new();
    let (queue, long_name) = (rig.queue("orders"), "q".repeat(253));
    queue.declare(&long_name, "classic");
    let pool = rig.pool(&queue, &format!("queue = ['orders', '{long_name}']\nsla = '5s'"), "");
    let queuepace = rig.run_file(&format!("management_url = 'off'\n{pool}"));
    queuepace.until_idle();

    throughout(secs(5), "the queues are read", || queuepace.pool().backlog == Some(0.0));
    queue.send(1, ms(10));

    queue.all_done_once();
    assert!(!queuepace.log().contains("panicked"));
}
