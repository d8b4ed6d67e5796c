//! The leader fails while a pool is at work, and a standby takes over.

use serde_json::Value;

use crate::support::*;

const MAX: usize = 4;

fn start(rig: &Rig, state: &str, role: &str) -> Daemon {
    let mut command = rig.command("run");
    command.args(["--state-dir", state]);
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
