//! What every kind of worker must do. The clusters run it from their own tests.

use std::process::Command;
use std::thread::{Scope, scope};

use itertools::Itertools;

use crate::support::*;

/// This rule scales in quickly, because these tests are not about when a pool scales in.
pub const POLICY: &str = "min = 0\nmax = 4\n\
    track = [{ metric = 'backlog_per_worker', target = 1, scale_in_after = '2s' }]";

/// The workers of the queue `orders`, deployed with their engine's defaults.
pub trait Kind {
    /// The pool's line that names them.
    fn workers(&self) -> String;

    /// How many run, draining ones included, as the engine itself tells.
    fn running(&self) -> usize;

    fn queuepace(&self, subcommand: &str) -> Command;

    /// Stops or starts them as an operator would. Returns false if there is no such service.
    fn switch(&self, on: bool) -> bool;
}

/// Jobs are done once each by no more than `max` workers, whatever happens to the count or to
/// queuepace; the pool returns to zero; the operator is obeyed; and `down` undoes it all.
pub fn holds_for(kind: &impl Kind, rig: &Rig, queue: &Queue) {
    rig.write_settings(&format!("[pools.orders]\n{POLICY}\n{}", kind.workers()));
    let had = usize::from(kind.switch(true));
    eventually("the service is up", || kind.running() == had);
    output(&mut kind.queuepace("check"));
    let mut queuepace = rig.start(kind.queuepace("run"));
    eventually("an idle pool falls to zero", || kind.running() == 0);

    // Longer than any engine's grace period, and in hand for as long as the workers are seen.
    queue.send(1, secs(60));
    queuepace.until("a worker has the long job", |pool| pool.in_flight == Some(1.0));
    queuepace.stop("KILL");
    let mut queuepace = rig.start(kind.queuepace("run"));
    queuepace.until("the worker is adopted", |pool| pool.workers.running == 1);
    queue.send(24, ms(500));
    eventually("the pool has grown, and done the short jobs", || {
        assert!(kind.running() <= 4, "more workers than max");
        queue.records().len() >= 24
    });
    assert_eq!(rig.tell(&queuepace, "scale orders 0 --for 10m").code, Some(0));
    let records = queue.all_done_once();
    assert!(records.iter().map(|record| &record.host).unique().count() > 1);
    queuepace.until_idle();
    assert_eq!(rig.tell(&queuepace, "resume orders").code, Some(0));
    eventually("the pool is back at zero", || kind.running() == 0);

    if had > 0 {
        assert_eq!(rig.tell(&queuepace, "scale orders 1 --for 10m").code, Some(0));
        queuepace.until("one runs", |pool| pool.workers.running == 1 && queue.consumers() == 1);
        kind.switch(false);
        eventually("the operator has stopped it", || kind.running() == 0);
        queuepace.stop("TERM");
        queuepace = rig.start(kind.queuepace("run"));
        assert_eq!(rig.tell(&queuepace, "resume orders").code, Some(0));
        queue.send(1, ms(1));
        queuepace.until("the message is seen", |pool| pool.ready == Some(1.0));
        throughout(secs(5), "it stays stopped", || kind.running() == 0);
        kind.switch(true);
        queue.all_done_once();
        eventually("it is scaled again", || kind.running() == 0);
    }

    queuepace.stop("TERM");
    output(&mut kind.queuepace("down"));
    eventually("it is as it was before queuepace", || kind.running() == had);
}

/// From zero, for a pool of the examples: `replicas` is its count, and `running` its workers.
pub fn a_burst_keeps_its_sla_and_a_long_job_survives(
    queue: &Queue,
    replicas: impl Fn() -> u32,
    running: impl Fn() -> usize,
) {
    eventually("the pool is at zero", || replicas() == 0 && running() == 0);
    // The first outlasts the burst.
    queue.send(1, secs(100));
    queue.send(120, secs(1));
    let mut peak = 0;
    eventually("the pool grows, and shrinks again", || {
        let count = replicas();
        peak = peak.max(count);
        count < peak && queue.records().len() >= 120
    });
    assert_eq!(queue.records().len(), 120, "the long job was over before the scale-in");
    let p95 = percentile(&queue.all_done_once(), 95);
    assert!(p95 < 60.0, "the SLA is 60 s, and p95 is {p95} s");
    eventually("the pool is back at zero", || replicas() == 0 && running() == 0);
}

/// Runs a part of a cluster's test beside the others, under its own name.
pub fn beside<'a>(scope: &'a Scope<'a, '_>, name: &str, part: impl FnOnce() + Send + 'a) {
    std::thread::Builder::new().name(name.into()).spawn_scoped(scope, part).unwrap();
}

struct Image<'a>(&'a Rig, &'a Queue);

impl Kind for Image<'_> {
    fn workers(&self) -> String {
        self.0.pool(self.1, "", "").lines().last().unwrap().into()
    }

    fn running(&self) -> usize {
        self.0.workers().len()
    }

    fn queuepace(&self, subcommand: &str) -> Command {
        self.0.command(subcommand)
    }

    fn switch(&self, _: bool) -> bool {
        false
    }
}

struct Service<'a>(&'a Rig, Compose<'a>);

impl Kind for Service<'_> {
    fn workers(&self) -> String {
        "compose = { service = 'worker' }".into()
    }

    fn running(&self) -> usize {
        self.1.running("worker").len()
    }

    fn queuepace(&self, subcommand: &str) -> Command {
        self.0.command(subcommand)
    }

    fn switch(&self, on: bool) -> bool {
        self.1.run(if on { "up --detach" } else { "stop" });
        true
    }
}

#[test]
fn the_contract_holds_for_an_image_and_for_a_compose_service() {
    scope(|scope| {
        beside(scope, "image", || {
            let rig = Rig::new();
            let queue = rig.queue("orders");
            holds_for(&Image(&rig, &queue), &rig, &queue);
        });
        beside(scope, "compose", || {
            let rig = Rig::new();
            let queue = rig.queue("orders");
            let worker = serde_json::json!({
                "image": images::worker(),
                "network_mode": rig.broker.network,
                "environment": queue.worker_env(),
            });
            let compose = rig.compose("v5", &format!("services:\n  worker: {worker}"));
            holds_for(&Service(&rig, compose), &rig, &queue);
        });
    });
}
