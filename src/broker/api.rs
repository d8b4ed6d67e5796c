//! One of the broker's HTTP APIs, at whichever of its possible addresses answers.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Result, anyhow};
use reqwest::{Client, StatusCode};

use crate::config::Endpoint;

pub(crate) fn client() -> Result<Client> {
    let client = Client::builder().timeout(Duration::from_secs(5));
    // The login must go nowhere but to the address that it was meant for.
    let client = client.redirect(reqwest::redirect::Policy::none());
    // RabbitMQ closes a connection after 5 idle seconds, and a request sent just then would fail.
    let client = client.pool_idle_timeout(Duration::from_secs(2));
    Ok(client.connect_timeout(Duration::from_secs(2)).build()?)
}

#[derive(Clone)]
pub(super) struct Api {
    name: &'static str,
    /// What to do when it does not answer, and when it refuses the login.
    remedies: [&'static str; 2],
    client: Client,
    endpoints: Arc<[Endpoint]>,
    /// The one that answered last.
    preferred: Arc<AtomicUsize>,
}

impl Api {
    pub fn new(
        name: &'static str,
        remedies: [&'static str; 2],
        client: Client,
        endpoints: &[Endpoint],
    ) -> Self {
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
        let (mut failures, mut refused) = (Vec::new(), false);
        for index in (0..count).map(|step| (first + step) % count) {
            let endpoint = &self.endpoints[index];
            match self.fetch(endpoint, path, query).await.and_then(|body| parse(body.as_deref())) {
                Ok(value) => {
                    self.preferred.store(index, Relaxed);
                    return Ok(value);
                }
                Err(error) => {
                    refused |= error.downcast_ref() == Some(&StatusCode::UNAUTHORIZED);
                    failures.push(format!("{} ({})", endpoint.url, error.root_cause()));
                }
            }
        }
        let (name, remedy) = (self.name, self.remedies[usize::from(refused)]);
        Err(match count {
            0 => anyhow!("the {name} is switched off"),
            _ => anyhow!("cannot read the {name} at {}: {remedy}", failures.join(" or ")),
        })
    }

    async fn fetch(
        &self,
        endpoint: &Endpoint,
        path: &[&str],
        query: &[(&str, &str)],
    ) -> Result<Option<String>> {
        let mut request = self.client.get(endpoint.below(path)).query(query);
        if let Some(login) = &endpoint.login {
            request = request.basic_auth(&login.user, Some(login.password.expose()));
        }
        let response = request.send().await?;
        let is_json = (response.headers().get("content-type"))
            .is_some_and(|kind| kind.as_bytes().starts_with(b"application/json"));
        match response.status() {
            StatusCode::OK => Ok(Some(response.text().await?)),
            // A health check that fails says why.
            StatusCode::SERVICE_UNAVAILABLE if is_json => Ok(Some(response.text().await?)),
            // Any web server says 404, but only the API says it in JSON.
            StatusCode::NOT_FOUND if is_json => Ok(None),
            status => Err(anyhow!(status)),
        }
    }
}
