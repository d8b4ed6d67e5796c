//! Alerts to webhooks, and metrics for Prometheus.

use std::fs::{self, File};
use std::process::Command;
use std::sync::{Arc, Mutex};

use axum::{Json, Router, http::StatusCode, routing::post};
use itertools::Itertools;
use serde_json::Value;

use crate::support::*;

/// A webhook that refuses its first `failures` requests, and what it has taken since.
fn receiver(failures: usize) -> (String, impl Fn() -> Vec<Value>) {
    let requests = Arc::new(Mutex::new(Vec::new()));
    let seen = requests.clone();
    let take = async move |Json(body): Json<Value>| {
        let mut requests = requests.lock().unwrap();
        requests.push(body);
        if requests.len() > failures { StatusCode::OK } else { StatusCode::BAD_GATEWAY }
    };
    let address = serve(Router::new().route("/{secret}", post(take)));
    let taken = move || seen.lock().unwrap().iter().skip(failures).cloned().collect();
    (format!("http://{address}/{PASSWORD}"), taken)
}

fn changes_of(alert: &str, bodies: Vec<Value>) -> Vec<Value> {
    bodies.iter().filter(|body| body["alert"] == alert).map(|body| body["kind"].clone()).collect()
}

#[test]
fn each_alert_and_its_end_arrive_once_even_at_a_receiver_that_fails_at_first() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let ((plain, bodies), (slack, messages)) = (receiver(2), receiver(0));
    let hangs = serve(Router::new().route("/", post(std::future::pending::<()>)));
    let settings = format!(
        "{}[alerts]\nafter = '2s'\nwebhook = [{{ url = 'http://{hangs}', scaling = true }}, \
         {{ url = '{plain}' }}, {{ url = '{slack}', format = 'slack', scaling = true }}]",
        rig.pool(&queue, "sla = 'p50 < 3s'\nmax = 1", "env = { REPORT = '1' }"),
    );
    let queuepace = rig.run_file(&settings);
    queuepace.until_idle();

    queue.send(24, ms(500));
    queue.all_done();
    eventually("the SLA is missed", || !changes_of("sla_missed", bodies()).is_empty());
    queue.send_steadily(20.0, secs(10), ms(1));
    for alert in ["at_max", "sla_missed"] {
        eventually("it is over", || changes_of(alert, bodies()).len() >= 2);
        assert_eq!(changes_of(alert, bodies()), ["alert", "alert_over"], "{alert}");
    }

    assert!(bodies().iter().all(|body| body["pool"] == "orders" && body["kind"] != "scale"));
    let texts = messages().iter().map(|message| message["text"].to_string()).join("\n");
    assert!(texts.contains("0 → 1 workers") && texts.contains("p50 &lt; 3s"), "{texts}");
    assert!(queuepace.log().contains("webhook 2, which answers 502"));
    for file in fs::read_dir(rig.history_file().parent().unwrap()).unwrap() {
        let bytes = fs::read(file.unwrap().path()).unwrap_or_default();
        assert!(!String::from_utf8_lossy(&bytes).contains(PASSWORD));
    }
}

#[test]
fn failing_workers_and_lost_metrics_raise_alerts_that_a_restart_does_not_repeat() {
    let rig = Rig::new();
    let (url, bodies) = receiver(0);
    let alerts = format!("[alerts]\nafter = '1s'\nwebhook = [{{ url = '{url}' }}]");
    let crashing =
        rig.pool(&rig.queue("crash"), "sla = '5s'\nmin = 1", "command = 'sh -c \"exit 3\"'");
    let missing = rig.pool(&rig.undeclared_queue("late"), "sla = '5s'", "command = 'sleep 600'");
    let mut queuepace = rig.run_file(&format!("{crashing}{missing}{alerts}"));
    for alert in ["workers_failing", "metrics_lost"] {
        eventually(alert, || changes_of(alert, bodies()) == ["alert"]);
    }

    queuepace.stop("TERM");
    let _queuepace = rig.run_file(&format!("{missing}{alerts}"));
    eventually("the removed pool's alert ends", || {
        changes_of("workers_failing", bodies()).len() == 2
    });
    rig.queue("late");
    eventually("metrics are back", || changes_of("metrics_lost", bodies()).len() >= 2);
    assert_eq!(changes_of("metrics_lost", bodies()), ["alert", "alert_over"]);
}

#[test]
fn promtool_accepts_the_metrics_and_the_examples_use_only_those() {
    let rig = Rig::new();
    let queuepace = rig.run(&rig.queue("a\"b\\c} 1"), "--sla 5s");
    queuepace.until_idle();
    let metrics = queuepace.get("/metrics").unwrap();
    assert!(metrics.contains(r#"pool="a\"b\\c} 1"} 0"#), "{metrics}");

    let promtool = || Command::new(tool("promtool"));
    let file = File::open(rig.write("metrics", &metrics)).unwrap();
    output(promtool().args(["check", "metrics"]).stdin(file));
    let example = |name| format!("{ROOT}/examples/monitoring/{name}");
    output(promtool().args(["check", "rules", &example("alerts.yml")]));
    let [rules, grafana] =
        ["alerts.yml", "grafana.json"].map(|name| fs::read_to_string(example(name)).unwrap());
    serde_json::from_str::<Value>(&grafana).unwrap();
    let words = [&rules, &grafana]
        .into_iter()
        .flat_map(|text| text.split(|c: char| c != '_' && !c.is_alphanumeric()));
    for name in words.filter(|word| word.starts_with("queuepace_")) {
        assert!(metrics.contains(&format!("# TYPE {name} ")), "there is no metric {name}");
    }
}
