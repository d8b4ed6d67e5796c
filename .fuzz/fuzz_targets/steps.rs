//! A step rule: a line for each of its keys, and then two for each step.
#![no_main]

use queuepace::{Rule, what_if};
use queuepace_fuzz::{NOW, keys, policy, run};

const KEYS: [&str; 7] =
    ["metric", "grain", "window", "statistic", "aggregate", "min_change", "cooldown"];

libfuzzer_sys::fuzz_target!(|text: &str| {
    let mut lines = text.lines();
    let mut rule = keys(&KEYS, &mut lines);
    let step = || Some(keys(&["when", "change"], &mut lines)).filter(|step| !step.is_empty());
    rule.insert("steps".into(), Vec::from_iter(std::iter::from_fn(step)).into());
    let pool = [("step".into(), vec![rule].into()), ("max".into(), 50.into())];
    let Some(policy) = policy(pool.into_iter().collect()) else { return };
    let [Rule::Steps(rule)] = &policy.rules[..] else { panic!("{:?}", policy.rules) };
    for step in &rule.steps {
        for value in [step.when.threshold, step.when.threshold + 1.0, 0.0] {
            let decision = what_if(&policy, NOW, 7, &[(rule.signal.metric.clone(), value)]);
            assert!(decision.desired <= 50);
            decision.reasons.iter().for_each(|reason| drop(reason.to_string()));
        }
    }
    run(&policy, NOW, None);
});
