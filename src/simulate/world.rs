//! One first-in, first-out queue, its workers, and what a broker would show of them.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque},
};

use super::{Message, TICK};
use crate::model::{Counters, Fleet, QueueReading, QueueStats, STATS_INTERVAL, Seconds};

/// How old the unacked count already is when the management API publishes it.
const GAUGE_AGE: Seconds = 3.0;

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    /// The time from requesting a worker until it consumes.
    pub startup: Seconds,
    /// The least time between two starts of the engine.
    pub start_gap: Seconds,
    pub concurrency: u32,
    /// How many messages a worker holds, begun or not. At least `concurrency`.
    pub prefetch: u32,
    pub counting: Counting,
}

/// Which of the broker's HTTP APIs there are.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Counting {
    /// Counters that move every 5 s
    Management,
    /// Live counters
    Prometheus,
    /// Queue depth alone
    None,
}

/// The true state of the queue.
#[derive(Clone, Copy, Debug, Default)]
pub struct QueueTotals {
    pub published: u64,
    pub ready: u64,
    pub unacked: u64,
    pub acked: u64,
}

#[derive(Default)]
struct SimulatedWorker {
    in_service: u32,
    buffer: VecDeque<usize>,
    draining: bool,
}

pub struct World<'a> {
    messages: &'a [Message],
    setup: Setup,
    now: Seconds,
    /// The first message that is yet to arrive, and the first that was never delivered.
    arrived: usize,
    delivered: usize,
    requeued: VecDeque<usize>,
    acked: usize,

    workers: Vec<SimulatedWorker>,
    vacant: Vec<usize>,
    /// The consuming workers, oldest first, and those with room in their prefetch, in turn.
    running: Vec<usize>,
    with_room: VecDeque<usize>,
    /// When each starting worker will be up.
    starting: VecDeque<Seconds>,
    draining: u32,
    /// When each message in service ends (as bits, which sort as the times do), where, and which.
    endings: BinaryHeap<Reverse<(u64, u32, u32)>>,

    /// The messages that were finished in the last step: when sent, and the critical time.
    finished: Vec<(Seconds, Seconds)>,
    /// What the statistics last captured, and what they show.
    sampled_unacked: u64,
    shown: QueueStats,
    pub(super) worker_seconds: Seconds,
    pub(super) busy: Seconds,
    pub(super) starts: u64,
}

impl<'a> World<'a> {
    pub fn new(messages: &'a [Message], setup: Setup, workers: u32) -> Self {
        let mut world = Self {
            messages,
            setup,
            now: 0.0,
            arrived: 0,
            delivered: 0,
            requeued: VecDeque::new(),
            acked: 0,
            workers: Vec::new(),
            vacant: Vec::new(),
            running: Vec::new(),
            with_room: VecDeque::new(),
            starting: VecDeque::new(),
            draining: 0,
            endings: BinaryHeap::new(),
            finished: Vec::new(),
            sampled_unacked: 0,
            shown: QueueStats::default(),
            worker_seconds: 0.0,
            busy: 0.0,
            starts: 0,
        };
        (0..workers).for_each(|_| world.add_worker());
        world.refresh_stats();
        world
    }

    pub fn now(&self) -> Seconds {
        self.now
    }

    pub fn totals(&self) -> QueueTotals {
        let ready = self.arrived - self.delivered + self.requeued.len();
        let [published, ready, acked] = [self.arrived, ready, self.acked].map(|count| count as u64);
        QueueTotals { published, ready, unacked: published - ready - acked, acked }
    }

    pub fn fleet(&self) -> Fleet {
        let (running, starting) = (self.running.len() as u32, self.starting.len() as u32);
        Fleet {
            running,
            starting,
            draining: self.draining,
            containers: running,
            ..Fleet::default()
        }
    }

    /// All that a broker would show.
    pub fn reading(&self) -> QueueReading {
        QueueReading {
            ready: self.totals().ready,
            consumers: self.running.len() as u32,
            stats: (self.setup.counting != Counting::None).then_some(self.shown),
            ..QueueReading::default()
        }
    }

    /// When each message of the last step was sent, and its critical time.
    pub fn finished(&self) -> &[(Seconds, Seconds)] {
        &self.finished
    }

    pub(super) fn is_drained(&self) -> bool {
        self.acked == self.messages.len()
    }

    pub(super) fn unfinished(&self) -> u64 {
        (self.arrived - self.acked) as u64
    }

