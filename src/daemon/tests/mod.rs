//! Runs two instances of the daemon under seeded schedules of faults, on simulated time.
//!
//! Everything is real except the broker and the Docker API. `SEED=17 cargo test --lib
//! fault_schedules` replays one schedule, and `SEEDS=1000` runs that many.

mod broker;
mod instance;
mod readings;
mod worker;
mod world;

use std::{env, path::Path, sync::Arc, time::Duration};

use chrono::{DateTime, TimeDelta, Utc};
use itertools::Itertools;
use rand::{RngExt, SeedableRng, seq::IndexedRandom};
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, sleep},
};
use tokio_util::task::AbortOnDropHandle;

use super::{Connections, DaemonOptions, run};
use crate::{
    api::Request,
    broker::QueueSource,
    config::{File, Flags, Settings},
    model::Override,
    report::History,
    workers::{Engines, docker::simulated::SimulatedApi},
};
use broker::SimulatedBrokerClient;
use instance::InstanceProcess;
use worker::WorkerTrait;
use world::{
    DRAIN_TIMEOUT, IMAGE, INSTANCES, InjectedFault, MAX_WORKERS, MIN_WORKERS, POOLS, PROJECT,
    SHARED_LIMIT, SharedWorld, TICK,
};

/// Faults begin during this many ticks.
const FAULT_TICKS: u32 = 160;
const MAX_FAULT_TICKS: u32 = 100;
/// Pauses end after all other faults, when an instance is sure to be there for the request.
const RESUME_TICK: u32 = FAULT_TICKS + MAX_FAULT_TICKS + 20;
/// At this tick one instance is killed, and the other must handle a last burst alone.
const RECOVERY_TICK: u32 = RESUME_TICK + 4;
/// Enough for the whole backlog with workers that boot slowly and exit after one message.
const MAX_RECOVERY_TICKS: u32 = 4000;
const RECOVERY_BURST_JOBS: u32 = 60;

/// While faults begin, these are the mean numbers of ticks between two of each kind of event.
const TICKS_PER_FAULT: u32 = 24;
const TICKS_PER_OPERATOR_ACTION: u32 = 60;
const TICKS_PER_BURST: u32 = 20;
const MAX_MESSAGES_PER_WORKER: u32 = 5;
/// The chance that a pool's workers have each of the traits.
const TRAIT_PROBABILITY: f64 = 0.3;
const MAX_BURST_JOBS: u32 = 40;
const SHORTEST_JOB_SECONDS: f64 = 0.25;
/// A job takes the shortest time divided by a random speed between this and 1, so a few take 8 s.
const MIN_JOB_SPEED: f64 = 0.03;

/// The wall clock starts this long after the Unix epoch.
const START_HOUR: i64 = 500_000;
/// Events in the same instant may run in any order, and would not replay. So each instance starts
/// at its own offset from the ticks.
const START_OFFSETS: [Duration; INSTANCES] = [Duration::from_millis(7), Duration::from_millis(107)];

const DEFAULT_SEEDS: u64 = 100;
/// Each of these has found a bug that the default seeds did not.
const REGRESSION_SEEDS: [u64; 7] = [167, 205, 326, 407, 509, 615, 964];

struct FaultSimulation {
    world: SharedWorld,
    random: ChaCha8Rng,
    settings: Settings,
    state_folder: tempfile::TempDir,
    daemons: [Option<RunningDaemon>; INSTANCES],
    active_faults: Vec<ScheduledFault>,
    reserve_is_removed: [bool; POOLS.len()],
}

struct RunningDaemon {
    task: AbortOnDropHandle<()>,
    requests: mpsc::Sender<Request>,
}

struct ScheduledFault {
    fault: InjectedFault,
    end_tick: u32,
}

#[derive(Debug, PartialEq)]
struct SeedReport {
    seed: u64,
    violations: Vec<String>,
    log: String,
}

impl FaultSimulation {
    fn new(seed: u64) -> Self {
        Self {
            world: SharedWorld::new(),
            random: ChaCha8Rng::seed_from_u64(seed),
            settings: settings(),
            state_folder: tempfile::tempdir().unwrap(),
            daemons: Default::default(),
            active_faults: Vec::new(),
            reserve_is_removed: Default::default(),
        }
    }

