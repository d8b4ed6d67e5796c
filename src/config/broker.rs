//! Where the broker and its HTTP APIs are, and how to log in.

use std::{fmt, path::Path};

use itertools::Itertools;
use percent_encoding::percent_decode_str;
use schemars::JsonSchema;
use serde::Deserialize;
use url::Url;

use super::{
    problem::Problem,
    substitute::SecretFiles,
    tls::TlsKeys,
    values::{Parse, Secret, Strings},
};
use crate::{limits::ADDRESSES, net::Tls};

/// AMQP limits the name of a queue or an exchange, and a routing key, to this many bytes.
pub(super) const MAX_AMQP_NAME_BYTES: usize = 255;

const AMQP_PORT: u16 = 5672;
const AMQPS_PORT: u16 = 5671;

/// Where to look for the HTTP APIs on the broker's hosts, unless their URLs are configured.
struct DefaultApiPorts {
    scheme: &'static str,
    management: &'static [u16],
    prometheus: &'static [u16],
}

const HTTP_PORTS: DefaultApiPorts =
    DefaultApiPorts { scheme: "http", management: &[15672], prometheus: &[15692] };
const HTTPS_PORTS: DefaultApiPorts =
    DefaultApiPorts { scheme: "https", management: &[443, 15671], prometheus: &[15691] };

/// The name of a `[brokers.NAME]` table, or `None` for `[broker]`.
pub type BrokerName = Option<String>;

#[derive(Clone, Debug, PartialEq)]
pub struct BrokerSettings {
    pub amqp: AmqpSettings,
    /// Where the management API may be, in the order to try. Empty when it is switched off.
    pub management: Vec<Endpoint>,
    /// The Prometheus plugin's endpoints. It is usable only if they cover every running node.
    pub prometheus: Vec<Endpoint>,
}

/// How to connect to a vhost over AMQP. It is displayed without its login.
#[derive(Clone, Debug, PartialEq)]
pub struct AmqpSettings {
    /// Never empty.
    pub nodes: Vec<AmqpNode>,
    pub vhost: String,
    pub login: Login,
    /// Whether to log in with SASL EXTERNAL, which takes the user from the client certificate.
    pub external: bool,
    pub heartbeat: Option<u16>,
    /// The HTTP APIs use these files too.
    pub tls: Tls,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AmqpNode {
    pub host: String,
    pub port: u16,
    /// Whether the connection uses TLS.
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
        let mut amqp = AmqpSettings::parse(&join_with_commas(url))
            .map_err(|cause| Problem::at("url", cause))?;
        // With amqps the defaults are HTTPS, so that the password never travels in plain text.
        let secure = amqp.nodes[0].secure;
        let defaults = if secure { HTTPS_PORTS } else { HTTP_PORTS };
        let scheme = defaults.scheme;
        let endpoints = |key, given: Option<Strings>, ports: &[u16]| match given {
            Some(given) => {
                Vec::parse(&join_with_commas(given)).map_err(|cause| Problem::at(key, cause))
            }
            None => Ok((amqp.nodes.iter().map(|node| &node.host).unique())
                .cartesian_product(ports)
                .filter_map(|(host, port)| format!("{scheme}://{host}:{port}").parse().ok())
                .map(|url| Endpoint { url, login: None })
                .collect()),
        };
        let mut management = endpoints("management_url", self.management_url, defaults.management)?;
        for endpoint in &mut management {
            endpoint.login.get_or_insert_with(|| amqp.login.clone());
        }
        let prometheus = endpoints("prometheus_url", self.prometheus_url, defaults.prometheus)?;
        let tls_is_used = secure || management.iter().chain(&prometheus).any(Endpoint::is_secure);
        amqp.tls = self.tls.check(folder, tls_is_used)?;
        if amqp.external && !(secure && amqp.tls.identity.is_some()) {
            let remedy = "a login by certificate needs amqps://, and tls.cert or --tls-cert";
            return Err(Problem::at("url", remedy));
        }
        Ok(BrokerSettings { amqp, management, prometheus })
    }
}

impl BrokerSettings {
    pub(super) fn track_secret_files(&mut self, files: &SecretFiles) {
        let apis = self.management.iter_mut().chain(&mut self.prometheus);
        let logins = apis.filter_map(|api| api.login.as_mut()).chain([&mut self.amqp.login]);
        for login in logins {
            files.link_to_file(&mut login.password);
        }
    }
}

