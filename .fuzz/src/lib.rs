//! What the fuzz targets share. Their inputs are lines of text, so that seeds are easy to write.

use std::collections::HashMap;

use chrono::{DateTime, TimeDelta, Utc};
use queuepace::{
    DecisionInput, Estimator, Fleet, Now, Policy, PoolScaler, QueueReading, QueueStats,
    ScaleOutGuard, ServiceRef, Time, TimingReport, lint, pool_from_labels,
};
use toml::Table;

/// 2027-01-04 09:30:15 UTC.
pub const NOW: DateTime<Utc> = DateTime::from_timestamp(1_799_055_015, 0).unwrap();

/// Gives each key the next line, and leaves out those whose line is empty.
pub fn keys<'a>(names: &[&str], lines: &mut impl Iterator<Item = &'a str>) -> Table {
    let given = names.iter().zip(lines).filter(|(_, line)| !line.is_empty());
    given.map(|(name, line)| (name.to_string(), line.into())).collect()
}

/// The policy of a pool with these keys, if they are accepted.
pub fn policy(keys: Table) -> Option<Policy> {
    let labels = HashMap::from([("queuepace.rules".into(), keys.to_string())]);
    let service = ServiceRef::Compose("worker".into());
    Some(pool_from_labels("orders", &service, &labels, &Default::default())?.ok()?.policy)
}

/// Measures and decides for a few seconds from `start`, and shows all that a user would see.
pub fn run(policy: &Policy, start: DateTime<Utc>, head_timestamp: Option<u64>) {
    lint(policy, start);
    let (mut estimator, mut scaler) = (Estimator::default(), PoolScaler::new(policy.clone()));
    let mut guard = ScaleOutGuard::default();
    let fleet = Fleet { running: 2, ..Fleet::default() };
    let stats = Some(QueueStats { head_timestamp, unacked: Some(2), ..QueueStats::default() });
    for (second, ready) in [(0, 40), (1, 90), (9, 500), (11, 0), (19, 3)] {
        let now =
            Now { time: Time::START + second as f64, wall: start + TimeDelta::seconds(second) };
        let reading = QueueReading { ready, consumers: 2, stats, ..QueueReading::default() };
        estimator.update(
            now,
            &reading,
            fleet,
            &[TimingReport { critical_time: 2.0, service_time: Some(0.5) }],
        );
        let decision = scaler.decide(&DecisionInput::new(now, fleet, Some(estimator.metrics())));
        assert!(decision.desired <= decision.max);
        decision.reasons.iter().for_each(|reason| drop(reason.to_string()));
        guard.update(now.time, decision.sla, estimator.metrics());
        let warnings = guard.warnings(decision, estimator.metrics()).chain(estimator.warning());
        warnings.for_each(|warning| drop(warning.to_string()));
    }
}
