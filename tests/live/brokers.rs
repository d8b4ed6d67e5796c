//! Brokers of every kind, in good health and bad.

use std::time::Duration;

use axum::{Json, Router, http::StatusCode, http::Uri};
use itertools::Itertools;
use serde_json::{Value, json};

use crate::support::scenarios::{distant_relay, run_over_tls, run_through_relay};
use crate::support::*;

/// queuepace stops no worker in its first 10 s, so a shorter wait would prove nothing.
const LONGER_THAN_SETTLING: Duration = secs(15);
const SLA: &str = "--sla 'p95 < 10s' --max 2";

/// Sends twice what one worker does within the SLA. Returns the pool once it is drained and idle.
#[track_caller]
fn assert_scales_from_zero_and_back(rig: &Rig, queue: &Queue, queuepace: &Daemon) -> Pool {
    queuepace.until("the queue is seen", |pool| pool.ready == Some(0.0));
    queue.send(20, secs(1));
    let jobs = queue.all_done_once();
    assert!(!jobs.iter().map(|job| &job.host).all_equal(), "it did not scale out");
    rig.scale_to_zero(queuepace, &queue.name);
    queue.all_done_once();
    queuepace.until_idle()
}

#[test]
fn a_quorum_queue_scales_and_no_message_is_delivered_twice() {
    let rig = Rig::new();
    let queue = rig.queue_of_type("orders", "quorum");
    assert_scales_from_zero_and_back(&rig, &queue, &rig.run(&queue, SLA));
}

#[test]
fn a_broker_with_only_the_management_api_scales() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let queuepace = run_through_relay(&rig, &queue, SLA, &["5672:5672", "15672:15672"]);

    let pool = assert_scales_from_zero_and_back(&rig, &queue, &queuepace);

    assert!(pool.p95().is_some() && pool.in_flight == Some(0.0), "{pool:?}");
}

#[test]
fn a_broker_with_neither_api_scales_on_depth_and_says_that_it_sees_less() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let queuepace = run_through_relay(&rig, &queue, SLA, &["5672:5672"]);

    let pool = assert_scales_from_zero_and_back(&rig, &queue, &queuepace);

    assert!(pool.warns("management") && pool.in_flight.is_none(), "{pool:?}");
}

#[test]
fn a_managed_broker_far_away_with_https_on_443_scales() {
    let rig = Rig::new();
    let address = distant_relay(&rig, &["5671:5671", "443:15671"]);
    let queue = rig.queue_of_type("orders", "quorum");
    let queuepace = run_over_tls(&rig, &queue, SLA, address);

    let pool = assert_scales_from_zero_and_back(&rig, &queue, &queuepace);

    assert_eq!(pool.in_flight, Some(0.0), "the API was not used");
}

#[test]
fn with_amqps_the_api_is_found_on_15671_and_never_used_unencrypted_or_untrusted() {
    let rig = Rig::new();
    let secure = distant_relay(&rig, &["5671:5671", "15671:15671"]);
    let plain = distant_relay(&rig, &["5671:5671", "15672:15672"]);
    let queue = rig.queue("orders");

    run_over_tls(&rig, &queue, SLA, secure)
        .until("the API is used", |pool| pool.in_flight.is_some());

    let queuepace = run_over_tls(&rig, &queue, SLA, plain);
    queuepace.until("it misses the API", |pool| pool.ready.is_some() && pool.warns("management"));
    throughout(secs(10), "plain HTTP is not used", || queuepace.pool().in_flight.is_none());

    let untrusted = format!("{SLA} --broker {}", rig.url_at("amqps", secure));
    let outcome = rig.queuepace("check", &rig.flags(&queue, &untrusted));
    assert!(outcome.code == Some(1) && outcome.text().contains("certificate"), "{outcome:?}");
}

/// The flags for a management API that passes on the broker's answers without `fields`.
fn api_without(rig: &Rig, fields: &'static [&str]) -> String {
    fn strip(value: &mut Value, fields: &[&str]) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(|item| strip(item, fields)),
            Value::Object(object) => {
                object.retain(|key, _| !fields.contains(&key.as_str()));
                object.values_mut().for_each(|item| strip(item, fields));
            }
            _ => {}
        }
    }
    let broker = rig.broker.address;
    let address = serve(Router::new().fallback(move |uri: Uri| async move {
        let request = http().get(format!("http://{broker}:15672{uri}"));
        let response = request.basic_auth(USER, Some(PASSWORD)).send().await.unwrap();
        let status: StatusCode = response.status();
        let mut body: Value = response.json().await.unwrap_or_default();
        strip(&mut body, fields);
        (status, Json(body))
    }));
    format!("--management-url http://{address} --prometheus-url off")
}

#[test]
fn an_unacknowledged_count_that_the_api_leaves_out_is_unknown_and_stops_no_worker() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let api = api_without(&rig, &["messages_unacknowledged", "messages", "message_stats"]);
    queue.send(1, secs(600));
    let queuepace = rig.run(&queue, &format!("--sla 20m {api}"));

    queuepace.until("the job is taken", |pool| pool.ready == Some(0.0) && pool.workers.running > 0);

    throughout(LONGER_THAN_SETTLING, "in flight is unknown and the worker stays", || {
        let pool = queuepace.pool();
        pool.in_flight.is_none() && pool.desires_at_least(1) && pool.workers.draining == 0
    });
}

