//! Policies and their limits, on metrics that are set by hand.

mod examples;
mod properties;
mod schedules;

use itertools::Itertools;

use crate::{
    config::Policy,
    config::{CustomMetrics, Invalid, MetricScope},
    control::{PoolScaler, what_if},
    decide::{DecisionInput, lint},
    model::{
        Builtin, Cohort, Decision, Fleet, Metric, Metrics, Now, Sample, ServiceModel, StartupTime,
        Time,
    },
    testing::{policy, wall},
};

/// A pool that decides once a second, on values that are set by hand.
struct Bench {
    scaler: PoolScaler,
    now: Now,
    fleet: Fleet,
    metrics: Metrics,
    external: Vec<(Metric, Sample<'static>)>,
    /// New workers do not come up.
    stalled: bool,
}

impl Bench {
    fn new(policy: Policy, workers: u32) -> Self {
        let mut bench = Self {
            scaler: PoolScaler::new(policy),
            now: Now { time: Time::START, wall: wall("2027-01-06 12:00") },
            fleet: Fleet::default(),
            metrics: Metrics {
                in_flight: Some(0.0),
                observed_for: 60.0,
                ever_consumed: true,
                ..Metrics::default()
            },
            external: Vec::new(),
            stalled: false,
        };
        bench.reach(workers);
        bench
    }

    /// Takes words such as `backlog=5`, or `cpu=60,40` for two workers. All else is missing.
    fn set(&mut self, words: &[&str]) -> Vec<(Metric, f64)> {
        let names = MetricScope { custom_metrics: &CustomMetrics::new(), pools: None };
        let mut given = Vec::new();
        self.external.clear();
        for (name, values) in words.iter().filter_map(|word| word.split_once('=')) {
            let metric = names.metric(name).unwrap();
            let values = values.split(',').map(|value| metric.unit().parse(value).unwrap());
            let values = values.collect_vec();
            given.push((metric.clone(), values.iter().sum::<f64>() / values.len() as f64));
            let metrics = &mut self.metrics;
            match (&metric, values[0]) {
                (Metric::Own(Builtin::Backlog), ready) => metrics.ready = ready as u64,
                (Metric::Own(Builtin::ServiceTime), mean) => {
                    metrics.service =
                        Some(ServiceModel { mean, spread: 0.1, concurrency: 1.0, prefetch: 1.0 });
                }
                (Metric::Own(Builtin::OldestAge), age) => {
                    metrics.waiting = vec![Cohort { age, count: metrics.ready as f64 }];
                    (metrics.oldest_age, metrics.busy) = (Some(age), Some(metrics.total_workers()));
                }
                _ => {}
            }
            self.external.push((metric, Sample::of(values)));
        }
        self.external.push((Metric::Own(Builtin::Backlog), Sample::Missing));
        given
    }

    fn reach(&mut self, count: u32) {
        let running = if self.stalled { count.min(self.fleet.running) } else { count };
        self.fleet = Fleet {
            running,
            starting: count - running,
            draining: 0,
            booting: 0,
            containers: running,
        };
        self.metrics.consuming = running;
    }

    fn decide(&mut self) -> Decision {
        let input = DecisionInput::new(self.now, self.fleet, Some(&self.metrics));
        self.scaler.decide(&DecisionInput { rule_samples: &self.external, ..input }).clone()
    }

    /// One second, in which the workers follow the decision.
    fn tick(&mut self) -> Decision {
        let decision = self.decide();
        if decision.desired != self.fleet.running {
            self.reach(decision.desired);
            self.decide();
        }
        self.now =
            Now { time: self.now.time + 1.0, wall: self.now.wall + chrono::TimeDelta::seconds(1) };
        decision
    }

