//! Two instances of the daemon's own loop under seeded schedules of faults, on simulated time.
//!
//! `SEED=17 cargo test --lib fault_schedules` replays one, and `SEEDS=1000` runs that many.

mod broker;
mod engine;
mod world;

use std::{path::Path, sync::Arc, time::Duration};

use chrono::{DateTime, TimeDelta};
use itertools::Itertools;
use rand::{RngExt, SeedableRng, seq::IndexedRandom};
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;
use tokio::{
    sync::{mpsc, oneshot},
    task::JoinHandle,
    time::{Instant, sleep},
};

use super::{Connections, DaemonOptions, run};
use crate::{
    api::Request,
    broker::QueueSource,
    config::{File, Flags, Settings},
    model::Override,
    report::History,
};
use world::{DRAIN_TIMEOUT, Fault, LIMIT, MAX, MIN, POOLS, Shared, TICK};

/// In ticks: how long faults begin, how long one may last, and how long recovery may take.
const STORM: u32 = 160;
const LONGEST: u32 = 100;
const RECOVERY: u32 = 1600;

struct Run {
    world: Shared,
    random: ChaCha8Rng,
    settings: Settings,
    folder: tempfile::TempDir,
    daemons: [Option<(JoinHandle<()>, mpsc::Sender<Request>)>; 2],
    /// The faults in force, with the tick at which each ends.
    ends: Vec<(Fault, u32)>,
}

impl Run {
    fn start(&mut self, instance: usize) {
        let (world, began) = (self.world.clone(), Instant::now());
        let coordination = Arc::new(broker::Broker::new(world.clone(), instance));
        let link: Arc<dyn QueueSource> = coordination.clone();
        let engine = Arc::new(engine::Engine { world: world.clone(), instance });
        let wall = Box::new(move || {
            let off = |hours: &i64| world.get().has(Fault::ClockOff(instance, *hours));
            let hours = 500_000 + [-1, 1].into_iter().filter(off).sum::<i64>();
            DateTime::UNIX_EPOCH + TimeDelta::hours(hours) + began.elapsed()
        });
        let setup = DaemonOptions {
            settings: self.settings.clone(),
            source: None,
            project: "shop".into(),
            dry_run: false,
            folder: self.folder.path().join(instance.to_string()),
            history: History::none().into(),
            connections: Connections {
                brokers: [(None, link)].into(),
                coordination,
                engines: engine,
                wall_clock: wall,
            },
        };
        let (ask, requests) = mpsc::channel(1);
        let task = tokio::spawn(async move {
            // What falls in the same instant may come in any order, and would not replay.
            sleep(Duration::from_millis(7 + 100 * instance as u64)).await;
            run(setup, requests).await.unwrap()
        });
        self.daemons[instance] = Some((task, ask));
    }

    fn kill(&mut self, instance: usize) {
        let (task, _) = self.daemons[instance].take().unwrap();
        self.world.get().demand(!task.is_finished(), "no instance ends by itself");
        task.abort();
        self.world.get().disconnect(instance);
    }

    async fn hold(&self, instance: usize, pool: usize, hold: Option<Override>) {
        let ((reply, receipt), (_, ask)) =
            (oneshot::channel(), self.daemons[instance].as_ref().unwrap());
        ask.send(Request::SetOverride { pool: Some(POOLS[pool].into()), value: hold, reply })
            .await
            .ok()
            .unwrap();
        receipt.await.unwrap().unwrap();
    }

    /// An instance that an operator can reach.
    fn reachable(&mut self) -> Option<usize> {
        let world = self.world.get();
        let awake = |it: &usize| !world.has(Fault::Dead(*it)) && !world.has(Fault::Frozen(*it));
        (0..2).filter(awake).collect_vec().choose(&mut self.random).copied()
    }

    async fn begin(&mut self, tick: u32) {
        use Fault::*;
        let which = self.random.random_range(0..2);
        let leader = self.world.get().lock.unwrap_or(which);
        let hours = if self.random.random() { 1 } else { -1 };
        let of_broker = [BrokerDown, BrokerFrozen, ApisDown, QueueDeleted(which)];
        let of_engine = [EngineGone, EngineHangs, Deaf, OutOfMemory];
        let ours = [Dead(which), Dead(leader), Frozen(leader), CutOff(leader), CutOff(which)];
        let all =
            [&of_broker[..], &of_engine, &ours, &[ClockOff(which, hours), Paused(which)]].concat();
        let fault = *all.choose(&mut self.random).unwrap();
        if self.world.get().has(fault) {
            return;
        }
        match fault {
            Dead(instance) => self.kill(instance),
            QueueDeleted(pool) => self.world.get().queues[pool].ready.clear(),
            Paused(pool) => {
                let Some(instance) = self.reachable() else { return };
                self.hold(
                    instance,
                    pool,
                    Some(Override { workers: None, until: None, above_max: false }),
                )
                .await;
                self.world.get().tell_of_pause(instance, pool);
            }
            _ => {}
        }
        self.world.get().faults.push(fault);
        self.world.get().note(format!("{fault:?} begins"));
        // A pause is ended last, when an instance is sure to be there for it.
        let length = self.random.random_range(1..LONGEST);
        self.ends.push((
            fault,
            if matches!(fault, Paused(_)) { STORM + LONGEST + 20 } else { tick + length },
        ));
    }

