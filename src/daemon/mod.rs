//! The loop that joins broker, workers and decisions.
//!
//! The loop itself never waits for I/O. The broker has one task and each pool's workers have
//! another, so a slow engine call for one pool delays no other.

mod alarms;
mod change;
mod discover;
mod gauge;
mod holds;
mod keeper;
mod memo;
mod notices;
mod outside;
mod pool;
mod reload;
mod roster;
mod tally;
mod upkeep;

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use chrono::Utc;
use tokio::{
    signal::unix::Signal,
    sync::{mpsc, watch},
    time::{Instant, sleep_until},
};

use crate::{
    broker::{Broker, Management, Round, Wanted},
    config::{self, Settings},
    decide::share,
    model::{Now, Time, Warning},
    report::{History, Journal, PoolStatus, Request, Status},
    workers::{Engine, Engines},
};
use alarms::Alarms;
pub use discover::{Found, with_labelled};
pub use gauge::Gauge;
use holds::Holds;
use memo::MemoFile;
use notices::Notices;
use outside::Outside;
use pool::{Knowledge, Pool};
pub use reload::Origin;
use roster::Roster;

/// A broker that has sent no round for this long is taken for lost.
const SILENCE: Duration = Duration::from_secs(3);

/// What the tasks of all pools share.
struct Shared {
    project: String,
    dry_run: bool,
    management: Management,
    engine: Arc<dyn Engine>,
    journal: Journal,
}

struct Daemon {
    shared: Arc<Shared>,
    started: Instant,
    pools: BTreeMap<String, Pool>,
    outside: Outside,
    settings: watch::Sender<Arc<Settings>>,
    queues: watch::Sender<Wanted>,
    /// Warnings that belong to no pool.
    notices: Notices,
    /// Why the broker is lost, while it is.
    outage: Option<String>,
    label_problems: Vec<String>,
    /// The settings file, and why it was refused, while it is.
    file: Option<PathBuf>,
    refusal: Option<String>,
    holds: Holds,
    alarms: Alarms,
    roster: Roster,
    memo: MemoFile,
    /// What earlier runs learned of pools that have not appeared yet, and when ours was saved.
    recalled: BTreeMap<String, Knowledge>,
    saved: Time,
}

/// All that a daemon starts with.
pub struct Setup {
    pub settings: Settings,
    pub origin: Origin,
    pub project: String,
    pub dry_run: bool,
    /// The project's part of the state folder.
    pub folder: PathBuf,
    pub history: Arc<History>,
    pub hangup: Signal,
}

/// Scales the pools and answers `requests` until it is dropped. That leaves the workers running.
pub async fn run(setup: Setup, mut requests: mpsc::Receiver<Request>) -> Result<()> {
    let Setup { settings, origin, project, dry_run, folder, history, hangup } = setup;
    let (memo_file, memo) = MemoFile::open(folder.join("state.json"))?;
    let recalled = upkeep::recall(&history).await;
    let broker = Broker::new(&settings.broker)?;
    let (management, journal) = (broker.management(), Journal::new(&project, history));
    let engine = Arc::new(Engines::new(&project));
    let shared = Arc::new(Shared { project, dry_run, management, engine, journal });
    let found = Found { pools: settings.pools.clone(), ..Found::default() };
    let mut daemon = Daemon {
        shared: shared.clone(),
        started: Instant::now(),
        pools: BTreeMap::new(),
        outside: Outside::new(shared.clone())?,
        settings: watch::Sender::new(settings.into()),
        queues: watch::Sender::default(),
        notices: Notices::default(),
        outage: None,
        label_problems: Vec::new(),
        file: origin.path(),
        refusal: None,
        holds: Holds::default(),
        alarms: Alarms::new(memo.alerts),
        roster: Roster::new(memo.pools),
        memo: memo_file,
        recalled,
        saved: Time::START,
    };
    let now = daemon.now();
    memo.holds.into_iter().for_each(|(pool, hold)| daemon.holds.set(now, &pool, Some(hold)));
    daemon.direct_reports();
    daemon.configure(found);
    let (send_round, mut rounds) = mpsc::channel(1);
    tokio::spawn(broker.poll(daemon.queues.subscribe(), send_round));
    let (send_found, mut found) = mpsc::channel(1);
    tokio::spawn(discover::follow(shared, daemon.settings.subscribe(), send_found));
    let (send_reload, mut reloads) = mpsc::channel(1);
    tokio::spawn(reload::follow(origin, daemon.settings.subscribe(), hangup, send_reload));

    let mut due = Instant::now() + SILENCE;
    loop {
        let round = tokio::select! {
            round = rounds.recv() => {
                let round = round.context("the broker's task has ended")?;
                daemon.outage = round.as_ref().err().map(|error| format!("{error:#}"));
                round.ok()
            }
            () = sleep_until(due) => None,
            Some(reload) = reloads.recv() => {
                daemon.reload(reload);
                continue;
            }
            Some((given, found)) = found.recv() => {
                daemon.discovered(&given, found);
                continue;
            }
            Some(request) = requests.recv() => {
                daemon.answer(request);
                continue;
            }
        };
        daemon.step(round.as_ref());
        due = Instant::now() + SILENCE;
    }
}

