//! One message a line: `r` and a worker's report, `c` and Celery's events, or `a` and the headers of
//! an audit copy as `NAME=VALUE|NAME=VALUE`. Any other line lets time pass.
#![no_main]

// The readers are private to queuepace, so they are compiled in here too.
#[path = "../../src/broker/taps/audit.rs"]
mod audit;
#[path = "../../src/broker/taps/celery.rs"]
#[allow(dead_code)]
mod celery;
#[path = "../../src/broker/taps/inbox.rs"]
mod inbox;
#[path = "../../src/broker/taps/reports.rs"]
mod reports;

use lapin::types::{AMQPValue, FieldTable, ShortString};
use queuepace::{broker, limits, model};
use queuepace::{
    measure::Meter,
    model::{Fleet, Now, QueueReading, Time},
};
use queuepace_fuzz::NOW;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (mut inbox, mut tasks) = (inbox::Inbox::default(), celery::Tasks::default());
    inbox.queues = ["orders".into(), "mail.*".into()].into_iter().collect();
    let (mut meter, mut passed) = (Meter::default(), 0.0);
    for line in bytes.split(|byte| *byte == b'\n') {
        let now = inbox::seconds(NOW) + passed;
        match line {
            [b'r', body @ ..] => reports::read("queuepace.report.orders", body, now, &mut inbox),
            [b'c', body @ ..] => tasks.read(body, now, &mut inbox),
            [b'a', text @ ..] => audit::read(Some(&headers(text)), now, &mut inbox),
            _ => passed += line.len() as f64,
        }
        let mut reading = QueueReading { ready: 2, consumers: 1, ..QueueReading::default() };
        tasks.held(now).values().for_each(|held| held.amend(&mut reading));
        let reports = Vec::from_iter(inbox.take().into_values().flatten());
        assert!(reports.iter().all(|it| (0.0..model::OLDEST_MESSAGE).contains(&it.critical_time)));
        let moment = Now { time: Time::START + passed, wall: NOW };
        meter.read(moment, &reading, Fleet { running: 1, ..Fleet::default() }, &reports);
        inbox.warnings(now).for_each(|(_, warning)| drop(warning.to_string()));
    }
    assert!(meter.critical_time([50.0, 99.0]).into_iter().flatten().all(f64::is_finite));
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
