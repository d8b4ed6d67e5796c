//! Tests the estimator on scripted readings.

use chrono::{DateTime, TimeDelta};
use proptest::prelude::*;
use queuepace::{
    Counters, CriticalTimeSource, DecisionInput, Estimator, Fleet, Now, Policy, PoolScaler,
    QueueReading, QueueStats, Time, TimingReport, Warning,
};

/// The Unix time at which each test starts.
const START: i64 = 1_799_055_015;

/// A queue with two workers of ours, read twice a second.
struct TestQueue {
    estimator: Estimator,
    seconds: f64,
    fleet: Fleet,
    reading: QueueReading,
    stats: QueueStats,
    counters: Counters,
}

impl TestQueue {
    fn new() -> Self {
        Self {
            estimator: Estimator::default(),
            seconds: 0.0,
            fleet: Fleet { running: 2, containers: 2, ..Fleet::default() },
            reading: QueueReading { consumers: 2, ..QueueReading::default() },
            stats: QueueStats { unacked: Some(0), ..QueueStats::default() },
            counters: Counters { delivered: 1000, finished: 1000, redelivered: 0, live: true },
        }
    }

    fn now(&self) -> Now {
        let since_start = TimeDelta::milliseconds((self.seconds * 1000.0) as i64);
        let wall = DateTime::from_timestamp(START, 0).unwrap() + since_start;
        Now { time: Time::START + self.seconds, wall }
    }

    fn read(&mut self, reports: &[TimingReport]) {
        let stats = Some(QueueStats { counters: Some(self.counters), ..self.stats });
        self.estimator.update(
            self.now(),
            &QueueReading { stats, ..self.reading },
            self.fleet,
            reports,
        );
        self.seconds += 0.5;
    }

    /// `rate` messages a second are delivered, and `acked` of them a second are acked.
    fn run_traffic(&mut self, seconds: u32, rate: u64, acked: u64) {
        for _ in 0..seconds * 2 {
            self.counters.delivered += rate / 2;
            self.counters.finished += acked / 2;
            self.read(&[]);
        }
    }
}

#[test]
fn one_message_every_twenty_seconds_is_a_steady_rate() {
    let mut queue = TestQueue::new();
    queue.counters.live = false;
    for tick in 0..1200 {
        queue.counters.delivered += u64::from(tick % 40 == 39);
        queue.counters.finished = queue.counters.delivered;
        queue.read(&[]);
        let rate = queue.estimator.metrics().arrival_rate;
        assert!(tick < 300 || (0.04..0.06).contains(&rate.unwrap()), "{tick}: {rate:?}");
    }
}

#[test]
fn a_rate_ends_when_its_traffic_does() {
    let mut queue = TestQueue::new();
    queue.run_traffic(30, 100, 100);
    assert!((queue.estimator.metrics().completion_rate.unwrap() - 100.0).abs() < 1.0);
    queue.run_traffic(15, 0, 0);
    assert_eq!(queue.estimator.metrics().completion_rate, Some(0.0));
}

#[test]
fn a_rate_is_right_from_the_first_seconds_and_a_batch_is_not_taken_for_one() {
    let mut queue = TestQueue::new();
    queue.run_traffic(3, 10, 10);
    assert_eq!(queue.estimator.metrics().completion_rate, Some(10.0));
    queue.run_traffic(30, 0, 0);
    queue.run_traffic(1, 100, 100);
    assert_eq!(queue.estimator.metrics().completion_rate, Some(10.0));
}

#[test]
fn counters_that_reset_make_no_traffic() {
    let mut queue = TestQueue::new();
    queue.run_traffic(20, 10, 10);
    queue.counters = Counters { live: true, ..Counters::default() };
    queue.run_traffic(20, 10, 10);
    assert!((queue.estimator.metrics().arrival_rate.unwrap() - 10.0).abs() < 1.0);
    assert_eq!(queue.estimator.metrics().backlog(), 0);
}

#[test]
fn the_totals_that_a_returning_node_brings_make_no_traffic() {
    let mut queue = TestQueue::new();
    queue.run_traffic(20, 10, 10);
    queue.counters.delivered += 50_000;
    queue.counters.finished += 50_000;
    queue.stats.epoch += 1;
    queue.run_traffic(2, 10, 10);
    let metrics = queue.estimator.metrics();
    assert!(
        metrics.arrival_rate.unwrap() < 11.0 && metrics.completion_rate.unwrap() < 11.0,
        "{metrics:?}"
    );
}

