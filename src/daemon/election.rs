//! Which instance of a project acts.
//!
//! A try for a lock that is taken is an error in the broker's log. So a standby calls the leader
//! instead, and tries only when a call goes unanswered. Calls and answers carry the holds.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::{
    sync::{Mutex, mpsc, watch},
    time::{Instant, MissedTickBehavior, interval, sleep},
};

use super::holds::Book;
use crate::{
    broker::{Claim, Link},
    model::Role,
};

const CALL: Duration = Duration::from_millis(500);
/// An instance that has said nothing for this long is gone, or cannot be heard.
const SILENT: Duration = Duration::from_secs(20);

#[derive(Serialize, Deserialize)]
struct Word {
    from: u64,
    leads: bool,
    holds: Book,
}

pub(super) struct Election {
    link: Arc<dyn Link>,
    project: String,
    /// `None` until the broker has first answered, or failed to.
    role: watch::Sender<Option<Role>>,
    /// The last claim, and when it was sent.
    claimed: Mutex<Option<(Claim, Instant)>>,
    /// When the leader last answered, or else when we began to stand by.
    answered: watch::Sender<Instant>,
}

impl Election {
    pub fn new(link: Arc<dyn Link>, project: &str) -> Self {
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
        matches!(self.confirm().await, Some(Claim::Ours | Claim::Forbidden | Claim::Unreachable))
    }

    pub async fn may_stop(&self) -> bool {
        matches!(self.confirm().await, Some(Claim::Ours | Claim::Forbidden))
    }

    async fn confirm(&self) -> Option<Claim> {
        self.role().filter(|role| *role != Role::Standby)?;
        let claim = self.claim().await;
        if claim == Claim::Unknown {
            // Whoever asks will ask again at once.
            sleep(CALL / 2).await;
        }
        (self.role() != Some(Role::Standby)).then_some(claim)
    }

    /// The broker's answer to a request that is sent after this call. Those who wait share one.
    async fn claim(&self) -> Claim {
        let asked = Instant::now();
        let mut claimed = self.claimed.lock().await;
        if let Some((claim, _)) = claimed.filter(|(_, sent)| *sent > asked) {
            return claim;
        }
        let (sent, claim) = (Instant::now(), self.link.claim(&self.project).await);
        *claimed = Some((claim, sent));
        let role = match (claim, self.role()) {
            (Claim::Ours, _) => Role::Leader,
            (Claim::Forbidden, _) => Role::Alone,
            (Claim::Unknown, _) | (_, Some(Role::Standby)) => return claim,
            (Claim::Unreachable, _) => Role::CutOff,
            (Claim::Theirs, _) => {
                self.answered.send_replace(Instant::now());
                Role::Standby
            }
        };
        self.role.send_replace(Some(role));
        claim
    }

    /// Takes part until it is dropped. It tells the others of `ours`, and sends on `theirs`.
    pub async fn run(&self, ours: watch::Receiver<Book>, theirs: mpsc::Sender<Book>) {
        let ((say, said), (hear, heard)) = (mpsc::channel(4), mpsc::channel(16));
        tokio::join!(
            self.link.talk(&self.project, said, hear),
            self.converse(ours, theirs, say, heard),
            self.contend(),
        );
    }

    async fn contend(&self) {
        let mut answers = self.answered.subscribe();
        loop {
            let leader_lives = answers.borrow_and_update().elapsed() < CALL * 3 / 2;
            if self.role() != Some(Role::Standby) || !leader_lives {
                self.claim().await;
            }
            sleep(CALL).await;
        }
    }

    async fn converse(
        &self,
        mut ours: watch::Receiver<Book>,
        theirs: mpsc::Sender<Book>,
        say: mpsc::Sender<Vec<u8>>,
        mut heard: mpsc::Receiver<Vec<u8>>,
    ) {
        let (us, mut company) = (rand::random(), None::<Instant>);
        let mut calls = interval(CALL);
        calls.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let speak = tokio::select! {
                biased;
                // An instance that is alone publishes nothing.
                Ok(()) = ours.changed() => company.is_some_and(|at| at.elapsed() < SILENT),
                _ = calls.tick() => self.role() == Some(Role::Standby),
                Some(word) = heard.recv() => {
                    let word = serde_json::from_slice::<Word>(&word).ok();
                    let Some(word) = word.filter(|word| word.from != us) else { continue };
                    company = Some(Instant::now());
                    if word.leads {
                        self.answered.send_replace(Instant::now());
                    }
                    if word.holds != *ours.borrow() {
                        drop(theirs.try_send(word.holds));
                    }
                    !word.leads && self.role() == Some(Role::Leader)
                }
            };
            if speak {
                let leads = self.role() == Some(Role::Leader);
                let word = Word { from: us, leads, holds: ours.borrow().clone() };
                drop(serde_json::to_vec(&word).map(|word| say.try_send(word)));
            }
        }
    }
}