    async fn end(&mut self, fault: Fault) {
        self.world.get().faults.retain(|it| *it != fault);
        self.world.get().note(format!("{fault:?} ends"));
        match fault {
            Fault::Dead(instance) => self.start(instance),
            Fault::Paused(pool) => {
                let instance = self.reachable().unwrap();
                self.hold(instance, pool, None).await;
            }
            _ => {}
        }
    }

    /// What is over in a moment: a worker killed or removed by hand, or a queue purged.
    fn mishap(&mut self) {
        let mut world = self.world.get();
        let running = world.processes.iter().positions(|it| it.is_running()).collect_vec();
        match (self.random.random_range(0..4), running.choose(&mut self.random)) {
            (pool @ 0..2, _) => world.queues[pool].ready.clear(),
            (how, Some(&index)) => {
                world.end(index, 137, false);
                (how == 2).then(|| world.processes.remove(index));
            }
            _ => {}
        }
    }

    fn send(&mut self, pool: usize, count: u32) {
        let mut length = || Duration::from_secs_f64(0.25 / self.random.random_range(0.03..1.0));
        self.world.get().queues[pool].ready.extend((0..count).map(|_| length()));
    }

    async fn play(&mut self) {
        (0..2).for_each(|instance| self.start(instance));
        let (calm, mut most) = (STORM + LONGEST + 24, 0);
        for tick in 0..calm + RECOVERY {
            let mut chance = |one_in| tick < STORM && self.random.random_ratio(1, one_in);
            let (fault, mishap, burst) = (chance(24), chance(60), chance(20));
            if fault {
                self.begin(tick).await;
            }
            for (fault, _) in Vec::from_iter(self.ends.extract_if(.., |(_, end)| *end == tick)) {
                self.end(fault).await;
            }
            mishap.then(|| self.mishap());
            if burst || tick == calm {
                let (pool, count) =
                    (self.random.random_range(0..2), self.random.random_range(1..40));
                if burst { self.send(pool, count) } else { self.send(0, 60) }
            }
            if tick == calm {
                // Either must be able to see it through alone.
                let instance = self.random.random_range(0..2);
                self.kill(instance);
            }
            sleep(TICK).await;
            let mut world = self.world.get();
            world.tick();
            most = if tick > calm { world.running(0).count().max(most) } else { 0 };
            let at_rest = |pool: usize| {
                let left = world.queues[pool].ready.len() as u64 + world.held(pool);
                left == 0 && world.running(pool).count() == MIN[pool] as usize
            };
            if tick > calm && at_rest(0) && at_rest(1) {
                return world.demand(most > 1, "it scales out again");
            }
        }
        let leader = self.world.get().lock.and_then(|leader| self.daemons[leader].as_ref());
        let (reply, status) = oneshot::channel();
        leader.expect("one leads").1.send(Request::Status { reply }).await.ok();
        for pool in status.await.unwrap().pools {
            self.world.get().note(format!("{:?} {:?}", pool.reasons, pool.warnings));
        }
        self.world.get().demand(false, "all is finished, and it scales in again");
    }
}

/// The promises that were broken, and all that happened.
fn play(seed: u64) -> (Vec<String>, String) {
    let pool = |(name, min)| {
        let drain = DRAIN_TIMEOUT.as_secs();
        format!(
            "[pools.{name}]\nsla = '10s'\nmin = {min}\nmax = {MAX}\ndrain_timeout = '{drain}s'\ndocker.image = 'w'\n"
        )
    };
    let pools = POOLS.into_iter().zip(MIN).map(pool).join("");
    let text = format!("broker.url = 'amqp://h'\nlimits.max_workers = {LIMIT}\n{pools}");
    let file = File::new(Path::new("queuepace.toml"), text);
    let mut run = Run {
        world: Shared::default(),
        random: ChaCha8Rng::seed_from_u64(seed),
        settings: Flags::default().load_with(Some(&file), |_| None).unwrap(),
        folder: tempfile::tempdir().unwrap(),
        daemons: Default::default(),
        ends: Vec::new(),
    };
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_time().start_paused(true).build().unwrap().block_on(async {
        let began = Instant::now();
        run.play().await;
        let world = run.world.get();
        let line =
            |(at, what): &(Instant, String)| format!("{:7.3} {what}", (*at - began).as_secs_f64());
        (world.broken.clone(), world.log.iter().map(line).join("\n"))
    })
}

#[test]
fn fault_schedules_break_no_promise() {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    // Each of these has found a fault that the first hundred do not.
    let usual = || (0..100).chain([407, 615, 964]).collect();
    let many = || number("SEEDS").map_or_else(usual, |count| Vec::from_iter(0..count));
    let seeds = number("SEED").map_or_else(many, |seed| vec![seed]);
    let runs = seeds.into_par_iter().map(|seed| (seed, play(seed)));
    let failed: Vec<_> = runs.filter(|(_, (broken, _))| !broken.is_empty()).collect();
    if let Some((_, (_, log))) = failed.first() {
        let all = failed.iter().map(|(seed, (broken, _))| format!("SEED={seed}: {}", broken[0]));
        panic!("{log}\n{}", all.format("\n"));
    }
}

#[test]
fn a_seed_replays() {
    (0..5).for_each(|seed| assert_eq!(play(seed), play(seed), "seed {seed}"));
}
