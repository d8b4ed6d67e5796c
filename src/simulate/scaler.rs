//! What sets the worker count in a simulation.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use chrono::{DateTime, TimeDelta, Utc};

use super::World;
use crate::{
    config::{CustomMetrics, Policy, PoolSettings, Target},
    control::{
        BrokerUpdate, ControlLoop, ElectionStatus, EngineStatus, Inputs, NonBrokerMetrics,
        ProjectSettings, SavedState,
    },
    measure::Estimator,
    model::{
        BrokerSnapshot, Decision, Fleet, Now, ObservedWorkers, Role, Time, Worker, WorkerState,
    },
};

/// The name of the simulated pool and of its queue. No real one has it, so a rule that names
/// another pool or queue finds no data.
const NAME: &str = "";

pub trait Scaler {
    fn desired(&mut self, world: &World) -> u32;
}

/// A pool of constant size.
pub struct FixedScaler(pub u32);

impl Scaler for FixedScaler {
    fn desired(&mut self, _: &World) -> u32 {
        self.0
    }
}

/// The daemon's own control loop. It sees only what a broker and an engine would show.
pub struct QueuepaceScaler {
    control: ControlLoop,
    /// The date and time at which the run begins, for schedules.
    start: DateTime<Utc>,
    /// These two are kept from tick to tick, so that a tick allocates little.
    update: BrokerUpdate,
    engines: BTreeMap<String, EngineStatus>,
    /// The fleet that `engines` shows.
    fleet: Option<Fleet>,
}

impl QueuepaceScaler {
    pub fn new(policy: Policy, start: DateTime<Utc>) -> Self {
        let now = Now { time: Time::START, wall: start };
        let project = ProjectSettings { decisions_only: true, ..ProjectSettings::default() };
        let mut control = ControlLoop::new(now, project, SavedState::default());
        control.set_pools(&[pool_settings(policy)]);
        let queues = [(NAME.into(), Ok(Default::default()))].into();
        let update = BrokerUpdate::Snapshot(BrokerSnapshot { queues, ..BrokerSnapshot::default() });
        Self { control, start, update, engines: BTreeMap::new(), fleet: None }
    }

    /// # Panics
    /// Before the first call of [`Scaler::desired`].
    pub fn decision(&self) -> &Decision {
        self.control.decision(NAME).expect("the first tick has made a decision")
    }

    pub fn estimator(&self) -> &Estimator {
        self.control.estimator(NAME).expect("the pool is never removed")
    }

    fn observe(&mut self, world: &World) {
        if let BrokerUpdate::Snapshot(snapshot) = &mut self.update {
            snapshot.queues.values_mut().for_each(|reading| *reading = Ok(world.reading()));
        }
        let fleet = world.fleet();
        if self.fleet != Some(fleet) {
            self.fleet = Some(fleet);
            let workers = Some(Arc::new(unnamed_workers(fleet)));
            self.engines.insert(NAME.into(), EngineStatus { workers, ..EngineStatus::default() });
        }
    }
}

impl Scaler for QueuepaceScaler {
    fn desired(&mut self, world: &World) -> u32 {
        self.observe(world);
        let now = Now {
            time: Time::START + world.now(),
            wall: self.start + TimeDelta::milliseconds((world.now() * 1000.0) as i64),
        };
        let inputs = Inputs {
            broker: &None,
            update: &self.update,
            engines: &self.engines,
            non_broker_metrics: &NonBrokerMetrics::default(),
            election: &ElectionStatus { role: Some(Role::Leader), ..ElectionStatus::default() },
            removed_pool_workers: &[],
            problems: &[],
        };
        let outputs = self.control.tick(now, &inputs);
        let desired = outputs.desired_states.first().and_then(|update| update.desired);
        desired.map_or(world.fleet().size(), |desired| desired.count)
    }
}

/// The target and the timeouts are for a reconciler, and the simulated world stands in for that.
fn pool_settings(policy: Policy) -> PoolSettings {
    PoolSettings {
        name: NAME.into(),
        broker: None,
        queues: vec![NAME.into()],
        timing_source: None,
        policy,
        custom_metrics: CustomMetrics::new(),
        priority: 0,
        target: Target::Compose { service: NAME.into() },
        drain_timeout: Duration::MAX,
        start_timeout: Duration::MAX,
        cost_per_hour: None,
    }
}

/// What an engine would show of a fleet.
pub(crate) fn unnamed_workers(fleet: Fleet) -> ObservedWorkers {
    let mut workers = Vec::new();
    for (state, count) in [
        (WorkerState::Running, fleet.running),
        (WorkerState::Starting, fleet.starting),
        (WorkerState::Draining, fleet.draining),
    ] {
        workers.extend((0..count).map(|_| Worker { name: String::new(), state, weight: 1 }));
    }
    ObservedWorkers { workers, ..ObservedWorkers::default() }
}
