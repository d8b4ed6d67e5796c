//! Delivers alerts to one webhook, in order. Its address is a secret, so no message has any of it.

use std::{collections::VecDeque, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use reqwest::StatusCode;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::{sync::watch, time::sleep};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    config::{Webhook, WebhookFormat},
    model::{Event, EventKind},
    net::{HttpClient, Route, explain_tls_error},
    supervisor::Supervisor,
};

/// Beyond this many undelivered events, the oldest are dropped, scale events first.
const MAX_UNDELIVERED: usize = 1024;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const RETRIES: ExponentialBuilder = ExponentialBuilder::new()
    .with_jitter()
    .with_max_delay(Duration::from_secs(30))
    .with_total_delay(Some(Duration::from_hours(1)))
    .without_max_times();

/// The [`fingerprint`] of each webhook, and the events that it has not accepted yet. The state file
/// stores this.
pub type UndeliveredEvents = Vec<(u16, Vec<Event>)>;

/// Tells a few webhooks apart, and is too short to give away anything of an address.
pub(super) fn fingerprint(webhook: &Webhook) -> u16 {
    let digest = Sha256::digest(webhook.url.expose());
    u16::from_be_bytes([digest[0], digest[1]])
}

pub(super) struct Outbox {
    pub webhook: Webhook,
    /// An event stays here until it is delivered or given up.
    events: watch::Sender<VecDeque<Event>>,
    problem: watch::Receiver<Option<String>>,
    _task: AbortOnDropHandle<()>,
}

struct DeliveryFailure {
    cause: String,
    retryable: bool,
}

impl Outbox {
    pub fn open(webhook: Webhook, project: String, undelivered: &[Event]) -> Self {
        let events = watch::Sender::default();
        let (problem_sender, problem) = watch::channel(None);
        let task = tokio::spawn(deliver(webhook.clone(), project, events.clone(), problem_sender));
        let outbox = Self { webhook, events, problem, _task: AbortOnDropHandle::new(task) };
        undelivered.iter().for_each(|event| outbox.offer(event));
        outbox
    }

    pub fn offer(&self, event: &Event) {
        if matches!(event.kind, EventKind::Alert | EventKind::AlertOver)
            || event.kind == EventKind::Scale && self.webhook.scaling
        {
            self.events.send_modify(|events| {
                events.push_back(event.clone());
                if events.len() > MAX_UNDELIVERED {
                    events.remove(
                        events.iter().position(|it| it.kind == EventKind::Scale).unwrap_or(0),
                    );
                    tracing::warn!("an event was dropped, as a webhook did not take it");
                }
            });
        }
    }

    pub fn undelivered(&self) -> Vec<Event> {
        self.events.borrow().iter().cloned().collect()
    }

    pub fn problem(&self) -> Option<String> {
        self.problem.borrow().clone()
    }
}

async fn deliver(
    webhook: Webhook,
    project: String,
    events: watch::Sender<VecDeque<Event>>,
    problem: watch::Sender<Option<String>>,
) {
    let supervisor = Supervisor::new("the delivery to a webhook");
    let route =
        webhook.url.expose().parse().map_or(Route::ProxyFromEnvironment, |url| Route::to(&url));
    let client = HttpClient::new(&webhook.tls, route, REQUEST_TIMEOUT);
    let mut waiting = events.subscribe();
    while let Ok(event) = waiting.wait_for(|all| !all.is_empty()).await.map(|all| all[0].clone()) {
        let mut pauses = RETRIES.build();
        loop {
            let attempt =
                async { post(&client, &webhook, &body(webhook.form, &project, &event)).await };
            let failure = match supervisor.attempt(attempt).await {
                Some(outcome) => outcome.err(),
                None => Some(DeliveryFailure {
                    cause: "cannot be called without a crash (see the log)".into(),
                    retryable: true,
                }),
            };
            let again = failure.as_ref().is_some_and(|failure| failure.retryable);
            problem.send_replace(failure.map(|failure| failure.cause));
            let Some(pause) = pauses.next().filter(|_| again) else { break };
            sleep(pause).await;
        }
        events.send_modify(|events| events.retain(|it| it.at != event.at));
    }
}

async fn post(client: &HttpClient, webhook: &Webhook, body: &Value) -> Result<(), DeliveryFailure> {
    let answer = client.send(|client| client.post(webhook.url.expose()).json(body)).await;
    match answer.map(|answer| answer.status()) {
        Ok(status) if status.is_success() => Ok(()),
        Ok(status) => Err(DeliveryFailure {
            cause: format!("answers {status}"),
            retryable: status.is_server_error()
                || [StatusCode::REQUEST_TIMEOUT, StatusCode::TOO_MANY_REQUESTS].contains(&status),
        }),
        Err(error) => {
            let cause = match explain_tls_error(error.as_ref(), ["its tls.ca", "its tls.cert"]) {
                Some(fault) => format!("cannot be reached, as {fault}"),
                None if error.downcast_ref().is_some_and(reqwest::Error::is_timeout) => {
                    "does not answer".into()
                }
                None => "cannot be reached".into(),
            };
            Err(DeliveryFailure { cause, retryable: true })
        }
    }
}

fn body(form: WebhookFormat, project: &str, event: &Event) -> Value {
    let place = event.pool.as_ref().map_or(project.into(), |pool| format!("{project}/{pool}"));
    let change = event.from.zip(event.to).map(|(from, to)| format!("{from} → {to} workers: "));
    let text = format!("{place}: {}{}", change.unwrap_or_default(), event.text());
    match form {
        WebhookFormat::Json => {
            let mut body = json!(event);
            body["id"] = event.at.timestamp_micros().to_string().into();
            body["project"] = project.into();
            body["text"] = text.into();
            body
        }
        WebhookFormat::Slack => {
            let sign = match event.kind {
                EventKind::Alert => "🔴",
                EventKind::AlertOver => "🟢",
                _ => "🔵",
            };
            // Slack reads these three as the start of a link or a mention.
            let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
            json!({ "text": format!("{sign} {text}"), "mrkdwn": false })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_mention_anyone_in_slack() {
        let event =
            Event::new(Default::default(), EventKind::Alert, Some("<!channel>"), "workers fail");
        let body = body(WebhookFormat::Slack, "a&b", &event);
        assert_eq!(body["text"], "🔴 a&amp;b/&lt;!channel&gt;: workers fail");
    }
}
