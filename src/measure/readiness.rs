//! Which workers are at work, and how long they took to get there.
//!
//! The engine knows what was asked for and what is up; the broker's consumer count shows when it
//! begins to help. A worker may be several consumers, and some consumers are not ours.

use std::collections::VecDeque;

use crate::model::{Fleet, QueueReading, Seconds, StartupTime, Time};

/// How long the fleet must stand still before consumers are shared out among its workers anew.
const SETTLE: Seconds = 5.0;
/// How far one start moves the start-up time towards its own.
const GAIN: f64 = 0.2;

pub(super) struct ReadinessTracker {
    /// In capacity units, as is each entry of `coming`.
    pub consuming: u32,
    /// Whether any of our workers has ever been seen to consume.
    pub ever_consumed: bool,
    /// Since when workers have been running without any of them consuming.
    pub none_consuming_since: Option<Time>,
    pub startup: Option<StartupTime>,
    coming: VecDeque<Ask>,
    last_arrival: Time,
    /// `None` if starts were held up since.
    last_read: Option<Time>,
    consumers_each: f64,
    other_consumers: f64,
    /// The fleet, and since when it has been so.
    fleet: Option<(Fleet, Time)>,
    seen_consumer: bool,
    /// The workers ask for messages without ever subscribing.
    polling: bool,
    last: QueueReading,
}

struct Ask {
    at: Time,
    /// False for a worker that was there before us, lost its connection or was held up.
    timed: bool,
}

impl Default for ReadinessTracker {
    fn default() -> Self {
        Self {
            consuming: 0,
            ever_consumed: false,
            none_consuming_since: None,
            startup: None,
            coming: VecDeque::new(),
            last_arrival: Time::START,
            last_read: None,
            consumers_each: 1.0,
            other_consumers: 0.0,
            fleet: None,
            seen_consumer: false,
            polling: false,
            last: QueueReading::default(),
        }
    }
}

impl ReadinessTracker {
    pub fn read(&mut self, now: Time, fleet: Fleet, reading: &QueueReading, finishing: bool) {
        let before = self.fleet.map(|(before, _)| before);
        let since = self.fleet.filter(|_| before == Some(fleet)).map_or(now, |(_, since)| since);
        self.fleet = Some((fleet, since));
        self.notice_polling(fleet, reading, finishing);

        let (consumers, containers) = (f64::from(reading.consumers), f64::from(fleet.containers));
        let patience = match (self.coming.is_empty(), self.startup) {
            (true, _) => SETTLE,
            (false, startup) => startup.map_or(30.0, |startup| SETTLE + 3.0 * startup.first),
        };
        if containers == 0.0 && fleet.draining == 0 {
            self.other_consumers = consumers;
        } else if containers > 0.0 && (before.is_none() || now - since > patience) {
            let each = ((consumers - self.other_consumers) / containers).floor();
            let external_workers = (consumers - each.max(1.0) * containers).max(0.0);
            if external_workers < self.other_consumers {
                // Those that now turn out to be ours may have been at work for long.
                self.discard_start_timings();
            }
            (self.consumers_each, self.other_consumers) = (each.max(1.0), external_workers);
        }

        let units = |workers: f64| {
            (workers.clamp(0.0, containers) * f64::from(fleet.running) / containers.max(1.0)) as u32
        };
        let shown = units(((consumers - self.other_consumers) / self.consumers_each).ceil());
        // Others come and go, so a worker is taken off only when there are too few consumers in all.
        let still = self.consuming.min(units(consumers));
        let consuming = if self.polling { fleet.running } else { shown.max(still) };

        self.ever_consumed |= consuming > 0;
        if fleet.running > 0 && consuming == 0 {
            self.none_consuming_since.get_or_insert(now);
        } else {
            self.none_consuming_since = None;
        }

        let asked = before.map_or(0, |before| fleet.size().saturating_sub(before.size()));
        // They were asked for on the reading before this one.
        let (at, timed) = (self.last_read.unwrap_or(now), self.last_read.is_some());
        self.coming.extend((0..asked).map(|_| Ask { at, timed }));
        (self.consuming..consuming).for_each(|_| self.arrive(now));
        (self.consuming, self.last_read) = (consuming, Some(now));
        self.coming
            .resize_with((fleet.size() - consuming) as usize, || Ask { at: now, timed: false });
    }

    pub fn discard_start_timings(&mut self) {
        self.coming.iter_mut().for_each(|ask| ask.timed = false);
        self.last_read = None;
    }

    /// The broker counts polls, even those that find nothing. Without that count, messages that
    /// leave a queue which has never had a consumer are the only sign.
    fn notice_polling(&mut self, fleet: Fleet, reading: &QueueReading, finishing: bool) {
        let last = std::mem::replace(&mut self.last, *reading);
        let polls = |reading: &QueueReading| Some(reading.stats?.polls.unwrap_or(0));
        let polled = polls(&last).zip(polls(reading)).is_some_and(|(last, now)| now > last);
        let taken = finishing || reading.stats.is_none() && reading.ready < last.ready;
        self.seen_consumer |= reading.consumers > 0;
        let sign = fleet.running > 0 && (polled || taken && !self.seen_consumer);
        let subscribed = f64::from(reading.consumers) > self.other_consumers;
        self.polling = !subscribed && (self.polling || sign);
    }

    fn arrive(&mut self, now: Time) {
        let Some(ask) = self.coming.pop_front().filter(|ask| ask.timed) else { return };
        let took = now - ask.at;
        let startup = self.startup.get_or_insert(StartupTime { first: took, each_more: 0.0 });
        if self.last_arrival - ask.at >= startup.first.min(took) && self.last_arrival > ask.at {
            // It was due when the one before it arrived, so it waited its turn.
            startup.each_more += GAIN / 4.0 * (now - self.last_arrival - startup.each_more);
        } else {
            startup.first += GAIN * (took - startup.first);
        }
        self.last_arrival = now;
    }

    /// Consumers that are not ours, as a number of workers like ours.
    pub fn external_workers(&self) -> f64 {
        self.other_consumers / self.consumers_each
    }

    /// How many workers it takes to hold this many messages and have no room left.
    pub fn filled_by(&self, messages: u64, prefetch: Option<u32>) -> u32 {
        prefetch.map_or(0.0, |each| messages as f64 / f64::from(each) / self.consumers_each) as u32
    }

    pub fn coming(&self, now: Time) -> impl Iterator<Item = Seconds> {
        self.coming.iter().map(move |ask| now - ask.at)
    }
}
