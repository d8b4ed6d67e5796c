//! Simulated queues, containers and faults, and the promises that are checked at each action.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use tokio::{
    sync::{Notify, mpsc},
    time::{Instant, sleep},
};

use crate::{
    model::Counters,
    workers::docker::plan::{Container, Exit, Phase, Stopper},
};

pub const POOLS: [&str; 2] = ["a", "b"];
pub const MIN: [u32; 2] = [0, 1];
pub const MAX: usize = 5;
pub const LIMIT: usize = 8;
pub const DRAIN_TIMEOUT: Duration = Duration::from_secs(20);
pub const TICK: Duration = Duration::from_millis(250);
/// The broker closes a silent connection after this long.
const HEARTBEATS: Duration = Duration::from_secs(12);
/// Two instances that are both connected for this long know each other's pauses.
const EXCHANGE: Duration = Duration::from_secs(2);

/// What goes on for a while. The numbers are of an instance or of a pool.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    BrokerDown,
    BrokerFrozen,
    ApisDown,
    QueueDeleted(usize),
    EngineGone,
    EngineHangs,
    /// Workers that start meanwhile ignore their stop signal, or run out of memory.
    Deaf,
    OutOfMemory,
    Dead(usize),
    Frozen(usize),
    CutOff(usize),
    ClockOff(usize, i64),
    Paused(usize),
}

#[derive(Clone, Default)]
pub struct Shared(Arc<Mutex<World>>);

#[derive(Default)]
pub struct World {
    pub faults: Vec<Fault>,
    pub queues: [Queue; 2],
    pub processes: Vec<Process>,
    pub instances: [Instance; 2],
    pub lock: Option<usize>,
    pub wakes: Vec<Arc<Notify>>,
    pub made: u32,
    /// All that was done to the engine, and the promises that were broken.
    pub log: Vec<(Instant, String)>,
    pub broken: Vec<String>,
}

#[derive(Default)]
pub struct Queue {
    /// How long each job takes.
    pub ready: VecDeque<Duration>,
    pub counters: Counters,
}

#[derive(Default)]
pub struct Instance {
    /// The broker has a connection of it.
    pub connected: bool,
    pub hears: Option<mpsc::Sender<Vec<u8>>>,
    silent_for: Duration,
    /// By pool: for how long it has been in touch with one that knows of the pause.
    pub told: [Duration; 2],
}

pub struct Process {
    pub pool: usize,
    pub container: Container,
    pub started: Instant,
    pub signalled: Option<Instant>,
    pub deaf: bool,
    /// The length of its job, and its end.
    pub job: Option<(Duration, Instant)>,
}

impl Shared {
    pub fn get(&self) -> MutexGuard<'_, World> {
        self.0.lock().unwrap()
    }

    pub async fn wait_while(&self, holds: impl Fn(&World) -> bool) {
        while holds(&self.get()) {
            sleep(TICK).await;
        }
    }
}

impl World {
    pub fn has(&self, fault: Fault) -> bool {
        self.faults.contains(&fault)
    }

    /// Whether the broker and this instance hear nothing of each other.
    pub fn is_silent(&self, instance: usize) -> bool {
        [Fault::BrokerFrozen, Fault::Frozen(instance), Fault::CutOff(instance)]
            .into_iter()
            .any(|fault| self.has(fault))
    }

    pub fn is_in_touch(&self, instance: usize) -> bool {
        self.instances[instance].connected && !self.is_silent(instance)
    }

    pub fn disconnect(&mut self, instance: usize) {
        self.instances[instance].connected = false;
        self.lock.take_if(|holder| *holder == instance);
    }

    pub fn running(&self, pool: usize) -> impl Iterator<Item = &Process> {
        self.processes.iter().filter(move |it| it.pool == pool && it.is_running())
    }

    pub fn subscribed(&self, pool: usize) -> impl Iterator<Item = &Process> {
        self.running(pool).filter(|it| it.takes_jobs())
    }

    pub fn held(&self, pool: usize) -> u64 {
        self.running(pool).filter(|it| it.job.is_some()).count() as u64
    }

