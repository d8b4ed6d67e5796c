//! The controller on real containers: its reaction, its calm, and its cost beside KEDA's.

use std::fs::read_to_string;
use std::ops::ControlFlow;
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use chrono::Utc;
use itertools::Itertools;
use queuepace::{
    Counting, Load, Outcome, Pattern, Policy, QueuepaceScaler, Replay, Scaler, Setup, Trace,
    run_simulation, smallest_fixed,
};

use crate::keda::{Growth, Keda, Settings};
use crate::support::*;

const LOOK: Duration = ms(50);

pub fn reaction() {
    println!("500 jobs of 1 s at once, for a pool at zero with the SLA p95 < 20 s.\n");
    println!("| First asked for | 30th asked for | Most | p95 | Last start | Queue empty |");
    println!("{}|", "|---".repeat(6));
    for _ in 0..5 {
        let rig = Rig::new();
        let queue = rig.queue("orders");
        let queuepace = rig.run(&queue, "--sla 20s --max 100");
        queuepace.until_idle();
        sleep(ms(rand::random_range(2000..3000)));

        let (start, wall) = (Instant::now(), Utc::now().timestamp_millis());
        let since = |time: i64| (time - wall) as f64 / 1000.0;
        let (mut asked, mut seen) = (vec![], vec![]);
        scope(|scope| {
            let work = scope.spawn(|| {
                queue.send(500, secs(1));
                queue.all_done();
            });
            while !work.is_finished() {
                let pool = queuepace.pool();
                asked.resize(asked.len().max(pool.desired.unwrap() as usize), start.elapsed());
                seen.push((start.elapsed(), pool.workers.running + pool.workers.draining));
                sleep(LOOK);
            }
        });
        sleep(secs(3));
        let pool = queuepace.pool();
        seen.push((start.elapsed(), pool.workers.running + pool.workers.draining));

        let jobs = queue.all_done_once();
        let rises = seen.iter().tuple_windows().filter(|(before, after)| after.1 > before.1);
        let [first, thirtieth] = [0, 29].map(|index| asked.get(index).map(Duration::as_secs_f64));
        println!(
            "| {:.2} s | {} | {} | {:.1} s | {:.1} s | {:.1} s |",
            first.unwrap(),
            thirtieth.map_or("never".into(), |time| format!("{time:.2} s")),
            asked.len(),
            percentile(&jobs, 95),
            rises.last().unwrap().1.0.as_secs_f64(),
            since(jobs.iter().map(|job| job.started).max().unwrap()),
        );
    }
}

pub fn steady() {
    const WARM_UP: f64 = 120.0;
    let load = play(Pattern::Steady.trace(10.0, 480.0, 1).unwrap(), 480.0, 0.5);
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let queuepace = rig.run(&queue, "--sla 5s --max 30");
    queuepace.until_idle();
    let sizes = sizes_under(&load, &queue, |_| size(&queuepace));
    let settled =
        sizes.iter().filter(|(at, _)| (WARM_UP..load.length).contains(at)).map(|(_, n)| *n);
    let starts: u32 = settled.clone().tuple_windows().map(|(a, b)| b.saturating_sub(a)).sum();
    let (fewest, most) = settled.minmax().into_option().unwrap();
    println!("Random arrivals that keep 5 workers busy, for 8 min, with the SLA p95 < 5 s.");
    println!("after the first 2 min: {fewest} to {most} workers, {starts} starts in 6 min");
    println!("p95: {:.2} s", percentile(&queue.all_done_once(), 95));
}

/// The first ten minutes of the file that `TRACE` names, or of made-up bursts.
pub fn trace() {
    const SLA: &str = "p95 < 15s";
    const MAX: u32 = 40;
    let trace = match std::env::var("TRACE") {
        Ok(path) => Trace::parse(&read_to_string(path).unwrap()),
        Err(_) => Pattern::Bursts.trace(3.0, 600.0, 1),
    };
    let load = play(trace.unwrap(), 600.0, 1.0);
    let (rig, other) = (Rig::new(), Rig::new());
    let (ours, theirs) = (rig.queue("orders"), other.queue("orders"));
    let queuepace = rig.run(&ours, &format!("--sla '{SLA}' --max {MAX}"));
    queuepace.until_idle();

    let fixed = smallest_fixed(&load, setup(0.5), SLA.parse().unwrap()).unwrap().0;
    let settings = cheapest_keda(&load, fixed, SLA, MAX);
    let (our_sizes, their_sizes) = scope(|scope| {
        let keda = scope.spawn(|| under_keda(&load, &other, &theirs, Keda::new(settings, 0, MAX)));
        (sizes_under(&load, &ours, |_| size(&queuepace)), keda.join().unwrap())
    });

    let startup = queuepace.pool().startup_time.unwrap();
    let busy: f64 = load.messages.iter().map(|message| message.work).sum();
    println!("{} jobs in 10 min, SLA {SLA}; a start took {startup:.2} s.", load.messages.len());
    println!("KEDA's settings, the cheapest in simulation: {settings}\n");
    println!("| Scaler | Cost | Late | p95 |\n{}|", "|---".repeat(4));
    for (name, sizes, queue) in
        [("queuepace", our_sizes, ours), ("KEDA model", their_sizes, theirs)]
    {
        let paid: f64 =
            sizes.iter().tuple_windows().map(|(a, b)| f64::from(a.1) * (b.0 - a.0)).sum();
        let jobs = queue.all_done();
        let late = jobs.iter().filter(|job| job.finished - job.sent > 15_000).count();
        row(
            &format!("{name}, live"),
            paid / busy,
            late as f64 / jobs.len() as f64,
            percentile(&jobs, 95),
        );
    }
    let policy = Policy::of_sla(SLA.parse().unwrap(), 0.0, 0, MAX);
    let runs = [
        ("queuepace", simulated(&load, startup, SLA, QueuepaceScaler::new(policy, Utc::now()))),
        ("KEDA model", simulated(&load, startup, SLA, Keda::new(settings, 0, MAX))),
    ];
    for (name, run) in runs {
        row(
            &format!("{name}, simulated"),
            run.cost(),
            run.late_share(),
            run.percentile(95.0).unwrap(),
        );
    }
}

