//! The settings for alerts, webhooks and the retention of the history.

use std::{path::Path, time::Duration};

use schemars::JsonSchema;
use serde::Deserialize;
use url::Url;

use super::{
    problem::{Problem, Within},
    tls::TlsKeys,
    values::{Parse, Secret, Text, one_of},
};
use crate::net::Tls;

const DEFAULT_ALERT_DELAY: Duration = Duration::from_secs(30);
const DEFAULT_RETENTION: Duration = Duration::from_hours(30 * 24);
const MIN_RETENTION: Duration = Duration::from_hours(1);

#[derive(Clone, Debug, PartialEq)]
pub struct Alerts {
    /// How long a condition must last before its alert fires.
    pub after: Duration,
    pub webhooks: Vec<Webhook>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Webhook {
    pub url: Secret,
    pub form: WebhookFormat,
    /// Whether the webhook also receives every scaling event.
    pub scaling: bool,
    pub tls: Tls,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WebhookFormat {
    Json,
    Slack,
}

/// Alerts for a missed SLA, a pool at its maximum, lost metrics and failing workers.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct AlertKeys {
    /// How long trouble must last before its alert begins. Default: 30s.
    after: Option<Text<Duration>>,
    #[serde(default)]
    webhook: Vec<WebhookKeys>,
}

/// An address that gets a POST when an alert begins and when it is over.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct WebhookKeys {
    url: Secret,
    /// "json" or "slack". Default: json.
    format: Option<Text<WebhookFormat>>,
    /// Sends each change of a count too. Default: false.
    scaling: Option<Text<bool>>,
    #[serde(default)]
    tls: TlsKeys,
}

/// The record of events and metrics in the state folder.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct HistoryKeys {
    /// How long it is kept. Default: 30d.
    keep: Option<Text<Duration>>,
}

impl AlertKeys {
    pub fn check(self, folder: &Path) -> Result<Alerts, Problem> {
        let webhooks = (self.webhook.into_iter().enumerate())
            .map(|(index, keys)| keys.check(folder).within(index).within("webhook"));
        let after = self.after.map_or(DEFAULT_ALERT_DELAY, |after| after.0);
        Ok(Alerts { after, webhooks: webhooks.collect::<Result<_, _>>()? })
    }
}

impl WebhookKeys {
    fn check(self, folder: &Path) -> Result<Webhook, Problem> {
        let url = Url::parse(self.url.expose()).ok();
        let url = url.filter(|url| matches!(url.scheme(), "http" | "https")).ok_or_else(|| {
            Problem::at("url", "this is not a web address: begin it with https://")
        })?;
        let tls = self.tls.check(folder, url.scheme() == "https")?;
        let form = self.format.map_or(WebhookFormat::Json, |form| form.0);
        Ok(Webhook { url: self.url, form, scaling: self.scaling == Some(Text(true)), tls })
    }
}

impl HistoryKeys {
    pub fn check(self) -> Result<Duration, Problem> {
        let keep = self.keep.map_or(DEFAULT_RETENTION, |keep| keep.0);
        if keep < MIN_RETENTION {
            return Err(Problem::at("keep", "this is under an hour: write it like 12h or 30d"));
        }
        Ok(keep)
    }
}

impl Parse for WebhookFormat {
    fn parse(text: &str) -> Result<Self, String> {
        one_of(text, &[("json", Self::Json), ("slack", Self::Slack)])
    }
}
