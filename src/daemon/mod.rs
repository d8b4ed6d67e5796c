//! The loop that joins broker, workers and decisions.
//!
//! The loop itself never waits for I/O. Each broker has one task and each pool's workers have
//! another, so a slow engine call for one pool delays no other.

mod alarms;
mod brokers;
mod change;
mod control;
mod discover;
mod election;
mod gauge;
mod holds;
mod keeper;
mod memo;
mod notices;
mod outside;
mod peers;
mod pool;
mod reload;
mod roster;
mod tally;
mod upkeep;

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use anyhow::{Context, Result};
use chrono::{DateTime, Utc};
use tokio::{
    signal::unix::Signal,
    sync::{mpsc, watch},
    task::JoinSet,
    time::Instant,
};

use crate::{
    api::Request,
    broker::{Broker, Coordination, QueueSource},
    config::{self, BrokerName, Settings},
    decide::share,
    model::{BrokerSnapshot, Now, Role, Time, Warning},
    model::{PoolStatus, Status},
    report::{History, Journal},
    workers::{DiscoveredPools, EngineSet, Engines},
};
use alarms::Alarms;
use brokers::Brokers;
use election::Election;
pub use gauge::Gauge;
use holds::Holds;
use memo::MemoFile;
use notices::Notices;
use outside::Outside;
use peers::Peers;
use pool::{Knowledge, Pool};
pub use reload::SettingsSource;
use roster::Roster;

/// All that a daemon starts with.
pub struct Setup {
    pub settings: Settings,
    /// Where to read them again, and the signal to.
    pub origin: Option<(SettingsSource, Signal)>,
    pub project: String,
    pub dry_run: bool,
    /// The project's part of the state folder.
    pub folder: PathBuf,
    pub history: Arc<History>,
    pub world: World,
}

/// What lies outside the daemon. The tests of faults simulate it.
pub struct World {
    links: BTreeMap<BrokerName, Arc<dyn QueueSource>>,
    coordination: Arc<dyn Coordination>,
    engine: Arc<dyn EngineSet>,
    wall: Box<dyn Fn() -> DateTime<Utc> + Send + Sync>,
}

impl World {
    pub fn real(settings: &Settings, project: &str) -> Result<Self> {
        let coordination = Arc::new(Broker::new(&settings.broker)?);
        let mut links = BTreeMap::<_, Arc<dyn QueueSource>>::new();
        for (name, broker) in settings.all_brokers() {
            let link =
                if name.is_none() { coordination.clone() } else { Arc::new(Broker::new(broker)?) };
            links.insert(name, link);
        }
        Ok(Self {
            links,
            coordination,
            engine: Arc::new(Engines::new(project)),
            wall: Box::new(Utc::now),
        })
    }
}

/// What the tasks of all pools share.
struct Shared {
    project: String,
    dry_run: bool,
    links: BTreeMap<BrokerName, Arc<dyn QueueSource>>,
    coordination: Arc<dyn Coordination>,
    engine: Arc<dyn EngineSet>,
    /// A dry run takes no part in it, and so has no role.
    election: Election,
    journal: Journal,
}

impl Shared {
    fn stands_by(&self) -> bool {
        self.election.role() == Some(Role::Standby)
    }

    fn acts(&self) -> bool {
        self.election.role().is_some_and(|role| role != Role::Standby)
    }
}

struct Daemon {
    shared: Arc<Shared>,
    started: Instant,
    wall: Box<dyn Fn() -> DateTime<Utc> + Send + Sync>,
    brokers: Brokers,
    pools: BTreeMap<String, Pool>,
    outside: Outside,
    settings: watch::Sender<Arc<Settings>>,
    /// Warnings that belong to no pool and no broker.
    notices: Notices,
    label_problems: Vec<String>,
    /// The settings file, and why it was refused, while it is.
    file: Option<PathBuf>,
    refusal: Option<String>,
    peers: Peers,
    holds: Holds,
    alarms: Alarms,
    roster: Roster,
    memo: MemoFile,
    /// What earlier runs learned of pools that have not appeared yet, and when ours was saved.
    recalled: BTreeMap<String, Knowledge>,
    saved: Time,
    kept_up: Time,
}

