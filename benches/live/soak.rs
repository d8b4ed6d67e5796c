//! Memory and file handles over a long run, with reports coming in and workers coming and going.
//!
//!     MINUTES=30 cargo bench --bench live -- soak

use std::fs::read_dir;
use std::thread::sleep;
use std::time::Instant;

use chrono::Utc;
use futures_util::future::try_join_all;
use itertools::Itertools;
use serde_json::json;

use crate::support::*;
use crate::{megabytes, option};

const PER_SECOND: u32 = 2000;
/// A second's messages are sent in this many parts.
const PARTS: u32 = 10;
/// How far the last third of the run may be above the middle one. The first is for warming up.
/// SQLite's cache fills as the history grows, up to 2 MB. A byte lost for each message would be 1.2.
const MORE_MEGABYTES: f64 = 0.5;
const MORE_HANDLES: f64 = 2.0;

pub fn run() {
    let minutes: u32 = option("MINUTES", 30);
    let rig = Rig::new();
    let (orders, bursts) = (rig.queue("orders"), rig.queue("bursts"));
    let checker = Checker::start(&rig, &bursts, 3);
    let workers = "env = { REPORT = 1, PREFETCH = 200, CONCURRENCY = 200 }";
    let steady = rig.pool(&orders, "sla = '5s'\nmin = 1\nmax = 6", workers);
    // Nobody would read the record of these jobs.
    let steady = steady.replace("RECORD_QUEUE", "UNUSED");
    let queuepace = rig.run_file(&(steady + &rig.pool(&bursts, &Checker::keys(3), "")));
    eventually("a worker is ready", || orders.consumers() > 0);
    let (pid, start) = (queuepace.pid(), Instant::now());

    println!("One pool gets {PER_SECOND} messages a second, each with its report, whose jobs take");
    println!(
        "50 ms or 200 ms by turns. A second one goes from 0 to 3 workers and back every 20 s.\n"
    );
    println!(
        "| Minute | Messages a second | Backlog | Workers | Starts in the second pool | Heap | File handles |"
    );
    println!("|---|---|---|---|---|---|---|");
    let (mut memory, mut handles) = (Vec::new(), Vec::new());
    for minute in 0..minutes {
        let (began, starts) = (Instant::now(), checker.with_event("start").len());
        for part in 0..60 * PARTS {
            send(&orders, if minute % 4 == 1 { 200 } else { 50 });
            if part % (20 * PARTS) == 0 {
                checker.send(10, secs(1));
            }
            if part % PARTS == 0 {
                // The rest is the program itself, whose pages the kernel drops and reads again at will.
                memory.push(megabytes(pid, "RssAnon:"));
                handles.push(read_dir(format!("/proc/{pid}/fd")).unwrap().count() as f64);
            }
            let due = secs(60) * minute + secs(1) * (part + 1) / PARTS;
            sleep(due.saturating_sub(start.elapsed()));
        }
        let pool = queuepace.until_pool("orders", "it is measured", |pool| pool.backlog.is_some());
        let (starts, backlog) = (checker.with_event("start").len() - starts, pool.backlog.unwrap());
        let [memory, handles] = [&memory, &handles].map(|all| median(&all[all.len() - 60..]));
        println!(
            "| {} | {:.0} | {backlog:.0} | {} | {starts} | {memory:.1} MB | {handles} |",
            minute + 1,
            f64::from(60 * PER_SECOND) / began.elapsed().as_secs_f64(),
            pool.workers.running,
        );
        let source = pool.critical_time.and_then(|time| time.source);
        assert!(starts > 0 && source.as_deref() == Some("reported"), "no scaling, or no reports");
        assert!(backlog < f64::from(60 * PER_SECOND), "this machine cannot keep up");
    }

    let on_time = start.elapsed() < (secs(60) * minutes).mul_f64(1.05);
    checker.settle();
    checker.check();
    let thirds =
        |all: &[f64]| [1, 2].map(|nth| median(all.chunks(all.len() / 3).nth(nth).unwrap()));
    let ([before, after], [had, has]) = (thirds(&memory), thirds(&handles));
    println!(
        "\nMedians of the middle and the last third: {before:.1} and {after:.1} MB, {had} and {has} handles."
    );
    assert!(after <= before + MORE_MEGABYTES, "memory is not flat");
    assert!(has <= had + MORE_HANDLES, "the number of file handles is not flat");
    assert!(on_time, "this machine could not send {PER_SECOND} messages a second");
}

/// One part of a second's jobs. They are not persistent, which spares the broker its disk.
fn send(queue: &Queue, work_ms: u32) {
    let job = json!({ "id": 0, "sent": Utc::now().timestamp_millis(), "work_ms": work_ms });
    let (channel, job) = (queue.channel(), job.to_string());
    let messages = (0..PER_SECOND / PARTS).map(|_| {
        let key = queue.name.as_str().into();
        channel.basic_publish("".into(), key, <_>::default(), job.as_bytes(), <_>::default())
    });
    block_on(async { try_join_all(try_join_all(messages).await?).await }).unwrap();
}

fn median(values: &[f64]) -> f64 {
    values.iter().copied().sorted_by(f64::total_cmp).nth(values.len() / 2).unwrap()
}
