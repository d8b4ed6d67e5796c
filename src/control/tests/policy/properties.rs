//! What holds for any rules and readings.

use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

const METRICS: [&str; 4] = ["backlog", "cpu", "memory", "arrival_rate"];

/// One rule as a TOML table.
fn rule() -> impl Strategy<Value = String> {
    let one = |words: &'static [&'static str]| prop::sample::select(words);
    let metric = || one(&["backlog", "backlog_per_worker", "cpu", "memory", "arrival_rate"]);
    let statistic = || one(&["average", "min", "max", "total", "last", "count"]);
    let track =
        (metric(), 1..100, any::<bool>(), 1..9).prop_map(|(metric, target, back, after)| {
            format!(
                "[[pools.p.track]]\nmetric = '{metric}'\ntarget = {target}\nscale_in = {back}\n\
             scale_in_after = '{after}s'\nwindow = '2s'\n"
            )
        });
    let step = (
        one(&[">", ">=", "<", "<=", "==", "!="]),
        0..100,
        one(&["+1", "+7", "+30%", "-1", "-4", "-50%", "-100%", "=0", "=6", "0"]),
    );
    let steps = (metric(), statistic(), statistic(), 1..4, 0..9, step).prop_map(
        |(metric, statistic, aggregate, window, cooldown, (operator, threshold, change))| {
            format!(
                "[[pools.p.step]]\nmetric = '{metric}'\ngrain = '1s'\nwindow = '{window}s'\n\
                 statistic = '{statistic}'\naggregate = '{aggregate}'\ncooldown = '{cooldown}s'\n\
                 steps = [{{ when = '{operator} {threshold}', change = '{change}' }}]\n"
            )
        },
    );
    prop_oneof![track, steps]
}

#[derive(Clone, Debug)]
struct Case {
    min: u32,
    max: u32,
    keys: String,
    rules: [Vec<String>; 2],
    workers: u32,
    /// A value or none for each of [`METRICS`], whether workers stall, and for how many seconds.
    readings: Vec<([Option<u32>; 4], bool, u64)>,
}

fn case() -> impl Strategy<Value = Case> {
    let orders = prop::collection::vec(rule(), 1..6)
        .prop_flat_map(|rules| [Just(rules.clone()).prop_shuffle(), Just(rules).prop_shuffle()]);
    let values = [(); 4].map(|()| prop::option::weighted(0.9, prop_oneof![Just(0), 0..120u32]));
    let readings = prop::collection::vec((values, prop::bool::weighted(0.2), 1..15u64), 1..12);
    let switches = (any::<bool>(), prop::bool::weighted(0.2));
    (0..4u32, 0..30u32, 0..30u32, switches, orders, 0..40u32, readings).prop_map(
        |(min, more, default, (any, sla), rules, workers, readings)| {
            let (max, when) = (min + more, if any { "any" } else { "all" });
            let keys = format!(
                "min = {min}\nmax = {max}\ndefault = {}\nscale_in_when = '{when}'\n\
                 warmup = '2s'\nsla = '{}'\n",
                default.min(max),
                if sla { "5s" } else { "off" },
            );
            Case { min, max, keys, rules, workers, readings }
        },
    )
}

/// For each second: the count before, the count decided, and whether a rule lacked its metric.
fn play(case: &Case, order: usize) -> Vec<(u32, u32, bool)> {
    let policy = policy(&format!("{}{}", case.keys, case.rules[order].concat())).unwrap();
    let mut bench = Bench::new(policy.clone(), case.workers);
    let mut seconds = Vec::new();
    for (values, stalled, time) in &case.readings {
        let words = METRICS.iter().zip(values);
        let words = words.filter_map(|(name, value)| Some(format!("{name}={}", (*value)?)));
        let given = bench.set(&words.collect_vec().iter().map(String::as_str).collect_vec());
        let lacking = policy.metrics().any(|used| given.iter().all(|(metric, _)| metric != used));
        bench.stalled = *stalled;
        seconds.extend((0..*time).map(|_| (bench.fleet.size(), bench.tick().desired, lacking)));
    }
    seconds
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 500,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_count_is_within_bounds(case in case()) {
        for (_, count, _) in play(&case, 0) {
            prop_assert!((case.min..=case.max).contains(&count));
        }
    }

    #[test]
    fn the_order_of_the_rules_does_not_matter(case in case()) {
        prop_assert_eq!(play(&case, 0), play(&case, 1));
    }

    #[test]
    fn missing_data_never_lowers_the_count(case in case()) {
        for (before, count, _) in play(&case, 0).into_iter().filter(|(.., lacking)| *lacking) {
            prop_assert!(count >= before.min(case.max));
        }
    }
}
