//! The leader fails while a pool is at work, and a standby takes over.

use std::time::Instant;

use serde_json::Value;

use crate::support::*;

const MAX: usize = 4;

fn start(rig: &Rig, state: &str, role: &str) -> Daemon {
    start_on(rig, None, state, role)
}

/// `engine` is a value for `DOCKER_HOST`.
fn start_on(rig: &Rig, engine: Option<&str>, state: &str, role: &str) -> Daemon {
    let mut command = rig.command("run");
    command.args(["--state-dir", state]).envs(engine.map(|engine| ("DOCKER_HOST", engine)));
    let queuepace = rig.start(command);
    queuepace.until_role(role);
    queuepace
}

#[test]
fn the_leader_is_killed_and_the_next_is_frozen_and_thawed() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let checker = Checker::start(&rig, &queue, MAX);
    rig.write_settings(&rig.pool(&queue, &Checker::keys(MAX), ""));
    let (mut first, second) = (start(&rig, "first", "leader"), start(&rig, "second", "standby"));

    checker.under_load(|| {
        checker.send(10, ms(900));
        first.stop("KILL");
        second.until_role("leader");
    });
    checker.settle();
    let third = start(&rig, "third", "standby");
    checker.under_load(|| {
        send_signal("STOP", second.pid());
        third.until_role("leader");
    });
    // The frozen one's last order was for workers, and there are none now.
    checker.settle();
    send_signal("CONT", second.pid());
    second.until_role("standby");
    throughout(secs(3), "the thawed one starts nothing", || checker.running().is_empty());

    checker.finish();
    assert!(third.log().contains("takes over") && second.log().matches("stands by").count() == 2);
}

#[test]
fn an_alarm_of_the_broker_costs_the_leader_neither_its_lock_nor_its_readings() {
    let rig = Rig::on(Broker::start());
    let queue = rig.queue("orders");
    rig.write_settings(&rig.pool(&queue, "sla = '5s'\nmax = 2", ""));
    let (leader, standby) = (start(&rig, "first", "leader"), start(&rig, "second", "standby"));
    rig.ask(&leader, "pause --state-dir first");
    queue.send(3, ms(10));

    let broker = &rig.broker.container.0;
    docker(&["exec", broker, "rabbitmqctl", "set_vm_memory_high_watermark", "0.0001"]);
    let warns = |words| standby.status()["warnings"].to_string().contains(words);
    eventually("the standby misses the leader's answers", || warns("does not answer"));
    rig.ask(&leader, "resume --state-dir first");

    eventually("the leader starts a worker", || !rig.workers().is_empty());
    assert_eq!([&leader, &standby].map(|it| it.status()["role"].take()), ["leader", "standby"]);
    docker(&["exec", broker, "rabbitmqctl", "set_vm_memory_high_watermark", "0.6"]);
    eventually("the resume gets through", || standby.status()["pools"][0]["hold"] == Value::Null);
    queue.all_done_once();
}

#[test]
fn the_workers_move_to_the_engine_of_a_new_leader_within_max() {
    let rig = Rig::new();
    let (queue, other_engine) = (rig.queue("orders"), SecondEngine::start(&rig));
    let checker = Checker::start(&rig, &queue, MAX);
    let settings = |min| {
        let keys = format!("min = {min}\n{}", Checker::keys(MAX));
        rig.write_settings(&rig.pool(&queue, &keys, "network = 'host'"))
    };
    settings(MAX);
    let mut first = start(&rig, "first", "leader");
    let second = start_on(&rig, Some(&other_engine.address), "second", "standby");

    let _restarted = checker.under_load(|| {
        second.until("the standby sees the workers", |pool| pool.workers.running == MAX as u32);
        first.stop("TERM");
        second.until_role("leader");
        throughout(secs(6), "the pool is at max", || other_engine.running() == 0);

        let (restarted, began) = (start(&rig, "first", "standby"), Instant::now());
        eventually("the workers have moved", || {
            // One host only gains workers and the other only loses them, so in this order no
            // worker is counted that has been replaced.
            let (new, old) = (other_engine.running(), rig.workers().len());
            assert!(new + old <= MAX, "{new} and {old} workers run");
            assert!(queue.consumers() as usize >= MAX - 1, "more than one worker is missing");
            new == MAX
        });
        eprintln!("the workers moved in {:.1?}", began.elapsed());
        restarted
    });

    settings(0);
    checker.settle();
    eventually("no worker runs", || other_engine.running() == 0);
    eventually("the standby has cleaned up", || checker.containers().is_empty());
    checker.check();
    assert_eq!(checker.with_event("start").len(), MAX, "the standby has started a worker");
}

#[test]
fn a_leader_without_its_engine_gives_way_only_to_a_standby_that_has_one() {
    let (rig, other_folder) = (Rig::new(), Rig::new());
    let queue = rig.queue("orders");
    let engines = [Proxy::of_engine(&rig), Proxy::of_engine(&other_folder)];
    let checker = Checker::start(&rig, &queue, MAX);
    rig.write_settings(&rig.pool(&queue, &Checker::keys(MAX), ""));
    let first = start_on(&rig, Some(&engines[0].address), "first", "leader");
    let second = start_on(&rig, Some(&engines[1].address), "second", "standby");
    first.until_idle();

    engines.iter().for_each(|engine| engine.fail(Fault::Gone));
    checker.send(10, ms(100));
    throughout(secs(20), "the leader stays", || first.status()["role"] == "leader");
    assert!(first.get("/healthz").is_some());
    engines[1].clear_fault();
    let began = Instant::now();
    second.until_role("leader");
    eprintln!("the standby took over in {:.1?}", began.elapsed());
    checker.settle();
    assert!(first.log().contains("steps down") && first.status()["role"] == "standby");

    // An engine that hangs is lost too.
    engines[0].clear_fault();
    engines[1].fail(Fault::Hang);
    first.until_role("leader");
    checker.finish();
}
