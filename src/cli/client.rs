//! Talks to a running queuepace.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;

use crate::{
    config::Secret,
    report::{StateDir, Status},
};

#[derive(clap::Args)]
#[command(next_help_heading = "State")]
pub struct State {
    /// Where the token is kept [default: ~/.local/state/queuepace]
    #[arg(long, value_name = "DIR", env = "QUEUEPACE_STATE_DIR")]
    state_dir: Option<PathBuf>,
}

impl State {
    pub fn dir(&self) -> StateDir {
        let home = || std::env::home_dir().unwrap_or_default().join(".local/state");
        let usual = || std::env::var_os("XDG_STATE_HOME").map_or_else(home, PathBuf::from);
        StateDir(self.state_dir.clone().unwrap_or_else(|| usual().join("queuepace")))
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "The running queuepace")]
pub struct Remote {
    /// Its address [default: http://127.0.0.1:7467, or that of QUEUEPACE_LISTEN]
    #[arg(long, env = "QUEUEPACE_URL")]
    url: Option<url::Url>,
    /// Its http.token [default: the one in the state folder]
    #[arg(long, env = "QUEUEPACE_TOKEN", hide_env_values = true)]
    token: Option<String>,
    #[command(flatten)]
    state: State,
}

pub struct Client {
    url: url::Url,
    token: Option<Secret>,
}

impl Remote {
    /// `listen` is where queuepace listens by its settings, if they are at hand.
    pub fn client(&self, listen: Option<SocketAddr>) -> Client {
        let listen = listen.or_else(|| std::env::var("QUEUEPACE_LISTEN").ok()?.parse().ok());
        let mut listen = listen.unwrap_or_else(|| crate::config::Http::default().listen());
        if listen.ip().is_unspecified() {
            listen.set_ip(std::net::Ipv4Addr::LOCALHOST.into());
        }
        let local = || format!("http://{listen}").parse().expect("an address makes a URL");
        Client {
            url: self.url.clone().unwrap_or_else(local),
            token: self.token.clone().map(Secret::from).or_else(|| self.state.dir().token()),
        }
    }
}

impl Client {
    pub async fn status(&self) -> Result<Status> {
        self.get("api/v1/pools").await
    }

    async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        let mut client = reqwest::Client::builder().timeout(Duration::from_secs(10));
        if self.url.scheme() == "http" {
            // Reading the system's certificates would take longer than all the rest.
            client = client.tls_certs_only([]);
        }
        let mut request = client.build()?.get(self.url.join(path)?);
        if let Some(token) = &self.token {
            request = request.bearer_auth(token.expose());
        }
        let place = self.url.origin().ascii_serialization();
        let response = request.send().await.ok().with_context(|| {
            format!("no queuepace answers at {place}: start it with `queuepace run`, or pass --url")
        })?;
        if response.status() == reqwest::StatusCode::UNAUTHORIZED {
            bail!("the queuepace at {place} needs its token: pass its --state-dir, or --token");
        }
        let answer = response.json().await.ok();
        answer.with_context(|| format!("what answers at {place} is not queuepace: pass --url"))
    }
}
