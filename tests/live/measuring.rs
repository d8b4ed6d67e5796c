//! What queuepace shows is what happened.

use std::thread::sleep;
use std::time::Instant;

use chrono::Utc;

use crate::support::*;

#[test]
fn the_start_up_time_runs_until_the_worker_consumes() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let slow_start = r#"command = ["sh", "-c", "sleep 6; exec worker"]"#;
    let queuepace = rig.run_file(&rig.pool(&queue, "sla = '1m'\nmax = 1", slow_start));
    queuepace.until_idle();

    queue.send(1, ms(100));

    let waited = percentile(&queue.all_done_once(), 100);
    let pool = queuepace.until("it is known", |pool| pool.startup_time.is_some());
    assert!((6.0..waited + 2.0).contains(&pool.startup_time.unwrap()), "{waited} s: {pool:?}");
}

/// A pool whose worker never takes a message, so that the backlog only ages.
fn stuck_pool(rig: &Rig, queue: &Queue) -> String {
    rig.pool(queue, "sla = '5s'\nmax = 1", r#"command = ["sleep", "600"]"#)
}

#[test]
fn a_timestamp_in_seconds_or_milliseconds_dates_a_backlog_from_before_the_start() {
    let rig = Rig::new();
    let (seconds, milliseconds) = (rig.queue("seconds"), rig.queue("milliseconds"));
    let an_hour_ago = Utc::now().timestamp() as u64 - 3600;
    let start = Instant::now();
    seconds.send_stamped(3, ms(10), an_hour_ago);
    milliseconds.send_stamped(3, ms(10), an_hour_ago * 1000);

    let queuepace = rig.run_file(&(stuck_pool(&rig, &seconds) + &stuck_pool(&rig, &milliseconds)));

    for name in ["seconds", "milliseconds"] {
        let pool = queuepace.until_pool(name, "it is dated", |pool| {
            pool.oldest_age.is_some_and(|age| age > 3590.0)
        });
        assert!(pool.oldest_age.unwrap() < 3602.0 + start.elapsed().as_secs_f64(), "{pool:?}");
    }
}

#[test]
fn a_timestamp_from_a_wrong_clock_does_not_change_a_message_s_age() {
    let rig = Rig::new();
    let queues = ["in-1970", "ahead", "behind"].map(|name| rig.queue(name));
    let [in_1970, ahead, behind] = &queues;
    let (start, now) = (Instant::now(), Utc::now().timestamp() as u64);
    in_1970.send_stamped(3, ms(10), 1);
    ahead.send_stamped(3, ms(10), now + 600);
    let queuepace = rig.run_file(&queues.each_ref().map(|queue| stuck_pool(&rig, queue)).concat());
    // A slow clock can be told from an old message only if the message was seen to arrive.
    assert_eq!(queuepace.until_idle().name, "behind");
    behind.send_stamped(3, ms(10), now - 600);

    // By now the management API shows the timestamps.
    sleep(secs(15));

    for pool in queuepace.pools() {
        let possible = 0.0..start.elapsed().as_secs_f64() + 2.0;
        match pool.oldest_age {
            Some(age) => assert!(possible.contains(&age), "{pool:?}"),
            None => assert!(pool.warns("timestamp"), "{pool:?}"),
        }
        // A pool whose messages have no known age has no p95.
        assert!(pool.p95().is_none_or(|p95| p95 < 300.0), "{pool:?}");
    }
    let pool = queuepace.until_pool("behind", "its age counts", |pool| {
        pool.oldest_age.is_some_and(|age| age > 10.0)
    });
    assert!(pool.p95().is_some_and(|p95| p95 < 300.0), "{pool:?}");
}
