//! When a start takes longer than a message can wait, workers must be there beforehand.
//!
//! Queueing theory sizes the reserve for random arrivals at the present rate. Real traffic is
//! burstier, so the last hour's arrivals are also replayed against reserves of each size.

use serde::{Deserialize, Serialize};

use super::parameters::PlanParameters;
use crate::model::{ArrivalInterval, Seconds};

/// How many sizes are tried: none, then the average load plus a growing number of workers, up to
/// about 2,000.
const SIZES: usize = 36;
const SIZE_GROWTH: f64 = 1.25;
const TIME_CONSTANT: Seconds = 3600.0;
/// The reserve shrinks only if it would suffice for this much more load, so that noise does not
/// cause churn.
const HYSTERESIS: f64 = 1.06;
/// Keeps the rate of starts finite.
const MIN_START_INTERVAL: Seconds = 1e-3;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct ReserveSizer {
    #[serde(rename = "trials")]
    simulations: Vec<ReserveSimulation>,
    messages: f64,
    size: u32,
}

/// What would have happened with one size of reserve.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct ReserveSimulation {
    /// Worker-seconds of work that would be waiting, and for how long some would have been.
    work: Seconds,
    short_for: Seconds,
    /// The workers that would have been started beyond the reserve.
    #[serde(rename = "helpers")]
    extra_workers: f64,
    late: f64,
}

impl ReserveSizer {
    /// `load` is the number of workers that the average arrivals keep busy.
    pub fn size(
        &mut self,
        params: &PlanParameters,
        load: f64,
        arrivals: &[ArrivalInterval],
    ) -> u32 {
        if !arrivals.is_empty() {
            let kept = self.size.min(for_random_arrivals(params, load * HYSTERESIS));
            self.size = for_random_arrivals(params, load)
                .max(kept)
                .max(self.replay(params, load, arrivals));
        }
        self.size
    }

    /// The smallest reserve that would have kept the late messages within their allowed share.
    fn replay(&mut self, params: &PlanParameters, load: f64, arrivals: &[ArrivalInterval]) -> u32 {
        let decay =
            (-arrivals.iter().map(|interval| interval.span).sum::<f64>() / TIME_CONSTANT).exp();
        self.messages =
            self.messages * decay + arrivals.iter().map(|interval| interval.count).sum::<f64>();
        self.simulations.resize(SIZES, ReserveSimulation::default());
        for simulation in &mut self.simulations {
            simulation.late *= decay;
        }
        let extras = std::iter::successors(Some(0.0), |n: &f64| {
            Some((n * SIZE_GROWTH).floor().max(n + 1.0))
        });
        let mut sizes = [0.0].into_iter().chain(extras.map(|extra| load.floor() + extra));
        for (simulation, workers) in self.simulations.iter_mut().zip(sizes.clone()) {
            let mut was_too_small = false;
            for &interval in arrivals {
                was_too_small |= simulation.advance(params, workers, interval);
            }
            // If this reserve always sufficed, so did every larger one.
            if !was_too_small {
                break;
            }
        }
        let allowed = params.margin.allowed_late_share * self.messages + 1.0;
        let too_small =
            self.simulations.iter().take_while(|simulation| simulation.late > allowed).count();
        sizes.nth(too_small).unwrap_or(0.0) as u32
    }
}

impl ReserveSimulation {
    /// Returns whether the reserve was too small at any time in the interval.
    fn advance(
        &mut self,
        params: &PlanParameters,
        workers: f64,
        ArrivalInterval { span, count }: ArrivalInterval,
    ) -> bool {
        let PlanParameters { service, startup, margin, .. } = params;
        let excess = count / service.throughput() - workers * span;
        if self.work == 0.0 && excess <= 0.0 {
            self.extra_workers = 0.0;
            self.short_for = 0.0;
            return false;
        }
        // The first starts are sized for a burst's beginning, so it takes a second round to catch
        // up. Prefetch buffers hide a burst, and hold messages that no new worker can reach.
        let delay =
            (2.0 * params.reaction_time() + service.buffer_wait() / 2.0) * margin.delay_factor;
        let until_scale_out = (delay - self.short_for).max(0.0);
        // Extra workers come as fast as the engine starts them, and go when they are idle.
        self.extra_workers += (span - until_scale_out).max(0.0)
            / startup.per_additional_worker.max(MIN_START_INTERVAL);
        let before = self.work;
        self.work = (before + excess - self.extra_workers * span).max(0.0);
        let work = (before + self.work) / 2.0;
        let wait_with_scale_out =
            until_scale_out + (2.0 * work * startup.per_additional_worker).sqrt();
        if work > 0.0 && count > 0.0 {
            self.late += count
                * params.late_after(wait_with_scale_out.min(work / (workers + self.extra_workers)));
        }
        self.short_for += span;
        if self.work == 0.0 {
            self.extra_workers = self.extra_workers.min(excess / span).max(0.0);
            self.short_for = 0.0;
        }
        true
    }
}

/// The reserve for Poisson arrivals by the Erlang C formula, with the waits scaled for the spread
/// of service times.
fn for_random_arrivals(params: &PlanParameters, load: f64) -> u32 {
    const STEPS: usize = 8;
    /// The formula ignores the workers that are started when a backlog forms, so it overestimates
    /// the late messages by about this factor.
    const OVERESTIMATE: f64 = 1.5;
    /// Bounds the time that the search takes.
    const MAX_OFFERED_LOAD: f64 = 1e5;
    let allowed_late_share = OVERESTIMATE * params.margin.allowed_late_share;
    if params.late_after(params.reaction_time()) <= allowed_late_share {
        return 0;
    }
    let step = params.reaction_time().min(params.limit) / STEPS as f64;
    let late: [f64; STEPS + 1] =
        std::array::from_fn(|index| params.late_after(step * index as f64));
    let service = params.service;
    let offered = (load * service.concurrency).min(MAX_OFFERED_LOAD);
    let typical_wait = service.mean * service.spread.powi(2).exp() / 2.0;
    let mut blocking = 1.0;
    let enough = (1..).map(f64::from).find(|slots| {
        blocking = offered * blocking / (slots + offered * blocking);
        let wait_probability = blocking / (1.0 - offered / slots * (1.0 - blocking));
        let late_share = (0..STEPS).map(|index| {
            let wait = step * (index as f64 + 0.5);
            wait_probability
                * (-(slots - offered) * wait / typical_wait).exp()
                * (late[index + 1] - late[index])
        });
        *slots > offered && late_share.sum::<f64>() <= allowed_late_share
    });
    enough.map_or(0, |slots| (slots / service.concurrency).ceil() as u32)
}
