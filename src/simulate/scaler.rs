use chrono::{DateTime, TimeDelta, Utc};

use super::World;
use crate::{
    config::Policy,
    decide::{Decider, Situation},
    measure::Meter,
    model::{Decision, Now, Time},
};

/// Whatever says how many workers there should be.
pub trait Scaler {
    fn desired(&mut self, world: &World) -> u32;
}

pub struct Fixed(pub u32);

impl Scaler for Fixed {
    fn desired(&mut self, _: &World) -> u32 {
        self.0
    }
}

/// The daemon's own measuring and deciding, on nothing but what a broker and an engine show.
pub struct Queuepace {
    /// The date and time at which the run begins, for schedules.
    start: DateTime<Utc>,
    pub meter: Meter,
    decider: Decider,
    pub decision: Decision,
}

impl Queuepace {
    pub fn new(policy: Policy, start: DateTime<Utc>) -> Self {
        Self {
            start,
            meter: Meter::default(),
            decider: Decider::new(policy),
            decision: Decision::default(),
        }
    }
}

impl Scaler for Queuepace {
    fn desired(&mut self, world: &World) -> u32 {
        let wall = self.start + TimeDelta::milliseconds((world.now() * 1000.0) as i64);
        let (now, fleet) = (Now { time: Time::START + world.now(), wall }, world.fleet());
        self.meter.read(now, &world.reading(), fleet, &[]);
        self.decision = self.decider.decide(Situation::new(now, fleet, Some(self.meter.metrics())));
        self.decision.desired
    }
}
