//! Works out which workers the broker's consumers belong to.
//!
//! The number of consumers is current, but does not say whose they are. The management API's list
//! has each consumer's address, but is some seconds old, and behind NAT or on the host's network no
//! address is that of one worker. So the list is used where it is consistent with the number, and
//! the number decides the rest.

use std::time::Duration;

use itertools::Itertools;
use tokio::time::Instant;

use super::{Lifecycle, TrackedWorker};
use crate::model::{Consumer, QueueActivity};

/// After this long, the broker's list of consumers shows any change.
pub const CONSUMER_LIST_LAG: Duration = Duration::from_secs(12);
/// The last reading of a busy queue is at most this old.
pub const READING_AGE: Duration = Duration::from_secs(1);
/// When no consumer is left, the workers get this long to reconnect before they stop counting.
const RECONNECT_TIME: Duration = Duration::from_secs(2);
/// How often the list is fetched after the number of consumers has changed.
const CHANGING_LIST_INTERVAL: Duration = Duration::from_secs(1);
/// How often it is fetched for a drain or a start that takes long.
pub const WAITING_LIST_INTERVAL: Duration = Duration::from_secs(4);

#[derive(Default)]
pub struct ConsumerMatcher {
    /// `None` while the broker's readings are stale.
    activity: Option<QueueActivity>,
    /// Since when there have been readings without a gap.
    known_since: Option<Instant>,
    count_changed_at: Option<Instant>,
    /// The last list that had the address of a worker.
    last_match: Option<MatchedList>,
    /// Since when there have been too few consumers for the workers that count as consuming.
    shortage_since: Option<Instant>,
    /// How many workers may have been subscribed after the last update, and when one of those last
    /// exited.
    subscribers: u32,
    subscriber_exited_at: Option<Instant>,
    /// A worker that is not known to have consumed may be consuming.
    has_unknown_consumers: bool,
    /// How many consumers each worker opens, if a list has shown that.
    consumers_per_worker: Option<u32>,
    /// Some worker has been a consumer, so the workers subscribe and do not poll.
    workers_subscribe: bool,
}

#[derive(Clone, Copy)]
struct MatchedList {
    at: Instant,
    length: usize,
}

impl ConsumerMatcher {
    /// `workers` are all running workers of the pool, oldest first. `list` is set if a new list of
    /// consumers has arrived.
    pub fn update(
        &mut self,
        now: Instant,
        workers: &mut [&mut TrackedWorker],
        activity: Option<QueueActivity>,
        list: Option<&[Consumer]>,
    ) {
        let previous = std::mem::replace(&mut self.activity, activity);
        if count(workers, TrackedWorker::may_be_subscribed) < self.subscribers {
            self.subscriber_exited_at = Some(now);
        }
        if let Some(activity) = activity {
            self.known_since.get_or_insert(now);
            if previous.is_none_or(|previous| previous.consumers != activity.consumers) {
                self.count_changed_at = Some(now);
            }
            if activity.polling {
                workers.iter_mut().for_each(|worker| worker.record_subscribed(now));
            } else {
                self.workers_subscribe |= activity.subscribed_workers > 0 && !workers.is_empty();
                self.match_addresses(now, workers, &activity, list.unwrap_or_default());
                self.match_missing_consumers(now, workers, &activity);
                let before = previous.map_or(u32::MAX, |it| it.subscribed_workers);
                let added = activity.subscribed_workers.saturating_sub(before);
                self.match_new_consumers(now, workers, &activity, added);
                self.detect_ignored_signals(now, workers, &activity);
            }
        } else {
            self.known_since = None;
            self.shortage_since = None;
        }
        self.subscribers = count(workers, TrackedWorker::may_be_subscribed);
        let known = count(workers, |worker| worker.has_consumed() && worker.may_be_subscribed());
        self.has_unknown_consumers =
            activity.is_none_or(|it| it.polling || it.subscribed_workers > known);
        for worker in workers {
            self.update_last_job(now, worker);
        }
    }

    /// The activity in the last update.
    pub fn activity(&self) -> Option<QueueActivity> {
        self.activity
    }

    pub fn has_unknown_consumers(&self) -> bool {
        self.has_unknown_consumers
    }

    pub fn consumers_per_worker(&self) -> Option<u32> {
        self.consumers_per_worker
    }

    pub fn workers_subscribe(&self) -> bool {
        self.workers_subscribe
    }

    /// Whether no timer is running that a change in the number of consumers has started.
    pub fn is_steady(&self, now: Instant) -> bool {
        self.shortage_since.is_none() && !self.count_changed_recently(now)
    }

    fn count_changed_recently(&self, now: Instant) -> bool {
        self.count_changed_at.is_some_and(|at| now - at < CONSUMER_LIST_LAG)
    }

