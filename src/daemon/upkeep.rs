//! What the loop does besides scaling: holds, alerts, new settings, and all that outlasts a restart.

use std::collections::BTreeMap;

use chrono::{TimeDelta, Utc};
use tokio::sync::oneshot;

use super::{Daemon, alarms::Sign, holds::Book, memo::Memo, peers::News, pool::Knowledge};
use crate::{
    config::Settings,
    model::{Now, Role, Seconds, Warning},
    report::{Alert, Denial, Event, History, Hold, Kind, Receipt, Record},
};

const UPKEEP: Seconds = 0.9;
const SAVING: Seconds = 60.0;
/// What was learned longer ago may be of other workers and other traffic.
const STALE: TimeDelta = TimeDelta::days(1);
const OUT_OF_TOUCH: &str = "the leader does not answer, so pauses and overrides do not pass between \
    it and this standby: unless the broker has an alarm or is lost, give both the same user, with all \
    three permissions on ^queuepace\\.";

/// Without a history, all is learned again.
pub(super) async fn recall(history: &History) -> BTreeMap<String, Knowledge> {
    let since = (Utc::now() - STALE).timestamp();
    history.read(move |reader| reader.learned(since)).await.unwrap_or_default()
}

impl Daemon {
    pub(super) fn reload(&mut self, outcome: Result<Settings, String>) {
        self.refusal = outcome.as_ref().err().map(|why| format!("the old settings stay: {why}"));
        if let Ok(settings) = outcome {
            self.settings.send_replace(settings.into());
            self.direct_reports();
            self.shared.journal.record(Event::new(
                Kind::Settings,
                None,
                "the settings are reloaded",
            ));
        }
    }

    pub(super) fn direct_reports(&self) {
        let (settings, journal) = (self.settings.borrow(), &self.shared.journal);
        journal.history.keep(settings.keep);
        // A dry run wakes nobody.
        journal.send_to(if self.shared.dry_run { &[] } else { &settings.alerts.webhooks });
    }

    /// The reply waits until the hold is on the disk.
    pub(super) fn hold(
        &mut self,
        pool: String,
        hold: Option<Hold>,
        reply: oneshot::Sender<Result<Receipt, Denial>>,
    ) {
        if let Err(denial) = self.check(&pool, hold) {
            return drop(reply.send(Err(denial)));
        }
        if hold != self.holds.of(&pool) {
            self.heed(&pool, hold);
        }
        self.holds.set(self.now(), &pool, hold);
        let unheard = self.shared.election.is_out_of_touch().then(|| OUT_OF_TOUCH.into());
        let done = move |unsaved: Option<String>| {
            drop(reply.send(Ok(Receipt { pool, hold, warning: unheard.or(unsaved) })));
        };
        self.memo.save(self.to_memo(), done);
    }

    pub(super) fn hear(&mut self, news: News) {
        match news {
            News::Holds(theirs) => self.merge(theirs),
            News::Push(push) => drop(self.outside.feeds.push(push)),
            News::Unled(pools) => self.unled = pools,
        }
    }

    fn merge(&mut self, theirs: Book) {
        let changes = self.holds.merge(self.now(), theirs);
        changes.iter().for_each(|(pool, hold)| self.heed(pool, *hold));
        if !changes.is_empty() {
            self.save_memo();
        }
    }

    fn heed(&self, name: &str, hold: Option<Hold>) {
        let pauses = hold.is_some_and(|hold| hold.workers.is_none());
        self.pools.get(name).filter(|_| pauses).inspect(|pool| pool.pause());
        let text = hold.map_or("resumed".into(), |hold| hold.to_string());
        self.shared.journal.record(Event::new(Kind::Operator, Some(name), text));
    }

