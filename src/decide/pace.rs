use std::collections::VecDeque;

use crate::model::{Seconds, Time};

/// Workers that are not up after this long hold nothing back any more.
const PATIENCE: Seconds = 120.0;

/// When a pool's count last moved, and how many of its workers are warm.
#[derive(Default)]
pub(super) struct Pace {
    /// When the count was last lowered or raised, or the workers of a rise were all up.
    pub changed_at: Option<Time>,
    /// When the count was raised, until those workers are up.
    raised_at: Option<Time>,
    warm: Option<u32>,
    /// Since when at least so many have been at work, for each rise that is still warming.
    rises: VecDeque<(Time, u32)>,
}

impl Pace {
    /// Takes in how many workers are at work, and returns how many of them are warm.
    pub fn read(&mut self, now: Time, working: u32, current: u32, warmup: Seconds) -> u32 {
        if working >= current && self.raised_at.take().is_some() {
            self.changed_at = Some(now);
        }
        self.raised_at.take_if(|raised| now - *raised > PATIENCE);

        let mut warm = self.warm.map_or(working, |warm| warm.min(working));
        self.rises.iter_mut().for_each(|(_, count)| *count = working.min(*count));
        if working > self.rises.back().map_or(warm, |(_, count)| *count) {
            self.rises.push_back((now, working));
        }
        while let Some((_, count)) = self.rises.pop_front_if(|(since, _)| now - *since >= warmup) {
            warm = count;
        }
        self.warm = Some(warm);
        // Those that are about to be stopped are no base for a step.
        warm.min(current)
    }

    pub fn moved(&mut self, now: Time, from: u32, to: u32) {
        if from != to {
            self.changed_at = Some(now);
            self.raised_at = (to > from).then_some(now);
        }
    }

    pub fn is_warming(&self) -> bool {
        self.raised_at.is_some() || !self.rises.is_empty()
    }

    /// What is left of a cooldown, which begins only when new workers are up.
    pub fn cooling(&self, now: Time, cooldown: Seconds) -> Seconds {
        match (self.raised_at, self.changed_at) {
            (Some(_), _) => cooldown,
            (None, changed_at) => changed_at.map_or(0.0, |at| cooldown - (now - at)),
        }
    }
}
