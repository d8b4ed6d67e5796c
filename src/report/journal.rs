use std::sync::{
    Arc, Mutex,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use super::{Event, History, Record, webhook::Outbox};
use crate::config::Webhook;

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
        self.store(Record::Event(event.into()));
    }

    pub fn store(&self, record: Record) {
        if !self.muted.load(Relaxed) {
            self.history.write(record);
        }
    }

    /// Keeps to the log. A standby would tell all twice, and may share the leader's database.
    pub fn mute(&self, muted: bool) {
        self.muted.store(muted, Relaxed);
    }

    /// A webhook that stays keeps what it has yet to deliver.
    pub fn send_to(&self, webhooks: &[Webhook]) {
        let mut outboxes = self.outboxes();
        let mut before = std::mem::take(&mut *outboxes);
        outboxes.extend(webhooks.iter().map(|webhook| {
            match before.iter().position(|outbox| outbox.webhook == *webhook) {
                Some(index) => before.swap_remove(index),
                None => Outbox::open(webhook.clone(), self.project.clone()),
            }
        }));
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
