//! Which instance of a project acts.
//!
//! A try for a lock that is taken is an error in the broker's log. So a standby tries only when
//! the leader leaves a call of its `peers` unanswered.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Mutex, watch},
    time::{Instant, sleep},
};

use crate::{
    broker::{Coordination, LockOutcome},
    model::Role,
};

pub(super) const CALL: Duration = Duration::from_millis(500);
/// An instance that has said nothing for this long is gone, or cannot be heard.
pub(super) const SILENT: Duration = Duration::from_secs(20);

pub(super) struct Election {
    link: Arc<dyn Coordination>,
    project: String,
    /// `None` until the broker has first answered, or failed to.
    role: watch::Sender<Option<Role>>,
    /// The last claim, and when it was sent.
    claimed: Mutex<Option<(LockOutcome, Instant)>>,
    /// When the leader last answered, or else when we began to stand by.
    answered: watch::Sender<Instant>,
}

impl Election {
    pub fn new(link: Arc<dyn Coordination>, project: &str) -> Self {
        let (role, claimed) = Default::default();
        let answered = watch::Sender::new(Instant::now());
        Self { link, project: project.into(), role, claimed, answered }
    }

    pub fn role(&self) -> Option<Role> {
        *self.role.borrow()
    }

    /// Whether we stand by, and holds do not pass between us and the leader.
    pub fn is_out_of_touch(&self) -> bool {
        self.role() == Some(Role::Standby) && self.answered.borrow().elapsed() >= SILENT
    }

    /// Without a broker there is no lock to hold, and a pool should still have its minimum.
    pub async fn may_start(&self) -> bool {
        matches!(
            self.confirm().await,
            Some(LockOutcome::Ours | LockOutcome::Forbidden | LockOutcome::Unreachable)
        )
    }

    pub async fn may_stop(&self) -> bool {
        matches!(self.confirm().await, Some(LockOutcome::Ours | LockOutcome::Forbidden))
    }

    async fn confirm(&self) -> Option<LockOutcome> {
        self.role().filter(|role| *role != Role::Standby)?;
        let claim = self.claim().await;
        if claim == LockOutcome::Unknown {
            // Whoever asks will ask again at once.
            sleep(CALL / 2).await;
        }
        (self.role() != Some(Role::Standby)).then_some(claim)
    }

    /// The broker's answer to a request that is sent after this call. Those who wait share one.
    async fn claim(&self) -> LockOutcome {
        let asked = Instant::now();
        let mut claimed = self.claimed.lock().await;
        if let Some((claim, _)) = claimed.filter(|(_, sent)| *sent > asked) {
            return claim;
        }
        let (sent, claim) = (Instant::now(), self.link.try_lock(&self.project).await);
        *claimed = Some((claim, sent));
        let role = match (claim, self.role()) {
            (LockOutcome::Ours, _) => Role::Leader,
            (LockOutcome::Forbidden, _) => Role::Alone,
            (LockOutcome::Unknown, _) | (_, Some(Role::Standby)) => return claim,
            (LockOutcome::Unreachable, _) => Role::CutOff,
            (LockOutcome::Theirs, _) => {
                self.leader_answered();
                Role::Standby
            }
        };
        self.role.send_replace(Some(role));
        claim
    }

    pub fn leader_answered(&self) {
        self.answered.send_replace(Instant::now());
    }

    /// Takes part until it is dropped.
    pub async fn contend(&self) {
        loop {
            let leader_lives = self.answered.borrow().elapsed() < CALL * 3 / 2;
            if self.role() != Some(Role::Standby) || !leader_lives {
                self.claim().await;
            }
            sleep(CALL).await;
        }
    }
}
