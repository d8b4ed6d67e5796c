//! The history's file: its format, and how it thins with age.

use std::{fs, ops::Range, path::PathBuf, time::Duration};

use chrono::{DateTime, Utc};
use queuepace::{Arrivals, EventFilter, HistoryReader, HistoryRecord, SeriesPoint, Store};
use serde_json::{Value, json};
use tempfile::TempDir;

const START: i64 = 1_800_000_000;
const DAY: i64 = 86_400;
const RETENTION: Duration = Duration::from_hours(30 * 24);

fn file_of(statements: &str) -> (TempDir, PathBuf) {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("history.db");
    rusqlite::Connection::open(&path).unwrap().execute_batch(statements).unwrap();
    (folder, path)
}

#[test]
fn a_file_of_format_1_opens_whole() {
    let (_folder, path) = file_of(include_str!("fixtures/history-1.sql"));
    let _store = Store::open(&path).unwrap();
    let reader = HistoryReader::open(&path).unwrap();

    let time = DateTime::UNIX_EPOCH..DateTime::<Utc>::MAX_UTC;
    let events =
        reader.events(&EventFilter { pool: Some("orders".into()), kind: None, time, limit: 9 });
    assert_eq!(
        json!(events.unwrap()),
        json!([
            { "at": "2027-01-15T08:00:01Z", "pool": "orders", "kind": "scale", "alert": null,
              "from": 1, "to": 3, "reasons": ["40 waiting"], "added": ["w-2", "w-3"], "removed": [],
              "outcome": "reached" },
            { "at": "2027-01-15T08:00:02Z", "pool": null, "kind": "alert", "alert": "metrics_lost",
              "from": null, "to": null, "reasons": ["no broker"], "added": [], "removed": [],
              "outcome": null },
        ])
    );
    let series = |since| json!(reader.series("orders", since, START + 9, 360).unwrap());
    assert_eq!(
        series(START)["points"],
        json!([
            { "at": START, "critical_time": 4.2, "worst_critical_time": 4.2, "limit": 5.0,
              "backlog": 40, "running": 3, "desired": 3, "arrived": 305 },
        ])
    );
    assert_eq!(
        series(START - 2 * DAY)["totals"],
        json!(
            { "seconds": 900.0, "worker_seconds": 1800.0, "peak_workers": 4,
              "arrived": 900, "finished": 900, "late": 9 }
        )
    );
    assert_eq!(
        reader.arrivals("orders", 0).unwrap(),
        [
            Arrivals { at: 1_799_100_000, step: 20, counts: vec![0, 7] },
            Arrivals { at: START, step: 2, counts: vec![5, 300, 0] },
        ]
    );
    assert_eq!(reader.learned::<Vec<u8>>(START).unwrap()["orders"], [1, 2]);
    assert!(reader.learned::<Vec<u8>>(START + 1).unwrap().is_empty());
    assert!(reader.learned::<String>(START).unwrap().is_empty());
}

/// When the run that wrote `fixtures/0.1/history.db` began and ended.
const RELEASED_RUN: Range<i64> = 1_798_911_554..1_798_911_574;

/// Opens a copy of the file that 0.1 wrote, as the daemon does: first for writing, which migrates it.
fn released_history() -> (TempDir, HistoryReader) {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("history.db");
    fs::write(&path, include_bytes!("fixtures/0.1/history.db")).unwrap();
    Store::open(&path).unwrap();
    (folder, HistoryReader::open(&path).unwrap())
}

