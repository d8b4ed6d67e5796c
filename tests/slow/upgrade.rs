//! The present build takes over from queuepace 0.1, on the same state folder and under load.

use std::process::Command;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread;
use std::time::Duration;

use serde_json::Value;

use crate::support::*;

/// The load keeps about one worker busy.
const SEND_INTERVAL: Duration = ms(250);
const WORK: Duration = ms(300);
/// Workers of another version are replaced as soon as the broker has been read, well within this.
const REPLACEMENT_WATCH: Duration = secs(15);

/// Every setting here is part of the containers' version hash.
const ORDERS_CONTAINER: &str = r#"
    command = ["worker", "--prefetch", "1"]
    env = { GREETING = 'grüß "dich" \' }
    cpus = 0.5
    memory = "128m"
    sizes = [{ weight = 1 }, { weight = 2, env = { SIZE = "large" }, cpus = 1, memory = "256m" }]
"#;

#[test]
fn an_upgrade_from_0_1_keeps_the_workers_the_pause_the_history_and_what_was_learned() {
    let old_program = output(&mut Command::new(format!("{ROOT}/scripts/build-0.1")));
    let rig = Rig::new();
    let orders = rig.queue("orders");
    let mail = rig.queue("mail");
    // The worker count of `orders` is fixed, so only the upgrade could start or stop a container.
    let orders_pool = rig.pool(&orders, "sla = '10s'\nmin = 3\nmax = 3", ORDERS_CONTAINER);
    let mail_pool = rig.pool(&mail, "sla = '10s'\nmax = 1", "");
    rig.write_settings(&(orders_pool + &mail_pool));

    let mut old = rig.start(with_program(&rig.command("run"), &old_program));
    old.until_pool("orders", "its workers run", |pool| pool.workers.running == 3);

    let new = under_load(&orders, || {
        // Without a worker, `mail` cannot learn its figures again after the upgrade.
        mail.send(20, WORK);
        mail.all_done_once();
        old.until_pool("mail", "it has learned", has_learned);
        rig.ask(&old, "scale mail 0 --for 1h");
        eventually("only the two sizes of `orders` are left", || rig.containers().len() == 2);
        rig.ask(&old, "pause mail");
        mail.send(5, WORK);
        eventually("the pause is in the history", || {
            events(&old).iter().any(|event| event["reasons"][0] == "paused until resumed")
        });

        let workers = rig.workers();
        let start_times = start_times_of(&workers);
        let old_orders = old.until_pool("orders", "it has learned", has_learned);
        let old_mail = old.until_pool("mail", "its jobs wait", |pool| pool.ready == Some(5.0));
        let old_hold = hold_of_mail(&old);
        let old_events = events(&old);
        let mut old_points = points_of_orders(&old);
        // The latest step may not be complete.
        old_points.pop();
        assert!(old_hold.is_object(), "{old_hold}");
        assert!(old_events.iter().any(|event| event["kind"] == "scale"), "{old_events:?}");
        assert!(old_points.iter().any(|point| point["arrived"] != 0), "{old_points:?}");

        assert_eq!(old.stop("TERM"), Some(0));
        let new = rig.start(rig.command("run"));

        let new_orders = new.until_pool("orders", "its first decision", has_decided);
        let new_mail = new.until_pool("mail", "its first decision", has_decided);
        assert_same_figures(&old_orders, &new_orders, 0.25);
        assert_same_figures(&old_mail, &new_mail, 0.01);

        new.until_role("leader");
        let finished_before = orders.records().len();
        throughout(REPLACEMENT_WATCH, "no container comes or goes", || rig.containers() == workers);
        assert_eq!(rig.workers(), workers);
        assert_eq!(start_times_of(&workers), start_times, "a worker was restarted");
        assert!(orders.records().len() > finished_before, "the workers have stopped consuming");
        let counts = new.until_pool("orders", "a decision", has_decided).workers;
        assert_eq!([counts.running, counts.starting, counts.draining], [3, 0, 0]);

        assert_eq!(hold_of_mail(&new), old_hold);
        assert_eq!(mail.ready(), 5);

        let new_events = events(&new);
        let new_points = points_of_orders(&new);
        assert!(new_events.starts_with(&old_events), "{old_events:#?} became {new_events:#?}");
        assert!(new_points.starts_with(&old_points), "{old_points:#?} became {new_points:#?}");
        assert!(new_points.len() > old_points.len() + 2, "the series does not go on");
        new
    });

    rig.ask(&new, "resume mail");
    mail.all_done_once();
    orders.all_done_once();
}

/// The same command, run with another program.
fn with_program(command: &Command, program: &str) -> Command {
    let mut copy = Command::new(program);
    copy.args(command.get_args()).current_dir(command.get_current_dir().unwrap());
    for (name, value) in command.get_envs() {
        copy.env(name, value.unwrap());
    }
    copy
}

/// Sends jobs to `queue` for as long as `steps` runs.
fn under_load<T>(queue: &Queue, steps: impl FnOnce() -> T) -> T {
    let (running, stopped) = channel::<()>();
    thread::scope(|scope| {
        scope.spawn(move || {
            while stopped.recv_timeout(SEND_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                queue.send(1, WORK);
            }
        });
        // Dropped on a panic too, which ends the sender.
        let _running = running;
        steps()
    })
}

fn has_learned(pool: &Pool) -> bool {
    pool.service_time.is_some() && pool.startup_time.is_some()
}

fn has_decided(pool: &Pool) -> bool {
    pool.backlog.is_some() && pool.desired.is_some()
}

/// The service time may differ by the share `tolerance`, because it follows the jobs that finish.
#[track_caller]
fn assert_same_figures(old: &Pool, new: &Pool, tolerance: f64) {
    assert!(has_learned(new), "the learned figures are lost: {new:?}");
    let service_change = new.service_time.unwrap() / old.service_time.unwrap() - 1.0;
    let startup_change = new.startup_time.unwrap() - old.startup_time.unwrap();
    assert!(service_change.abs() <= tolerance, "{old:?} became {new:?}");
    assert!(startup_change.abs() < 1e-6, "{old:?} became {new:?}");
}

fn start_times_of(workers: &[Container]) -> Vec<Value> {
    workers.iter().map(|worker| worker.inspect()["State"]["StartedAt"].take()).collect()
}

fn hold_of_mail(queuepace: &Daemon) -> Value {
    let pools = list(queuepace, "/api/v1/pools", "pools");
    pools.into_iter().find(|pool| pool["name"] == "mail").unwrap()["hold"].take()
}

fn events(queuepace: &Daemon) -> Vec<Value> {
    list(queuepace, "/api/v1/history?limit=5000", "events")
}

/// For a range this short, the API gives the stored steps of 2 s.
fn points_of_orders(queuepace: &Daemon) -> Vec<Value> {
    list(queuepace, "/api/v1/pools/orders/series?since=10m", "points")
}

/// The list under `key` in the API's answer.
fn list(queuepace: &Daemon, path: &str, key: &str) -> Vec<Value> {
    let body = queuepace.get(path).unwrap_or_else(|| panic!("GET {path} failed"));
    let mut answer: Value = serde_json::from_str(&body).unwrap();
    serde_json::from_value(answer[key].take()).unwrap()
}
