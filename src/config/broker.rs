//! Where the broker and its HTTP APIs are, and how to log in.

use std::{fmt, path::Path};

use itertools::Itertools;
use percent_encoding::percent_decode_str;
use schemars::JsonSchema;
use serde::Deserialize;
use url::Url;

use super::{
    problem::Problem,
    substitute::Secrets,
    tls::TlsKeys,
    values::{Parse, Secret, Strings},
};
use crate::{limits::ADDRESSES, net::Tls};

#[derive(Clone, Debug, PartialEq)]
pub struct BrokerSettings {
    pub amqp: Amqp,
    /// Where the management API may be, in the order to try. Empty when it is switched off.
    pub management: Vec<Endpoint>,
    /// One for each node, at best.
    pub prometheus: Vec<Endpoint>,
}

/// A vhost, and the ways to it. Shown without its login.
#[derive(Clone, Debug, PartialEq)]
pub struct Amqp {
    /// Never empty.
    pub nodes: Vec<Node>,
    pub vhost: String,
    pub login: Login,
    /// The broker takes the user's name from our certificate.
    pub external: bool,
    pub heartbeat: Option<u16>,
    /// Also for the HTTP APIs.
    pub tls: Tls,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Node {
    pub host: String,
    pub port: u16,
    pub secure: bool,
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
    /// amqp://USER:PASSWORD@HOST/VHOST, or amqps://. For a cluster, HOST,HOST,HOST or a list.
    url: Option<Strings>,
    /// The management API, a list of its addresses, or "off". Default: on the broker's hosts.
    management_url: Option<Strings>,
    /// The Prometheus plugin of each node, or "off". Default: on the broker's hosts.
    prometheus_url: Option<Strings>,
    /// For amqps and for both APIs.
    #[serde(default)]
    tls: TlsKeys,
}

impl BrokerKeys {
    /// Relative paths start from `folder`.
    pub fn check(self, folder: &Path) -> Result<BrokerSettings, Problem> {
        let url = self.url.ok_or_else(|| {
            Problem::new(
                "no broker is given: pass --broker amqp://USER:PASSWORD@HOST, \
                 set QUEUEPACE_BROKER, or put `url` under [broker] in the settings file",
            )
        })?;
        let mut amqp = Amqp::parse(&joined(url)).map_err(|cause| Problem::at("url", cause))?;
        // With amqps the defaults are HTTPS, so that the password never travels in plain text.
        let secure = amqp.nodes[0].secure;
        let (scheme, management_ports, prometheus_ports): (_, &[u16], &[u16]) =
            if secure { ("https", &[443, 15671], &[15691]) } else { ("http", &[15672], &[15692]) };
        let endpoints = |key, given: Option<Strings>, ports: &[u16]| match given {
            Some(given) => Vec::parse(&joined(given)).map_err(|cause| Problem::at(key, cause)),
            None => Ok((amqp.nodes.iter().map(|node| &node.host).unique())
                .cartesian_product(ports)
                .filter_map(|(host, port)| format!("{scheme}://{host}:{port}").parse().ok())
                .map(|url| Endpoint { url, login: None })
                .collect()),
        };
        let mut management = endpoints("management_url", self.management_url, management_ports)?;
        for endpoint in &mut management {
            endpoint.login.get_or_insert_with(|| amqp.login.clone());
        }
        let prometheus = endpoints("prometheus_url", self.prometheus_url, prometheus_ports)?;
        let used = secure || management.iter().chain(&prometheus).any(Endpoint::is_secure);
        amqp.tls = self.tls.check(folder, used)?;
        if amqp.external && !(secure && amqp.tls.identity.is_some()) {
            let remedy = "a login by certificate needs amqps://, and tls.cert or --tls-cert";
            return Err(Problem::at("url", remedy));
        }
        Ok(BrokerSettings { amqp, management, prometheus })
    }
}

impl BrokerSettings {
    pub(super) fn follow(&mut self, secrets: &Secrets) {
        let apis = self.management.iter_mut().chain(&mut self.prometheus);
        let logins = apis.filter_map(|api| api.login.as_mut()).chain([&mut self.amqp.login]);
        logins.for_each(|login| secrets.tie(&mut login.password));
    }
}

impl Parse for Amqp {
    fn parse(text: &str) -> Result<Self, String> {
        let addresses = addresses(text, ["amqp", "amqps"])?;
        let urls = || addresses.iter().map(|(url, _)| url);
        // By the AMQP standard a final `/` names the empty vhost, which nobody means.
        let vhosts = urls().map(|url| decode(url.path().strip_prefix('/').unwrap_or_default()));
        let vhost = agreed("vhost", vhosts.filter(|vhost| !vhost.is_empty()))?;
        let login = agreed("login", addresses.iter().filter_map(|(_, login)| login.clone()))?;
        let secure = agreed("scheme", urls().map(Url::scheme))? == Some("amqps");
        let option = |name: &str| {
            let mut options = urls().flat_map(Url::query_pairs);
            options.find(|(key, _)| key == name).map(|(_, value)| value.to_lowercase())
        };
        if ["cacertfile", "certfile", "keyfile"].into_iter().any(|name| option(name).is_some()) {
            return Err("name the files for TLS as tls.ca, tls.cert and tls.key, \
                        or with --tls-ca, --tls-cert and --tls-key, and not in the URL"
                .into());
        }
        let node = |url: &Url| Node {
            host: url.host_str().unwrap_or_default().into(),
            port: url.port().unwrap_or(if secure { 5671 } else { 5672 }),
            secure,
        };
        Ok(Self {
            nodes: urls().map(node).collect(),
            vhost: vhost.unwrap_or("/".into()),
            login: login
                .unwrap_or_else(|| Login { user: "guest".into(), password: "guest".into() }),
            external: match option("auth_mechanism").as_deref() {
                None | Some("plain") => false,
                Some("external") => true,
                _ => return Err("`auth_mechanism` in the URL must be plain or external".into()),
            },
            heartbeat: (option("heartbeat").map(|seconds| seconds.parse()).transpose())
                .map_err(|_| "`heartbeat` in the URL must be a whole number of seconds")?,
            tls: Tls::default(),
        })
    }
}

/// What the addresses of one cluster have in common. It is enough that one of them says it.
fn agreed<T: PartialEq>(what: &str, given: impl Iterator<Item = T>) -> Result<Option<T>, String> {
    let remedy = || format!("the addresses differ in their {what}: give them all the same");
    given.dedup().at_most_one().map_err(|_| remedy())
}

impl fmt::Display for Amqp {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.nodes.iter().format(", "))
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}://{}:{}", if self.secure { "amqps" } else { "amqp" }, self.host, self.port)
    }
}

