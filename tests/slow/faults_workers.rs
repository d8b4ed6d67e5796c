//! Workers die or misbehave, and the clock jumps, while a pool is at work.

use std::thread::sleep;

use chrono::{DateTime, Utc};
use serde_json::Value;

use crate::support::*;

const MAX: usize = 4;

#[test]
fn a_worker_is_killed_runs_out_of_memory_and_is_removed_by_hand() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let checker = Checker::start(&rig, &queue, MAX);
    let _queuepace = rig.run_file(&rig.pool(&queue, &Checker::keys(MAX), "memory = '48m'"));
    // Shared memory belongs to no process, so the kernel kills the largest, which is the worker.
    let hog = ["dd", "if=/dev/zero", "of=/dev/shm/hog", "bs=64k", "count=1000"];

    for (command, rest) in [(&["kill"][..], &[][..]), (&["exec", "-d"], &hog), (&["rm", "-f"], &[])]
    {
        checker.under_load(|| {
            // So that it is not about to be stopped anyway.
            checker.send(5 * MAX as u64, ms(900));
            eventually("the pool is full", || checker.unsignalled().len() == MAX);
            let victim = checker.victim();
            docker(&[command, &[&victim.0], rest].concat());
            eventually("it is cleared away", || !checker.containers().contains(&victim));
        });
    }

    assert!(!checker.with_event("oom").is_empty());
    checker.finish();
}

#[test]
fn workers_ignore_their_stop_signal() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let checker = Checker::start(&rig, &queue, MAX);
    let keys = format!("{}\ndrain_timeout = '5s'", Checker::keys(MAX));
    let queuepace =
        rig.run_file(&rig.pool(&queue, &keys, "command = 'test-awkward --on-signal ignore'"));
    checker.allow_kills();

    checker.under_load(|| {
        checker.send(3 * MAX as u64, ms(900));
        queuepace.until("it warns", |pool| pool.warns("ignores its stop signal"));
        sleep(secs(20));
    });

    checker.finish();
}

#[test]
fn the_wall_clock_jumps_an_hour_either_way() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let checker = Checker::start(&rig, &queue, MAX);
    rig.write_settings(&rig.pool(&queue, &format!("sla = '10s'\nmax = {MAX}"), "env.REPORT = 1"));
    let set_clock = |hours: i64| {
        let file = rig.folder().join("clock");
        std::fs::rename(rig.write("next", &format!("{hours:+}h")), &file).unwrap();
        file
    };
    let mut command = rig.command("run");
    command.env("LD_PRELOAD", tool("libfaketime")).env("FAKETIME_TIMESTAMP_FILE", set_clock(0));
    command.env("FAKETIME_CACHE_DURATION", "1").env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
    let queuepace = rig.start(command);
    let jump_to = |hours| {
        set_clock(hours);
        eventually("queuepace's clock has jumped", || {
            let status: Value =
                serde_json::from_str(&queuepace.get("/api/v1/pools").unwrap()).unwrap();
            let at: DateTime<Utc> = status["at"].as_str().unwrap().parse().unwrap();
            ((at - Utc::now()).num_minutes() - 60 * hours).abs() < 5
        });
    };

    checker.under_load(|| {
        rig.ask(&queuepace, "scale orders 3 --for 30m");
        checker.send(1, secs(20));
        for hours in [1, 0, -1] {
            jump_to(hours);
            throughout(secs(6), "the override and the measurements go on", || {
                let pool = queuepace.pool();
                let unmoved = |seconds: Option<f64>| seconds.is_some_and(|seconds| seconds < 600.0);
                unmoved(pool.p95()) && unmoved(pool.oldest_age) && pool.desired == Some(3)
            });
        }
        // A jump past drain_timeout, with the long job in a drain.
        checker.send(1, secs(15));
        rig.ask(&queuepace, "scale orders 0 --for 30m");
        queuepace.until("they drain", |pool| pool.workers.running == 0);
        jump_to(1);
        rig.ask(&queuepace, "resume orders");
    });
    jump_to(-1);

    checker.finish();
    assert!(!queuepace.pool().warns("history"), "{:?}", queuepace.pool());
}
