//! The loop that joins broker, workers and decisions.
//!
//! The loop itself never waits for I/O. The broker has one task and each pool's workers have
//! another, so a slow engine call for one pool delays no other.

mod discover;
mod gauge;
mod keeper;
mod notices;
mod outside;
mod pool;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use chrono::Utc;
use tokio::{
    sync::{OnceCell, mpsc, watch},
    time::{Instant, sleep_until},
};

use crate::{
    broker::{Broker, Management, Queues, Round},
    config::{self, Settings},
    decide::share,
    model::{Now, Time, Warning},
    report::{Request, Status},
    workers::Docker,
};
pub use discover::{Found, with_labelled};
use notices::Notices;
use outside::Outside;
use pool::Pool;

/// A broker that has sent no round for this long is taken for lost.
const SILENCE: Duration = Duration::from_secs(3);

/// What the tasks of all pools share.
struct Shared {
    project: String,
    dry_run: bool,
    management: Management,
    docker: OnceCell<Docker>,
}

impl Shared {
    async fn docker(&self) -> Result<&Docker> {
        self.docker.get_or_try_init(Docker::connect).await
    }
}

struct Daemon {
    shared: Arc<Shared>,
    started: Instant,
    pools: BTreeMap<String, Pool>,
    outside: Outside,
    max_workers: Option<u32>,
    queues: watch::Sender<Queues>,
    /// Warnings that belong to no pool.
    notices: Notices,
    /// Why the broker is lost, while it is.
    outage: Option<String>,
    label_problems: Vec<String>,
}

/// Scales the pools and answers `requests` until it is dropped. That leaves the workers running.
pub async fn run(
    settings: Settings,
    project: String,
    dry_run: bool,
    mut requests: mpsc::Receiver<Request>,
) -> Result<()> {
    let broker = Broker::new(&settings.broker)?;
    let management = broker.management();
    let shared = Arc::new(Shared { project, dry_run, management, docker: OnceCell::new() });
    let mut daemon = Daemon {
        shared: shared.clone(),
        started: Instant::now(),
        pools: BTreeMap::new(),
        outside: Outside::new(shared.clone())?,
        max_workers: settings.max_workers,
        queues: watch::Sender::default(),
        notices: Notices::default(),
        outage: None,
        label_problems: Vec::new(),
    };
    daemon.configure(Found { pools: settings.pools.clone(), problems: Vec::new() });
    let (send_round, mut rounds) = mpsc::channel(1);
    tokio::spawn(broker.poll(daemon.queues.subscribe(), send_round));
    let (send_found, mut found) = mpsc::channel(1);
    tokio::spawn(discover::follow(shared, settings, send_found));

    let mut due = Instant::now() + SILENCE;
    loop {
        let round = tokio::select! {
            round = rounds.recv() => {
                let round = round.context("the broker's task has ended")?;
                daemon.outage = round.as_ref().err().map(|error| format!("{error:#}"));
                round.ok()
            }
            () = sleep_until(due) => None,
            Some(found) = found.recv() => {
                daemon.configure(found);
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

    fn configure(&mut self, found: Found) {
        let mut before = std::mem::take(&mut self.pools);
        for settings in found.pools {
            let pool = self.adopt(before.remove(&settings.name), settings);
            self.pools.insert(pool.settings.name.clone(), pool);
        }
        for name in before.keys() {
            tracing::info!(pool = name, "no longer scaled, as its labels are gone or wrong");
        }
        self.outside.configure(&self.pools);
        let queues =
            gauge::watched(self.pools.values().map(|pool| &pool.settings), self.outside.queues());
        if *self.queues.borrow() != queues {
            self.queues.send_replace(queues);
        }
        self.label_problems = found.problems;
    }

    fn adopt(&self, known: Option<Pool>, settings: config::Pool) -> Pool {
        match known {
            Some(pool) if pool.settings == settings => pool,
            Some(pool) if pool.settings.queues == settings.queues => {
                pool.with(settings, &self.shared)
            }
            _ => {
                tracing::info!(pool = settings.name, queues = ?settings.queues, "scaling");
                Pool::new(settings, &self.shared)
            }
        }
    }

    fn step(&mut self, round: Option<&Round>) {
        let now = self.now();
        // All are measured first, as a rule may look at another pool.
        self.pools.values_mut().for_each(|pool| pool.measure(now, round));
        self.outside.measure(now, round);
        let mut plans = Vec::from_iter(self.pools.values().map(|pool| {
            let (samples, warnings) = self.outside.read(&pool.settings, &self.pools);
            (pool.propose(now, &samples), warnings)
        }));
        if let Some(limit) = self.max_workers {
            let pools = self.pools.values().zip(&mut plans);
            let claims = pools.filter_map(|(pool, (wish, _))| Some(pool.claim(wish.as_mut()?)));
            let mut claims = Vec::from_iter(claims);
            let undecided = self.pools.values().filter(|pool| !pool.is_ready());
            share(limit, undecided.map(Pool::may_hold).sum(), &mut claims);
        }
        for (pool, (decision, warnings)) in self.pools.values_mut().zip(plans) {
            pool.act(now, decision, warnings);
        }
        let warnings = (self.outage.clone().map(Warning::Broker).into_iter())
            .chain(round.into_iter().flat_map(Round::warnings))
            .chain(self.label_problems.iter().cloned().map(Warning::Labels));
        self.notices.update(None, warnings.collect());
    }

    fn answer(&mut self, request: Request) {
        match request {
            Request::Status(reply) => drop(reply.send(self.status())),
            Request::Admission(pool, reply) => {
                _ = reply.send(self.pools.get(&pool).map(Pool::admission));
            }
            Request::Push(push, reply) => drop(reply.send(self.outside.feeds.push(push))),
        }
    }

    fn status(&self) -> Status {
        // What is wrong with the broker is wrong for each pool.
        let of_broker = || self.notices.all().filter(|w| !matches!(w, Warning::Labels(_)));
        Status {
            project: self.shared.project.clone(),
            pools: self.pools.values().map(|pool| pool.status(of_broker())).collect(),
            warnings: self.notices.all().map(Warning::to_string).collect(),
        }
    }
}
