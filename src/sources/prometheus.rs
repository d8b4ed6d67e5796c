//! One number from a PromQL query.

use std::time::Duration;

use anyhow::Result;
use reqwest::StatusCode;
use serde_json::Value;

use crate::{
    config::Query,
    limits::QUERY_RESPONSE,
    net::{self, HttpClient, Route, explain_tls_error},
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Prometheus {
    client: HttpClient,
    query: Query,
}

impl Prometheus {
    pub fn new(mut query: Query) -> Self {
        query.server.login.take_if(|_| query.token.is_some());
        Self {
            client: HttpClient::new(&query.tls, Route::to(&query.server.url), REQUEST_TIMEOUT),
            query,
        }
    }

    /// An error has the cause and the remedy.
    pub async fn ask(&self) -> Result<f64, String> {
        let place = &self.query.server;
        let (status, body) = self.fetch().await.map_err(|error| {
            let cause = error.root_cause();
            match explain_tls_error(error.as_ref(), ["its tls.ca", "its tls.cert"]) {
                Some(fault) => format!("cannot ask Prometheus at {place}, as {fault}"),
                None => {
                    format!("cannot ask Prometheus at {place} ({cause}): check its url and query")
                }
            }
        })?;
        let answer = serde_json::from_str::<Value>(&body).unwrap_or_default();
        match (answer["status"].as_str(), answer["error"].as_str()) {
            (Some("success"), _) => number(&answer["data"]),
            // Only Prometheus is quoted: another server may repeat the request, with its login.
            (Some("error"), Some(error)) if answer["errorType"].is_string() => {
                Err(format!("Prometheus refuses the query ({error:.200}): correct it"))
            }
            _ => Err(format!(
                "{place} does not answer as Prometheus does ({status}): check its url and login"
            )),
        }
    }

    async fn fetch(&self) -> Result<(StatusCode, String)> {
        let Query { server, token, text, .. } = &self.query;
        let request = |client: &reqwest::Client| {
            let request = server.get(client, &["api", "v1", "query"]).query(&[("query", text)]);
            token.iter().fold(request, |request, token| request.bearer_auth(token.expose()))
        };
        let response = self.client.send(request).await?;
        Ok((response.status(), net::read_body(response, QUERY_RESPONSE).await?))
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
