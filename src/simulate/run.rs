//! Plays a load against a scaler.

use std::ops::ControlFlow;

use super::{FixedScaler, Load, Outcome, Scaler, Setup, World};
use crate::model::{Seconds, Sla};

/// A run whose scaler leaves messages waiting is given up this long after its last arrival.
const OVERTIME: Seconds = 7.0 * 86_400.0;

/// Plays `load` with `workers` up at the start. `watch` sees each step, and may end the run.
pub fn run<S: Scaler>(
    load: &Load,
    setup: Setup,
    workers: u32,
    sla: Option<Sla>,
    scaler: &mut S,
    mut watch: impl FnMut(&World, &S, &Outcome) -> ControlFlow<()>,
) -> Outcome {
    let mut world = World::new(&load.messages, setup, workers);
    let mut outcome = Outcome::new(sla);
    loop {
        let desired = scaler.desired(&world);
        world.scale_to(desired);
        let done = world.now() >= load.length && world.is_drained();
        let given_up = world.now() >= load.length + OVERTIME;
        if watch(&world, scaler, &outcome).is_break() || done || given_up {
            return outcome.close(&world);
        }
        world.advance();
        outcome.record(world.finished());
    }
}

/// The smallest fixed pool that keeps the SLA and its outcome, if any pool does.
pub fn smallest_fixed(load: &Load, setup: Setup, sla: Sla) -> Option<(u32, Outcome)> {
    if load.share_over_limit(sla) > sla.budget() {
        return None;
    }
    let allowed_late = sla.budget() * load.messages.len() as f64;
    let outcome_if_enough = |workers| {
        let stop_once_missed = |_: &World, _: &FixedScaler, outcome: &Outcome| {
            let is_missed = outcome.late as f64 > allowed_late;
            if is_missed { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        let outcome =
            run(load, setup, workers, Some(sla), &mut FixedScaler(workers), stop_once_missed);
        outcome.keeps_sla().then_some(outcome)
    };

    // Doubles the pool until it is enough. With a worker for each message, nothing waits.
    let mut too_few = 0;
    let mut enough = load.workers_needed(load.length, setup.concurrency).ceil().max(1.0) as u32;
    let mut best = loop {
        if let Some(outcome) = outcome_if_enough(enough) {
            break outcome;
        }
        if enough as usize > load.messages.len() {
            return None;
        }
        too_few = enough;
        enough *= 2;
    };
    while enough - too_few > 1 {
        let middle = too_few.midpoint(enough);
        if let Some(outcome) = outcome_if_enough(middle) {
            enough = middle;
            best = outcome;
        } else {
            too_few = middle;
        }
    }
    Some((enough, best))
}