impl Parse for Endpoint {
    fn parse(text: &str) -> Result<Self, String> {
        Vec::parse(text)?.into_iter().exactly_one().map_err(|_| "give one address".into())
    }
}

/// An address without a login has that of the one before it.
impl Parse for Vec<Endpoint> {
    fn parse(text: &str) -> Result<Self, String> {
        if text.trim().eq_ignore_ascii_case("off") {
            return Ok(Self::new());
        }
        let mut last = None;
        let endpoint = |(url, login): (Url, Option<Login>)| {
            last = login.or(last.take());
            Endpoint { url, login: last.clone() }
        };
        Ok(addresses(text, ["http", "https"])?.into_iter().map(endpoint).collect())
    }
}

impl Endpoint {
    /// A request for a path below this one. Each segment is escaped, so a name stays one segment.
    pub fn get(&self, client: &reqwest::Client, segments: &[&str]) -> reqwest::RequestBuilder {
        let mut url = self.url.clone();
        url.path_segments_mut().expect("an HTTP URL has a path").pop_if_empty().extend(segments);
        match &self.login {
            Some(Login { user, password }) => {
                client.get(url).basic_auth(user, Some(password.current().expose()))
            }
            None => client.get(url),
        }
    }

    pub(super) fn is_secure(&self) -> bool {
        self.url.scheme() == "https"
    }
}

/// Shown without its query, which may hold a key.
impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.url[..url::Position::AfterPath])
    }
}

fn joined(list: Strings) -> String {
    Strings::list(Some(list)).join(",")
}

/// Reads URLs with commas between them, each with one host or with commas between several.
fn addresses(text: &str, schemes: [&str; 2]) -> Result<Vec<(Url, Option<Login>)>, String> {
    let begins = |(at, _): &(usize, &str)| {
        let rest = text[at + 1..].trim_start();
        rest.trim_start_matches(|c: char| c.is_ascii_alphabetic()).starts_with("://")
    };
    let ends = text.match_indices(',').filter(begins).map(|(at, _)| at).chain([text.len()]);
    let (mut found, mut start) = (Vec::new(), 0);
    for end in ends {
        let (head, hosts, tail) = around_hosts(text[start..end].trim(), schemes)?;
        for host in hosts.split(',') {
            found.push(split_login(&format!("{head}{}{tail}", host.trim()), schemes[0])?);
            if found.len() > ADDRESSES {
                return Err(format!("there are over {ADDRESSES} addresses: name fewer"));
            }
        }
        start = end + 1;
    }
    Ok(found)
}

const ESCAPES: &str = "in a user, password or vhost, write / as %2F, @ as %40, # as %23, \
                       ? as %3F and % as %25";

/// No error here repeats the text, as it may hold a password.
fn around_hosts<'a>(
    text: &'a str,
    schemes: [&str; 2],
) -> Result<(&'a str, &'a str, &'a str), String> {
    let [plain, secure] = schemes;
    let rest = (text.split_once("://"))
        .filter(|(scheme, _)| schemes.contains(&scheme.to_lowercase().as_str()))
        .ok_or_else(|| format!("the URL must begin with {plain}:// or {secure}://"))?
        .1;
    let (authority, tail) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    if tail.contains(['@', '#']) {
        return Err(format!("the URL is ambiguous: {ESCAPES}"));
    }
    let hosts = authority.rsplit_once('@').map_or(authority, |(_, hosts)| hosts);
    Ok((&text[..text.len() - tail.len() - hosts.len()], hosts, tail))
}

fn split_login(text: &str, scheme: &str) -> Result<(Url, Option<Login>), String> {
    let mut url = Url::parse(text).map_err(|error| format!("the URL has an {error}: {ESCAPES}"))?;
    if !url.has_host() {
        return Err(format!("the URL has no host: write it like {scheme}://USER:PASSWORD@HOST"));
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
