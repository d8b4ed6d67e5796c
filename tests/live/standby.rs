//! Two instances of one project, and several brokers in one file.

use serde_json::json;

use crate::support::*;

#[test]
fn a_second_instance_stands_by_and_takes_over_with_the_pause_and_what_it_has_learned() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let mut leader = rig.run(&queue, "--sla 5s --max 3");
    leader.until_role("leader");
    let standby = rig.run(&queue, "--sla 5s --max 3 --state-dir elsewhere");
    standby.until_role("standby");
    assert!(rig.tell(&standby, "status").stdout.contains("stands by"));

    queue.send(20, ms(200));
    queue.all_done_once();
    standby.until("it has learned", |pool| pool.service_time.is_some());
    assert_eq!(standby.status()["pools"][0]["min"], 0);
    assert!(!standby.log().contains("from="), "the standby has scaled");
    assert!(rig.queuepace("down", &rig.flags(&queue, "--sla 5s")).stderr.contains("stop it first"));

    rig.ask(&standby, "scale orders 0 --for 1h --state-dir elsewhere");
    eventually("the leader obeys", || rig.workers().is_empty());
    let forged =
        json!({ "from": 1, "leads": true, "pools": [], "holds": { "orders": { "at": i64::MAX } } });
    let peers = format!("queuepace.peers.{}", rig.project);
    // Unsigned, as another user's would be. If it were heard, no pause could follow.
    queue.publish(&peers, "", forged.to_string().as_bytes(), <_>::default());
    rig.ask(&leader, "pause");
    let paused = json!({ "workers": null, "until": null, "above_max": false });
    eventually("the standby knows", || standby.status()["pools"][0]["hold"] == paused);
    leader.stop("KILL");
    standby.until_role("leader");

    queue.send(5, ms(10));
    throughout(secs(3), "the pause holds", || rig.workers().is_empty());
    rig.ask(&standby, "resume --state-dir elsewhere");
    queue.all_done_once();
}

#[test]
fn a_standby_passes_a_pushed_value_on_and_warns_of_a_pool_that_the_leader_lacks() {
    let rig = Rig::new();
    let (orders, refunds) = (rig.queue("orders"), rig.queue("refunds"));
    let rule = "max = 2\ntrack = [{ metric = 'load', target = 1, window = '1s' }]";
    let common = format!(
        "http.token = 'a-token-for-both'\nmetrics.load.push = {{}}\n{}",
        rig.pool(&orders, rule, "")
    );
    let start = |name: &str, pools: &str, role| {
        let mut command = rig.command("run");
        command.arg("--config").arg(rig.write(name, pools));
        let queuepace = rig.start(command);
        queuepace.until_role(role);
        queuepace
    };
    let leader = start("leader.toml", &common, "leader");
    let standby =
        start("standby.toml", &(common + &rig.pool(&refunds, "sla = '5s'", "")), "standby");

    let warnings = || standby.status()["warnings"].to_string();
    eventually("it warns", || warnings().contains("nobody scales pool `refunds`"));
    let push = || http().put(format!("{}/api/v1/metrics/load", standby.url)).body("50");
    let answer = block_on(async { push().bearer_auth("a-token-for-both").send().await });
    assert_eq!(answer.unwrap().status(), 204);

    leader.until("it scales on the value", |pool| pool.desires_at_least(1));
}

#[test]
fn a_user_who_may_not_take_the_lock_acts_alone_and_says_so() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let user = &rig.project;
    rig.broker.put(&format!("users/{user}"), json!({ "password": PASSWORD, "tags": "monitoring" }));
    let narrow = json!({ "configure": "^orders$", "write": "", "read": "" });
    rig.broker.put(&format!("permissions/{}/{user}", rig.escaped_vhost()), narrow);
    let url = rig.url().replacen(USER, user, 1);
    let queuepace = rig.run(&queue, &format!("--sla 5s --broker {url}"));

    queue.send(1, ms(10));

    queue.all_done_once();
    queuepace.until_role("alone");
    assert!(queuepace.status()["warnings"].to_string().contains("without the leader lock"));
}

#[test]
fn pools_on_two_vhosts_share_a_limit_and_a_lost_broker_holds_up_no_other() {
    let (rig, other) = (Rig::new(), Rig::new());
    let (here, there) = (rig.queue("orders"), other.queue("orders"));
    let named = |queue, name: &str, keys| {
        let keys = format!("queue = 'orders'\nsla = '5s'\n{keys}");
        rig.pool(queue, &keys, "").replace("[pools.\"orders\"]", &format!("[pools.{name}]"))
    };
    let queuepace = rig.run_file(&format!(
        "[limits]\nmax_workers = 3\n[brokers.eu]\nurl = {:?}\n[brokers.gone]\nurl = {:?}\n{}{}{}",
        other.url(),
        rig.url() + "-that-is-not-there",
        named(&here, "here", ""),
        named(&there, "there", "broker = 'eu'"),
        named(&here, "lost", "broker = 'gone'"),
    ));
    queuepace.until_pool("lost", "it is warned of", |pool| pool.warns("refused vhost"));

    there.send(40, ms(500));
    let busy = queuepace.until_pool("there", "it works", |pool| pool.workers.running > 0);
    assert!(!busy.warns("vhost"));
    assert_eq!(queuepace.until_pool("here", "it is idle", |_| true).desired, Some(0));
    here.send(10, ms(500));

    throughout(secs(5), "the limit holds", || rig.workers().len() <= 3);
    here.all_done_once();
    there.all_done_once();
}
