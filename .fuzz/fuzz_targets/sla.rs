//! An SLA, and a headroom on the next line.
#![no_main]

use queuepace_fuzz::{NOW, keys, policy, run};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Some(policy) = policy(keys(&["sla", "headroom"], &mut text.lines())) else { return };
    if let Some(sla) = policy.default_profile.sla {
        assert!(sla.limit() > 0.0 && (0.0..=1.0).contains(&sla.budget()), "{sla}");
    }
    run(&policy, NOW, None);
});