    fn run(&mut self, seconds: u64) -> Decision {
        (1..seconds).for_each(|_| drop(self.tick()));
        self.tick()
    }
}

fn reasons(decision: &Decision) -> String {
    decision.reasons.iter().join("; ")
}

#[test]
fn tracking_adds_at_once_and_removes_only_what_was_spare_for_a_minute() {
    let policy = policy("track = [{ metric = 'backlog_per_worker', target = 10, window = '1s' }]");
    let mut bench = Bench::new(policy.unwrap(), 1);
    for (backlog, seconds, workers) in
        [("100", 2, 10), ("60", 30, 10), ("20", 30, 10), ("20", 5, 6), ("20", 30, 2)]
    {
        bench.set(&[&format!("backlog={backlog}")]);
        assert_eq!(bench.run(seconds).desired, workers, "{backlog} for {seconds} s");
    }
}

#[test]
fn tracking_an_average_does_not_overshoot_on_what_is_left_in_its_window() {
    let policy = policy("track = [{ metric = 'cpu', target = 50, window = '5m' }]");
    let mut bench = Bench::new(policy.unwrap(), 3);
    for _ in 0..900 {
        bench.set(&[&format!("cpu={}", 225.0 / f64::from(bench.fleet.running))]);
        assert!(bench.tick().desired <= 5);
    }
    assert_eq!(bench.fleet.running, 5);
}

#[test]
fn a_critical_time_rule_sees_what_waits_and_forgets_what_is_over() {
    let rule = "step = [{ metric = 'critical_time_p95', steps = [
        { when = '>= 2s', change = '+1' }, { when = '< 1s', change = '-1' }] }]";
    let mut bench = Bench::new(policy(&format!("min = 1\n{rule}")).unwrap(), 1);
    // Nothing finishes.
    bench.metrics.waiting = vec![Cohort { age: 30.0, count: 5.0 }];
    assert!(reasons(&bench.run(11)).starts_with("critical_time_p95 is 30 s (>= 2 s): +1"));

    bench.metrics.waiting = vec![Cohort { age: 0.1, count: 5000.0 }];
    bench.metrics.new_critical_times =
        vec![Cohort { age: 1.5, count: 96.0 }, Cohort { age: 9.0, count: 4.0 }];
    let recovered = bench.run(120);
    assert_eq!(reasons(&recovered), "critical_time_p95 is 1.5 s, which matches no step");
    assert_eq!(recovered.desired, 2);

    (bench.metrics.waiting, bench.metrics.new_critical_times) = (Vec::new(), Vec::new());
    bench.metrics.oldest_age = Some(0.0);
    assert_eq!(bench.run(30).desired, 1);
}

#[test]
fn no_rule_stops_a_worker_while_the_broker_may_hide_its_work() {
    let rule = "track = [{ metric = 'backlog_per_worker', target = 10 }]";
    type Doubt = fn(&mut Metrics);
    let doubts: [(Doubt, u32); 4] = [
        (|metrics| metrics.observed_for = 1.0, 3),
        (|metrics| (metrics.in_flight, metrics.unacked_withheld) = (None, true), 3),
        (|metrics| metrics.in_flight = None, 1),
        (|metrics| (metrics.in_flight, metrics.quiet_for) = (None, 60.0), 0),
    ];
    for (doubt, kept) in doubts {
        let mut bench = Bench::new(policy(rule).unwrap(), 3);
        doubt(&mut bench.metrics);
        assert_eq!(bench.run(200).desired, kept);
    }
}

#[test]
fn a_total_over_a_window_with_a_gap_is_not_taken_for_a_low_one() {
    let rule = "step = [{ metric = 'arrival_rate', statistic = 'total', grain = '1m', \
                steps = [{ when = '< 500', change = '-1' }] }]";
    let mut bench = Bench::new(policy(rule).unwrap(), 5);
    for (words, seconds) in [("", 45), ("arrival_rate=10", 100), ("", 20), ("arrival_rate=10", 200)]
    {
        bench.set(&[words]);
        assert_eq!(bench.run(seconds).desired, 5);
    }
    bench.set(&["arrival_rate=1"]);
    assert_eq!(bench.run(60).desired, 4);
}

