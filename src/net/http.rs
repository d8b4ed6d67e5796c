//! An HTTP client with a deadline, and answers of a bounded size.

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use anyhow::{Result, anyhow, ensure};
use bytesize::ByteSize;
use reqwest::{RequestBuilder, Response, redirect::Policy};
use url::{Host, Url};

use super::Tls;

#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Direct,
    /// Through a proxy, if `HTTPS_PROXY` and the like ask for one.
    Usual,
}

impl Route {
    /// A proxy cannot reach our own host, and would be shown the login.
    pub fn to(url: &Url) -> Self {
        if is_loopback(url) { Self::Direct } else { Self::Usual }
    }
}

fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback() || address.is_unspecified(),
        Some(Host::Ipv6(address)) => address.is_loopback() || address.is_unspecified(),
        name => name == Some(Host::Domain("localhost")),
    }
}

#[derive(Clone)]
pub struct Client {
    tls: Tls,
    route: Route,
    deadline: Duration,
    /// Made anew after a failure, in case the certificates have been renewed.
    made: Arc<Mutex<Option<reqwest::Client>>>,
}

impl Client {
    pub fn new(tls: &Tls, route: Route, deadline: Duration) -> Self {
        Self { tls: tls.clone(), route, deadline, made: Arc::default() }
    }

    /// No error has the URL in it.
    pub async fn send(
        &self,
        request: impl FnOnce(&reqwest::Client) -> RequestBuilder,
    ) -> Result<Response> {
        let response = request(&self.client()?).send().await;
        if response.is_err() && self.tls != Tls::default() {
            *self.made() = None;
        }
        Ok(response.map_err(reqwest::Error::without_url)?)
    }

    fn client(&self) -> Result<reqwest::Client> {
        if let Some(client) = &*self.made() {
            return Ok(client.clone());
        }
        let client = reqwest::Client::builder()
            .tls_backend_preconfigured(self.tls.config().map_err(|cause| anyhow!(cause))?)
            .timeout(self.deadline)
            .connect_timeout(self.deadline * 2 / 5)
            // A login must go only where it was meant for, and a POST must not become a GET.
            .redirect(Policy::none())
            // RabbitMQ closes a connection after 5 idle seconds, which fails a request just then.
            .pool_idle_timeout(Duration::from_secs(2));
        let client = if self.route == Route::Direct { client.no_proxy() } else { client };
        Ok(self.made().insert(client.build()?).clone())
    }

    fn made(&self) -> MutexGuard<'_, Option<reqwest::Client>> {
        self.made.lock().expect("no holder of the lock panics")
    }
}

/// The body of an answer, unless it has more than `most` bytes.
pub async fn text(mut response: Response, most: u64) -> Result<String> {
    let (mut body, announced) = (Vec::new(), response.content_length().unwrap_or(0));
    while announced <= most
        && let Some(chunk) = response.chunk().await.map_err(reqwest::Error::without_url)?
    {
        body.extend_from_slice(&chunk);
        if body.len() as u64 > most {
            break;
        }
    }
    ensure!(announced.max(body.len() as u64) <= most, "the answer is over {}", ByteSize(most));
    Ok(String::from_utf8_lossy(&body).into())
}
