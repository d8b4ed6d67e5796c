//! Measures the release build against a real broker and real containers. Use a quiet machine.
//!
//!     scripts/test-setup && cargo bench --bench live -- [NAME]...

mod commands;
mod controller;
mod history;
#[path = "../suite/keda.rs"]
#[expect(dead_code, reason = "the suite searches more settings")]
mod keda;
mod kubernetes;
mod many;
mod reports;
mod soak;
mod starts;
#[path = "../../tests/support/mod.rs"]
mod support;

use std::fs::read_to_string;
use std::process::{Command, ExitCode};
use std::time::Instant;

use itertools::Itertools;
use support::scenarios::{self, WakeUp, count_workers_during, trickle_with_bursts};
use support::*;

const BENCHMARKS: &[(&str, fn())] = &[
    ("wake-up", wake_up),
    ("sla", sla),
    ("accuracy", accuracy),
    ("cost", cost),
    ("pools", many::pools),
    ("takeover", many::takeover),
    ("kubernetes", kubernetes::wake_up_and_cost),
    ("commands", commands::small_and_large),
    ("reports", reports::intake),
    ("history", history::a_month_of_100_pools),
    ("reaction", controller::reaction),
    ("steady", controller::steady),
    ("trace", controller::trace),
    ("starts", starts::against_the_bare_api),
    ("soak", soak::run),
];

fn main() -> ExitCode {
    let chosen = std::env::args().skip(1).filter(|word| word != "--bench").collect_vec();
    let names = BENCHMARKS.iter().map(|(name, _)| *name).collect_vec();
    if let Some(unknown) = chosen.iter().find(|word| !names.contains(&word.as_str())) {
        eprintln!("There is no benchmark {unknown:?}. Choose from: {}.", names.join(", "));
        return ExitCode::from(2);
    }
    for &(name, benchmark) in BENCHMARKS {
        if chosen.is_empty() || chosen.iter().any(|word| word == name) {
            println!("\n## {name}\n");
            benchmark();
        }
    }
    ExitCode::SUCCESS
}

fn wake_up() {
    const TRIES: usize = 21;
    let tries = [(); TRIES].map(|()| scenarios::wake_up());
    println!("From one message for a pool at zero, {TRIES} tries:");
    let report = |step: &str, seconds: fn(&WakeUp) -> f64| {
        let times = tries.iter().map(seconds).sorted_by(f64::total_cmp).collect_vec();
        println!("{step}: median {:.2} s, worst {:.2} s", times[TRIES / 2], times[TRIES - 1]);
    };
    report("container created", |times| times.created);
    report("container running", |times| times.running);
    report("job started", |times| times.working);
}

fn sla() {
    const LIMIT_SECONDS: i64 = 10;
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let queuepace = rig.run(&queue, &format!("--sla 'p95 < {LIMIT_SECONDS}s' --max 30"));
    queuepace.until_idle();

    let mut back_at_zero = secs(0);
    let counts = count_workers_during(&rig, || {
        trickle_with_bursts(&queue, 4, 100, secs(1));
        queue.all_done();
        let done = Instant::now();
        eventually("the pool is back at zero", || rig.workers().is_empty());
        back_at_zero = done.elapsed();
    });

    let jobs = queue.all_done_once();
    let late = jobs.iter().filter(|job| job.finished - job.sent > LIMIT_SECONDS * 1000).count();
    let [p50, p95, p99] = [50, 95, 99].map(|percent| percentile(&jobs, percent));
    let mean = counts.iter().sum::<usize>() as f64 / counts.len() as f64;
    println!("From zero, jobs of 1 s: one every 2 s, and four bursts of 100, 30 s apart.");
    println!("SLA: p95 < {LIMIT_SECONDS} s");
    println!("by the workers' record: p50 {p50:.2} s, p95 {p95:.2} s, p99 {p99:.2} s");
    println!("jobs: {}, each done once, {late} late", jobs.len());
    println!("workers: at most {}, on average {mean:.1}", counts.iter().max().unwrap());
    println!("back at zero: {back_at_zero:.0?} after the last job");
}

fn accuracy() {
    println!(
        "| Source | Prefetch | p95 shown | p95 by the workers | Error |\n|---|---|---|---|---|"
    );
    let sources = [
        ("Prometheus plugin", ""),
        ("management API", "--prometheus-url off"),
        ("workers", "--env REPORT=1"),
    ];
    for ((from, flags), prefetch) in sources.into_iter().cartesian_product([1, 50]) {
        let p95 = scenarios::accuracy("classic", &format!("{flags} --env PREFETCH={prefetch}"));
        let (source, shown, truth, error) =
            (&p95.source, p95.shown, p95.truth, p95.error() * 100.0);
        println!("| {source}, {from} | {prefetch} | {shown:.2} s | {truth:.2} s | {error:+.1}% |");
    }
}

fn cost() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let queuepace = rig.run(&queue, "--sla 5s");
    queuepace.until_idle();
    let pid = queuepace.pid();

    for (load, per_second) in [("idle", 0.0), ("20 jobs of 0.2 s a second", 20.0)] {
        let (start, before) = (Instant::now(), processor_seconds(pid));
        queue.send_steadily(per_second, secs(60), ms(200));
        std::thread::sleep(secs(60).saturating_sub(start.elapsed()));
        let share = (processor_seconds(pid) - before) / start.elapsed().as_secs_f64() * 100.0;
        let memory = peak_resident_megabytes(pid);
        println!(
            "one pool for 60 s, {load}: {share:.2}% of a core, at most {memory:.1} MB resident"
        );
    }
}

/// User and system time, which are fields 14 and 15 of `stat`.
fn processor_seconds(pid: u32) -> f64 {
    let stat = read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let ticks: f64 = stat.split(' ').skip(13).take(2).map(|n| n.parse::<f64>().unwrap()).sum();
    ticks / output(Command::new("getconf").arg("CLK_TCK")).parse::<f64>().unwrap()
}

/// A number that the environment may set.
fn option<T: std::str::FromStr>(name: &str, default: T) -> T {
    let Ok(text) = std::env::var(name) else { return default };
    text.parse().unwrap_or_else(|_| panic!("{name} must be a whole number"))
}

fn peak_resident_megabytes(pid: u32) -> f64 {
    megabytes(pid, "VmHWM:")
}

fn megabytes(pid: u32, key: &str) -> f64 {
    let status = read_to_string(format!("/proc/{pid}/status")).unwrap();
    let kibibytes = status.split_whitespace().skip_while(|word| *word != key).nth(1);
    kibibytes.unwrap().parse::<f64>().unwrap() * 1024.0 / 1e6
}
