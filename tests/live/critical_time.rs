//! The p95 that queuepace shows agrees with the workers' own record.

use crate::support::scenarios::accuracy;

#[track_caller]
fn assert_p95(kind: &str, flags: &str, source: &str, tolerance: f64) {
    let measured = accuracy(kind, flags);
    assert_eq!(measured.source, source);
    assert!(measured.error().abs() <= tolerance, "{measured:?}");
}

#[test]
fn the_estimated_p95_is_within_a_fifth_at_prefetch_1() {
    assert_p95("classic", "--env PREFETCH=1", "estimate", 0.2);
}

#[test]
fn the_estimated_p95_is_within_a_fifth_at_prefetch_50() {
    assert_p95("quorum", "--env PREFETCH=50", "estimate", 0.2);
}

#[test]
fn the_estimated_p95_is_within_a_fifth_at_prefetch_50_without_the_prometheus_plugin() {
    assert_p95("classic", "--env PREFETCH=50 --prometheus-url off", "estimate", 0.2);
}

#[test]
fn the_reported_p95_is_within_a_hundredth() {
    assert_p95("classic", "--env PREFETCH=50 --env REPORT=1", "reported", 0.01);
}
