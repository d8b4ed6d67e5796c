//! An operator takes over, or changes the settings.

use crate::support::*;

#[test]
fn a_pause_and_an_override_last_through_a_kill_and_cut_no_job_short() {
    let rig = Rig::new();
    let (queue, flags) = (rig.queue("orders"), "--sla 5s --max 2");
    let mut queuepace = rig.run(&queue, flags);
    queuepace.until_idle();
    for (line, remedy) in [
        ("scale orders 3 --for 1h", "--above-max"),
        ("scale orders 1 --for 5", "write 5s"),
        ("scale orders 1 --for 1y", "30d"),
        ("pause order", "no pool `order`"),
    ] {
        let outcome = rig.tell(&queuepace, line);
        assert!(outcome.code == Some(2) && outcome.stderr.contains(remedy), "{outcome:?}");
    }
    assert_eq!(rig.tell(&queuepace, "pause --token wrong").code, Some(1));

    rig.ask(&queuepace, "pause");
    queuepace.stop("KILL");
    queue.send(4, secs(6));
    let mut queuepace = rig.run(&queue, flags);
    queuepace.until("it is paused", |pool| pool.reasons.iter().any(|it| it.contains("paused")));
    throughout(secs(2), "no worker starts", || rig.workers().is_empty());

    rig.ask(&queuepace, "scale orders 3 --for 1h --above-max");
    queuepace.stop("KILL");
    let queuepace = rig.run(&queue, flags);
    eventually("three workers consume", || queue.consumers() == 3);
    rig.ask(&queuepace, "scale orders 0 --for 10s");
    eventually("all are drained", || rig.workers().is_empty());

    queue.send(1, ms(10));
    queue.all_done_once();
    let history = rig.tell(&queuepace, "history --kind operator").stdout;
    assert!(history.trim_end().ends_with("resumed, as the time is up"), "{history}");
}

#[test]
fn a_changed_file_is_taken_and_a_bad_one_leaves_the_old_settings() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let pool = |keys| rig.pool(&queue, &format!("sla = '5s'\n{keys}"), "");
    let queuepace = rig.run_file(&pool(""));
    queuepace.until_idle();
    let warnings = || queuepace.status()["warnings"].to_string();

    rig.write_settings(&pool("min = 1"));
    queuepace.until("the minimum holds", |pool| pool.workers.running == 1);
    rig.write_settings(&pool("mni = 2"));
    eventually("the mistake is shown", || warnings().contains("queuepace.toml:6"));
    rig.write_settings(&(pool("min = 2") + "[http]\ntoken = 'new'"));
    eventually("a restart is asked for", || warnings().contains("[http] cannot change"));
    rig.write("queuepace.toml", "");
    eventually("an empty file is refused", || warnings().contains("is empty"));
    assert_eq!(queuepace.pool().desired, Some(1));

    rig.write_settings(&pool("min = 1"));
    eventually("the warning is over", || warnings() == "[]");
    send_signal("HUP", queuepace.pid());
    eventually("SIGHUP reloads", || queuepace.log().matches("are reloaded").count() == 3);
}

#[test]
fn a_removed_pool_is_drained_even_if_queuepace_is_killed_or_was_down() {
    let rig = Rig::new();
    let queues = ["busy", "later", "stays"].map(|name| rig.queue(name));
    let pools = queues.each_ref().map(|queue| rig.pool(queue, "sla = '1m'\nmin = 1\nmax = 1", ""));
    let mut queuepace = rig.run_file(&pools.concat());
    eventually("all consume", || queues.iter().all(|queue| queue.consumers() == 1));

    queues[0].send(1, secs(8));
    rig.write_settings(&pools[1..].concat());
    eventually("the drain begins", || queuepace.status()["removed"][0] == "busy");
    queuepace.stop("KILL");
    let queuepace = rig.run_file(&pools[2]);

    queues[0].all_done_once();
    eventually("one container is left", || rig.containers().len() == 1);
    assert_eq!(queues.each_ref().map(Queue::consumers), [0, 0, 1]);
    eventually("the others are forgotten", || queuepace.status()["removed"][0].is_null());
}

#[test]
fn a_pool_whose_name_a_url_would_change_is_paused_alone() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let pool = rig.pool(&queue, "queue = 'orders'\nsla = '5s'", "");
    let pools = [".", "..", "orders"].map(|name| pool.replacen("orders", name, 1));
    let queuepace = rig.run_file(&pools.concat());
    let paused = || {
        let pools = queuepace.status()["pools"].take();
        Vec::from_iter(pools.as_array().unwrap().iter().map(|pool| !pool["hold"].is_null()))
    };

    for unknown in ["''", "'ord\ters'"] {
        assert_eq!(rig.tell(&queuepace, &format!("pause {unknown}")).code, Some(2));
    }
    rig.ask(&queuepace, "pause ..");
    assert_eq!(paused(), [false, true, false]);
    rig.ask(&queuepace, "pause .");
    rig.ask(&queuepace, "resume ..");
    assert_eq!(paused(), [true, false, false]);
}
