//! A make-believe engine on a make-believe clock, around the planner.

use std::net::IpAddr;

use super::*;
use crate::model::Consumer;

pub const DRAIN_TIMEOUT: u64 = 100;
pub const START_TIMEOUT: u64 = 20;
pub const ORIGINAL: Role = Role::Original { pinned: false };

/// What the workers of a version do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Habit {
    Good,
    Crashes(i64),
    WorksAfter(u64),
    Deaf,
    DiesOnSignal,
    /// Stays subscribed until its job is done.
    Lingers,
}

pub struct Process {
    pub container: Container,
    pub habit: Habit,
    pub started: u64,
    pub signalled: Option<u64>,
    pub busy: bool,
}

pub struct World {
    pub planner: Planner,
    pub start: Instant,
    pub second: u64,
    pub processes: Vec<Process>,
    pub habit: Habit,
    pub version: u32,
    pub max: u32,
    pub blind: bool,
    pub nat: bool,
    pub room: Option<Room>,
    /// How many queued starts begin in a second.
    pub turns: usize,
    /// The second of each `Create`.
    pub creations: Vec<u64>,
}

impl World {
    pub fn new(habit: Habit) -> Self {
        Self::with(habit, &[1], false)
    }

    pub fn with(habit: Habit, weights: &[u32], service: bool) -> Self {
        let [drain_timeout, start_timeout] =
            [DRAIN_TIMEOUT, START_TIMEOUT].map(Duration::from_secs);
        let rules = Rules { weights: weights.into(), drain_timeout, start_timeout, service };
        let start = Instant::now();
        let mut world = Self {
            planner: Planner::new(rules, start),
            start,
            second: 0,
            processes: Vec::new(),
            habit,
            version: 0,
            max: 10,
            blind: false,
            nat: false,
            room: None,
            turns: 4,
            creations: Vec::new(),
        };
        if service {
            world.add(1).container.role = ORIGINAL;
        }
        world
    }

    /// A pool of `count` workers that have long been at work.
    pub fn settled(mut self, count: u32) -> Self {
        self.run(count, 15);
        self
    }

    /// Containers are named 1, 2, 3 and so on, in the order in which they were made.
    pub fn add(&mut self, weight: u32) -> &mut Process {
        self.creations.push(self.second);
        let number = self.creations.len() as u32;
        let (id, version) = (number.to_string(), self.version.to_string());
        let addresses = vec![IpAddr::from(number.to_be_bytes())];
        let name = id.clone();
        let container = Container { id, name, weight, version, addresses, ..Default::default() };
        let (habit, started) = (self.habit, self.second);
        self.processes.push(Process { container, habit, started, signalled: None, busy: false });
        self.processes.last_mut().unwrap()
    }

    pub fn get(&mut self, id: impl ToString) -> &mut Process {
        self.processes.iter_mut().find(|process| process.container.id == id.to_string()).unwrap()
    }

    pub fn end(&mut self, id: impl ToString, code: i64, stopper: Option<Stopper>) {
        let second = self.second;
        let process = self.get(id);
        process.exit(second, code);
        process.container.stopper = stopper;
    }

    pub fn deploy(&mut self, habit: Habit) {
        (self.habit, self.version) = (habit, self.version + 1);
    }

    pub fn running(&self) -> Vec<u32> {
        let running = self.processes.iter().filter(|p| p.container.phase == Phase::Running);
        running.map(|process| process.container.id.parse().unwrap()).collect()
    }

    pub fn units(&self, test: impl Fn(&Process) -> bool) -> u32 {
        self.processes.iter().filter(|p| test(p)).map(|process| process.container.weight).sum()
    }

    pub fn at_work(&self) -> u32 {
        self.units(|process| process.subscribed(self.second))
    }

    pub fn warns(&self, words: &str) -> bool {
        self.planner.listing().warnings.iter().any(|warning| warning.to_string().contains(words))
    }

    pub fn run(&mut self, count: u32, seconds: u64) -> Vec<Action> {
        (0..seconds).flat_map(|_| self.step(count)).collect()
    }

