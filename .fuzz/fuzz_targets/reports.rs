//! One message a line: `r` and a worker's report, `c` and Celery's events, or `a` and the headers of
//! an audit copy as `NAME=VALUE|NAME=VALUE`. Any other line lets time pass.
#![no_main]

// The parsers are private to queuepace, so they are compiled in here too.
#[path = "../../src/broker/timing/audit.rs"]
mod audit;
#[path = "../../src/broker/timing/celery.rs"]
#[allow(dead_code)]
mod celery;
#[path = "../../src/broker/timing/parse.rs"]
mod parse;
#[path = "../../src/broker/timing/report_buffer.rs"]
mod report_buffer;
#[path = "../../src/broker/timing/worker_reports.rs"]
#[allow(dead_code)]
mod worker_reports;

// The parsers import from these modules, and queuepace exports all that they need at its root.
use queuepace::{self as broker, self as limits, self as model};

use lapin::types::{AMQPValue, FieldTable, ShortString};
use queuepace::{Estimator, Fleet, Now, QueueReading, Time};
use queuepace_fuzz::NOW;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut buffer = report_buffer::ReportBuffer::default();
    let mut tracker = celery::CeleryTracker::default();
    buffer.queues = ["orders".into(), "mail.*".into()].into_iter().collect();
    let (mut estimator, mut passed) = (Estimator::default(), 0.0);
    for line in bytes.split(|byte| *byte == b'\n') {
        let now = parse::unix_seconds(NOW) + passed;
        match line {
            [b'r', body @ ..] => {
                worker_reports::ingest("queuepace.report.orders", body, now, &mut buffer);
            }
            [b'c', body @ ..] => tracker.ingest(body, now, &mut buffer),
            [b'a', text @ ..] => audit::ingest(Some(&headers(text)), now, &mut buffer),
            _ => passed += line.len() as f64,
        }
        let mut reading = QueueReading { ready: 2, consumers: 1, ..QueueReading::default() };
        for tasks in tracker.unfinished_tasks(now).values() {
            tasks.apply_to(&mut reading);
        }
        let reports = Vec::from_iter(buffer.take_reports().into_values().flatten());
        assert!(reports.iter().all(|it| (0.0..model::MAX_MESSAGE_AGE).contains(&it.critical_time)));
        let reading_time = Now { time: Time::START + passed, wall: NOW };
        estimator.update(reading_time, &reading, Fleet { running: 1, ..Fleet::default() }, &reports);
        buffer.warnings(now).for_each(|(_, warning)| drop(warning.to_string()));
    }
    assert!(estimator.critical_time([50.0, 99.0]).into_iter().flatten().all(f64::is_finite));
});

fn headers(text: &[u8]) -> FieldTable {
    let mut table = FieldTable::default();
    let text = String::from_utf8_lossy(text);
    for (name, value) in text.split('|').filter_map(|header| header.split_once('=')) {
        let Ok(name) = ShortString::try_new(name) else { continue };
        let text = |_| AMQPValue::LongString(value.into());
        table.insert(name, value.parse().map_or_else(text, AMQPValue::LongLongInt));
    }
    table
}