#[test]
fn counters_that_the_api_leaves_out_do_not_read_as_no_traffic() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let queuepace =
        rig.run(&queue, &format!("--sla 10s {}", api_without(&rig, &["message_stats"])));
    queuepace.until_idle();
    queue.send_steadily(2.0, secs(20), ms(100));

    // Jobs this short leave the queue empty at nearly every reading. A rate may be unknown, but
    // must not be zero.
    for _ in 0..10 {
        queue.send_steadily(2.0, secs(1), ms(100));
        let pool = queuepace.pool();
        assert!(pool.ready.is_some(), "the queue is not read: {pool:?}");
        assert!(pool.arrival_rate != Some(0.0) && pool.completion_rate != Some(0.0), "{pool:?}");
    }

    queue.all_done_once();
}

#[test]
fn workers_stay_while_the_broker_is_gone_and_scaling_resumes_when_it_is_back() {
    let rig = Rig::on(Broker::start());
    let (busy, idle) = (rig.queue("busy"), rig.queue("idle"));
    let pools = [&busy, &idle].map(|queue| rig.pool(queue, "sla = '5s'\nmax = 2", ""));
    let queuepace = rig.run_file(&pools.concat());
    busy.send(40, secs(1));
    eventually("two workers consume", || busy.consumers() == 2);
    let workers = rig.workers();

    rig.broker.stop();

    queuepace.until_pool("busy", "unknown", |pool| pool.backlog.is_none() && pool.warns("broker"));
    let lines = queuepace.log().lines().count();
    throughout(LONGER_THAN_SETTLING, "the same workers run", || rig.workers() == workers);
    assert!(queuepace.log().lines().count() - lines <= 3, "each retry is logged");

    rig.broker.start_again();

    idle.send(1, ms(10));
    idle.all_done_once();
    busy.all_done();
    queuepace.until_pool("busy", "well", |pool| pool.backlog == Some(0.0) && !pool.warns("broker"));
}

/// Waits until queuepace, given `url`, sees the backlog over AMQP and through the APIs.
#[track_caller]
fn assert_finds(rig: &Rig, queue: &Queue, url: &str) {
    let mut command = rig.command("run");
    command.args(rig.flags(queue, "--sla 20m --max 1")).env("QUEUEPACE_BROKER", url);
    let queuepace = rig.start(command);
    queuepace.until(url, |pool| (pool.ready, pool.in_flight) == (Some(2.0), Some(1.0)));
    assert!(!queuepace.log().contains("hidden"), "a part of the password is in the log");
}

fn three_long_jobs(rig: &Rig, name: &str) -> Queue {
    let queue = rig.queue(name);
    queue.send(3, secs(600));
    queue
}

#[test]
fn every_way_to_write_the_default_vhost_means_it() {
    let rig = Rig::in_vhost(Broker::shared(), "/");
    let queue = three_long_jobs(&rig, "orders");
    for ending in ["", "/", "/%2f", "/%2F", "//", ":5672/?heartbeat=20"] {
        let url = format!("amqp://{USER}:{PASSWORD}@{}{ending}", rig.broker.address);
        assert_finds(&rig, &queue, &url);
    }
}

#[test]
fn a_vhost_and_a_queue_may_have_slashes_spaces_and_hashes() {
    let rig = Rig::in_vhost(Broker::shared(), "a/b");
    let queue = three_long_jobs(&rig, "a b/c#1");
    assert_finds(&rig, &queue, &rig.url());
    assert_finds(&rig, &queue, &rig.url().replace("%2F", "/"));
}

#[test]
fn a_password_with_special_characters_works_or_the_message_says_what_to_escape() {
    let rig = Rig::new();
    let queue = three_long_jobs(&rig, "orders");
    // Named as the broker's address, so that a URL that is misread still leads nowhere else.
    let user = rig.broker.address.to_string();
    let url = |password: &str| format!("amqp://{user}:{password}@{user}/{}", rig.vhost);

    for (password, character, escaped) in [
        ("hidden@hidden", "@", "%40"),
        ("hidden/hidden", "/", "%2F"),
        ("5672/hidden", "/", "%2F"),
        ("hidden%zhidden", "%", "%25"),
        ("hidden#hidden", "#", "%23"),
    ] {
        let account = json!({ "password": password, "tags": "monitoring" });
        rig.broker.put(&format!("users/{user}"), account);
        rig.permit(&user);
        assert_finds(&rig, &queue, &url(&password.replace(character, escaped)));

        let raw = format!("--sla 5s --broker '{}'", url(password));
        let outcome = rig.queuepace("check", &rig.flags(&queue, &raw));
        let explains = outcome.code == Some(2) && outcome.text().to_uppercase().contains(escaped);
        assert!(outcome.code == Some(0) || explains, "{password}: {outcome:?}");
        assert!(!outcome.text().contains("hidden"), "{outcome:?}");
    }
}
