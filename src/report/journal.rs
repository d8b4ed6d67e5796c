use std::sync::{
    Arc, Mutex,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use itertools::Itertools;

use super::{
    History,
    webhook::{Outbox, Unsent, tag},
};
use crate::{
    config::Webhook,
    model::{Event, HistoryRecord},
};

/// Hands each event to the log, the history and the webhooks, and waits for none of them.
pub struct Journal {
    pub history: Arc<History>,
    project: String,
    outboxes: Mutex<Vec<Outbox>>,
    muted: AtomicBool,
}

impl Journal {
    pub fn new(project: &str, history: Arc<History>) -> Self {
        Self { history, project: project.into(), outboxes: Mutex::default(), muted: false.into() }
    }

    pub fn record(&self, event: Event) {
        event.log();
        if !self.muted.load(Relaxed) {
            self.outboxes().iter().for_each(|outbox| outbox.offer(&event));
        }
        self.store(HistoryRecord::Event(event.into()));
    }

    pub fn store(&self, record: HistoryRecord) {
        if !self.muted.load(Relaxed) {
            self.history.write(record);
        }
    }

    /// Keeps to the log. A standby would tell all twice, and may share the leader's database.
    pub fn mute(&self, muted: bool) {
        self.muted.store(muted, Relaxed);
    }

    /// A webhook that stays keeps its part of `unsent`. A new one gets the parts of those that are
    /// gone, as it may be one of them with its address mended.
    pub fn send_to(&self, webhooks: &[Webhook], unsent: Unsent) {
        let tags = webhooks.iter().map(tag).collect_vec();
        let (kept, gone): (Unsent, Unsent) =
            unsent.into_iter().partition(|it| tags.contains(&it.0));
        let orphans = gone.into_iter().flat_map(|(_, events)| events);
        let orphans = orphans.sorted_by_key(|event| event.at).dedup().collect_vec();
        let mut outboxes = self.outboxes();
        let mut before = std::mem::take(&mut *outboxes);
        outboxes.extend(webhooks.iter().zip(tags).map(|(webhook, tag)| {
            let due = kept.iter().find(|it| it.0 == tag).map_or(&orphans, |(_, events)| events);
            match before.iter().position(|outbox| outbox.webhook == *webhook) {
                Some(index) => before.swap_remove(index),
                None => Outbox::open(webhook.clone(), self.project.clone(), due),
            }
        }));
    }

    pub fn unsent(&self) -> Unsent {
        self.outboxes().iter().map(Outbox::unsent).collect()
    }

    /// What keeps events from being stored or delivered.
    pub fn problems(&self) -> Vec<String> {
        let outboxes = self.outboxes();
        let of_webhooks = outboxes.iter().zip(1..).filter_map(|(outbox, number)| {
            let cause = outbox.problem()?;
            Some(format!("alerts do not reach webhook {number}, which {cause}: check its url"))
        });
        let of_history = self.history.problem().filter(|_| !self.muted.load(Relaxed));
        of_history.into_iter().chain(of_webhooks).collect()
    }

    fn outboxes(&self) -> std::sync::MutexGuard<'_, Vec<Outbox>> {
        self.outboxes.lock().expect("nothing panics while it holds the lock")
    }
}
