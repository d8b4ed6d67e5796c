//! KEDA's RabbitMQ scaler and the Kubernetes HPA, as a model. docs/benchmarks.md has its rules.

use std::{collections::VecDeque, fmt, str::FromStr};

use anyhow::{Context, bail};
use itertools::iproduct;
use queuepace::{QueueTotals, Scaler, Seconds, World};

const HPA_PERIOD: Seconds = 15.0;
/// Both clocks tick at this second.
const PHASE: Seconds = 7.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Growth {
    /// No `behavior` block, which is KEDA's default.
    NoBlock,
    /// A block with the default policies.
    Block,
    /// A block that lifts the limit on growth.
    Free,
}

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// Over HTTP the length counts unacked messages too, and is stale.
    pub http: bool,
    pub length: f64,
    /// The target of a `MessageRate` trigger, or 0 for none.
    pub rate: f64,
    pub min: u32,
    pub window: Seconds,
    pub growth: Growth,
    pub poll: Seconds,
    pub cooldown: Seconds,
}

impl Settings {
    pub const DEFAULT: Self = Self {
        http: false,
        length: 20.0,
        rate: 0.0,
        min: 0,
        window: 300.0,
        growth: Growth::NoBlock,
        poll: 30.0,
        cooldown: 300.0,
    };

    /// What an operator could try with KEDA's own timings, given the best fixed pool.
    pub fn plain(fixed: u32) -> Vec<Self> {
        let lengths = (-2..=16).map(|step| 2f64.powf(f64::from(step) / 2.0));
        iproduct!([false, true], lengths, minimums(fixed, 8), [Growth::NoBlock, Growth::Block])
            .map(|(http, length, min, growth)| Self { http, length, min, growth, ..Self::DEFAULT })
            .collect()
    }

    /// The same with a rate trigger and every timing changed. `pace` is one worker's throughput.
    pub fn tuned(fixed: u32, pace: f64) -> Vec<Self> {
        let lengths = (0..=7).map(|step| 2f64.powi(step));
        let (rates, windows) = ([0.0, 0.5, 0.85, 1.0], [0.0, 30.0, 60.0, 300.0]);
        iproduct!([false, true], lengths, rates, minimums(fixed, 4), windows, [5.0, 30.0, 300.0])
            .filter(|&(.., min, _, cooldown)| min == 0 || cooldown == 300.0)
            .map(|(http, length, rate, min, window, cooldown)| {
                let (rate, growth) = (rate * pace, Growth::Free);
                Self { http, length, rate, min, window, growth, poll: 1.0, cooldown }
            })
            .collect()
    }
}

fn minimums(fixed: u32, steps: u32) -> Vec<u32> {
    let mut counts: Vec<_> = (0..=steps).map(|step| fixed * step / steps).chain([1]).collect();
    counts.sort_unstable();
    counts.dedup();
    counts
}

impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { length, rate, min, window, growth, poll, cooldown, .. } = self;
        let protocol = if self.http { "http" } else { "amqp" };
        write!(f, "{protocol} length {length:.2} rate {rate:.3} min {min} window {window} ")?;
        write!(f, "growth {growth:?} poll {poll} cooldown {cooldown}")
    }
}

impl FromStr for Settings {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let after = |key| {
            let mut words = text.split(' ').skip_while(|word| *word != key);
            words.nth(1).with_context(|| format!("`{text}` has no {key}"))
        };
        Ok(Self {
            http: text.starts_with("http"),
            length: after("length")?.parse()?,
            rate: after("rate")?.parse()?,
            min: after("min")?.parse()?,
            window: after("window")?.parse()?,
            growth: match after("growth")? {
                "NoBlock" => Growth::NoBlock,
                "Block" => Growth::Block,
                "Free" => Growth::Free,
                other => bail!("`{other}` is no kind of growth"),
            },
            poll: after("poll")?.parse()?,
            cooldown: after("cooldown")?.parse()?,
        })
    }
}

pub struct Keda {
    settings: Settings,
    max: u32,
    pub replicas: u32,
    wishes: VecDeque<(Seconds, u32)>,
    last_active: Seconds,
    /// When the poll and the HPA next run.
    next_poll: Seconds,
    next_hpa: Seconds,
    /// The management API: the length that it will show next, and what it shows now.
    sampled_length: u64,
    shown: QueueTotals,
    shown_length: u64,
    shown_rate: f64,
}

impl Keda {
    pub fn new(settings: Settings, replicas: u32, max: u32) -> Self {
        Self {
            settings,
            max,
            replicas,
            wishes: [(0.0, replicas)].into(),
            last_active: 0.0,
            next_poll: PHASE % settings.poll,
            next_hpa: PHASE,
            sampled_length: 0,
            shown: QueueTotals::default(),
            shown_length: 0,
            shown_rate: 0.0,
        }
    }

    /// Runs whichever clock is due, given the queue's length and its publish rate.
    pub fn tick(&mut self, now: Seconds, length: f64, rate: f64) -> u32 {
        let Settings { min, poll, cooldown, .. } = self.settings;
        let rate = if self.settings.rate > 0.0 { rate } else { 0.0 };
        if now >= self.next_hpa {
            self.next_hpa += HPA_PERIOD;
            if self.replicas > 0 {
                self.hpa(now, length, rate);
            }
        }
        if now >= self.next_poll {
            self.next_poll += poll;
            if length > 0.0 || rate > 0.0 {
                self.last_active = now;
                self.replicas = self.replicas.max(1);
            } else if min == 0 && now - self.last_active > cooldown {
                self.replicas = 0;
            }
        }
        self.replicas = self.replicas.max(min);
        self.replicas
    }

    fn hpa(&mut self, now: Seconds, length: f64, rate: f64) {
        let (settings, replicas) = (self.settings, self.replicas);
        let wish = |metric: f64, target: f64| match metric / target {
            _ if target == 0.0 => 0,
            exact if (exact / f64::from(replicas) - 1.0).abs() <= 0.1 => replicas,
            exact => exact.ceil() as u32,
        };
        let wish = wish(length, settings.length).max(wish(rate, settings.rate));
        self.wishes.retain(|(at, _)| now - at < settings.window);
        self.wishes.push_back((now, wish));
        let highest = self.wishes.iter().map(|(_, wish)| *wish).max().unwrap_or(wish);
        let wanted = match settings.growth {
            Growth::NoBlock => highest.min((2 * replicas).max(4)),
            _ if wish <= replicas => highest.min(replicas),
            Growth::Block => wish.min((2 * replicas).max(replicas + 4)),
            Growth::Free => wish,
        };
        self.replicas = wanted.clamp(1, self.max);
    }
}

impl Scaler for Keda {
    fn desired(&mut self, world: &World) -> u32 {
        let (now, totals) = (world.now(), world.totals());
        let phase = (now * 2.0) as u64 % 10;
        if phase == 4 {
            self.sampled_length = totals.ready + totals.unacked;
        } else if phase == 0 {
            self.shown_rate = (totals.published - self.shown.published) as f64 / 5.0;
            (self.shown, self.shown_length) = (totals, self.sampled_length);
        }
        let length = if self.settings.http { self.shown_length } else { totals.ready };
        self.tick(now, length as f64, self.shown_rate)
    }
}
