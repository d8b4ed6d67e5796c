//! Limits churn by delaying scale-in.
//!
//! Each start adds the lifetime that a worker should have on average to a debt of worker-seconds.
//! Every running worker repays that debt, and idle workers are kept while it is outstanding.

use std::ops::Range;

use crate::model::{Seconds, StartupTime};

/// A worker should live ten start-up times, and five minutes under steady load. Some debt is
/// always outstanding, so both values are a little higher.
const LIFETIME_IN_STARTUPS: f64 = 11.5;
const STEADY_LIFETIME: Seconds = 360.0;
/// The range of `Traffic::burstiness` over which load turns from steady to bursty.
const STEADY_TO_BURSTY: Range<f64> = 0.2..0.7;
/// Debt is repaid over this many lifetimes, by a few workers that may then serve the next burst.
const REPAYMENT_IN_LIFETIMES: f64 = 3.0;
/// An occasional scale-out from zero is not churn. This many in a row add no debt, and after that
/// one in each interval.
const FREE_WAKES: f64 = 4.0;
const FREE_WAKE_INTERVAL: Seconds = 120.0;
/// Workers beyond this many times the base load, and this many more, are there for a surge.
const SURGE_FACTOR: f64 = 1.5;
const SURGE_MARGIN: f64 = 2.5;
const MIN_STARTUP: Seconds = 0.1;

#[derive(Default)]
pub(super) struct ChurnLimiter {
    /// Below zero, it is credit.
    debt: Seconds,
    /// The workers that the average load keeps busy.
    base_load: f64,
    /// The target lifetime of a worker that is started near the base load, and of one for a surge.
    lifetime: Seconds,
    surge_lifetime: Seconds,
    count: Option<u32>,
    /// The free wakes that have been used, less one for each interval that has passed.
    free_wakes_used: f64,
}

impl ChurnLimiter {
    pub fn set_lifetimes(&mut self, base_load: f64, burstiness: f64, startup: StartupTime) {
        let Range { start, end } = STEADY_TO_BURSTY;
        let steadiness = ((end - burstiness) / (end - start)).clamp(0.0, 1.0);
        self.base_load = base_load;
        self.surge_lifetime = LIFETIME_IN_STARTUPS * startup.first.max(MIN_STARTUP);
        self.lifetime =
            self.surge_lifetime * (STEADY_LIFETIME / self.surge_lifetime).max(1.0).powf(steadiness);
    }

    /// The pool had `count` workers for the last `span`.
    pub fn record(&mut self, span: Seconds, count: u32) {
        let before = self.count.replace(count).unwrap_or(count);
        let mut started = f64::from(count.saturating_sub(before));
        self.free_wakes_used = (self.free_wakes_used - span / FREE_WAKE_INTERVAL).max(0.0);
        if before == 0 && count > 0 && self.free_wakes_used < FREE_WAKES {
            self.free_wakes_used += 1.0;
            started -= 1.0;
        }
        let for_surge = self.surge_workers().clamp(0.0, started);
        let charge = (started - for_surge) * self.lifetime + for_surge * self.surge_lifetime;
        let max_credit = self.base_load * self.repayment_time();
        self.debt = (self.debt + charge - f64::from(count) * span).max(-max_credit);
    }

    /// How many workers are there for a surge, however steady the load was before it.
    fn surge_workers(&self) -> f64 {
        f64::from(self.count.unwrap_or(0)) - (SURGE_FACTOR * self.base_load + SURGE_MARGIN)
    }

    fn repayment_time(&self) -> Seconds {
        REPAYMENT_IN_LIFETIMES * self.lifetime
    }

    /// The debt that one more start would add.
    pub fn next_lifetime(&self) -> Seconds {
        if self.surge_workers() > 0.0 { self.surge_lifetime } else { self.lifetime }
    }

    /// How many workers should stay, busy or not.
    pub fn workers_to_keep(&self) -> u32 {
        (self.base_load + self.debt / self.repayment_time()).round() as u32
    }
}
