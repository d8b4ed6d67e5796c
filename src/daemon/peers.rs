//! What the instances of a project tell each other.
//!
//! A standby calls, and the leader answers. An instance that is alone publishes nothing.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, MissedTickBehavior, interval},
};

use super::{
    Shared,
    election::{CALL, SILENT},
    holds::Book,
};
use crate::{model::Role, sources::Push};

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

/// What we have to tell.
pub(super) struct Ours {
    pub holds: watch::Receiver<Book>,
    pub pools: watch::Receiver<BTreeSet<String>>,
    pub pushes: mpsc::Receiver<Push>,
}

/// Takes part until it is dropped.
pub(super) async fn converse(shared: &Shared, mut ours: Ours, news: mpsc::Sender<News>) {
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
    tokio::join!(shared.links[&None].talk(&shared.project, said, hear), conversation);
}
