//! Starts are not free. Each one is a debt of worker time, and idle workers stay until the pool
//! has worked it off.

use crate::model::{Metrics, Seconds, Startup};

#[derive(Default)]
pub(super) struct Churn {
    debt: Seconds,
    life: Seconds,
    count: Option<u32>,
}

impl Churn {
    pub fn record(&mut self, span: Seconds, _metrics: &Metrics, count: u32, startup: Startup) {
        self.life = (10.0 * startup.first).max(60.0);
        let before = self.count.replace(count).unwrap_or(count);
        let started = f64::from(count.saturating_sub(before));
        self.debt = (self.debt + started * self.life - f64::from(count) * span).max(0.0);
    }

    /// How long a worker should live, on average.
    pub fn life(&self) -> Seconds {
        self.life
    }

    /// How many workers should stay, busy or not.
    pub fn keep(&self) -> u32 {
        (self.debt / self.life * 2.0).ceil() as u32
    }
}
