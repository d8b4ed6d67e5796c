//! Saturation and its look-alikes, on a queue whose output is a formula.

use queuepace::{
    config::Policy,
    decide::{Decider, Situation},
    measure::Meter,
    model::{Bottleneck, Counters, Fleet, Now, QueueReading, QueueStats, Time, Warning},
};

struct Step {
    workers: u32,
    ready: u64,
    warnings: Vec<Warning>,
}

/// Plays `seconds` of 30 messages a second under a 10 s SLA, and returns one step for each second.
/// `output` is the most messages a second, given the time and the workers.
fn play(seconds: usize, max: u32, output: impl Fn(f64, f64) -> f64) -> Vec<Step> {
    let mut decider = Decider::new(Policy::of_sla("10s".parse().unwrap(), 0.0, 0, max));
    let (mut meter, mut workers, mut done) = (Meter::default(), 0, 0.0);
    let steps = (0..2 * seconds).map(|tick| {
        let (time, sent) = (tick as f64 / 2.0, 15.0 * tick as f64);
        done = f64::min(done + output(time, f64::from(workers)) / 2.0, (sent - 6.0).max(0.0));
        let held = (sent - done).min(workers.into()) as u64;
        let (finished, ready) = (done as u64, sent as u64 - done as u64 - held);
        let counters =
            Counters { delivered: finished + held, finished, redelivered: 0, live: true };
        let stats =
            QueueStats { counters: Some(counters), unacked: Some(held), ..QueueStats::default() };
        let reading = QueueReading {
            ready,
            consumers: workers,
            stats: Some(stats),
            ..QueueReading::default()
        };
        let now = Now { time: Time::START + time, wall: Default::default() };
        let fleet = Fleet { running: workers, containers: workers, ..Fleet::default() };
        meter.read(now, &reading, fleet, &[]);
        let decision = decider.decide(Situation::new(now, fleet, Some(meter.metrics())));
        workers = decision.desired.min(workers + 2);
        Step { workers, ready, warnings: decider.warnings(&decision, meter.metrics()).collect() }
    });
    steps.collect::<Vec<_>>().into_iter().step_by(2).collect()
}

fn saturated(step: &Step) -> bool {
    step.warnings
        .iter()
        .any(|warning| matches!(warning, Warning::Bottleneck(Bottleneck::Saturated { .. })))
}

#[test]
fn workers_that_add_nothing_are_given_back_until_the_dependency_recovers() {
    // The database serves four at a time, at 0.2 s each, for ten minutes.
    let steps =
        play(1200, 40, |time, workers| 5.0 * workers.min(if time < 600.0 { 4.0 } else { 99.0 }));
    let held = &steps[180..600];
    assert!(held.iter().all(|step| saturated(step) && (4..=9).contains(&step.workers)));
    assert!(held.iter().any(|step| step.workers > held[0].workers), "it never probes");
    assert!(steps[900..].iter().all(|step| step.warnings.is_empty() && step.ready < 300));
}

#[test]
fn slower_messages_are_met_with_more_workers() {
    let steps = play(600, 100, |time, workers| workers * if time < 200.0 { 5.0 } else { 1.0 });
    assert!(!steps.iter().any(saturated));
    assert!(steps[300..].iter().all(|step| step.workers >= 28 && step.ready < 300));
}

#[test]
fn slower_messages_at_the_maximum_cost_one_short_trial_and_are_called_an_overload() {
    let steps = play(600, 20, |time, workers| workers * if time < 200.0 { 5.0 } else { 1.0 });
    assert!(steps[230..].iter().filter(|step| step.workers < 20).count() <= 20);
    let last = steps.last().unwrap();
    let [Warning::Overload(overload)] = last.warnings[..] else { panic!("{:?}", last.warnings) };
    assert!((overload.critical_time / (last.ready as f64 / 20.0) - 1.0).abs() < 0.05);
    assert!(overload.needed > 30 && overload.clear_in.is_none());
}

#[test]
fn workers_that_finish_nothing_do_not_drive_the_pool_to_its_maximum() {
    let steps = play(
        400,
        200,
        |time, workers| if (100.0..200.0).contains(&time) { 0.0 } else { 5.0 * workers },
    );
    let stuck =
        |step: &Step| matches!(step.warnings[..], [Warning::Bottleneck(Bottleneck::Stuck { .. })]);
    assert!(steps[110..200].iter().all(|step| stuck(step) && step.workers < 30));
    assert!(steps[260..].iter().all(|step| step.warnings.is_empty() && step.ready < 300));
}
