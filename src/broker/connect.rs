//! Opens an AMQP connection to whichever node of a cluster answers first.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Result, anyhow};
use futures_util::{StreamExt, stream::FuturesUnordered};
use itertools::Itertools;
use lapin::{
    Connection, ConnectionProperties, ErrorKind,
    tcp::{AsyncTcpStream, RustlsConnector},
    uri::{AMQPAuthority, AMQPQueryString, AMQPUri, AMQPUserInfo, SASLMechanism},
};
use tokio::time::timeout;

use super::amqp::{ACCESS_REFUSED, DEADLINE, refusal};
use crate::{
    config::{Amqp, Node},
    net::tls_fault,
};

/// A dead node may not even refuse, so the next one is tried this soon.
const HEAD_START: Duration = Duration::from_millis(300);
const NOT_ALLOWED: u16 = 530;

pub(super) const TLS_KEYS: [&str; 2] = ["tls.ca or --tls-ca", "tls.cert or --tls-cert"];

enum Failure {
    /// The node is there, and this is the whole message.
    Refused(String),
    Unreachable(String),
}

pub(super) async fn connect(address: &Amqp) -> Result<(Connection, Node)> {
    let tls = address.nodes[0].secure.then(|| address.tls.config()).transpose();
    let tls = tls.map_err(|cause| anyhow!("cannot connect to the broker: {cause}"))?;
    let tls = tls.map(RustlsConnector::from);
    let (mut untried, mut tries) = (address.nodes.iter(), FuturesUnordered::new());
    let mut failures = BTreeMap::new();
    loop {
        // A try is a task, so that one that succeeds too late is closed properly.
        tries.extend(untried.next().cloned().map(|node| {
            let (address, tls) = (address.clone(), tls.clone());
            tokio::spawn(async move { (open(&address, &node, tls).await, node) })
        }));
        let Ok(ended) = timeout(HEAD_START, tries.next()).await else { continue };
        match ended.transpose()? {
            Some((Ok(connection), node)) => return Ok((connection, node)),
            Some((Err(failure), node)) => drop(failures.insert(node, failure)),
            None => break,
        }
    }
    let mut places = Vec::new();
    for (node, failure) in failures {
        match failure {
            Failure::Refused(message) => return Err(anyhow!(message)),
            Failure::Unreachable(cause) => places.push(format!("{node} ({cause})")),
        }
    }
    Err(anyhow!(
        "cannot reach the broker at {}: check the host and the port, and that RabbitMQ is running",
        places.iter().format(" or ")
    ))
}

async fn open(
    address: &Amqp,
    node: &Node,
    tls: Option<RustlsConnector>,
) -> Result<Connection, Failure> {
    let uri = AMQPUri {
        authority: AMQPAuthority {
            userinfo: AMQPUserInfo {
                username: address.login.user.clone(),
                password: address.login.password.current().expose().into(),
            },
            host: node.host.trim_matches(['[', ']']).into(),
            port: node.port,
        },
        vhost: address.vhost.clone(),
        query: AMQPQueryString {
            heartbeat: address.heartbeat.or(Some(5)),
            auth_mechanism: address.external.then_some(SASLMechanism::External),
            ..Default::default()
        },
        ..Default::default()
    };
    let properties = ConnectionProperties::default().with_connection_name("queuepace".into());
    let connecting = async {
        let runtime = lapin::runtime::default_runtime()?;
        let stream = async move |uri: AMQPUri, runtime: async_rs::TokioRuntime| {
            let AMQPAuthority { host, port, .. } = uri.authority;
            let place = runtime.to_socket_addrs((host.clone(), port));
            let stream = AsyncTcpStream::connect(&runtime, place).await?;
            match &tls {
                Some(tls) => Ok(stream.into_rustls(tls, &host).await?),
                None => Ok(stream),
            }
        };
        Connection::connector(uri, runtime, stream, properties).await
    };
    match timeout(DEADLINE, connecting).await {
        Ok(outcome) => outcome.map_err(|error| explain(address, node, &error)),
        Err(_) => Err(Failure::Unreachable("no answer in time".into())),
    }
}

fn explain(address: &Amqp, node: &Node, error: &lapin::Error) -> Failure {
    let (user, vhost) = (&address.login.user, &address.vhost);
    let user = if address.external { "our certificate".into() } else { format!("user `{user}`") };
    if let ErrorKind::IOError(error) = error.kind()
        && let Some(fault) = tls_fault(&**error, TLS_KEYS)
    {
        return Failure::Refused(format!("cannot connect to the broker at {node}, as {fault}"));
    }
    Failure::Refused(match refusal(error) {
        Some((NOT_ALLOWED, reply)) => format!(
            "the broker at {node} refused vhost `{vhost}` ({reply}): check the vhost at the end \
             of the URL, and that {user} has permissions on it"
        ),
        Some((ACCESS_REFUSED, _)) if !address.external => format!(
            "the broker at {node} refused the login of {user}: check the user and the \
             password in the URL, where % is written as %25 (guest works only on the broker's host)"
        ),
        _ if address.external && !matches!(error.kind(), ErrorKind::IOError(_)) => format!(
            "the broker at {node} refused the login of {user}: it needs the plugin \
             rabbitmq_auth_mechanism_ssl, EXTERNAL among its auth_mechanisms, and a user with the \
             certificate's name"
        ),
        _ => return Failure::Unreachable(error.to_string()),
    })
}