    fn draw_worker_traits(&mut self) {
        use WorkerTrait::*;
        for traits in &mut self.world.lock().worker_traits {
            let messages = self.random.random_range(1..=MAX_MESSAGES_PER_WORKER);
            let all = [AcksEarly, BootsSlowly, BehindShell, ExitsAfter(messages)];
            traits.extend(all.into_iter().filter(|_| self.random.random_bool(TRAIT_PROBABILITY)));
        }
    }

    fn start_instance(&mut self, instance: usize) {
        let process = InstanceProcess::new(self.world.clone(), instance);
        let coordination = Arc::new(SimulatedBrokerClient::new(process.clone()));
        let source: Arc<dyn QueueSource> = coordination.clone();
        let docker = SimulatedApi::new(&self.world.lock().docker, Arc::new(process));
        let engines = Arc::new(Engines::docker_only(docker.into_engine(PROJECT)));
        let wall_clock = Box::new(skewed_clock(self.world.clone(), instance));
        let options = DaemonOptions {
            settings: self.settings.clone(),
            source: None,
            project: PROJECT.into(),
            dry_run: false,
            folder: self.state_folder.path().join(instance.to_string()),
            history: History::none().into(),
            connections: Connections {
                brokers: [(None, source)].into(),
                coordination,
                engines,
                wall_clock,
            },
        };
        let (requests, receiver) = mpsc::channel(1);
        let task = AbortOnDropHandle::new(tokio::spawn(async move {
            sleep(START_OFFSETS[instance]).await;
            run(options, receiver).await.unwrap()
        }));
        self.daemons[instance] = Some(RunningDaemon { task, requests });
    }

    fn kill_instance(&mut self, instance: usize) {
        let daemon = self.daemons[instance].take().unwrap();
        let mut world = self.world.lock();
        world.check(!daemon.task.is_finished(), "no instance exits by itself");
        world.instances[instance].times_killed += 1;
        world.disconnect(instance);
    }

    async fn request(&self, instance: usize, request: Request) {
        let daemon = self.daemons[instance].as_ref().unwrap();
        assert!(daemon.requests.send(request).await.is_ok(), "the daemon has exited");
    }

    async fn set_override(&self, instance: usize, pool: usize, value: Option<Override>) {
        let (reply, response) = oneshot::channel();
        let pool = Some(POOLS[pool].into());
        self.request(instance, Request::SetOverride { pool, value, reply }).await;
        response.await.unwrap().unwrap();
    }

    /// Chooses an instance that the operator can reach.
    fn reachable_instance(&mut self) -> Option<usize> {
        let world = self.world.lock();
        let reachable = (0..INSTANCES).filter(|&instance| {
            !world.has(InjectedFault::Killed(instance))
                && !world.has(InjectedFault::Frozen(instance))
        });
        reachable.collect_vec().choose(&mut self.random).copied()
    }

    fn random_fault(&mut self) -> InjectedFault {
        use InjectedFault::*;
        // The index of an instance or of a pool. There are two of each.
        let either = self.random.random_range(0..2);
        let leader = self.world.lock().leader.unwrap_or(either);
        let hours = if self.random.random() { 1 } else { -1 };
        let messages = self.random.random_range(1..=MAX_MESSAGES_PER_WORKER);
        let faults = [
            BrokerDown,
            BrokerFrozen,
            BrokerApisDown,
            QueueDeleted(either),
            EngineUnreachable,
            EngineHung,
            NewWorkers(WorkerTrait::IgnoresSignal),
            NewWorkers(WorkerTrait::LosesConsumerAt(messages)),
            OutOfMemory,
            Killed(either),
            Killed(leader),
            Frozen(leader),
            Partitioned(leader),
            Partitioned(either),
            ClockSkew { instance: either, hours },
            Paused(either),
        ];
        *faults.choose(&mut self.random).unwrap()
    }

