//! The audit copies of NServiceBus and Rebus, whose headers have all the times.

use chrono::{DateTime, NaiveDate};
use itertools::Itertools;
use lapin::types::{AMQPValue, FieldTable};

use super::inbox::{Inbox, Times, seconds};

/// The names of a framework's headers, and how it writes a time.
struct Format {
    queue: &'static str,
    sent: &'static str,
    due: &'static str,
    started: &'static str,
    finished: &'static str,
    publisher: Option<&'static str>,
    worker: &'static str,
    time: fn(&str) -> Option<f64>,
}

const FORMATS: [Format; 2] = [
    Format {
        queue: "NServiceBus.ProcessingEndpoint",
        sent: "NServiceBus.TimeSent",
        due: "NServiceBus.DeliverAt",
        started: "NServiceBus.ProcessingStarted",
        finished: "NServiceBus.ProcessingEnded",
        publisher: Some("NServiceBus.OriginatingMachine"),
        worker: "NServiceBus.ProcessingMachine",
        time: wire_time,
    },
    Format {
        queue: "rbs2-audit-handlequeue",
        sent: "rbs2-senttime",
        due: "rbs2-deferred-until",
        started: "rbs2-audit-handletime",
        finished: "rbs2-audit-copytime",
        publisher: None,
        worker: "rbs2-audit-machine",
        time: iso_time,
    },
];

pub(super) fn read(headers: Option<&FieldTable>, now: f64, inbox: &mut Inbox) {
    let header = |name: &str| headers?.inner().get(name);
    let text = |name: &str| text(header(name)?);
    let Some(format) = FORMATS.iter().find(|format| header(format.finished).is_some()) else {
        return inbox.discard(None, "was no audit copy of NServiceBus or Rebus", now);
    };
    // Rebus also makes a copy of what it publishes.
    let Some(queue) = text(format.queue).filter(|_| header(format.started).is_some()) else {
        return;
    };
    let time = |name: &str| text(name).and_then(format.time);
    let Some((sent, finished)) = time(format.sent).zip(time(format.finished)) else {
        return inbox.discard(Some(queue), "had a time that could not be read", now);
    };
    // A message that was sent on with its old headers may tell of a delay that it never had.
    let delayed = header("x-delay").and_then(number).map(|ms| sent + ms.abs() / 1e3);
    let due = time(format.due).or(delayed.filter(|due| *due <= finished));
    let times = Times {
        due: due.map_or(sent, |due| due.max(sent)),
        started: time(format.started),
        finished,
        publisher: format.publisher.and_then(text),
        worker: text(format.worker),
    };
    inbox.accept(queue, &times, now);
}

fn text(value: &AMQPValue) -> Option<&str> {
    match value {
        AMQPValue::LongString(text) => str::from_utf8(text.as_bytes()).ok(),
        AMQPValue::ByteArray(bytes) => str::from_utf8(bytes.as_slice()).ok(),
        _ => None,
    }
}

fn number(value: &AMQPValue) -> Option<f64> {
    match *value {
        AMQPValue::LongInt(number) => Some(number.into()),
        AMQPValue::LongLongInt(number) => Some(number as f64),
        _ => text(value)?.parse().ok(),
    }
}

/// Such as `2027-01-04 09:30:15:123456 Z`.
fn wire_time(text: &str) -> Option<f64> {
    let parts = text.trim_end_matches([' ', 'Z']).split(['-', ' ', ':']);
    let [year, month, day, hour, minute, second, micro] =
        parts.map(|part| part.parse::<u32>().ok()).collect_array()?;
    let date = NaiveDate::from_ymd_opt(year?.try_into().ok()?, month?, day?)?;
    Some(seconds(date.and_hms_micro_opt(hour?, minute?, second?, micro?)?.and_utc()))
}

pub(super) fn iso_time(text: &str) -> Option<f64> {
    DateTime::parse_from_rfc3339(text).ok().map(seconds)
}

#[cfg(test)]
mod tests {
    use super::*;

    const NSERVICEBUS: [(&str, &str); 6] = [
        ("NServiceBus.ProcessingEndpoint", "orders"),
        ("NServiceBus.OriginatingMachine", "web-1"),
        ("NServiceBus.ProcessingMachine", "worker-7"),
        ("NServiceBus.TimeSent", "2027-01-04 09:30:10:123456 Z"),
        ("NServiceBus.ProcessingStarted", "2027-01-04 09:30:14:000000 Z"),
        ("NServiceBus.ProcessingEnded", "2027-01-04 09:30:14:623456 Z"),
    ];
    const REBUS: [(&str, &str); 4] = [
        ("rbs2-audit-handlequeue", "orders"),
        ("rbs2-senttime", "2027-01-04T10:30:10.1234560+01:00"),
        ("rbs2-audit-copytime", "2027-01-04T09:30:14.6234560+00:00"),
        ("rbs2-audit-handletime", "2027-01-04T04:30:14.0000000-05:00"),
    ];

    fn inbox_after(headers: &[(&str, &str)], more: &[(&str, &str)]) -> Inbox {
        let (mut table, mut inbox) = (FieldTable::default(), Inbox::of_orders());
        for &(name, value) in headers.iter().chain(more) {
            table.insert(name.into(), AMQPValue::LongString(value.into()));
        }
        read(Some(&table), Inbox::NOW, &mut inbox);
        inbox
    }

    #[test]
    fn both_frameworks_give_critical_time_and_service_time() {
        assert_eq!(inbox_after(&NSERVICEBUS, &[]).times(), [(4500, Some(623))]);
        assert_eq!(inbox_after(&REBUS, &[]).times(), [(4500, Some(623))]);
    }

    #[test]
    fn a_delayed_message_counts_from_its_due_time() {
        let due = [("NServiceBus.DeliverAt", "2027-01-04 09:30:13:123456 Z")];
        assert_eq!(inbox_after(&NSERVICEBUS, &due).times(), [(1500, Some(623))]);
        for delay in ["3000", "-3000"] {
            assert_eq!(inbox_after(&REBUS, &[("x-delay", delay)]).times(), [(1500, Some(623))]);
        }
    }

    #[test]
    fn copies_of_other_endpoints_and_of_publishes_are_passed_over() {
        let other = [("NServiceBus.ProcessingEndpoint", "billing")];
        for mut inbox in [inbox_after(&NSERVICEBUS, &other), inbox_after(&REBUS[..3], &[])] {
            assert_eq!((inbox.times(), inbox.complaints()), (vec![], String::new()));
        }
    }

    #[test]
    fn clocks_that_disagree_are_named() {
        let ahead = [("NServiceBus.TimeSent", "2027-01-04 09:31:14:000000 Z")];
        let mut inbox = inbox_after(&NSERVICEBUS, &ahead);
        assert_eq!(inbox.times(), []);
        let named = "publisher `web-1` is at least 60 s ahead of that of the worker `worker-7`";
        assert!(inbox.complaints().contains(named), "{}", inbox.complaints());
    }
}
