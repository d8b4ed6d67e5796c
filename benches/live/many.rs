//! What many idle pools cost, and how soon a standby takes over.

use std::{thread::sleep, time::Instant};

use itertools::Itertools;
use lapin::options::QueueDeclareOptions;
use rand::random_range;

use crate::{peak_resident_megabytes, processor_seconds, support::*};

const WAKES: usize = 10;

/// Settings for this many pools at a 30 s SLA, and the queues of [`WAKES`] of them.
pub fn idle_pools(rig: &Rig, count: usize) -> (String, Vec<Queue>) {
    let step = count.div_ceil(WAKES);
    let queues = (0..count).step_by(step).map(|n| rig.queue(&format!("pool-{n}"))).collect_vec();
    let pool = |number: usize| {
        let (like, name) = (&queues[number / step], format!("pool-{number}"));
        if !number.is_multiple_of(step) {
            let durable = QueueDeclareOptions::durable();
            block_on(like.channel().queue_declare(name.as_str().into(), durable, <_>::default()))
                .unwrap();
        }
        rig.pool(like, "sla = '30s'", "").replace(&like.name, &name)
    };
    ((0..count).map(pool).join(""), queues)
}

pub fn pools() {
    println!(
        "| Pools | Memory | CPU | The broker's CPU, and without queuepace | Wake-up, median and worst |"
    );
    println!("|---|---|---|---|---|");
    for count in [100, 1000] {
        let rig = Rig::on(Broker::start());
        let (pools, queues) = idle_pools(&rig, count);
        sleep(secs(15));
        let broker = beam(&rig);
        let [alone] = share_of_a_core([broker], 20);
        let queuepace = rig.run_file(&pools);
        eventually("all are watched", || {
            queuepace.pools().iter().all(|it| it.backlog == Some(0.0))
        });
        sleep(secs(15));
        let [ours, theirs] = share_of_a_core([queuepace.pid(), broker], 60);
        let wakes = queues.iter().map(wake).sorted_by(f64::total_cmp).collect_vec();
        let (memory, median, worst) =
            (peak_resident_megabytes(queuepace.pid()), wakes[WAKES / 2], wakes[WAKES - 1]);
        println!(
            "| {count} | {memory:.0} MB | {ours:.1}% | {theirs:.0}%, {alone:.0}% | {median:.2} s, {worst:.2} s |"
        );
    }
}

/// From a message until its job is begun.
fn wake(queue: &Queue) -> f64 {
    sleep(ms(random_range(0..1000)));
    queue.send(1, ms(1));
    let job = &queue.all_done()[0];
    (job.started - job.sent) as f64 / 1000.0
}

fn beam(rig: &Rig) -> u32 {
    let table = docker(&["top", &rig.broker.container.0, "-o", "pid,comm"]);
    let line = table.lines().find(|line| line.contains("beam")).unwrap();
    line.split_whitespace().next().unwrap().parse().unwrap()
}

fn share_of_a_core<const N: usize>(pids: [u32; N], seconds: u64) -> [f64; N] {
    let before = pids.map(|pid| (pid, processor_seconds(pid)));
    sleep(secs(seconds));
    before.map(|(pid, before)| (processor_seconds(pid) - before) / seconds as f64 * 100.0)
}

pub fn takeover() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let mut leader = rig.run(&queue, "--sla 5s");
    leader.until_role("leader");
    for (signal, tries) in [("KILL", 10), ("STOP", 4)] {
        let mut time = |_| {
            let standby = rig.run(&queue, "--sla 5s");
            standby.until_role("standby");
            sleep(ms(random_range(1000..6000)));
            send_signal(signal, leader.pid());
            let start = Instant::now();
            standby.until_role("leader");
            leader = standby;
            start.elapsed().as_secs_f64()
        };
        let times = (0..tries).map(&mut time).sorted_by(f64::total_cmp).collect_vec();
        println!("SIG{signal}, {tries} tries: from {:.2} s to {:.2} s", times[0], times[tries - 1]);
    }
}
