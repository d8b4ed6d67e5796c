//! The access rules of the HTTP API.

use std::net::IpAddr;

use anyhow::Result;
use axum::http::{HeaderMap, Method, header, uri::Authority};
use chrono::Utc;
use itertools::Itertools;
use sha2::{Digest, Sha256};

use super::state_dir::StateDir;
use crate::config::{Http, Secret};

/// Derives a token that is accepted until `expiry`, in seconds since the Unix epoch. It is for
/// links, which end up in a terminal's scrollback and a browser's history, where the real token
/// must never appear.
pub fn temporary_token(token: &Secret, expiry: i64) -> String {
    let digest = Sha256::digest(format!("{expiry}:{}", token.expose()));
    format!("{expiry}.{:02x}", digest.iter().format(""))
}

pub struct Access {
    token: Secret,
    listens_on_loopback: bool,
    anonymous_read: bool,
    allowed_hosts: Vec<String>,
}

impl Access {
    pub fn new(http: &Http, state: &StateDir) -> Result<Self> {
        let token = match http.token().cloned().or_else(|| state.token()) {
            Some(token) => token,
            None => state.create_token()?,
        };
        Ok(Self {
            token,
            listens_on_loopback: http.listen().ip().is_loopback(),
            anonymous_read: http.anonymous_read(),
            allowed_hosts: http.hosts().into(),
        })
    }

    pub(super) fn allows(&self, method: &Method, headers: &HeaderMap) -> bool {
        let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
        let token = text(header::AUTHORIZATION).and_then(|value| value.strip_prefix("Bearer "));
        let host = text(header::HOST).and_then(|host| host.parse::<Authority>().ok());
        if token.is_some_and(|token| self.accepts(token)) {
            return true;
        }
        method.is_safe() && host.is_some_and(|host| self.allows_anonymous_read(host.host()))
    }

    /// Accepts the API token itself, and temporary tokens that have not expired.
    fn accepts(&self, bearer: &str) -> bool {
        let token = self.token.current();
        let presented = Secret::from(bearer);
        if presented == token {
            return true;
        }
        let expiry = bearer.split_once('.').and_then(|(expiry, _)| expiry.parse::<i64>().ok());
        expiry.is_some_and(|expiry| {
            expiry > Utc::now().timestamp() && presented == temporary_token(&token, expiry).into()
        })
    }

    /// A web page can make its own host name resolve to this server (DNS rebinding). So a request
    /// without a token must have a `Host` header that no public web page can have.
    fn allows_anonymous_read(&self, host: &str) -> bool {
        let address = host.trim_matches(['[', ']']).parse::<IpAddr>().ok();
        let local = host == "localhost" || address.is_some_and(|address| address.is_loopback());
        let listed = self.allowed_hosts.iter().any(|name| name.eq_ignore_ascii_case(host));
        let is_trusted_host = address.is_some() || !host.contains('.') || listed;
        (self.listens_on_loopback && local) || (self.anonymous_read && is_trusted_host)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_temporary_token_is_accepted_for_its_own_token_until_it_expires() {
        let token = Secret::from("right");
        let access = Access {
            token: token.clone(),
            listens_on_loopback: true,
            anonymous_read: false,
            allowed_hosts: vec![],
        };
        let soon = Utc::now().timestamp() + 60;
        let past = Utc::now().timestamp() - 60;
        assert!(
            access.accepts(&temporary_token(&token, soon))
                && !temporary_token(&token, soon).contains("right")
        );
        assert!(!access.accepts(&temporary_token(&token, past)));
        assert!(
            !access.accepts(
                &temporary_token(&token, past).replace(&past.to_string(), &soon.to_string())
            )
        );
        assert!(!access.accepts(&temporary_token(&"wrong".into(), soon)));
    }

    #[test]
    fn only_a_local_read_needs_no_token() {
        for (listens_on_loopback, anonymous_read, method, host, token, allowed) in [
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
            let allowed_hosts = vec!["listed.example".into()];
            let access = Access {
                token: "right".into(),
                listens_on_loopback,
                anonymous_read,
                allowed_hosts,
            };
            let headers = [(header::HOST, host), (header::AUTHORIZATION, token)];
            let headers = headers.map(|(name, value)| (name, value.parse().unwrap()));
            let result = access.allows(&method, &headers.into_iter().collect());
            assert_eq!(result, allowed, "{method} {host} {token}");
        }
    }
}
