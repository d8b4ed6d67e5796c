//! One number from a PromQL query.

use anyhow::Result;
use reqwest::{Client, StatusCode};
use serde_json::Value;

use crate::config::Query;

#[derive(Clone)]
pub struct Prometheus(Client);

impl Prometheus {
    pub fn new() -> Result<Self> {
        crate::broker::client().map(Self)
    }

    /// An error has the cause and the remedy.
    pub async fn ask(&self, query: &Query) -> Result<f64, String> {
        let url = &query.server.url;
        let place = format!("{}{}", url.origin().ascii_serialization(), url.path());
        let (status, body) = self.fetch(query).await.map_err(|error| {
            format!("cannot ask Prometheus at {place} ({}): check its url", error.root_cause())
        })?;
        let answer = serde_json::from_str::<Value>(&body).unwrap_or_default();
        match (answer["status"].as_str(), answer["error"].as_str()) {
            (Some("success"), _) => number(&answer["data"]),
            (Some("error"), Some(error)) => {
                Err(format!("Prometheus refuses the query ({error:.200}): correct it"))
            }
            _ => Err(format!(
                "{place} does not answer as Prometheus does ({status}): check its url and login"
            )),
        }
    }

    async fn fetch(&self, query: &Query) -> Result<(StatusCode, String)> {
        let url = query.server.below(&["api", "v1", "query"]);
        let mut request = self.0.get(url).query(&[("query", &query.text)]);
        if let Some(token) = &query.token {
            request = request.bearer_auth(token.expose());
        } else if let Some(login) = &query.server.login {
            request = request.basic_auth(&login.user, Some(login.password.expose()));
        }
        let response = request.send().await?;
        Ok((response.status(), response.text().await?))
    }
}

fn number(data: &Value) -> Result<f64, String> {
    let result = data["result"].as_array().map_or(&[][..], Vec::as_slice);
    let value = match (data["resultType"].as_str(), result) {
        (Some("scalar"), [_, value]) => value,
        (Some("vector"), [series]) => &series["value"][1],
        (Some("vector"), []) => {
            return Err("the query returns nothing: check its names and labels, \
                        or add `or vector(0)` if nothing means zero"
                .into());
        }
        (Some("vector"), _) => {
            return Err("the query returns several series: wrap it in sum() or max()".into());
        }
        _ => &Value::Null,
    };
    match value.as_str().and_then(|text| text.parse::<f64>().ok()) {
        Some(value) if value.is_finite() => Ok(value),
        Some(value) => Err(format!("the query returns {value}: check it for a division by zero")),
        None => {
            Err("the query returns no single number: wrap a range in rate() or the like".into())
        }
    }
}