    async fn begin_random_fault(&mut self, tick: u32) {
        let fault = self.random_fault();
        if self.world.lock().has(fault) {
            return;
        }
        match fault {
            InjectedFault::Killed(instance) => self.kill_instance(instance),
            InjectedFault::QueueDeleted(pool) => self.world.lock().queues[pool].ready.clear(),
            InjectedFault::Paused(pool) => {
                let Some(instance) = self.reachable_instance() else { return };
                let pause = Override { workers: None, until: None, above_max: false };
                self.set_override(instance, pool, Some(pause)).await;
                self.world.lock().record_pause(instance, pool);
            }
            _ => {}
        }
        self.world.lock().begin_fault(fault);
        let ticks = self.random.random_range(1..MAX_FAULT_TICKS);
        let is_pause = matches!(fault, InjectedFault::Paused(_));
        let end_tick = if is_pause { RESUME_TICK } else { tick + ticks };
        self.active_faults.push(ScheduledFault { fault, end_tick });
    }

    async fn end_due_faults(&mut self, tick: u32) {
        let due = self.active_faults.extract_if(.., |it| it.end_tick == tick).collect_vec();
        for ScheduledFault { fault, .. } in due {
            self.world.lock().end_fault(fault);
            match fault {
                InjectedFault::Killed(instance) => self.start_instance(instance),
                InjectedFault::Paused(pool) => {
                    let instance = self.reachable_instance().unwrap();
                    self.set_override(instance, pool, None).await;
                }
                _ => {}
            }
        }
    }

    /// The operator purges either queue, kills and removes a worker, or only kills one.
    fn random_operator_action(&mut self) {
        let mut world = self.world.lock();
        let action = self.random.random_range(0..4);
        let victim = (0..world.workers.len()).collect_vec().choose(&mut self.random).copied();
        if action < POOLS.len() {
            world.queues[action].ready.clear();
        } else if let Some(victim) = victim {
            let remove = action == POOLS.len();
            world.operator_kill(victim, remove);
        }
    }

    fn publish(&mut self, pool: usize, jobs: u32) {
        for _ in 0..jobs {
            let seconds = SHORTEST_JOB_SECONDS / self.random.random_range(MIN_JOB_SPEED..1.0);
            self.world.lock().queues[pool].ready.push_back(Duration::from_secs_f64(seconds));
        }
    }

    async fn advance(&self) {
        sleep(TICK).await;
        self.world.lock().tick();
    }

    async fn inject_faults(&mut self) {
        for tick in 0..RECOVERY_TICK {
            let mut occurs =
                |mean_ticks| tick < FAULT_TICKS && self.random.random_ratio(1, mean_ticks);
            let fault_begins = occurs(TICKS_PER_FAULT);
            let operator_acts = occurs(TICKS_PER_OPERATOR_ACTION);
            let burst_arrives = occurs(TICKS_PER_BURST);
            if fault_begins {
                self.begin_random_fault(tick).await;
            }
            self.end_due_faults(tick).await;
            if operator_acts {
                self.random_operator_action();
            }
            if burst_arrives {
                let pool = self.random.random_range(0..POOLS.len());
                let jobs = self.random.random_range(1..MAX_BURST_JOBS);
                self.publish(pool, jobs);
            }
            self.advance().await;
        }
    }

    /// Checks that either instance alone scales out for a burst, and scales in again.
    async fn check_recovery(&mut self) {
        self.publish(0, RECOVERY_BURST_JOBS);
        let instance = self.random.random_range(0..INSTANCES);
        self.kill_instance(instance);
        self.advance().await;

        let mut peak_workers = 0;
        for _ in 1..MAX_RECOVERY_TICKS {
            self.advance().await;
            self.remove_reserves(1 - instance).await;
            let mut world = self.world.lock();
            peak_workers = peak_workers.max(world.workers_of(0).count());
            let has_recovered = (0..POOLS.len()).all(|pool| {
                world.queues[pool].ready.is_empty()
                    && world.workers_of(pool).all(|worker| worker.job.is_none())
                    && world.consumers_of(pool).count() == MIN_WORKERS[pool]
                    && world.workers_of(pool).count() == MIN_WORKERS[pool]
            });
            if has_recovered {
                world.check(peak_workers > 1, "the pool scales out again");
                return;
            }
        }
        self.log_status().await;
        self.world.lock().check(false, "all jobs finish, and the pools scale in again");
    }