#[test]
fn an_idle_worker_s_cpu_keeps_it_only_if_nothing_else_would_bring_it_back() {
    let cpu = "{ metric = 'cpu', target = 70 }";
    let backlog = "{ metric = 'backlog_per_worker', target = 10 }";
    for (rules, kept) in [(cpu.to_owned(), 1), (format!("{cpu}, {backlog}"), 0)] {
        let mut bench = Bench::new(policy(&format!("track = [{rules}]")).unwrap(), 3);
        bench.set(&["cpu=0.1%", "backlog=0"]);
        assert_eq!(bench.run(200).desired, kept, "{rules}");
    }
}

#[test]
fn the_first_worker_s_start_is_neither_missing_data_nor_load() {
    let keys = "default = 4\ntrack = [{ metric = 'cpu', target = 50 }, \
                { metric = 'backlog_per_worker', target = 10 }]";
    let mut bench = Bench::new(policy(keys).unwrap(), 0);
    for (words, seconds, workers) in [
        ("backlog=0", 60, 0),
        ("backlog=1", 4, 1),
        ("backlog=1 cpu=400%", 6, 1),
        ("backlog=1 cpu=20%", 30, 1),
        ("backlog=1", 15, 4),
    ] {
        bench.set(&words.split(' ').collect_vec());
        assert_eq!(bench.run(seconds).desired, workers, "{words}");
    }
}

#[test]
fn a_revised_policy_keeps_the_windows_of_its_unchanged_rules() {
    let rule = "{ metric = 'cpu', window = '1h', steps = [{ when = '< 20', change = '-1' }] }";
    let mut bench = Bench::new(policy(&format!("step = [{rule}]")).unwrap(), 5);
    bench.set(&["cpu=10", "backlog=0"]);
    assert_eq!(bench.run(3590).desired, 5);
    let more = "{ metric = 'backlog', steps = [{ when = '> 9', change = '+1' }] }";
    bench.scaler.decider.set_policy(policy(&format!("step = [{more}, {rule}]")).unwrap());
    assert_eq!(bench.run(15).desired, 4);
}

#[test]
fn check_warns_of_what_is_probably_not_meant() {
    let cpu = |steps| format!("step = [{{ metric = 'cpu', steps = [{steps}] }}]");
    let (out, back) = ("{ when = '> 70', change = '+1' }", "{ when = '< 30', change = '-1' }");
    let both = format!("{out}, {back}");
    let close = format!("{out}, {{ when = '< 50', change = '-1' }}");
    let profiles = |first, second| {
        format!("sla = '5s'\nprofile = [{{ name = 'a', {first} }}, {{ name = 'b', {second} }}]")
    };
    for (keys, warning) in [
        (format!("min = 1\n{}", cpu(&*both)), ""),
        (format!("sla = '5s'\n{}", cpu(out)), ""),
        (format!("min = 1\n{}", cpu(out)), "no rule has an opposite that scales in"),
        (format!("min = 1\n{}", cpu(back)), "no rule has an opposite that scales out"),
        (cpu(&both), "with none nothing starts one"),
        (cpu(&both).replace("cpu", "backlog"), "wait for ever"),
        (format!("min = 1\n{}", cpu(&close)), "flap: going from 3 to 2 workers"),
        (format!("min = 3\n{}", cpu(&close)), ""),
        (format!("track = [{{ metric = 'utilization', target = 50 }}]\n{}", cpu(back)), "mixed"),
        ("track = [{ metric = 'arrival_rate', target = 5 }]".into(), "set per_worker = true"),
        (profiles("days = 'mon-fri'", "days = 'fri', from = '20:00', to = '02:00'"), ""),
        (profiles("days = 'mon-fri'", "days = 'tue'"), "profile `b`: it can never be active"),
        (profiles("days = 'mon'", "cron = '0 0 29 2 *', until = '0 0 * * *'"), ""),
        (profiles("days = 'mon'", "start = 2026-01-01, end = 2026-01-02"), "its end has passed"),
    ] {
        let lint = lint(&policy(&keys).unwrap(), wall("2027-01-06"));
        assert_eq!(lint.len(), usize::from(!warning.is_empty()), "{keys}: {lint:?}");
        assert!(lint.concat().contains(warning), "{keys}: {lint:?}");
    }
}
