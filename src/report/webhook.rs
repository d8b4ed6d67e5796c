//! Delivers alerts to one webhook, in order. Its address is a secret, so no message has any of it.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use reqwest::StatusCode;
use serde_json::{Value, json};
use tokio::{
    sync::{broadcast, broadcast::error::RecvError, watch},
    time::sleep,
};

use super::{Event, Kind};
use crate::{
    config::{Form, Webhook},
    net::{Client, Route, tls_fault},
};

/// Beyond this many undelivered events, the oldest are dropped.
const WAITING: usize = 1024;
const DEADLINE: Duration = Duration::from_secs(10);
const RETRIES: ExponentialBuilder = ExponentialBuilder::new()
    .with_jitter()
    .with_max_delay(Duration::from_secs(30))
    .with_total_delay(Some(Duration::from_hours(1)))
    .without_max_times();

pub(super) struct Outbox {
    pub webhook: Webhook,
    events: broadcast::Sender<Box<Event>>,
    problem: watch::Receiver<Option<String>>,
}

struct Failure {
    cause: String,
    may_pass: bool,
}

impl Outbox {
    pub fn open(webhook: Webhook, project: String) -> Self {
        let (events, waiting) = broadcast::channel(WAITING);
        let (tell, problem) = watch::channel(None);
        tokio::spawn(deliver(webhook.clone(), project, waiting, tell));
        Self { webhook, events, problem }
    }

    pub fn offer(&self, event: &Event) {
        if matches!(event.kind, Kind::Alert | Kind::AlertOver)
            || event.kind == Kind::Scale && self.webhook.scaling
        {
            self.events.send(event.clone().into()).ok();
        }
    }

    pub fn problem(&self) -> Option<String> {
        self.problem.borrow().clone()
    }
}

async fn deliver(
    webhook: Webhook,
    project: String,
    mut waiting: broadcast::Receiver<Box<Event>>,
    problem: watch::Sender<Option<String>>,
) {
    let route = webhook.url.expose().parse().map_or(Route::Usual, |url| Route::to(&url));
    let client = Client::new(&webhook.tls, route, DEADLINE);
    while !problem.is_closed() {
        let body = match waiting.recv().await {
            Ok(event) => body(webhook.form, &project, &event),
            Err(RecvError::Closed) => return,
            Err(RecvError::Lagged(count)) => {
                tracing::warn!("{count} events were dropped, as a webhook did not take them");
                continue;
            }
        };
        let mut pauses = RETRIES.build();
        loop {
            let failure = post(&client, &webhook, &body).await.err();
            let again = failure.as_ref().is_some_and(|failure| failure.may_pass);
            let wanted = problem.send(failure.map(|failure| failure.cause)).is_ok();
            let Some(pause) = pauses.next().filter(|_| again && wanted) else { break };
            sleep(pause).await;
        }
    }
}

async fn post(client: &Client, webhook: &Webhook, body: &Value) -> Result<(), Failure> {
    let answer = client.send(|client| client.post(webhook.url.expose()).json(body)).await;
    match answer.map(|answer| answer.status()) {
        Ok(status) if status.is_success() => Ok(()),
        Ok(status) => Err(Failure {
            cause: format!("answers {status}"),
            may_pass: status.is_server_error()
                || [StatusCode::REQUEST_TIMEOUT, StatusCode::TOO_MANY_REQUESTS].contains(&status),
        }),
        Err(error) => {
            let cause = match tls_fault(error.as_ref(), ["its tls.ca", "its tls.cert"]) {
                Some(fault) => format!("cannot be reached, as {fault}"),
                None if error.downcast_ref().is_some_and(reqwest::Error::is_timeout) => {
                    "does not answer".into()
                }
                None => "cannot be reached".into(),
            };
            Err(Failure { cause, may_pass: true })
        }
    }
}

fn body(form: Form, project: &str, event: &Event) -> Value {
    let place = event.pool.as_ref().map_or(project.into(), |pool| format!("{project}/{pool}"));
    let change = event.from.zip(event.to).map(|(from, to)| format!("{from} → {to} workers: "));
    let text = format!("{place}: {}{}", change.unwrap_or_default(), event.text());
    match form {
        Form::Json => {
            let mut body = json!(event);
            body["id"] = event.at.timestamp_micros().to_string().into();
            (body["project"], body["text"]) = (project.into(), text.into());
            body
        }
        Form::Slack => {
            let sign = match event.kind {
                Kind::Alert => "🔴",
                Kind::AlertOver => "🟢",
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
        let event = Event::new(Kind::Alert, Some("<!channel>"), "workers fail");
        let body = body(Form::Slack, "a&b", &event);
        assert_eq!(body["text"], "🔴 a&amp;b/&lt;!channel&gt;: workers fail");
    }
}
