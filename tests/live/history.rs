//! The history of a running queuepace.

use std::fs;

use serde_json::Value;

use crate::support::*;

#[test]
fn events_arrivals_and_what_was_learned_outlast_a_restart() {
    let rig = Rig::new();
    let (queue, flags) = (rig.queue("=1+1"), "--sla 5s --max 2");
    let mut queuepace = rig.run(&queue, flags);
    queuepace.until_idle();
    queue.send(40, ms(300));
    queue.all_done_once();
    queuepace.until("the service time is known", |pool| pool.service_time.is_some());
    eventually("the arrivals can be replayed", || {
        let replay = rig.tell(&queuepace, "simulate --history 1h --sla 'p99 < 2s' --json").stdout;
        let replay: Value = serde_json::from_str(&replay).unwrap_or_default();
        // The count is an estimate.
        matches!(replay["messages"].as_u64(), Some(38..=42)) && replay["sla"] == "p99 < 2s"
    });
    queuepace.stop("TERM");

    let queuepace = rig.run(&queue, flags);
    assert!(queuepace.until_idle().service_time.is_some());
    let events = rig.ask(&queuepace, "history =1+1 --since 1h --kind scale")["events"].take();
    assert!(events[0]["from"] == 0 && events[0]["outcome"].is_string(), "{events}");
    assert!(
        events.as_array().unwrap().iter().any(|event| event["added"][0].is_string()),
        "{events}"
    );
    assert!(rig.ask(&queuepace, "history --until 1h")["events"][0].is_null());
    let csv = rig.tell(&queuepace, "history --csv").stdout;
    assert!(csv.contains(",'=1+1,scale,,0,") && !csv.contains(",=1+1"), "{csv}");

    let dry = rig.run(&queue, &format!("{flags} --dry-run"));
    dry.until_idle();
    assert!(!rig.ask(&dry, "history").to_string().contains("reached"));
}

#[test]
fn a_damaged_history_is_kept_and_stops_no_scaling() {
    let rig = Rig::new();
    let (queue, file, junk) = (rig.queue("orders"), rig.history_file(), "no database ".repeat(999));
    fs::write(&file, &junk).unwrap();
    let queuepace = rig.run(&queue, "--sla 5s");
    queue.send(1, ms(10));
    queue.all_done_once();

    assert!(rig.tell(&queuepace, "status").stdout.contains("it is damaged"));
    assert!(rig.tell(&queuepace, "history").stderr.contains("it is damaged"));
    assert_eq!(fs::read_to_string(&file).unwrap(), junk);
    fs::rename(&file, file.with_extension("damaged")).unwrap();
    eventually("a new one is begun", || queuepace.status()["warnings"][0].is_null());
}

#[test]
fn a_full_disk_stops_no_scaling_and_no_pause() {
    let rig = Rig::new();
    let (queue, [label, ..]) = (rig.queue("orders"), rig.labels());
    // The token takes the only page of this disk.
    let run = format!(
        "run --detach --label {label} --network {} --tmpfs /var/lib/queuepace:size=4k \
         --volume /var/run/docker.sock:/var/run/docker.sock {} run --project {} --broker {}",
        rig.broker.network,
        images::queuepace(),
        rig.project,
        rig.url(),
    );
    let flags = rig.flags(&queue, "--sla 5s");
    let id = docker(&Vec::from_iter(run.split(' ').chain(flags.iter().map(String::as_str))));
    queue.send(1, ms(10));
    queue.all_done_once();

    let queuepace = |command| docker(&["exec", &id, "queuepace", command]);
    eventually("it warns", || queuepace("status").contains("no history is written"));
    assert_eq!(queuepace("pause"), "orders: paused until resumed");
    eventually("it warns", || queuepace("status").contains("will not last through a restart"));
}