impl Daemon {
    fn now(&self) -> Now {
        Now { time: Time::START + self.started.elapsed().as_secs_f64(), wall: Utc::now() }
    }

    fn discovered(&mut self, given: &Settings, found: Found) {
        if let Some(file) = &self.file {
            self.roster.update(file, &given.pools, &found.pools, &self.shared);
            self.save_memo();
        }
        self.configure(found);
    }

    fn configure(&mut self, found: Found) {
        let mut before = std::mem::take(&mut self.pools);
        for settings in found.pools {
            let pool = self.adopt(before.remove(&settings.name), settings);
            self.pools.insert(pool.settings.name.clone(), pool);
        }
        for name in before.keys().filter(|name| !self.roster.entries.contains_key(*name)) {
            tracing::info!(pool = name, "no longer scaled, as its labels are gone or wrong");
        }
        self.outside.configure(&self.pools);
        let queues = Wanted::for_pools(self.pools.values().map(|pool| &pool.settings));
        if *self.queues.borrow() != queues {
            self.queues.send_replace(queues);
        }
        self.label_problems = [found.problems, found.failures].concat();
    }

    fn adopt(&mut self, known: Option<Pool>, settings: config::Pool) -> Pool {
        match known {
            Some(pool) if pool.settings == settings => pool,
            Some(pool) if pool.settings.queues == settings.queues => {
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

    fn step(&mut self, round: Option<&Round>) {
        let now = self.now();
        self.end_holds(now);
        // All are measured first, as a rule may look at another pool.
        self.pools.values_mut().for_each(|pool| pool.measure(now, round));
        self.outside.measure(now, round);
        let mut plans = Vec::from_iter(self.pools.values().map(|pool| {
            let (samples, warnings) = self.outside.read(&pool.settings, &self.pools);
            (pool.propose(now, &samples, self.holds.of(&pool.settings.name)), warnings)
        }));
        if let Some(limit) = self.settings.borrow().max_workers {
            let pools = self.pools.values().zip(&mut plans);
            let claims = pools.filter_map(|(pool, (wish, _))| Some(pool.claim(wish.as_mut()?)));
            let mut claims = Vec::from_iter(claims);
            let undecided = self.pools.values().filter(|pool| !pool.is_ready());
            share(limit, undecided.map(Pool::may_hold).sum(), &mut claims);
        }
        for (pool, (decision, warnings)) in self.pools.values_mut().zip(plans) {
            pool.act(now, decision, warnings);
        }
        let warnings = (self.outage.clone().map(Warning::Outage).into_iter())
            .chain(round.into_iter().flat_map(Round::warnings))
            .chain(self.label_problems.iter().cloned().map(Warning::Labels))
            .chain(self.problems().map(Warning::Upkeep));
        let warnings = warnings.collect();
        self.notices.update(&self.shared.journal, None, warnings);
        self.keep_up(now, round.is_none());
    }

    fn answer(&mut self, request: Request) {
        match request {
            Request::Status(reply) => drop(reply.send(self.status())),
            Request::Admission(pool, reply) => {
                _ = reply.send(self.pools.get(&pool).map(Pool::admission));
            }
            Request::Hold(pool, hold, reply) => self.hold(pool, hold, reply),
            Request::Push(push, reply) => drop(reply.send(self.outside.feeds.push(push))),
        }
    }

    fn status(&self) -> Status {
        // What is wrong with the broker is wrong for each pool.
        let of_broker =
            || self.notices.all().filter(|w| !matches!(w, Warning::Labels(_) | Warning::Upkeep(_)));
        let pools = self.pools.iter().map(|(name, pool)| PoolStatus {
            hold: self.holds.of(name),
            alerts: self.alarms.of(name),
            ..pool.status(of_broker())
        });
        Status {
            project: self.shared.project.clone(),
            at: Utc::now(),
            dry_run: self.shared.dry_run,
            pools: pools.collect(),
            removed: self.roster.draining(),
            warnings: self.notices.all().map(Warning::to_string).collect(),
        }
    }
}
