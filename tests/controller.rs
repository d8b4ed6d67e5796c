//! Measuring and deciding together, against the simulated world's own record.

use std::ops::ControlFlow;

use proptest::prelude::*;
use queuepace::{
    Counting, FixedScaler, Load, Message, Outcome, Pattern, Policy, QueuepaceScaler, Reason,
    Replay, Setup, Sla, SlaReason, World, run_simulation, smallest_fixed,
};

const SETUP: Setup = Setup {
    startup: 2.0,
    start_gap: 0.0,
    concurrency: 1,
    prefetch: 1,
    counting: Counting::Management,
};
const COUNTINGS: [Counting; 3] = [Counting::Management, Counting::Prometheus, Counting::None];

fn traffic(pattern: Pattern, rate: f64, length: f64, service_time: f64) -> Load {
    let replay = Replay { from: 0.0, length: None, scale: 1.0, service_time, spread: 0.5, seed: 7 };
    pattern.trace(rate, length, 7).unwrap().replay(&replay).unwrap()
}

/// Messages of one second each, all at once.
fn dump(count: usize, length: f64) -> Load {
    Load { messages: vec![Message { at: 20.2, work: 1.0 }; count], length }
}

fn policy(sla: &str, max: u32) -> Policy {
    Policy::of_sla(sla.parse().unwrap(), 0.0, 0, max)
}

/// Plays `load` on an empty pool.
fn play(
    load: &Load,
    setup: Setup,
    policy: Policy,
    mut see: impl FnMut(&World, &QueuepaceScaler),
) -> Outcome {
    let (sla, mut scaler) =
        (policy.default_profile.sla, QueuepaceScaler::new(policy, Default::default()));
    run_simulation(load, setup, 0, sla, &mut scaler, |world, scaler, _| {
        see(world, scaler);
        ControlFlow::Continue(())
    })
}

#[test]
fn the_very_first_burst_is_met_in_time_and_the_pool_goes_back_to_zero() {
    for counting in COUNTINGS {
        let (mut size, mut last_busy, mut last_up) = (0, 0.0, 0.0);
        let setup = Setup { counting, ..SETUP };
        let outcome = play(&dump(500, 300.0), setup, policy("20s", 200), |world, _| {
            let (totals, before) =
                (world.totals(), std::mem::replace(&mut size, world.fleet().size()));
            assert!(size <= before || totals.ready > 0, "a start after the queue had emptied");
            assert!(size > 0 || totals.ready == 0, "a message waits for a worker to be asked for");
            last_busy = if totals.ready + totals.unacked > 0 { world.now() } else { last_busy };
            last_up = if size > 0 { world.now() } else { last_up };
        });
        assert!(outcome.keeps_sla() && outcome.starts < 80, "{counting:?}: {}", outcome.starts);
        let allowed = if counting == Counting::None { 120.0 } else { 90.0 };
        assert!(last_up - last_busy < allowed, "{counting:?}: {last_up} {last_busy}");
    }
}

#[test]
fn steady_load_settles_with_at_most_a_start_a_minute() {
    for workers in [2.0, 5.0, 12.0] {
        let (mut size, mut starts) = (0, 0);
        let load = traffic(Pattern::Steady, workers * 2.0, 2400.0, 0.5);
        let outcome = play(&load, SETUP, policy("p95 < 8s", 100), |world, _| {
            let before = std::mem::replace(&mut size, world.fleet().size());
            starts += if world.now() > 600.0 { size.saturating_sub(before) } else { 0 };
        });
        assert!(outcome.keeps_sla() && starts <= 30, "{workers} workers: {starts} starts");
        assert!(outcome.cost() < 1.4, "{workers} workers: {}", outcome.cost());
    }
}

#[test]
fn service_time_start_up_time_and_concurrency_are_learned() {
    for (concurrency, prefetch) in [(1, 1), (8, 8), (4, 16)] {
        let setup = Setup { concurrency, prefetch, start_gap: 0.25, ..SETUP };
        let load = traffic(Pattern::Bursts, 4.0 * f64::from(concurrency), 3600.0, 1.0);
        let mut learned = None;
        play(&load, setup, policy("20s", 100), |world, scaler| {
            let metrics = scaler.estimator().metrics();
            learned = if world.totals().ready > 100 {
                metrics.service.zip(metrics.startup)
            } else {
                learned
            };
        });
        let (service, startup) = learned.unwrap();
        assert!((service.throughput() / f64::from(concurrency) - 1.0).abs() < 0.15, "{service:?}");
        assert!(
            (startup.first - 2.0).abs() < 0.5 && (startup.per_additional_worker - 0.25).abs() < 0.1,
            "{startup:?}"
        );
    }
}