/// Scales the pools and answers `requests` until it is dropped. That leaves the workers running.
pub async fn run(setup: Setup, mut requests: mpsc::Receiver<Request>) -> Result<()> {
    let Setup { settings, origin, project, dry_run, folder, history, world } = setup;
    let World { links, coordination, engine, wall } = world;
    let (memo_file, memo) = MemoFile::open(folder.join("state.json"))?;
    let recalled = upkeep::recall(&history).await;
    let election = Election::new(coordination.clone(), &project);
    let journal = Journal::new(&project, history);
    let shared =
        Arc::new(Shared { project, dry_run, links, coordination, engine, election, journal });
    let mut tasks = JoinSet::new();
    let (brokers, mut rounds) = Brokers::start(&shared.links, &mut tasks);
    let found = DiscoveredPools { pools: settings.pools.clone(), ..DiscoveredPools::default() };
    let holds = Holds::default();
    let (peers, mut news) = Peers::start(shared.clone(), holds.book.subscribe(), &mut tasks);
    let mut daemon = Daemon {
        shared: shared.clone(),
        started: Instant::now(),
        wall,
        brokers,
        pools: BTreeMap::new(),
        outside: Outside::new(shared.clone()),
        settings: watch::Sender::new(settings.into()),
        notices: Notices::default(),
        label_problems: Vec::new(),
        file: origin.as_ref().and_then(|(origin, _)| origin.path()),
        refusal: None,
        peers,
        holds,
        alarms: Alarms::new(memo.alerts),
        roster: Roster::new(memo.pools),
        memo: memo_file,
        recalled,
        saved: Time::START,
        kept_up: Time::START,
    };
    daemon.holds.merge(daemon.now(), memo.holds);
    daemon.direct_reports(memo.unsent);
    daemon.configure(found);
    let (send_found, mut found) = mpsc::channel(1);
    tasks.spawn(discover::follow(shared, daemon.settings.subscribe(), send_found));
    let (send_reload, mut reloads) = mpsc::channel(1);
    if let Some((origin, hangup)) = origin {
        let follow = reload::follow(origin, daemon.settings.subscribe(), hangup, send_reload);
        tasks.spawn(async { _ = follow.await });
    }

    loop {
        tokio::select! {
            biased;
            // A scaler that goes on without one of its tasks would be wrong unseen.
            Some(Err(panic)) = tasks.join_next() => return Err(panic).context("a task has failed"),
            Some(news) = news.recv() => daemon.hear(news),
            Some(reload) = reloads.recv() => daemon.reload(reload),
            Some((given, found)) = found.recv() => daemon.discovered(&given, found),
            Some((broker, news)) = rounds.recv() => {
                daemon.peers.note_role();
                let round = daemon.brokers.hear(&daemon.shared.journal, &broker, news);
                daemon.step(&broker, round.as_ref());
            }
            Some(request) = requests.recv() => daemon.answer(request),
        }
    }
}

impl Daemon {
    fn now(&self) -> Now {
        Now { time: Time::START + self.started.elapsed().as_secs_f64(), wall: (self.wall)() }
    }

    fn discovered(&mut self, given: &Settings, found: DiscoveredPools) {
        if let Some(file) = &self.file {
            self.roster.update(file, &given.pools, &found.pools, &self.shared);
            self.save_memo();
        }
        self.configure(found);
    }

    fn configure(&mut self, found: DiscoveredPools) {
        let mut before = std::mem::take(&mut self.pools);
        for settings in found.pools {
            let pool = self.adopt(before.remove(&settings.name), settings);
            self.pools.insert(pool.settings.name.clone(), pool);
        }
        for name in before.keys().filter(|name| !self.roster.entries.contains_key(*name)) {
            tracing::info!(pool = name, "no longer scaled, as its labels are gone or wrong");
        }
        self.peers.pools.send_replace(self.pools.keys().cloned().collect());
        self.outside.configure(&self.pools);
        self.brokers.configure(self.pools.values().map(|pool| &pool.settings));
        self.label_problems = [found.problems, found.failures].concat();
    }

