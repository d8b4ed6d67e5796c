//! The example programs do what they teach.

use std::process::Command;

use crate::support::*;

#[test]
fn the_rust_worker_finishes_what_it_holds_on_sigterm_and_takes_no_more() {
    let rig = Rig::new();
    let queue = rig.queue_of_type("orders", "quorum");
    queue.send(10, secs(6));
    let worker = rig.start_worker(&queue, &["--env=PREFETCH=4", "--env=CONCURRENCY=2"]);
    eventually("it holds four jobs", || queue.ready() == 6);

    docker(&["stop", "--time=100", &worker.0]);

    assert_eq!(worker.inspect()["State"]["ExitCode"], 0, "{}", worker.logs());
    let done = queue.records().len() as u32;
    assert!((4..10).contains(&done), "it finished {done}");
    assert_eq!(queue.ready(), 10 - done);
    rig.start_worker(&queue, &["--env=PREFETCH=10", "--env=CONCURRENCY=10"]);
    queue.all_done_once();
}

#[test]
fn the_python_worker_finishes_its_job_on_sigterm() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    // Longer than the 10 s that pika waits by default.
    queue.send(1, secs(15));
    let mut worker = Command::new(tool("python"))
        .arg(format!("{ROOT}/examples/python/worker.py"))
        .env("AMQP_URL", rig.url())
        .spawn()
        .unwrap();
    eventually("it holds the job", || queue.ready() == 0);
    // It is in mid-job only once the message has reached it.
    std::thread::sleep(secs(1));

    send_signal("TERM", worker.id());

    assert!(worker.wait().unwrap().success());
    assert_eq!((queue.ready(), queue.consumers()), (0, 0));
}

#[test]
fn the_producer_sends_what_each_pattern_adds_up_to() {
    let rig = Rig::new();
    for (pattern, expected) in [("steady", 20), ("bursts", 40), ("wave", 60)] {
        let queue = rig.queue_of_type(pattern, "quorum");
        let load = "--rate 10 --peak 50 --period 2s --burst 500ms --duration 2s".split(' ');
        let mut producer = Command::new(images::example("producer"));
        output(producer.args([pattern, "--queue", pattern]).args(load).env("AMQP_URL", rig.url()));
        eventually(pattern, || queue.ready().abs_diff(expected) <= 1);
    }
}