    /// How often a new list is of use, if it is at all.
    pub fn list_interval<'a>(
        &self,
        now: Instant,
        workers: impl IntoIterator<Item = &'a TrackedWorker>,
    ) -> Option<Duration> {
        let mut workers = workers.into_iter().peekable();
        if self.activity?.consumers == 0 || workers.peek().is_none() {
            return None;
        }
        if self.count_changed_recently(now) {
            return Some(CHANGING_LIST_INTERVAL);
        }
        let is_settled = |it: &TrackedWorker| it.state() == Lifecycle::Consuming;
        (!workers.all(is_settled)).then_some(WAITING_LIST_INTERVAL)
    }

    /// How long a booting worker has certainly not consumed while it could have.
    pub fn time_without_consumer<'a>(
        &self,
        now: Instant,
        worker: &TrackedWorker,
        workers: impl IntoIterator<Item = &'a TrackedWorker>,
    ) -> Duration {
        let (Some(activity), Some(known_since)) = (self.activity, self.known_since) else {
            return Duration::ZERO;
        };
        // By count alone, a draining worker's consumer cannot be told from a new worker's.
        let consuming = workers.into_iter().filter(|it| it.takes_messages()).count() as u32;
        if self.addresses_work(now) || activity.subscribed_workers <= consuming {
            now - known_since.max(worker.first_seen_at)
        } else {
            Duration::ZERO
        }
    }

    fn addresses_work(&self, now: Instant) -> bool {
        self.last_match.is_some_and(|list| now - list.at < CONSUMER_LIST_LAG)
    }

    /// Whether a recent list has accounted for every consumer.
    fn list_is_current(&self, now: Instant, activity: &QueueActivity) -> bool {
        self.last_match.is_some_and(|list| {
            let has_no_later_change = self.count_changed_at.is_none_or(|at| at <= list.at);
            list.length == activity.consumers as usize && has_no_later_change
        }) && self.addresses_work(now)
    }

    fn match_addresses(
        &mut self,
        now: Instant,
        workers: &mut [&mut TrackedWorker],
        activity: &QueueActivity,
        list: &[Consumer],
    ) {
        let workers_at = workers.iter().flat_map(|worker| worker.addresses.clone()).counts();
        let by_address = list.iter().into_group_map_by(|it| it.address.to_canonical());
        let has_own_address = |worker: &TrackedWorker| {
            !worker.addresses.is_empty() && worker.addresses.iter().all(|it| workers_at[it] == 1)
        };
        let consumers_of = |worker: &TrackedWorker| -> Vec<&Consumer> {
            worker.addresses.iter().filter_map(|it| by_address.get(it)).flatten().copied().collect()
        };
        // After the last worker with a consumer has lost it, only an earlier match shows that
        // addresses can be relied on.
        let any_match = workers.iter().any(|worker| {
            has_own_address(worker) && (worker.identified || !consumers_of(worker).is_empty())
        });
        // A list that is too long has consumers that are gone, whose addresses may be in use again.
        if list.is_empty() || !any_match || list.len() > activity.consumers as usize {
            return;
        }
        self.last_match = Some(MatchedList { at: now, length: list.len() });

        let is_complete = list.len() == activity.consumers as usize;
        if is_complete {
            let own = workers.iter().filter(|worker| has_own_address(worker));
            let counts = own.map(|worker| consumers_of(worker).len() as u32);
            self.consumers_per_worker = counts.filter(|count| *count > 0).min();
        }
        for worker in workers.iter_mut().filter(|worker| has_own_address(worker)) {
            let consumers = consumers_of(worker);
            if !consumers.is_empty() {
                worker.identified = true;
                worker.record_subscribed(now);
                worker.record_channels(now, &consumers);
            } else if is_complete && !worker.identified && worker.state() == Lifecycle::Consuming {
                worker.record_still_booting(now);
            } else if is_complete {
                worker.may_be_misjudged = false;
                worker.record_unsubscribed(now);
            }
        }
    }

    /// Finds the workers that have no consumer any more. Where the number does not tell which they
    /// are, draining workers are assumed to be still subscribed, because that delays a kill.
    fn match_missing_consumers(
        &mut self,
        now: Instant,
        workers: &mut [&mut TrackedWorker],
        activity: &QueueActivity,
    ) {
        let consuming = count(workers, TrackedWorker::takes_messages);
        let at_most = activity.max_subscribed_workers;
        // With addresses, a list that is not out of date yet can show that the number misleads.
        if at_most <= consuming && (at_most == 0 || !self.addresses_work(now)) {
            for worker in workers.iter_mut().filter(|it| it.state() == Lifecycle::Draining) {
                worker.record_unsubscribed(now);
            }
        }
        if consuming <= at_most || self.list_is_current(now, activity) {
            self.shortage_since = None;
            return;
        }

        // Workers reconnect some time after their broker has come back. And if some consumers are
        // left, the list gets the time to show whose they are.
        let broker_is_settled = self.known_since.is_some_and(|at| now - at >= CONSUMER_LIST_LAG);
        let wait =
            if at_most == 0 && broker_is_settled { RECONNECT_TIME } else { CONSUMER_LIST_LAG };
        if now - *self.shortage_since.get_or_insert(now) < wait {
            return;
        }
        // If the guess is wrong, the shortage lasts and the next oldest worker is taken. The
        // replacements are newer, so that ends with the right one.
        let suspects = workers.iter_mut().filter(|worker| worker.takes_messages());
        let suspects = suspects.sorted_by_key(|worker| !worker.is_signalled());
        for worker in suspects.take((consuming - at_most) as usize) {
            worker.may_be_misjudged = at_most > 0;
            worker.record_unsubscribed(now);
        }
        self.shortage_since = None;
    }

    /// Gives the consumers that no worker accounts for to the workers that have none. `added` is
    /// how many workers have subscribed since the last update.
    fn match_new_consumers(
        &self,
        now: Instant,
        workers: &mut [&mut TrackedWorker],
        activity: &QueueActivity,
        added: u32,
    ) {
        // The last reading may still have the consumer of a worker that has just exited.
        let reading_is_outdated =
            self.subscriber_exited_at.is_some_and(|at| now - at < READING_AGE);
        if reading_is_outdated || self.list_is_current(now, activity) {
            return;
        }
        let unclaimed = activity
            .subscribed_workers
            .saturating_sub(count(workers, TrackedWorker::may_be_subscribed));
        let waiting = count(workers, |it| !it.may_be_subscribed() && !it.is_signalled());
        // If only some of them have begun to consume, the next list shows which.
        if unclaimed < waiting && self.addresses_work(now) {
            return;
        }
        let candidates = workers.iter_mut().filter(|worker| !worker.may_be_subscribed());
        let likeliest_first =
            candidates.sorted_by_key(|it| (it.is_signalled(), it.has_consumed(), it.is_adopted));
        // Without `added`, a new worker would make up for an older one that has lost its consumer.
        let newly_subscribed = unclaimed.max(added.min(waiting));
        for worker in likeliest_first.take(newly_subscribed as usize) {
            worker.record_subscribed(now);
        }
    }

    /// A subscription alone does not prove that a signal was ignored, because many workers finish
    /// their jobs before they unsubscribe. The worker must also be idle, or have taken new jobs.
    fn detect_ignored_signals(
        &self,
        now: Instant,
        workers: &mut [&mut TrackedWorker],
        activity: &QueueActivity,
    ) {
        let all_are_subscribed = activity.subscribed_workers
            >= count(workers, |it| it.state() != Lifecycle::Unsubscribed);
        for worker in workers {
            if worker.state() != Lifecycle::Draining
                || worker.time_in_state(now) < CONSUMER_LIST_LAG
            {
                continue;
            }
            // A worker that acks early holds no unacked message while it finishes its job.
            let idle_is_reliable =
                activity.job_times.is_some() || worker.last_job_possible_at.is_none();
            let mut ignores_signal = all_are_subscribed && activity.idle && idle_is_reliable;
            if let Some(channels) = worker.channels.filter(|it| it.listed_at == now)
                && let Some(unacked) = channels.unacked
            {
                let finished = channels.counters.map_or(0, |counters| counters.finished);
                let expected = *worker.finished_after_drain.get_or_insert(finished + unacked);
                ignores_signal |= (unacked == 0 && idle_is_reliable) || finished > expected;
            }
            if ignores_signal {
                worker.consuming_since.get_or_insert(now);
                worker.set_state(now, Lifecycle::IgnoringSignal);
            }
        }
    }

    /// A job can begin when a message is delivered, and when one is acked while others wait in the
    /// prefetch buffer. The queues' counters and the worker's own each put a limit on that time.
    fn update_last_job(&self, now: Instant, worker: &mut TrackedWorker) {
        let has_no_consumer = if worker.has_consumed() {
            matches!(worker.state(), Lifecycle::Unsubscribed | Lifecycle::Disconnected)
                && !worker.may_be_misjudged
        } else {
            !self.has_unknown_consumers
        };
        if self.workers_subscribe && has_no_consumer {
            return;
        }
        let no_delivery_for = self.activity.map_or(0.0, |activity| activity.no_delivery_for);
        let Some(last_delivery) = now.checked_sub(Duration::from_secs_f64(no_delivery_for)) else {
            return;
        };
        if last_delivery > worker.first_seen_at {
            worker.last_job_possible_at = worker.last_job_possible_at.max(Some(last_delivery));
        }

        // The list misses the deliveries of the last seconds. It helps only if there were none, or
        // if the worker has been holding the same messages while others got theirs.
        if let Some(channels) = worker.channels
            && channels.listed_at == now
            && channels.counters.is_some()
            && now - channels.changed_at >= CONSUMER_LIST_LAG
            && (now - last_delivery >= CONSUMER_LIST_LAG
                || channels.unacked.is_some_and(|it| it > 0))
        {
            worker.last_job_possible_at =
                worker.last_job_possible_at.min(Some(channels.changed_at));
        }
    }
}

fn count(workers: &[&mut TrackedWorker], filter: impl Fn(&TrackedWorker) -> bool) -> u32 {
    workers.iter().filter(|worker| filter(worker)).count() as u32
}
