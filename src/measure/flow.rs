//! Rebuilds the flow through a queue from its fresh depth and its late counters.
//!
//! The depth shows how the line grew and shrank at each tick, but not how many came and went in
//! the meantime. That is guessed from the workers' pace, and settled when the counters next move.

use super::{
    ledger::Progress,
    line::Line,
    service::{Learner, Load, Work},
};
use crate::model::{ArrivalInterval, Cohort, STATS_INTERVAL, Seconds, Time};

#[derive(Default)]
pub(super) struct Flow {
    /// The line as it was at the last settled tick, and as it is guessed to be now.
    settled: Line,
    live: Line,
    last: Option<Tick>,
    /// The ticks since the last settled one.
    pending: Vec<Tick>,
    load: Load,
    /// How many of the settled line sit in workers' prefetch buffers.
    buffered: f64,
    /// Deliveries a second, up to the last settled tick.
    rate: f64,
    /// Starts that the depth has shown and the counters have not, and since when.
    ahead: (f64, Time),
    /// The same for the guess, which must not count a start twice either.
    guessed_ahead: f64,
    outcome: Settled,
}

#[derive(Clone, Copy, Default)]
struct Tick {
    at: Time,
    span: Seconds,
    ready: f64,
    total_workers: f64,
    draining: f64,
    /// The share of the tick in which every worker had all it could take.
    full: f64,
    /// The workers that were there throughout it.
    steady_servers: f64,
    /// Ready and buffered, at its end.
    waiting: f64,
    /// How many messages workers began in it.
    started: f64,
}

/// What became known about some ticks.
#[derive(Default)]
pub(super) struct Settled {
    pub until: Time,
    pub arrivals: Vec<ArrivalInterval>,
    /// How long the messages that were begun had waited.
    pub waits: Vec<Cohort>,
}

impl Tick {
    fn is_full(&self) -> bool {
        self.ready > 0.0 && self.total_workers > 0.0
    }

    /// Moves `line` through this tick, and returns how many joined it.
    fn apply(&self, line: &mut Line, left: impl FnMut(Cohort)) -> f64 {
        line.pass((self.span, self.at), self.started, self.waiting, left)
    }

    /// What the workers get through in the part of the tick in which they are all busy.
    fn expected(&self, learner: &Learner) -> f64 {
        let share = if self.waiting > self.ready { 1.0 } else { self.full };
        let pace = learner.service().map_or(0.0, |service| service.throughput());
        // A new worker begins a message at once.
        share * (self.steady_servers * self.span * pace + self.total_workers - self.steady_servers)
    }
}

impl Flow {
    /// Starts at the first reading, or goes on after a gap, without learning from the gap.
    pub fn resume(&mut self, now: Time, ready: u64) {
        let ready = ready as f64;
        let span = self.last.map_or(0.0, |last| now - last.at);
        let tick = Tick { at: now, span, ready, waiting: ready, ..Tick::default() };
        let mut line = std::mem::take(&mut self.live);
        match self.last {
            Some(_) => drop(tick.apply(&mut line, drop)),
            None => line = Line::found(now, ready),
        }
        *self = Self { live: line, last: Some(tick), ..Self::default() };
        self.settled.copy_from(&self.live);
    }

    pub fn tick(
        &mut self,
        at: Time,
        ready: u64,
        total_workers: f64,
        draining: u32,
        learner: &Learner,
    ) {
        let last = self.last.unwrap_or_default();
        let (ready, draining) = (ready as f64, f64::from(draining));
        let mut tick =
            Tick { at, span: at - last.at, ready, total_workers, draining, ..Tick::default() };
        tick.steady_servers =
            if tick.span > 0.0 { total_workers.min(last.total_workers) } else { total_workers };
        tick.full = f64::from(u8::from(last.is_full()) + u8::from(tick.is_full())) / 2.0;
        self.guess(tick, learner);
    }

    fn guess(&mut self, mut tick: Tick, learner: &Learner) {
        let buffered = if tick.is_full() { learner.buffer_of(tick.total_workers) } else { None };
        tick.waiting = tick.ready + buffered.unwrap_or(self.buffered);
        let expected = tick.expected(learner) - self.guessed_ahead;
        tick.started = expected.max(self.live.len() - tick.waiting).max(0.0);
        self.guessed_ahead = if tick.waiting > 0.0 { tick.started - expected } else { 0.0 };
        tick.apply(&mut self.live, drop);
        self.pending.push(tick);
        self.last = Some(tick);
    }