    /// The SLA keeps a reserve of workers that start slowly. Once such a pool's queue is empty, an
    /// override asks for its minimum.
    async fn remove_reserves(&mut self, instance: usize) {
        for (pool, min) in MIN_WORKERS.into_iter().enumerate() {
            let has_reserve = {
                let world = self.world.lock();
                world.worker_traits[pool].contains(&WorkerTrait::BootsSlowly)
                    && world.queues[pool].ready.is_empty()
            };
            if has_reserve && !std::mem::replace(&mut self.reserve_is_removed[pool], true) {
                let value = Override { workers: Some(min as u32), until: None, above_max: false };
                self.set_override(instance, pool, Some(value)).await;
            }
        }
    }

    async fn log_status(&self) {
        let leader = self.world.lock().leader.expect("an instance must lead");
        let (reply, status) = oneshot::channel();
        self.request(leader, Request::Status { reply }).await;
        for pool in status.await.unwrap().pools {
            self.world.lock().log(format!("{:?} {:?}", pool.reasons, pool.warnings));
        }
    }
}

fn settings() -> Settings {
    let mut text = format!("broker.url = 'amqp://broker'\nlimits.max_workers = {SHARED_LIMIT}\n");
    for (name, min) in POOLS.into_iter().zip(MIN_WORKERS) {
        text += &format!(
            "[pools.{name}]
            sla = '10s'
            min = {min}
            max = {MAX_WORKERS}
            drain_timeout = '{}s'
            docker.image = '{IMAGE}'\n",
            DRAIN_TIMEOUT.as_secs(),
        );
    }
    let file = File::new(Path::new("queuepace.toml"), text);
    Flags::default().load_with(Some(&file), |_| None).unwrap()
}

/// An instance's wall clock, with the skew that faults give it.
fn skewed_clock(world: SharedWorld, instance: usize) -> impl Fn() -> DateTime<Utc> {
    let started_at = Instant::now();
    move || {
        let is_skewed =
            |&hours: &i64| world.lock().has(InjectedFault::ClockSkew { instance, hours });
        let skew: i64 = [-1, 1].into_iter().filter(is_skewed).sum();
        DateTime::UNIX_EPOCH + TimeDelta::hours(START_HOUR + skew) + started_at.elapsed()
    }
}

fn run_seed(seed: u64) -> SeedReport {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_time().start_paused(true).build().unwrap().block_on(async {
        let started_at = Instant::now();
        let mut simulation = FaultSimulation::new(seed);
        simulation.draw_worker_traits();
        for instance in 0..INSTANCES {
            simulation.start_instance(instance);
        }
        simulation.inject_faults().await;
        simulation.check_recovery().await;

        let world = simulation.world.lock();
        let mut lines = world.history.iter().map(|line| {
            let seconds = (line.at - started_at).as_secs_f64();
            format!("{seconds:7.3} {}", line.text)
        });
        SeedReport { seed, violations: world.violations.clone(), log: lines.join("\n") }
    })
}

fn seeds() -> Vec<u64> {
    let from_env = |name| env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    if let Some(seed) = from_env("SEED") {
        vec![seed]
    } else if let Some(count) = from_env("SEEDS") {
        (0..count).collect()
    } else {
        (0..DEFAULT_SEEDS).chain(REGRESSION_SEEDS).collect()
    }
}

#[test]
fn fault_schedules_violate_no_invariant() {
    let reports = seeds().into_par_iter().map(run_seed);
    let failures: Vec<_> = reports.filter(|report| !report.violations.is_empty()).collect();
    if let Some(first) = failures.first() {
        let summary = failures.iter().map(|it| format!("SEED={}: {}", it.seed, it.violations[0]));
        panic!("{}\n{}", first.log, summary.format("\n"));
    }
}

#[test]
fn a_seed_replays() {
    for seed in 0..5 {
        assert_eq!(run_seed(seed), run_seed(seed));
    }
}
