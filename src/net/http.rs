//! An HTTP client with a timeout, and a size limit for responses.

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use anyhow::{Result, anyhow, ensure};
use bytesize::ByteSize;
use reqwest::{RequestBuilder, Response, redirect::Policy};
use url::{Host, Url};

use super::Tls;

/// RabbitMQ closes a connection after 5 idle seconds, which fails a request sent at that moment.
const IDLE_CONNECTION_TIMEOUT: Duration = Duration::from_secs(2);
/// The part of a request's timeout that may be spent on connecting.
const CONNECT_TIMEOUT_PERCENT: u32 = 40;

/// Whether requests may go through a proxy.
#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Direct,
    /// Through a proxy, if `HTTPS_PROXY` or a similar variable names one.
    ProxyFromEnvironment,
}

impl Route {
    /// A loopback URL bypasses the proxy, which could not reach it and would see the credentials.
    pub fn to(url: &Url) -> Self {
        if is_loopback(url) { Self::Direct } else { Self::ProxyFromEnvironment }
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
pub struct HttpClient {
    tls: Tls,
    route: Route,
    timeout: Duration,
    /// Built on first use, and again after a failure, in case the certificates have been renewed.
    cached: Arc<Mutex<Option<reqwest::Client>>>,
}

impl HttpClient {
    pub fn new(tls: &Tls, route: Route, timeout: Duration) -> Self {
        Self { tls: tls.clone(), route, timeout, cached: Arc::default() }
    }

    /// Errors omit the URL, which may contain a secret.
    pub async fn send(
        &self,
        request: impl FnOnce(&reqwest::Client) -> RequestBuilder,
    ) -> Result<Response> {
        let response = request(&self.client()?).send().await;
        if response.is_err() && self.tls != Tls::default() {
            *self.cached() = None;
        }
        Ok(response.map_err(reqwest::Error::without_url)?)
    }

    fn client(&self) -> Result<reqwest::Client> {
        if let Some(client) = &*self.cached() {
            return Ok(client.clone());
        }
        let mut builder = reqwest::Client::builder()
            .tls_backend_preconfigured(self.tls.config().map_err(|cause| anyhow!(cause))?)
            .timeout(self.timeout)
            .connect_timeout(self.timeout * CONNECT_TIMEOUT_PERCENT / 100)
            // A redirect could send credentials to another host, or turn a POST into a GET.
            .redirect(Policy::none())
            .pool_idle_timeout(IDLE_CONNECTION_TIMEOUT);
        if self.route == Route::Direct {
            builder = builder.no_proxy();
        }
        Ok(self.cached().insert(builder.build()?).clone())
    }

    fn cached(&self) -> MutexGuard<'_, Option<reqwest::Client>> {
        self.cached.lock().expect("no holder of the lock panics")
    }
}

/// Reads the body of a response. Fails as soon as it is known to be larger than `max_bytes`.
pub async fn read_body(mut response: Response, max_bytes: u64) -> Result<String> {
    let check_size = |size: u64| {
        ensure!(size <= max_bytes, "the answer is over {}", ByteSize(max_bytes));
        Ok(())
    };
    check_size(response.content_length().unwrap_or(0))?;
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(reqwest::Error::without_url)? {
        body.extend_from_slice(&chunk);
        check_size(body.len() as u64)?;
    }
    Ok(String::from_utf8_lossy(&body).into())
}
