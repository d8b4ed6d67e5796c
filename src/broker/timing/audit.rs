//! The audit copies of NServiceBus and Rebus. These .NET frameworks forward a copy of each
//! processed message to an audit queue, with its timestamps in the headers.

use chrono::NaiveDate;
use itertools::Itertools;
use lapin::types::{AMQPValue, FieldTable};

use super::{
    parse::{MILLIS_PER_SECOND, parse_rfc3339, unix_seconds},
    report_buffer::{MessageTimestamps, ReportBuffer},
};

/// The names of a framework's audit headers, and the parser for its timestamps.
struct AuditHeaders {
    queue: &'static str,
    sent: &'static str,
    due: &'static str,
    started: &'static str,
    finished: &'static str,
    publisher_host: Option<&'static str>,
    worker_host: &'static str,
    parse_time: fn(&str) -> Option<f64>,
}

const FRAMEWORKS: [AuditHeaders; 2] = [
    AuditHeaders {
        queue: "NServiceBus.ProcessingEndpoint",
        sent: "NServiceBus.TimeSent",
        due: "NServiceBus.DeliverAt",
        started: "NServiceBus.ProcessingStarted",
        finished: "NServiceBus.ProcessingEnded",
        publisher_host: Some("NServiceBus.OriginatingMachine"),
        worker_host: "NServiceBus.ProcessingMachine",
        parse_time: parse_nservicebus_time,
    },
    AuditHeaders {
        queue: "rbs2-audit-handlequeue",
        sent: "rbs2-senttime",
        due: "rbs2-deferred-until",
        started: "rbs2-audit-handletime",
        finished: "rbs2-audit-copytime",
        publisher_host: None,
        worker_host: "rbs2-audit-machine",
        parse_time: parse_rfc3339,
    },
];

/// Adds the report for one audit copy to `buffer`.
pub fn ingest(headers: Option<&FieldTable>, now: f64, buffer: &mut ReportBuffer) {
    let header = |name: &str| headers?.inner().get(name);
    let text_header = |name: &str| as_text(header(name)?);
    let Some(names) = FRAMEWORKS.iter().find(|names| header(names.finished).is_some()) else {
        return buffer.record_dropped(None, "was no audit copy of NServiceBus or Rebus", now);
    };
    // Rebus also audits the messages that it publishes. Those copies have no start time.
    if header(names.started).is_none() {
        return;
    }
    let Some(queue) = text_header(names.queue) else { return };
    let time_header = |name: &str| text_header(name).and_then(names.parse_time);
    let (Some(sent), Some(finished)) = (time_header(names.sent), time_header(names.finished))
    else {
        return buffer.record_dropped(Some(queue), "had a time that could not be read", now);
    };
    // `x-delay` is the header of the delayed message exchange. A message that was forwarded with
    // its old headers may carry a delay that it never had, so an impossible delay is ignored.
    let end_of_delay = header("x-delay")
        .and_then(as_number)
        .map(|delay_millis| sent + delay_millis.abs() / MILLIS_PER_SECOND)
        .filter(|end| *end <= finished);
    let due = time_header(names.due).or(end_of_delay).unwrap_or(sent);
    let timestamps = MessageTimestamps {
        due: due.max(sent),
        started: time_header(names.started),
        finished,
        publisher_host: names.publisher_host.and_then(text_header),
        worker_host: text_header(names.worker_host),
    };
    buffer.add(queue, &timestamps, now);
}

fn as_text(value: &AMQPValue) -> Option<&str> {
    match value {
        AMQPValue::LongString(text) => str::from_utf8(text.as_bytes()).ok(),
        AMQPValue::ByteArray(bytes) => str::from_utf8(bytes.as_slice()).ok(),
        _ => None,
    }
}

fn as_number(value: &AMQPValue) -> Option<f64> {
    match *value {
        AMQPValue::LongInt(number) => Some(number.into()),
        AMQPValue::LongLongInt(number) => Some(number as f64),
        _ => as_text(value)?.parse().ok(),
    }
}

/// Parses a timestamp such as `2027-01-04 09:30:15:123456 Z`.
fn parse_nservicebus_time(text: &str) -> Option<f64> {
    let parts = text.trim_end_matches([' ', 'Z']).split(['-', ' ', ':']);
    let [year, month, day, hour, minute, second, micro] =
        parts.map(|part| part.parse::<u32>().ok()).collect_array()?;
    let date = NaiveDate::from_ymd_opt(year?.try_into().ok()?, month?, day?)?;
    Some(unix_seconds(date.and_hms_micro_opt(hour?, minute?, second?, micro?)?.and_utc()))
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

    fn buffer_after(headers: &[(&str, &str)], more: &[(&str, &str)]) -> ReportBuffer {
        let mut table = FieldTable::default();
        let mut buffer = ReportBuffer::for_orders_queue();
        for &(name, value) in headers.iter().chain(more) {
            table.insert(name.into(), AMQPValue::LongString(value.into()));
        }
        ingest(Some(&table), ReportBuffer::NOW, &mut buffer);
        buffer
    }

    #[test]
    fn both_frameworks_give_critical_time_and_service_time() {
        assert_eq!(buffer_after(&NSERVICEBUS, &[]).times_in_millis(), [(4500, Some(623))]);
        assert_eq!(buffer_after(&REBUS, &[]).times_in_millis(), [(4500, Some(623))]);
    }

    #[test]
    fn a_delayed_message_counts_from_its_due_time() {
        let due = [("NServiceBus.DeliverAt", "2027-01-04 09:30:13:123456 Z")];
        assert_eq!(buffer_after(&NSERVICEBUS, &due).times_in_millis(), [(1500, Some(623))]);
        for delay in ["3000", "-3000"] {
            assert_eq!(
                buffer_after(&REBUS, &[("x-delay", delay)]).times_in_millis(),
                [(1500, Some(623))]
            );
        }
    }

    #[test]
    fn copies_of_other_endpoints_and_of_publishes_are_passed_over() {
        let other = [("NServiceBus.ProcessingEndpoint", "billing")];
        for mut buffer in [buffer_after(&NSERVICEBUS, &other), buffer_after(&REBUS[..3], &[])] {
            assert_eq!((buffer.times_in_millis(), buffer.warning_text()), (vec![], String::new()));
        }
    }

    #[test]
    fn clocks_that_disagree_are_named() {
        let ahead = [("NServiceBus.TimeSent", "2027-01-04 09:31:14:000000 Z")];
        let mut buffer = buffer_after(&NSERVICEBUS, &ahead);
        assert_eq!(buffer.times_in_millis(), []);
        let named = "publisher `web-1` is at least 60 s ahead of that of the worker `worker-7`";
        assert!(buffer.warning_text().contains(named), "{}", buffer.warning_text());
    }
}