fn row(name: &str, cost: f64, late: f64, p95: f64) {
    println!("| {name} | {cost:.3} | {:.1}% | {p95:.1} s |", 100.0 * late);
}

fn play(trace: Trace, length: f64, service_time: f64) -> Load {
    let length = Some(length);
    trace
        .replay(&Replay { from: 0.0, length, scale: 1.0, service_time, spread: 0.5, seed: 1 })
        .unwrap()
}

/// A Docker engine starts about four containers a second on a bridge network.
fn setup(startup: f64) -> Setup {
    Setup { startup, start_gap: 0.25, concurrency: 1, prefetch: 1, counting: Counting::Prometheus }
}

fn simulated(load: &Load, startup: f64, sla: &str, mut scaler: impl Scaler) -> Outcome {
    run_simulation(load, setup(startup), 0, sla.parse().ok(), &mut scaler, |_, _, _| {
        ControlFlow::Continue(())
    })
}

/// Over AMQP, which is what [`under_keda`] reads.
fn cheapest_keda(load: &Load, fixed: u32, sla: &str, max: u32) -> Settings {
    let candidates =
        Settings::plain(fixed).into_iter().filter(|s| !s.http && s.growth == Growth::Block);
    let runs = candidates
        .map(|settings| (simulated(load, 0.5, sla, Keda::new(settings, 0, max)), settings));
    let keeping = runs.filter(|(run, _)| run.keeps_sla());
    keeping.min_by(|a, b| a.0.cost().total_cmp(&b.0.cost())).expect("no setting keeps the SLA").1
}

/// The workers that are paid for: from being asked for until they have gone.
fn size(queuepace: &Daemon) -> u32 {
    let workers = queuepace.pool().workers;
    workers.running + workers.starting + workers.draining
}

/// Sends `load` in real time, and notes what `size` says until the last job is done.
fn sizes_under(load: &Load, queue: &Queue, mut size: impl FnMut(f64) -> u32) -> Vec<(f64, u32)> {
    let start = Instant::now();
    let sleep_until = |at: f64| sleep(Duration::from_secs_f64(at).saturating_sub(start.elapsed()));
    scope(|scope| {
        let sender = scope.spawn(|| {
            for message in &load.messages {
                sleep_until(message.at);
                queue.send(1, Duration::from_secs_f64(message.work));
            }
            sleep_until(load.length);
            queue.all_done();
        });
        let mut sizes = vec![];
        while !sender.is_finished() {
            let now = start.elapsed().as_secs_f64();
            sizes.push((now, size(now)));
            sleep(LOOK * 2);
        }
        sizes
    })
}

/// The model moves real containers. Like a Deployment, it stops the newest first.
fn under_keda(load: &Load, rig: &Rig, queue: &Queue, mut keda: Keda) -> Vec<(f64, u32)> {
    scope(|scope| {
        let (mut workers, mut stopping) = (vec![], vec![]);
        sizes_under(load, queue, |now| {
            let replicas = keda.tick(now, queue.ready().into(), 0.0) as usize;
            for worker in workers.drain(replicas.min(workers.len())..) {
                let stop = |Container(id)| docker(&["stop", "--time", "120", &id]);
                stopping.push(
                    scope.spawn(move || stop(std::thread::ScopedJoinHandle::join(worker).unwrap())),
                );
            }
            workers.resize_with(replicas, || scope.spawn(|| rig.start_worker(queue, &[])));
            stopping.retain(|stop| !stop.is_finished());
            (workers.len() + stopping.len()) as u32
        })
    })
}
