//! Runs a control loop on inputs that a test sets, and keeps its outputs.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use chrono::{DateTime, TimeDelta, Utc};

use crate::{
    config::Settings,
    control::{
        BrokerUpdate, ControlLoop, ElectionStatus, EngineStatus, Inputs, NonBrokerMetrics, Outputs,
        PoolCheckpoint, ProjectSettings, SavedState,
    },
    model::{
        BrokerSnapshot, Decision, DesiredState, Event, EventKind, Fleet, HistoryRecord, Now,
        ObservedWorkers, Override, OverrideError, PoolStatus, QueueFault, QueueReading, Role,
        Seconds, Time, TimingReport,
    },
    simulate::{TICK, unnamed_workers},
    testing,
};

pub struct Driver {
    pub control: ControlLoop,
    settings: Settings,
    /// The seconds since the test began.
    pub elapsed: Seconds,
    /// The wall clock when the test began. Changing it makes the clock jump.
    pub wall_start: DateTime<Utc>,

    pub queues: BTreeMap<String, Result<QueueReading, QueueFault>>,
    /// The timing reports for the next tick, by queue.
    pub reports: HashMap<String, Vec<TimingReport>>,
    pub broker_down: bool,
    pub engines: BTreeMap<String, EngineStatus>,
    pub non_broker_metrics: NonBrokerMetrics,
    pub election: ElectionStatus,
    pub removed_pool_workers: Vec<Option<u32>>,

    /// The last desired state of each pool.
    desired: BTreeMap<String, Option<DesiredState>>,
    pub events: Vec<Event>,
    /// The events that were for the webhooks too.
    pub notified: Vec<Event>,
    pub records: Vec<HistoryRecord>,
}

impl Driver {
    /// `text` is a settings file without its broker.
    pub fn new(text: &str) -> Self {
        Self::restored(text, SavedState::default())
    }

    pub fn restored(text: &str, saved: SavedState) -> Self {
        let settings = testing::settings(text).unwrap();
        let wall_start = testing::wall("2027-01-06 12:00");
        Self {
            control: new_loop(Now { time: Time::START, wall: wall_start }, &settings, saved),
            settings,
            elapsed: 0.0,
            wall_start,
            queues: BTreeMap::new(),
            reports: HashMap::new(),
            broker_down: false,
            engines: BTreeMap::new(),
            non_broker_metrics: NonBrokerMetrics::default(),
            election: ElectionStatus { role: Some(Role::Leader), ..ElectionStatus::default() },
            removed_pool_workers: Vec::new(),
            desired: BTreeMap::new(),
            events: Vec::new(),
            notified: Vec::new(),
            records: Vec::new(),
        }
    }

    pub fn now(&self) -> Now {
        let wall = self.wall_start + TimeDelta::milliseconds((self.elapsed * 1000.0) as i64);
        Now { time: Time::START + self.elapsed, wall }
    }

    pub fn set_fleet(&mut self, pool: &str, fleet: Fleet) {
        self.set_workers(pool, unnamed_workers(fleet));
    }

    pub fn set_workers(&mut self, pool: &str, workers: ObservedWorkers) {
        self.engines.entry(pool.into()).or_default().workers = Some(Arc::new(workers));
    }

    /// Runs one tick, and moves the clocks on.
    pub fn tick(&mut self) {
        let update = if self.broker_down {
            BrokerUpdate::Failed("connection refused".into())
        } else {
            let queues = self.queues.clone().into_iter().collect();
            let reports = std::mem::take(&mut self.reports);
            BrokerUpdate::Snapshot(BrokerSnapshot { queues, reports, ..BrokerSnapshot::default() })
        };
        let inputs = Inputs {
            broker: &None,
            update: &update,
            engines: &self.engines,
            non_broker_metrics: &self.non_broker_metrics,
            election: &self.election,
            removed_pool_workers: &self.removed_pool_workers,
            problems: &[],
        };
        let outputs = self.control.tick(self.now(), &inputs);
        self.store_outputs(outputs);
        self.elapsed += TICK;
    }

    /// Runs with the same inputs for this long.
    pub fn run(&mut self, seconds: Seconds) {
        let end = self.elapsed + seconds;
        while self.elapsed < end {
            self.tick();
        }
    }

    pub fn set_override(
        &mut self,
        pool: &str,
        value: Option<Override>,
    ) -> Result<(), OverrideError> {
        let outputs = self.control.set_override(self.now(), &[pool.into()], value)?;
        self.store_outputs(outputs);
        Ok(())
    }

    /// Replaces the loop by a new one that has only what the old one saved.
    pub fn restart(&mut self) {
        let outputs = self.control.checkpoint(self.now());
        let mut saved = SavedState {
            overrides: self.control.overrides().clone(),
            firing_alerts: self.control.firing_alerts(),
            checkpoints: BTreeMap::new(),
        };
        for record in outputs.records {
            let HistoryRecord::Learned { pool, json, .. } = record else { panic!("{record:?}") };
            let checkpoint = PoolCheckpoint::from_json(serde_json::from_str(&json).unwrap());
            saved.checkpoints.insert(pool, checkpoint.unwrap());
        }
        self.control = new_loop(self.now(), &self.settings, saved);
        self.desired.clear();
    }

    pub fn store_outputs(&mut self, outputs: Outputs) {
        for update in outputs.desired_states {
            self.desired.insert(update.pool.to_string(), update.desired);
        }
        if outputs.notify {
            self.notified.extend(outputs.events.iter().cloned());
        }
        self.events.extend(outputs.events);
        self.records.extend(outputs.records);
    }

    /// `None` while the pool's workers are only observed.
    pub fn desired_state(&self, pool: &str) -> Option<DesiredState> {
        *self.desired.get(pool)?
    }

    pub fn decision(&self, pool: &str) -> &Decision {
        self.control.decision(pool).expect("the pool has decided")
    }

    pub fn status(&self, pool: &str) -> PoolStatus {
        let pools = self.control.status(self.now(), Vec::new()).pools;
        pools.into_iter().find(|status| status.name == pool).expect("there is such a pool")
    }

    pub fn warns(&self, pool: &str, words: &str) -> bool {
        self.status(pool).warnings.iter().any(|warning| warning.contains(words))
    }

    /// The text of each event of this kind so far.
    pub fn texts_of(&self, kind: EventKind) -> Vec<String> {
        self.events.iter().filter(|event| event.kind == kind).map(Event::text).collect()
    }
}

fn new_loop(now: Now, settings: &Settings, saved: SavedState) -> ControlLoop {
    let project = ProjectSettings {
        name: "shop".into(),
        dry_run: false,
        max_workers: settings.max_workers,
        alert_delay: settings.alerts.after,
        decisions_only: false,
    };
    let mut control = ControlLoop::new(now, project, saved);
    control.set_pools(&settings.pools);
    control
}

/// The settings of the pool `name`, which consumes the queue of the same name.
pub fn pool(name: &str, keys: &str) -> String {
    format!("[pools.{name}]\ndocker.image = 'w'\n{keys}\n")
}

/// A fleet whose workers all run.
pub fn running(workers: u32) -> Fleet {
    Fleet { running: workers, containers: workers, ..Fleet::default() }
}
