//! The history's file: its format, and how it thins with age.

use std::{fs, path::PathBuf, time::Duration};

use chrono::{DateTime, Utc};
use queuepace::{
    model::{HistoryRecord, SeriesPoint},
    report::{
        Arrivals,
        history::{Filter, Reader, Store},
    },
};
use serde_json::json;
use tempfile::TempDir;

const START: i64 = 1_800_000_000;
const DAY: i64 = 86_400;
const KEEP: Duration = Duration::from_hours(30 * 24);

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
    let reader = Reader::open(&path).unwrap();

    let time = DateTime::UNIX_EPOCH..DateTime::<Utc>::MAX_UTC;
    let events = reader.events(&Filter { pool: Some("orders".into()), kind: None, time, limit: 9 });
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

#[test]
fn a_file_of_a_newer_format_is_refused_and_left_as_it_is() {
    let (_folder, path) = file_of("PRAGMA user_version = 999; CREATE TABLE later (x);");
    let before = fs::read(&path).unwrap();
    for error in [Store::open(&path).err(), Reader::open(&path).err()] {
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
            store.tidy(at, KEEP).unwrap();
        }
    }
    for (days, points) in [(0, 216), (2, 216), (29, 216), (31, 0)] {
        let now = end + days * DAY;
        Store::open(&path).unwrap().tidy(now, KEEP).unwrap();
        let reader = Reader::open(&path).unwrap();
        let totals = reader.series("orders", START, now, 360).unwrap().totals;
        assert_eq!((totals.finished, totals.late), (3 * points, points), "after {days} days");
        let arrived = reader.arrivals("orders", 0).unwrap().into_iter().flat_map(|it| it.counts);
        assert_eq!(arrived.sum::<u64>(), 200 * points as u64, "after {days} days");
    }
}
