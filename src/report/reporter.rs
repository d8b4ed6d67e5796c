//! Hands events and records to the log, the history and the webhooks, and waits for none of them.

use std::sync::Arc;

use itertools::Itertools;

use super::{
    History,
    webhook::{Outbox, UndeliveredEvents, fingerprint},
};
use crate::{
    config::Webhook,
    model::{Event, EventKind, HistoryRecord},
};

pub struct Reporter {
    pub history: Arc<History>,
    project: String,
    outboxes: Vec<Outbox>,
}

impl Reporter {
    pub fn new(project: &str, history: Arc<History>) -> Self {
        Self { history, project: project.into(), outboxes: Vec::new() }
    }

    /// Logs the events and, if `notify` is set, offers them to the webhooks.
    pub fn report(&self, events: &[Event], notify: bool, records: Vec<HistoryRecord>) {
        for event in events {
            log(event);
            if notify {
                self.outboxes.iter().for_each(|outbox| outbox.offer(event));
            }
        }
        for record in records {
            self.history.write(record);
        }
    }

    /// A webhook that stays keeps its undelivered events. A new one gets those of the webhooks that
    /// are gone, because it may be one of them with a corrected address.
    pub fn set_webhooks(&mut self, webhooks: &[Webhook], undelivered: UndeliveredEvents) {
        let fingerprints = webhooks.iter().map(fingerprint).collect_vec();
        let orphaned = undelivered
            .iter()
            .filter(|(owner, _)| !fingerprints.contains(owner))
            .flat_map(|(_, events)| events.iter().cloned())
            .sorted_by_key(|event| event.at)
            .dedup()
            .collect_vec();
        let mut previous = std::mem::take(&mut self.outboxes);
        for (webhook, fingerprint) in webhooks.iter().zip(fingerprints) {
            if let Some(index) = previous.iter().position(|outbox| outbox.webhook == *webhook) {
                self.outboxes.push(previous.swap_remove(index));
                continue;
            }
            let own = undelivered.iter().find(|(owner, _)| *owner == fingerprint);
            let events = own.map_or(&orphaned, |(_, events)| events);
            self.outboxes.push(Outbox::open(webhook.clone(), self.project.clone(), events));
        }
    }

    pub fn undelivered(&self) -> UndeliveredEvents {
        let of = |outbox: &Outbox| (fingerprint(&outbox.webhook), outbox.undelivered());
        self.outboxes.iter().map(of).collect()
    }

    pub fn webhook_problems(&self) -> impl Iterator<Item = String> {
        self.outboxes.iter().zip(1..).filter_map(|(outbox, number)| {
            let cause = outbox.problem()?;
            Some(format!("alerts do not reach webhook {number}, which {cause}: check its url"))
        })
    }
}

fn log(event: &Event) {
    let pool = event.pool.as_deref();
    let text = event.text();
    match event.kind {
        EventKind::Warning | EventKind::Alert | EventKind::Exit => tracing::warn!(pool, "{text}"),
        EventKind::WarningOver => tracing::info!(pool, "over: {text}"),
        _ => tracing::info!(pool, from = event.from, to = event.to, "{text}"),
    }
}
