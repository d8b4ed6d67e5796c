//! Where the broker and its HTTP APIs are, and how to log in.

use std::fmt;

use percent_encoding::percent_decode_str;
use schemars::JsonSchema;
use serde::Deserialize;
use url::Url;

use super::{
    problem::Problem,
    values::{Parse, Secret, Text},
};

#[derive(Clone, Debug, PartialEq)]
pub struct Broker {
    pub amqp: Amqp,
    /// Where the management API may be, in the order to try. Empty when it is switched off.
    pub management: Vec<Endpoint>,
    pub prometheus: Vec<Endpoint>,
}

/// An AMQP address. Shown without its login.
#[derive(Clone, Debug, PartialEq)]
pub struct Amqp {
    pub tls: bool,
    pub host: String,
    pub port: u16,
    pub vhost: String,
    pub login: Login,
    pub heartbeat: Option<u16>,
}

/// An HTTP address, with its login held apart so that the URL is safe to show.
#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint {
    pub url: Url,
    pub login: Option<Login>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Login {
    pub user: String,
    pub password: Secret,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct BrokerKeys {
    /// amqp://USER:PASSWORD@HOST/VHOST, or amqps://.
    url: Option<Text<Amqp>>,
    /// The management API, or "off". Default: on the broker's host.
    management_url: Option<Text<Option<Endpoint>>>,
    /// The broker's Prometheus plugin, or "off". Default: on the broker's host.
    prometheus_url: Option<Text<Option<Endpoint>>>,
}

impl BrokerKeys {
    pub fn check(self) -> Result<Broker, Problem> {
        let Text(amqp) = self.url.ok_or_else(|| {
            Problem::new(
                "no broker is given: pass --broker amqp://USER:PASSWORD@HOST, \
                 set QUEUEPACE_BROKER, or put `url` under [broker] in the settings file",
            )
        })?;
        // With amqps the defaults are HTTPS, so that the password never travels in plain text.
        let (scheme, management_ports, prometheus_ports): (_, &[u16], &[u16]) = if amqp.tls {
            ("https", &[443, 15671], &[15691])
        } else {
            ("http", &[15672], &[15692])
        };
        let endpoints = |given: Option<Text<Option<Endpoint>>>, ports: &[u16]| match given {
            Some(Text(endpoint)) => Vec::from_iter(endpoint),
            None => (ports.iter())
                .filter_map(|port| format!("{scheme}://{}:{port}", amqp.host).parse().ok())
                .map(|url| Endpoint { url, login: None })
                .collect(),
        };
        let mut management = endpoints(self.management_url, management_ports);
        for endpoint in &mut management {
            endpoint.login.get_or_insert_with(|| amqp.login.clone());
        }
        let prometheus = endpoints(self.prometheus_url, prometheus_ports);
        Ok(Broker { amqp, management, prometheus })
    }
}

impl Parse for Amqp {
    fn parse(text: &str) -> Result<Self, String> {
        let (url, login) = split_login(text, ["amqp", "amqps"])?;
        let tls = url.scheme() == "amqps";
        // By the AMQP standard a final `/` names the empty vhost, which nobody means.
        let vhost = decode(url.path().strip_prefix('/').unwrap_or_default());
        let heartbeat = url.query_pairs().find(|(key, _)| key == "heartbeat");
        Ok(Self {
            tls,
            host: url.host_str().unwrap_or_default().into(),
            port: url.port().unwrap_or(if tls { 5671 } else { 5672 }),
            vhost: if vhost.is_empty() { "/".into() } else { vhost },
            login: login
                .unwrap_or_else(|| Login { user: "guest".into(), password: "guest".into() }),
            heartbeat: (heartbeat.map(|(_, seconds)| seconds.parse()).transpose())
                .map_err(|_| "`heartbeat` in the URL must be a whole number of seconds")?,
        })
    }
}

impl fmt::Display for Amqp {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}://{}:{}", if self.tls { "amqps" } else { "amqp" }, self.host, self.port)
    }
}

impl Parse for Endpoint {
    fn parse(text: &str) -> Result<Self, String> {
        let (url, login) = split_login(text, ["http", "https"])?;
        Ok(Self { url, login })
    }
}

impl Parse for Option<Endpoint> {
    fn parse(text: &str) -> Result<Self, String> {
        (!text.trim().eq_ignore_ascii_case("off")).then(|| Endpoint::parse(text)).transpose()
    }
}

impl Endpoint {
    /// The URL of a path below this one. Each segment is escaped, so a name stays one segment.
    pub fn below(&self, segments: &[&str]) -> Url {
        let mut url = self.url.clone();
        url.path_segments_mut().expect("an HTTP URL has a path").pop_if_empty().extend(segments);
        url
    }
}

/// Parses a URL and takes its login out. No error repeats the text, as it may hold a password.
fn split_login(text: &str, schemes: [&str; 2]) -> Result<(Url, Option<Login>), String> {
    const ESCAPES: &str = "in a user, password or vhost, write / as %2F, @ as %40, # as %23, \
                           ? as %3F and % as %25";
    let [plain, secure] = schemes;
    let text = text.trim();
    let rest = (text.split_once("://"))
        .filter(|(scheme, _)| schemes.contains(&scheme.to_lowercase().as_str()))
        .ok_or_else(|| format!("the URL must begin with {plain}:// or {secure}://"))?
        .1;
    let after_host = rest.find(['/', '?', '#']).map_or("", |start| &rest[start..]);
    if after_host.contains(['@', '#']) {
        return Err(format!("the URL is ambiguous: {ESCAPES}"));
    }
    let mut url = Url::parse(text).map_err(|error| format!("the URL has an {error}: {ESCAPES}"))?;
    if !url.has_host() {
        return Err(format!("the URL has no host: write it like {plain}://USER:PASSWORD@HOST"));
    }
    let login = (!url.username().is_empty() || url.password().is_some()).then(|| Login {
        user: decode(url.username()),
        password: decode(url.password().unwrap_or_default()).into(),
    });
    url.set_password(None).and(url.set_username("")).expect("a URL with a host can have a login");
    Ok((url, login))
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}
