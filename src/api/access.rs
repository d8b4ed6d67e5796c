//! Who may use the HTTP API, and the token that says so.

use std::{
    fs,
    io::Write,
    net::IpAddr,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use axum::http::{HeaderMap, Method, header, uri::Authority};
use chrono::Utc;
use itertools::Itertools;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use sha2::{Digest, Sha256};

use crate::{
    config::{Http, Secret},
    model::sha256_hex,
};

const LONGEST_NAME: usize = 200;

/// Where queuepace keeps what outlives it.
pub struct StateDir(pub PathBuf);

impl StateDir {
    /// A project's own folder. A dry run has another, so that it changes nothing for the real one.
    pub fn of_project(&self, project: &str, dry_run: bool) -> PathBuf {
        const UNSAFE: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');
        let mut name = utf8_percent_encode(project, UNSAFE).to_string();
        if name.len() > LONGEST_NAME {
            name = sha256_hex(project);
        }
        self.0.join(if dry_run { "dry-runs" } else { "projects" }).join(name)
    }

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

/// Stands in for the token until `expiry`, in seconds since 1970. A link can carry it into a
/// terminal's scrollback or a browser's history, where the token itself must never be.
pub fn pass(token: &Secret, expiry: i64) -> String {
    let digest = Sha256::digest(format!("{expiry}:{}", token.expose()));
    format!("{expiry}.{:02x}", digest.iter().format(""))
}

pub struct Access {
    token: Secret,
    loopback: bool,
    anonymous_read: bool,
    hosts: Vec<String>,
}

impl Access {
    pub fn new(http: &Http, state: &StateDir) -> Result<Self> {
        let token = http.token().cloned().or_else(|| state.token());
        Ok(Self {
            token: token.map_or_else(|| state.make_token(), Ok)?,
            loopback: http.listen().ip().is_loopback(),
            anonymous_read: http.anonymous_read(),
            hosts: http.hosts().into(),
        })
    }

    pub(super) fn allows(&self, method: &Method, headers: &HeaderMap) -> bool {
        let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
        let token = text(header::AUTHORIZATION).and_then(|value| value.strip_prefix("Bearer "));
        let host = text(header::HOST).and_then(|host| host.parse::<Authority>().ok());
        token.is_some_and(|token| self.accepts(token))
            || method.is_safe() && host.is_some_and(|host| self.is_open_at(host.host()))
    }

    fn accepts(&self, bearer: &str) -> bool {
        let expiry = bearer.split_once('.').and_then(|(expiry, _)| expiry.parse().ok());
        let valid = expiry.filter(|expiry| *expiry > Utc::now().timestamp());
        let (bearer, token) = (Secret::from(bearer), self.token.current());
        bearer == token || valid.is_some_and(|expiry| bearer == pass(&token, expiry).into())
    }

    /// A web page can point its own host name at us, so the name must be one that it cannot have.
    fn is_open_at(&self, host: &str) -> bool {
        let address = host.trim_matches(['[', ']']).parse::<IpAddr>().ok();
        let local = host == "localhost" || address.is_some_and(|address| address.is_loopback());
        let listed = self.hosts.iter().any(|name| name.eq_ignore_ascii_case(host));
        self.loopback && local
            || self.anonymous_read && (address.is_some() || !host.contains('.') || listed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pass_stands_in_for_its_own_token_until_it_expires() {
        let token = Secret::from("right");
        let access =
            Access { token: token.clone(), loopback: true, anonymous_read: false, hosts: vec![] };
        let (soon, past) = (Utc::now().timestamp() + 60, Utc::now().timestamp() - 60);
        assert!(access.accepts(&pass(&token, soon)) && !pass(&token, soon).contains("right"));
        assert!(!access.accepts(&pass(&token, past)));
        assert!(!access.accepts(&pass(&token, past).replace(&past.to_string(), &soon.to_string())));
        assert!(!access.accepts(&pass(&"wrong".into(), soon)));
    }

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
            (false, true, Method::GET, "10.0.0.7:7467", "", true),
            (false, true, Method::GET, "Listed.example", "", true),
            (false, true, Method::GET, "rebound.example", "", false),
            (false, true, Method::GET, "rebound.", "", false),
            (false, true, Method::PUT, "queuepace", "", false),
        ] {
            let hosts = vec!["listed.example".into()];
            let access = Access { token: "right".into(), loopback, anonymous_read, hosts };
            let headers = [(header::HOST, host), (header::AUTHORIZATION, token)];
            let headers = headers.map(|(name, value)| (name, value.parse().unwrap()));
            let result = access.allows(&method, &headers.into_iter().collect());
            assert_eq!(result, allowed, "{method} {host} {token}");
        }
    }
}