    pub fn note(&mut self, what: String) {
        self.log.push((Instant::now(), what));
        self.wakes.iter().for_each(|wake| wake.notify_one());
    }

    pub fn demand(&mut self, kept: bool, promise: &str) {
        if !kept {
            self.broken.push(promise.into());
            self.note(format!("BROKEN: {promise}"));
        }
    }

    /// Checks that an instance is the one to start, or to stop, a worker of this pool.
    pub fn authorize(&mut self, instance: usize, pool: usize, stops: bool) {
        let leads = self.lock == Some(instance);
        self.demand(leads || !stops && !self.is_in_touch(instance), "only the leader acts");
        let knows = self.instances[instance].told[pool] > 2 * EXCHANGE;
        self.demand(!(self.has(Fault::Paused(pool)) && knows), "a pause holds");
    }

    pub fn tell_of_pause(&mut self, instance: usize, pool: usize) {
        self.instances[instance].told[pool] = EXCHANGE;
    }

    pub fn end(&mut self, index: usize, code: i64, out_of_memory: bool) {
        self.requeue(index);
        let process = &mut self.processes[index];
        let lived = process.started.elapsed();
        process.container.phase = Phase::Exited(Exit { code, lived, out_of_memory });
        let what = format!("{} exits with {code}", process.container.id);
        self.note(what);
    }

    fn requeue(&mut self, index: usize) {
        let Process { pool, job, .. } = &mut self.processes[index];
        self.queues[*pool].ready.extend(job.take().map(|(length, _)| length));
    }

    pub fn tick(&mut self) {
        for instance in 0..2 {
            let silent = self.is_silent(instance) && !self.has(Fault::BrokerFrozen);
            let silent_for = &mut self.instances[instance].silent_for;
            *silent_for = if silent { *silent_for + TICK } else { Duration::ZERO };
            if *silent_for >= HEARTBEATS || self.has(Fault::BrokerDown) {
                self.disconnect(instance);
            }
            for pool in 0..2 {
                let in_touch = self.is_in_touch(0) && self.is_in_touch(1);
                let hears = in_touch && self.instances[1 - instance].told[pool] >= EXCHANGE;
                let paused = self.has(Fault::Paused(pool));
                let told = &mut self.instances[instance].told[pool];
                let learns = paused && (hears || *told >= EXCHANGE);
                *told = if learns { *told + TICK } else { Duration::ZERO };
            }
        }
        (0..self.processes.len()).for_each(|index| self.live(index));
        for pool in 0..2 {
            if self.has(Fault::BrokerDown) || self.has(Fault::QueueDeleted(pool)) {
                self.queues[pool].counters = Counters::default();
            }
        }
    }

    fn live(&mut self, index: usize) {
        let (now, pool) = (Instant::now(), self.processes[index].pool);
        let cut = self.has(Fault::BrokerDown) || self.has(Fault::QueueDeleted(pool));
        let (frozen, starved) = (self.has(Fault::BrokerFrozen), self.has(Fault::OutOfMemory));
        if cut {
            self.requeue(index);
        }
        let (process, queue) = (&mut self.processes[index], &mut self.queues[pool]);
        if !process.is_running() {
            return;
        }
        if process.job.take_if(|(_, end)| *end <= now && !frozen).is_some() {
            queue.counters.finished += 1;
        }
        if starved && process.started.elapsed() <= TICK {
            self.end(index, 137, true);
        } else if process.job.is_none() && process.signalled.is_some() && !process.deaf {
            self.end(index, 0, false);
        } else if process.job.is_none() && process.takes_jobs() && !cut && !frozen {
            process.job = queue.ready.pop_front().map(|length| (length, now + length));
            queue.counters.delivered += u64::from(process.job.is_some());
        }
    }
}

impl Process {
    pub fn is_running(&self) -> bool {
        self.container.phase == Phase::Running
    }

    pub fn takes_jobs(&self) -> bool {
        self.started.elapsed() >= 2 * TICK && (self.signalled.is_none() || self.deaf)
    }

    pub fn signal(&mut self) -> bool {
        self.container.stopper = Some(Stopper::Us);
        self.signalled.replace(Instant::now()).is_none()
    }
}
