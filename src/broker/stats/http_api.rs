//! A client for one of the broker's HTTP APIs, with failover between its endpoints.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::{Error, Result, anyhow};
use itertools::Itertools;
use reqwest::StatusCode;

use crate::{
    broker::amqp::{REQUEST_TIMEOUT, TLS_SETTING_NAMES},
    config::Endpoint,
    limits::BROKER_RESPONSE,
    net::{self, HttpClient, Route, Tls, explain_tls_error},
};

/// How error messages refer to an API, and the fixes that they suggest.
pub struct ApiErrorText {
    pub api_name: &'static str,
    pub unreachable_remedy: &'static str,
    pub unauthorized_remedy: &'static str,
}

pub struct EndpointError {
    pub endpoint_index: usize,
    pub error: Error,
}

pub struct BrokerHttpApi {
    error_text: ApiErrorText,
    client: HttpClient,
    endpoints: Vec<Endpoint>,
    /// The index of the endpoint to try first: the one that was last failed over to.
    preferred_endpoint: AtomicUsize,
}

impl BrokerHttpApi {
    pub fn new(error_text: ApiErrorText, tls: &Tls, endpoints: &[Endpoint]) -> Self {
        // AMQP does not use a proxy either, and a proxy for the internet would see the credentials.
        let client = HttpClient::new(tls, Route::Direct, REQUEST_TIMEOUT);
        Self {
            error_text,
            client,
            endpoints: endpoints.into(),
            preferred_endpoint: AtomicUsize::new(0),
        }
    }

    pub fn endpoint_count(&self) -> usize {
        self.endpoints.len()
    }

    /// Tries each endpoint until one returns a body that `parse` accepts. `parse` is called with
    /// `None` if the resource does not exist.
    pub async fn get<T>(
        &self,
        path: &[&str],
        query: &[(&str, &str)],
        parse: impl Fn(Option<&str>) -> Result<T>,
    ) -> Result<T> {
        let first_index = self.preferred_endpoint.load(Relaxed);
        let mut errors = Vec::new();
        for offset in 0..self.endpoints.len() {
            let endpoint_index = (first_index + offset) % self.endpoints.len();
            // This is stored before the request, so that a caller that times out during the
            // failover does not start with the same hanging node again.
            if offset > 0 {
                self.preferred_endpoint.store(endpoint_index, Relaxed);
            }
            let body = self.get_from(endpoint_index, path, query).await;
            match body.and_then(|body| parse(body.as_deref())) {
                Ok(value) => return Ok(value),
                Err(error) => errors.push(EndpointError { endpoint_index, error }),
            }
        }
        Err(self.combine_errors(errors))
    }

    /// Fetches a resource from one endpoint. Returns `None` if the resource does not exist.
    pub async fn get_from(
        &self,
        endpoint_index: usize,
        path: &[&str],
        query: &[(&str, &str)],
    ) -> Result<Option<String>> {
        let endpoint = &self.endpoints[endpoint_index];
        let request = |client: &reqwest::Client| endpoint.get(client, path).query(query);
        let response = self.client.send(request).await?;
        let content_type = response.headers().get("content-type");
        let is_json =
            content_type.is_some_and(|value| value.as_bytes().starts_with(b"application/json"));
        let status = response.status();
        let body = net::read_body(response, BROKER_RESPONSE);
        match status {
            StatusCode::OK => Ok(Some(body.await?)),
            // A failed health check has the reason in its body.
            StatusCode::SERVICE_UNAVAILABLE if is_json => Ok(Some(body.await?)),
            // A 404 that is not JSON comes from some other web server, not from the API.
            StatusCode::NOT_FOUND if is_json => Ok(None),
            // Queues have been deleted since the previous page was fetched.
            StatusCode::BAD_REQUEST if body.await?.contains("page_out_of_range") => Ok(None),
            status => Err(anyhow!(status)),
        }
    }

    /// Builds one error, with a remedy, from the errors of all endpoints that were tried.
    pub fn combine_errors(&self, mut errors: Vec<EndpointError>) -> Error {
        let ApiErrorText { api_name, unreachable_remedy, unauthorized_remedy } = self.error_text;
        if errors.is_empty() {
            return anyhow!("the {api_name} is switched off");
        }
        errors.sort_by_key(|failed| failed.endpoint_index);
        let unauthorized = errors.iter().any(|failed| is_unauthorized(&failed.error));
        let tls_error = errors.iter().find_map(|failed| {
            let endpoint = &self.endpoints[failed.endpoint_index];
            let fault = explain_tls_error(failed.error.as_ref(), TLS_SETTING_NAMES)?;
            Some(anyhow!("cannot read the {api_name} at {endpoint}, as {fault}"))
        });
        let error = tls_error.unwrap_or_else(|| {
            let causes = errors.iter().map(|failed| {
                format!("{} ({})", self.endpoints[failed.endpoint_index], failed.error.root_cause())
            });
            let remedy = if unauthorized { unauthorized_remedy } else { unreachable_remedy };
            anyhow!("cannot read the {api_name} at {}: {remedy}", causes.format(" or "))
        });
        // The status stays in the error chain, where `is_unauthorized` finds it.
        if unauthorized { anyhow!(StatusCode::UNAUTHORIZED).context(error) } else { error }
    }
}

pub fn is_unauthorized(error: &Error) -> bool {
    error.downcast_ref() == Some(&StatusCode::UNAUTHORIZED)
}
