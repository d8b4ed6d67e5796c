//! Who may use the HTTP API, and the token that says so.

use std::{
    fs,
    io::Write,
    net::IpAddr,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use axum::http::{HeaderMap, Method, header};

use crate::config::{Http, Secret};

/// Where queuepace keeps what outlives it.
pub struct StateDir(pub PathBuf);

impl StateDir {
    fn token_file(&self) -> PathBuf {
        self.0.join("token")
    }

    pub fn token(&self) -> Option<Secret> {
        let token = fs::read_to_string(self.token_file()).ok()?;
        (!token.trim().is_empty()).then(|| token.trim().into())
    }

    fn make_token(&self) -> Result<Secret> {
        let token = format!("{:032x}", rand::random::<u128>());
        write_private(&self.token_file(), &token).with_context(|| {
            format!("cannot write to {}: choose another folder with --state-dir", self.0.display())
        })?;
        Ok(token.into())
    }
}

fn write_private(path: &Path, text: &str) -> std::io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let mut options = fs::OpenOptions::new();
    options
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .open(path)?
        .write_all(text.as_bytes())
}

pub struct Access {
    token: Secret,
    loopback: bool,
    anonymous_read: bool,
}

impl Access {
    pub fn new(http: &Http, state: &StateDir) -> Result<Self> {
        let token = http.token().cloned().or_else(|| state.token());
        Ok(Self {
            token: token.map_or_else(|| state.make_token(), Ok)?,
            loopback: http.listen().ip().is_loopback(),
            anonymous_read: http.anonymous_read(),
        })
    }

    pub(super) fn allows(&self, method: &Method, headers: &HeaderMap) -> bool {
        let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
        let token = text(header::AUTHORIZATION).and_then(|value| value.strip_prefix("Bearer "));
        // A web page can point its own host name at loopback, so the name must be a local one too.
        let local = self.loopback && text(header::HOST).is_some_and(is_local);
        token.is_some_and(|token| self.token == token.into())
            || method.is_safe() && (local || self.anonymous_read)
    }
}

fn is_local(host: &str) -> bool {
    let Ok(authority) = host.parse::<axum::http::uri::Authority>() else { return false };
    let name = authority.host().trim_matches(['[', ']']);
    name == "localhost" || name.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_local_read_needs_no_token() {
        for (loopback, anonymous_read, method, host, token, allowed) in [
            (true, false, Method::GET, "127.0.0.1:7467", "", true),
            (true, false, Method::GET, "[::1]:7467", "", true),
            (true, false, Method::GET, "rebound.example:7467", "", false),
            (true, false, Method::POST, "localhost", "Bearer wrong", false),
            (true, false, Method::POST, "localhost", "Bearer right", true),
            (false, false, Method::GET, "localhost", "", false),
            (false, true, Method::GET, "queuepace", "", true),
            (false, true, Method::PUT, "queuepace", "", false),
        ] {
            let access = Access { token: "right".into(), loopback, anonymous_read };
            let headers = [(header::HOST, host), (header::AUTHORIZATION, token)];
            let headers = headers.map(|(name, value)| (name, value.parse().unwrap()));
            let result = access.allows(&method, &headers.into_iter().collect());
            assert_eq!(result, allowed, "{method} {host} {token}");
        }
    }
}