    /// Scale-in takes starting workers first, then idle ones; a busy one finishes first.
    pub(crate) fn scale_to(&mut self, desired: u32) {
        for _ in self.fleet().size()..desired {
            let turn = self.starting.back().map_or(0.0, |last| last + self.setup.start_gap);
            self.starting.push_back(turn.max(self.now + self.setup.startup));
            self.starts += 1;
        }
        for _ in desired..self.fleet().size() {
            if self.starting.pop_back().is_none() {
                let idle = self.running.iter().rposition(|id| self.workers[*id].in_service == 0);
                let id = self.running.remove(idle.unwrap_or(self.running.len() - 1));
                self.stop(id);
            }
        }
    }

    fn stop(&mut self, id: usize) {
        self.with_room.retain(|other| *other != id);
        let worker = &mut self.workers[id];
        worker.buffer.drain(..).rev().for_each(|message| self.requeued.push_front(message));
        if worker.in_service > 0 {
            worker.draining = true;
            self.draining += 1;
        } else {
            self.vacant.push(id);
        }
        self.deliver(self.now);
    }

    fn add_worker(&mut self) {
        let id = self.vacant.pop().unwrap_or_else(|| {
            self.workers.push(SimulatedWorker::default());
            self.workers.len() - 1
        });
        self.workers[id].draining = false;
        self.running.push(id);
        self.with_room.push_back(id);
    }

    /// Plays one tick.
    pub(crate) fn advance(&mut self) {
        let end = self.now + TICK;
        self.finished.clear();
        self.worker_seconds += TICK * f64::from(self.fleet().size() + self.draining);
        loop {
            const NEVER: Seconds = f64::INFINITY;
            let arrival = self.messages.get(self.arrived).map_or(NEVER, |message| message.at);
            let ending = self.endings.peek().map_or(NEVER, |Reverse(end)| f64::from_bits(end.0));
            let up = self.starting.front().copied().unwrap_or(NEVER);
            let next = arrival.min(ending).min(up);
            if next > end {
                break;
            } else if next == ending {
                self.finish(next, end);
            } else if next == up {
                self.starting.pop_front();
                self.add_worker();
            } else {
                self.arrived += 1;
            }
            self.deliver(next);
        }
        self.now = end;
        self.refresh_stats();
    }

    fn finish(&mut self, at: Seconds, end_of_tick: Seconds) {
        let Some(Reverse((_, id, message))) = self.endings.pop() else { return };
        let (id, message) = (id as usize, self.messages[message as usize]);
        self.acked += 1;
        self.busy += message.work / f64::from(self.setup.concurrency);
        self.finished.push((message.at, at - message.at));
        let worker = &mut self.workers[id];
        let was_full = worker.in_service + worker.buffer.len() as u32 == self.setup.prefetch;
        worker.in_service -= 1;
        if !worker.draining {
            self.with_room.extend(was_full.then_some(id));
            if let Some(next) = worker.buffer.pop_front() {
                self.begin(id, next, at);
            }
        } else if worker.in_service == 0 {
            self.draining -= 1;
            self.worker_seconds -= end_of_tick - at;
            self.vacant.push(id);
        }
    }

    /// Hands out ready messages in turn to the workers with room, as RabbitMQ does.
    fn deliver(&mut self, at: Seconds) {
        while (self.delivered < self.arrived || !self.requeued.is_empty())
            && let Some(id) = self.with_room.pop_front()
        {
            let message = self.requeued.pop_front().unwrap_or_else(|| {
                self.delivered += 1;
                self.delivered - 1
            });
            if self.workers[id].in_service < self.setup.concurrency {
                self.begin(id, message, at);
            } else {
                self.workers[id].buffer.push_back(message);
            }
            let worker = &self.workers[id];
            if worker.in_service + (worker.buffer.len() as u32) < self.setup.prefetch {
                self.with_room.push_back(id);
            }
        }
    }

    fn begin(&mut self, id: usize, message: usize, at: Seconds) {
        self.workers[id].in_service += 1;
        let end = at + self.messages[message].work;
        self.endings.push(Reverse((end.to_bits(), id as u32, message as u32)));
    }

    fn refresh_stats(&mut self) {
        let phase = self.now % STATS_INTERVAL;
        let live = self.setup.counting == Counting::Prometheus;
        if phase == STATS_INTERVAL - GAUGE_AGE {
            self.sampled_unacked = self.totals().unacked;
        }
        if phase == 0.0 {
            self.shown.unacked = Some(self.sampled_unacked);
        }
        if phase == 0.0 || live {
            let (delivered, finished) = (self.delivered as u64, self.acked as u64);
            self.shown.counters = Some(Counters { delivered, finished, live, redelivered: 0 });
        }
    }
}
