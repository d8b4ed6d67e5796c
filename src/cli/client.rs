//! A client for the HTTP API of a running queuepace.

use std::{ffi::OsStr, net::SocketAddr, path::PathBuf, time::Duration};

use anyhow::{Context, Result, bail};
use clap::{Arg, Command, builder::TypedValueParser, error::ErrorKind::ValueValidation};
use reqwest::{Method, StatusCode};
use serde::{Serialize, de::DeserializeOwned};

use super::spinner::Spinner;
use crate::{
    api::{
        ArrivalsResponse, EventQuery, EventsResponse, OverrideAction, OverrideRequest,
        OverrideResults, POOL_PLACEHOLDER, StateDir, fits_in_path,
    },
    config::{Invalid, Secret, secret_from_flag},
    model::{Status, variant_name},
    net::Route,
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[command(next_help_heading = "State")]
pub struct StateFlags {
    /// Where the token, the history and pauses are kept [default: ~/.local/state/queuepace]
    #[arg(long, value_name = "DIR", env = "QUEUEPACE_STATE_DIR")]
    state_dir: Option<PathBuf>,
}

impl StateFlags {
    pub fn dir(&self) -> StateDir {
        let home = || std::env::home_dir().unwrap_or_default().join(".local/state");
        let state_home = || std::env::var_os("XDG_STATE_HOME").map_or_else(home, PathBuf::from);
        StateDir(self.state_dir.clone().unwrap_or_else(|| state_home().join("queuepace")))
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "The running queuepace")]
pub struct DaemonFlags {
    /// Its address [default: http://127.0.0.1:7467, or that of QUEUEPACE_LISTEN]
    #[arg(long, env = "QUEUEPACE_URL", hide_env_values = true)]
    #[arg(value_parser = SecretValueParser(parse_address))]
    url: Option<url::Url>,
    /// Its http.token [default: the one in the state folder]
    #[arg(long, env = "QUEUEPACE_TOKEN", hide_env_values = true)]
    #[arg(value_parser = SecretValueParser(secret_from_flag))]
    token: Option<Secret>,
    #[command(flatten)]
    state: StateFlags,
}

/// Also accepts an address without a scheme, as `--listen` does.
fn parse_address(text: &str) -> Result<url::Url, String> {
    let scheme = if text.contains("://") { "" } else { "http://" };
    let url = format!("{scheme}{text}").parse();
    url.map_err(|cause| format!("{cause}: write it like http://127.0.0.1:7467"))
}

/// Parses a flag that may contain a password. Clap's own errors would quote the value.
#[derive(Clone)]
struct SecretValueParser<T>(fn(&str) -> Result<T, String>);

impl<T: Clone + Send + Sync + 'static> TypedValueParser for SecretValueParser<T> {
    type Value = T;

    fn parse_ref(&self, _: &Command, flag: Option<&Arg>, text: &OsStr) -> Result<T, clap::Error> {
        let flag = flag.and_then(Arg::get_long).unwrap_or_default();
        let wrong = |cause| clap::Error::raw(ValueValidation, format!("--{flag}: {cause}\n"));
        self.0(&text.to_string_lossy()).map_err(wrong)
    }
}

pub struct DaemonClient {
    pub url: url::Url,
    pub token: Option<Secret>,
}

impl DaemonFlags {
    pub fn state_dir(&self) -> StateDir {
        self.state.dir()
    }

    /// `listen` is the daemon's address according to its settings, if the caller has loaded them.
    pub fn client(&self, listen: Option<SocketAddr>) -> DaemonClient {
        let listen = listen.or_else(|| std::env::var("QUEUEPACE_LISTEN").ok()?.parse().ok());
        let mut listen = listen.unwrap_or_else(|| crate::config::Http::default().listen());
        if listen.ip().is_unspecified() {
            listen.set_ip(std::net::Ipv4Addr::LOCALHOST.into());
        }
        let local = || format!("http://{listen}").parse().expect("an address makes a URL");
        DaemonClient {
            url: self.url.clone().unwrap_or_else(local),
            token: self.token.clone().or_else(|| self.state.dir().token()),
        }
    }
}