#[test]
fn rejected_messages_do_not_stay_in_the_backlog() {
    let mut queue = TestQueue::new();
    queue.run_traffic(20, 10, 8);
    queue.run_traffic(30, 0, 0);
    assert!(queue.estimator.metrics().is_idle(), "{:?}", queue.estimator.metrics());
}

#[test]
fn a_job_that_the_first_gauge_was_too_old_for_is_counted_before_anything_is_stopped() {
    let mut queue = TestQueue::new();
    queue.counters.delivered += 1;
    queue.run_traffic(4, 0, 0);
    queue.stats.unacked = Some(1);
    queue.run_traffic(7, 0, 0);
    assert_eq!(queue.estimator.metrics().in_flight, Some(1.0));
}

#[test]
fn on_depth_alone_what_a_new_worker_takes_is_not_taken_for_finished() {
    let TestQueue { mut estimator, fleet, .. } = TestQueue::new();
    for (tick, (ready, consumers)) in [(9, 0), (9, 0), (7, 2), (7, 2)].into_iter().enumerate() {
        let now = Now { time: Time::START + tick as f64, wall: Default::default() };
        estimator.update(
            now,
            &QueueReading { ready, consumers, ..QueueReading::default() },
            fleet,
            &[],
        );
    }
    assert_eq!(estimator.metrics().service, None);
}

#[test]
fn scheduled_tasks_are_no_backlog_until_they_are_due() {
    let mut queue = TestQueue::new();
    queue.run_traffic(15, 0, 0);
    queue.reading.not_due_in_workers = 30;
    queue.stats.unacked = Some(30);
    queue.run_traffic(1, 30, 0);
    queue.run_traffic(120, 0, 0);
    let metrics = queue.estimator.metrics();
    assert!(metrics.is_idle() && metrics.oldest_age == Some(0.0), "{metrics:?}");
    assert_eq!((metrics.scheduled, metrics.arrival_rate), (30, Some(0.0)));

    queue.reading.not_due_in_workers = 0;
    queue.reading.reported_in_flight = 30;
    queue.run_traffic(3, 0, 0);
    let metrics = queue.estimator.metrics();
    assert!(metrics.backlog() == 30 && metrics.oldest_age.unwrap() < 4.0, "{metrics:?}");
}

#[test]
fn a_task_that_was_acked_early_is_in_flight_until_it_ends() {
    let mut queue = TestQueue::new();
    queue.run_traffic(15, 0, 0);
    queue.reading.reported_in_flight = 2;
    queue.run_traffic(1, 2, 2);
    queue.run_traffic(59, 0, 0);
    assert_eq!(queue.estimator.metrics().in_flight, Some(2.0));

    queue.reading.reported_in_flight = 0;
    queue.run_traffic(2, 0, 0);
    let metrics = queue.estimator.metrics();
    assert!(metrics.is_idle() && (55.0..65.0).contains(&metrics.service.unwrap().mean));
}

#[test]
fn reports_that_all_run_far_longer_than_the_queue_shows_point_at_the_publisher_s_clock() {
    for (critical_time, warns) in [(0.5, false), (300.0, true)] {
        let mut queue = TestQueue::new();
        for _ in 0..60 {
            queue.counters.delivered += 1;
            queue.counters.finished += 1;
            queue.read(&[TimingReport { critical_time, service_time: Some(0.1) }]);
        }
        assert_eq!(
            queue.estimator.warning().is_some_and(|it| it.to_string().contains("clock")),
            warns
        );
    }
}

#[test]
fn a_purge_swallows_no_later_traffic() {
    let mut queue = TestQueue::new();
    queue.reading.ready = 100_000;
    queue.run_traffic(5, 0, 0);
    queue.reading.ready = 0;
    queue.run_traffic(30, 10, 10);
    assert!((queue.estimator.metrics().arrival_rate.unwrap() - 10.0).abs() < 1.0);
}

#[test]
fn messages_age_while_nothing_is_finished() {
    let mut queue = TestQueue::new();
    queue.run_traffic(10, 4, 4);
    queue.reading.ready = 50;
    queue.stats.unacked = Some(2);
    queue.counters.delivered += 2;
    queue.run_traffic(60, 0, 0);
    assert!((57.0..61.0).contains(&queue.estimator.metrics().oldest_age.unwrap()));
    assert!(queue.estimator.critical_time([95.0])[0].unwrap() > 55.0);
}