#[test]
fn the_events_that_0_1_wrote_are_read_whole() {
    let (_folder, reader) = released_history();
    let time = DateTime::UNIX_EPOCH..DateTime::<Utc>::MAX_UTC;
    let events = reader.events(&EventFilter { pool: None, kind: None, time, limit: 100 }).unwrap();
    assert_eq!(
        json!(events),
        json!([
            { "at": "2027-01-02T17:39:16.050733Z", "pool": "orders", "kind": "scale",
              "alert": null, "from": 0, "to": 1, "outcome": "reached",
              "added": ["store-orders-16d4f851-1"], "removed": [],
              "reasons": [
                  "50 waiting and none finished yet: 4 workers until the service time is known",
                  "4 wanted, once those that were started get to work",
              ] },
            { "at": "2027-01-02T17:39:17.543246Z", "pool": "orders", "kind": "scale",
              "alert": null, "from": 1, "to": 2, "outcome": "reached",
              "added": ["store-orders-16d4f851-2"], "removed": [],
              "reasons": [
                  "49 waiting and none finished yet: 4 workers until the service time is known",
                  "4 wanted, but the maximum is 2",
              ] },
            { "at": "2027-01-02T17:39:18.315309Z", "pool": "orders", "kind": "warning",
              "alert": null, "from": null, "to": null, "outcome": null,
              "added": [], "removed": [],
              "reasons": [
                  "at its maximum of 2 workers, the pool will miss p95 < 2s by 6.4 s: it would \
                   take 10, so raise the maximum or send less; the backlog will be gone in 8.1 s",
              ] },
            { "at": "2027-01-02T17:39:19.543485Z", "pool": "orders", "kind": "alert",
              "alert": "at_max", "from": null, "to": null, "outcome": null,
              "added": [], "removed": [],
              "reasons": [
                  "the pool is at its maximum: a start takes 1.3 s, too long to wait for: 7 \
                   workers in reserve for 10.5 messages a second and their bursts; 7 wanted, but \
                   the maximum is 2",
              ] },
            { "at": "2027-01-02T17:39:21.544282Z", "pool": "orders", "kind": "alert",
              "alert": "sla_missed", "from": null, "to": null, "outcome": null,
              "added": [], "removed": [],
              "reasons": [
                  "the SLA is missed: 49 of 50 messages in five minutes are late for p95 < 2s",
              ] },
            { "at": "2027-01-02T17:39:28.634004Z", "pool": "orders", "kind": "operator",
              "alert": null, "from": null, "to": null, "outcome": null,
              "added": [], "removed": [],
              "reasons": ["held at 0 workers until 2027-01-02 18:39:29 UTC"] },
            { "at": "2027-01-02T17:39:28.806529Z", "pool": "orders", "kind": "scale",
              "alert": null, "from": 2, "to": 0, "outcome": "reached",
              "added": [], "removed": ["store-orders-16d4f851-1", "store-orders-16d4f851-2"],
              "reasons": ["an operator set 0, in place of 2"] },
            { "at": "2027-01-02T17:39:29.459542Z", "pool": null, "kind": "settings",
              "alert": null, "from": null, "to": null, "outcome": null,
              "added": [], "removed": [],
              "reasons": ["the settings are reloaded"] },
            { "at": "2027-01-02T17:39:30.805384Z", "pool": "orders", "kind": "warning_over",
              "alert": null, "from": null, "to": null, "outcome": null,
              "added": [], "removed": [],
              "reasons": [
                  "at its maximum of 2 workers, the pool will miss p95 < 2s by 199 ms: it would \
                   take 3, so raise the maximum or send less; the backlog will be gone in 1.8 s",
              ] },
        ])
    );
}

#[test]
fn the_series_that_0_1_wrote_is_read_whole_at_each_step() {
    let (_folder, reader) = released_history();
    let series = |since| json!(reader.series("orders", since, RELEASED_RUN.end, u16::MAX).unwrap());

    let fine = series(RELEASED_RUN.start);
    assert_eq!(
        fine["points"],
        json!([
            { "at": 1_798_911_554, "critical_time": 0.127, "worst_critical_time": 0.127,
              "limit": 2.0, "backlog": 0, "running": 0, "desired": 0, "arrived": 50 },
            { "at": 1_798_911_556, "critical_time": 2.121, "worst_critical_time": 2.121,
              "limit": 2.0, "backlog": 50, "running": 1, "desired": 2, "arrived": 0 },
            { "at": 1_798_911_558, "critical_time": 4.341, "worst_critical_time": 4.341,
              "limit": 2.0, "backlog": 49, "running": 2, "desired": 2, "arrived": 0 },
            { "at": 1_798_911_560, "critical_time": 6.514, "worst_critical_time": 6.514,
              "limit": 2.0, "backlog": 40, "running": 2, "desired": 2, "arrived": 0 },
            { "at": 1_798_911_562, "critical_time": 8.123, "worst_critical_time": 8.123,
              "limit": 2.0, "backlog": 30, "running": 2, "desired": 2, "arrived": 0 },
            { "at": 1_798_911_564, "critical_time": 10.151, "worst_critical_time": 10.151,
              "limit": 2.0, "backlog": 20, "running": 2, "desired": 2, "arrived": 0 },
            { "at": 1_798_911_566, "critical_time": 11.987, "worst_critical_time": 11.987,
              "limit": 2.0, "backlog": 10, "running": 2, "desired": 2, "arrived": 0 },
            { "at": 1_798_911_568, "critical_time": null, "worst_critical_time": null,
              "limit": 2.0, "backlog": 1, "running": 2, "desired": 2, "arrived": 0 },
            { "at": 1_798_911_570, "critical_time": null, "worst_critical_time": null,
              "limit": 2.0, "backlog": 0, "running": 0, "desired": 0, "arrived": 0 },
            { "at": 1_798_911_572, "critical_time": null, "worst_critical_time": null,
              "limit": 2.0, "backlog": 0, "running": 0, "desired": 0, "arrived": 0 },
        ])
    );
    assert_eq!(
        fine["totals"],
        json!(
            { "seconds": 17.752000000000002, "worker_seconds": 24.519000000000002, "peak_workers": 2,
              "arrived": 50, "finished": 50, "late": 49 }
        )
    );

    // The longer steps lack the last two points, which were written after the last merge.
    for (range, step, at) in [(DAY / 2, 60, 1_798_911_540), (2 * DAY, 900, 1_798_911_000)] {
        let merged = series(RELEASED_RUN.end - range);
        assert_eq!(merged["step"], step);
        assert_eq!(
            merged["points"],
            json!([
                { "at": at, "critical_time": 43.364 / 7.0, "worst_critical_time": 11.987,
                  "limit": 2.0, "backlog": 50, "running": 2, "desired": 2, "arrived": 50 },
            ])
        );
        assert_eq!(
            merged["totals"],
            json!(
                { "seconds": 15.503, "worker_seconds": 24.519, "peak_workers": 2,
                  "arrived": 50, "finished": 50, "late": 49 }
            )
        );
    }
}