    fn check(&self, name: &str, hold: Option<Hold>) -> Result<(), Denial> {
        let pool = self.pools.get(name).ok_or_else(|| Denial::NoPool(name.into()))?;
        let max = pool.max().min(self.settings.borrow().max_workers.unwrap_or(u32::MAX));
        match hold {
            Some(Hold { workers: Some(count), above_max: false, .. }) if count > max => {
                Err(Denial::Wrong(format!(
                    "{count} is above the maximum of {max}: ask for fewer, or add --above-max \
                     (`above_max` in the API)"
                )))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn end_holds(&mut self, now: Now) {
        for pool in self.holds.expire(now.time) {
            let event = Event::new(Kind::Operator, Some(&pool), "resumed, as the time is up");
            self.shared.journal.record(event);
            self.save_memo();
        }
    }

    pub(super) fn note_role(&mut self) {
        let (election, journal) = (&self.shared.election, &self.shared.journal);
        let (before, role) = (self.role, election.role());
        self.role = role;
        journal.mute(self.shared.stands_by());
        let text = match role.filter(|_| role != before) {
            Some(Role::Leader) if before == Some(Role::Standby) => match self.out_of_touch {
                true => "this instance takes over, without the last leader's pauses and overrides",
                false => "this instance takes over",
            }
            .into(),
            Some(role @ Role::Standby) => role.to_string(),
            _ => return self.out_of_touch = election.is_out_of_touch(),
        };
        journal.record(Event::new(Kind::Leader, None, text));
    }

    fn problems(&self) -> impl Iterator<Item = String> {
        let lockless = self.role.filter(|role| matches!(role, Role::Alone | Role::CutOff));
        let unled = self.unled.first().filter(|_| self.shared.stands_by()).map(|pool| {
            format!(
                "nobody scales pool `{pool}`, as the leader of project `{}` lacks it: give both \
                 instances the same settings or, if they are unrelated, one another `project`",
                self.shared.project
            )
        });
        (self.refusal.clone().into_iter())
            .chain(unled)
            .chain(lockless.map(|role| role.to_string()))
            .chain(self.out_of_touch.then(|| OUT_OF_TOUCH.into()))
            .chain(self.shared.journal.problems())
            .chain(self.memo.problem())
            .chain(self.roster.problems())
    }

    /// Follows each round.
    pub(super) fn keep_up(&mut self, now: Now) {
        let labels = self.label_problems.iter().cloned().map(Warning::Labels);
        let warnings = labels.chain(self.problems().map(Warning::Upkeep)).collect();
        self.notices.update(&self.shared.journal, None, warnings);
        // The rest looks at every pool, and there may be many brokers with rounds.
        if now.time - self.kept_up < UPKEEP {
            return;
        }
        self.kept_up = now.time;
        let (alerts, drained) = (self.sound_alarms(now), self.roster.reap());
        drained.iter().for_each(|pool| self.holds.set(now, pool, None));
        let due = now.time - self.saved >= SAVING;
        if !alerts.is_empty() || !drained.is_empty() || due && self.memo.problem().is_some() {
            self.save_memo();
        }
        alerts.into_iter().for_each(|event| self.shared.journal.record(event));
        if due {
            self.save_knowledge();
            self.saved = now.time;
        }
    }

    fn sound_alarms(&mut self, now: Now) -> Vec<Event> {
        let of_pools = self.pools.iter().flat_map(|(name, pool)| {
            let broker_lost = self.brokers.is_lost(&pool.settings.broker);
            let signs = Alert::ALL.map(|alert| (alert, pool.sign(alert, broker_lost)));
            let amiss = signs.into_iter().filter(|(_, sign)| !matches!(sign, Sign::Fine));
            amiss.map(|(alert, sign)| ((Some(name.clone()), alert), sign))
        });
        let of_broker =
            self.brokers.outage().map(|cause| ((None, Alert::MetricsLost), Sign::Trouble(cause)));
        let after = self.settings.borrow().alerts.after.as_secs_f64();
        self.alarms.update(now.time, after, of_pools.chain(of_broker).collect())
    }

    fn to_memo(&self) -> Memo {
        let alerts = self.alarms.on().cloned().collect();
        Memo { holds: self.holds.book.borrow().clone(), pools: self.roster.entries.clone(), alerts }
    }

    pub(super) fn save_memo(&self) {
        self.memo.save(self.to_memo(), drop);
    }

    fn save_knowledge(&self) {
        let at = Utc::now().timestamp();
        for (name, pool) in &self.pools {
            let Ok(json) = serde_json::to_string(&pool.knowledge()) else { continue };
            self.shared.journal.store(Record::Learned { pool: name.clone(), at, json });
        }
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.save_knowledge();
    }
}
