//! A cluster of three nodes.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use axum::{Router, http::Uri};
use itertools::Itertools;
use serde_json::json;

use crate::support::*;

/// The queue's leader is on `node`, wherever the rig's own connection is.
fn queue_on(node: &Broker, rig: &Rig, name: &str, kind: &str) -> Queue {
    let queue = json!({ "durable": true, "arguments": { "x-queue-type": kind } });
    node.put(&format!("queues/{}/{name}", rig.vhost), queue);
    rig.undeclared_queue(name)
}

fn url_of_all(rig: &Rig, nodes: &[Arc<Broker>]) -> String {
    let hosts = nodes.iter().map(|node| node.address).join(",");
    rig.url().replace(&rig.broker.address.to_string(), &hosts)
}

/// Passes each request to the next node's Prometheus plugin.
fn load_balancer(nodes: &[Arc<Broker>; 3]) -> String {
    let (hosts, turn) = (nodes.each_ref().map(|node| node.address), Arc::new(AtomicUsize::new(0)));
    let address = serve(Router::new().fallback(async move |uri: Uri| {
        let host = hosts[turn.fetch_add(1, Relaxed) % 3];
        let text =
            async { http().get(format!("http://{host}:15692{uri}")).send().await?.text().await };
        text.await.unwrap_or_default()
    }));
    format!("http://{address}")
}

#[test]
fn the_counts_of_all_nodes_add_up_and_a_node_that_goes_and_returns_is_no_work() {
    // A frozen node is given up after this many seconds.
    let nodes = Broker::cluster("net_ticktime = 10");
    let rig = Rig::on(nodes[1].clone());
    let queues = ["classic", "quorum"].map(|kind| queue_on(&nodes[0], &rig, kind, kind));
    for (queue, node) in queues.iter().cartesian_product(&nodes[1..]) {
        let url = format!("--env=AMQP_URL={}", rig.url_at("amqp", node.address));
        rig.start_worker(queue, &[&url]);
    }
    // Totals that would be a great burst if they were taken for new.
    for queue in &queues {
        eventually("both workers consume", || queue.consumers() == 2);
        queue.send(1000, ms(0));
        eventually("they are done", || queue.ready() == 0);
    }
    rig.write_settings(&String::from_iter(queues.iter().map(|it| rig.pool(it, "sla = '1m'", ""))));
    let all = url_of_all(&rig, &nodes);
    let ways = [
        (format!("--broker {all}"), true),
        (format!("--broker {all} --management-url off"), true),
        (format!("--broker {}", rig.url()), false),
        (format!("--broker {all} --prometheus-url {}", load_balancer(&nodes)), false),
    ];
    let watchers = ways.map(|(flags, is_whole)| {
        let flags = Vec::from_iter(flags.split(' '));
        let notes = rig.queuepace("check", &flags).stdout;
        assert_eq!(notes.contains("only its own share"), !is_whole, "{notes}");
        let mut command = rig.command("run");
        command.args(flags).args(["--dry-run", "--state-dir", &rand::random::<u32>().to_string()]);
        rig.start(command)
    });
    let pools = || watchers.iter().flat_map(Daemon::pools);
    let rates = || pools().flat_map(|pool| [pool.arrival_rate, pool.completion_rate]);

    // Each queue gets up to 10 a second, and each of its workers' nodes counts half of that.
    let mut rounds = vec![Instant::now()];
    eventually("all see the whole", || {
        queues.iter().for_each(|queue| queue.send(2, ms(10)));
        rounds.push(Instant::now());
        let Some([first, ..]) = rounds.last_chunk::<41>() else { return false };
        let sent = 2.0 * 40.0 / first.elapsed().as_secs_f64();
        rates().all(|rate| rate.is_some_and(|rate| (0.75..1.35).contains(&(rate / sent))))
    });
    queues.iter().for_each(|queue| queue.send(2, secs(600)));
    eventually("all see both jobs held", || pools().all(|pool| pool.in_flight == Some(2.0)));

    let is_calm = || {
        let highest = rates().flatten().fold(0.0, f64::max);
        assert!(highest < 15.0, "{highest} a second were seen");
        true
    };
    docker(&["pause", &nodes[2].container.0]);
    eventually("the node is given up", || is_calm() && nodes[1].running_nodes() == 2);
    throughout(secs(12), "its loss is no work", is_calm);
    docker(&["unpause", &nodes[2].container.0]);
    eventually("the node is back", || is_calm() && nodes[1].running_nodes() == 3);
    throughout(secs(12), "its return is no work", is_calm);
}

#[test]
fn with_the_node_of_the_lock_and_of_two_queues_killed_no_work_is_lost_and_scaling_goes_on() {
    const MAX: usize = 3;
    const ONE_LEADS: &str = r#""leader" "standby""#;
    let nodes = Broker::cluster("");
    let rig = Rig::on(nodes[2].clone());
    let [moves, stays] = ["quorum", "classic"].map(|kind| queue_on(&nodes[0], &rig, kind, kind));
    let checker = Checker::start(&rig, &moves, MAX);
    let pools =
        rig.pool(&moves, &Checker::keys(MAX), "") + &rig.pool(&stays, &Checker::keys(1), "");
    rig.write_settings(&pools);
    let instance = |state, role| {
        let mut command = rig.command("run");
        command.args(["--broker", &url_of_all(&rig, &nodes), "--state-dir", state]);
        let instance = rig.start(command);
        instance.until_role(role);
        instance
    };
    let instances = [instance("first", "leader"), instance("second", "standby")];
    assert!(instances[0].log().contains(&format!("broker=amqp://{}:", nodes[0].address)));
    let roles = || instances.iter().map(|it| it.status()["role"].to_string()).sorted().join(" ");
    let workers_of_classic = || {
        Container::running(&[&format!("label={}", rig.labels()[1]), "label=queuepace.pool=classic"])
    };
    stays.send(1, secs(600));
    eventually("the long job is taken", || stays.consumers() == 1 && stays.ready() == 0);
    let busy = workers_of_classic();

    checker.under_load(|| {
        docker(&["kill", &nodes[0].container.0]);
        for instance in &instances {
            instance.until_pool("classic", "it is unknown", |it| it.warns("node seems to be down"));
            instance.until_pool("quorum", "it is seen", |pool| {
                pool.completion_rate.is_some_and(|value| value > 1.0)
            });
        }
        eventually("one of them leads", || roles() == ONE_LEADS);
    });

    checker.finish();
    for instance in &instances {
        let pool = instance.until_pool("classic", "it is listed", |_| true);
        assert!(pool.backlog.is_none() && !instance.log().contains("does not exist"), "{pool:?}");
    }
    assert_eq!(workers_of_classic(), busy);

    // The node frees the first lock as it starts, and the job that was in hand is there again.
    docker(&["start", &nodes[0].container.0]);
    for instance in &instances {
        instance.until_pool("classic", "it is seen again", |pool| {
            pool.backlog.is_some_and(|value| value > 0.0)
        });
    }
    eventually("one of them leads", || roles() == ONE_LEADS);
    throughout(secs(3), "and only one", || roles() == ONE_LEADS);
}
