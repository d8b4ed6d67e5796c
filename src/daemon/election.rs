//! Elects the one instance of a project that acts, by a lock on the broker.
//!
//! An attempt on a lock that is taken shows as an error in the broker's log. So a standby makes one
//! only when the leader has left its heartbeat unanswered: see `gossip`.

use std::{
    mem,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use tokio::time::{Instant, sleep};

use crate::{
    broker::{Coordination, LockOutcome},
    model::Role,
};

/// How often a standby sends a heartbeat, and how often the leader confirms its lock.
pub(super) const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);
/// An instance that has sent nothing for this long is gone, or cannot be heard.
pub(super) const PEER_TIMEOUT: Duration = Duration::from_secs(20);
/// A standby tries for the lock once the leader has not replied for one and a half heartbeats.
const LEADER_TIMEOUT: Duration = Duration::from_millis(750);
/// A standby waits this much longer if another one is better able to act.
const BETTER_STANDBY_HEAD_START: Duration = Duration::from_secs(4);
/// The pause after an inconclusive attempt, since the caller would ask again at once.
const RETRY_PAUSE: Duration = Duration::from_millis(250);

pub(super) struct Election {
    coordination: Arc<dyn Coordination>,
    project: String,
    state: Mutex<ElectionState>,
    /// Locked during an attempt, so that callers who wait can share the next one.
    last_attempt: tokio::sync::Mutex<Option<LockAttempt>>,
}

struct ElectionState {
    /// `None` until the broker has first answered, or failed to.
    role: Option<Role>,
    /// When the leader last replied, or else when this instance became a standby.
    leader_heard_at: Instant,
    /// A standby is better able to act than this instance.
    is_outranked: bool,
    step_down_requested: bool,
}

#[derive(Clone, Copy)]
struct LockAttempt {
    sent_at: Instant,
    outcome: LockOutcome,
}

impl Election {
    pub fn new(coordination: Arc<dyn Coordination>, project: &str) -> Self {
        Self {
            coordination,
            project: project.into(),
            state: Mutex::new(ElectionState {
                role: None,
                leader_heard_at: Instant::now(),
                is_outranked: false,
                step_down_requested: false,
            }),
            last_attempt: tokio::sync::Mutex::default(),
        }
    }

    pub fn role(&self) -> Option<Role> {
        self.state().role
    }

    pub fn is_standby(&self) -> bool {
        self.role() == Some(Role::Standby)
    }

    /// Whether this instance starts and stops workers: it has a role, and is no standby.
    pub fn is_active(&self) -> bool {
        self.role().is_some_and(|role| role != Role::Standby)
    }

    /// Whether this is a standby that has not heard from the leader for a long time.
    pub fn leader_silent(&self) -> bool {
        self.is_standby() && self.state().leader_heard_at.elapsed() >= PEER_TIMEOUT
    }

    pub fn record_leader_reply(&self) {
        self.state().leader_heard_at = Instant::now();
    }

    pub fn set_outranked(&self, is_outranked: bool) {
        self.state().is_outranked = is_outranked;
    }

    /// The lock is released within a heartbeat.
    pub fn request_step_down(&self) {
        self.state().step_down_requested = true;
    }

    /// Without a broker there is no lock to hold, and a pool should still get its minimum.
    pub async fn may_start_or_remove(&self) -> bool {
        use LockOutcome::{Acquired, Forbidden, Unreachable};
        matches!(self.confirm().await, Some(Acquired | Forbidden | Unreachable))
    }

    pub async fn may_stop_or_rename(&self) -> bool {
        matches!(self.confirm().await, Some(LockOutcome::Acquired | LockOutcome::Forbidden))
    }

    /// Takes part in the election until it is dropped.
    pub async fn run(&self) {
        loop {
            if mem::take(&mut self.state().step_down_requested) {
                self.step_down().await;
            } else if !self.is_standby() || self.lock_may_be_free() {
                self.try_lock().await;
            }
            sleep(HEARTBEAT_INTERVAL).await;
        }
    }

    fn lock_may_be_free(&self) -> bool {
        let state = self.state();
        let head_start =
            if state.is_outranked { BETTER_STANDBY_HEAD_START } else { Duration::ZERO };
        state.leader_heard_at.elapsed() >= LEADER_TIMEOUT + head_start
    }

    /// If no standby takes the lock, this instance takes it again like any other standby.
    async fn step_down(&self) {
        let mut last_attempt = self.last_attempt.lock().await;
        let outcome = LockOutcome::HeldByOther;
        self.update_role(outcome);
        self.coordination.release_lock().await;
        // Callers that have been waiting share this outcome, and so do not take the lock back.
        *last_attempt = Some(LockAttempt { sent_at: Instant::now(), outcome });
    }

    /// The state of the lock right now. `None` unless this instance is active before and after.
    async fn confirm(&self) -> Option<LockOutcome> {
        if !self.is_active() {
            return None;
        }
        let outcome = self.try_lock().await;
        if outcome == LockOutcome::Unknown {
            sleep(RETRY_PAUSE).await;
        }
        self.is_active().then_some(outcome)
    }

    /// The outcome of an attempt that is sent after this call began.
    async fn try_lock(&self) -> LockOutcome {
        let called_at = Instant::now();
        let mut last_attempt = self.last_attempt.lock().await;
        if let Some(attempt) = *last_attempt
            && attempt.sent_at > called_at
        {
            return attempt.outcome;
        }
        let sent_at = Instant::now();
        let outcome = self.coordination.try_lock(&self.project).await;
        *last_attempt = Some(LockAttempt { sent_at, outcome });
        self.update_role(outcome);
        outcome
    }

    fn update_role(&self, outcome: LockOutcome) {
        let mut state = self.state();
        match outcome {
            LockOutcome::Acquired => state.role = Some(Role::Leader),
            LockOutcome::Forbidden => state.role = Some(Role::Alone),
            LockOutcome::Unknown => {}
            // A standby that loses the broker stays a standby, because the leader may still act.
            LockOutcome::Unreachable | LockOutcome::HeldByOther
                if state.role == Some(Role::Standby) => {}
            LockOutcome::Unreachable => state.role = Some(Role::CutOff),
            LockOutcome::HeldByOther => {
                state.role = Some(Role::Standby);
                state.leader_heard_at = Instant::now();
            }
        }
    }

    fn state(&self) -> MutexGuard<'_, ElectionState> {
        self.state.lock().expect("nothing panics while it holds the lock")
    }
}
