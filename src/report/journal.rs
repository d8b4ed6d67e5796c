use std::sync::{Arc, Mutex};

use super::{Event, History, Record, webhook::Outbox};
use crate::config::Webhook;

/// Hands each event to the log, the history and the webhooks, and waits for none of them.
pub struct Journal {
    pub history: Arc<History>,
    project: String,
    outboxes: Mutex<Vec<Outbox>>,
}

impl Journal {
    pub fn new(project: &str, history: Arc<History>) -> Self {
        Self { history, project: project.into(), outboxes: Mutex::default() }
    }

    pub fn record(&self, event: Event) {
        event.log();
        self.outboxes().iter().for_each(|outbox| outbox.offer(&event));
        self.history.write(Record::Event(event.into()));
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
        self.history.problem().into_iter().chain(of_webhooks).collect()
    }

    fn outboxes(&self) -> std::sync::MutexGuard<'_, Vec<Outbox>> {
        self.outboxes.lock().expect("nothing panics while it holds the lock")
    }
}
