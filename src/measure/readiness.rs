//! Tracks which workers are consuming, and how long they took to start.
//!
//! The engine knows which workers were requested and which are running, but only the broker's
//! consumer count shows when a worker begins to consume. A worker may be several consumers, and
//! some consumers are external: they are not workers of this pool.

use std::collections::VecDeque;

use crate::model::{Fleet, QueueActivity, QueueReading, Seconds, StartupTime, Time};

/// How long the fleet must be unchanged before the consumers are attributed to its workers again.
const STABLE_TIME: Seconds = 5.0;
/// While workers are booting, that takes this many start-up times longer.
const STABLE_TIME_IN_STARTUPS: f64 = 3.0;
/// While workers are booting and no start has been timed, it takes this long in all.
const DEFAULT_STABLE_TIME: Seconds = 30.0;
/// Workers that have not polled for this long have stopped polling.
const POLLING_TIMEOUT: Seconds = 15.0;
/// The weight of one start in the moving averages of `StartupTime::first` and `per_additional_worker`.
const FIRST_GAIN: f64 = 0.2;
const ADDITIONAL_WORKER_GAIN: f64 = FIRST_GAIN / 4.0;

pub(super) struct ReadinessTracker {
    /// In capacity units.
    pub consuming: u32,
    /// Whether any of our workers has ever been seen to consume.
    pub ever_consumed: bool,
    /// Since when workers have been running without any of them consuming.
    pub none_consuming_since: Option<Time>,
    pub startup: Option<StartupTime>,
    /// One entry for each capacity unit that is requested and not yet consuming, oldest first.
    booting: VecDeque<BootingWorker>,
    /// When the last timed worker began to consume.
    last_ready_at: Time,
    /// `None` if start timings were discarded since the last reading.
    last_read_at: Option<Time>,
    consumers_per_worker: f64,
    pub known_consumers_per_worker: Option<u32>,
    external_consumers: f64,
    /// When the broker last counted a poll for a message.
    last_polled_at: Option<Time>,
    last_fleet: Option<Fleet>,
    fleet_changed_at: Time,
    seen_consumer: bool,
    /// The workers poll for messages without ever subscribing, so they are not consumers.
    polling: bool,
    last_reading: QueueReading,
}

struct BootingWorker {
    requested_at: Time,
    /// Whether its start counts towards the start-up time. It does not for a worker that was
    /// requested before the first reading, lost its connection or was delayed by a fault.
    timed: bool,
}

impl Default for ReadinessTracker {
    fn default() -> Self {
        Self {
            consuming: 0,
            ever_consumed: false,
            none_consuming_since: None,
            startup: None,
            booting: VecDeque::new(),
            last_ready_at: Time::START,
            last_read_at: None,
            consumers_per_worker: 1.0,
            known_consumers_per_worker: None,
            external_consumers: 0.0,
            last_polled_at: None,
            last_fleet: None,
            fleet_changed_at: Time::START,
            seen_consumer: false,
            polling: false,
            last_reading: QueueReading::default(),
        }
    }
}

impl ReadinessTracker {
    /// `finished_any` tells whether a message was finished since the last reading.
    pub fn read(&mut self, now: Time, fleet: Fleet, reading: &QueueReading, finished_any: bool) {
        let previous_fleet = self.last_fleet.replace(fleet);
        if previous_fleet != Some(fleet) {
            self.fleet_changed_at = now;
        }
        self.detect_polling(now, fleet, reading, finished_any);

        if let Some(known) = self.known_consumers_per_worker {
            self.consumers_per_worker = known.into();
        }
        let consumers = f64::from(reading.consumers);
        let is_stable = now - self.fleet_changed_at > self.stable_time();
        if fleet.containers == 0 && fleet.draining == 0 {
            // A starting worker can subscribe before the engine shows it as running.
            let may_be_ours = fleet.starting > 0 && previous_fleet.is_some();
            self.external_consumers =
                if may_be_ours { self.external_consumers.min(consumers) } else { consumers };
        } else if fleet.containers > 0 && (previous_fleet.is_none() || is_stable) {
            self.attribute_consumers(consumers, fleet);
        }

        let consuming = self.count_consuming(fleet, consumers);
        self.ever_consumed |= consuming > 0;
        if fleet.running > 0 && consuming == 0 {
            self.none_consuming_since.get_or_insert(now);
        } else {
            self.none_consuming_since = None;
        }

        // Workers that are new in the fleet were requested at the previous reading.
        let added =
            previous_fleet.map_or(0, |previous| fleet.size().saturating_sub(previous.size()));
        let requested_at = self.last_read_at.unwrap_or(now);
        let timed = self.last_read_at.is_some();
        self.booting.extend((0..added).map(|_| BootingWorker { requested_at, timed }));
        for _ in self.consuming..consuming {
            self.record_ready(now);
        }
        self.consuming = consuming;
        self.last_read_at = Some(now);
        let booting = (fleet.size() - consuming) as usize;
        self.booting.resize_with(booting, || BootingWorker { requested_at: now, timed: false });
    }

