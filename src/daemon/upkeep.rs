//! What the loop does besides scaling: alerts, new settings, and all that outlasts a restart.

use std::collections::BTreeMap;

use chrono::{TimeDelta, Utc};

use super::{Daemon, alarms::Sign, memo::Memo, pool::Knowledge};
use crate::{
    config::Settings,
    model::{Alert, Event, EventKind, HistoryRecord},
    model::{Now, Seconds, Warning},
    report::{History, Unsent},
};

const UPKEEP: Seconds = 0.9;
const SAVING: Seconds = 60.0;
/// What was learned longer ago may be of other workers and other traffic.
const STALE: TimeDelta = TimeDelta::days(1);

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
            self.direct_reports(self.shared.journal.unsent());
            self.shared.journal.record(Event::new(
                EventKind::Settings,
                None,
                "the settings are reloaded",
            ));
        }
    }

    pub(super) fn direct_reports(&self, unsent: Unsent) {
        let (settings, journal) = (self.settings.borrow(), &self.shared.journal);
        journal.history.keep(settings.keep);
        // A dry run wakes nobody.
        journal.send_to(if self.shared.dry_run { &[] } else { &settings.alerts.webhooks }, unsent);
    }

    fn problems(&self) -> impl Iterator<Item = String> {
        (self.refusal.clone().into_iter())
            .chain(self.peers.problems())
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
        let changed = !alerts.is_empty() || !drained.is_empty();
        // First, so that no alert is saved as on without being saved as unsent.
        alerts.into_iter().for_each(|event| self.shared.journal.record(event));
        if changed || self.has_unsaved_events() || due && self.memo.problem().is_some() {
            self.save_memo();
        }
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

    pub(super) fn to_memo(&self) -> Memo {
        let alerts = self.alarms.on().cloned().collect();
        let (holds, pools) = (self.holds.book.borrow().clone(), self.roster.entries.clone());
        Memo { holds, pools, alerts, unsent: self.shared.journal.unsent() }
    }

    fn has_unsaved_events(&self) -> bool {
        !self.memo.has(&self.shared.journal.unsent())
    }

    pub(super) fn save_memo(&self) {
        self.memo.save(self.to_memo(), drop);
    }

    fn save_knowledge(&self) {
        let at = Utc::now().timestamp();
        for (name, pool) in &self.pools {
            let Ok(json) = serde_json::to_string(&pool.knowledge()) else { continue };
            self.shared.journal.store(HistoryRecord::Learned { pool: name.clone(), at, json });
        }
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if self.has_unsaved_events() {
            self.memo.save_now(self.to_memo());
        }
        self.save_knowledge();
    }
}
