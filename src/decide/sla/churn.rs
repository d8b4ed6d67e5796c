//! Starts are not free. Each one is a debt of worker time, the life that a worker should have on
//! average, and idle workers stay until the pool has worked it off.

use std::ops::Range;

use crate::model::{Seconds, StartupTime};

/// A worker should live ten start-up times, and five minutes under steady load. Some debt is
/// always open, so a little more is charged.
const LIFE_IN_STARTUPS: f64 = 11.5;
const STEADY_LIFE: Seconds = 360.0;
/// The unevenness of arrivals over which load turns from steady to bursty.
const STEADY_TO_BURSTY: Range<f64> = 0.2..0.7;
/// Debt is worked off over this many lives, by a few workers that the next burst may find up.
const TERM_IN_LIVES: f64 = 3.0;
/// Waking an empty pool now and then is no churn: this many in a row, and then one in this time.
const FREE_WAKES: (f64, Seconds) = (4.0, 120.0);

#[derive(Default)]
pub(super) struct Churn {
    /// Below zero, it is credit.
    debt: Seconds,
    /// The workers that the usual load keeps busy.
    base: f64,
    /// The life of a worker that is started near the usual load, and of one for a surge.
    life: Seconds,
    surge_life: Seconds,
    count: Option<u32>,
    /// The free wakes that have been used, less those that time has given back.
    wakes: f64,
}

impl Churn {
    pub fn price(&mut self, base: f64, unevenness: f64, startup: StartupTime) {
        let Range { start, end } = STEADY_TO_BURSTY;
        let steadiness = ((end - unevenness) / (end - start)).clamp(0.0, 1.0);
        self.base = base;
        self.surge_life = LIFE_IN_STARTUPS * startup.first.max(0.1);
        self.life = self.surge_life * (STEADY_LIFE / self.surge_life).max(1.0).powf(steadiness);
    }

    /// The pool had `count` workers for the last `span`.
    pub fn record(&mut self, span: Seconds, count: u32) {
        let before = self.count.replace(count).unwrap_or(count);
        let mut started = f64::from(count.saturating_sub(before));
        self.wakes = (self.wakes - span / FREE_WAKES.1).max(0.0);
        if before == 0 && count > 0 && self.wakes < FREE_WAKES.0 {
            self.wakes += 1.0;
            started -= 1.0;
        }
        let for_surge = self.beyond_usual().clamp(0.0, started);
        let charge = (started - for_surge) * self.life + for_surge * self.surge_life;
        let most_credit = self.base * self.term();
        self.debt = (self.debt + charge - f64::from(count) * span).max(-most_credit);
    }

    /// How many workers are there for a surge, however steady the load was before it.
    fn beyond_usual(&self) -> f64 {
        f64::from(self.count.unwrap_or(0)) - (1.5 * self.base + 2.5)
    }

    fn term(&self) -> Seconds {
        TERM_IN_LIVES * self.life
    }

    /// What one more start would be charged.
    pub fn life_of_next(&self) -> Seconds {
        if self.beyond_usual() > 0.0 { self.surge_life } else { self.life }
    }

    /// How many workers should stay, busy or not.
    pub fn keep(&self) -> u32 {
        (self.base + self.debt / self.term()).round() as u32
    }
}
