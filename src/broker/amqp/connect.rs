//! Opens an AMQP connection to whichever node of a cluster accepts it first.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::{Result, anyhow};
use futures_util::{StreamExt, stream::FuturesUnordered};
use itertools::Itertools;
use lapin::{
    Connection, ConnectionProperties, ErrorKind,
    tcp::{AsyncTcpStream, RustlsConnector},
    uri::{AMQPAuthority, AMQPQueryString, AMQPUri, AMQPUserInfo, SASLMechanism},
};
use tokio::time::timeout;

use super::error_reply::{ACCESS_REFUSED, ErrorReply, NOT_ALLOWED};
use crate::{
    config::{AmqpNode, AmqpSettings},
    net::explain_tls_error,
};

/// How long the broker may take to accept a connection or to respond, over AMQP or HTTP.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// The settings for the CA and for the client certificate, as TLS error messages name them.
pub const TLS_SETTING_NAMES: [&str; 2] = ["tls.ca or --tls-ca", "tls.cert or --tls-cert"];

/// A dead node may not respond at all, so the next node is tried in parallel after this delay.
const NEXT_NODE_DELAY: Duration = Duration::from_millis(300);
const DEFAULT_HEARTBEAT_SECONDS: u16 = 5;

#[derive(Clone)]
pub struct AmqpConnection {
    pub connection: Arc<Connection>,
    /// The node that accepted the connection.
    pub node: AmqpNode,
    pub vhost: Arc<str>,
}

enum ConnectError {
    /// The node responded, but the TLS handshake or the login failed.
    Rejected {
        message: String,
    },
    Unreachable {
        cause: String,
    },
}

pub async fn connect(settings: &AmqpSettings) -> Result<AmqpConnection> {
    let tls = tls_connector(settings)?;
    let mut untried_nodes = settings.nodes.iter();
    let mut attempts = FuturesUnordered::new();
    let mut errors = BTreeMap::new();
    loop {
        if let Some(node) = untried_nodes.next().cloned() {
            let settings = settings.clone();
            let tls = tls.clone();
            // The attempt is a detached task, so that a connection that opens after another node
            // has been chosen completes its handshake and is closed cleanly.
            attempts.push(tokio::spawn(async move {
                (connect_to_node(&settings, &node, tls).await, node)
            }));
        }
        let Ok(finished) = timeout(NEXT_NODE_DELAY, attempts.next()).await else { continue };
        match finished.transpose()? {
            Some((Ok(connection), node)) => {
                let vhost = settings.vhost.as_str().into();
                return Ok(AmqpConnection { connection: Arc::new(connection), node, vhost });
            }
            Some((Err(error), node)) => {
                errors.insert(node, error);
            }
            None => return Err(combine_errors(errors)),
        }
    }
}

fn tls_connector(settings: &AmqpSettings) -> Result<Option<RustlsConnector>> {
    if !settings.nodes[0].secure {
        return Ok(None);
    }
    let config =
        settings.tls.config().map_err(|cause| anyhow!("cannot connect to the broker: {cause}"))?;
    Ok(Some(RustlsConnector::from(config)))
}

async fn connect_to_node(
    settings: &AmqpSettings,
    node: &AmqpNode,
    tls: Option<RustlsConnector>,
) -> Result<Connection, ConnectError> {
    let uri = AMQPUri {
        authority: AMQPAuthority {
            userinfo: AMQPUserInfo {
                username: settings.login.user.clone(),
                password: settings.login.password.current().expose().into(),
            },
            host: node.host.trim_matches(['[', ']']).into(),
            port: node.port,
        },
        vhost: settings.vhost.clone(),
        query: AMQPQueryString {
            heartbeat: Some(settings.heartbeat.unwrap_or(DEFAULT_HEARTBEAT_SECONDS)),
            auth_mechanism: settings.external.then_some(SASLMechanism::External),
            ..Default::default()
        },
        ..Default::default()
    };
    let properties = ConnectionProperties::default().with_connection_name("queuepace".into());
    let connecting = async {
        let runtime = lapin::runtime::default_runtime()?;
        let open_stream = async move |uri: AMQPUri, runtime: async_rs::TokioRuntime| {
            let AMQPAuthority { host, port, .. } = uri.authority;
            let addresses = runtime.to_socket_addrs((host.clone(), port));
            let stream = AsyncTcpStream::connect(&runtime, addresses).await?;
            match &tls {
                Some(tls) => Ok(stream.into_rustls(tls, &host).await?),
                None => Ok(stream),
            }
        };
        Connection::connector(uri, runtime, open_stream, properties).await
    };
    match timeout(REQUEST_TIMEOUT, connecting).await {
        Ok(result) => result.map_err(|error| classify_error(settings, node, &error)),
        Err(_) => Err(ConnectError::Unreachable { cause: "no answer in time".into() }),
    }
}

fn classify_error(settings: &AmqpSettings, node: &AmqpNode, error: &lapin::Error) -> ConnectError {
    if let ErrorKind::IOError(error) = error.kind()
        && let Some(fault) = explain_tls_error(&**error, TLS_SETTING_NAMES)
    {
        let message = format!("cannot connect to the broker at {node}, as {fault}");
        return ConnectError::Rejected { message };
    }
    let vhost = &settings.vhost;
    let user = if settings.external {
        "our certificate".into()
    } else {
        format!("user `{}`", settings.login.user)
    };
    let message = match ErrorReply::from_error(error) {
        Some(ErrorReply { code: NOT_ALLOWED, text }) => format!(
            "the broker at {node} refused vhost `{vhost}` ({text}): check the vhost at the end \
             of the URL, and that {user} has permissions on it"
        ),
        Some(ErrorReply { code: ACCESS_REFUSED, .. }) if !settings.external => format!(
            "the broker at {node} refused the login of {user}: check the user and the \
             password in the URL, where % is written as %25 (guest works only on the broker's host)"
        ),
        _ if settings.external && !matches!(error.kind(), ErrorKind::IOError(_)) => format!(
            "the broker at {node} refused the login of {user}: it needs the plugin \
             rabbitmq_auth_mechanism_ssl, EXTERNAL among its auth_mechanisms, and a user with the \
             certificate's name"
        ),
        _ => return ConnectError::Unreachable { cause: error.to_string() },
    };
    ConnectError::Rejected { message }
}

/// Reports a rejection if there is one, because it says more than an unreachable node does.
fn combine_errors(errors: BTreeMap<AmqpNode, ConnectError>) -> anyhow::Error {
    let mut unreachable = Vec::new();
    for (node, error) in errors {
        match error {
            ConnectError::Rejected { message } => return anyhow!(message),
            ConnectError::Unreachable { cause } => unreachable.push(format!("{node} ({cause})")),
        }
    }
    anyhow!(
        "cannot reach the broker at {}: check the host and the port, and that RabbitMQ is running",
        unreachable.iter().format(" or ")
    )
}
