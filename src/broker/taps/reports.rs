//! Workers' own reports.

use serde::Deserialize;

use super::inbox::{Inbox, Times};

pub(super) const EVERY_KEY: &str = "queuepace.report.#";
const LARGEST: usize = crate::limits::REPORT as usize;

/// Milliseconds since 1970.
#[derive(Deserialize)]
struct Report {
    sent: f64,
    started: Option<f64>,
    finished: f64,
}

pub(super) fn read(key: &str, body: &[u8], now: f64, inbox: &mut Inbox) {
    let Some(queue) = key.strip_prefix(EVERY_KEY.trim_end_matches('#')) else { return };
    let reports = match one_or_many::<Report>(body) {
        Ok(reports) => reports,
        Err(cause) => return inbox.discard(Some(queue), cause, now),
    };
    for Report { sent, started, finished } in reports {
        let (due, started, finished) = (sent / 1e3, started.map(|at| at / 1e3), finished / 1e3);
        inbox.accept(queue, &Times { due, started, finished, publisher: None, worker: None }, now);
    }
}

/// A JSON object, or an array of them.
pub(super) fn one_or_many<'a, T: Deserialize<'a>>(body: &'a [u8]) -> Result<Vec<T>, &'static str> {
    let items = match body.trim_ascii_start().first() {
        _ if body.len() > LARGEST => return Err("was larger than 1 MiB"),
        Some(b'[') => serde_json::from_slice(body),
        _ => serde_json::from_slice(body).map(|one| vec![one]),
    };
    items.map_err(|_| "was not JSON of the expected form")
}

#[cfg(test)]
mod tests {
    use super::*;

    const ONE: &str =
        r#"{"sent": 1799055013000, "started": 1799055014000, "finished": 1799055014500}"#;

    fn inbox_after(bodies: &[&str]) -> Inbox {
        let mut inbox = Inbox::of_orders();
        for body in bodies {
            read("queuepace.report.orders", body.as_bytes(), Inbox::NOW, &mut inbox);
            read("queuepace.report.other", body.as_bytes(), Inbox::NOW, &mut inbox);
        }
        inbox
    }

    #[test]
    fn a_report_is_one_object_or_a_list() {
        let mut inbox = inbox_after(&[ONE, &format!(" [{ONE}, {ONE}]")]);
        assert_eq!(inbox.times(), [(1500, Some(500)); 3]);
        assert_eq!(inbox.complaints(), "");
    }

    #[test]
    fn malformed_huge_and_far_off_reports_are_counted_and_dropped_and_then_forgotten() {
        let mut inbox = inbox_after(&[
            "not json",
            &format!("{}{ONE}", " ".repeat(LARGEST)),
            r#"{"sent": 1799055015, "finished": 1799055016500}"#,
            r#"{"sent": 1899055015000, "finished": 1899055016500}"#,
            r#"{"sent": 1799055013000, "started": -1e308, "finished": 1799055014500}"#,
        ]);
        assert_eq!(inbox.times(), []);
        assert!(inbox.complaints().starts_with("5 reports"), "{}", inbox.complaints());
        assert_eq!(inbox.warnings(Inbox::NOW + 61.0).count(), 0);
    }

    #[test]
    fn a_flood_is_cut_off() {
        let many = format!("[{}]", [ONE; 10_000].join(","));
        let mut inbox = inbox_after(&[many.as_str(); 6]);
        assert_eq!(inbox.times().len(), 50_000);
        assert!(inbox.complaints().starts_with("10000 reports"), "{}", inbox.complaints());
    }
}