impl DaemonClient {
    pub async fn status(&self) -> Result<Status> {
        self.send(Method::GET, self.url_of(&["pools"])?, &()).await
    }

    pub async fn events(&self, query: &EventQuery) -> Result<EventsResponse> {
        self.send(Method::GET, self.url_of(&["history"])?, query).await
    }

    pub async fn arrivals(&self, pool: &str, since: &str) -> Result<ArrivalsResponse> {
        self.send(Method::GET, self.url_of_pool(pool, "arrivals")?, &[("since", since)]).await
    }

    /// Pauses, resumes or scales a pool, or all pools if `pool` is `None`.
    pub async fn set_override(
        &self,
        pool: Option<&str>,
        action: OverrideAction,
        request: &OverrideRequest,
    ) -> Result<OverrideResults> {
        let action = variant_name(action);
        let Some(pool) = pool else {
            return self.send(Method::POST, self.url_of(&["pools", &action])?, request).await;
        };
        let receipt = self.send(Method::POST, self.url_of_pool(pool, &action)?, request).await?;
        Ok(OverrideResults { pools: vec![receipt] })
    }

    fn url_of(&self, path: &[&str]) -> Result<url::Url> {
        let mut url = self.url.join("api/v1")?;
        url.path_segments_mut().ok().context("begin --url with http://")?.extend(path);
        Ok(url)
    }

    fn url_of_pool(&self, pool: &str, endpoint: &str) -> Result<url::Url> {
        if fits_in_path(pool) {
            return self.url_of(&["pools", pool, endpoint]);
        }
        let mut url = self.url_of(&["pools", POOL_PLACEHOLDER, endpoint])?;
        url.query_pairs_mut().append_pair("pool", pool);
        Ok(url)
    }

    /// `values` are the query of a GET, and the body of anything else.
    async fn send<T: DeserializeOwned>(
        &self,
        method: Method,
        url: url::Url,
        values: &impl Serialize,
    ) -> Result<T> {
        let _wait = Spinner::show("asking the running queuepace");
        let mut client = reqwest::Client::builder().timeout(REQUEST_TIMEOUT);
        if self.url.scheme() == "http" {
            // Reading the system's certificates would take longer than all the rest.
            client = client.tls_certs_only([]);
        }
        if Route::to(&self.url) == Route::Direct {
            client = client.no_proxy();
        }
        let request = client.build()?.request(method.clone(), url);
        let mut request =
            if method.is_safe() { request.query(values) } else { request.json(values) };
        if let Some(token) = &self.token {
            request = request.bearer_auth(token.expose());
        }
        let origin = self.url.origin().ascii_serialization();
        let response = request.send().await.ok().with_context(|| {
            format!(
                "no queuepace answers at {origin}: start it with `queuepace run`, or pass --url"
            )
        })?;
        let status = response.status();
        let body = response.text().await.unwrap_or_default();
        let not_queuepace = || format!("what answers at {origin} is not queuepace: pass --url");
        // The API's errors are one line of text. Anything else comes from another server.
        let error_line =
            body.strip_suffix('\n').filter(|line| !line.contains('\n')).map(String::from);
        match (status, error_line) {
            (StatusCode::UNAUTHORIZED, _) => {
                bail!("the queuepace at {origin} needs its token: pass its --state-dir, or --token")
            }
            (StatusCode::BAD_REQUEST | StatusCode::NOT_FOUND, Some(line)) => bail!(Invalid(line)),
            (StatusCode::SERVICE_UNAVAILABLE, Some(line)) => bail!(line),
            _ => serde_json::from_str(&body).ok().with_context(not_queuepace),
        }
    }
}
