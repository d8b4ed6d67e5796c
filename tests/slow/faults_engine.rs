//! The Docker engine fails, or queuepace is killed in the middle of a call to it.

use std::thread::sleep;

use crate::support::*;

const MAX: usize = 4;

#[test]
fn the_socket_is_gone_and_then_hangs() {
    let rig = Rig::new();
    let (queue, engine) = (rig.queue("orders"), Proxy::of_engine(&rig));
    let checker = Checker::start(&rig, &queue, MAX);
    rig.write_settings(&rig.pool(&queue, &Checker::keys(MAX), ""));
    let queuepace = rig.run_through(&engine);

    checker.under_load(|| {
        for (fault, words) in [(Fault::Gone, "cannot talk to"), (Fault::Hang, "does not answer")] {
            engine.fail(fault);
            checker.send(3 * MAX as u64, ms(900));
            queuepace
                .until("it warns, and measures on", |it| it.warns(words) && it.ready.is_some());
            engine.clear_fault();
            queuepace.until("the warning ends", |pool| !pool.warns("Docker"));
        }
    });

    checker.finish();
}

#[test]
fn the_api_version_is_agreed_anew_with_an_engine_that_comes_back_upgraded() {
    let rig = Rig::new();
    let (queue, engine) = (rig.queue("orders"), Proxy::of_engine(&rig));
    let version = docker(&["version", "--format={{.Server.APIVersion}}"]);
    let [real, older] = [&version, "1.40"].map(|version| format!(r#""ApiVersion":"{version}""#));
    engine.fail_at("/version", Fault::Rewrite(real, older));
    rig.write_settings(&rig.pool(&queue, &Checker::keys(1), ""));
    let queuepace = rig.run_through(&engine);
    queuepace.until_idle();

    engine.fail(Fault::Gone);
    queuepace.until("it warns", |pool| pool.warns("Docker"));
    engine.clear_fault();
    engine.fail_at("/v1.40/", Fault::Gone);

    queue.send(1, ms(10));
    queue.all_done_once();
    assert!(engine.count("/v1.40/") > 0);
}

#[test]
fn starts_that_were_queued_while_the_engine_hung_do_not_outlive_their_order() {
    let rig = Rig::new();
    let (queue, engine) = (rig.queue("orders"), Proxy::of_engine(&rig));
    let checker = Checker::start(&rig, &queue, 12);
    rig.write_settings(&rig.pool(&queue, &Checker::keys(12), ""));
    let queuepace = rig.run_through(&engine);
    queuepace.until_idle();

    for second_thought in ["pause orders", "scale orders 0 --for 1h"] {
        engine.catch("/create", Fault::Hang, || {
            drop(rig.ask(&queuepace, "scale orders 12 --for 1h"))
        });
        engine.fail(Fault::Hang);
        sleep(secs(3));
        rig.ask(&queuepace, second_thought);
        sleep(secs(2));
        engine.clear_fault();

        throughout(secs(6), "no worker is started", || engine.count("/start") == 0);
    }

    rig.ask(&queuepace, "resume orders");
    checker.check();
    eventually("what was created is cleared away", || checker.containers().is_empty());
}

#[test]
fn a_silent_event_stream_is_opened_anew_and_what_it_missed_is_made_up_for() {
    let rig = Rig::new();
    let (queue, engine) = (rig.queue("orders"), Proxy::of_engine(&rig));
    let checker = Checker::start(&rig, &queue, MAX);
    rig.write_settings(&rig.pool(&queue, &Checker::keys(MAX), ""));
    let _queuepace = rig.run_through(&engine);

    checker.under_load(|| {
        engine.catch("/events", Fault::Silence, || checker.send(3 * MAX as u64, ms(900)));
    });
    checker.settle();
    engine.clear_fault();

    checker.finish();
}

#[test]
fn queuepace_is_killed_during_starts_that_the_engine_carries_out_later() {
    let rig = Rig::new();
    let (queue, engine) = (rig.queue("orders"), Proxy::of_engine(&rig));
    let checker = Checker::start(&rig, &queue, MAX);
    rig.write_settings(&rig.pool(&queue, &Checker::keys(MAX), ""));

    for call in ["/create", "/start"] {
        let mut first = rig.run_through(&engine);
        first.until_idle();
        engine.catch(call, Fault::Hang, || checker.send(5 * MAX as u64, ms(900)));
        first.stop("KILL");
        let _second = rig.run_through(&engine);
        engine.clear_fault();
        checker.settle();
    }

    let _last = rig.run_through(&engine);
    checker.finish();
}

#[test]
fn queuepace_is_killed_before_and_after_the_signal_of_a_drain() {
    let rig = Rig::new();
    let (queue, engine) = (rig.queue("orders"), Proxy::of_engine(&rig));
    let checker = Checker::start(&rig, &queue, MAX);
    let settings = |keys: &str| rig.write_settings(&rig.pool(&queue, keys, ""));

    // The signal is lost; then it is sent, but the second name is lost; then both get through.
    for lost in [Some("/stop"), Some("-drain."), None] {
        settings("sla = '60s'\nmin = 2\nmax = 2");
        let mut first = rig.run_through(&engine);
        eventually("two work", || queue.consumers() == 2);
        checker.send(2, secs(15));
        eventually("both have a job", || queue.ready() == 0);
        let scale_in = || drop(rig.ask(&first, "scale orders 0 --for 1h"));
        match lost {
            Some(call) => engine.catch(call, Fault::Silence, scale_in),
            None => {
                scale_in();
                eventually("both are signalled", || checker.unsignalled().is_empty());
            }
        }
        first.stop("KILL");
        engine.clear_fault();

        // An unsignalled worker that was taken for draining would be killed.
        settings(&format!("{}\ndrain_timeout = '25s'", Checker::keys(MAX)));
        let second = rig.run_through(&engine);
        checker.settle();
        rig.ask(&second, "resume orders");
    }

    let _last = rig.run_through(&engine);
    checker.finish();
}

#[test]
fn a_stop_signal_that_is_lost_on_its_way_is_sent_again() {
    let rig = Rig::new();
    let (queue, engine) = (rig.queue("orders"), Proxy::of_engine(&rig));
    let checker = Checker::start(&rig, &queue, MAX);
    rig.write_settings(&rig.pool(
        &queue,
        &format!("{}\ndrain_timeout = '5s'", Checker::keys(MAX)),
        "",
    ));
    let _queuepace = rig.run_through(&engine);

    engine.catch("/stop", Fault::Silence, || checker.send(2, ms(900)));
    sleep(secs(1));
    engine.clear_fault();

    checker.finish();
}

#[test]
fn down_waits_for_a_starting_worker_s_signal_handler() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let checker = Checker::start(&rig, &queue, 2);
    let slow = "command = ['sh', '-c', 'sleep 6; exec worker']";
    let queuepace =
        rig.run_file(&rig.pool(&queue, "sla = '60s'\nmin = 2\ndrain_timeout = '20s'", slow));
    eventually("two run", || checker.running().len() == 2);
    drop(queuepace);

    let down = rig.queuepace("down", &[""; 0]);

    assert_eq!((down.code, checker.containers()), (Some(0), vec![]), "{down:?}");
    checker.settle();
    checker.check_workers();
}

#[test]
fn many_pools_share_one_listing_and_one_pull_and_take_turns_at_starting() {
    let rig = Rig::new();
    let (busy, small, engine) = (rig.queue("busy"), rig.queue("small"), Proxy::of_engine(&rig));
    // The pull never ends.
    let missing = format!("{}/missing", serve(axum::Router::new()));
    engine.fail_at("/images/create", Fault::Silence);
    let idle = (0..40).map(|number| {
        busy.declare(&format!("idle{number}"), "classic");
        let image = if number % 2 == 0 { images::worker() } else { &missing };
        format!("[pools.idle{number}]\nsla = '30s'\ndocker.image = {image:?}\n")
    });
    let pools = [&busy, &small].map(|queue| rig.pool(queue, "sla = '30s'\nmax = 20", ""));
    rig.write_settings(&idle.chain(pools).collect::<String>());
    let queuepace = rig.run_through(&engine);
    eventually("all are listed", || queuepace.pools().iter().all(|pool| pool.desired.is_some()));

    let (began, before) = (std::time::Instant::now(), engine.count(""));
    sleep(secs(12));
    let (calls, seconds) = (engine.count("") - before, began.elapsed().as_secs() as usize);
    assert!(calls <= seconds + 5, "{calls} calls in {seconds} s");
    assert_eq!(engine.count("/images/create"), 1);

    engine.catch("/start", Fault::Hang, || drop(rig.ask(&queuepace, "scale busy 20 --for 1h")));
    rig.ask(&queuepace, "scale small 1 --for 1h");
    queuepace.until_pool("small", "its start is queued", |pool| pool.workers.starting == 1);
    engine.clear_fault();
    eventually("all run", || rig.workers().len() == 21);
    let label = format!("label=queuepace.project={}", rig.project);
    let newest_first = docker(&["ps", "--filter", &label, "--format={{.Names}}"]);
    assert!(newest_first.lines().take(8).all(|name| name.contains("busy")), "{newest_first}");
}
