//! What must not be forgotten when queuepace stops, a pool is removed, or queues are many.

use std::sync::{Arc, Mutex};

use axum::{Json, Router, extract::Path, http::StatusCode, routing::post};
use serde_json::Value;

use crate::support::*;

#[test]
fn an_alert_that_was_not_taken_outlasts_a_kill_a_stop_and_a_new_address() {
    let rig = Rig::new();
    let requests = Arc::new(Mutex::new(Vec::new()));
    let seen = requests.clone();
    let take = async move |Path(path): Path<String>, Json(body): Json<Value>| {
        requests.lock().unwrap().push((path.clone(), body["id"].clone()));
        if path.starts_with("up") { StatusCode::OK } else { StatusCode::BAD_GATEWAY }
    };
    let address = serve(Router::new().route("/{path}", post(take)));
    let ids = |path: &str| {
        let seen = seen.lock().unwrap();
        Vec::from_iter(seen.iter().filter(|it| it.0 == path).map(|it| it.1.clone()))
    };
    let pool = rig.pool(&rig.undeclared_queue("late"), "sla = '5s'", "command = 'sleep 600'");
    let run = |path: &str| {
        let webhooks =
            format!("{{ url = 'http://{address}/{path}' }}, {{ url = 'http://{address}/up' }}");
        rig.run_file(&format!("{pool}[alerts]\nafter = '1s'\nwebhook = [{webhooks}]"))
    };
    let saved = || {
        let text = std::fs::read(rig.history_file().with_file_name("state.json")).ok()?;
        let state: Value = serde_json::from_slice(&text).ok()?;
        Some([state["unsent"][0][1].as_array()?.len(), state["unsent"][1][1].as_array()?.len()])
    };

    let mut queuepace = run("down");
    eventually("one webhook has taken it", || saved() == Some([1, 0]));
    queuepace.stop("KILL");
    let tried = ids("down").len();
    let mut queuepace = run("down");
    eventually("it is tried again", || ids("down").len() > tried);
    queuepace.stop("TERM");
    let _queuepace = run("up-again");

    eventually("both have taken it", || saved() == Some([0, 0]));
    assert_eq!((ids("up").len(), ids("up-again")), (1, ids("up")));
}

#[test]
fn the_workers_of_a_removed_pool_count_towards_the_shared_limit_until_they_exit() {
    let rig = Rig::new();
    let (old, new) = (rig.queue("old"), rig.queue("new"));
    let rule = "track = [{ metric = 'backlog_per_worker', target = 1, window = '1s' }]";
    let settings = |queue| format!("[limits]\nmax_workers = 3\n{}", rig.pool(queue, rule, ""));
    old.send(2, secs(600));
    new.send(9, secs(600));
    let mut queuepace = rig.run_file(&settings(&old));
    queuepace.until("both jobs have begun", |pool| pool.in_flight == Some(2.0));
    eventually("each has a worker", || old.consumers() == 2);
    let draining = rig.workers();

    rig.write_settings(&settings(&new));
    eventually("the free room is used", || new.consumers() == 1);
    throughout(secs(4), "the limit holds", || rig.workers().len() == 3);
    queuepace.stop("KILL");
    let _queuepace = rig.run_file(&settings(&new));
    throughout(secs(6), "it holds after a restart", || rig.workers().len() == 3);

    docker(&["kill", &draining[0].0]);
    eventually("the room of one that exits is used", || new.consumers() == 2);
    throughout(secs(2), "the limit still holds", || rig.workers().len() == 3);
}

#[test]
fn the_prefetch_is_known_where_queues_are_taken_from_the_list() {
    let rig = Rig::new();
    let queue = rig.queue("orders.eu");
    let keys = "queue = 'orders.*'\nsla = '20s'\nmin = 1";
    let queuepace = rig.run_file(&rig.pool(&queue, keys, "env = { PREFETCH = '250' }"));
    eventually("the worker consumes", || queue.consumers() == 1);
    queuepace.until_idle();

    queue.send(200, secs(2));

    queuepace.until("the prefetch is named", |pool| pool.warns("a prefetch of 250"));
}
