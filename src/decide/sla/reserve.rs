//! When a start takes longer than a message can wait, workers must be there beforehand.
//!
//! Queueing theory sizes the reserve for random arrivals at the present rate. Real traffic is
//! burstier, so the last hour's arrivals are also replayed against reserves of each size.

use serde::{Deserialize, Serialize};

use super::plan::Plan;
use crate::model::{ArrivalInterval, Seconds};

/// How many sizes are tried: none, then the usual load and ever more beyond it, to some 2,000.
const SIZES: usize = 36;
const MEMORY: Seconds = 3600.0;
/// The reserve shrinks only when it would do for this much more load, so that noise starts nothing.
const HYSTERESIS: f64 = 1.06;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Reserve {
    trials: Vec<Trial>,
    messages: f64,
    size: u32,
}

/// What would have happened with one size of reserve.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Trial {
    /// Worker-seconds of work that would be waiting, and for how long some would have been.
    work: Seconds,
    short_for: Seconds,
    /// The workers that would have been started beyond the reserve.
    helpers: f64,
    late: f64,
}

impl Reserve {
    /// `load` is the number of workers that the usual arrivals keep busy.
    pub fn size(&mut self, plan: &Plan, load: f64, arrivals: &[ArrivalInterval]) -> u32 {
        if !arrivals.is_empty() {
            let kept = self.size.min(for_random_arrivals(plan, load * HYSTERESIS));
            self.size =
                for_random_arrivals(plan, load).max(kept).max(self.replay(plan, load, arrivals));
        }
        self.size
    }

    /// The smallest reserve that would have kept the late messages within the allowance.
    fn replay(&mut self, plan: &Plan, load: f64, arrivals: &[ArrivalInterval]) -> u32 {
        let keep = (-arrivals.iter().map(|slice| slice.span).sum::<f64>() / MEMORY).exp();
        self.messages =
            self.messages * keep + arrivals.iter().map(|slice| slice.count).sum::<f64>();
        self.trials.resize(SIZES, Trial::default());
        self.trials.iter_mut().for_each(|trial| trial.late *= keep);
        let extras =
            std::iter::successors(Some(0.0), |n: &f64| Some((n * 1.25).floor().max(n + 1.0)));
        let mut sizes = [0.0].into_iter().chain(extras.map(|extra| load.floor() + extra));
        for (trial, workers) in self.trials.iter_mut().zip(sizes.clone()) {
            // Where one reserve was never short, no larger one was.
            if arrivals.iter().filter(|slice| trial.play(plan, workers, **slice)).count() == 0 {
                break;
            }
        }
        let allowed = plan.margin.allowance * self.messages + 1.0;
        let too_small = self.trials.iter().take_while(|trial| trial.late > allowed).count();
        sizes.nth(too_small).unwrap_or(0.0) as u32
    }
}

impl Trial {
    /// Returns whether the reserve was too few at any time in the slice.
    fn play(
        &mut self,
        plan: &Plan,
        workers: f64,
        ArrivalInterval { span, count }: ArrivalInterval,
    ) -> bool {
        let Plan { service, startup, margin, .. } = plan;
        let excess = count / service.throughput() - workers * span;
        if self.work == 0.0 && excess <= 0.0 {
            (self.helpers, self.short_for) = (0.0, 0.0);
            return false;
        }
        // The first starts are sized for a burst's beginning, so it takes a second round to catch
        // up. Prefetch buffers hide a burst, and hold messages that no new worker can reach.
        let delay = (2.0 * plan.reaction() + service.buffer() / 2.0) * margin.caution;
        let until_help = (delay - self.short_for).max(0.0);
        // Helpers come as fast as the engine starts them, and go when they are idle.
        self.helpers += (span - until_help).max(0.0) / startup.each_more.max(1e-3);
        let before = self.work;
        self.work = (before + excess - self.helpers * span).max(0.0);
        let work = (before + self.work) / 2.0;
        let with_help = until_help + (2.0 * work * startup.each_more).sqrt();
        if work > 0.0 && count > 0.0 {
            self.late += count * plan.late_after(with_help.min(work / (workers + self.helpers)));
        }
        self.short_for += span;
        if self.work == 0.0 {
            (self.helpers, self.short_for) = (self.helpers.min(excess / span).max(0.0), 0.0);
        }
        true
    }
}

/// By Erlang's formula, with the waits scaled for the spread of service times.
fn for_random_arrivals(plan: &Plan, load: f64) -> u32 {
    const STEPS: usize = 8;
    // The formula leaves out the workers that are started when a line forms.
    let allowance = 1.5 * plan.margin.allowance;
    if plan.late_after(plan.reaction()) <= allowance {
        return 0;
    }
    let step = plan.reaction().min(plan.limit) / STEPS as f64;
    let late: [f64; STEPS + 1] = std::array::from_fn(|index| plan.late_after(step * index as f64));
    let service = plan.service;
    let offered = (load * service.concurrency).min(1e5);
    let typical_wait = service.mean * service.spread.powi(2).exp() / 2.0;
    let mut blocking = 1.0;
    let enough = (1..).map(f64::from).find(|slots| {
        blocking = offered * blocking / (slots + offered * blocking);
        let waits = blocking / (1.0 - offered / slots * (1.0 - blocking));
        let late_share = (0..STEPS).map(|index| {
            let wait = step * (index as f64 + 0.5);
            waits
                * (-(slots - offered) * wait / typical_wait).exp()
                * (late[index + 1] - late[index])
        });
        *slots > offered && late_share.sum::<f64>() <= allowance
    });
    enough.map_or(0, |slots| (slots / service.concurrency).ceil() as u32)
}