impl Parse for AmqpSettings {
    fn parse(text: &str) -> Result<Self, String> {
        let addresses = parse_endpoints(text, ["amqp", "amqps"])?;
        let urls = || addresses.iter().map(|address| &address.url);
        // By the AMQP standard a final `/` names the empty vhost, which nobody means.
        let vhosts =
            urls().map(|url| percent_decode(url.path().strip_prefix('/').unwrap_or_default()));
        let vhost = common_value("vhost", vhosts.filter(|vhost| !vhost.is_empty()))?;
        let login =
            common_value("login", addresses.iter().filter_map(|address| address.login.clone()))?;
        let secure = common_value("scheme", urls().map(Url::scheme))? == Some("amqps");
        let option = |name: &str| {
            let mut options = urls().flat_map(Url::query_pairs);
            options.find(|(key, _)| key == name).map(|(_, value)| value.to_lowercase())
        };
        if ["cacertfile", "certfile", "keyfile"].into_iter().any(|name| option(name).is_some()) {
            return Err("name the files for TLS as tls.ca, tls.cert and tls.key, \
                        or with --tls-ca, --tls-cert and --tls-key, and not in the URL"
                .into());
        }
        let node = |url: &Url| AmqpNode {
            host: url.host_str().unwrap_or_default().into(),
            port: url.port().unwrap_or(if secure { AMQPS_PORT } else { AMQP_PORT }),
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

/// The value that all addresses of a cluster must agree on. It is enough that one address has it.
fn common_value<T: PartialEq>(
    what: &str,
    given: impl Iterator<Item = T>,
) -> Result<Option<T>, String> {
    let remedy = || format!("the addresses differ in their {what}: give them all the same");
    given.dedup().at_most_one().map_err(|_| remedy())
}

impl fmt::Display for AmqpSettings {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.nodes.iter().format(", "))
    }
}

impl fmt::Display for AmqpNode {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}://{}:{}", if self.secure { "amqps" } else { "amqp" }, self.host, self.port)
    }
}

impl Parse for Endpoint {
    fn parse(text: &str) -> Result<Self, String> {
        Vec::parse(text)?.into_iter().exactly_one().map_err(|_| "give one address".into())
    }
}

/// An address without a login inherits that of the previous address.
impl Parse for Vec<Endpoint> {
    fn parse(text: &str) -> Result<Self, String> {
        if text.trim().eq_ignore_ascii_case("off") {
            return Ok(Self::new());
        }
        let mut endpoints = parse_endpoints(text, ["http", "https"])?;
        let mut previous_login = None;
        for endpoint in &mut endpoints {
            endpoint.login = endpoint.login.take().or(previous_login);
            previous_login = endpoint.login.clone();
        }
        Ok(endpoints)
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

/// Displayed without its query, which may contain an API key.
impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.url[..url::Position::AfterPath])
    }
}

fn join_with_commas(list: Strings) -> String {
    Strings::list(Some(list)).join(",")
}

/// Parses a comma-separated list of URLs, each of which may have comma-separated hosts. Returns one
/// endpoint for each host.
fn parse_endpoints(text: &str, schemes: [&str; 2]) -> Result<Vec<Endpoint>, String> {
    // A password or a list of hosts may contain commas too, so a comma ends a URL only if the
    // scheme of the next URL follows it.
    let starts_with_scheme = |rest: &str| {
        rest.trim_start().trim_start_matches(|c: char| c.is_ascii_alphabetic()).starts_with("://")
    };
    let commas = text.match_indices(',').map(|(offset, _)| offset);
    let url_ends =
        commas.filter(|comma| starts_with_scheme(&text[comma + 1..])).chain([text.len()]);
    let [plain_scheme, _] = schemes;
    let mut endpoints = Vec::new();
    let mut start = 0;
    for end in url_ends {
        let UrlParts { prefix, hosts, suffix } = split_at_hosts(text[start..end].trim(), schemes)?;
        for host in hosts.split(',') {
            endpoints.push(split_login(&format!("{prefix}{}{suffix}", host.trim()), plain_scheme)?);
            if endpoints.len() > ADDRESSES {
                return Err(format!("there are over {ADDRESSES} addresses: name fewer"));
            }
        }
        start = end + 1;
    }
    Ok(endpoints)
}

const ESCAPING_HINT: &str = "in a user, password or vhost, write / as %2F, @ as %40, # as %23, \
                       ? as %3F and % as %25";

struct UrlParts<'a> {
    /// The scheme and the login.
    prefix: &'a str,
    hosts: &'a str,
    /// The path and the query.
    suffix: &'a str,
}

/// The errors do not quote the URL, because it may contain a password.
fn split_at_hosts<'a>(text: &'a str, schemes: [&str; 2]) -> Result<UrlParts<'a>, String> {
    let [plain, secure] = schemes;
    let (_, rest) = text
        .split_once("://")
        .filter(|(scheme, _)| schemes.contains(&scheme.to_lowercase().as_str()))
        .ok_or_else(|| format!("the URL must begin with {plain}:// or {secure}://"))?;
    let (authority, suffix) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    if suffix.contains(['@', '#']) {
        return Err(format!("the URL is ambiguous: {ESCAPING_HINT}"));
    }
    let hosts = authority.rsplit_once('@').map_or(authority, |(_, hosts)| hosts);
    let prefix = &text[..text.len() - suffix.len() - hosts.len()];
    Ok(UrlParts { prefix, hosts, suffix })
}

fn split_login(text: &str, scheme: &str) -> Result<Endpoint, String> {
    let mut url =
        Url::parse(text).map_err(|error| format!("the URL has an {error}: {ESCAPING_HINT}"))?;
    if !url.has_host() {
        return Err(format!("the URL has no host: write it like {scheme}://USER:PASSWORD@HOST"));
    }
    let login = (!url.username().is_empty() || url.password().is_some()).then(|| Login {
        user: percent_decode(url.username()),
        password: percent_decode(url.password().unwrap_or_default()).into(),
    });
    url.set_password(None).and(url.set_username("")).expect("a URL with a host can have a login");
    Ok(Endpoint { url, login })
}

fn percent_decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}
