//! Brokers that are older or newer than the usual one.

use std::process::Command;

use reqwest::Method;
use serde_json::Value;

use crate::support::*;

/// Wakes a pool on each kind of queue, one by name and one by pattern, and lets them go again.
fn main_flow(rig: &Rig) {
    let queues = ["classic", "quorum"].map(|kind| rig.queue_of_type(kind, kind));
    let by_name = rig.pool(&queues[0], "sla = '20s'\nmax = 4", "env = { REPORT = '1' }");
    let by_pattern = rig.pool(&queues[1], "sla = '20s'\nmax = 4\nqueue = 'quo*'", "");
    let queuepace = rig.run_file(&(by_name + &by_pattern));
    queuepace.until_role("leader");
    let outcome = rig.queuepace("check", &["--json"]);
    assert!(outcome.code == Some(0) && !outcome.text().contains("cannot read"), "{outcome:?}");

    for queue in &queues {
        queuepace.until_pool(&queue.name, "it is idle", |pool| pool.backlog == Some(0.0));
        queue.send(30, secs(1));
    }

    for queue in &queues {
        queuepace.until_pool(&queue.name, "it grows", |pool| {
            pool.workers.running > 1 && pool.completion_rate.is_some_and(|value| value > 0.0)
        });
    }
    queues.iter().for_each(|queue| drop(queue.all_done_once()));
    let pool = queuepace.until_pool("classic", "it is done", |pool| pool.backlog == Some(0.0));
    assert_eq!(pool.critical_time.unwrap().source.as_deref(), Some("reported"));
    eventually("the pools are back at zero", || rig.workers().is_empty());
    queues.iter().for_each(|queue| drop(queue.all_done_once()));
}

#[test]
fn the_main_flow_works_on_debian_s_rabbitmq_3() {
    output(Command::new(format!("{ROOT}/scripts/stand-in-images")).arg("old-broker"));
    let rig = Rig::on(Broker::start_with(OLD_IMAGE, "", &[]));
    let overview = rig.broker.api(Method::GET, "overview", Value::Null).unwrap();
    assert!(overview["rabbitmq_version"].as_str().unwrap().starts_with("3."), "{overview}");
    main_flow(&rig);
}

/// RabbitMQ 4.3 denies the first three by default, and a later one will drop the statistics.
#[test]
fn the_main_flow_works_with_every_deprecated_feature_denied() {
    let features = [
        "transient_nonexcl_queues",
        "global_qos",
        "queue_master_locator",
        "management_metrics_collection",
    ];
    let conf = features.map(|name| format!("deprecated_features.permit.{name} = false\n")).concat();
    let rig = Rig::on(Broker::start_with(IMAGE, &conf, &[]));
    main_flow(&rig);

    let held = rig.queue("held");
    held.send(1, secs(600));
    let queuepace = rig.run(&held, "--sla 20m --prometheus-url off --project other --dry-run");
    rig.start_worker(&held, &[]);
    queuepace.until("the management API alone shows the job", |pool| pool.in_flight == Some(1.0));
}
