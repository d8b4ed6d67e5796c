//! A simulated queue and workers around the daemon's own control loop.

mod outcome;
mod pattern;
mod plot;
mod scaler;
mod trace;
mod trace_file;
mod world;

pub use outcome::Outcome;
pub use pattern::Pattern;
pub use plot::Plot;
#[cfg(test)]
pub(crate) use scaler::unnamed_workers;
pub use scaler::{Fixed, Queuepace, Scaler};
pub use trace::{Message, Replay, Trace};
pub use world::{Counting, Setup, Totals, World};

use std::ops::ControlFlow;

use crate::model::{Seconds, Sla};

/// How often the scaler is asked.
pub const TICK: Seconds = 0.5;
/// A run whose scaler leaves messages waiting is given up this long after its last arrival.
const OVERTIME: Seconds = 7.0 * 86_400.0;

/// The messages of one run, in order of arrival.
pub struct Load {
    pub messages: Vec<Message>,
    /// The run lasts at least this long.
    pub length: Seconds,
}

impl Load {
    /// The workers that are busy, on average, with what arrives in the first `span`.
    pub fn workers_needed(&self, span: Seconds, concurrency: u32) -> f64 {
        let early = self.messages.iter().take_while(|message| message.at <= span);
        early.map(|message| message.work).sum::<Seconds>() / span.max(TICK) / f64::from(concurrency)
    }

    /// The share of messages whose service time alone is over the limit.
    pub fn hopeless(&self, sla: Sla) -> f64 {
        let over = self.messages.iter().filter(|message| message.work > sla.limit()).count();
        over as f64 / self.messages.len().max(1) as f64
    }
}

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

/// The smallest fixed pool that keeps the SLA, if any does.
pub fn smallest_fixed(load: &Load, setup: Setup, sla: Sla) -> Option<(u32, Outcome)> {
    let allowed = sla.budget() * load.messages.len() as f64;
    let attempt = |workers| {
        let watch = |_: &World, _: &Fixed, outcome: &Outcome| match outcome.late as f64 > allowed {
            true => ControlFlow::Break(()),
            false => ControlFlow::Continue(()),
        };
        let outcome = run(load, setup, workers, Some(sla), &mut Fixed(workers), watch);
        outcome.keeps_sla().then_some((workers, outcome))
    };
    if load.hopeless(sla) > sla.budget() {
        return None;
    }
    // With a worker for each message nothing waits, so the doubling ends.
    let mut too_few = 0;
    let mut guess = load.workers_needed(load.length, setup.concurrency).ceil().max(1.0) as u32;
    let mut best = loop {
        match attempt(guess) {
            Some(enough) => break enough,
            None if guess as usize > load.messages.len() => return None,
            None => (too_few, guess) = (guess, guess * 2),
        }
    };
    while best.0 - too_few > 1 {
        let middle = too_few.midpoint(best.0);
        attempt(middle).map_or_else(|| too_few = middle, |enough| best = enough);
    }
    Some(best)
}