#[test]
fn the_estimated_p95_of_a_burst_is_within_a_fifth_of_the_truth() {
    let countings = [Counting::Management, Counting::Prometheus];
    // A burst may come at any moment between two refreshes of the statistics.
    for (prefetch, counting, phase) in itertools::iproduct!([1, 50], countings, 0..5) {
        let mut load = traffic(Pattern::Steady, 4.0, 100.0, 0.3);
        let bursts = load.messages.iter().take(300).zip(0..).map(|(message, n)| Message {
            at: f64::from(n / 100 * 30 + 10 + phase) + 0.3,
            ..*message
        });
        load.messages.extend(Vec::from_iter(bursts));
        load.messages.sort_by(|a, b| a.at.total_cmp(&b.at));
        let four = Policy::of_sla("30s".parse().unwrap(), 0.0, 4, 4);
        let mut estimate = None;
        let outcome = play(&load, Setup { prefetch, counting, ..SETUP }, four, |_, scaler| {
            [estimate] = scaler.estimator().critical_time([95.0]);
        });
        let ratio = estimate.unwrap() / outcome.percentile(95.0).unwrap();
        assert!((0.8..1.2).contains(&ratio), "prefetch {prefetch}, {counting:?}, {phase}: {ratio}");
    }
}

#[test]
fn a_start_that_is_slower_than_the_limit_gets_a_reserve() {
    let (load, mut fewest) = (traffic(Pattern::Steady, 0.05, 14_400.0, 1.0), u32::MAX);
    let outcome = play(&load, Setup { startup: 30.0, ..SETUP }, policy("10s", 10), |world, _| {
        fewest = if world.now() > 600.0 { fewest.min(world.fleet().size()) } else { fewest };
    });
    assert!(outcome.keeps_sla() && fewest == 1, "{fewest}, {}", outcome.late_share());
}

#[test]
fn deadlines_ask_for_no_more_workers_than_there_are_messages() {
    for (sla, start_gap) in itertools::iproduct!(["500ms", "1.5s", "3s"], [0.0, 0.25, 2.0]) {
        let (mut load, mut most) = (dump(24, 60.0), 0);
        load.messages.splice(..0, [0.1, 3.0, 3.0].map(|at| Message { at, work: 1.0 }));
        let setup = Setup { start_gap, startup: 0.5, counting: Counting::Prometheus, ..SETUP };
        play(&load, setup, policy(sla, 100), |_, scaler| {
            if let [Reason::Sla(SlaReason::Deadline { workers, .. })] =
                scaler.decision().reasons[..]
            {
                most = most.max(workers);
            }
        });
        assert!(most <= 26, "{sla}, {start_gap}: {most}");
    }
}

#[test]
fn headroom_buys_a_lower_critical_time() {
    let (load, sla) = (traffic(Pattern::Bursts, 3.0, 3600.0, 1.0), "20s".parse().unwrap());
    let [plain, roomy] = [0.0, 0.5]
        .map(|headroom| play(&load, SETUP, Policy::of_sla(sla, headroom, 0, 200), |_, _| {}));
    assert!(roomy.percentile(95.0).unwrap() < 10.0 && plain.percentile(95.0).unwrap() > 10.0);
    assert!(roomy.starts > plain.starts);
}

#[test]
fn the_world_agrees_with_queueing_theory() {
    // Random arrivals at one server that is half busy wait, on average, (1 + CV²) / 2 services.
    let (load, mut total) = (traffic(Pattern::Steady, 5.0, 20_000.0, 0.1), 0.0);
    let outcome = run_simulation(&load, SETUP, 1, None, &mut FixedScaler(1), |world, _, _| {
        total += world.finished().iter().map(|(_, time)| time).sum::<f64>();
        ControlFlow::Continue(())
    });
    let expected = 0.1 * (1.0 + 0.25f64.exp() / 2.0);
    assert!((total / outcome.messages as f64 / expected - 1.0).abs() < 0.02);
    assert!((outcome.cost() - 2.0).abs() < 0.02);
}

#[test]
fn the_smallest_fixed_pool_is_found() {
    let sla: Sla = "p99 < 10.5s".parse().unwrap();
    assert_eq!(smallest_fixed(&dump(100, 60.0), SETUP, sla).unwrap().0, 10);
    assert!(smallest_fixed(&dump(100, 60.0), SETUP, "500ms".parse().unwrap()).is_none());
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48,
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_message_is_done_once_within_the_maximum(
        pattern in prop::sample::select(&[Pattern::Steady, Pattern::Bursts, Pattern::Batches]),
        counting in prop::sample::select(&COUNTINGS),
        (rate, service_time, startup) in (0.2..10.0, 0.01..3.0, 0.0..20.0),
        (concurrency, buffer, max) in (1..9u32, 0..30u32, 1..40u32),
        limit in 1..60u32,
    ) {
        let setup = Setup { startup, start_gap: 0.1, concurrency, prefetch: concurrency + buffer, counting };
        let load = traffic(pattern, rate, 400.0, service_time);
        let outcome = play(&load, setup, policy(&format!("{limit}s"), max), |world, _| {
            assert!(world.fleet().size() <= max);
        });
        let work: f64 = load.messages.iter().map(|message| message.work).sum();
        prop_assert_eq!(outcome.messages, load.messages.len() as u64);
        prop_assert!((outcome.busy_seconds * f64::from(concurrency) / work - 1.0).abs() < 1e-9);
        prop_assert!(outcome.cost() >= 1.0);
    }
}
