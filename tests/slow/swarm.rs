//! A real swarm of three engines.

use std::process::Command;
use std::thread::scope;

use serde_json::{Value, json};

use crate::contract::{self, Kind, POLICY, beside};
use crate::support::*;

#[test]
fn on_a_swarm() {
    let swarm = &Swarm::start();
    let rig = Rig::new();
    let (queue, stack) = (rig.queue("orders"), Stack { swarm, rig: &rig });
    swarm.deploy(&rig, &example("swarm/stack.yml", &queue));
    scope(|scope| {
        beside(scope, "example", || {
            let replicas = || swarm.replicas(&stack.name("worker"));
            contract::a_burst_keeps_its_sla_and_a_long_job_survives(&queue, replicas, || {
                stack.running()
            });
        });
        beside(scope, "contract", || {
            let rig = Rig::new();
            let queue = rig.queue("orders");
            let stack = Stack { swarm, rig: &rig };
            stack.deploy(json!({ "worker": service(&queue, json!({})) }));
            contract::holds_for(&stack, &rig, &queue);
        });
        beside(scope, "bad input, labels", || {
            bad_input_gets_its_remedy_and_other_pools_go_on(swarm);
            scaling_restarts_no_task_and_survives_a_deploy(swarm);
        });
    });
    a_node_that_is_lost_in_mid_burst_loses_no_message(&stack, &queue);
}

struct Stack<'a> {
    swarm: &'a Swarm,
    rig: &'a Rig,
}

impl Stack<'_> {
    fn deploy(&self, services: Value) {
        self.swarm.deploy(self.rig, &json!({ "version": "3.8", "services": services }).to_string());
    }

    fn name(&self, service: &str) -> String {
        format!("{}_{service}", self.rig.project)
    }
}

fn service(queue: &Queue, deploy: Value) -> Value {
    json!({ "image": images::worker(), "environment": queue.worker_env(), "deploy": deploy })
}

impl Kind for Stack<'_> {
    fn workers(&self) -> String {
        format!("swarm = {{ service = '{}' }}", self.name("worker"))
    }

    fn running(&self) -> usize {
        self.swarm.all_containers(&self.name("worker")).len()
    }

    fn queuepace(&self, subcommand: &str) -> Command {
        let mut command = self.rig.command(subcommand);
        command.env("DOCKER_HOST", self.swarm.host(0));
        command
    }

    fn switch(&self, on: bool) -> bool {
        self.swarm.docker(&format!("service scale -d {}={}", self.name("worker"), u8::from(on)));
        true
    }
}

fn a_node_that_is_lost_in_mid_burst_loses_no_message(stack: &Stack, queue: &Queue) {
    let (swarm, worker) = (stack.swarm, stack.name("worker"));
    queue.send(120, secs(1));
    let node = wait_for("a worker node has finished a job", || {
        let hosts = Vec::from_iter(queue.records().into_iter().map(|record| record.host));
        (1..3).find(|node| swarm.containers(*node, &worker).iter().any(|id| hosts.contains(id)))
    });
    swarm.lose(node);
    let records = queue.all_done();
    assert!(records.iter().any(|record| record.redelivered), "the node held no job");
    eventually("the pool is back at zero", || {
        swarm.replicas(&worker) == 0 && queue.consumers() == 0
    });
}

