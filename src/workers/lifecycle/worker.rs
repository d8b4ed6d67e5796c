//! One run of one worker.

use std::{net::IpAddr, time::Duration};

use tokio::time::Instant;

use crate::model::{Consumer, Counters, WorkerState};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lifecycle {
    /// The process is up, and has not consumed yet.
    Booting,
    /// It has been booting for longer than the start timeout.
    StartTimedOut,
    /// It is subscribed, or it polls.
    Consuming,
    /// It has lost its consumer. It may still be in a job.
    Disconnected,
    /// It has had its stop signal, and may still be subscribed.
    Draining,
    /// It has had its stop signal, and takes no more messages.
    Unsubscribed,
    /// It has had its stop signal, and keeps taking messages.
    IgnoringSignal,
}

#[derive(Clone, Debug)]
pub struct TrackedWorker {
    state: Lifecycle,
    state_since: Instant,
    /// When it was last in a state that counts as capacity.
    capacity_until: Instant,
    pub addresses: Vec<IpAddr>,
    pub first_seen_at: Instant,
    /// It was already running when queuepace began to observe its pool.
    pub(super) is_adopted: bool,
    /// When it began to consume. It stays set in later states.
    pub consuming_since: Option<Instant>,
    /// The broker has listed a consumer at one of its addresses.
    pub identified: bool,
    /// Only a guess says that it was this worker that lost its consumer.
    pub(super) may_be_misjudged: bool,
    /// The latest time at which a job can have begun in it. `None` if none can have.
    pub(super) last_job_possible_at: Option<Instant>,
    pub(super) channels: Option<ChannelActivity>,
    /// A draining worker that finishes more messages than this in all has taken new ones.
    pub(super) finished_after_drain: Option<u64>,
}

/// The totals of a worker's channels in the broker's list of consumers.
#[derive(Clone, Copy, Debug)]
pub(super) struct ChannelActivity {
    pub unacked: Option<u64>,
    pub counters: Option<Counters>,
    pub changed_at: Instant,
    pub listed_at: Instant,
}

/// Whether a worker is still booting, although it had already been up for longer than another one
/// needed in all when that one was started.
pub fn any_start_is_stuck<'a>(workers: impl Iterator<Item = &'a TrackedWorker> + Clone) -> bool {
    let booting = workers.clone().filter(|worker| worker.state == Lifecycle::Booting);
    let Some(oldest_start) = booting.map(|worker| worker.first_seen_at).min() else { return false };
    workers.filter(|worker| worker.takes_messages()).any(|worker| {
        let head_start = worker.first_seen_at.saturating_duration_since(oldest_start);
        worker.consuming_since.is_some_and(|since| since - worker.first_seen_at < head_start)
    })
}

impl TrackedWorker {
    /// A worker that has just been started.
    pub fn new(now: Instant) -> Self {
        Self {
            state: Lifecycle::Booting,
            state_since: now,
            capacity_until: now,
            addresses: Vec::new(),
            first_seen_at: now,
            is_adopted: false,
            consuming_since: None,
            identified: false,
            may_be_misjudged: false,
            last_job_possible_at: None,
            channels: None,
            finished_after_drain: None,
        }
    }

    /// A worker that was already running when it was first seen, and so may be in a job.
    pub fn adopted(now: Instant) -> Self {
        Self { is_adopted: true, last_job_possible_at: Some(now), ..Self::new(now) }
    }

    pub fn state(&self) -> Lifecycle {
        self.state
    }

    pub fn time_in_state(&self, now: Instant) -> Duration {
        now.saturating_duration_since(self.state_since)
    }

    pub fn has_consumed(&self) -> bool {
        self.consuming_since.is_some()
    }

    /// Whether the worker takes messages, or is expected to soon.
    pub fn is_capacity(&self) -> bool {
        self.state == Lifecycle::Booting || self.takes_messages()
    }

    pub fn takes_messages(&self) -> bool {
        matches!(self.state, Lifecycle::Consuming | Lifecycle::IgnoringSignal)
    }

    /// How long ago the worker stopped counting as capacity, if it has.
    pub fn time_without_capacity(&self, now: Instant) -> Option<Duration> {
        (!self.is_capacity()).then(|| now - self.capacity_until)
    }

    pub(super) fn may_be_subscribed(&self) -> bool {
        self.takes_messages() || self.state == Lifecycle::Draining
    }

    pub fn is_signalled(&self) -> bool {
        use Lifecycle::*;
        matches!(self.state, Draining | Unsubscribed | IgnoringSignal)
    }

    /// Whether a job can have begun in the worker within the last `period`. "No unacked message"
    /// does not rule that out, because a worker can ack a message before it does the work.
    pub fn may_have_begun_job_within(&self, period: Duration, now: Instant) -> bool {
        self.last_job_possible_at.is_some_and(|at| now.saturating_duration_since(at) < period)
    }

    /// How users see the worker.
    pub fn reported_state(&self) -> WorkerState {
        match self.state {
            Lifecycle::Booting => WorkerState::Booting,
            Lifecycle::Consuming | Lifecycle::IgnoringSignal => WorkerState::Running,
            Lifecycle::StartTimedOut | Lifecycle::Disconnected => WorkerState::Disconnected,
            Lifecycle::Draining | Lifecycle::Unsubscribed => WorkerState::Draining,
        }
    }

    pub fn record_signal(&mut self, now: Instant) {
        if !self.is_signalled() {
            self.set_state(now, Lifecycle::Draining);
        }
    }

    /// Records that the stop signal is known not to have reached a handler.
    pub fn record_lost_signal(&mut self, now: Instant) {
        if self.state == Lifecycle::Draining && self.has_consumed() {
            self.set_state(now, Lifecycle::IgnoringSignal);
        }
    }

    pub fn record_start_timeout(&mut self, now: Instant) {
        self.set_state(now, Lifecycle::StartTimedOut);
    }

    pub(super) fn record_subscribed(&mut self, now: Instant) {
        use Lifecycle::*;
        match self.state {
            Booting | StartTimedOut | Disconnected => self.set_state(now, Consuming),
            Unsubscribed => self.set_state(now, Draining),
            Consuming | Draining | IgnoringSignal => {}
        }
        self.consuming_since.get_or_insert(now);
    }

    pub(super) fn record_unsubscribed(&mut self, now: Instant) {
        use Lifecycle::*;
        match self.state {
            Consuming => self.set_state(now, Disconnected),
            Draining | IgnoringSignal => self.set_state(now, Unsubscribed),
            Booting | StartTimedOut | Disconnected | Unsubscribed => {}
        }
    }

    /// Takes back a guess that this worker was the one that had begun to consume.
    pub(super) fn record_still_booting(&mut self, now: Instant) {
        self.set_state(now, Lifecycle::Booting);
        self.consuming_since = None;
    }

    /// `consumers` are the worker's own. There is at least one.
    pub(super) fn record_channels(&mut self, now: Instant, consumers: &[&Consumer]) {
        let unacked = consumers.iter().map(|consumer| consumer.unacked).sum();
        let counters = consumers.iter().filter_map(|it| it.counters).reduce(Counters::plus);
        let unchanged = self.channels.filter(|it| it.unacked == unacked && it.counters == counters);
        let changed_at = unchanged.map_or(now, |previous| previous.changed_at);
        self.channels = Some(ChannelActivity { unacked, counters, changed_at, listed_at: now });
    }

    pub(super) fn set_state(&mut self, now: Instant, state: Lifecycle) {
        if self.is_capacity() {
            self.capacity_until = now;
        }
        self.state = state;
        self.state_since = now;
    }
}
