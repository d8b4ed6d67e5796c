//! What the loop does with an operator's word, given here or to another instance.

use tokio::sync::oneshot;

use super::{Daemon, holds::Book, peers::News};
use crate::{
    api::{Receipt, Receipts},
    model::Now,
    model::{Event, EventKind, Override, OverrideError},
};

impl Daemon {
    /// The reply waits until the hold is on the disk.
    pub(super) fn hold(
        &mut self,
        pool: Option<String>,
        hold: Option<Override>,
        reply: oneshot::Sender<Result<Receipts, OverrideError>>,
    ) {
        let pools = pool.map_or_else(|| self.pools.keys().cloned().collect(), |pool| vec![pool]);
        if let Err(denial) = pools.iter().try_for_each(|pool| self.check(pool, hold)) {
            return drop(reply.send(Err(denial)));
        }
        for pool in &pools {
            if hold != self.holds.of(pool) {
                self.heed(pool, hold);
            }
            self.holds.set(self.now(), pool, hold);
        }
        let unheard = self.peers.out_of_touch();
        let done = move |unsaved: Option<String>| {
            let warning = unheard.or(unsaved);
            let receipt = |pool| Receipt { pool, hold, warning: warning.clone() };
            drop(reply.send(Ok(Receipts { pools: pools.into_iter().map(receipt).collect() })));
        };
        self.memo.save(self.to_memo(), done);
    }

    pub(super) fn hear(&mut self, news: News) {
        match news {
            News::Holds(theirs) => self.merge(theirs),
            News::Push(push) => drop(self.outside.feeds.push(push)),
            News::Unled(pools) => self.peers.unled = pools,
        }
    }

    fn merge(&mut self, theirs: Book) {
        let changes = self.holds.merge(self.now(), theirs);
        changes.iter().for_each(|(pool, hold)| self.heed(pool, *hold));
        if !changes.is_empty() {
            self.save_memo();
        }
    }

    fn heed(&self, name: &str, hold: Option<Override>) {
        let pauses = hold.is_some_and(|hold| hold.workers.is_none());
        self.pools.get(name).filter(|_| pauses).inspect(|pool| pool.pause());
        let text = hold.map_or("resumed".into(), |hold| hold.to_string());
        self.shared.journal.record(Event::new(EventKind::Operator, Some(name), text));
    }

    fn check(&self, name: &str, hold: Option<Override>) -> Result<(), OverrideError> {
        let pool = self.pools.get(name).ok_or_else(|| OverrideError::NoPool(name.into()))?;
        let max = pool.max().min(self.settings.borrow().max_workers.unwrap_or(u32::MAX));
        match hold {
            Some(Override { workers: Some(count), above_max: false, .. }) if count > max => {
                Err(OverrideError::Invalid(format!(
                    "{count} is above the maximum of {max}: ask for fewer, or add --above-max \
                     (`above_max` in the API)"
                )))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn end_holds(&mut self, now: Now) {
        for pool in self.holds.expire(now.time) {
            let event = Event::new(EventKind::Operator, Some(&pool), "resumed, as the time is up");
            self.shared.journal.record(event);
            self.save_memo();
        }
    }
}
