//! The time to try, and then profiles with a line for each key.
#![no_main]

use chrono_tz::Tz;
use queuepace::{Date, what_if};
use queuepace_fuzz::{NOW, keys, policy, run};

const KEYS: [&str; 9] = ["name", "timezone", "days", "from", "to", "cron", "until", "start", "end"];

libfuzzer_sys::fuzz_target!(|text: &str| {
    let mut lines = text.lines();
    let at = lines.next().and_then(|line| line.parse::<Date>().ok());
    let at = at.map_or(NOW, |date| date.moment(Tz::UTC));
    let profile = || Some(keys(&KEYS, &mut lines)).filter(|profile| !profile.is_empty());
    let mut profiles = Vec::from_iter(std::iter::from_fn(profile));
    profiles.iter_mut().for_each(|profile| drop(profile.insert("min".into(), 5.into())));
    let Some(policy) = policy([("profile".into(), profiles.into())].into_iter().collect()) else {
        return;
    };
    let decision = what_if(&policy, at, 1, &[]);
    assert_eq!(decision.desired == 5, &*decision.profile != "default");
    run(&policy, at, None);
});
