//! The log, the HTTP port and the state folder fail, and scaling goes on.

use std::fs;
use std::io::Read;
use std::net::TcpStream;
use std::process::Command;

use crate::support::*;

/// `queuepace run`, started by a shell after the commands in `prelude`.
fn run_after(rig: &Rig, queue: &Queue, prelude: &str) -> Daemon {
    let queuepace = rig.command("run");
    let mut shell = Command::new("sh");
    shell.args(["-ec", &format!("{prelude}\nexec \"$0\" run \"$@\""), images::BINARY]);
    shell.args(rig.flags(queue, "--sla 5s --max 2")).current_dir(rig.folder());
    shell.envs(queuepace.get_envs().filter_map(|(name, value)| Some((name, value?))));
    rig.start(shell)
}

#[track_caller]
fn assert_scales(rig: &Rig, queue: &Queue, queuepace: &Daemon) {
    queue.send(3, ms(10));
    queue.all_done_once();
    rig.scale_to_zero(queuepace, &queue.name);
}

#[test]
fn a_log_that_is_closed_full_too_large_or_blocked_stops_neither_scaling_nor_the_exit() {
    let blocked = "mkfifo pipe; exec 2<>pipe
                   dd if=/dev/zero of=pipe bs=4k oflag=nonblock 2>/dev/null || true";
    for (prelude, warning) in [
        ("mkfifo pipe; exec 3<>pipe 2>pipe 3<&-", Some("Broken pipe")),
        ("exec 2>/dev/full", Some("No space left")),
        ("truncate -s 64M big.log; exec 2>>big.log; ulimit -f 32768", Some("File too large")),
        // Its lines wait, and none is lost yet.
        (blocked, None),
    ] {
        let rig = Rig::new();
        let queue = rig.queue("orders");
        let mut queuepace = run_after(&rig, &queue, prelude);

        assert_scales(&rig, &queue, &queuepace);

        let warnings = queuepace.status()["warnings"].to_string();
        assert!(warning.map_or(warnings == "[]", |words| warnings.contains(words)), "{warnings}");
        assert_eq!(queuepace.stop("TERM"), Some(0), "{prelude}");
    }
}

#[test]
fn more_idle_connections_than_open_files_stop_nothing_and_are_closed() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let queuepace = run_after(&rig, &queue, "ulimit -n 1024");
    queuepace.until_idle();
    rlimit::increase_nofile_limit(4096).unwrap();

    let address = queuepace.url.trim_start_matches("http://");
    let idle = Vec::from_iter((0..1060).map(|_| TcpStream::connect(address).unwrap()));

    assert!(queuepace.get("/healthz").is_some());
    let open_files = fs::read_dir(format!("/proc/{}/fd", queuepace.pid())).unwrap().count();
    assert!(open_files < 320, "{open_files} files are open");
    assert_scales(&rig, &queue, &queuepace);
    for mut connection in idle {
        connection.set_read_timeout(Some(secs(30))).unwrap();
        connection.read_to_end(&mut Vec::new()).expect("the connection is not closed");
    }
}

#[test]
fn a_history_that_is_truncated_begins_anew() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let queuepace = rig.run(&queue, "--sla 5s");
    queuepace.until_idle();
    let truncate = format!("truncate -s 0 {}*", rig.history_file().display());

    throughout(secs(5), "it is running", || {
        output(Command::new("sh").args(["-ec", &truncate]));
        queuepace.get("/api/v1/history");
        queuepace.get("/healthz").is_some()
    });

    assert_scales(&rig, &queue, &queuepace);
    eventually("the history has the override", || {
        queuepace.get("/api/v1/history").is_some_and(|events| events.contains("held at 0"))
    });
}

#[test]
fn an_empty_state_file_is_kept_and_named_and_stops_no_start() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let file = |name| rig.history_file().with_file_name(name);
    fs::write(file("state.json"), "").unwrap();
    fs::write(file("state.4711.new"), "{").unwrap();
    let queuepace = rig.run(&queue, "--sla 5s");

    assert_scales(&rig, &queue, &queuepace);

    assert!(queuepace.status()["warnings"].to_string().contains("state.json.damaged"));
    assert!(file("state.json.damaged").exists() && !file("state.4711.new").exists());
}
