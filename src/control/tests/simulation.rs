//! A control loop with a simulated queue and workers for each pool.

use std::collections::BTreeMap;

use super::driver::{Driver, pool};
use crate::{
    model::{Fleet, PoolStatus, QueueReading, Seconds},
    simulate::{Counting, Message, Setup, World},
};

/// The pool of a simulation that has only one.
pub const POOL: &str = "orders";
/// Workers that start as quickly as a small container does, and take one message at a time.
pub const QUICK: Setup = Setup {
    startup: 0.75,
    start_gap: 0.25,
    concurrency: 1,
    prefetch: 1,
    counting: Counting::Prometheus,
};
/// How long a test waits for something that must happen.
const TIMEOUT: Seconds = 150.0;

pub struct Simulation {
    pub driver: Driver,
    pools: BTreeMap<String, SimulatedPool>,
    /// Changes each reading before the control loop sees it.
    pub edit_reading: fn(&mut QueueReading),
}

struct SimulatedPool {
    world: World<'static>,
    /// When each finished message was sent, and its critical time.
    finished: Vec<(Seconds, Seconds)>,
}

/// `count` messages of `work` seconds each, all sent at one moment.
pub fn burst(at: Seconds, count: usize, work: Seconds) -> Vec<Message> {
    vec![Message { at, work }; count]
}

/// Evenly spaced messages of `work` seconds each, `rate` a second.
pub fn steady(from: Seconds, until: Seconds, rate: f64, work: Seconds) -> Vec<Message> {
    let count = ((until - from) * rate).round() as u32;
    (0..count).map(|index| Message { at: from + f64::from(index) / rate, work }).collect()
}

impl Simulation {
    /// `text` is a settings file without its broker. Each pool then needs [`add_pool`](Self::add_pool).
    pub fn new(text: &str) -> Self {
        Self { driver: Driver::new(text), pools: BTreeMap::new(), edit_reading: |_| {} }
    }

    /// One pool with these keys, which starts without workers.
    pub fn of(keys: &str, setup: Setup, messages: &[Vec<Message>]) -> Self {
        let mut simulation = Self::new(&pool(POOL, keys));
        simulation.add_pool(POOL, setup, messages);
        simulation
    }

    pub fn add_pool(&mut self, name: &str, setup: Setup, messages: &[Vec<Message>]) {
        let mut messages = messages.concat();
        messages.sort_by(|a, b| a.at.total_cmp(&b.at));
        let world = World::new(messages.leak(), setup, 0);
        self.pools.insert(name.into(), SimulatedPool { world, finished: Vec::new() });
    }

    pub fn step(&mut self) {
        for (name, pool) in &self.pools {
            let mut reading = pool.world.reading();
            (self.edit_reading)(&mut reading);
            self.driver.queues.insert(name.clone(), Ok(reading));
            self.driver.set_fleet(name, pool.world.fleet());
        }
        self.driver.tick();
        for (name, pool) in &mut self.pools {
            if let Some(desired) = self.driver.desired_state(name) {
                let kept = if desired.scale_in_blocked { pool.world.fleet().size() } else { 0 };
                pool.world.scale_to(desired.count.max(kept));
            }
            pool.world.advance();
            pool.finished.extend(pool.world.finished());
        }
    }

    /// Runs until this many seconds after the start.
    pub fn run_to(&mut self, time: Seconds) {
        while self.driver.elapsed < time {
            self.step();
        }
    }

    /// Runs until `condition` holds.
    #[track_caller]
    pub fn until(&mut self, what: &str, condition: impl Fn(&Self) -> bool) {
        let end = self.driver.elapsed + TIMEOUT;
        while self.driver.elapsed < end {
            self.step();
            if condition(self) {
                return;
            }
        }
        panic!("not within {TIMEOUT} s: {what}\n{}", self.describe());
    }

    /// Runs for `seconds`, and checks `condition` after each step.
    #[track_caller]
    pub fn throughout(
        &mut self,
        seconds: Seconds,
        what: &str,
        mut condition: impl FnMut(&Self) -> bool,
    ) {
        let end = self.driver.elapsed + seconds;
        while self.driver.elapsed < end {
            self.step();
            assert!(condition(self), "no longer true: {what}\n{}", self.describe());
        }
    }

    pub fn fleet_of(&self, pool: &str) -> Fleet {
        self.pools[pool].world.fleet()
    }

    pub fn finished_in(&self, pool: &str) -> usize {
        self.pools[pool].finished.len()
    }

    pub fn fleet(&self) -> Fleet {
        self.fleet_of(POOL)
    }

    pub fn finished(&self) -> usize {
        self.finished_in(POOL)
    }

    pub fn desired(&self) -> u32 {
        self.driver.decision(POOL).desired
    }

    pub fn status(&self) -> PoolStatus {
        self.driver.status(POOL)
    }

    /// The true 95th percentile of the critical times of the finished messages sent from `since` on.
    pub fn p95(&self, since: Seconds) -> Seconds {
        let finished = self.pools[POOL].finished.iter().filter(|(sent, _)| *sent >= since);
        let mut times: Vec<_> = finished.map(|(_, time)| *time).collect();
        times.sort_by(f64::total_cmp);
        times[(times.len() * 95).div_ceil(100) - 1]
    }

    fn describe(&self) -> String {
        let status = self.driver.control.status(self.driver.now(), Vec::new());
        format!("after {} s: {:#?}", self.driver.elapsed, status.pools)
    }
}