    pub fn discard_start_timings(&mut self) {
        for worker in &mut self.booting {
            worker.timed = false;
        }
        self.last_read_at = None;
    }

    fn stable_time(&self) -> Seconds {
        match self.startup {
            _ if self.booting.is_empty() => STABLE_TIME,
            Some(startup) => STABLE_TIME + STABLE_TIME_IN_STARTUPS * startup.first,
            None => DEFAULT_STABLE_TIME,
        }
    }

    /// Divides the consumers evenly among the containers. The remainder is external.
    fn attribute_consumers(&mut self, consumers: f64, fleet: Fleet) {
        let containers = f64::from(fleet.containers);
        // A draining worker that ignores its stop signal is still a consumer. While there may be
        // one, more consumers are not attributed to the running workers or to anybody else.
        let is_draining = fleet.draining > 0;
        let mut per_worker = ((consumers - self.external_consumers) / containers).floor().max(1.0);
        if self.known_consumers_per_worker.is_some() {
            per_worker = self.consumers_per_worker;
        } else if is_draining {
            per_worker = per_worker.min(self.consumers_per_worker);
        }
        let mut external = (consumers - per_worker * containers).max(0.0);
        if is_draining {
            external = external.min(self.external_consumers);
        }
        if external < self.external_consumers {
            // The consumers that turn out to be ours may have been consuming for a long time.
            self.discard_start_timings();
        }
        self.consumers_per_worker = per_worker;
        self.external_consumers = external;
    }

    /// The capacity units that are consuming.
    fn count_consuming(&self, fleet: Fleet, consumers: f64) -> u32 {
        if self.polling {
            return fleet.running;
        }
        let containers = f64::from(fleet.containers);
        let capacity_of = |workers: f64| {
            (workers.clamp(0.0, containers) * f64::from(fleet.running) / containers.max(1.0)) as u32
        };
        let own_consumers = consumers - self.external_consumers;
        let observed = capacity_of((own_consumers / self.consumers_per_worker).ceil());
        // External consumers come and go, so a worker stops counting only when there are too few
        // consumers in all.
        let still_consuming = self.consuming.min(capacity_of(consumers));
        let consuming = observed.max(still_consuming);
        // The consumer of a draining worker must not be taken for that of a booting one.
        if fleet.draining > 0 { consuming.min(fleet.consuming()) } else { consuming }
    }

    /// The broker counts polls, even those that find nothing. Without that count, messages that
    /// leave a queue which has never had a consumer are the only sign of polling.
    fn detect_polling(
        &mut self,
        now: Time,
        fleet: Fleet,
        reading: &QueueReading,
        finished_any: bool,
    ) {
        let last = std::mem::replace(&mut self.last_reading, *reading);
        let polled = match (last.stats, reading.stats) {
            (Some(before), Some(after)) => {
                after.basic_gets.unwrap_or(0) > before.basic_gets.unwrap_or(0)
            }
            _ => false,
        };
        let messages_left = finished_any || (reading.stats.is_none() && reading.ready < last.ready);
        self.seen_consumer |= reading.consumers > 0;
        if polled {
            self.last_polled_at = Some(now);
        }
        if f64::from(reading.consumers) > self.external_consumers {
            // While the polls go on, the new consumer is somebody else's.
            self.polling &= self.last_polled_at.is_some_and(|at| now - at < POLLING_TIMEOUT);
        } else if fleet.running > 0 && (polled || (messages_left && !self.seen_consumer)) {
            self.begin_polling();
        }
    }

    /// Records that a worker has exited cleanly by itself.
    pub fn record_retirement(&mut self) {
        // It may be a worker that still counts as booting, and its replacement would inherit that.
        self.booting.iter_mut().for_each(|worker| worker.timed = false);
        // If it was never a consumer, it has polled. That shows seconds before the counters do.
        if !self.seen_consumer {
            self.begin_polling();
        }
    }