fn scaling_restarts_no_task_and_survives_a_deploy(swarm: &Swarm) {
    let rig = Rig::new();
    let (queue, stack) = (rig.queue("orders"), Stack { swarm, rig: &rig });
    let labels =
        json!({ "queuepace.queue": "orders", "queuepace.sla": "1m", "queuepace.min": "3" });
    let mut services = json!({ "worker": service(&queue, json!({ "labels": labels })) });
    // Zeros and empty lists, which must go back to Swarm as they came.
    services["worker"]["healthcheck"] = json!({ "disable": true });
    services["worker"]["deploy"]["restart_policy"] = json!({ "delay": "0s", "max_attempts": 0 });
    stack.deploy(services.clone());
    let worker = stack.name("worker");
    let first = wait_for("the first task runs", || swarm.all_containers(&worker).pop());

    let queuepace = rig.start(stack.queuepace("run"));
    queuepace.until_pool("worker", "three run", |pool| pool.workers.running == 3);
    throughout(secs(8), "the first task lives", || swarm.all_containers(&worker).contains(&first));

    services["worker"]["deploy"]["replicas"] = 0.into();
    stack.deploy(services.clone());
    eventually("the first task is gone", || !swarm.all_containers(&worker).contains(&first));
    queue.send(3, secs(25));
    eventually("three have a job", || queue.consumers() == 3 && queue.ready() == 0);
    assert_eq!(rig.tell(&queuepace, "scale worker 1 --for 10m").code, Some(0));
    queuepace.until("it says why it waits", |pool| pool.warns("set stop_grace_period"));
    queue.all_done_once();
    eventually("it falls once they are idle", || swarm.replicas(&worker) == 1);

    swarm.docker(&format!("service update --detach --args nothing {worker}"));
    queuepace.until("the update has failed", |pool| pool.warns("is paused"));
    assert_eq!(rig.tell(&queuepace, "resume worker").code, Some(0));
    throughout(secs(4), "the update stays paused", || swarm.replicas(&worker) == 1);
    swarm.docker(&format!("service rollback --detach {worker}"));
    eventually("the old version is scaled again", || queue.consumers() == 3);
    swarm.docker(&format!("stack rm {}", rig.project));
}

fn bad_input_gets_its_remedy_and_other_pools_go_on(swarm: &Swarm) {
    let rig = Rig::new();
    let (queue, stack) = (rig.queue("orders"), Stack { swarm, rig: &rig });
    let nowhere = json!({ "constraints": ["node.hostname == nowhere"] });
    let other = rig.queue("other");
    stack.deploy(json!({
        "worker": service(&queue, json!({ "replicas": 2 })),
        "global": service(&other, json!({ "mode": "global", "placement": nowhere })),
        "unplaced": service(&other, json!({ "placement": nowhere })),
    }));
    let pool = |name: &str, keys: &str| {
        format!("[pools.{name}]\nqueue = 'other'\n{keys}\nswarm.service = '{}'\n", stack.name(name))
    };
    let bad = pool("work", "sla = '1m'")
        + &pool("global", "sla = '1m'")
        + &pool("unplaced", "track = [{ metric = 'cpu', target = 50 }]");
    rig.write_settings(&format!("{bad}[pools.orders]\n{POLICY}\n{}", stack.workers()));
    let remedies = [
        ("work", "docker service ls"),
        ("global", "mode: replicated"),
        ("unplaced", "no suitable node"),
        ("unplaced", "rate(container_cpu_usage_seconds_total{"),
    ];

    let queuepace = rig.start(stack.queuepace("run"));
    for (name, remedy) in remedies {
        let pool = queuepace.until_pool(name, remedy, |pool| pool.warns(remedy));
        assert_eq!(pool.workers.starting, 0);
    }
    let check = Outcome::of(&mut stack.queuepace("check"));
    assert_eq!(check.code, Some(1));
    for remedy in remedies.map(|it| it.1).into_iter().chain(["killed 10 s after its stop signal"]) {
        assert!(check.text().contains(remedy), "{remedy} is not in {check:?}");
    }
    let on_worker = Outcome::of(stack.queuepace("check").env("DOCKER_HOST", swarm.host(1)));
    assert!(on_worker.stderr.contains("node.role == manager"), "{on_worker:?}");

    let worker = stack.name("worker");
    eventually("the good pool falls to zero", || swarm.replicas(&worker) == 0);
    rig.write_settings(&bad);
    eventually("a removed pool has the count that it had", || swarm.replicas(&worker) == 2);
    swarm.docker(&format!("stack rm {}", rig.project));
}