#[test]
fn a_timestamp_dates_an_old_backlog_in_any_unit_unless_it_cannot_be_right() {
    let sent = START as u64 - 600;
    for (timestamp, age) in [
        (Some(sent), Some(600.0)),
        (Some(sent * 1000), Some(600.0)),
        (Some(sent * 1_000_000), Some(600.0)),
        (Some(sent + 1200), None),
        (Some(0), None),
        (None, None),
    ] {
        let mut queue = TestQueue::new();
        queue.reading.ready = 10;
        queue.stats.head_timestamp = timestamp;
        queue.read(&[]);
        assert_eq!(queue.estimator.metrics().oldest_age, age, "{timestamp:?}");
        let ignored = matches!(queue.estimator.warning(), Some(Warning::TimestampIgnored { .. }));
        assert_eq!(ignored, timestamp.is_some() && age.is_none());
    }
}

#[test]
fn workers_are_told_from_other_consumers_and_their_start_is_timed() {
    let mut queue = TestQueue::new();
    queue.fleet = Fleet::default();
    queue.reading.consumers = 3;
    queue.read(&[]);
    queue.fleet = Fleet { running: 2, containers: 2, ..Fleet::default() };
    queue.run_traffic(2, 0, 0);
    assert_eq!(
        (queue.estimator.metrics().consuming, queue.estimator.metrics().booting_for.len()),
        (0, 2)
    );
    // Each worker is three consumers.
    queue.reading.consumers = 9;
    queue.run_traffic(10, 0, 0);
    let metrics = queue.estimator.metrics();
    assert_eq!((metrics.consuming, metrics.external_workers), (2, 1.0));
    assert_eq!(metrics.startup.unwrap().first, 2.5);
}

#[test]
fn reports_are_exact_and_give_way_to_the_estimate_when_they_stop() {
    let mut queue = TestQueue::new();
    for index in 1..=100 {
        queue.counters.delivered += 1;
        queue.counters.finished += 1;
        queue.read(&[TimingReport {
            critical_time: f64::from(index) / 10.0,
            service_time: Some(0.1),
        }]);
    }
    assert_eq!(queue.estimator.source(), CriticalTimeSource::Reported);
    assert!((queue.estimator.critical_time([95.0])[0].unwrap() / 9.5 - 1.0).abs() < 0.005);
    queue.run_traffic(30, 10, 10);
    assert_eq!(queue.estimator.source(), CriticalTimeSource::Estimate);
}

/// The time since the last reading, a reading and a fleet.
fn any_step() -> impl Strategy<Value = (f64, QueueReading, Fleet)> {
    let count = || prop_oneof![Just(0), 0..20u64, 0..10_000_000u64];
    let counters = (count(), count(), any::<bool>()).prop_map(|(delivered, finished, live)| {
        Counters { delivered, finished, live, redelivered: 0 }
    });
    let stats = (prop::option::of(counters), prop::option::of(count()), any::<Option<u64>>())
        .prop_map(|(counters, unacked, head_timestamp)| QueueStats {
            counters,
            unacked,
            head_timestamp,
            ..QueueStats::default()
        });
    let reading =
        (count(), 0..40u32, prop::option::of(stats)).prop_map(|(ready, consumers, stats)| {
            QueueReading { ready, consumers, stats, ..QueueReading::default() }
        });
    let fleet = (0..9u32, 0..9u32, 0..3u32).prop_map(|(running, starting, draining)| Fleet {
        running,
        booting: 0,
        starting,
        draining,
        containers: running,
    });
    (prop_oneof![Just(0.0), Just(0.25), 0.0..12.0], reading, fleet)
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn nonsense_from_a_broker_gives_finite_metrics_and_a_count_within_bounds(
        steps in prop::collection::vec(any_step(), 1..60),
    ) {
        let mut queue = TestQueue::new();
        let mut scaler = PoolScaler::new(Policy::of_sla("p99 < 3s".parse().unwrap(), 0.0, 1, 30));
        for (span, reading, fleet) in steps {
            queue.seconds += span;
            queue.estimator.update(queue.now(), &reading, fleet, &[]);
            let metrics = queue.estimator.metrics();
            let [p95] = queue.estimator.critical_time([95.0]);
            let service = metrics.service.map(|service| service.mean);
            let values = [metrics.in_flight, metrics.oldest_age, metrics.arrival_rate, service, p95];
            prop_assert!(values.iter().flatten().all(|v| v.is_finite() && *v >= 0.0), "{values:?}");
            let decision = scaler.decide(&DecisionInput::new(queue.now(), fleet, Some(metrics)));
            prop_assert!((1..=30).contains(&decision.desired));
        }
    }
}
