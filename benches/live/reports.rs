//! What it costs to take in workers' reports.

use std::thread::sleep;
use std::time::{Duration, Instant};

use chrono::Utc;
use futures_util::future::try_join_all;
use lapin::Connection;
use reqwest::Method;
use serde_json::{Value, json};

use crate::support::*;
use crate::{peak_resident_megabytes, processor_seconds};

const PER_SECOND: u32 = 20_000;
const SECONDS: u32 = 20;
/// A second's reports are sent in this many parts.
const PARTS: u32 = 100;

pub fn intake() {
    println!(
        "{PER_SECOND} reports a second for {SECONDS} s, or as fast as the broker takes them.\n"
    );
    println!(
        "| In a message | Sent a second | Taken in | Share of a core | For {PER_SECOND} a second | Resident |"
    );
    println!("|---|---|---|---|---|---|");
    for batch in [100, 10, 1] {
        let rig = Rig::new();
        let queuepace = rig.run(&rig.queue("orders"), "--sla 5s");
        queuepace.until_idle();
        let (start, before) = (Instant::now(), processor_seconds(queuepace.pid()));

        send(&rig, batch);

        let took = start.elapsed().as_secs_f64();
        // The broker's counters are this late.
        sleep(secs(11));
        let used = processor_seconds(queuepace.pid()) - before;
        let (sent, taken) = (f64::from(PER_SECOND * SECONDS), delivered(&rig) * f64::from(batch));
        let pool = queuepace.pool();
        assert!(pool.p95().is_some() && !pool.warns("dropped"), "{pool:?}");
        println!(
            "| {batch} | {:.0} | {:.1}% | {:.1}% | {:.1}% | {:.1} MB |",
            sent / took,
            100.0 * taken / sent,
            100.0 * used / took,
            100.0 * used / taken * f64::from(PER_SECOND),
            peak_resident_megabytes(queuepace.pid()),
        );
    }
}

fn send(rig: &Rig, batch: u32) {
    let connection = block_on(Connection::connect(&rig.url(), Default::default())).unwrap();
    let (channel, start) = (block_on(connection.create_channel()).unwrap(), Instant::now());
    for part in 1..=SECONDS * PARTS {
        let now = Utc::now().timestamp_millis();
        let report = json!({ "sent": now - 900, "started": now - 100, "finished": now });
        let body =
            if batch == 1 { report } else { vec![report; batch as usize].into() }.to_string();
        let messages = (0..PER_SECOND / PARTS / batch).map(|_| {
            let (exchange, key) = ("amq.topic".into(), "queuepace.report.orders".into());
            channel.basic_publish(exchange, key, <_>::default(), body.as_bytes(), <_>::default())
        });
        block_on(try_join_all(messages)).unwrap();
        sleep((Duration::from_secs(part.into()) / PARTS).saturating_sub(start.elapsed()));
    }
    block_on(connection.close(200, "done".into())).unwrap();
}

/// The messages that queuepace's own queue has handed to it.
fn delivered(rig: &Rig) -> f64 {
    let queues =
        rig.broker.api(Method::GET, &format!("queues/{}", rig.vhost), Value::Null).unwrap();
    let counts = queues.as_array().unwrap().iter().map(|queue| &queue["message_stats"]["deliver"]);
    counts.filter_map(Value::as_f64).sum()
}