    fn adopt(&mut self, known: Option<Pool>, settings: config::PoolSettings) -> Pool {
        match known {
            Some(pool) if pool.settings == settings => pool,
            Some(pool)
                if (&pool.settings.broker, &pool.settings.queues)
                    == (&settings.broker, &settings.queues) =>
            {
                pool.with(settings, &self.shared)
            }
            _ => {
                tracing::info!(pool = settings.name, queues = ?settings.queues, "scaling");
                let mut pool = Pool::new(settings, &self.shared);
                self.recalled
                    .remove(&pool.settings.name)
                    .into_iter()
                    .for_each(|it| pool.recall(it));
                pool
            }
        }
    }

    /// Takes the pools of one broker from its round to their orders.
    fn step(&mut self, broker: &BrokerName, round: Option<&BrokerSnapshot>) {
        let now = self.now();
        self.end_holds(now);
        let due = |pool: &Pool| pool.settings.broker == *broker;
        // All are measured first, as a rule may look at another pool.
        self.pools.values_mut().filter(|pool| due(pool)).for_each(|pool| pool.measure(now, round));
        self.outside.measure(now, broker, round);
        let mut plans = Vec::from_iter(self.pools.values().map(|pool| {
            if !due(pool) {
                return (pool.wish.clone(), Vec::new());
            }
            let (samples, warnings) = self.outside.read(&pool.settings, &self.pools);
            (pool.propose(now, &samples, self.holds.of(&pool.settings.name)), warnings)
        }));
        if let Some(limit) = self.settings.borrow().max_workers {
            let pools = self.pools.values_mut().zip(&mut plans);
            let claims = pools.filter_map(|(pool, (wish, _))| pool.claim(wish));
            let mut claims = Vec::from_iter(claims);
            let undecided = self.pools.values().filter(|pool| pool.wish.is_none());
            let is_scaled = |name: &str| self.pools.contains_key(name);
            let leaving = self.file.iter().flat_map(|file| self.roster.leaving(file, is_scaled));
            let held = undecided.map(Pool::may_hold).chain(leaving.map(|it| it.unwrap_or(limit)));
            share(limit, held.fold(0, u32::saturating_add), &mut claims);
        }
        for (pool, (decision, warnings)) in self.pools.values_mut().zip(plans) {
            if due(pool) {
                pool.act(now, decision, warnings);
            }
        }
        self.keep_up(now);
    }

    fn answer(&mut self, request: Request) {
        match request {
            Request::Status { reply } => drop(reply.send(self.status())),
            Request::Admission { pool, reply } => {
                _ = reply.send(self.pools.get(&pool).map(Pool::admission));
            }
            Request::SetOverride { pool, value: hold, reply } => self.hold(pool, hold, reply),
            Request::Push { push, reply } => {
                let outcome = self.outside.feeds.push(push.clone());
                drop(reply.send(outcome.inspect(|()| drop(self.peers.pushes.try_send(push)))));
            }
        }
    }

    fn status(&self) -> Status {
        let pools = self.pools.iter().map(|(name, pool)| {
            // What is wrong with a broker is wrong for each of its pools.
            let broker = &pool.settings.broker;
            let spared = self.brokers.outage().is_some() && !self.brokers.is_lost(broker);
            PoolStatus {
                hold: self.holds.of(name),
                alerts: self.alarms.of(name, !spared),
                ..pool.status(self.brokers.warnings_of(broker))
            }
        });
        let warnings = self.brokers.warnings().chain(self.notices.all());
        Status {
            project: self.shared.project.clone(),
            at: Utc::now(),
            dry_run: self.shared.dry_run,
            role: self.shared.election.role(),
            pools: pools.collect(),
            removed: self.roster.draining(),
            warnings: warnings.map(Warning::to_string).collect(),
        }
    }
}

#[cfg(test)]
mod tests;
