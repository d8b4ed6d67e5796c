//! The size of a long history, and how fast a running queuepace answers from it.

use std::path::Path;

use chrono::{DateTime, Utc};
use itertools::Itertools;
use queuepace::{Event, EventKind, HistoryRecord, SERIES_STEP, ScaleOutcome, SeriesPoint, Store};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::{commands::milliseconds, support::*};

const POOLS: usize = 100;
const DAY: i64 = 86_400;
const TRIES: usize = 11;

pub fn a_month_of_100_pools() {
    let rig = Rig::new();
    let names = (0..POOLS).map(|number| format!("pool-{number}")).collect_vec();
    fill(&rig.history_file(), &names, 30 * DAY);
    let bytes = rig.history_file().metadata().unwrap().len();
    println!("{POOLS} pools for 30 days, each with 20 messages a second and 96 changes a day");
    println!("the file: {:.0} MB", bytes as f64 / 1e6);

    let pools = names.iter().map(|name| rig.pool(&rig.queue(name), "sla = '30s'", "")).join("");
    let queuepace = rig.run_file(&pools);
    eventually("all are watched", || queuepace.pools().iter().all(|pool| pool.desired.is_some()));
    let of_pool = [
        "series?since=5m",
        "series?since=1h",
        "series?since=24h",
        "series?since=30d",
        "arrivals?since=7d",
        "arrivals?since=30d",
    ];
    let others = [
        "pools",
        "history",
        "history?pool=pool-7&since=30d&limit=500",
        "history?limit=5000",
        "history?kind=operator",
    ];
    let api =
        others.map(String::from).into_iter().chain(of_pool.map(|it| format!("pools/pool-7/{it}")));
    for path in
        ["/", "/metrics"].map(String::from).into_iter().chain(api.map(|it| format!("/api/v1/{it}")))
    {
        let [median, worst] =
            milliseconds(TRIES, || drop(queuepace.get(&path).expect("an answer")));
        println!("{path}: median {median:.0} ms, worst {worst:.0} ms");
    }
}

/// Writes and thins in order of time, as queuepace does, but only as many points as will be kept.
pub fn fill(path: &Path, pools: &[String], seconds: i64) {
    let (mut store, mut random) = (Store::open(path).unwrap(), ChaCha8Rng::seed_from_u64(1));
    let now = Utc::now().timestamp();
    let mut at = (now - seconds) / 900 * 900;
    while at < now {
        let length = match now - at {
            ..=4500 => SERIES_STEP,
            4501..=90_000 => 60,
            _ => 900,
        };
        let mut records = Vec::new();
        for (pool, index) in pools.iter().zip(0..) {
            let counts = (at..at + length).step_by(SERIES_STEP as usize);
            let counts = counts.map(|at| (at, random.random_range(0..80))).collect();
            let point = SeriesPoint {
                at,
                watched_ms: 1000 * length,
                worker_ms: 7000 * length,
                arrived: 20 * length,
                finished: 20 * length,
                late: length / 2,
                critical_ms: Some(random.random_range(500..6000)),
                limit_ms: Some(5000),
                backlog: Some(random.random_range(0..1000)),
                running: Some(7),
                desired: Some(8),
            };
            records.extend([
                HistoryRecord::SeriesPoint(pool.clone(), point),
                HistoryRecord::Arrivals(pool.clone(), counts),
            ]);
            if at % 900 == 0 {
                let reason = "310 waiting at 80 ms each: 8 workers to finish them within 5 s";
                let time = DateTime::from_timestamp(at, 1000 * index).unwrap();
                records.push(HistoryRecord::Event(Box::new(Event {
                    from: Some(6),
                    to: Some(8),
                    added: [7, 8].map(|number| format!("shop-{pool}-0123abcd-{number}")).into(),
                    outcome: Some(ScaleOutcome::Reached),
                    ..Event::new(time, EventKind::Scale, Some(pool), reason)
                })));
            }
        }
        store.write(&records).unwrap();
        at += length;
        if at % 7200 == 0 || at >= now {
            store.compact(at, secs(30 * DAY as u64)).unwrap();
        }
    }
}
