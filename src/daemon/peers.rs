//! What the instances of a project tell each other.
//!
//! A standby calls, and the leader answers. An instance that is alone publishes nothing.

use std::{collections::BTreeSet, sync::Arc};

use serde::{Deserialize, Serialize};
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
    time::{Instant, MissedTickBehavior, interval},
};

use super::{
    Shared,
    election::{CALL, SILENT},
    holds::Book,
};
use crate::{
    model::Role,
    model::{Event, EventKind},
    sources::Push,
};

#[derive(Serialize, Deserialize)]
struct Word {
    from: u64,
    leads: bool,
    holds: Book,
    pools: BTreeSet<String>,
    push: Option<Push>,
}

/// What another instance knows and we do not.
pub(super) enum News {
    Holds(Book),
    Push(Push),
    /// Those of our pools that the leader lacks.
    Unled(Vec<String>),
}

/// The loop's side of the talk.
pub(super) struct Peers {
    shared: Arc<Shared>,
    pub pools: watch::Sender<BTreeSet<String>>,
    pub pushes: mpsc::Sender<Push>,
    pub unled: Vec<String>,
    /// As they were in the last round.
    role: Option<Role>,
    was_out_of_touch: bool,
}

/// What we have to tell.
struct Ours {
    holds: watch::Receiver<Book>,
    pools: watch::Receiver<BTreeSet<String>>,
    pushes: mpsc::Receiver<Push>,
}

impl Peers {
    /// Takes part in the election and the talk, unless it is a dry run.
    pub fn start(
        shared: Arc<Shared>,
        holds: watch::Receiver<Book>,
        tasks: &mut JoinSet<()>,
    ) -> (Self, mpsc::Receiver<News>) {
        let (pools, (pushes, pushed)) = (watch::Sender::default(), mpsc::channel(64));
        let (send, news) = mpsc::channel(4);
        if !shared.dry_run {
            let (shared, ours) =
                (shared.clone(), Ours { holds, pools: pools.subscribe(), pushes: pushed });
            tasks.spawn(async move {
                tokio::join!(converse(&shared, ours, send), shared.election.contend());
            });
        }
        (
            Self { shared, pools, pushes, unled: Vec::new(), role: None, was_out_of_touch: false },
            news,
        )
    }

    /// Comes before each round.
    pub fn note_role(&mut self) {
        let Shared { election, journal, .. } = &*self.shared;
        let before = std::mem::replace(&mut self.role, election.role());
        let unheard = std::mem::replace(&mut self.was_out_of_touch, election.is_out_of_touch());
        journal.mute(self.shared.stands_by());
        let text = match (before, self.role) {
            (Some(Role::Standby), Some(Role::Leader)) if unheard => {
                "this instance takes over, and may lack the last leader's pauses and overrides"
                    .into()
            }
            (Some(Role::Standby), Some(Role::Leader)) => "this instance takes over".into(),
            (_, Some(role @ Role::Standby)) if before != self.role => role.to_string(),
            _ => return,
        };
        journal.record(Event::new(EventKind::Leader, None, text));
    }

    pub fn out_of_touch(&self) -> Option<String> {
        self.shared.election.is_out_of_touch().then(|| {
            "the leader does not answer, so pauses and overrides do not pass between it and this \
             standby: unless the broker has an alarm or is lost, give both the same user, with all \
             three permissions on ^queuepace\\."
                .into()
        })
    }

    pub fn problems(&self) -> impl Iterator<Item = String> {
        let lockless = self.role.filter(|role| matches!(role, Role::Alone | Role::CutOff));
        let unled = self.unled.first().filter(|_| self.shared.stands_by()).map(|pool| {
            format!(
                "nobody scales pool `{pool}`, as the leader of project `{}` lacks it: give both \
                 instances the same settings or, if they are unrelated, one another `project`",
                self.shared.project
            )
        });
        [lockless.map(|role| role.to_string()), unled, self.out_of_touch()].into_iter().flatten()
    }
}

async fn converse(shared: &Shared, mut ours: Ours, news: mpsc::Sender<News>) {
    let ((say, said), (hear, mut heard)) = (mpsc::channel(64), mpsc::channel::<Vec<u8>>(64));
    let (election, us) = (&shared.election, rand::random());
    let mut calls = interval(CALL);
    calls.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let conversation = async {
        let (mut company, mut unled) = (None::<Instant>, Vec::new());
        loop {
            let (in_company, mut push) = (|| company.is_some_and(|at| at.elapsed() < SILENT), None);
            let speak = tokio::select! {
                biased;
                Ok(()) = ours.holds.changed() => in_company(),
                _ = calls.tick() => shared.stands_by(),
                Some(pushed) = ours.pushes.recv() => {
                    push = Some(pushed);
                    in_company()
                }
                Some(word) = heard.recv() => {
                    let word = serde_json::from_slice::<Word>(&word).ok();
                    let Some(word) = word.filter(|word| word.from != us) else { continue };
                    company = Some(Instant::now());
                    let mut all = Vec::from_iter(word.push.map(News::Push));
                    all.extend((word.holds != *ours.holds.borrow()).then_some(News::Holds(word.holds)));
                    if word.leads {
                        election.leader_answered();
                        let now = Vec::from_iter(ours.pools.borrow().difference(&word.pools).cloned());
                        let changed = std::mem::replace(&mut unled, now) != unled;
                        all.extend(changed.then(|| News::Unled(unled.clone())));
                    }
                    for item in all {
                        drop(news.send(item).await);
                    }
                    !word.leads && election.role() == Some(Role::Leader)
                }
            };
            if speak {
                let leads = election.role() == Some(Role::Leader);
                let (holds, pools) = (ours.holds.borrow().clone(), ours.pools.borrow().clone());
                let word = serde_json::to_vec(&Word { from: us, leads, holds, pools, push });
                drop(word.map(|word| say.try_send(word)));
            }
        }
    };
    tokio::join!(shared.coordination.gossip(&shared.project, said, hear), conversation);
}
