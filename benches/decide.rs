//! How long a decision takes, and how much memory its windows hold.
//!
//!     cargo bench --bench decide

use std::{
    alloc::{GlobalAlloc, Layout, System},
    hint::black_box,
    path::Path,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::{Duration, Instant},
};

use chrono::DateTime;
use queuepace::{
    Cohort, DecisionInput, File, Flags, Fleet, Metrics, Now, Policy, PoolScaler, ServiceModel, Time,
};

/// As in the daemon.
const INTERVAL: Duration = Duration::from_millis(250);
const AN_HOUR: u32 = 4 * 3600;

static HELD: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: both calls go to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HELD.fetch_add(layout.size(), Relaxed);
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HELD.fetch_sub(layout.size(), Relaxed);
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn main() {
    let schedule = "profile = [{ name = 'day', from = '08:00', to = '18:00', \
                    timezone = 'Europe/Prague', min = 2 }]";
    println!("| Policy | Reported messages a second | Mean | 99.9th percentile | Memory |");
    println!("|---|---|---|---|---|");
    for (name, keys, rate) in [
        ("An SLA", "sla = '5s'".into(), 4),
        ("An SLA and a schedule", format!("sla = '5s'\n{schedule}"), 4),
        ("20 rules", twenty_rules(), 4),
        ("20 rules", twenty_rules(), 200),
        ("20 rules", twenty_rules(), 2_000),
        ("20 rules", twenty_rules(), 20_000),
    ] {
        let (mut times, memory) = run(policy(&keys), rate);
        times.sort();
        let mean = times.iter().sum::<Duration>() / times.len() as u32;
        let slow = times[times.len() * 999 / 1000];
        println!("| {name} | {rate} | {mean:.1?} | {slow:.1?} | {} kB |", memory / 1000);
    }
}

fn policy(keys: &str) -> Policy {
    let text = format!("broker.url = 'amqp://mq'\n[pools.p]\ndocker.image = 'w'\nmax = 50\n{keys}");
    let file = File::new(Path::new("bench"), text);
    Flags::default().load_with(Some(&file), |_| None).unwrap().pools.remove(0).policy
}

/// Each has a window of an hour in grains of a second, which are the most work.
fn twenty_rules() -> String {
    let tracked = ["backlog_per_worker", "utilization", "ready", "in_flight", "arrival_rate"];
    let track = tracked.map(|metric| {
        format!("[[pools.p.track]]\nmetric = '{metric}'\ntarget = 80\nwindow = '1h'\n")
    });
    let stepped = [
        ("critical_time_p95", "s"),
        ("oldest_age", "s"),
        ("backlog_per_worker", ""),
        ("utilization", "%"),
        ("completion_rate", "/s"),
    ];
    let step = ["average", "min", "max"].into_iter().flat_map(|aggregate| {
        stepped.map(|(metric, unit)| {
            format!(
                "[[pools.p.step]]\nmetric = '{metric}'\ngrain = '1s'\nwindow = '1h'\n\
                 aggregate = '{aggregate}'\nsteps = [{{ when = '> 90000{unit}', change = '+1' }}, \
                 {{ when = '< 1{unit}', change = '-1' }}]\n"
            )
        })
    });
    track.into_iter().chain(step).collect()
}

/// Fills the windows for an hour. Returns the times of two more hours, and the most bytes held.
fn run(policy: Policy, rate: u32) -> (Vec<Duration>, usize) {
    let time = |n| Cohort { age: 0.5 + (f64::from(n) * 0.618).fract() * 4.0, count: 1.0 };
    let mut metrics = Metrics {
        in_flight: Some(8.0),
        waiting: vec![Cohort { age: 0.2, count: 20.0 }],
        oldest_age: Some(0.2),
        observed_for: 60.0,
        ever_consumed: true,
        arrival_rate: Some(rate.into()),
        completion_rate: Some(rate.into()),
        service: Some(ServiceModel {
            mean: 8.0 / f64::from(rate),
            spread: 0.3,
            concurrency: 1.0,
            prefetch: 1.0,
        }),
        busy: Some(8.0),
        new_critical_times: (0..rate / 4).map(time).collect(),
        ..Metrics::default()
    };
    let mut times = Vec::with_capacity(3 * AN_HOUR as usize);
    let (before, mut most) = (HELD.load(Relaxed), 0);
    let (mut scaler, mut workers) = (PoolScaler::new(policy), 10);
    for index in 0..3 * AN_HOUR {
        let since = INTERVAL * index;
        let now =
            Now { time: Time::START + since.as_secs_f64(), wall: DateTime::UNIX_EPOCH + since };
        (metrics.ready, metrics.consuming) = ((index % 40).into(), workers);
        let fleet = Fleet { running: workers, containers: workers, ..Fleet::default() };
        let start = Instant::now();
        workers = black_box(scaler.decide(&DecisionInput::new(now, fleet, Some(&metrics)))).desired;
        times.push(start.elapsed());
        most = most.max(HELD.load(Relaxed).saturating_sub(before));
    }
    (times.split_off(AN_HOUR as usize), most)
}