#[test]
fn the_arrivals_that_0_1_wrote_are_read_whole() {
    let (_folder, reader) = released_history();
    let mut counts = vec![0; 300];
    counts[277] = 41;
    counts[278] = 9;
    assert_eq!(
        reader.arrivals("orders", 0).unwrap(),
        [Arrivals { at: 1_798_911_000, step: 2, counts }]
    );
}

#[test]
fn the_learned_state_that_0_1_wrote_is_read_with_its_date() {
    let (_folder, reader) = released_history();
    let learned = reader.learned::<Value>(RELEASED_RUN.end).unwrap();
    assert_eq!(Vec::from_iter(learned.keys()), ["orders"]);
    let orders = &learned["orders"];
    assert_eq!(orders["queues"], json!(["orders"]));
    assert_eq!(
        orders["meter"]["learner"]["service"],
        json!(
            { "mean": 0.4053019073552016, "spread": 0.6855681069344866, "concurrency": 1.0,
              "prefetch": 1.0 }
        )
    );
    assert_eq!(
        orders["meter"]["startup"],
        json!({ "first": 1.3498731199999998, "each_more": 0.0 })
    );
    assert_eq!(
        orders["decider"]["budget"],
        json!({ "late": 48.94898218289148, "all": 49.84505429973365 })
    );
    assert!(reader.learned::<Value>(RELEASED_RUN.end + 1).unwrap().is_empty());
}

#[test]
fn a_file_of_a_newer_format_is_refused_and_left_as_it_is() {
    let (_folder, path) = file_of("PRAGMA user_version = 999; CREATE TABLE later (x);");
    let before = fs::read(&path).unwrap();
    for error in [Store::open(&path).err(), HistoryReader::open(&path).err()] {
        assert!(error.unwrap().to_string().contains("newer queuepace"));
    }
    assert_eq!(fs::read(&path).unwrap(), before);
}

#[test]
fn thinning_and_restarts_keep_every_total_until_its_time_is_up() {
    let (_folder, path) = file_of("");
    let end = START + 3 * 3600;
    for hour in (START..end).step_by(3600) {
        let mut store = Store::open(&path).unwrap();
        for at in (hour..hour + 3600).step_by(50) {
            let point =
                SeriesPoint { at, worker_ms: 1000, finished: 3, late: 1, ..SeriesPoint::default() };
            let arrivals = HistoryRecord::Arrivals("orders".into(), vec![(at, 200)]);
            store.write(&[HistoryRecord::SeriesPoint("orders".into(), point), arrivals]).unwrap();
            store.compact(at, RETENTION).unwrap();
        }
    }
    for (days, points) in [(0, 216), (2, 216), (29, 216), (31, 0)] {
        let now = end + days * DAY;
        Store::open(&path).unwrap().compact(now, RETENTION).unwrap();
        let reader = HistoryReader::open(&path).unwrap();
        let totals = reader.series("orders", START, now, 360).unwrap().totals;
        assert_eq!((totals.finished, totals.late), (3 * points, points), "after {days} days");
        let arrived = reader.arrivals("orders", 0).unwrap().into_iter().flat_map(|it| it.counts);
        assert_eq!(arrived.sum::<u64>(), 200 * points as u64, "after {days} days");
    }
}