    fn begin_polling(&mut self) {
        if !std::mem::replace(&mut self.polling, true) {
            // The workers have been polling for an unknown time.
            self.discard_start_timings();
        }
    }

    /// Learns the start-up time from the oldest booting worker, which has begun to consume.
    fn record_ready(&mut self, now: Time) {
        let Some(worker) = self.booting.pop_front().filter(|worker| worker.timed) else { return };
        let took = now - worker.requested_at;
        let startup =
            self.startup.get_or_insert(StartupTime { first: took, per_additional_worker: 0.0 });
        // If this worker was already due when the previous one became ready, the engine is starting
        // them one after another.
        let was_queued = self.last_ready_at > worker.requested_at
            && self.last_ready_at - worker.requested_at >= startup.first.min(took);
        if was_queued {
            startup.per_additional_worker +=
                ADDITIONAL_WORKER_GAIN * (now - self.last_ready_at - startup.per_additional_worker);
        } else {
            startup.first += FIRST_GAIN * (took - startup.first);
        }
        self.last_ready_at = now;
    }

    /// The part of the queues' activity that concerns their consumers.
    pub fn activity(&self) -> QueueActivity {
        let QueueReading { consumers, ready, .. } = self.last_reading;
        let as_workers = |consumers: f64| (consumers / self.consumers_per_worker).ceil() as u32;
        QueueActivity {
            consumers,
            subscribed_workers: as_workers(f64::from(consumers) - self.external_consumers),
            max_subscribed_workers: as_workers(consumers.into()),
            polling: self.polling,
            ready,
            ..QueueActivity::default()
        }
    }

    /// Consumers that are not ours, as a number of workers like ours.
    pub fn external_workers(&self) -> f64 {
        self.external_consumers / self.consumers_per_worker
    }

    /// How many workers' whole prefetch this many messages take up.
    pub fn workers_filled_by(&self, messages: u64, prefetch: Option<u32>) -> u32 {
        let Some(prefetch) = prefetch else { return 0 };
        (messages as f64 / f64::from(prefetch) / self.consumers_per_worker) as u32
    }

    /// How long ago each worker that is not yet consuming was requested, oldest first.
    pub fn booting_for(&self, now: Time) -> impl Iterator<Item = Seconds> {
        self.booting.iter().map(move |worker| now - worker.requested_at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads the same fleet and consumers for a minute, beginning at `minute`.
    fn hold(
        tracker: &mut ReadinessTracker,
        minute: u32,
        running: u32,
        draining: u32,
        consumers: u32,
    ) {
        let fleet = Fleet { running, draining, containers: running, ..Fleet::default() };
        let reading = QueueReading { consumers, ..QueueReading::default() };
        for second in minute * 60..(minute + 1) * 60 {
            tracker.read(Time::START + f64::from(second), fleet, &reading, false);
        }
    }

    #[test]
    fn draining_workers_that_keep_consuming_do_not_hide_new_workers() {
        let mut tracker = ReadinessTracker::default();
        hold(&mut tracker, 0, 4, 0, 4);
        hold(&mut tracker, 1, 1, 3, 4);

        let two_more = Fleet { running: 3, draining: 3, containers: 3, ..Fleet::default() };
        let reading = QueueReading { consumers: 6, ..QueueReading::default() };
        tracker.read(Time::START + 120.0, two_more, &reading, false);
        assert_eq!(tracker.consuming, 3);
    }

    #[test]
    fn a_worker_that_subscribes_before_the_engine_shows_it_running_is_not_external() {
        let mut tracker = ReadinessTracker::default();
        hold(&mut tracker, 0, 0, 0, 0);
        let reading = QueueReading { consumers: 1, ..QueueReading::default() };
        let starting = Fleet { starting: 1, ..Fleet::default() };
        let running = Fleet { running: 1, containers: 1, ..Fleet::default() };
        tracker.read(Time::START + 60.0, starting, &reading, false);
        tracker.read(Time::START + 61.0, running, &reading, false);
        assert_eq!((tracker.consuming, tracker.external_workers()), (1, 0.0));
    }

    #[test]
    fn external_consumers_that_leave_are_noticed_while_a_worker_drains() {
        let mut tracker = ReadinessTracker::default();
        hold(&mut tracker, 0, 0, 0, 5);
        hold(&mut tracker, 1, 2, 1, 7);
        assert_eq!((tracker.consuming, tracker.external_workers()), (2, 5.0));
        hold(&mut tracker, 2, 6, 1, 6);
        assert_eq!((tracker.consuming, tracker.external_workers()), (6, 0.0));
    }
}
