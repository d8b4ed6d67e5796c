//! A time wherever one is read: a message's timestamp, a date, a length of time, and a trace.
#![no_main]

use chrono_tz::Tz;
use queuepace::{Date, Policy, Replay, Span, Trace, parse_duration};
use queuepace_fuzz::{NOW, run};

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(stamp) = text.trim().parse() {
        run(&Policy::of_sla("5s".parse().unwrap(), 0.0, 0, 10), NOW, Some(stamp));
    }
    if let Ok(date) = text.parse::<Date>() {
        for zone in [Tz::UTC, Tz::Pacific__Apia, Tz::America__Sao_Paulo] {
            drop(date.moment(zone).to_rfc3339());
        }
    }
    if let Ok(length) = parse_duration(text) {
        Span(length.as_secs_f64()).to_string();
    }
    let Ok(trace) = Trace::parse(text) else { return };
    // A run may have 200 million messages, and many digits could ask for them.
    let longest = text.split(|c: char| !c.is_ascii_digit()).map(str::len).max();
    let counted = text.to_lowercase().contains("count");
    let scale = if counted && longest > Some(4) { 1e-20 } else { 1.0 };
    let replay = Replay { from: 0.0, length: None, scale, service_time: 1.0, spread: 0.5, seed: 1 };
    if let Ok(load) = trace.replay(&replay) {
        assert!(load.messages.iter().all(|it| it.at >= 0.0 && it.at.is_finite() && it.work >= 0.0));
    }
});
