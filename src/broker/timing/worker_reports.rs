//! The reports that workers publish themselves, with the routing key `queuepace.report.<queue>`.

use serde::Deserialize;

use super::{
    parse::{MILLIS_PER_SECOND, parse_one_or_many},
    report_buffer::{MessageTimestamps, ReportBuffer},
};

pub const EXCHANGE: &str = "amq.topic";
pub const BINDING_KEY: &str = "queuepace.report.#";

/// The timestamps are in milliseconds since the Unix epoch.
#[derive(Deserialize)]
struct WorkerReport {
    sent: f64,
    started: Option<f64>,
    finished: f64,
}

/// Adds the reports in one message to `buffer`.
pub fn ingest(routing_key: &str, body: &[u8], now: f64, buffer: &mut ReportBuffer) {
    let Some(queue) = routing_key.strip_prefix(BINDING_KEY.trim_end_matches('#')) else { return };
    let reports = match parse_one_or_many::<WorkerReport>(body) {
        Ok(reports) => reports,
        Err(cause) => return buffer.record_dropped(Some(queue), cause, now),
    };
    for report in reports {
        let timestamps = MessageTimestamps {
            due: report.sent / MILLIS_PER_SECOND,
            started: report.started.map(|started| started / MILLIS_PER_SECOND),
            finished: report.finished / MILLIS_PER_SECOND,
            publisher_host: None,
            worker_host: None,
        };
        buffer.add(queue, &timestamps, now);
    }
}

#[cfg(test)]
mod tests {
    use super::{super::parse::MAX_BODY_BYTES, *};

    const ONE: &str =
        r#"{"sent": 1799055013000, "started": 1799055014000, "finished": 1799055014500}"#;

    fn buffer_after(bodies: &[&str]) -> ReportBuffer {
        let mut buffer = ReportBuffer::for_orders_queue();
        for body in bodies {
            ingest("queuepace.report.orders", body.as_bytes(), ReportBuffer::NOW, &mut buffer);
            ingest("queuepace.report.other", body.as_bytes(), ReportBuffer::NOW, &mut buffer);
        }
        buffer
    }

    #[test]
    fn a_report_is_one_object_or_a_list() {
        let mut buffer = buffer_after(&[ONE, &format!(" [{ONE}, {ONE}]")]);
        assert_eq!(buffer.times_in_millis(), [(1500, Some(500)); 3]);
        assert_eq!(buffer.warning_text(), "");
    }

    #[test]
    fn malformed_huge_and_far_off_reports_are_counted_and_dropped_and_then_forgotten() {
        let mut buffer = buffer_after(&[
            "not json",
            &format!("{}{ONE}", " ".repeat(MAX_BODY_BYTES)),
            r#"{"sent": 1799055015, "finished": 1799055016500}"#,
            r#"{"sent": 1899055015000, "finished": 1899055016500}"#,
            r#"{"sent": 1799055013000, "started": -1e308, "finished": 1799055014500}"#,
        ]);
        assert_eq!(buffer.times_in_millis(), []);
        assert!(buffer.warning_text().starts_with("5 reports"), "{}", buffer.warning_text());
        assert_eq!(buffer.warnings(ReportBuffer::NOW + 61.0).count(), 0);
    }

    #[test]
    fn a_flood_is_cut_off() {
        let many = format!("[{}]", [ONE; 10_000].join(","));
        let mut buffer = buffer_after(&[many.as_str(); 6]);
        assert_eq!(buffer.times_in_millis().len(), 50_000);
        assert!(buffer.warning_text().starts_with("10000 reports"), "{}", buffer.warning_text());
    }
}
