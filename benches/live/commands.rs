//! How long each command, endpoint and page takes, on a small input and on a hundred times as much.

use std::{thread::sleep, time::Instant};

use itertools::Itertools;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::{history, many::idle_pools, support::*};

const TRIES: usize = 7;

/// The median and the worst.
pub fn milliseconds(tries: usize, mut work: impl FnMut()) -> [f64; 2] {
    let time = |_| {
        let start = Instant::now();
        work();
        start.elapsed().as_secs_f64() * 1e3
    };
    let times = (0..tries).map(time).sorted_by(f64::total_cmp).collect_vec();
    [times[tries / 2], times[tries - 1]]
}

pub fn small_and_large() {
    println!("| Median of {TRIES} | 10 pools | 1,000 pools |\n|---|---|---|");
    let [small, large] = [10, 1000].map(measure);
    for ((what, small), (_, large)) in small.into_iter().zip(large) {
        println!("| {what} | {small:.0} ms | {large:.0} ms |");
    }
}

fn measure(count: usize) -> Vec<(String, f64)> {
    let rig = Rig::on(Broker::start());
    let (pools, _queues) = idle_pools(&rig, count);
    let names = (0..count).map(|number| format!("pool-{number}")).collect_vec();
    history::fill(&rig.history_file(), &names, 900);
    rig.write("trace.csv", &trace(1000 * count));
    let mut rows = Vec::new();
    let mut time = |what: &str, work: &mut dyn FnMut()| {
        rows.push((what.to_owned(), milliseconds(TRIES, work)[0]));
    };
    let started = || {
        let queuepace = rig.run_file(&pools);
        promptly("all decide", || queuepace.pools().iter().all(|pool| pool.desired.is_some()));
        queuepace
    };
    time("Start-up, until every pool has a decision", &mut || drop(started()));

    let queuepace = started();
    sleep(secs(10));
    for line in [
        "check --offline",
        "check",
        "what-if pool-7 --workers 3 --set backlog=500 service_time=1s",
        "simulate --trace trace.csv",
        "watch --once",
        "status",
        "history --limit 5000",
        "pause",
        "resume",
    ] {
        let mut words = line.split(' ');
        let mut command = rig.command(words.next().unwrap());
        command.args(words).env("QUEUEPACE_URL", &queuepace.url);
        time(&format!("`{line}`"), &mut || drop(output(&mut command)));
    }
    for path in ["/healthz", "/metrics", "/api/v1/pools"] {
        time(&format!("`GET {path}`"), &mut || drop(queuepace.get(path).unwrap()));
    }
    let browser = Browser::start();
    for (what, place, drawn) in [("all", "", ".pool svg"), ("one", "#pool=pool-7", ".chart path")] {
        time(&format!("The dashboard of {what}, until its charts are drawn"), &mut || {
            browser.open("about:blank");
            browser.open(&format!("{}/{place}", queuepace.url));
            promptly("it is drawn", || !browser.texts(drawn).is_empty());
        });
    }
    drop(browser);
    let mut max = 20;
    time("A reload by SIGHUP, until it is in force", &mut || {
        max += 1;
        rig.write_settings(&pools.replace("sla = ", &format!("max = {max}\nsla = ")));
        send_signal("HUP", queuepace.pid());
        promptly("it is in force", || queuepace.status()["pools"][0]["max"] == max);
    });
    rows
}

/// Random arrivals, twenty a second.
fn trace(messages: usize) -> String {
    let (mut random, mut at) = (ChaCha8Rng::seed_from_u64(1), 0.0);
    let mut row = |_| {
        at += random.random_range(0.0..0.1);
        format!("{at:.3},{:.2}\n", random.random_range(0.2..1.8))
    };
    "offset_s,work\n".to_owned() + &String::from_iter((0..messages).map(&mut row))
}
