//! One of the broker's HTTP APIs, at whichever of its possible addresses answers.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use anyhow::{Error, Result, anyhow};
use itertools::Itertools;
use reqwest::StatusCode;

use super::{amqp::DEADLINE, connect::TLS_KEYS};
use crate::{
    config::Endpoint,
    limits::BROKER_ANSWER,
    net::{self, Client, Route, Tls, tls_fault},
};

#[derive(Clone)]
pub(super) struct Api {
    name: &'static str,
    /// What to do when it does not answer, and when it refuses the login.
    remedies: [&'static str; 2],
    client: Client,
    pub endpoints: Arc<[Endpoint]>,
    /// The one that answered last.
    preferred: Arc<AtomicUsize>,
}

impl Api {
    pub fn new(
        name: &'static str,
        remedies: [&'static str; 2],
        tls: &Tls,
        endpoints: &[Endpoint],
    ) -> Self {
        // AMQP takes no proxy either, and one that is meant for the internet would see the login.
        let client = Client::new(tls, Route::Direct, DEADLINE);
        Self { name, remedies, client, endpoints: endpoints.into(), preferred: Arc::default() }
    }

    /// Fetches and parses a resource; `parse` gets `None` for one that does not exist.
    pub async fn get<T>(
        &self,
        path: &[&str],
        query: &[(&str, &str)],
        parse: impl Fn(Option<&str>) -> Result<T>,
    ) -> Result<T> {
        let (count, first) = (self.endpoints.len(), self.preferred.load(Relaxed));
        let mut failures = Vec::new();
        for index in (0..count).map(|step| (first + step) % count) {
            // A caller that gives up on a hanging node must not begin with it again.
            if count > 1 && index != first {
                self.preferred.store(index, Relaxed);
            }
            match self.fetch(index, path, query).await.and_then(|body| parse(body.as_deref())) {
                Ok(value) => return Ok(value),
                Err(error) => failures.push((index, error)),
            }
        }
        Err(self.explain(failures))
    }

    /// One message for what went wrong at each of these addresses.
    pub fn explain(&self, mut failures: Vec<(usize, Error)>) -> Error {
        if failures.is_empty() {
            return anyhow!("the {} is switched off", self.name);
        }
        failures.sort_by_key(|(index, _)| *index);
        let refused = failures.iter().any(|(_, error)| is_refusal(error));
        let remedy = self.remedies[usize::from(refused)];
        let tls = failures.iter().find_map(|(index, error)| {
            Some((&self.endpoints[*index], tls_fault(error.as_ref(), TLS_KEYS)?))
        });
        let places = (failures.iter())
            .map(|(index, error)| format!("{} ({})", self.endpoints[*index], error.root_cause()));
        let error = match tls {
            Some((place, fault)) => anyhow!("cannot read the {} at {place}, as {fault}", self.name),
            None => anyhow!("cannot read the {} at {}: {remedy}", self.name, places.format(" or ")),
        };
        if refused { anyhow!(StatusCode::UNAUTHORIZED).context(error) } else { error }
    }

    pub async fn fetch(
        &self,
        index: usize,
        path: &[&str],
        query: &[(&str, &str)],
    ) -> Result<Option<String>> {
        let endpoint = &self.endpoints[index];
        let request = |client: &reqwest::Client| endpoint.get(client, path).query(query);
        let response = self.client.send(request).await?;
        let is_json = (response.headers().get("content-type"))
            .is_some_and(|kind| kind.as_bytes().starts_with(b"application/json"));
        let status = response.status();
        let body = net::text(response, BROKER_ANSWER);
        match status {
            StatusCode::OK => Ok(Some(body.await?)),
            // A health check that fails says why.
            StatusCode::SERVICE_UNAVAILABLE if is_json => Ok(Some(body.await?)),
            // Any web server says 404, but only the API says it in JSON.
            StatusCode::NOT_FOUND if is_json => Ok(None),
            // Queues were deleted since the page before.
            StatusCode::BAD_REQUEST if body.await?.contains("page_out_of_range") => Ok(None),
            status => Err(anyhow!(status)),
        }
    }
}

pub(super) fn is_refusal(error: &Error) -> bool {
    error.downcast_ref() == Some(&StatusCode::UNAUTHORIZED)
}