    /// One second. The promises that hold whatever happens are checked here.
    pub fn step(&mut self, count: u32) -> Vec<Action> {
        self.second += 1;
        let (second, mut turns) = (self.second, 0..self.turns);
        self.processes.iter_mut().for_each(|process| process.live(second, &mut turns));
        let containers = self.processes.iter().map(|process| process.container.clone()).collect();
        let now = self.start + Duration::from_secs(second);
        self.planner.observe(now, Some(self.version.to_string()), containers);

        let subscribed = self.processes.iter().filter(|process| process.subscribed(second));
        let consumers: Vec<_> = subscribed
            .map(|Process { container, busy, .. }| Consumer {
                address: if self.nat { [10, 0, 0, 1].into() } else { container.addresses[0] },
                unacked: Some(u64::from(*busy)),
            })
            .collect();
        let order = DesiredState {
            count,
            max: self.max,
            consuming: self.at_work().min(self.planner.listing().fleet().running),
            idle: self.units(|process| process.busy) == 0,
            scale_in_blocked: self.blind,
            ..DesiredState::default()
        };
        let mut actions = self.planner.grow(order, self.room);
        let consumers = self.planner.needs_consumers(order).then_some(&consumers[..]);
        actions.extend(self.planner.shrink(order, consumers));
        actions.extend(self.planner.tidy(&actions));
        actions.iter().for_each(|action| self.apply(action));
        actions
    }

    pub fn apply(&mut self, action: &Action) {
        let (second, blind) = (self.second, self.blind);
        if let Action::Create(_) | Action::Revive(_) = action {
            assert!(self.units(Process::is_up) < self.max, "a start at max");
        }
        match action {
            Action::Create(weight) => drop(self.add(*weight)),
            Action::Revive(id) => {
                let process = self.get(id);
                assert!(!process.is_up());
                (process.container.phase, process.container.stopper) = (Phase::Starting, None);
                process.signalled = None;
            }
            Action::Drain(id) => {
                let process = self.get(id);
                assert!(!blind && process.container.stopper.is_none(), "a needless signal");
                (process.signalled, process.container.stopper) = (Some(second), Some(Stopper::Us));
            }
            Action::Kill(id) => {
                let process = self.get(id);
                assert!(!blind && second - process.signalled.unwrap() >= DRAIN_TIMEOUT);
                process.exit(second, 137);
            }
            Action::Park(id) => {
                assert!(!self.get(id).is_up());
                self.get(id).container.stopper = Some(Stopper::Us);
            }
            Action::Cancel(id) | Action::Remove(id) => {
                let Container { phase, role, .. } = self.get(id).container;
                let harmless = matches!(phase, Phase::Queued | Phase::Created | Phase::Exited(_));
                assert!(harmless, "{phase:?} removed");
                assert!(role == Role::Copy || phase == Phase::Queued);
                self.processes.retain(|process| process.container.id != *id);
            }
        }
    }
}

impl Process {
    fn live(&mut self, second: u64, turns: &mut impl Iterator) {
        let told = self.container.stopper.is_some();
        match (self.container.phase, self.habit) {
            (Phase::Queued, _) if turns.next().is_none() => {}
            (Phase::Queued | Phase::Starting, _) => {
                (self.container.phase, self.started) = (Phase::Running, second);
            }
            (Phase::Running, Habit::Crashes(code)) => self.exit(second, code),
            (Phase::Running, Habit::Deaf) => {}
            (Phase::Running, Habit::DiesOnSignal) if told => self.exit(second, 143),
            (Phase::Running | Phase::Restarting(_), _) if told && !self.busy => {
                self.exit(second, 0)
            }
            _ => {}
        }
    }

    fn exit(&mut self, second: u64, code: i64) {
        let lived = Duration::from_secs(second - self.started) + Duration::from_nanos(second);
        self.container.phase = Phase::Exited(Exit { code, lived, out_of_memory: false });
        self.busy = false;
    }

    pub fn is_up(&self) -> bool {
        !matches!(self.container.phase, Phase::Exited(_))
    }

    fn subscribed(&self, second: u64) -> bool {
        let told = self.container.stopper.is_some();
        self.container.phase == Phase::Running
            && match self.habit {
                Habit::Crashes(_) => false,
                Habit::WorksAfter(seconds) => !told && second - self.started >= seconds,
                Habit::Deaf | Habit::Lingers => true,
                Habit::Good | Habit::DiesOnSignal => !told,
            }
    }
}