    /// Settles the ticks that `progress` accounts for.
    pub fn settle(&mut self, progress: Progress, learner: &mut Learner) -> Option<&Settled> {
        let now = self.last?.at;
        let count = match progress.lag {
            // Counters that stand still vouch only for what is older than their lag.
            Some(lag) if progress.delivered + progress.finished == 0.0 => {
                self.pending.first().filter(|first| now - first.at >= 2.0 * lag)?;
                self.pending.partition_point(|tick| now - tick.at >= lag)
            }
            _ => self.pending.len(),
        };
        let mut pending = std::mem::take(&mut self.pending);
        let (ticks, rest) = pending.split_at_mut(count);
        let end = *ticks.last()?;
        let load = Load {
            held: progress.in_flight,
            total_workers: end.total_workers,
            draining: end.draining,
            full: end.is_full(),
        };
        let fall = (self.settled.len() - self.buffered - end.ready).max(0.0);
        learner.observe(&Work {
            span: ticks.iter().map(|tick| tick.span).sum(),
            full_span: ticks.iter().map(|tick| tick.span * tick.full).sum(),
            full_work: ticks.iter().map(|tick| tick.span * tick.full * tick.steady_servers).sum(),
            draining_work: ticks.iter().map(|tick| tick.span * tick.full * tick.draining).sum(),
            finished: if progress.lag.is_some() { progress.finished } else { fall },
            counted: progress.lag.is_some(),
            ends: [std::mem::replace(&mut self.load, load), load],
        });
        self.share_out(ticks, progress, learner);

        let outcome = &mut self.outcome;
        outcome.until = end.at;
        outcome.arrivals.clear();
        outcome.waits.clear();
        for tick in ticks {
            let count = tick.apply(&mut self.settled, |wait| outcome.waits.push(wait));
            outcome.arrivals.push(ArrivalInterval { span: tick.span, count });
        }
        self.live.copy_from(&self.settled);
        self.guessed_ahead = 0.0;
        let rest = rest.to_vec();
        pending.clear();
        self.pending = pending;
        rest.into_iter().for_each(|tick| self.guess(tick, learner));
        Some(&self.outcome)
    }

    /// Gives each tick its true length of line and its share of the counted deliveries.
    fn share_out(&mut self, ticks: &mut [Tick], progress: Progress, learner: &Learner) {
        let buffered = (self.load.held - self.load.in_service(learner.concurrency())).max(0.0);
        let before = std::mem::replace(&mut self.buffered, buffered);
        let (count, mut len) = (ticks.len(), self.settled.len());
        let (span, now) =
            (ticks.iter().map(|tick| tick.span).sum::<Seconds>(), ticks[count - 1].at);
        let calm_rate = std::mem::replace(&mut self.rate, progress.delivered / span.max(1e-3));
        let pace =
            learner.service().map_or(0.0, |service| service.throughput()) * self.load.total_workers;
        // A burst that vanished into empty buffers shows only in how long it has kept all busy.
        let busy_for = (before < 1.0 && buffered > pace && pace > calm_rate)
            .then(|| (progress.finished - calm_rate * span) / (pace - calm_rate));
        // Each tick started at least as many as the line shrank by.
        let mut shown = 0.0;
        for (index, tick) in ticks.iter_mut().enumerate() {
            let known = learner.buffer_of(tick.total_workers).filter(|_| tick.is_full());
            let ago = now - tick.at;
            let between = match busy_for {
                Some(busy_for) if ago > busy_for.max(0.0) => before,
                Some(_) => buffered + (pace - calm_rate) * ago,
                None => buffered + (before - buffered) * ago / span.max(1e-3),
            };
            tick.waiting = tick.ready + known.filter(|_| index + 1 < count).unwrap_or(between);
            tick.started = (len - tick.waiting).max(0.0);
            (shown, len) = (shown + tick.started, tick.waiting);
        }

        // What the counters never confirm was purged, expired or redelivered.
        let (ahead, since) = self.ahead;
        let carried = ahead > 0.0 && now - since < 2.0 * STATS_INTERVAL && progress.lag.is_some();
        let (ahead, since) = if carried { (ahead, since) } else { (0.0, now) };
        let unseen = progress.delivered - (buffered - before) - ahead - shown;
        self.ahead = ((-unseen).max(0.0), since);

        // The rest went to busy workers at their usual pace, and beyond that to idle ones.
        let busy = |tick: &Tick| (tick.expected(learner) - tick.started).max(0.0);
        let idle = |tick: &Tick| tick.span * (1.0 - tick.full + 1e-9) * (tick.total_workers + 1e-3);
        let all_busy: f64 = ticks.iter().map(busy).sum();
        let all_idle: f64 = ticks.iter().map(idle).sum();
        let to_busy = unseen.clamp(0.0, all_busy);
        let to_idle = unseen.max(0.0) - to_busy;
        for tick in ticks {
            tick.started += to_busy * busy(tick) / all_busy.max(1e-12)
                + to_idle * idle(tick) / all_idle.max(1e-18);
        }
    }

    /// The counted messages in workers, raised by what the depth has shown since the count.
    pub fn in_flight(&self, counted: f64) -> f64 {
        let Some(last) = self.last else { return counted };
        let begun = self.ahead.0 + self.pending.iter().map(|tick| tick.started).sum::<f64>();
        let at_least =
            if last.is_full() { last.total_workers } else { begun.ceil().min(last.total_workers) };
        counted.max(at_least + last.waiting - last.ready)
    }

    pub fn line(&self) -> &Line {
        &self.live
    }

    pub fn date(&mut self, oldest: Time) {
        self.settled.date(oldest);
        self.live.date(oldest);
    }
}
